"""The loss functions that the algorithms share."""

import torch
from torch import Tensor, nn
from torch.nn.functional import smooth_l1_loss

from beamzero.networks.features import SCORE_UNIT

DEGREES_OF_FREEDOM = 4.0  # of the Student's t that a score's error is taken to follow


def compute_t_nll(errors: Tensor, scale: Tensor) -> Tensor:
    """Return the negative log likelihood of `errors` under a Student's t distribution with `scale`, less a constant.

    A predicted scale stops tasks whose J varies much from dominating the others.
    """
    return (DEGREES_OF_FREEDOM + 1) / 2 * ((errors / scale).square() / DEGREES_OF_FREEDOM).log1p() + scale.log()


def compute_value_loss(values: Tensor, targets: Tensor) -> Tensor:
    """Return the smooth L1 errors between `values` and `targets` of log J, after asinh has compressed large ones."""
    return smooth_l1_loss((values / SCORE_UNIT).asinh(), (targets / SCORE_UNIT).asinh(), reduction="none", beta=0.3)


def compute_log_policy(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the log probabilities of `logits` [states, actions] among the actions in `mask`."""
    return logits.masked_fill(~mask, -1e9).log_softmax(dim=1)


def average_weighted(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights.float()).sum() / weights.float().sum().clamp(min=1)


def sum_weighted_losses(
    network: nn.Module, losses: dict[str, Tensor], weights: dict[str, float]
) -> tuple[Tensor, dict[str, float]]:
    """Return the sum of `losses` times `weights`, and each loss by tag. All of `network` gets a gradient."""
    parts = torch.stack([*losses.values()])
    # Several learners wait for a gradient of every weight, even of a head that no loss trains.
    zero_term = 0 * torch.stack([parameter.flatten()[0] for parameter in network.parameters()]).sum()
    total = torch.stack([weights[name] * loss for name, loss in losses.items()]).sum() + zero_term
    return total, {f"loss/{name}": value for name, value in zip(losses, parts.tolist(), strict=True)}
