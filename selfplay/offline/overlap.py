"""Measures how well a game log covers a new policy, and estimates that policy's score by importance sampling."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from beamzero.dose.geometry.beams import to_beam_set
from beamzero.networks.policy_value import PolicyValueNetwork
from beamzero.selfplay.offline.episodes import OfflineEpisode
from beamzero.selfplay.offline.values import QValues, build_q_states
from beamzero.selfplay.records.games import Direction

MIN_SAMPLE_SIZE = 10.0  # games, below which there is no estimate
# A direction is a hole if no episode's sets have it, although uniform play would have put it in so many.
MIN_EXPECTED_COUNT = 8.0
MAX_LISTED_COUNT = 8


@dataclass(frozen=True)
class Overlap:
    game_count: int  # whose probabilities are exact
    agreement: float  # the fraction of their added beams that the policy would have added too
    followed_count: int  # of those games, in which it would have added every one
    sample_size: float  # the sample size that the weights leave, (Σw)² / Σw²
    estimate: float | None  # of the policy's mean log J relative to equispaced beams, on the log's tasks
    holes: list[Direction]  # that were offered but never played

    @classmethod
    @torch.inference_mode()
    def from_network(cls, network: PolicyValueNetwork, episodes: Sequence[OfflineEpisode]) -> Self:
        """Evaluate the greedy policy of `network` on `episodes`, by self-normalised importance sampling.

        A game's weight is the inverse of its probability if the policy follows it, and otherwise 0.
        """
        matches = [row for episode in episodes for row in _match_actions(network, episode)]
        probabilities = np.concatenate([episode.path_probabilities for episode in episodes])
        scores = np.concatenate([episode.path_scores for episode in episodes])
        weights = np.array([row.all() for row in matches]) / probabilities
        sample_size = float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0
        estimate = float(np.average(scores, weights=weights)) if sample_size >= MIN_SAMPLE_SIZE else None
        agreement = float(np.concatenate(matches).mean()) if matches else 0.0
        followed_count = int(np.count_nonzero(weights))
        return cls(len(matches), agreement, followed_count, sample_size, estimate, _find_holes(episodes))

    def format_lines(self) -> list[str]:
        lines = [
            f"Overlap: the policy makes {self.agreement:.1%} of the moves in the {self.game_count} logged games whose "
            f"chances are known, and all moves of {self.followed_count}; "
            f"the effective sample size is {self.sample_size:.1f}.",
            f"Too little overlap for an off-policy estimate, which needs a sample size of {MIN_SAMPLE_SIZE:g}."
            if self.estimate is None
            else f"Off-policy estimate on the log's tasks: J is {np.exp(self.estimate):.3f} of equispaced.",
        ]
        if self.holes:
            named = ", ".join(f"[{gantry:g},{couch:g}]" for gantry, couch in self.holes[:MAX_LISTED_COUNT])
            more = f" and {len(self.holes) - MAX_LISTED_COUNT} more" if len(self.holes) > MAX_LISTED_COUNT else ""
            lines.append(f"The log has a hole: no solved set has a beam at {named}{more}, so nothing is known there.")
        return lines


def _match_actions(network: PolicyValueNetwork, episode: OfflineEpisode) -> np.ndarray:
    """Return [games, free beams]: whether `network` takes the logged action in each logged state of `episode`."""
    before = [to_beam_set([*episode.fixed, *path[:step]]) for path in episode.path_beams for step in range(len(path))]
    legal = dict(zip(before, episode.path_legal.reshape(-1, len(episode.cover)), strict=True))
    if not legal:
        return episode.path_beams >= 0
    states = build_q_states([(episode, np.array(beams, dtype=int)) for beams in legal])
    actions, _ = QValues.from_network(network, states | {"free": np.stack([*legal.values()])}).select_actions()
    played = dict(zip(legal, actions, strict=True))
    return np.asarray(np.reshape([played[beams] for beams in before], episode.path_beams.shape) == episode.path_beams)


def _find_holes(episodes: Sequence[OfflineEpisode]) -> list[Direction]:
    """Return the directions that `episodes` often offered but that no solved set contains."""
    expected: defaultdict[Direction, float] = defaultdict(float)
    played: set[Direction] = set()
    for episode in episodes:
        directions = [(gantry, couch) for gantry, couch in episode.angles_deg.tolist()]
        used = np.unique(episode.full_sets)
        for direction in directions:
            expected[direction] += len(used) / len(directions)
        played.update(directions[index] for index in used)
    return sorted(each for each in expected.keys() - played if expected[each] >= MIN_EXPECTED_COUNT)
