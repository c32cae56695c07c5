"""Convex functions of dose in the form that splitting methods need.

Each block is h(m) = max over y of y·m − h*(y), for rows m [sets, rows] in Gy and multipliers y of that shape.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

TINY = 1e-30
UNLIMITED = 1e9  # the multiplier limit of a bound that must hold


class Block(Protocol):
    """A convex function h of `rows` [sets, rows], with the operations that involve its conjugate h*."""

    @property
    def size(self) -> Tensor:
        """The typical magnitude of each multiplier, [rows], which sets the step sizes."""

    def compute_value(self, rows: Tensor) -> Tensor:
        """Return h(`rows`), [sets]."""

    def compute_multipliers(self, rows: Tensor, step: Tensor) -> Tensor:
        """Return the y that maximises y·`rows` − h*(y) − Σ y² / (2·`step`), [sets, rows]."""

    def compute_gap(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        """Return h + h* − y·`rows`, [sets], which is zero only if y = `multipliers` is a subgradient at `rows`."""

    def compute_margin_gy(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        """Return how far each of `rows` can move while `multipliers` stays a subgradient, or 0 where it is not one."""

    def select_rows(self, indices: Tensor) -> Block:
        """Return the block on the rows at `indices`, which must include all rows with zero margin."""


@dataclass(frozen=True)
class Hinges:
    """Σ max(high·(m − knot), low·(m − knot))."""

    knot_gy: Tensor
    low: Tensor
    high: Tensor

    @property
    def size(self) -> Tensor:
        return self.high - self.low

    def compute_value(self, rows: Tensor) -> Tensor:
        offset = rows - self.knot_gy
        return torch.maximum(offset * self.low, offset * self.high).sum(dim=1)

    def compute_multipliers(self, rows: Tensor, step: Tensor) -> Tensor:
        return (rows - self.knot_gy).mul_(step).clamp_(self.low, self.high)

    def compute_gap(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        return self.compute_value(rows) - vecdot(multipliers, rows - self.knot_gy)

    def compute_margin_gy(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        return _compute_kink_margin_gy(rows - self.knot_gy, multipliers, self.low, self.high)

    def select_rows(self, indices: Tensor) -> Hinges:
        return Hinges(self.knot_gy[indices], self.low[indices], self.high[indices])


@dataclass(frozen=True)
class Quadratics:
    """½ Σ over·(m − upper)₊² + ½ Σ under·(lower − m)₊², with lower ≤ upper."""

    lower_gy: Tensor
    upper_gy: Tensor
    under: Tensor
    over: Tensor

    @property
    def size(self) -> Tensor:
        return torch.maximum(self.under, self.over)

    def compute_value(self, rows: Tensor) -> Tensor:
        above, below = (rows - self.upper_gy).relu_(), (self.lower_gy - rows).relu_()
        return 0.5 * (above.square_() @ self.over + below.square_() @ self.under)

    def compute_multipliers(self, rows: Tensor, step: Tensor) -> Tensor:
        above = (rows - self.upper_gy).relu_().mul_(self.over / (self.over + step))
        return above.addcmul_((rows - self.lower_gy).clamp_(max=0), self.under / (self.under + step)).mul_(step)

    def compute_gap(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        is_above = multipliers > 0
        limit, weight = torch.where(is_above, self.upper_gy, self.lower_gy), self.over.where(is_above, self.under)
        return self.compute_value(rows) - vecdot(multipliers, rows - limit - 0.5 * multipliers / weight.clamp(min=TINY))

    def compute_margin_gy(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        return torch.zeros_like(rows)

    def select_rows(self, indices: Tensor) -> Quadratics:
        return self


@dataclass(frozen=True)
class Extreme:
    """weight·max(sign·m)."""

    sign: int
    weight: float
    size: Tensor

    def compute_value(self, rows: Tensor) -> Tensor:
        return self.weight * (self.sign * rows).amax(dim=1)

    def compute_multipliers(self, rows: Tensor, step: Tensor) -> Tensor:
        values = self.sign * rows
        values -= values.amax(dim=1, keepdim=True)  # preserves float32 precision for the rows near the maximum
        return (values - _find_threshold(values, step, self.weight)).relu_().mul_(self.sign * step)

    def compute_gap(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        values = self.sign * rows
        return vecdot(multipliers.abs(), values.amax(dim=1, keepdim=True) - values)

    def compute_margin_gy(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        values = self.sign * rows
        return (values.amax(dim=1, keepdim=True) - values) * (multipliers == 0)

    def select_rows(self, indices: Tensor) -> Extreme:
        return replace(self, size=self.size[indices])


@dataclass(frozen=True)
class RowBound:
    """The constraint sign·(m − bound) ≤ 0 in every row or, with a `price` per Gy, a penalty on the mean excess."""

    name: str
    sign: int
    bound_gy: float
    share: Tensor
    size: Tensor
    price: float | None

    def compute_excess_gy(self, rows: Tensor) -> Tensor:
        """Return the largest violation of the bound among `rows`, [sets]."""
        return (self.sign * (rows - self.bound_gy)).amax(dim=1).relu_()

    def compute_value(self, rows: Tensor) -> Tensor:
        return (self.price or 0.0) * ((self.sign * (rows - self.bound_gy)).relu_() @ self.share)

    def compute_multipliers(self, rows: Tensor, step: Tensor) -> Tensor:
        unclamped = (rows - self.bound_gy).mul_(step).mul_(self.sign).relu_()
        return unclamped.clamp_(max=(self.price or UNLIMITED) * self.share).mul_(self.sign)

    def compute_gap(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        product = multipliers * (rows - self.bound_gy)
        return self.compute_value(rows) - product.sum(dim=1) if self.price else product.abs_().sum(dim=1)

    def compute_margin_gy(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        highest = (self.price or UNLIMITED) * self.share
        return _compute_kink_margin_gy(self.sign * (rows - self.bound_gy), self.sign * multipliers, 0.0, highest)

    def select_rows(self, indices: Tensor) -> RowBound:
        return replace(self, share=self.share[indices], size=self.size[indices])


@dataclass(frozen=True)
class RampBound:
    """The constraint ramp(m) ≤ bound or, with a `price` per Gy, a penalty on the excess."""

    name: str
    ramp: Hinges
    bound_gy: float
    size: Tensor
    price: float | None

    def compute_excess_gy(self, rows: Tensor) -> Tensor:
        """Return the violation of the bound at `rows`, [sets]."""
        return (self.ramp.compute_value(rows) - self.bound_gy).relu_()

    def compute_value(self, rows: Tensor) -> Tensor:
        return (self.price or 0.0) * self.compute_excess_gy(rows)

    def compute_multipliers(self, rows: Tensor, step: Tensor) -> Tensor:
        """Return the ramp's multipliers at `rows`, with the ramp weighted by the multiplier of the bound."""
        unclamped = (rows - self.ramp.knot_gy).mul_(step)
        min_weights, slope = self._compute_min_weights(unclamped)
        weight = _find_threshold(min_weights, slope.square() / step, self.bound_gy).clamp_(0, self.price or UNLIMITED)
        return unclamped.clamp_(weight * self.ramp.low, weight * self.ramp.high)

    def compute_gap(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        weight = self._compute_min_weights(multipliers)[0].amax(dim=1)
        ramp = self.ramp.compute_value(rows)
        product = weight * (ramp - self.bound_gy)
        slackness = self.compute_value(rows) - product if self.price else product.abs()
        return slackness + weight * ramp - vecdot(multipliers, rows - self.ramp.knot_gy)

    def compute_margin_gy(self, rows: Tensor, multipliers: Tensor) -> Tensor:
        """Return zeros, because each row changes the ramp's weight and so the multipliers of all rows."""
        return torch.zeros_like(rows)

    def select_rows(self, indices: Tensor) -> RampBound:
        return self

    def _compute_min_weights(self, multipliers: Tensor) -> tuple[Tensor, Tensor]:
        """Return the minimum ramp weight that allows each of `multipliers`, and the ramp's slope on that side."""
        slope = torch.where(multipliers > 0, self.ramp.high, self.ramp.low)
        return torch.where(slope != 0, multipliers / slope, 0), slope


def _compute_kink_margin_gy(offset_gy: Tensor, multipliers: Tensor, low: Tensor | float, high: Tensor) -> Tensor:
    """Return |`offset_gy`| from a kink where `multipliers` equals the slope on that side, `low` or `high`; else 0."""
    return offset_gy.abs() * (multipliers == high.where(offset_gy > 0, low))


def _find_threshold(values: Tensor, weights: Tensor, total: float) -> Tensor:
    """Return the threshold t [sets, 1] at which Σ `weights`·(`values` − t)₊ equals `total`."""
    values, order = values.sort(dim=1, descending=True)
    weights = weights.gather(1, order)
    thresholds = ((values * weights).cumsum(dim=1) - total) / weights.cumsum(dim=1).clamp_(min=TINY)
    return thresholds.amax(dim=1, keepdim=True)
