"""Estimates of the dose that a plan can achieve, for the features that need no solve."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from beamzero.cases.patient import Patient

# Axial blurs of the prescription: sigma in mm, and the fraction of the blur that applies inside the targets.
BLURS = {"sharp": (4.0, 1.0), "soft": (10.0, 0.5), "broad": (25.0, 0.4)}


def estimate_doses_gy(patient: Patient, voxels: np.ndarray, blurs: Sequence[str]) -> np.ndarray:
    """Return the prescription of `patient` at the flat indices `voxels` under each of `blurs`, [blurs, voxels]."""
    grid = patient.grid
    prescribed_gy = np.zeros(grid.shape, dtype=np.float32)
    for name, dose_gy in sorted(patient.targets.items(), key=lambda target: target[1]):
        prescribed_gy.reshape(-1)[patient.drawn[name]] = dose_gy
    box = patient.find_bounding_box(patient.target_voxels, (50.0, 50.0, 0.0))
    prescribed_gy = np.ascontiguousarray(prescribed_gy[box])
    index = np.stack(grid.unravel_indices(voxels)) - np.array([[side.start] for side in box])
    in_box = ((index >= 0) & (index < np.array(prescribed_gy.shape)[:, None])).all(axis=0)
    flat_indices = np.ravel_multi_index(index[:, in_box], prescribed_gy.shape)
    estimates_gy = np.zeros((len(blurs), len(voxels)), np.float32)
    voxel_gy = prescribed_gy.reshape(-1)[flat_indices]
    for estimate_gy, (sigma_mm, fraction) in zip(estimates_gy, map(BLURS.__getitem__, blurs), strict=True):
        sigma = sigma_mm / np.array(grid.spacing_mm[:2])
        blurred = ndimage.gaussian_filter(prescribed_gy, sigma, mode="constant", truncate=2.0, axes=(0, 1))
        blurred = blurred.reshape(-1)[flat_indices]
        # Outside the targets the blur is doubled, so that dose falls from the prescription at their edge.
        outside_gy = np.minimum(2 * blurred, prescribed_gy.max())
        estimate_gy[in_box] = np.where(voxel_gy > 0, voxel_gy + fraction * 0.2 * (blurred - voxel_gy), outside_gy)
    return estimates_gy
