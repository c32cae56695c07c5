"""The ADMM step for the splitting rows = K·fluence, copy = fluence ≥ 0.

Its linear system is never formed. A fixed Chebyshev polynomial approximates the inverse and never exceeds
it. That makes this a proximal ADMM, which converges where a truncated conjugate gradient need not.
"""

import math

import torch
from torch import Tensor

from beamzero.fmo.solvers.splitting import Method, SaddleProblem, State

DEGREE = 4
COUPLING = 0.03  # the penalty on fluence − copy, as a fraction of the majorant


def apply_step(saddle: SaddleProblem, state: State) -> State:
    """Return `state` after one ADMM step on `saddle`. The rows and the copy are eliminated, leaving the multipliers."""
    fluence, multipliers, floor = state  # `floor` multiplies fluence ≥ 0
    ascended = saddle.update_multipliers(multipliers, fluence)
    new_floor = torch.addcmul(floor, saddle.majorant, fluence, value=COUPLING).clamp_(max=0)
    gradient = saddle.compute_gradient(fluence, torch.lerp(multipliers, ascended, 2.0))
    gradient += torch.lerp(floor, new_floor, 2.0)
    return [fluence - _apply_inverse(saddle, gradient), ascended, new_floor]


def _apply_inverse(saddle: SaddleProblem, gradient: Tensor) -> Tensor:
    """Multiply `gradient` by the approximate inverse of Kᵀ·step·K + roughness + coupling, by Chebyshev iteration.

    Divided by the majorant, that matrix has its eigenvalues within ½ of ½ + COUPLING.
    """
    centre = 0.5 + COUPLING
    residual = gradient / saddle.majorant
    change = residual / centre
    total, ratio = change.clone(), 0.5 / centre
    for _ in range(DEGREE - 1):
        product = saddle.apply_adjoint(change, saddle.apply_operator(change).mul_(saddle.step))
        residual.addcdiv_(product, saddle.majorant, value=-1).sub_(change, alpha=COUPLING)
        previous, ratio = ratio, 1 / (4 * centre - ratio)
        change.mul_(ratio * previous).add_(residual, alpha=4 * ratio)
        total += change
    overshoot = 1 / math.cosh(DEGREE * math.acosh(2 * centre))
    return total.div_(1 + overshoot)


ADMM = Method(apply_step, extra_states=1, check_every=12, dual_step_factor=2.5)
