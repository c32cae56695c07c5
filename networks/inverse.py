"""AC-State (Lamb et al. 2022): predicts the first action between two states from their discrete codes.

What the agent cannot control does not help that prediction, so it drops out of the codes. The use for beams is ours.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize


class Bottleneck(nn.Module):
    """Vector quantisation. Vectors and codes are short and of unit length, which keeps the codes in use."""

    def __init__(self, channels: int, code_count: int, dimensions: int) -> None:
        super().__init__()
        self.projection = nn.Linear(channels, dimensions)
        self.codebook = nn.Parameter(torch.randn(code_count, dimensions))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Quantise `x` [..., channels]. Return the nearest codes with straight-through gradients, their indices and a
        loss.
        """
        vectors, codebook = normalize(self.projection(x).float(), dim=-1), normalize(self.codebook, dim=-1)
        indices = (vectors @ codebook.T).argmax(dim=-1)
        nearest = codebook[indices]
        # Only the codes are drawn to the encoder. The usual pull the other way puts all states on one code at once.
        loss = (nearest - vectors.detach()).square().sum(dim=-1).mean()
        return vectors + (nearest - vectors).detach(), indices, loss


class InverseModel(nn.Module):
    """Maps pairs of encodings with `channels` channels to `outputs` action logits."""

    def __init__(
        self, channels: int, outputs: int, max_step_count: int, code_count: int = 64, dimensions: int = 8
    ) -> None:
        super().__init__()
        self.bottleneck = Bottleneck(channels, code_count, dimensions)
        self.code_projection = nn.Linear(2 * dimensions, channels)
        self.step_embedding = nn.Embedding(max_step_count, channels)
        hidden = nn.SiLU(), nn.Linear(channels, channels), nn.SiLU()
        self.action_head = nn.Sequential(*hidden, nn.Linear(channels, outputs))

    def forward(self, first: Tensor, later: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the first action's logits and the quantisation loss. `later` lies `steps` ≥ 1 steps after `first`."""
        vectors, _, loss = self.bottleneck(torch.stack([first, later], dim=-2))
        hidden = self.code_projection(vectors.flatten(-2)) + self.step_embedding(steps - 1)
        return self.action_head(hidden).float(), loss
