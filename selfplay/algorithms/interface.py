"""The interface between the workers and a training algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from beamzero.networks.checkpoint import Checkpoint
from beamzero.planning.task import Task
from beamzero.selfplay.algorithms.lockstep.episodes import PlayedEpisode
from beamzero.selfplay.algorithms.lockstep.supply import TaskGroup
from beamzero.selfplay.config import TrainConfig
from beamzero.selfplay.episode import Episode
from beamzero.selfplay.records.games import LoggedGame
from beamzero.selfplay.replay import ReplayBuffer
from beamzero.selfplay.solvers import EpisodeSolver
from beamzero.timing import StageTimer

Batch = Any  # what an algorithm's `sample` passes to its `losses`; it must pickle


@dataclass(frozen=True)
class RolloutResult:
    episode: Episode  # for the replay buffer
    games: list[LoggedGame]  # for the game log
    metrics: dict[str, float] = field(default_factory=dict)  # by TensorBoard tag


class Algorithm(ABC):
    """Actors call `collect`, the replay worker `sample` and learners `losses`, each on its own copy.

    So an algorithm must pickle, and no change that one call makes to it reaches another worker.
    """

    checkpoint_type: type[Checkpoint] = Checkpoint  # which determines the type of the network
    episode_type: type[Episode] = Episode
    plays = True  # if not, `collect` is never called, and the run takes `extra_steps` or learns until its time is up
    validated_by = "search"  # the method whose J selects best.pt; with a `val_budget` of 0, `dual_policy` replaces it
    plays_in_lockstep = False  # if so, `collect_group` replaces `collect`

    def __init__(self, config: TrainConfig) -> None:
        self.config = config

    def collect(self, network: Any, task: Task, solver: EpisodeSolver, number: int) -> RolloutResult:
        """Play episode `number` on `task`, with the newest weights in `network` and scores from `solver`."""
        raise NotImplementedError(f"{type(self).__name__} plays no games")

    def collect_group(self, network: Any, group: TaskGroup, timer: StageTimer) -> list[PlayedEpisode]:
        """Play the episodes of `group` together with `network`, and attribute their time to the stages of `timer`."""
        raise NotImplementedError(f"{type(self).__name__} plays one episode at a time")

    @abstractmethod
    def sample(self, replay: ReplayBuffer, rng: np.random.Generator) -> Batch:
        """Draw the batch of one learner's step from `replay`, with `rng` as the only randomness."""

    @abstractmethod
    def losses(self, network: Any, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        """Return the scalar loss of `network` on `batch`, and metrics by TensorBoard tag."""

    def findings(self, network: Any, episodes: Sequence[Any]) -> list[str]:
        """Return the lines to print at the end of a run, from its best `network` and its reservoir's `episodes`."""
        return []
