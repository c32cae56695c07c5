"""Fictitious self-play: a search finds a best response to the average of the strategies so far."""

from typing import Any

from beamzero.selfplay.algorithms.lockstep.episodes import PlayedEpisode, split_episodes
from beamzero.selfplay.algorithms.lockstep.play import LockstepGames
from beamzero.selfplay.algorithms.lockstep.supply import TaskGroup
from beamzero.selfplay.algorithms.losses import ExampleReplayAlgorithm
from beamzero.timing import StageTimer


class SelfPlay(ExampleReplayAlgorithm):
    """The network provides the opponent's strategy, and the priors and values of the best response."""

    plays_in_lockstep, uses_prices = True, False

    def collect_group(self, network: Any, group: TaskGroup, timer: StageTimer) -> list[PlayedEpisode]:
        games = LockstepGames(group, self.config, network, timer, self.uses_prices)
        return split_episodes(group, games.play_games(), "prices" if self.uses_prices else "opponent", games.rng)


class Imitation(SelfPlay):
    """Supervised learning: column generation's prices guide both players, and the network only trains on the solves."""

    uses_prices = True
