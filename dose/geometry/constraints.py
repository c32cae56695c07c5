"""The constraints that the user puts on a set of beams."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from beamzero.dose.geometry.candidates import SAME_ANGLE_DEG, parse_angle_pairs
from beamzero.errors import InputError


def has_only_number_pairs(values: list[Any]) -> bool:
    """Return whether every item of `values` is a pair of numbers."""
    return all(np.shape(pair) == (2,) and np.asarray(pair).dtype.kind in "if" for pair in values)


@dataclass
class Constraints:
    """The user's constraints on a beam set. All angles are IEC 61217 gantry and couch angles, in degrees."""

    # Pairs [from, to] by rising gantry angle, inclusive.
    forbidden: list[Any] = field(default_factory=list)
    fixed: list[Any] = field(default_factory=list)  # beams that every set must have: gantry, or [gantry, couch]
    min_separation_deg: float = 0.0  # between the directions of any two beams
    avoid_artefacts: bool = True  # exclude angles that enter through metal or truncated anatomy
    forbidden_couch: list[Any] = field(default_factory=list)  # like `forbidden`, by rising couch angle
    max_couch_angles: int | None = None  # the maximum number of distinct couch angles in a set, 0° included

    def __post_init__(self) -> None:
        if not has_only_number_pairs(self.forbidden):
            raise InputError("constraints.forbidden takes pairs of gantry angles, as in [[150,210]]")
        if not has_only_number_pairs(self.forbidden_couch):
            raise InputError("constraints.forbidden_couch takes pairs of couch angles, as in [[60,90],[270,300]]")
        parse_angle_pairs(self.fixed, "constraints.fixed")
        if not np.isfinite([*np.ravel(self.forbidden), *np.ravel(self.forbidden_couch), self.min_separation_deg]).all():
            raise InputError("constraints: angles must be finite")
        if self.max_couch_angles is not None and self.max_couch_angles < 1:
            raise InputError("constraints.max_couch_angles must be at least 1")

    def mask_forbidden(self, gantry_deg: np.ndarray, couch_deg: np.ndarray | None = None) -> np.ndarray:
        """Return a mask of the beams whose `gantry_deg`, or `couch_deg` if passed, lies in a forbidden sector."""
        inside = _mask_sectors(gantry_deg, self.forbidden)
        return inside if couch_deg is None else inside | _mask_sectors(couch_deg, self.forbidden_couch)


def _mask_sectors(angles_deg: np.ndarray, sectors: list[Any]) -> np.ndarray:
    inside = np.zeros(len(angles_deg), dtype=bool)
    for start, stop in sectors:
        width = 360 if stop - start >= 360 else (stop - start) % 360
        inside |= (angles_deg - start) % 360 <= width + SAME_ANGLE_DEG
    return inside
