"""Finds the angles whose dose cannot be trusted: those entering through metal or truncated anatomy."""

from collections.abc import Sequence

import numpy as np

from beamzero.cases.geometry.body import dilate_mask
from beamzero.cases.patient import Patient
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.raytrace import RayTracer

MAX_SHADOWED = 0.05  # of the target; dental fillings stay below it, a hip prosthesis does not
MIN_PATH_MM, RAY_MM, TARGET_POINT_COUNT = 1.5, 3.0, 400


def mask_artefact_angles(patient: Patient, frames: Sequence[BeamFrame], sad_mm: float) -> np.ndarray:
    """Return a mask [frames] of the beams in which metal or truncated anatomy shadows part of the target."""
    case = patient.case
    suspect = case.body.copy()
    suspect[1:-1, 1:-1] = False
    if case.hu is not None:
        metal = case.body & (case.hu >= patient.protocol.metal_hu)
        metal.reshape(-1)[patient.target_voxels] = False  # no angle avoids seeds or clips in the target
        if case.density_override is not None:
            # A density override replaces the CT value. Metal blooms a voxel beyond its contour.
            metal &= ~dilate_mask(~np.isnan(case.density_override), (1, 1, 1))
        suspect |= metal
    if not suspect.any():
        return np.zeros(len(frames), dtype=bool)
    tracer = RayTracer(suspect, patient.grid, patient.isocentre_mm, sad_mm)
    sample = np.random.default_rng(0).permutation(len(patient.target_mm))[:TARGET_POINT_COUNT]
    points = np.ascontiguousarray((patient.target_mm[sample] - patient.isocentre_mm).T, dtype=np.float32)
    return np.array(
        [np.mean(tracer.trace_paths_mm(frame, points, RAY_MM) > MIN_PATH_MM) > MAX_SHADOWED for frame in frames]
    )
