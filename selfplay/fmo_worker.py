"""A worker that prepares tasks, solves and computes features for actors, which then need no device of their own."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beamzero.fmo.angle_gradients import AngleDifferences
from beamzero.fmo.evaluator import SolveProgress
from beamzero.networks.features import Observation
from beamzero.runtime.workers import Worker
from beamzero.selfplay.algorithms.lockstep.supply import TaskGroup, TaskSupply
from beamzero.selfplay.tasks import EpisodeAssignment, TaskSampler


@dataclass(frozen=True)
class FmoClient:
    """The connection to `worker` of the actor in the pool's `slot`. It stands in for that actor's `TaskSupply`."""

    worker: Worker
    slot: int

    def open_groups(
        self, assignments: Sequence[EpisodeAssignment], upcoming: Sequence[EpisodeAssignment] = ()
    ) -> list[TaskGroup]:
        opened = self.call_method("open_groups", assignments, upcoming)
        return [TaskGroup(numbers, tasks, _RemoteSolver(self, index)) for index, (numbers, tasks) in enumerate(opened)]

    def call_method(self, method: str, *arguments: Any) -> Any:
        return self.worker.get_result(self.worker.submit(method, self.slot, *arguments))


@dataclass(frozen=True)
class _RemoteSolver:
    """The `GroupSolver` of the group at `index` among those that `client` has opened."""

    client: FmoClient
    index: int

    def evaluate_sets(self, *arguments: Any) -> SolveProgress:
        return self.client.call_method("call_solver", self.index, "evaluate_sets", arguments)

    def observe_sets(self, *arguments: Any) -> Observation:
        return self.client.call_method("call_solver", self.index, "observe_sets", arguments)

    def estimate_differences(self, *arguments: Any) -> tuple[np.ndarray, AngleDifferences]:
        return self.client.call_method("call_solver", self.index, "estimate_differences", arguments)


class FmoWorker:
    """Serves the tasks of `sampler` to each actor on a thread of its own, with `task_worker_count` processes each."""

    def __init__(self, sampler: TaskSampler, task_worker_count: int = 0) -> None:
        self._sampler, self._task_worker_count = sampler, task_worker_count
        # By the actor's slot.
        self._supplies: dict[int, TaskSupply] = {}
        self._groups: dict[int, list[TaskGroup]] = {}

    def check_ready(self) -> None:
        """Return, which shows that the worker has started."""

    def open_groups(
        self, slot: int, assignments: Sequence[EpisodeAssignment], upcoming: Sequence[EpisodeAssignment]
    ) -> list[tuple[Any, ...]]:
        """Return the numbers and the tasks of each of `TaskSupply.open_groups`, which replace those of `slot`."""
        self._groups.pop(slot, None)
        supply = self._supplies.setdefault(slot, TaskSupply(self._sampler, self._task_worker_count))
        self._groups[slot] = supply.open_groups(assignments, upcoming)
        return [(group.numbers, group.tasks) for group in self._groups[slot]]

    def call_solver(self, slot: int, index: int, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call `method` with `arguments` on the solver of the group at `index` of `slot`."""
        return getattr(self._groups[slot][index].solver, method)(*arguments)

    def close(self) -> None:
        for supply in self._supplies.values():
            supply.close()
