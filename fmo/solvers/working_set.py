"""Screening for the splitting methods: they step only on the voxels whose dose lies near a kink of the objective.

Elsewhere the objective is linear, so those multipliers are held fixed and act as a price on the fluence. They stay
valid multipliers of the whole problem, whose optimality test therefore detects any voxel that was wrongly excluded.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from beamzero.dose.influence import DoseOperator
from beamzero.fmo.objectives.composite import Composite

MAX_VOXEL_FRACTION = 0.7  # above this fraction, copying the operator would cost more than it saves


@dataclass(frozen=True)
class WorkingSet:
    """A batch of problems on some of their voxels, with the multipliers of the others held fixed."""

    operator: DoseOperator
    objective: Composite
    rows: Tensor  # the index of each of its rows among the whole objective's
    fixed: Tensor  # [sets, all rows]: the other rows' multipliers, and zero in `rows`
    price: Tensor  # like fluence: the gradient from those and from the objective's slope

    @classmethod
    def from_mask(
        cls, operator: DoseOperator, objective: Composite, row_mask: Tensor, multipliers: Tensor
    ) -> WorkingSet:
        """Return a working set with at least the rows in `row_mask`. The others keep `multipliers` [sets, rows]."""
        voxels = objective.find_voxels(row_mask)
        if len(voxels) > MAX_VOXEL_FRACTION * len(objective.slope):
            suboperator, subobjective, rows = operator, objective, torch.arange(len(row_mask), device=row_mask.device)
        else:
            suboperator, (subobjective, rows) = operator.select_voxels(voxels), objective.select_voxels(voxels)
        fixed = multipliers.index_fill(1, rows, 0)
        return cls(suboperator, subobjective, rows, fixed, operator.apply_adjoint(objective.compute_dual(fixed)))

    def select_rows(self, values: Tensor) -> Tensor:
        """Return the working set's columns of `values` [sets, all rows]."""
        return values[:, self.rows]

    def expand_rows(self, multipliers: Tensor) -> Tensor:
        """Return the working set's `multipliers` merged with the fixed ones, [sets, all rows]."""
        return self.fixed.index_copy(1, self.rows, multipliers)
