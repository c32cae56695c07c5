"""Skin flash: fluence continued into the air beyond a superficial target, which then stays in the field if it moves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from beamzero.cases.patient import Patient
from beamzero.dose.beamlets import BeamletGrid
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.raytrace import RayTracer

RAY_STEP_MM = 3.0
MIN_PATH_MM = 3.0  # a ray with a shorter path through a volume misses it
MAX_SKIN_GAP_MM = 12.0  # from the edge of a target's projection to the air, beyond the skin crop, for flash to apply
SMOOTHING_MM = 8.0  # sigma of the average that is continued, so that no single beamlet's peak is copied outwards
SCAN_EXTENSION_MM = 60.0  # by which the body is extruded at each end, as a cut end of the scan is not skin


@dataclass(frozen=True)
class SkinFlash:
    """The flash of one plan. Maps are [beams, X, Y], in the frame of `BeamFrame.collimator_axes`."""

    mask: np.ndarray  # [beams, X, Y]: the beamlets whose fluence the flash sets
    weights: list[np.ndarray]  # by beam, [masked beamlets, X·Y]: each one's fluence as an average of the others

    @classmethod
    def from_beams(
        cls, patient: Patient, frames: Sequence[BeamFrame], grid: BeamletGrid, sad_mm: float, flash_mm: float
    ) -> SkinFlash:
        """Return the flash beamlets of each of `frames`, from the target's edge to `flash_mm` beyond the skin."""
        centres_mm = np.stack(np.meshgrid(grid.get_centres_mm(0), grid.get_centres_mm(1), indexing="ij"), axis=-1)
        centres_mm = centres_mm.reshape(-1, 2)
        mask, weights = np.zeros((len(frames), grid.size), dtype=bool), []
        body_hits, target_hits = _trace_hits(patient, frames, centres_mm, sad_mm)
        for beam_mask, in_body, in_target in zip(mask, body_hits, target_hits, strict=True):
            beam_weights = np.zeros((0, grid.size), dtype=np.float32)
            if in_target.any() and not in_body.all():
                air_mm = KDTree(centres_mm[~in_body]).query(centres_mm)[0]
                target_mm, nearest = KDTree(centres_mm[in_target]).query(centres_mm)
                edge = np.flatnonzero(in_target)[nearest]  # each beamlet's nearest in the target's projection
                gap_mm = air_mm[edge]
                is_superficial = gap_mm <= MAX_SKIN_GAP_MM + patient.protocol.skin_crop_mm
                beam_mask[:] = is_superficial & ~in_target & (air_mm < gap_mm) & (target_mm <= gap_mm + flash_mm)
                offsets = (centres_mm[edge[beam_mask], None] - centres_mm[in_target]) / SMOOTHING_MM
                beam_weights = np.zeros((len(offsets), grid.size), dtype=np.float32)
                beam_weights[:, in_target] = np.exp(-0.5 * np.vecdot(offsets, offsets))
            weights.append(beam_weights / beam_weights.sum(axis=1, keepdims=True))
        return cls(mask.reshape(-1, *grid.shape), weights)

    def compute_fluence(self, maps: np.ndarray) -> np.ndarray:
        """Return the flash fluence that extends `maps` [beams, X, Y]. It is zero outside `mask`."""
        fluence = np.zeros(maps.shape)
        fluence[self.mask] = np.concatenate([w @ beam.ravel() for w, beam in zip(self.weights, maps, strict=True)])
        return fluence


def _trace_hits(
    patient: Patient, frames: Sequence[BeamFrame], centres_mm: np.ndarray, sad_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return whether the ray through each of `centres_mm` [n, 2] crosses the body, and a target, each [beams, n]."""
    grid, body = patient.grid, patient.case.body
    slices = np.flatnonzero(body.any(axis=(0, 1)))
    pad_count = int(SCAN_EXTENSION_MM / grid.spacing_mm[2])
    extruded = np.pad(body[:, :, slices[0] : slices[-1] + 1], [(0, 0), (0, 0), (pad_count, pad_count)], mode="edge")
    shift_mm = np.array([0, 0, (pad_count - slices[0]) * grid.spacing_mm[2]])  # of the body within `extruded`
    tracers = (
        RayTracer(extruded, grid, patient.isocentre_mm + shift_mm, sad_mm),
        RayTracer(grid.build_mask(patient.target_voxels), grid, patient.isocentre_mm, sad_mm),
    )
    # Each ray ends one source-axis distance behind the isocentre.
    ends_mm = np.column_stack([2 * centres_mm, np.full(len(centres_mm), -sad_mm)])
    body_mm, target_mm = (
        np.array([tracer.trace_paths_mm(frame, (ends_mm @ frame.collimator_axes).T, RAY_STEP_MM) for frame in frames])
        for tracer in tracers
    )
    return body_mm > MIN_PATH_MM, target_mm > MIN_PATH_MM
