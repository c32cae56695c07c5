"""The worker that holds a copy of the replay buffer and draws the learners' batches."""

from collections.abc import Sequence
from typing import Any

from beamzero.selfplay.algorithms.interface import Algorithm, Batch
from beamzero.selfplay.episode import Episode
from beamzero.selfplay.replay import ReplayBuffer
from beamzero.selfplay.streams import RandomStream


class ReplayWorker:
    def __init__(self, algorithm: Algorithm, state: dict[str, Any] | None = None) -> None:
        self._algorithm, self._seed = algorithm, algorithm.config.seed
        self._replay = ReplayBuffer(algorithm.config.learner, self._seed, algorithm.episode_type, state)

    def sample_batches(
        self, first_step: int, step_count: int, rank: int = 0, new_episodes: Sequence[Episode] = ()
    ) -> list[Batch]:
        """Add `new_episodes`, then return `step_count` batches for the learner `rank`, from `first_step` on.

        A batch depends only on the step and the rank, so a resumed run repeats it.
        """
        for episode in new_episodes:
            self._replay.add_episode(episode)
        steps = range(first_step, first_step + step_count)
        generators = (RandomStream.BATCHES.create_generator(self._seed, step, rank) for step in steps)
        return [self._algorithm.sample(self._replay, rng) for rng in generators]
