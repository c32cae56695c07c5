"""The control points of photon beams, as an RTPLAN states them (IEC 61217)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from beamzero.cases.geometry.structure import Point


@dataclass(frozen=True)
class ControlPoints:
    """One beam: a static aperture, step and shoot, a sliding window or an arc.

    Between two control points, every position is linear in the monitor units. Jaws and leaves are in the collimator's
    frame, projected to the plane of the isocentre, and the leaves travel along X.
    """

    cumulative_mu: np.ndarray  # [points], of one fraction, non-decreasing from 0
    gantry_deg: np.ndarray  # [points], unwrapped: 181 to 539 is a full clockwise arc
    couch_deg: float
    collimator_deg: float
    jaws_mm: np.ndarray  # [points, X and Y, first and second]
    leaves_mm: np.ndarray  # [points, banks, pairs]: the physical ends
    leaf_boundaries_mm: np.ndarray  # [pairs + 1], ascending along Y
    isocentre_mm: Point | None = None  # LPS; None is the patient's

    @property
    def monitor_units(self) -> float:
        """The beam's monitor units in one fraction."""
        return float(self.cumulative_mu[-1])

    @property
    def is_arc(self) -> bool:
        return bool(np.ptp(self.gantry_deg))

    @property
    def travel_mm(self) -> np.ndarray:
        """The longest move of any leaf or jaw from each control point to the next, [points − 1]."""
        leaf_mm, jaw_mm = (np.abs(np.diff(mm, axis=0)).max(axis=(1, 2)) for mm in (self.leaves_mm, self.jaws_mm))
        return np.maximum(leaf_mm, jaw_mm)


@dataclass(frozen=True)
class ClinicBeam:
    """A treatment beam of a case's RTPLAN. Values that the RTPLAN does not state are None."""

    number: int  # BeamNumber
    control_points: ControlPoints
    fraction_count: int
    energy_mv: float | None = None
    is_flattened: bool | None = None  # false for a beam without a flattening filter
    sad_mm: float | None = None
    mu_per_min: float | None = None

    @property
    def course_control_points(self) -> ControlPoints:
        """`control_points` with the monitor units of all fractions."""
        return replace(self.control_points, cumulative_mu=self.fraction_count * self.control_points.cumulative_mu)

    def to_record(self) -> dict[str, object]:
        """Return the beam's entry in plan.json. `gantry_deg` has its first and last angle."""
        points = self.control_points
        return {
            "number": self.number,
            "gantry_deg": (points.gantry_deg[[0, -1]] % 360).round(3).tolist(),
            "arc_deg": round(float(np.abs(np.diff(points.gantry_deg)).sum()), 3),
            "couch_deg": points.couch_deg,
            "collimator_deg": points.collimator_deg,
            "energy_mv": self.energy_mv,
            "control_points": len(points.cumulative_mu),
            "monitor_units": points.monitor_units,
            "fractions": self.fraction_count,
        }
