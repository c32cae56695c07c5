"""The beams that a plan may choose from, and how their directions relate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any

import numpy as np

from beamzero.cases.case import Position
from beamzero.dose.geometry.frame import BeamFrame, measure_angle_deg, measure_arc_deg, to_signed_deg
from beamzero.errors import InputError

MAX_CANDIDATES = 360
SAME_ANGLE_DEG = 1e-3
STEP_TOLERANCE = 0.75  # maximum distance from a step's end to the matched candidate, in steps
MAX_COUCH_STEPS = 2.1  # maximum couch rotation to the matched candidate, in steps
SPHERE_STEP_DEG = 6
COUCH_STRIDES = np.array([1, 2, 3, 5, 10])  # in steps; each divides half a turn
COUCH_TRAVEL_DEG = 90.0  # either way
COPLANAR_STEP_DEG = 4.0  # of `sides`
NEIGHBOUR_COUNT = 6

Angles = Sequence[float | Sequence[float]] | np.ndarray  # each a gantry angle, or a pair of gantry and couch

_get_frame = lru_cache(maxsize=4096)(BeamFrame)  # tasks share their frames, which cache their axes


def parse_angle_pairs(angles_deg: Angles, option: str = "angles") -> np.ndarray:
    """Return `angles_deg` as gantry and couch angles [beams, 2] in [0°, 360°). A plain number has couch 0°.

    `option` is the name that the error message gives to invalid input.
    """
    pairs: list[Any] = [(beam, 0) if isinstance(beam, Real) else beam for beam in angles_deg]
    for pair in pairs:
        is_pair = isinstance(pair, Sequence | np.ndarray) and len(pair) == 2
        if not (is_pair and all(isinstance(a, Real) and not isinstance(a, bool) and math.isfinite(a) for a in pair)):
            raise InputError(f"{option} takes finite gantry angles, or pairs of gantry and couch: [0,180,[30,270]]")
    return np.round(np.array(pairs, dtype=float).reshape(-1, 2) % 360, 3) % 360


def list_sphere_angles_deg() -> np.ndarray:
    """Return gantry and couch angles [directions, 2] that cover the sphere about evenly, excluding couch 0°.

    Both are multiples of the step, so that beams can share a couch angle. The couch moves a beam less the nearer the
    gantry is to vertical, so it takes longer strides there. Couch 90° is left out, as 270° gives its directions.
    """
    pairs = []
    for gantry_deg in range(0, 360, SPHERE_STEP_DEG):
        if gantry_deg % 180:
            stride = COUCH_STRIDES[np.abs(np.log(COUCH_STRIDES * abs(np.sin(np.radians(gantry_deg))))).argmin()]
            couches_deg = np.arange(-COUCH_TRAVEL_DEG, COUCH_TRAVEL_DEG, SPHERE_STEP_DEG)
            pairs += [(gantry_deg, c % 360) for c in couches_deg if c and not c % (stride * SPHERE_STEP_DEG)]
    return np.array(pairs)


@dataclass(frozen=True)
class Candidates:
    """Beams in any order and any arrangement: a ring, a sphere, or the few that supplied matrices have.

    Other modules identify a beam by its index here. Nearest, opposed and mirrored beams are found by direction.
    """

    gantry_deg: np.ndarray  # [candidates]
    couch_deg: np.ndarray  # [candidates]
    position: Position = "HFS"
    collimator_deg: np.ndarray | float = 0.0  # [candidates], or one angle for all

    @classmethod
    def from_gantry_angles(cls, gantry_deg: Sequence[float] | np.ndarray, position: Position = "HFS") -> Candidates:
        """Return one candidate at each distinct angle of `gantry_deg`, in ascending order, with the couch at 0°."""
        angles = np.unique(np.round(np.asarray(gantry_deg, dtype=float) % 360, 3))
        return cls(angles, np.zeros_like(angles), position)

    @classmethod
    def from_angles(cls, angles_deg: Angles, position: Position = "HFS") -> Candidates:
        """Return one candidate at each distinct pair of `angles_deg`.

        The order is by couch angle from 270° through 0° to 90°, then by gantry angle. Every sorted set therefore lists
        its beams in the order that minimises couch travel.
        """
        gantry_deg, couch_deg = np.unique(parse_angle_pairs(angles_deg), axis=0).T
        order = np.lexsort((gantry_deg, to_signed_deg(couch_deg)))
        return cls(gantry_deg[order], couch_deg[order], position)

    def select_beams(self, beams: np.ndarray) -> Candidates:
        """Return the candidates that `beams`, an index array or a mask, selects."""
        collimator_deg = np.broadcast_to(self.collimator_deg, len(self))[beams]
        return Candidates(self.gantry_deg[beams], self.couch_deg[beams], self.position, collimator_deg)

    def __len__(self) -> int:
        return len(self.gantry_deg)

    @cached_property
    def frames(self) -> tuple[BeamFrame, ...]:
        angles_deg = np.column_stack(np.broadcast_arrays(self.gantry_deg, self.couch_deg, self.collimator_deg)).tolist()
        return tuple(_get_frame(gantry, couch, self.position, collimator) for gantry, couch, collimator in angles_deg)

    @cached_property
    def directions(self) -> np.ndarray:
        """Unit vectors towards the sources in the patient's LPS, [candidates, 3]."""
        return np.array([frame.direction for frame in self.frames])

    @property
    def patient_deg(self) -> np.ndarray:
        """Each beam's `BeamFrame.patient_deg`, which gives its direction only if the beams are coplanar."""
        return np.array([frame.patient_deg for frame in self.frames])

    def to_gantry_deg(self, patient_deg: np.ndarray) -> np.ndarray:
        """Return the gantry angles that give the patient-relative angles `patient_deg`, with the couch at 0°."""
        # Each position's mapping is its own inverse.
        return np.array([BeamFrame(angle, 0.0, self.position).patient_deg for angle in patient_deg])

    @cached_property
    def coplanar(self) -> bool:
        return bool(np.all(measure_arc_deg(self.couch_deg, 0) < SAME_ANGLE_DEG))

    @cached_property
    def separation_deg(self) -> np.ndarray:
        """The angle between the directions of every two beams, [candidates, candidates]."""
        return np.degrees(np.arccos((self.directions @ self.directions.T).clip(-1, 1))).round(6).round(3)

    def find_nearest(self, direction: np.ndarray, among: np.ndarray | None = None) -> int:
        """Return the candidate closest to the unit vector `direction`, out of the indices `among` or out of all.

        Ties go to the first.
        """
        among = np.arange(len(self)) if among is None else among
        return int(among[measure_angle_deg(self.directions[among], direction).argmin()])

    def find_rotated(
        self, beam: int, turn_deg: float, among: np.ndarray | None = None, heading_deg: float = 0.0
    ) -> int:
        """Return the `nearest` candidate to `beam` rotated by `turn_deg` along `heading_deg`."""
        return self.find_nearest(self.frames[beam].rotate_direction(turn_deg, heading_deg), among)

    def find_opposed(self, beam: int, among: np.ndarray | None = None) -> int:
        """Return the `nearest` candidate to the direction opposite to `beam`."""
        return self.find_nearest(-self.directions[beam], among)

    def find_mirrored(self, beam: int, among: np.ndarray | None = None) -> int:
        """Return the `nearest` candidate to the left-right reflection of `beam`."""
        return self.find_nearest(self.directions[beam] * [-1, 1, 1], among)

    @cached_property
    def sides(self) -> np.ndarray:
        """[candidates, headings, 2]: the candidates a step ahead of and behind each beam, or else that beam twice.

        The headings are along and across the plane of the gantry. Near the vertical, the couch mostly rotates the
        field about its axis, so a candidate that needs a large couch rotation is rejected.
        """
        step_deg, beams = COPLANAR_STEP_DEG if self.coplanar else SPHERE_STEP_DEG, np.arange(len(self))[:, None, None]
        axes = np.array([frame.collimator_axes for frame in self.frames])
        headings = np.radians([0.0, 90.0] - np.broadcast_to(self.collimator_deg, len(self))[:, None])[..., None]
        tangents = np.cos(headings) * axes[:, None, 0] + np.sin(headings) * axes[:, None, 1]
        turns = np.radians([step_deg, -step_deg])[:, None]
        ends = np.sin(turns) * tangents[:, :, None] + np.cos(turns) * axes[:, None, None, 2]
        cosines = (ends.reshape(-1, 3) @ self.directions.T).astype(np.float32)  # rounding sends ties to the first
        nearest = cosines.argmax(axis=1).reshape(-1, 2, 2)
        is_close = np.vecdot(ends, self.directions[nearest]) > np.cos(np.radians(STEP_TOLERANCE * step_deg))
        is_close &= measure_arc_deg(self.couch_deg[nearest], self.couch_deg[beams]) <= MAX_COUCH_STEPS * step_deg
        return np.where(is_close.all(axis=2, keepdims=True), nearest, beams)

    @cached_property
    def neighbours(self) -> np.ndarray:
        """[candidates, NEIGHBOUR_COUNT]: the nearest beams to each beam. A ring has two, and then the beam itself."""
        count = min(2 if self.coplanar else NEIGHBOUR_COUNT, len(self) - 1)
        table = np.arange(len(self))[:, None].repeat(NEIGHBOUR_COUNT, axis=1)
        distances_deg = np.where(np.eye(len(self), dtype=bool), np.inf, self.separation_deg)
        table[:, :count] = distances_deg.argpartition(count, axis=1)[:, :count]
        return table

    def index_of(self, angles_deg: Angles) -> tuple[int, ...]:
        """Return the sorted indices of the candidates at `angles_deg`. An ambiguous gantry angle means couch 0°."""
        beams = []
        for entry, (gantry_deg, couch_deg) in zip(angles_deg, parse_angle_pairs(angles_deg), strict=True):
            found = np.flatnonzero(measure_arc_deg(self.gantry_deg, gantry_deg) < SAME_ANGLE_DEG)
            if len(found) > 1 or not isinstance(entry, Real):
                found = found[measure_arc_deg(self.couch_deg[found], couch_deg) < SAME_ANGLE_DEG]
            if len(found) != 1:
                requested = f"gantry angle {gantry_deg:g}" + (f" and couch angle {couch_deg:g}" if couch_deg else "")
                listed = ", ".join(self.format_beam(beam) for beam in range(len(self)))
                raise InputError(f"no single candidate beam has {requested}; there are {listed}")
            beams.append(int(found[0]))
        if len(set(beams)) < len(beams):
            raise InputError("a beam is given twice")
        return tuple(sorted(beams))

    def format_beam(self, beam: int) -> str:
        """Return the text of `beam` in the syntax of the option `angles=`."""
        gantry_deg, couch_deg = self.gantry_deg[beam], self.couch_deg[beam]
        return f"[{gantry_deg:g},{couch_deg:g}]" if couch_deg else f"{gantry_deg:g}"
