"""AC-State's loss: the codes of a direction's vector in two states must identify the beam that was added."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from beamzero.networks.angles import interpolate_values
from beamzero.networks.policy_value import PolicyValueNetwork, StateBatch
from beamzero.selfplay.algorithms.action_examples import SelfPlayEpisode
from beamzero.selfplay.algorithms.batching import Arrays, concatenate_arrays, select_inputs, to_tensors
from beamzero.selfplay.algorithms.loss_functions import compute_log_policy


@dataclass(frozen=True)
class InverseBatch:
    """The opponents' exploratory actions. Actions from their policy could be predicted from the first state alone."""

    examples: Arrays  # for each action, the state before it and then a later one
    actions: np.ndarray  # [actions] indices into the first state's actions
    steps: np.ndarray

    @classmethod
    def from_episodes(cls, episodes: Sequence[SelfPlayEpisode], rng: np.random.Generator) -> Self | None:
        """Sample one action with `rng` from each of `episodes` that has any."""
        samples = [(each, rng.choice(each.exploratory_pairs)) for each in episodes if len(each.exploratory_pairs)]
        if not samples:
            return None
        _, actions, _, steps = np.transpose([row for _, row in samples]).astype(int)
        return cls(concatenate_arrays([episode.get_examples(row[[0, 2]]) for episode, row in samples]), actions, steps)

    def compute_loss(self, network: PolicyValueNetwork) -> Tensor:
        """Return the cross-entropy of the added beam under `network`, plus the quantisation loss."""
        tensors = to_tensors(self.examples, device := network.device)
        encoded = network.encode_states(select_inputs(StateBatch, tensors), int(self.examples["selected_count"].max()))
        directions, rows = tensors["directions"], torch.arange(len(self.actions), device=device)
        added = directions[::2][rows[:, None], tensors["added_indices"][::2]]
        # The two states observe different directions, so both are interpolated at the added beams.
        vectors = interpolate_values(encoded, directions, added.repeat_interleave(2, dim=0))
        actions, steps = (torch.tensor(values, device=device) for values in (self.actions, self.steps))
        logits, quantisation_loss = network.inverse_model(vectors[::2], vectors[1::2], steps[:, None])
        log_probabilities = compute_log_policy(logits[..., 0], tensors["action_mask"][::2])
        return quantisation_loss - log_probabilities[rows, actions].mean()
