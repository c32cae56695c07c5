"""The network's Q values of added beams, restricted to the actions that a game log supports."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from beamzero.agent.network_evaluator import mask_unsupported
from beamzero.networks.features import EXCHANGE_FEATURE_NAMES
from beamzero.networks.policy_value import NO_REMOVAL, PolicyValueNetwork, StateActionBatch
from beamzero.selfplay.algorithms.batching import Arrays, pad_array, select_inputs, stack_arrays, to_tensors
from beamzero.selfplay.offline.episodes import OfflineEpisode

PartialSet = tuple[OfflineEpisode, np.ndarray]  # an episode, and the indices in its cover of a partial set's beams


def build_q_states(partial_sets: Sequence[PartialSet]) -> Arrays:
    """Return the network's inputs for `partial_sets`, with an action per cover direction; `free` masks them."""
    cover_count, states = max(len(episode.cover) for episode, _ in partial_sets), []
    for episode, selected in partial_sets:
        free = np.arange(cover_count) < len(episode.cover)
        free[selected] = False
        order = np.concatenate([selected, np.setdiff1d(np.arange(cover_count), selected)]).astype(int)
        actions = {"removed_indices": np.full(cover_count, NO_REMOVAL), "added_indices": order.argsort(), "free": free}
        state = episode.get_state_arrays(pad_array(episode.cover, cover_count, np.int16, -1)[order], len(selected))
        exchange_features = np.zeros((cover_count, len(EXCHANGE_FEATURE_NAMES)), dtype=np.float32)
        states.append(state | actions | {"exchange_features": exchange_features})
    return stack_arrays(states)


@dataclass(frozen=True)
class QValues:
    """Both fields are [states, cover directions]."""

    q: Tensor  # the score in which the game ends, if it goes on with the best supported moves
    behaviour: Tensor  # logits of the log's actions, and -inf for illegal ones

    @classmethod
    def from_network(cls, network: PolicyValueNetwork, states: Arrays) -> Self:
        """Run `network` on `states`. Its score head holds Q, and its average policy the log's behaviour."""
        tensors = to_tensors(states, network.device)
        output = network(select_inputs(StateActionBatch, tensors), int(states["selected_count"].max()))
        return cls(output.score, output.average.masked_fill(~tensors["free"], -torch.inf))

    def select_actions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the best supported action [states] and its Q [states]."""
        q = mask_unsupported(*(values.detach().cpu().numpy() for values in (self.q, self.behaviour)))
        return q.argmin(axis=1), q.min(axis=1)
