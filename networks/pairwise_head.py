"""The head that predicts log J of every full beam set of a task, as a sum of unary and pairwise terms."""

import torch
from torch import Tensor, nn

from beamzero.networks import angles
from beamzero.networks.angles import PROXIMITY_COUNT, compute_cosines, compute_proximities
from beamzero.networks.features import ANATOMY_NAMES, SCORE_UNIT

RANK = 4  # of the part of a pair's term that does not depend on the angle between its beams
MAX_LOG_SCALE = 3.0


class PairwiseScoreHead(nn.Module):
    """Maps the output of `PolicyValueNetwork.encode_states` to a table of unary and pairwise terms."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = nn.LayerNorm(channels), nn.Linear(channels, channels), nn.SiLU()
        self.terms = nn.Sequential(*hidden, nn.Linear(channels, 1 + PROXIMITY_COUNT + 2 * RANK))
        self.unary = nn.Linear(channels, 1, bias=False)
        self.residual_unary = nn.Linear(len(ANATOMY_NAMES), 1, bias=False)
        nn.init.zeros_(self.residual_unary.weight)
        self.scale = nn.Sequential(nn.Linear(channels, channels), nn.SiLU(), nn.Linear(channels, 1))

    def forward(
        self, encoded: Tensor, directions: Tensor, query_directions: Tensor, residuals: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a table [states, queries, queries] whose sum over a set's pairs is its log J plus a constant.

        Also return the scale [states] of that sum's error, as a multiple of the Gaussian process's prior. `encoded`
        [states, directions, channels] belongs to `directions` [states, directions, 3]. `residuals` [states, queries,
        ANATOMY_NAMES] is `compute_anatomy_residuals` of `query_directions` [states, queries, 3].
        """
        unbounded = self.scale(angles.average_over_directions(encoded, directions)).float()[:, 0]
        scale = (MAX_LOG_SCALE * (unbounded / MAX_LOG_SCALE).tanh()).exp()
        terms = torch.cat([self.unary(encoded), self.terms(encoded)], dim=2)
        terms = angles.interpolate_values(terms, directions, query_directions).float()
        unary, proximity_costs, left, right = terms.split([2, PROXIMITY_COUNT, RANK, RANK], dim=2)
        asymmetric = (left @ right.mT).float() / RANK
        proximities = compute_proximities(compute_cosines(query_directions, query_directions))
        for cost, proximity in zip(proximity_costs.split(1, dim=2), proximities, strict=True):
            asymmetric = asymmetric.addcmul(cost, proximity)
        diagonal = unary.sum(dim=2) + self.residual_unary(residuals)[..., 0]
        table = torch.diagonal_scatter((asymmetric + asymmetric.mT) / 2, diagonal, dim1=1, dim2=2)
        return SCORE_UNIT * scale[:, None, None] * table, scale
