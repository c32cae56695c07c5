"""Evaluates beam sets of any mix of tasks and sizes, each for a number of iterations or to convergence."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch

from beamzero.dose.geometry.beams import BeamSet
from beamzero.dose.influence import Influence
from beamzero.fmo.solvers.problem import ObjectiveBounds, Solution
from beamzero.threads import map_in_parallel

T = TypeVar("T")

TRACE_LENGTH = 4


@dataclass
class UnfinishedSolve:
    """The paused `descent` of one set. It takes the same steps however often it is paused."""

    descent: Generator[ObjectiveBounds, None, Solution]
    is_compiled: bool  # whether it releases the GIL
    values: list[float] = field(default_factory=list)  # J at the start, and after each block of iterations
    bounds: ObjectiveBounds = ObjectiveBounds(-math.inf, math.inf)  # noqa: RUF009
    solution: Solution | None = None

    @torch.inference_mode()
    def run_iterations(self, allowance: float) -> None:
        """Continue until convergence, or until the first convergence check after `allowance` further iterations."""
        try:
            while allowance > 0:
                self.bounds = next(self.descent)
                self.values.append(self.bounds.upper)
                allowance -= self.bounds.block_size
        except StopIteration as end:
            self.solution = end.value


class SolveProgress(NamedTuple):
    """How far the solves of a batch of sets have got."""

    # [sets, TRACE_LENGTH]: J after each of the latest blocks of iterations, oldest first and padded with the first.
    # The last is the final J of a finished solve.
    trace: np.ndarray
    iteration_counts: np.ndarray  # [sets]
    is_finished: np.ndarray  # [sets]


class FluenceTask(Protocol):
    """The dose and the objective of one task, with its finished and unfinished solves. `Scorer` implements it."""

    influence: Influence
    scores: dict[BeamSet, float]
    unfinished: dict[BeamSet, UnfinishedSolve]

    def solve_sets(self, sets: list[BeamSet]) -> None:
        """Solve `sets` to convergence, in batches."""

    def advance_solves(self, allowances: dict[BeamSet, float]) -> None:
        """Start or continue the solve of each set in `allowances`, for that many iterations."""


class SolveRequest(NamedTuple):
    """A request for J of `beams` in `task`, with at most about `allowance` further iterations."""

    task: FluenceTask
    beams: BeamSet
    allowance: float = math.inf  # rounded up to the solver's next convergence check; only L-BFGS can pause


def evaluate_requests(requests: Sequence[SolveRequest]) -> list[ObjectiveBounds]:
    """Return estimated bounds on J for each of `requests`. They are equal, and J is cached, if the solve has converged.

    A later request continues an unfinished solve. No task's results depend on the other tasks or the thread count.
    """
    allowances: defaultdict[FluenceTask, dict[BeamSet, float]] = defaultdict(dict)
    for task, beams, allowance in requests:
        if not allowance > 0:
            raise ValueError(f"allowance must be positive, not {allowance}")
        if beams not in task.scores:
            allowances[task][beams] = max(allowance, allowances[task].get(beams, 0))

    def list_new_sets(task: FluenceTask) -> list[BeamSet]:
        unlimited = (beams for beams, allowance in allowances[task].items() if allowance == math.inf)
        return [beams for beams in unlimited if beams not in task.unfinished and beams not in task.scores]

    def evaluate_task(task: FluenceTask) -> None:
        task.solve_sets(list_new_sets(task))
        task.advance_solves({beams: count for beams, count in allowances[task].items() if beams not in task.scores})

    run_per_anatomy(evaluate_task, allowances, lambda task: task.influence)
    return [
        ObjectiveBounds(task.scores[beams], task.scores[beams])
        if beams in task.scores
        else task.unfinished[beams].bounds
        for task, beams, _ in requests
    ]


def run_per_anatomy(job: Callable[[T], None], items: Iterable[T], get_influence: Callable[[T], Influence]) -> None:
    """Run `job` on each of `items`: in order where `get_influence` gives the same cache of beams, else on threads."""
    groups: defaultdict[int, list[T]] = defaultdict(list)
    for item in items:
        groups[id(get_influence(item))].append(item)
    map_in_parallel(lambda group: [*map(job, group)], groups.values())
