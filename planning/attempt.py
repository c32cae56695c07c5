"""The argument of every selector."""

from collections.abc import Callable

from beamzero.agent.search_state import SearchState
from beamzero.dose.geometry.beams import BeamSet
from beamzero.networks.checkpoint import Checkpoint
from beamzero.planning.arcs.hybrid import HybridScorer
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import Task

ProgressCallback = Callable[[str, int, int], None]  # stage, done, total


def ignore_progress(stage: str, done: int, total: int) -> None:
    """Ignore a progress report."""


class Attempt(SearchState):
    """One method's search of `task`, with the budget and seed of `config`. Each batch is reported to `progress`."""

    def __init__(
        self,
        task: Task,
        config: PlanConfig,
        checkpoint: Checkpoint | None = None,
        progress: ProgressCallback = ignore_progress,
    ) -> None:
        super().__init__(task.setup, task.rules, config.budget, config.seed, config.fmo.width)
        self.task, self.config, self.checkpoint, self._progress = task, config, checkpoint, progress
        self.hybrid: HybridScorer | None = None  # set if the beams are to be added to arcs

    def record_solves(self) -> None:
        super().record_solves()
        self._progress("searching", self.calls, self.budget)


Selector = Callable[[Attempt], BeamSet]
