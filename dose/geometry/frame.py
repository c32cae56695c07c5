"""A beam's direction and field axes in the patient's coordinates (LPS)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from beamzero.cases.case import HFS_ANGLE_TRANSFORMS, Position


def measure_arc_deg(a: np.ndarray | float, b: np.ndarray | float) -> np.ndarray:
    """Return the circular distance between the angles `a` and `b`, from 0° to 180°."""
    return np.abs((np.subtract(a, b) + 180) % 360 - 180)


def to_signed_deg(angle_deg: np.ndarray | float) -> np.ndarray:
    """Return `angle_deg` wrapped to [−180°, 180°), so that 270° becomes −90°."""
    return np.add(angle_deg, 180) % 360 - 180


def measure_angle_deg(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the angle between the unit vectors `a` and `b` [..., 3], rounded so that equal angles compare equal."""
    return np.degrees(2 * np.arctan2(np.linalg.norm(a - b, axis=-1), np.linalg.norm(a + b, axis=-1))).round(6)


@dataclass(frozen=True)
class BeamFrame:
    """A beam's axes, from its IEC 61217 gantry, couch and collimator angles and the patient position."""

    gantry_deg: float
    couch_deg: float = 0.0
    position: Position = "HFS"
    collimator_deg: float = 0.0  # anticlockwise as seen from the source: at 90°, X points towards the gantry

    @property
    def patient_deg(self) -> float:
        """The source's angle relative to the patient with the couch at 0°: 0° is anterior, and 90° is left."""
        turn_deg, sign, _ = HFS_ANGLE_TRANSFORMS[self.position]
        return (turn_deg + sign * self.gantry_deg) % 360

    @property
    def feet_first(self) -> bool:
        return self.position in ("FFS", "FFP")

    @cached_property
    def view_axes(self) -> np.ndarray:
        """The beam's-eye view, [3, 3]. Its rows are across, up and towards the source. Leaves travel across.

        The view rotates with the collimator, and has the head at the top when that is at 0°. Dose is computed in this
        view, so it depends on where the source is and not on how the patient lies.
        """
        gantry, couch = np.radians([self.patient_deg, HFS_ANGLE_TRANSFORMS[self.position][2] * self.couch_deg])
        across = np.cos(gantry) * np.cos(couch), np.sin(gantry), -np.cos(gantry) * np.sin(couch)
        up = np.sin(couch), 0.0, np.cos(couch)
        source = np.sin(gantry) * np.cos(couch), -np.cos(gantry), -np.sin(gantry) * np.sin(couch)
        axes = np.array([across, up, source])
        if self.collimator_deg:
            cos, sin = np.cos(np.radians(self.collimator_deg)), np.sin(np.radians(self.collimator_deg))
            axes[:2] = np.array([[cos, sin], [-sin, cos]]) @ axes[:2]
        return axes

    @property
    def collimator_axes(self) -> np.ndarray:
        """The rows are the collimator's X and Y, and towards the source. Feet first, the view is upside down."""
        return np.diag([-1, -1, 1]) @ self.view_axes if self.feet_first else self.view_axes

    @property
    def direction(self) -> np.ndarray:
        """The unit vector from the isocentre to the source."""
        return self.view_axes[2]

    def rotate_direction(self, turn_deg: float, heading_deg: float = 0.0) -> np.ndarray:
        """Return the unit vector `turn_deg` away from this beam's direction, along the great circle at `heading_deg`.

        Heading 0° is the way that the gantry turns, and 90° is out of the gantry's plane, towards the gantry.
        """
        turn, heading = np.radians([turn_deg, heading_deg - self.collimator_deg])
        steps = np.array([np.sin(turn) * np.cos(heading), np.sin(turn) * np.sin(heading), np.cos(turn)])
        return steps @ self.collimator_axes
