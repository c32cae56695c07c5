"""The rules of the game, for states of many tasks at once.

A state is a beam set. An action adds a beam or, once the set is full, exchanges one. States are arrays [states, beams]
of ascending candidate indices, padded at the end with -1, and `tasks` [states] says whose they are.

The actions of a state form a table [beams, directions], with a row for each beam that can be removed; a partial set
uses only the first row. The columns are `candidates` [states, directions], padded likewise, or else all candidates. As
one integer, an exchange is row × `candidate_count` + candidate.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from beamzero.dose.geometry.beams import BeamRules, pad_rows
from beamzero.dose.geometry.candidates import NEIGHBOUR_COUNT
from beamzero.game.set_batch import SetBatch

PAYOFF_SCALE = 0.1  # the lead in log J that earns a payoff of tanh(1)
DISCOUNT = 0.5  # on each later turn's gain: a bad action can be undone, and so costs only time


class BeamGame:
    """For each of `rules`, two players each build and improve a beam set that obeys them, and the lower J wins.

    A state holds one player's set. Tasks whose rules are not simple get their legal actions one at a time.
    """

    def __init__(self, rules: Sequence[BeamRules]) -> None:
        self.rules, self.beam_counts = rules, np.array([each.beams for each in rules])
        self.max_beam_count = int(self.beam_counts.max())
        self.candidate_count = max(len(each.candidates) for each in rules)
        self.initial_states = pad_rows([each.fixed for each in rules], self.max_beam_count)
        self.is_simple = np.array([each.is_simple for each in rules])
        self.is_coplanar = np.array([each.candidates.coplanar for each in rules])
        # These have a last row or column for the index -1.
        self.directions = np.zeros((len(rules), self.candidate_count + 1, 3))
        self._allowed, self._fixed = np.zeros((2, len(rules), self.candidate_count + 1), dtype=bool)
        for task, each in enumerate(rules):
            self.directions[task, : len(each.candidates)] = each.candidates.directions
            self._allowed[task, : len(each.candidates)], self._fixed[task, list(each.fixed)] = each.allowed, True

    @cached_property
    def adjacent(self) -> np.ndarray:
        """[tasks, NEIGHBOUR_COUNT, candidates]: `Candidates.neighbours`, of which rings need only the first two."""
        table = np.zeros((len(self.rules), NEIGHBOUR_COUNT, self.candidate_count), dtype=int)
        for rows, each in zip(table, self.rules, strict=True):
            rows[:, : len(each.candidates)] = each.candidates.neighbours.T
        return table[:, :2] if self.is_coplanar.all() else table

    def is_full(self, tasks: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return whether each of `states` has all its beams, so that its actions are exchanges."""
        return np.asarray(count_beams(states) == self.beam_counts[tasks])

    def get_legal_actions(
        self, tasks: np.ndarray, states: np.ndarray, candidates: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the table of the legal actions in `states`, over `candidates` or else over all."""
        indices, is_free = np.arange(len(tasks))[:, None], self._allowed[tasks]
        is_free[indices, states] = False
        is_removable = (states >= 0) & ~self._fixed[tasks[:, None], states]
        has_row = np.where(self.is_full(tasks, states)[:, None], is_removable, np.arange(states.shape[1]) == 0)
        legal = has_row[..., None] & (is_free[:, :-1] if candidates is None else is_free[indices, candidates])[:, None]
        for task in np.unique(tasks[~self.is_simple[tasks]]):
            rules, rows = self.rules[task], np.flatnonzero(tasks == task)
            retained = np.where(
                self.is_full(task, states[rows])[:, None, None],
                remove_each_beam(states[rows]).reshape(len(rows), -1, states.shape[1]),
                states[rows, None],
            )
            exact = np.zeros((len(rows), states.shape[1], self.candidate_count + 1), dtype=bool)
            exact[has_row[rows], : len(rules.candidates)] = rules.get_legal_mask(retained[has_row[rows]])
            legal[rows] &= (
                exact[..., :-1] if candidates is None else np.take_along_axis(exact, candidates[rows, None], 2)
            )
        return legal

    def sample_full_sets(self, count: int, rng: np.random.Generator) -> SetBatch:
        """Return `count` full sets of each task, whose beams `rng` draws uniformly from the legal ones."""
        tasks = np.arange(len(self.rules)).repeat(count)
        sets = self.initial_states[tasks]
        while len(rows := np.flatnonzero(~self.is_full(tasks, sets))):
            legal = self.get_legal_actions(tasks[rows], sets[rows])[:, 0]
            added = np.where(legal, rng.random(legal.shape, np.float32), -1).argmax(axis=1)
            sets[rows] = self.apply_actions(tasks[rows], sets[rows], np.zeros_like(rows), added)
        return SetBatch(tasks, sets, np.full_like(sets, -1))

    def apply_actions(self, tasks: np.ndarray, states: np.ndarray, rows: np.ndarray, added: np.ndarray) -> np.ndarray:
        """Return the states that follow `states` after the actions at the table's `rows` [states] that add `added`."""
        slots = np.where(self.is_full(tasks, states), rows, count_beams(states))
        return self.step(states, slots * self.candidate_count + added)

    def step(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the successors of the full `states` after `actions` [states]. `mcts` calls this."""
        return sort_beams(replace_beams(states, *np.divmod(actions, self.candidate_count)))


def count_beams(states: np.ndarray) -> np.ndarray:
    """Return the number of beams in each of `states` [..., beams]."""
    return np.asarray((states >= 0).sum(axis=-1))


def sort_beams(states: np.ndarray) -> np.ndarray:
    """Sort the last axis of `states`, with the padding last."""
    return np.sort(states.astype(np.uint32)).astype(np.int32).astype(int)


def remove_each_beam(sets: np.ndarray) -> np.ndarray:
    """Expand `sets` [sets, beams] to [sets × beams, beams], in which row i of a set has -1 for its beam i."""
    return np.where(np.eye(sets.shape[1], dtype=bool), -1, sets[:, None, :]).reshape(-1, sets.shape[1])


def replace_beams(sets: np.ndarray, indices: np.ndarray, beams: np.ndarray) -> np.ndarray:
    """Return copies of `sets` [sets, beams], or of one set [beams], with `beams` [sets] at `indices` [sets]."""
    return np.where(np.arange(sets.shape[-1]) == indices[:, None], beams[:, None], sets)


def compute_payoff(scores: np.ndarray, opponent_scores: np.ndarray) -> np.ndarray:
    """Return the zero-sum payoff in (-1, 1) of `scores` against `opponent_scores`, both log J plus one constant."""
    return np.tanh((opponent_scores - scores) / PAYOFF_SCALE)
