"""The viewer's CT and dose volumes, subsampled where they would make the page too large."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import count

import numpy as np
from scipy import ndimage

from beamzero.cases.patient import Patient
from beamzero.reports.figures_dose import AIR_HU, get_displayed_hu
from beamzero.reports.viewer.encoding import encode_integers

DOSE_STEP_GY, CT_STEP_HU = 0.01, 10
MAX_VALUE_COUNT = 5_000_000  # body voxels, summed over the volumes; each takes about 1.5 bytes of the page
TARGET_MARGIN_MM = 5.0
STRIDE_RATIO = 4  # slices that miss the targets are subsampled up to this much more than those that cross one


def encode_volumes(patient: Patient, doses_gy: Mapping[str, np.ndarray]) -> dict[str, object]:
    """Return the JSON records of the CT and of `doses_gy`, which are volumes [x, y, z] by label, inside the body."""
    case = patient.case
    tissue = patient.voxels if case.bolus is None else np.flatnonzero(case.body & ~case.bolus)
    maxima = np.array([tissue[dose_gy.reshape(-1)[tissue].argmax()] for dose_gy in doses_gy.values()])
    slice_indices = choose_slice_indices(patient, maxima, MAX_VALUE_COUNT // (len(doses_gy) + 1))
    selection = np.ix_(*slice_indices)
    body = case.body[selection]

    def encode_volume(volume: np.ndarray, step: float, outside_value: float) -> dict[str, object]:
        return encode_integers(np.where(body, volume[selection], outside_value) / step) | {"step": step}

    return {
        "sliceIndices": [indices.tolist() for indices in slice_indices],
        "ct": encode_volume(get_displayed_hu(patient), CT_STEP_HU, AIR_HU),
        "doses": [
            {"label": label, "volume": encode_volume(dose_gy, DOSE_STEP_GY, 0), "maximumVoxel": voxel}
            for (label, dose_gy), voxel in zip(
                doses_gy.items(), np.transpose(patient.grid.unravel_indices(maxima)).tolist(), strict=True
            )
        ],
    }


def choose_slice_indices(patient: Patient, required_voxels: np.ndarray, max_voxel_count: int) -> list[np.ndarray]:
    """Return the ascending indices of the slices to store along x, y and z. They span the body.

    They intersect in at most `max_voxel_count` body voxels, among which are the flat indices `required_voxels`.
    """
    grid, body = patient.grid, patient.case.body
    target_indices, required_indices = map(grid.unravel_indices, (patient.target_voxels, required_voxels))

    def select_slices(axis: int, stride: int) -> np.ndarray:
        indices = np.arange(grid.shape[axis])
        first, last = np.flatnonzero(body.any(axis=tuple({0, 1, 2} - {axis})))[[0, -1]]
        margin = int(np.ceil(TARGET_MARGIN_MM / grid.spacing_mm[axis]))
        is_near_target = ndimage.binary_dilation(np.isin(indices, target_indices[axis]), iterations=margin)
        is_stored = indices % np.where(is_near_target, -(-stride // STRIDE_RATIO), stride) == 0
        is_stored[[first, last, *required_indices[axis]]] = True
        return indices[is_stored & (first <= indices) & (indices <= last)]

    candidates = ([select_slices(axis, stride) for axis in range(3)] for stride in count(1))
    return next(indices for indices in candidates if np.count_nonzero(body[np.ix_(*indices)]) <= max_voxel_count)
