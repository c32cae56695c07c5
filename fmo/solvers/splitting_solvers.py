"""Apply Chambolle-Pock or ADMM to each objective family, and detect infeasible and unbounded problems."""

from __future__ import annotations

import torch
from torch import Tensor

from beamzero.dose.influence import DoseOperator
from beamzero.fmo.objectives.composite import build_convex_composite
from beamzero.fmo.objectives.linear import LinearObjective
from beamzero.fmo.objectives.smooth import SmoothObjective
from beamzero.fmo.solvers.problem import Infeasible, Solution, Unbounded
from beamzero.fmo.solvers.splitting import ConvergenceCheck, Method, solve_batch

# First-order methods close the last digits of an LP's gap slowly, and the gap overstates the error.
# So its tolerance is this many times the fidelity's, but is not increased beyond the second constant.
LINEAR_FACTOR, MAX_LINEAR_TOLERANCE = 7.0, 1e-2
# Per Gy beyond a bound, in units of the objective's scale: when it is relaxed, and when it approximates a hard bound.
SLACK_PRICE, BARRIER_PRICE = 20.0, 1000.0
ASYMPTOTIC_FACTOR = 1e6  # a dose this many times larger is beyond every knot and bound
INFEASIBLE_GAP = 0.1  # a gap below this fraction of the violation shows that the bounds are infeasible


class SmoothSplitting:
    """A `Solver` for least squares and the convex penalties."""

    scale: float | None = None

    def __init__(self, method: Method, objective: SmoothObjective, tolerance: float, max_iterations: int) -> None:
        self.objective, self._composite = objective, build_convex_composite(objective)
        self.prescription_gy, self.curvature = objective.prescription_gy, objective.curvature
        self._method, self._tolerance, self._max_iterations = method, tolerance, max_iterations

    def solve(self, operator: DoseOperator, start: Tensor) -> Solution:
        # An objective that reaches zero is measured against its value without any dose instead.
        floor = 1e-5 * self._composite.compute_value(torch.zeros_like(self.curvature)[None])

        def is_converged(check: ConvergenceCheck) -> Tensor:
            return check.gap <= self._tolerance * torch.maximum(check.value, floor)

        return solve_batch(self._method, operator, self._composite, start, is_converged, self._max_iterations)

    def compute_zero_dose_dual(self) -> Tensor:
        return self.objective.evaluate(torch.zeros_like(self.curvature)[None])[1][0]


class LinearSplitting:
    """A `Solver` for the linear family. Bounds become penalties if `relaxed`; otherwise they are enforced."""

    def __init__(
        self, method: Method, objective: LinearObjective, tolerance: float, max_iterations: int, relaxed: bool
    ) -> None:
        self.objective = objective
        self.prescription_gy, self.curvature = objective.prescription_gy, objective.curvature
        self.scale: float | None = objective.scale
        self._method, self._max_iterations = method, max_iterations
        self._enforced = objective.has_bounds and not relaxed
        self._composite = objective.build_composite(SLACK_PRICE if relaxed else None)
        self._priced = objective.build_composite(SLACK_PRICE if relaxed else BARRIER_PRICE)
        tolerance = max(tolerance, min(LINEAR_FACTOR * tolerance, MAX_LINEAR_TOLERANCE))
        self._allowed_gap = tolerance * objective.scale
        self._allowed_excess_gy = tolerance * float(self.prescription_gy.max())

    def solve(self, operator: DoseOperator, start: Tensor) -> Solution:
        if self._enforced:
            self._require_feasible(operator, start)
        return solve_batch(self._method, operator, self._composite, start, self._is_converged, self._max_iterations)

    def compute_zero_dose_dual(self) -> Tensor:
        relaxed = self.objective.build_composite(SLACK_PRICE)
        rows = relaxed.compute_rows(torch.zeros_like(self.curvature)[None])
        return relaxed.compute_dual(relaxed.compute_multipliers(rows, relaxed.size[None]))[0]

    def _is_converged(self, check: ConvergenceCheck) -> Tensor:
        """Return the mask [sets] of converged sets in `check`, or raise `Unbounded`."""
        if self.objective.rewards_dose:
            final_slope = self._priced.compute_value(ASYMPTOTIC_FACTOR * check.dose) / ASYMPTOTIC_FACTOR
            if (final_slope < -1e-4 * self.objective.scale * check.dose.amax(dim=1)).any():
                raise Unbounded(
                    "the linear objective is unbounded: more dose always lowers it; give the target "
                    "max_dose_gy or a max_mean term that outweighs its min_mean"
                )
        done = check.gap <= self._allowed_gap
        if self._enforced:
            done &= self._composite.compute_excess_gy(check.dose) <= self._allowed_excess_gy
        return done

    def _require_feasible(self, operator: DoseOperator, start: Tensor) -> None:
        """Minimise the bound violation from `start` until it is zero, or raise `Infeasible` if it cannot be."""
        violation = self.objective.build_violation_composite()

        def is_converged(check: ConvergenceCheck) -> Tensor:
            met = violation.compute_excess_gy(check.dose) <= self._allowed_excess_gy
            infeasible = ~met & (check.gap <= INFEASIBLE_GAP * check.value)
            if infeasible.any():
                names = violation.list_active_bounds(check.multipliers[infeasible][0])
                raise Infeasible(f"infeasible bounds: no fluence of these beams meets {' and '.join(names)}")
            return met

        solve_batch(self._method, operator, violation, start, is_converged, self._max_iterations)
