"""The solves and the observations of a group of tasks, from their own scorers or from one bank on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from beamzero.dose.bank import TracedAnatomy, stack_padded
from beamzero.dose.geometry.beams import pad_rows, unpad_sets
from beamzero.fmo.angle_gradients import AngleDifferences, compute_angle_differences
from beamzero.fmo.bank import BankObjective, BankTask, TaskBank
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.evaluator import TRACE_LENGTH, SolveProgress, SolveRequest, evaluate_requests, run_per_anatomy
from beamzero.fmo.scorer import MIN_OBJECTIVE, Scorer
from beamzero.fmo.solvers.lbfgs import BLOCK_SIZE
from beamzero.game.beam_game import BeamGame
from beamzero.networks.feature_sources import FeatureSource
from beamzero.networks.features import FeatureExtractor, Observation

SINGLE_TASK = np.zeros(1, dtype=int)


@dataclass(frozen=True)
class ResidentTask:
    """What a `TaskBank` and its features need of a task, on the host."""

    anatomy: TracedAnatomy
    objective: BankObjective
    blurred_gy: np.ndarray  # of `blur_prescription`


class GroupSolver(Protocol):
    """`tasks` [sets] are indices in the group. Sets and candidates are padded at the end with -1."""

    def evaluate_sets(
        self, tasks: np.ndarray, sets: np.ndarray, parents: np.ndarray, allowance: float
    ) -> SolveProgress:
        """As `TaskBank.evaluate_sets`, but the traces hold scores: log J, or J over its scale in the linear family."""

    def observe_sets(self, tasks: np.ndarray, sets: np.ndarray, candidates: np.ndarray, solved: bool) -> Observation:
        """As `FeatureExtractor.compute_observation`."""

    def estimate_differences(self, tasks: np.ndarray, sets: np.ndarray) -> tuple[np.ndarray, AngleDifferences]:
        """As `compute_angle_differences` of the finished `sets`, but the changes are those of their scores."""


class ScorerGroup:
    """A `GroupSolver` over `scorers`, whose observations use `covers`. Different anatomies run on separate threads."""

    def __init__(self, scorers: Sequence[Scorer], covers: Sequence[np.ndarray]) -> None:
        self._scorers, self._covers = scorers, covers
        self._extractors: dict[int, FeatureExtractor] = {}

    def evaluate_sets(
        self, tasks: np.ndarray, sets: np.ndarray, parents: np.ndarray, allowance: float
    ) -> SolveProgress:
        pairs = [(self._scorers[task], beams) for task, beams in zip(tasks, unpad_sets(sets), strict=True)]
        requested = set(pairs)
        for scorer in self._scorers:
            scorer.unfinished = {s: solve for s, solve in scorer.unfinished.items() if (scorer, s) in requested}
        evaluate_requests([SolveRequest(*pair, allowance) for pair in pairs])  # scorers need no `parents` to start warm
        is_finished = np.array([beams in scorer.scores for scorer, beams in pairs])
        progress = SolveProgress(np.empty((len(pairs), TRACE_LENGTH)), np.zeros(len(pairs), dtype=int), is_finished)
        for row, (scorer, beams) in enumerate(pairs):
            values = [scorer.scores[beams]] if is_finished[row] else scorer.unfinished[beams].values
            trace = np.array((values[:1] * TRACE_LENGTH + values)[-TRACE_LENGTH:])
            progress.trace[row] = scorer.compute_relative_objective(trace, 1.0)
            count = scorer.get_solution(beams).iterations if is_finished[row] else BLOCK_SIZE * (len(values) - 1)
            progress.iteration_counts[row] = count
        return progress

    def observe_sets(self, tasks: np.ndarray, sets: np.ndarray, candidates: np.ndarray, solved: bool) -> Observation:
        parts: dict[int, Observation] = {}

        def observe_row(row: int) -> None:
            if (task := tasks[row]) not in self._extractors:
                source = FeatureSource.from_scorer(self._scorers[task])
                self._extractors[task] = FeatureExtractor(source, self._covers[task][None])
            beams, directions = (array[row, array[row] >= 0][None] for array in (sets, candidates))
            parts[row] = self._extractors[task].compute_observation(SINGLE_TASK, beams, directions, solved)

        run_per_anatomy(observe_row, range(len(tasks)), lambda row: self._scorers[tasks[row]].influence)
        return Observation.concatenate_states([parts[row] for row in range(len(tasks))], sets.shape[1])

    def estimate_differences(self, tasks: np.ndarray, sets: np.ndarray) -> tuple[np.ndarray, AngleDifferences]:
        parts = [self._scorers[task].estimate_slopes(s) for task, s in zip(tasks, unpad_sets(sets), strict=True)]
        rows = np.arange(len(tasks)).repeat([len(part.change) for part in parts])
        return rows, AngleDifferences(*map(np.concatenate, zip(*parts, strict=True)))


class BankGroup:
    """A `GroupSolver` that loads `residents`, the tasks of `game`, into a bank on the device of `config`.

    Observations use `covers`.
    """

    def __init__(
        self, game: BeamGame, residents: Sequence[ResidentTask], covers: Sequence[np.ndarray], config: FmoConfig
    ) -> None:
        anatomies = {id(each.anatomy): each.anatomy for each in residents}
        bank_tasks = [BankTask([*anatomies].index(id(each.anatomy)), each.objective) for each in residents]
        self._bank = TaskBank([*anatomies.values()], bank_tasks, game.directions, game.max_beam_count, config)
        blurred_gy = stack_padded([each.blurred_gy for each in residents])
        source = FeatureSource.from_bank(self._bank, game.directions, blurred_gy)
        self._extractor = FeatureExtractor(source, pad_rows(covers))
        self._sides = np.full((*game.directions.shape[:2], 2, 2), -1)
        for sides, rules in zip(self._sides, game.rules, strict=True):
            sides[: len(rules.candidates)] = rules.candidates.sides

    def evaluate_sets(
        self, tasks: np.ndarray, sets: np.ndarray, parents: np.ndarray, allowance: float
    ) -> SolveProgress:
        progress = self._bank.evaluate_sets(tasks, sets, parents, allowance)
        return progress._replace(trace=np.log(np.maximum(progress.trace, MIN_OBJECTIVE), dtype=float))

    def observe_sets(self, tasks: np.ndarray, sets: np.ndarray, candidates: np.ndarray, solved: bool) -> Observation:
        return self._extractor.compute_observation(tasks, sets, candidates, solved)

    def estimate_differences(self, tasks: np.ndarray, sets: np.ndarray) -> tuple[np.ndarray, AngleDifferences]:
        solved, sides = self._bank.get_solutions(tasks, sets), self._sides[tasks[:, None], sets]
        dual = solved.dual / solved.objective.clamp(min=MIN_OBJECTIVE)[:, None]
        return compute_angle_differences(partial(self._bank.build_operator, tasks), sides, solved.fluence, dual)
