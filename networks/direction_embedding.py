"""PcLast's embedding (Koul et al. 2024), in which states that lie a few steps apart are close.

The use for beams is ours: a state is a direction, and a step is an exchange that changes J little.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from beamzero.networks.angles import average_over_directions, interpolate_values

ANATOMY_DIMENSIONS = 4  # of a direction's embedding


class ContrastiveLoss(nn.Module):
    """Classifies pairs of embeddings as close or random, by the logit exp(log_bias) − exp(log_weight) · ‖ψ − ψ′‖²."""

    def __init__(self) -> None:
        super().__init__()
        self.log_bias, self.log_weight = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        """Return the cross-entropy [...] of the embeddings `anchor`, `positive` and `negative` [..., dimensions]."""
        distances = ((anchor - other).square().sum(dim=-1) for other in (positive, negative))
        near, far = (self.log_bias.exp() - self.log_weight.exp() * distance for distance in distances)
        return (softplus(-near) + softplus(far)) / 2


class DirectionEmbedding(nn.Module):
    """Embeds directions, and sends no gradient into the trunk.

    The embedding of a direction d consists of d, of d·dᵀ, which its opposite shares, and of a function of its anatomy.
    The scales of the first two are predicted for each task.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = nn.LayerNorm(channels), nn.Linear(channels, channels), nn.SiLU()
        self.components = nn.Sequential(*hidden, nn.Linear(channels, 2 + ANATOMY_DIMENSIONS))
        self.contrastive_loss = ContrastiveLoss()

    def forward(self, encoded: Tensor, directions: Tensor, query_directions: Tensor) -> Tensor:
        """Return ψ [states, queries, dimensions] of `query_directions`, from the trunk's output `encoded` at
        `directions`.
        """
        components = self.components(encoded.detach()).float()
        vector_scale, axis_scale = average_over_directions(components[..., :2], directions).exp().T[..., None, None]
        axes = (query_directions[..., None] * query_directions[..., None, :]).flatten(2)
        anatomy = interpolate_values(components[..., 2:], directions, query_directions)
        return torch.cat([vector_scale * query_directions, axis_scale * axes, anatomy], dim=2)
