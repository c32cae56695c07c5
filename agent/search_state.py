"""The state of one search of one task: its solves, its remaining budget and its random number generator."""

import math
import time
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from beamzero.agent.agent import Agent
from beamzero.agent.observations import Observer
from beamzero.agent.solves.solve_table import SolveTable
from beamzero.dose.geometry.beams import BeamRules, BeamSet, unpad_sets
from beamzero.errors import InputError
from beamzero.fmo.scorer import Scorer, Setup
from beamzero.networks.extrapolation import ExtrapolationHead

MIN_ROUND_COUNT = 16  # batches in which a budget is spent, as a search learns only between batches


class MethodNotApplicableError(InputError):
    """A method cannot run on this task, or cannot finish within the budget."""


class SearchState:
    """Meters the solves on `setup` against `budget`. `solver_width` is how many sets the solver takes at once.

    An unfinished solve costs its share of a finished one's iterations, and `calls` is the total, rounded up.
    """

    def __init__(self, setup: Setup, rules: BeamRules, budget: int, seed: int = 0, solver_width: int = 1) -> None:
        self.setup, self.rules, self.budget, self.calls = setup, rules, budget, 0
        self.rng = np.random.default_rng(seed)
        self.trace: list[tuple[int, float, float]] = []  # the calls, seconds and J at each new best full set
        self._seed, self._solver_width, self._start_time = seed, solver_width, time.perf_counter()
        self._table: SolveTable | None = None
        self._recorded_count = 0  # of the finished solves that `trace` has seen

    @cached_property
    def scorer(self) -> Scorer:
        return Scorer(self.setup)

    @cached_property
    def observer(self) -> Observer:
        return Observer.from_scorer(self.scorer, self.rules, seed=self._seed)

    @property
    def objectives(self) -> dict[BeamSet, float]:
        """J at search fidelity of every set solved so far, partial ones included, in the order solved."""
        return self.scorer.scores

    @property
    def calls_left(self) -> int:
        return self.budget - self.calls

    def get_batch_size(self, requested: int = 1) -> int:
        """Return how many sets to propose at once: `requested` or the solver's width, within the budget's limit."""
        return max(1, min(max(requested, self._solver_width), self.budget // MIN_ROUND_COUNT))

    def require_calls(self, count: int) -> None:
        """Raise `MethodNotApplicableError` unless the budget has `count` solves left."""
        if count > self.calls_left:
            raise MethodNotApplicableError(f"needs a budget of {self.calls + count:,} solves, not {self.budget}")

    def score(self, sets: Sequence[BeamSet]) -> np.ndarray:
        """Return J [sets] of `sets` at search fidelity. Only those not solved before are charged to the budget."""
        self.require_calls(len(set(sets) - self.objectives.keys()))
        objectives = self.scorer.score(sets)
        self.record_solves()
        return objectives

    def create_table(self, head: ExtrapolationHead | None = None) -> SolveTable:
        """Return the table through which agents solve this task, with the extrapolation `head`."""
        self._table = SolveTable(self.observer.game, self.observer.solver, head)
        return self._table

    def spend_budget(self, agent: Agent, reserve: int = 0) -> BeamSet:
        """Let `agent` play until only `reserve` solves or no actions are left, and return the best set."""
        self.record_solves()
        while self.calls_left > reserve and agent.play_turn(
            np.array([self.calls / self.budget]), np.array([self.calls_left - reserve])
        ):
            self.record_solves()
        return self.best()

    def record_solves(self) -> None:
        """Update `calls` and `trace` after the scorer has advanced any solves."""
        unfinished_cost = self._table.compute_unfinished_costs()[0] if self._table else 0
        # The mean iterations of a solve can fall, which must not take a search beyond its budget afterwards.
        self.calls = max(self.scorer.calls, min(self.scorer.calls + math.ceil(unfinished_cost), self.budget))
        new = islice(reversed(self.objectives.items()), self.scorer.calls - self._recorded_count)
        objective = min((each for beams, each in new if self._is_full(beams)), default=math.inf)
        self._recorded_count = self.scorer.calls
        if objective < (self.trace[-1][2] if self.trace else math.inf):
            self.trace.append((self.calls, time.perf_counter() - self._start_time, objective))

    def score_within_budget(self, sets: Sequence[BeamSet]) -> list[BeamSet]:
        """Solve `sets` in order until the budget is spent, and return the distinct ones that have a score."""
        distinct = list(dict.fromkeys(sets))
        over_budget = set([beams for beams in distinct if beams not in self.objectives][self.calls_left :])
        self.score(scored := [beams for beams in distinct if beams not in over_budget])
        return scored

    def rank_sets(self) -> list[BeamSet]:
        """Return the evaluated full sets by ascending J, which is extrapolated for an unfinished solve."""
        if not self.calls:
            return []
        scores = self.scorer.compute_relative_objective(np.array([*self.objectives.values()]), 1.0)
        by_set = dict(zip(self.objectives, scores.tolist(), strict=True))
        if table := self._table:
            by_set = dict(zip(unpad_sets(table.sets[0]), table.scores[0] + table.references, strict=True)) | by_set
        return sorted(filter(self._is_full, by_set), key=by_set.__getitem__)

    def best(self) -> BeamSet:
        """Return the solved full set with the lowest J."""
        return min(filter(self._is_full, self.objectives), key=self.objectives.__getitem__)

    def _is_full(self, beams: BeamSet) -> bool:
        return len(beams) == self.rules.beams
