"""The actor: plays episodes, or calls functions on its network, with the weights that it is sent."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from beamzero.fmo.device import get_torch_device
from beamzero.selfplay.algorithms.interface import Algorithm
from beamzero.selfplay.algorithms.lockstep.episodes import PlayedEpisode
from beamzero.selfplay.algorithms.lockstep.supply import TaskSupply
from beamzero.selfplay.episode import Episode
from beamzero.selfplay.fmo_worker import FmoClient
from beamzero.selfplay.records.games import LoggedEpisode, LoggedTask, SolvedSet, get_direction
from beamzero.selfplay.solvers import EpisodeSolver
from beamzero.selfplay.tasks import EpisodeAssignment, TaskSampler
from beamzero.timing import StageTimer

Weights = dict[str, np.ndarray]  # by stored key
NetworkFunction = Callable[[Any, TaskSampler, Algorithm], Any]


@dataclass(frozen=True)
class EpisodeResult:
    episode: Episode  # for the replay buffer
    logged: LoggedEpisode  # for the game log
    metrics: dict[str, float]  # by TensorBoard tag
    seconds: dict[str, float]  # by stage


class Actor:
    """Plays the tasks of `sampler` on its device with `algorithm`. `task_worker_count` processes prepare them."""

    def __init__(self, sampler: TaskSampler, algorithm: Algorithm, task_worker_count: int = 0) -> None:
        self._sampler, self._algorithm, self._supply = sampler, algorithm, TaskSupply(sampler, task_worker_count)
        self._network = self._host_network = algorithm.checkpoint_type.network_type(sampler.config.network).eval()
        if (device := get_torch_device(sampler.config.fmo.device)).type != "cpu":
            self._network = deepcopy(self._host_network).to(device)

    def check_ready(self) -> None:
        """Return, which shows that the worker has started."""

    def close(self) -> None:
        self._supply.close()

    def call_with_network(self, weights: Weights | None, functions: Sequence[NetworkFunction]) -> list[Any]:
        """Return each of `functions` of the network with `weights`, the sampler and the algorithm.

        They run on the CPU, which beats a GPU on one task at a time, and in the task workers if there are any.
        """
        self._load_weights(weights)
        return self._supply.call_functions(
            functions, self._host_network, self._sampler.to_device("cpu"), self._algorithm
        )

    def play_episodes(
        self,
        weights: Weights | None,
        assignments: Sequence[EpisodeAssignment],
        upcoming: Sequence[EpisodeAssignment] = (),
        client: FmoClient | None = None,
    ) -> list[EpisodeResult]:
        """Play `assignments` with `weights`, and return their results in order.

        The tasks of `upcoming` can be prepared meanwhile. An FMO worker's `client`, if given, prepares and solves.
        """
        self._load_weights(weights)
        timer, played = StageTimer(), list[PlayedEpisode]()
        if self._algorithm.plays_in_lockstep:
            with timer.measure_stage("setup"):
                groups = (client or self._supply).open_groups(assignments, upcoming)
            for group in groups:
                played += self._algorithm.collect_group(self._network, group, timer)
        else:
            played = [self._play_alone(assignment, timer) for assignment in assignments]
        timer.switch_stage("tree")
        seconds = {stage: total / len(assignments) for stage, total in timer.seconds.items()}
        results = {each.logged.number: EpisodeResult(*each, seconds) for each in played}
        return [results[number] for _, number in assignments]

    def _play_alone(self, assignment: EpisodeAssignment, timer: StageTimer) -> PlayedEpisode:
        case, number = assignment
        with timer.measure_stage("setup"):
            solver = EpisodeSolver(task := self._sampler.sample_task(case.load_case(), number), timer)
        rollout, candidates = self._algorithm.collect(self._network, task, solver, number), task.setup.candidates
        solved = [SolvedSet([get_direction(candidates, b) for b in s], score) for s, score in solver.scores.items()]
        logged = LoggedEpisode(number, LoggedTask.from_task(case, number, task), rollout.games, solved)
        return PlayedEpisode(rollout.episode, logged, rollout.metrics)

    def _load_weights(self, weights: Weights | None) -> None:
        """Load `weights` into the network. None keeps those of the previous call."""
        if weights is not None:
            tensors = {key: torch.tensor(array) for key, array in weights.items()}
            for network in {self._network, self._host_network}:
                network.load_weights(tensors)
