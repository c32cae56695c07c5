"""The loop that Chambolle-Pock and ADMM share: anchoring, restarts, step sizes, screening and the optimality test.

Both methods are firmly non-expansive maps on (fluence, multipliers). The loop reflects them and pulls each
iterate towards the last restart point (Halpern iteration). It synchronises with the device only at the checks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vecdot

from beamzero.dose.influence import DoseOperator
from beamzero.fmo.objectives.composite import Composite
from beamzero.fmo.solvers.problem import NotConverged, Roughness, Solution
from beamzero.fmo.solvers.working_set import WorkingSet

# Restart when the gap has decreased to a fraction of its value at the last restart, or has decreased slightly and now
# increases, or the iterations since that restart reach a fraction of all iterations.
SUFFICIENT, NECESSARY, ARTIFICIAL = 0.2, 0.8, 0.36
INITIAL_BALANCE, MAX_REBALANCE = 0.04, 4.0  # per Gy; and the largest factor at one restart
GAP_RATIO = 6.0  # of the beamlets' part of a linear program's gap to the blocks', which its balance aims for
# A row is active if its margin to a kink is below MARGIN_GY plus its latest change. Its step halves at HALVING_GY.
MARGIN_GY, HALVING_GY = 0.1, 0.05
BASE_LOAD = 0.01  # of all rows' load: bounds the step of a beamlet whose voxels are all excluded
# Checks read every voxel, so their interval grows: a fraction of all iterations, up to a multiple of `check_every`.
CHECK_FRACTION, MAX_CHECK_FACTOR = 0.07, 6

State = list[Tensor]  # fluence [sets, beams, beamlets], multipliers [sets, rows], then any of fluence ≥ 0


@dataclass(frozen=True)
class SaddleProblem:
    """min over fluence ≥ 0 of blocks(K·fluence) + roughness + price·fluence, with the step sizes of each set."""

    working: WorkingSet
    roughness: Roughness
    step: Tensor  # [sets, rows], of the multipliers
    majorant: Tensor  # like fluence: a diagonal no smaller than Kᵀ·step·K + roughness

    def apply_operator(self, fluence: Tensor) -> Tensor:
        """Return K·`fluence`, [sets, rows]."""
        return self.working.objective.compute_rows(self.working.operator.compute_dose(fluence))

    def apply_adjoint(self, fluence: Tensor, multipliers: Tensor) -> Tensor:
        """Return Kᵀ·`multipliers` plus the roughness gradient at `fluence`: the gradient without the price."""
        total = self.working.operator.apply_adjoint(self.working.objective.apply_adjoint(multipliers))
        return total.add_(self.roughness.compute_gradient(fluence)) if self.working.objective.smoothing else total

    def compute_gradient(self, fluence: Tensor, multipliers: Tensor) -> Tensor:
        return self.apply_adjoint(fluence, multipliers).add_(self.working.price)

    def update_multipliers(self, multipliers: Tensor, fluence: Tensor) -> Tensor:
        """Return `multipliers` after one proximal ascent step at `fluence`."""
        rows = self.apply_operator(fluence)
        return self.working.objective.compute_multipliers(rows.addcdiv_(multipliers, self.step), self.step)


@dataclass(frozen=True)
class Method:
    """A splitting method: its step function, and its parameters for the shared loop."""

    apply_step: Callable[[SaddleProblem, State], State]
    extra_states: int  # 1 if fluence ≥ 0 has multipliers, which are shaped like fluence; otherwise 0
    check_every: int  # steps between the first optimality tests
    dual_step_factor: float  # on the multipliers' step, if smooth: larger for a method with longer fluence steps


@dataclass(frozen=True)
class ConvergenceCheck:
    """The state of each set at an optimality test."""

    value: Tensor  # [sets]
    gap: Tensor  # [sets]: an estimate of the distance of `value` from the optimum
    blocks_gap: Tensor  # [sets]: the part of that which is due to the blocks
    dose: Tensor  # [sets, voxels]
    rows: Tensor  # [sets, rows]
    multipliers: Tensor  # [sets, rows]


def solve_batch(
    method: Method,
    operator: DoseOperator,
    objective: Composite,
    start: Tensor,
    is_converged: Callable[[ConvergenceCheck], Tensor],
    max_iterations: int,
) -> Solution:
    """Minimise `objective` over non-negative fluence with `method`, from `start` [sets, beams, beamlets].

    `is_converged` returns a mask [sets] at each check. It may raise if there is no optimum.
    """
    batch = _Batch(method, operator, objective, start)
    value, fluence = start.new_empty(len(start)), torch.empty_like(start)
    dual = start.new_empty(len(start), len(objective.slope))
    running = torch.arange(len(start), device=start.device)
    while batch.count < max_iterations:
        batch.run_iterations()
        check = batch.check_convergence()
        if not check.gap.isfinite().all():
            break
        done = is_converged(check)
        if done.any():
            sets = running[done]
            value[sets], fluence[sets] = check.value[done], batch.fluence[done]
            dual[sets] = objective.compute_dual(check.multipliers[done])
            if done.all():
                return Solution(value, fluence, batch.count, dual)
        batch.update_active_rows(check, batch.restart_sets(check))
        if done.any():
            running = running[~done]
            batch.filter_sets((~done).nonzero().squeeze(1))
        batch.prepare_steps()
    raise NotConverged(f"fluence optimisation did not converge in {batch.count} iterations (fmo.max_iterations)")


class _Batch:
    """The iterates of the unconverged sets. Each set restarts and balances its steps independently."""

    def __init__(self, method: Method, operator: DoseOperator, objective: Composite, start: Tensor) -> None:
        self.method, self.operator, self.objective, self.count = method, operator, objective, 0
        sets = len(start)
        self.state = [start, start.new_zeros(sets, len(objective.size))]
        self.state += [torch.zeros_like(start)] * method.extra_states
        self.anchor = self.result = self.state
        self.age = start.new_zeros(sets)  # iterations since the restart
        self.restart_gap = self.last_gap = start.new_full((sets,), torch.inf)
        self.balance = start.new_full((sets,), INITIAL_BALANCE)  # of the multipliers' step against the fluence's
        self._default_size = objective.size.clamp(min=1e-6 * objective.size.amax() + 1e-12)
        self.size = self._default_size.expand(sets, -1)
        self.last_rows = objective.compute_rows(operator.compute_dose(start))
        self.near = torch.ones_like(self.last_rows, dtype=torch.bool)  # to a kink, at any check since the restart
        self.row_sums = objective.compute_rows(operator.compute_dose(operator.aperture))  # of K
        load = operator.apply_adjoint(objective.apply_adjoint(self.size * self.row_sums))
        self.base_load = BASE_LOAD * load + 1e-4 * load.amax(dim=(1, 2), keepdim=True) + 1e-12
        self.prepare_steps()

    @property
    def fluence(self) -> Tensor:
        return self.result[0].relu()

    def run_iterations(self) -> None:
        """Iterate on the working set until the next check."""
        working, every = self.saddle.working, self.method.check_every
        steps = min(max(every, int(CHECK_FRACTION * self.count)), MAX_CHECK_FACTOR * every)
        state, anchors = ([part[0], working.select_rows(part[1]), *part[2:]] for part in (self.state, self.anchor))
        for _ in range(steps):
            result = self.method.apply_step(self.saddle, state)
            self.age += 1
            anchor_weight = (self.age + 1).reciprocal_()
            state = [
                torch.lerp(old, new, 2.0).lerp_(anchor, _broadcast_per_set(anchor_weight, old))
                for old, new, anchor in zip(state, result, anchors, strict=True)
            ]
        self.state, self.result = ([part[0], working.expand_rows(part[1]), *part[2:]] for part in (state, result))
        self.count += steps

    def check_convergence(self) -> ConvergenceCheck:
        """Return each set's value and an estimate of its optimality gap.

        By convexity, J − J* ≤ the blocks' gaps + g·(x − x*), where g is the reduced cost of each beamlet. Where g > 0,
        that term is at most g·x. Where g < 0, x* − x is assumed to be at most the mean fluence.
        """
        saddle, objective, fluence, multipliers = self.saddle, self.objective, self.fluence, self.result[1]
        dose, x = self.operator.compute_dose(fluence), fluence.flatten(1)
        rows = objective.compute_rows(dose)
        cost = saddle.compute_gradient(fluence, saddle.working.select_rows(multipliers)).flatten(1)
        mean = x.sum(dim=1) / self.operator.aperture.sum(dim=(1, 2)).clamp(min=1)
        blocks_gap = objective.compute_gap(rows, multipliers)
        gap = blocks_gap + vecdot(cost.relu(), x) - mean * cost.clamp(max=0).sum(dim=1)
        for floor in self.result[2:]:  # a method that does not project treats fluence ≥ 0 as one more block
            blocks_gap = blocks_gap + vecdot(torch.minimum(cost.relu(), -floor.flatten(1)), x)
        value = objective.compute_value(dose) + 0.5 * vecdot(saddle.roughness.compute_gradient(fluence).flatten(1), x)
        return ConvergenceCheck(value, gap, blocks_gap, dose, rows, multipliers)

    def restart_sets(self, check: ConvergenceCheck) -> Tensor:
        """Restart the sets whose gap in `check` meets a restart condition, and return their mask [sets]."""
        gap = check.gap
        due = (gap <= SUFFICIENT * self.restart_gap) | (self.age >= ARTIFICIAL * self.count)
        due |= (gap <= NECESSARY * self.restart_gap) & (gap > self.last_gap)
        self.last_gap = gap
        if not due.any():
            return due
        change = self._estimate_imbalance(check).nan_to_num_(1.0).sqrt_().clamp_(1 / MAX_REBALANCE, MAX_REBALANCE)
        self.balance = self.balance * change.where(due, 1)
        self.restart_gap, self.age = gap.where(due, self.restart_gap), self.age.masked_fill(due, 0)
        self.state, self.anchor = (
            [new.where(_broadcast_per_set(due, new), old) for new, old in zip(self.result, state, strict=True)]
            for state in (self.state, self.anchor)
        )
        return due

    def update_active_rows(self, check: ConvergenceCheck, restarted: Tensor) -> None:
        """Mark the rows near a kink in `check`. The others get short steps or none, which allows longer fluence steps.

        Unless a set is in the mask `restarted`, rows are only added and steps only grow, so the selection cannot cycle.
        """
        margin_gy, fresh = self.objective.compute_margin_gy(check.rows, check.multipliers), restarted[:, None]
        self.near = (margin_gy <= MARGIN_GY + (check.rows - self.last_rows).abs_()) | (self.near & ~fresh)
        self.last_rows = check.rows
        # The multipliers of a maximum or a bound concentrate in a few rows, which then need longer steps.
        min_size = torch.where(fresh, check.multipliers.abs() * self.objective.is_concentrated, self.size)
        self.size = torch.maximum(self._default_size / (1 + margin_gy / HALVING_GY), min_size)

    def filter_sets(self, sets: Tensor) -> None:
        """Drop all sets but those at the indices `sets`."""
        for name, field in vars(self).items():
            if isinstance(field, Tensor) and not name.startswith("_"):
                setattr(self, name, field[sets])
        self.state, self.anchor, self.result = (
            [part[sets] for part in state] for state in (self.state, self.anchor, self.result)
        )
        self.operator = self.operator.select_sets(sets)

    def prepare_steps(self) -> None:
        """Choose the working set and the steps. K has no negative entry, so the row sums of Kᵀ·size·K bound it."""
        working = WorkingSet.from_mask(self.operator, self.objective, self.near.any(dim=0), self.result[1])
        size, roughness = working.select_rows(self.size), Roughness(self.operator, self.objective.smoothing)
        load = working.operator.apply_adjoint(
            working.objective.apply_adjoint(size * working.select_rows(self.row_sums))
        )
        self.load = 1.01 * load + self.base_load
        majorant = _broadcast_per_set(self.balance, load) * self.load + 2 * roughness.diagonal
        self.saddle = SaddleProblem(working, roughness, self.balance[:, None] * size, majorant)

    def _estimate_imbalance(self, check: ConvergenceCheck) -> Tensor:
        """Estimate from `check` the factor by which each set's balance is too small; NaN if it is undetermined."""
        if self.objective.is_linear:
            # Longer steps of the multipliers close the blocks' part of the gap, and of the fluence the rest.
            return GAP_RATIO * check.blocks_gap.relu() / (check.gap - check.blocks_gap).relu_()
        # With curvature the two parts fall at different rates. So both sides are to move equally far, as in PDLP.
        primal = ((self.result[0] - self.anchor[0]).square() * self.load).sum(dim=(1, 2))
        dual = ((self.result[1] - self.anchor[1]).square() / self.size).sum(dim=1)
        return self.method.dual_step_factor * (dual / primal).sqrt() / self.balance


def _broadcast_per_set(values: Tensor, like: Tensor) -> Tensor:
    """Reshape `values` [sets] to broadcast against `like` [sets, ...]."""
    return values.view(-1, *[1] * (like.ndim - 1))
