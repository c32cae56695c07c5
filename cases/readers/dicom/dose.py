"""Reads a case's RTDOSE files. An unusable dose gives a note, not an error."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread, uid
from scipy.ndimage import map_coordinates

from beamzero.cases.case import Case
from beamzero.cases.readers.dicom.dose_references import MAX_DOSE_GY, MIN_FRACTION_GY
from beamzero.cases.readers.dicom.dose_selection import DoseGrid
from beamzero.cases.readers.dicom.files import MAX_FILE_BYTES
from beamzero.cases.readers.dicom.plan import ClinicPlan
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError

MAX_VOXEL_COUNT = 10**8
MAX_UNCOVERED_FRACTION = 0.01  # of a structure that lies beyond the dose's grid
POSITION_TOLERANCE_MM = 0.01
MAX_FRAME_GAP_MM = 10.0  # between single-frame files; a wider one means that files are missing
MAX_FRACTION_HOT_SPOT = 1.7  # one fraction's maximum dose, relative to its prescription


def read_dose(grids: Sequence[DoseGrid], case: Case, plan: ClinicPlan) -> tuple[np.ndarray | None, list[str]]:
    """Return the sum of `grids` in Gy on `case.grid`, zero outside the body, and notes.

    Each grid counts as 0 Gy beyond its own extent. The sum is None if it cannot be the dose of all of `plan`.
    """
    if not grids:
        return None, []
    voxels = np.flatnonzero(case.body)
    points_mm = case.grid.compute_points_mm(voxels)
    total_gy, is_uncovered = np.zeros(len(voxels), dtype=np.float32), np.zeros(len(voxels), dtype=bool)
    try:
        with wrap_parse_errors(grids[0].files[0].path, "an RTDOSE"):
            for grid in grids:
                values_gy = _sample_dose(grid, points_mm)
                is_uncovered |= np.isnan(values_gy)
                total_gy += grid.scale * np.nan_to_num(values_gy, nan=0)
    except InputError:  # its message names the file
        return None, ["The RTDOSE is damaged, too large, or has missing or repeated frames, so it is not shown."]
    if cause := _check_maximum(float(total_gy.max()), plan):
        return None, [f"The RTDOSE has up to {total_gy.max():.3g} Gy in the body, {cause}, so it is not shown."]
    dose_gy = np.zeros(case.grid.shape, dtype=np.float32)
    dose_gy.reshape(-1)[voxels] = total_gy
    uncovered = case.grid.build_mask(voxels[is_uncovered]).reshape(-1)
    names = [
        name
        for name, s in case.structures.items()
        if uncovered[s.voxels].sum() > MAX_UNCOVERED_FRACTION * len(s.voxels)
    ]
    outcome = (
        "the rest counts as 0 Gy" if len(grids) == 1 else f"each of its {len(grids)} grids adds 0 Gy beyond its edge"
    )
    return dose_gy, [f"The RTDOSE does not cover all of {', '.join(names)}: {outcome}."] if names else []


def _check_maximum(max_gy: float, plan: ClinicPlan) -> str | None:
    """Return why `max_gy` cannot be the maximum dose of all fractions of `plan`, or None if it can."""
    if not 0 < max_gy <= 2 * MAX_DOSE_GY:
        return "which is implausible"
    fraction_count = plan.fractions or 1
    prescription_gy = max((dose.dose_gy for dose in plan.doses), default=0)
    min_gy = max(MAX_FRACTION_HOT_SPOT * prescription_gy / fraction_count, MIN_FRACTION_GY * fraction_count)
    return f"which is too low for {fraction_count} fractions" if fraction_count > 1 and max_gy < min_gy else None


def _read_file(path: Path, max_voxel_count: int) -> Dataset:
    """Return the RTDOSE in `path`. Raise InputError if it exceeds MAX_FILE_BYTES or `max_voxel_count`."""
    if path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes")
    dose = dcmread(path, force=True)
    voxel_count = dose.Rows * dose.Columns * int(dose.get("NumberOfFrames") or 1)
    if voxel_count > max_voxel_count:
        raise InputError(f"{path} has {voxel_count:,} voxels; the limit is {max_voxel_count:,}")
    if "TransferSyntaxUID" not in dose.file_meta:
        dose.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return dose


def _get_frame_offsets_mm(files: list[Dataset], axes: np.ndarray) -> np.ndarray:
    """Return each frame's offset from the first, [frames]. The rows of `axes` are the normal and two in-plane axes."""
    if len(files) == 1:
        offsets_mm = np.array(files[0].GridFrameOffsetVector, dtype=float)
        return offsets_mm - offsets_mm[0]  # they start at 0, or in older files at the first frame's z
    corners_mm = np.array([file.ImagePositionPatient for file in files], dtype=float)
    shifts_mm = (corners_mm - corners_mm[0]) @ axes.T
    gaps_mm = np.diff(np.sort(shifts_mm[:, 0]))
    is_aligned = np.abs(shifts_mm[:, 1:]).max() <= POSITION_TOLERANCE_MM
    if not (is_aligned and gaps_mm.min() > POSITION_TOLERANCE_MM and gaps_mm.max() <= MAX_FRAME_GAP_MM):
        raise InputError(f"the {len(files)} single-frame RTDOSE files do not form one grid")
    return shifts_mm[:, 0]


def _sample_dose(grid: DoseGrid, points_mm: np.ndarray) -> np.ndarray:
    """Return the trilinear dose in Gy at `points_mm` [n, 3], and NaN over half a voxel beyond the outermost centres."""
    files = [_read_file(header.path, MAX_VOXEL_COUNT // len(grid.files)) for header in grid.files]
    first = files[0]
    along_row, along_column = np.array(first.ImageOrientationPatient, dtype=float).reshape(2, 3)
    axes = np.array([np.cross(along_row, along_column), along_column, along_row])
    frames_mm = _get_frame_offsets_mm(files, axes)
    scaled = [file.pixel_array.astype(np.float32) * np.float32(file.DoseGridScaling) for file in files]
    volume_gy = scaled[0]  # [frames, rows, columns]
    if len(files) > 1:
        volume_gy, frames_mm = np.stack([scaled[index] for index in np.argsort(frames_mm)]), np.sort(frames_mm)
    indices = axes @ (points_mm - np.array(first.ImagePositionPatient, dtype=float)).T
    padded_mm = np.pad(frames_mm, 1, "reflect", reflect_type="odd")
    order = np.argsort(padded_mm)
    indices[0] = np.interp(indices[0], padded_mm[order], np.arange(-1, len(volume_gy) + 1)[order])
    indices[1:] /= np.array(first.PixelSpacing, dtype=float)[:, None]
    is_inside = ((indices >= -0.5) & (indices <= np.array(volume_gy.shape)[:, None] - 0.5)).all(axis=0)
    return np.where(is_inside, map_coordinates(volume_gy, indices, order=1, mode="nearest"), np.nan)
