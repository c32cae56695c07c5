"""The sets of a batch of tasks that have been evaluated, with final scores or extrapolated ones and their errors."""

import math

import numpy as np

from beamzero.agent.inference import extrapolate_solves
from beamzero.agent.solves.solvers import GroupSolver
from beamzero.dose.geometry.beams import hash_sets
from beamzero.fmo.angle_gradients import AngleDifferences
from beamzero.game.beam_game import BeamGame, count_beams
from beamzero.game.set_batch import rank_in_groups
from beamzero.networks.extrapolation import TRACE_FEATURE_COUNT, ExtrapolationHead, build_trace_features
from beamzero.timing import StageTimer

ABSENT = -1  # the index of a set that has not been evaluated


class SolveTable:
    """Evaluates sets of `game` with `solver`, timed by `timer`. Its arrays are [tasks, entries, ...].

    `head` extrapolates unfinished solves, by default as without a network. A score is log J relative to the task's
    first entry. The last entry stays empty, so `ABSENT` reads a score of 0.
    """

    def __init__(
        self,
        game: BeamGame,
        solver: GroupSolver,
        head: ExtrapolationHead | None = None,
        timer: StageTimer | None = None,
    ) -> None:
        self.game, self._solver, self._head, self._timer = game, solver, head, timer or StageTimer()
        shape = len(game.rules), 1
        self.sets, self.keys = np.full((*shape, game.max_beam_count), -1), np.zeros(shape, np.uint64)
        self.scores, self.errors, self.is_finished = np.zeros(shape), np.zeros(shape), np.zeros(shape, dtype=bool)
        self.counts, self.is_finite = np.zeros(shape[0], dtype=int), np.ones(shape[0], dtype=bool)  # by task
        self.parents, self.iteration_counts = np.full(shape, ABSENT), np.zeros(shape, dtype=int)
        self.references = np.zeros(0)  # log J of each task's first entry
        # Of each pause: the task, the entry, the score so far, and the extrapolation head's input.
        self._pauses = [np.zeros((0, 3 + TRACE_FEATURE_COUNT))]

    @property
    def is_full(self) -> np.ndarray:
        """Whether each entry is a set with all its beams."""
        return np.asarray(count_beams(self.sets) == self.game.beam_counts[:, None])

    def compute_unfinished_costs(self) -> np.ndarray:
        """Return the cost [tasks] of the unfinished solves: each one's share of a finished solve's mean iterations."""
        finished_counts = (self.iteration_counts * self.is_finished).sum(axis=1, keepdims=True)
        means = np.maximum(finished_counts / np.maximum(self.is_finished.sum(axis=1, keepdims=True), 1), 1)
        return np.asarray(np.minimum(self.iteration_counts * ~self.is_finished / means, 1).sum(axis=1))

    def find_entries(self, tasks: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Return the entry [sets] of each of `sets` [sets, beams] of `tasks`, or `ABSENT`."""
        is_equal = self.keys[tasks] == hash_sets(tasks, sets)[:, None]
        return np.where(is_equal.any(axis=1), is_equal.argmax(axis=1), ABSENT)

    def get_scores(self, tasks: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Return the scores [sets] of `sets` of `tasks`, and 0 for an empty set."""
        return np.asarray(self.scores[tasks, self.find_entries(tasks, sets)])

    def evaluate_sets(
        self, tasks: np.ndarray, sets: np.ndarray, parents: np.ndarray, allowance: float = math.inf
    ) -> np.ndarray:
        """Advance the unfinished `sets` as `TaskBank.evaluate_sets` does, and return the entries [sets] of all.

        The first call must have one set of each task, in order.
        """
        entries = self._add_entries(tasks, sets, parents)
        first_rows = np.sort(np.unique(tasks * self.scores.shape[1] + entries, return_index=True)[1])
        if len(rows := first_rows[~self.is_finished[tasks[first_rows], entries[first_rows]]]):
            self._advance_entries(tasks[rows], entries[rows], parents[rows], allowance)
        return entries

    def estimate_differences(self, tasks: np.ndarray, sets: np.ndarray) -> tuple[np.ndarray, AngleDifferences]:
        """As `GroupSolver.estimate_differences`."""
        with self._timer.measure_stage("features"):
            return self._solver.estimate_differences(tasks, sets)

    def find_action_entries(self, tasks: np.ndarray, states: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Return the entry of each action's next state, or `ABSENT`, as an action table of `BeamGame`."""
        rows, sets = np.arange(len(tasks))[:, None], self.sets[tasks]
        columns = np.full((len(tasks), self.game.candidate_count + 1), -1)
        columns[rows, candidates] = np.arange(candidates.shape[1])
        columns[:, -1] = -1
        sizes = count_beams(states)
        is_full = self.game.is_full(tasks, states)
        set_columns = columns[rows[..., None], sets]
        state_slots = np.full_like(columns, -1)
        state_slots[rows, states], state_slots[:, -1] = np.arange(states.shape[1]), -1
        slots = state_slots[rows[..., None], sets]  # of each entry's beams in the state, or -1
        is_shared = slots >= 0
        shared_counts = is_shared.sum(axis=2)
        is_next = (shared_counts == (sizes - is_full)[:, None]) & (count_beams(sets) == shared_counts + 1)
        added = np.where(is_shared, -1, set_columns).max(axis=2)
        state_rows, entries = np.nonzero(is_next & (added >= 0))
        shared_sums = (slots[state_rows, entries] * is_shared[state_rows, entries]).sum(axis=1)
        removed = (sizes * (sizes - 1) // 2)[state_rows] - shared_sums
        table = np.full((*states.shape, candidates.shape[1]), ABSENT, dtype=np.int32)
        table[state_rows, removed, added[state_rows, entries]] = entries
        return table

    def list_extrapolation_examples(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the tasks, the head's inputs and the remaining decreases of the pauses whose solves have finished."""
        pauses = np.concatenate(self._pauses)
        tasks, entries = pauses[:, :2].T.astype(int)
        rows = self.is_finished[tasks, entries]
        return tasks[rows], pauses[rows, 3:], (pauses[:, 2] - self.scores[tasks, entries])[rows]

    def _add_entries(self, tasks: np.ndarray, sets: np.ndarray, parents: np.ndarray) -> np.ndarray:
        """Return the entries [sets] of `sets`, after appending those that are absent in their order, with `parents`."""
        absent, keys = np.flatnonzero(self.find_entries(tasks, sets) == ABSENT), hash_sets(tasks, sets)
        rows = absent[np.sort(np.unique(keys[absent], return_index=True)[1])]
        owners = tasks[rows]
        entries = self.counts[owners] + rank_in_groups(owners)
        self.counts += np.bincount(owners, minlength=len(self.counts))
        if (shortfall := self.counts.max() + 1 - self.scores.shape[1]) > 0:
            for name in ("sets", "keys", "scores", "errors", "is_finished", "parents", "iteration_counts"):
                array = getattr(self, name)
                setattr(self, name, np.concatenate([array, array[:, -1:].repeat(shortfall + 16, axis=1)], axis=1))
        self.parents[owners, entries] = self.find_entries(owners, parents[rows])
        self.sets[owners, entries], self.keys[owners, entries] = sets[rows], keys[rows]
        return self.find_entries(tasks, sets)

    def _advance_entries(self, tasks: np.ndarray, entries: np.ndarray, parents: np.ndarray, allowance: float) -> None:
        sets = self.sets[tasks, entries]
        with self._timer.measure_stage("fmo"):
            trace, iteration_counts, is_finished = self._solver.evaluate_sets(tasks, sets, parents, allowance)
        self.is_finite[tasks[~np.isfinite(trace).all(axis=1)]] = False
        trace = np.nan_to_num(trace, posinf=0, neginf=0)
        self.references = self.references if len(self.references) else trace[:, -1]
        scores, errors = trace[:, -1] - self.references[tasks], np.zeros(len(tasks))
        if len(rows := np.flatnonzero(~is_finished)):
            changes = (scores - self.get_scores(tasks, parents)) * (count_beams(parents) > 0)
            features = build_trace_features(trace[rows], iteration_counts[rows], changes[rows], count_beams(sets[rows]))
            self._pauses.append(np.column_stack([tasks[rows], entries[rows], scores[rows], features]))
            with self._timer.measure_stage("network"):
                remainders, errors[rows] = extrapolate_solves(self._head, features)
            scores[rows] -= remainders
        self.scores[tasks, entries], self.errors[tasks, entries] = scores, errors
        self.is_finished[tasks, entries], self.iteration_counts[tasks, entries] = is_finished, iteration_counts
