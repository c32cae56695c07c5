"""Detects the beam directions that cause a collision or enter through unscanned anatomy.

A scan shows part of a patient. The rest is modelled as a prism at each end, which errs on the large side. Positions
are in the patient's LPS and relative to the isocentre.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from beamzero.cases.patient import Patient
from beamzero.dose.machine.model import Clearance

# A section is kept as its outermost point along each of these directions of the axial plane.
NORMALS = np.array([(np.cos(angle), np.sin(angle)) for angle in np.arange(32) * np.pi / 16])
SAMPLE_MM = 15.0  # spacing of the points that sample a surface
END_MM = 10.0  # the end of the body is the union of its slices this close to it, as the last may be partly filled
CROWN_CM2 = 80.0  # an end smaller than this, with air beyond it, is the top of the head; a neck is larger
CAP_MM = 5.0  # an end that tapers to a point within this distance is the top of the head too, even without air beyond
MAX_HEAD_MM = 250.0
HEAD_MM, TRUNK_MM = (170.0, 220.0), (460.0, 220.0)  # the minimum width and depth of what lies beyond the scan
HEAD_AND_NECK_MM, MIN_ABOVE_MM = 320.0, 30.0  # from the shoulders to the crown, and the minimum extension
ABOVE_TRUNK_MM, BELOW_MM = 1000.0, 1800.0  # how far the patient may go on from the trunk up, or from anywhere down
COUCH_OVERHANG_MM = 50.0  # beyond the head
FIELD_EDGE_MM = 10.0  # of aperture and penumbra round the target
TARGET_POINT_COUNT = 200


@dataclass(frozen=True)
class Extension:
    """The part of the patient beyond one end of the scan."""

    outline_mm: np.ndarray  # [NORMALS, 2]
    start_mm: float  # along the patient, at the scan's end
    end_mm: float

    def mask_crossing_sources(self, sources_mm: np.ndarray, points_mm: np.ndarray) -> np.ndarray:
        """Return a mask [n] of the `sources_mm` [n, 3] whose ray to any of `points_mm` [m, 3] crosses this prism."""
        outward = np.sign(self.end_mm - self.start_mm)
        # The prism is where faces · p ≤ limits.
        faces = np.vstack([np.pad(NORMALS, ((0, 0), (0, 1))), [0, 0, -outward], [0, 0, outward]])
        sides_mm = np.vecdot(self.outline_mm, NORMALS) + FIELD_EDGE_MM
        limits_mm = np.r_[sides_mm, -outward * self.start_mm, outward * self.end_mm]
        heights_mm = faces @ points_mm.T
        slack_mm, crossed = limits_mm[:, None] - heights_mm, np.zeros(len(sources_mm), dtype=bool)
        for row in np.flatnonzero(outward * sources_mm[:, 2] > outward * self.start_mm):
            run_mm = (faces @ sources_mm[row])[:, None] - heights_mm
            reach = slack_mm / np.where(run_mm == 0, 1e-9, run_mm)
            enter, leave = np.where(run_mm < 0, reach, 0).max(axis=0), np.where(run_mm < 0, 1, reach).min(axis=0)
            crossed[row] = np.any(np.maximum(enter, 0) < np.minimum(leave, 1))
        return crossed


class CollisionModel:
    """The whole patient on the couch: what the scan shows, and the `extensions` beyond its cut ends."""

    def __init__(self, patient: Patient) -> None:
        grid, body = patient.grid, patient.case.body
        self._patient, self._spacing_mm = patient, np.array(grid.spacing_mm)
        self._origin_mm = grid.origin_mm - patient.isocentre_mm
        slices = np.flatnonzero(body.any(axis=(0, 1)))
        heights_mm = self._origin_mm[2] + slices * self._spacing_mm[2]
        outlines_mm = np.array([self._find_outline(body[:, :, index]) for index in slices])
        self._skin_mm = np.column_stack([outlines_mm.reshape(-1, 2), np.repeat(heights_mm, len(NORMALS))])
        self._down = -1 if patient.case.position in ("HFP", "FFP") else 1  # the sign of y towards the floor
        self._couch_mm = self._down * (self._down * self._skin_mm[:, 1]).max()

        bottom_mm, top_mm = heights_mm[[0, -1]] + self._spacing_mm[2] * np.array([-0.5, 0.5])
        count = 1 + int(END_MM / self._spacing_mm[2])
        bottom, top = (np.asarray(body[:, :, end].any(axis=2)) for end in (slices[:count], slices[-count:]))
        self.extensions = [Extension(self._expand_outline(bottom, TRUNK_MM), bottom_mm, bottom_mm - BELOW_MM)]
        top_cm2 = np.count_nonzero(top) * self._spacing_mm[:2].prod() / 100
        is_crown = slices[-1] < grid.shape[2] - 1 and top_cm2 <= CROWN_CM2
        if not is_crown and not self._has_cap(body[:, :, slices[-count - 2 :]]):
            min_mm, length_mm = TRUNK_MM, ABOVE_TRUNK_MM
            if np.ptp(self._find_outline(top)[:, 0]) < MAX_HEAD_MM:
                shoulders_mm = heights_mm[np.ptp(outlines_mm[..., 0], axis=1) >= MAX_HEAD_MM].max(initial=bottom_mm)
                min_mm, length_mm = HEAD_MM, max(HEAD_AND_NECK_MM - (top_mm - shoulders_mm), MIN_ABOVE_MM)
            self.extensions.append(Extension(self._expand_outline(top, min_mm), top_mm, top_mm + length_mm))
            top_mm += length_mm
        self._length_mm = bottom_mm - BELOW_MM, top_mm

    def mask_patient_collisions(self, directions: np.ndarray, clearance: Clearance) -> np.ndarray:
        """Return a mask [n] of the source `directions` [n, 3] at which the gantry head is within the margin of the
        body.
        """
        beyond_mm = [_extend_section(part.outline_mm, part.start_mm, part.end_mm) for part in self.extensions]
        return _detect_collisions(np.vstack([self._skin_mm, *beyond_mm]), directions, clearance)

    def mask_couch_collisions(self, directions: np.ndarray, clearance: Clearance) -> np.ndarray:
        """Return a mask [n] of the source `directions` [n, 3] at which the gantry head is within the margin of the
        couch.

        The patient is assumed to lie on the middle of the couch top.
        """
        middle_mm = (self._skin_mm[:, 0].min() + self._skin_mm[:, 0].max()) / 2
        across_mm = middle_mm + clearance.couch_width_mm * np.linspace(-0.5, 0.5, 9)
        levels_mm = self._couch_mm + self._down * np.array([0, clearance.couch_thickness_mm])
        section_mm = np.array([(x, y) for x in across_mm for y in levels_mm])
        # Feet first, the couch goes on past the head to its pedestal.
        overhang_mm = COUCH_OVERHANG_MM if self._patient.case.position in ("HFS", "HFP") else ABOVE_TRUNK_MM
        couch_mm = _extend_section(section_mm, self._length_mm[0], self._length_mm[1] + overhang_mm)
        return _detect_collisions(couch_mm, directions, clearance)

    def mask_unscanned_entries(self, directions: np.ndarray, sad_mm: float) -> np.ndarray:
        """Return a mask [n] of the source `directions` [n, 3] with a ray to the target through unscanned anatomy."""
        surface_mm = self._patient.grid.compute_points_mm(self._patient.target_surface) - self._patient.isocentre_mm
        # The rays that matter are those to the target's outermost points.
        probes = np.random.default_rng(0).normal(size=(TARGET_POINT_COUNT, 3))
        outermost_mm = surface_mm[np.unique([(surface_mm @ probe).argmax() for probe in probes])]
        return np.any(
            [part.mask_crossing_sources(sad_mm * directions, outermost_mm) for part in self.extensions], axis=0
        )

    def measure_extent_mm(self, directions: np.ndarray) -> np.ndarray:
        """Return the extent [n] of the scanned body from the isocentre along each of `directions` [n, 3]."""
        return np.asarray((directions @ self._skin_mm.T).max(axis=1))

    def _has_cap(self, end: np.ndarray) -> bool:
        """Return whether the body's uppermost slices `end` [x, y, slices] close like the top of a head.

        Near the apex of a smooth cap, the area of a section is proportional to its distance from the apex. The last
        slice is left out of that extrapolation, as it may be partly filled.
        """
        areas_cm2 = np.count_nonzero(end, axis=(0, 1)) * self._spacing_mm[:2].prod() / 100
        if len(areas_cm2) < 3 or areas_cm2[-1] > CROWN_CM2 or areas_cm2[0] <= areas_cm2[-2]:
            return False
        slope_cm2_per_slice = (areas_cm2[0] - areas_cm2[-2]) / (len(areas_cm2) - 2)
        missing_mm = (areas_cm2[-2] / slope_cm2_per_slice - 1.5) * self._spacing_mm[2]
        return bool(missing_mm <= CAP_MM and np.ptp(self._find_outline(end[:, :, 0])[:, 0]) < MAX_HEAD_MM)

    def _find_outline(self, section: np.ndarray) -> np.ndarray:
        """Return the outermost voxel corners [NORMALS, 2] of the mask `section` [x, y]."""
        rows = np.flatnonzero(section.any(axis=1))
        ends = section[rows].argmax(axis=1), section.shape[1] - 1 - section[rows, ::-1].argmax(axis=1)
        index = np.column_stack([np.tile(rows, 2), np.concatenate(ends)])
        points_mm = self._origin_mm[:2] + index * self._spacing_mm[:2]
        return points_mm[(points_mm @ NORMALS.T).argmax(axis=0)] + np.sign(NORMALS.round(9)) * self._spacing_mm[:2] / 2

    def _expand_outline(self, section: np.ndarray, min_mm: tuple[float, float]) -> np.ndarray:
        """Return the outline [NORMALS, 2] of `section` and an ellipse on the couch, of width and depth `min_mm`."""
        hull_mm, radii_mm = self._find_outline(section), np.array(min_mm) / 2
        centre_mm = (hull_mm[:, 0].min() + hull_mm[:, 0].max()) / 2, self._couch_mm - self._down * radii_mm[1]
        ellipse_mm = centre_mm + radii_mm**2 * NORMALS / np.linalg.norm(radii_mm * NORMALS, axis=1, keepdims=True)
        return np.where((np.vecdot(hull_mm - ellipse_mm, NORMALS) > 0)[:, None], hull_mm, ellipse_mm)


def _extend_section(section_mm: np.ndarray, start_mm: float, end_mm: float) -> np.ndarray:
    """Return points [n, 3] that repeat `section_mm` [m, 2] along z, from `start_mm` to `end_mm`."""
    heights_mm = np.linspace(start_mm, end_mm, int(abs(end_mm - start_mm) / SAMPLE_MM) + 2)
    return np.column_stack([np.tile(section_mm, (len(heights_mm), 1)), np.repeat(heights_mm, len(section_mm))])


def _detect_collisions(points_mm: np.ndarray, directions: np.ndarray, clearance: Clearance) -> np.ndarray:
    """Return a mask of the `directions` at which any of `points_mm` is in the head's cylinder plus the margin."""
    face_mm, radius_mm = clearance.head_face_mm - clearance.margin_mm, clearance.head_radius_mm + clearance.margin_mm
    points_mm = points_mm[np.vecdot(points_mm, points_mm) > face_mm**2]  # no others can reach the head
    squared_mm2 = np.vecdot(points_mm, points_mm)
    # A point is within the radius of the axis if it is this far along it.
    min_along_mm = np.maximum(face_mm, np.sqrt(np.maximum(squared_mm2 - radius_mm**2, 0)))
    return np.array([np.any(points_mm @ direction > min_along_mm) for direction in directions], dtype=bool)
