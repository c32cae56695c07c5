"""An objective as a sum of simple convex blocks, each on rows that are linear in the dose."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from beamzero.errors import InputError
from beamzero.fmo.objectives.blocks import Block, Hinges, Quadratics, RampBound, RowBound
from beamzero.fmo.objectives.smooth import SmoothObjective


@dataclass(frozen=True)
class Rows:
    """The linear map α·dose + (1−α)·mean dose on the voxels in `part`. If α is 0, it has a single row."""

    part: slice
    alpha: float = 1.0
    share: Tensor | None = None  # the weights of the mean, unless α is 1

    def __len__(self) -> int:
        return self.part.stop - self.part.start if self.alpha else 1

    def compute_rows(self, dose: Tensor) -> Tensor:
        """Return the rows [sets, rows] of `dose` [sets, voxels]."""
        part_dose = dose[:, self.part]
        if self.share is None:
            return part_dose
        mean = part_dose @ self.share[:, None]
        return torch.lerp(mean, part_dose, self.alpha) if self.alpha else mean

    def add_adjoint(self, multipliers: Tensor, dual: Tensor) -> None:
        """Add the adjoint of `multipliers` [sets, rows] to `dual` [sets, voxels], in place."""
        part_dual = dual[:, self.part].add_(multipliers, alpha=self.alpha)
        if self.share is not None:
            part_dual.addcmul_(multipliers.sum(dim=1, keepdim=True), self.share, value=1 - self.alpha)


class Composite:
    """F(d) = slope·d + Σ block(its rows of d). The rows of all `blocks` are concatenated in one array."""

    def __init__(self, slope: Tensor, blocks: Sequence[tuple[Block, Sequence[Rows]]], smoothing: float = 0.0) -> None:
        self.slope, self.smoothing = slope, smoothing
        self.blocks = [block for block, _ in blocks]
        self.is_linear = not any(isinstance(block, Quadratics) for block in self.blocks)  # piecewise
        self.size = torch.cat([block.size for block in self.blocks])
        self.is_concentrated = torch.cat(  # 1 for the rows whose multipliers may far exceed `size`
            [torch.full_like(b.size, not isinstance(b, Hinges | Quadratics)) for b in self.blocks]
        )
        self._group_counts = [len(group) for _, group in blocks]
        self._rows = [rows for _, group in blocks for rows in group]
        self._row_counts = [len(rows) for rows in self._rows]
        self._block_counts = [len(block.size) for block in self.blocks]

    def compute_rows(self, dose: Tensor) -> Tensor:
        """Return the rows of all blocks, [sets, rows], for `dose` [sets, voxels]."""
        return torch.cat([rows.compute_rows(dose) for rows in self._rows], dim=1)

    def apply_adjoint(self, multipliers: Tensor) -> Tensor:
        """Return the adjoint of `compute_rows` applied to `multipliers`, [sets, voxels]."""
        dual = multipliers.new_zeros(len(multipliers), len(self.slope))
        for rows, part in zip(self._rows, multipliers.split_with_sizes(self._row_counts, dim=1), strict=True):
            rows.add_adjoint(part, dual)
        return dual

    def compute_dual(self, multipliers: Tensor) -> Tensor:
        """Return the derivative of F with respect to each voxel's dose, [sets, voxels], given `multipliers`."""
        return self.apply_adjoint(multipliers).add_(self.slope)

    def compute_value(self, dose: Tensor) -> Tensor:
        """Return F(`dose`), [sets]."""
        return sum((b.compute_value(part) for b, part in self.split_rows(self.compute_rows(dose))), dose @ self.slope)

    def compute_multipliers(self, rows: Tensor, step: Tensor) -> Tensor:
        """Concatenate `Block.compute_multipliers` of all blocks."""
        return torch.cat([block.compute_multipliers(*args) for block, *args in self.split_rows(rows, step)], dim=1)

    def compute_gap(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        """Sum `Block.compute_gap` over all blocks."""
        return torch.stack([b.compute_gap(*args) for b, *args in self.split_rows(rows, multipliers)]).sum(dim=0)

    def compute_margin_gy(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        """Concatenate `Block.compute_margin_gy` of all blocks."""
        return torch.cat([b.compute_margin_gy(*args) for b, *args in self.split_rows(rows, multipliers)], dim=1)

    def find_voxels(self, row_mask: Tensor) -> Tensor:
        """Return the indices of the voxels that the rows in `row_mask` [rows] depend on, or that any mean does."""
        used = torch.zeros_like(self.slope, dtype=torch.bool)
        used[:1] = True  # an operator needs a voxel
        for rows, part in zip(self._rows, row_mask.split_with_sizes(self._row_counts), strict=True):
            used[rows.part] |= part if rows.share is None else True
        return used.nonzero().squeeze(1)

    def select_voxels(self, voxels: Tensor) -> tuple[Composite, Tensor]:
        """Return the objective on `voxels`, and the indices of its rows among the rows of this one.

        `voxels` comes from `find_voxels`, for a mask that includes every row with zero margin.
        """
        ends = torch.searchsorted(voxels, self._ends).tolist()
        parts, blocks, indices, first = iter(zip(self._rows, ends, strict=True)), [], [], 0
        for block, count in zip(self.blocks, self._group_counts, strict=True):
            group, row_indices, offset = [], [], 0
            for rows, (start, stop) in islice(parts, count):
                group.append(replace(rows, part=slice(start, stop)))
                row_indices.append(voxels[start : start + len(group[-1])] + (offset - rows.part.start))
                offset += len(rows)
            block_indices = torch.cat(row_indices)
            blocks.append((block.select_rows(block_indices), group))
            indices.append(block_indices + first)
            first += offset
        return Composite(self.slope[voxels], blocks, self.smoothing), torch.cat(indices)

    def compute_excess_gy(self, dose: Tensor) -> Tensor:
        """Return the largest violation of any bound by `dose`, [sets]."""
        excess = dose.new_zeros(len(dose))
        for block, part in self.split_rows(self.compute_rows(dose)):
            if isinstance(block, RowBound | RampBound):
                excess = torch.maximum(excess, block.compute_excess_gy(part))
        return excess

    def list_active_bounds(self, multipliers: Tensor) -> list[str]:
        """Return the names of the bounds with a significant part of one set's `multipliers` [rows]."""
        loads = {
            block.name: float(part.abs().sum())
            for block, part in self.split_rows(multipliers[None])
            if isinstance(block, RowBound | RampBound)
        }
        return [name for name, load in loads.items() if load >= 1e-3 * max(loads.values())]

    @cached_property
    def _ends(self) -> Tensor:
        return torch.tensor([(rows.part.start, rows.part.stop) for rows in self._rows], device=self.slope.device)

    def split_rows(self, *arrays: Tensor) -> Iterator[tuple]:
        """Yield each block with its columns of each of `arrays` [sets, rows]."""
        return zip(self.blocks, *(a.split_with_sizes(self._block_counts, dim=1) for a in arrays), strict=True)


def build_convex_composite(objective: SmoothObjective) -> Composite:
    """Return `objective`, least squares or convex penalties, as blocks. Raise `InputError` for other penalties."""
    limits = (objective.lower_gy, objective.upper_gy, objective.under, objective.over)
    layers = [Rows(slice(0, len(objective.slope)))] * len(objective.over)
    blocks: list[tuple[Block, list[Rows]]] = [(Quadratics(*(a.flatten() for a in limits)), layers)]
    for term in objective.terms:
        if not term.penalty.is_built_in:
            raise InputError(f"the registered penalty {term.penalty.type} needs fmo.solver=auto")
        if term.penalty.type != "mean_overdose":
            raise InputError(
                f"{term.penalty.type} penalties are not convex, which chambolle_pock and admm need; use fmo.solver=auto"
            )
        limit, weight = (term.share.new_full((1,), a) for a in (term.penalty.dose_gy, term.weight))
        blocks.append((Quadratics(limit, limit, 0 * weight, weight), [Rows(term.part, 0.0, term.share)]))
    return Composite(objective.slope, blocks, objective.smoothing)
