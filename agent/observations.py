"""Selects the candidates that the network observes: an even cover of them all, and those near the selected beams."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from beamzero.agent.inference import ObservedStates
from beamzero.agent.solves.solvers import GroupSolver, ScorerGroup
from beamzero.dose.geometry.beams import BeamRules, pad_rows
from beamzero.fmo.scorer import Scorer
from beamzero.game.beam_game import BeamGame, count_beams
from beamzero.networks.features import ANATOMY_NAMES
from beamzero.timing import StageTimer

COPLANAR_COUNTS, NONCOPLANAR_COUNTS = (60, 4), (120, 6)  # directions in the cover, and neighbours of each beam
MIN_LEGAL_COUNT = 24  # of the observed directions, where tight constraints exclude most of the cover


class Observer:
    """Observes states of `game` with `solver`, timed by `timer`. Only observed beams are traced.

    `covers` and `neighbours` hold each task's `select_cover` and `find_neighbours`.
    """

    def __init__(
        self,
        game: BeamGame,
        solver: GroupSolver,
        covers: Sequence[np.ndarray],
        neighbours: Sequence[np.ndarray],
        timer: StageTimer | None = None,
    ) -> None:
        self.game, self.solver, self.covers, self.timer = game, solver, pad_rows(covers), timer or StageTimer()
        shape = game.directions.shape[:2]
        self._neighbours = np.full((*shape, max(each.shape[1] for each in neighbours)), -1)
        for table, each in zip(self._neighbours, neighbours, strict=True):
            table[tuple(map(slice, each.shape))] = each
        self.anatomy = np.zeros((*shape, len(ANATOMY_NAMES)), np.float16)  # of the candidates observed so far

    @classmethod
    def from_scorer(cls, scorer: Scorer, rules: BeamRules, cover_fraction: float = 1.0, seed: int = 0) -> Self:
        """Return the observer of the one task of `scorer` and `rules`. The other arguments are `select_cover`'s."""
        covers = [select_cover(rules, cover_fraction, seed)]
        return cls(BeamGame([rules]), ScorerGroup([scorer], covers), covers, [find_neighbours(rules)])

    def observe_anatomy(self, extras: np.ndarray | None = None) -> ObservedStates:
        """Observe each task's empty set without a solve, over the cover and `extras` [tasks, extras]."""
        states = np.full_like(self.game.initial_states, -1)
        return self._observe_candidates(np.arange(len(states)), states, states if extras is None else extras, False)

    def observe_states(self, tasks: np.ndarray, states: np.ndarray, solved: bool = True) -> ObservedStates:
        """Observe `states` [states, beams] of `tasks`, with the features of their optimal fluence if `solved`."""
        game = self.game
        neighbours = self._neighbours[tasks[:, None], np.where(game.is_full(tasks, states)[:, None], states, -1)]
        rows, sampled = np.flatnonzero(~game.is_simple[tasks]), np.full((len(tasks), 2 * MIN_LEGAL_COUNT), -1)
        for row, mask in zip(rows, game.get_legal_actions(tasks[rows], states[rows]), strict=True):
            if 2 * len(legal := np.flatnonzero(mask.any(axis=0))) < np.count_nonzero(game.rules[tasks[row]].allowed):
                legal = legal[:: max(1, len(legal) // MIN_LEGAL_COUNT)]
                sampled[row, : len(legal)] = legal
        return self._observe_candidates(tasks, states, np.hstack([neighbours.reshape(len(tasks), -1), sampled]), solved)

    def _observe_candidates(
        self, tasks: np.ndarray, states: np.ndarray, extras: np.ndarray, solved: bool
    ) -> ObservedStates:
        """Observe the beams of each of `states`, and then the others of the cover and `extras` in ascending order."""
        game, rows = self.game, np.arange(len(tasks))[:, None]
        ranks = np.full((len(tasks), game.candidate_count + 1), 2, np.int8)
        ranks[rows, self.covers[tasks]] = ranks[rows, extras] = 1
        ranks[rows, states], ranks[:, -1] = 0, 2
        order = ranks.argsort(kind="stable")[:, : max(states.shape[1], (ranks < 2).sum(axis=1).max())]
        with self.timer.measure_stage("features"):
            observation = self.solver.observe_sets(tasks, states, np.where(ranks[rows, order] < 2, order, -1), solved)
        indices = tasks[:, None], observation.candidate_indices
        self.anatomy[indices], self.anatomy[:, -1] = observation.features[..., : len(ANATOMY_NAMES)], 0
        return ObservedStates(observation, game.directions[indices], count_beams(states), game.beam_counts[tasks])


def select_cover(rules: BeamRules, fraction: float = 1.0, seed: int = 0) -> np.ndarray:
    """Return ascending allowed candidates from farthest-point sampling, which starts at one that `seed` selects.

    There are `fraction` of the default number, or else all.
    """
    allowed, count = np.flatnonzero(rules.allowed), round(fraction * _get_counts(rules)[0])
    cover = [allowed[np.random.default_rng(seed).integers(len(allowed))]]
    nearest_deg = rules.separation_deg[cover[0], allowed]
    while len(cover) < count and nearest_deg.any():
        cover.append(allowed[nearest_deg.argmax()])
        nearest_deg = np.minimum(nearest_deg, rules.separation_deg[cover[-1], allowed])
    return np.sort(cover)


def find_neighbours(rules: BeamRules) -> np.ndarray:
    """Return [candidates, neighbours]: the allowed candidates nearest to each candidate, and then the farthest."""
    allowed = np.flatnonzero(rules.allowed)
    # Separations are multiples of 0.001°, so these keys break ties by index.
    keys, count = rules.separation_deg[:, allowed] + 1e-8 * allowed, min(1 + _get_counts(rules)[1], len(allowed))
    return allowed[np.column_stack([keys.argpartition(count - 1)[:, :count], keys.argmax(axis=1)])]


def _get_counts(rules: BeamRules) -> tuple[int, int]:
    return COPLANAR_COUNTS if rules.candidates.coplanar else NONCOPLANAR_COUNTS
