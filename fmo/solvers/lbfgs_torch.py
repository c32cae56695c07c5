"""The primitives of `lbfgs` for a batch of sets on any device. Scalars are [sets].

None synchronises with the device, and all state changes in place, so that a CUDA graph can replay them.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.linalg import vecdot

from beamzero.fmo.solvers.problem import HISTORY_LENGTH, DoseProblem, Iterate

where = torch.where


class TorchBuffers:
    """The vectors of the unconverged sets of `problem`, starting at the iterate `initial`."""

    # Of the latest proposal: the scaled step, and the changes of the dose and of the fluence cost's gradient.
    step: Tensor
    dose_step: Tensor
    cost_step: Tensor
    dual: Tensor  # at the latest `evaluate_penalty`
    pair: Tensor  # [sets, 2, beamlets]: the step tried by the latest `apply_step`, and its change of gradient

    def __init__(self, problem: DoseProblem, initial: Iterate) -> None:
        self.problem, self.iterate = problem, initial
        sets, beamlets = initial.x.shape
        self.history = initial.x.new_zeros(
            sets, 2, HISTORY_LENGTH, beamlets
        )  # a circular buffer of such pairs, S and Y
        self.inverse = initial.x.new_zeros(
            sets, HISTORY_LENGTH, HISTORY_LENGTH
        )  # of SᵀY's upper triangle, in the order of age
        self.yy, self.sy = (
            initial.x.new_zeros(sets, HISTORY_LENGTH, HISTORY_LENGTH),
            initial.x.new_zeros(sets, HISTORY_LENGTH),
        )
        self.slot = torch.zeros(1, dtype=torch.long, device=initial.x.device)

    def filter_sets(self, sets: Tensor) -> None:
        """Drop all sets but those at the indices `sets`."""
        self.problem, self.iterate = self.problem.select_sets(sets), self.iterate.select_sets(sets)
        self.history, self.inverse, self.yy, self.sy = (a[sets] for a in (self.history, self.inverse, self.yy, self.sy))


def is_known_true(condition: Tensor) -> bool:
    """Return whether `condition` is known to hold without synchronising with the device, which is never."""
    return False


def propose_step(work: TorchBuffers, hessian_scale: Tensor, step_factor: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Store in `work` `step_factor` times the quasi-Newton step of the free beamlets, projected on the bounds.

    `hessian_scale` is the initial inverse Hessian. Returns the slope of J along the step, and the fluence cost's slope
    and curvature.
    """
    iterate, problem = work.iterate, work.problem
    free = (iterate.x - iterate.gradient.clamp(max=0)).sign_()  # not at the bound, or about to leave it
    direction = _apply_inverse_hessian(work, iterate.gradient * free, hessian_scale).mul_(free)
    work.step = torch.maximum(direction.mul_(-step_factor[:, None]), -iterate.x)
    fluence = (work.step * iterate.scale).view(iterate.shape)
    work.dose_step = problem.operator.compute_dose(fluence)
    work.cost_step = problem.roughness.compute_gradient(fluence).flatten(1).mul_(iterate.scale)
    slope, cost_slope = vecdot(iterate.gradient, work.step), vecdot(iterate.cost_gradient, work.step)
    return slope, cost_slope, vecdot(work.cost_step, work.step)


def evaluate_penalty(work: TorchBuffers, length: Tensor | float) -> tuple[Tensor, Tensor]:
    """Return F and its slope at the fraction `length` of the proposed step."""
    if isinstance(length, Tensor):
        dose = torch.addcmul(work.iterate.dose, work.dose_step, length[:, None])
    else:
        dose = torch.add(work.iterate.dose, work.dose_step, alpha=length)
    value, work.dual = work.problem.objective.evaluate(dose)
    return value, vecdot(work.dual, work.dose_step)


def apply_step(work: TorchBuffers, length: Tensor, accepted: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the gradient at the fraction `length` of the step, and move there if `accepted`. Return s·y and y·y."""
    iterate, length, accepted = work.iterate, length[:, None], accepted[:, None].to(length)
    change = torch.addcmul(iterate.cost_gradient, work.cost_step, length).sub_(iterate.gradient)
    change.addcmul_(work.problem.operator.apply_adjoint(work.dual).flatten(1), iterate.scale)
    moved = length * accepted
    iterate.x.addcmul_(work.step, moved).clamp_(min=0)
    iterate.dose.addcmul_(work.dose_step, moved)
    iterate.cost_gradient.addcmul_(work.cost_step, moved)
    iterate.gradient.addcmul_(change, accepted)
    work.pair = torch.stack([work.step * length, change.mul_(work.step != 0)], dim=1)
    sy, yy = vecdot(work.pair, change[:, None]).unbind(1)
    return sy, yy


def store_pair(work: TorchBuffers, inverse_sy: Tensor) -> None:
    """Overwrite the oldest curvature pair with the latest. Where `inverse_sy` is zero, its slot becomes empty."""
    slot, inverse = work.slot, work.inverse
    work.history.index_copy_(2, slot, work.pair[:, :, None])
    sy, yy = torch.bmm(work.history.flatten(1, 2), work.pair[:, 1, :, None]).split(HISTORY_LENGTH, dim=1)
    work.sy.index_copy_(1, slot, sy[:, :, 0].index_select(1, slot))
    work.yy.index_copy_(2, slot, yy).index_copy_(1, slot, yy.mT)
    # A triangle's inverse loses its first row and column, and gains a last one, without touching the rest.
    inverse.index_fill_(1, slot, 0).index_fill_(2, slot, 0)
    inverse.index_copy_(2, slot, torch.bmm(inverse, sy).index_fill_(1, slot, -1).mul_(-inverse_sy[:, None, None]))
    slot.add_(1).remainder_(HISTORY_LENGTH)


def _apply_inverse_hessian(work: TorchBuffers, q: Tensor, gamma: Tensor) -> Tensor:
    """Multiply `q` [sets, beamlets] by the inverse Hessian in the compact form of Byrd, Nocedal and Schnabel (1994)."""
    q, gamma, history = q[:, None], gamma[:, None, None], work.history.flatten(1, 2)
    sq, yq = torch.bmm(q, history.mT).split(HISTORY_LENGTH, dim=2)
    u = torch.bmm(sq, work.inverse.mT)
    v = torch.bmm(torch.addcmul(work.sy[:, None] * u, gamma, torch.baddbmm(yq, u, work.yy, beta=-1)), work.inverse)
    return torch.baddbmm(gamma * q, torch.cat([v, -gamma * u], dim=2), history)[:, 0]
