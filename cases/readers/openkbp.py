"""OpenKBP patient directories: sparse CSV files on a 128³ grid."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.geometry.body import segment_body
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.cases.readers.layout import list_children
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError

SHAPE = (128, 128, 128)
NOT_STRUCTURES = ("ct", "dose", "voxel_dimensions", "possible_dose_mask")
MAX_FILE_BYTES = 64 * 128**3
MAX_CORD_CC = 150.0
MAX_NERVE_HU = 150.0


def _read_rows(path: Path, value_type: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat LPS indices and the values in `path`. OpenKBP's axes increase to posterior, left and inferior."""
    with wrap_parse_errors(path, "OpenKBP rows of index,value"):
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("it is too large for a 128³ grid")
        with path.open(encoding="utf-8-sig") as lines:
            if not re.search(r'(?i),\s*"?data"?\s*$', lines.readline()):
                raise ValueError("the first line must be ',data', and commas must separate the cells")
        # Asking for both columns of a mask too shows a file that was cut in mid-line.
        columns = [("index", "i8"), ("value", value_type)]
        rows = np.loadtxt(path, columns, comments=None, delimiter=",", quotechar='"', skiprows=1, ndmin=1)
        if len(rows) and not 0 <= rows["index"].min() <= rows["index"].max() < np.prod(SHAPE):
            raise ValueError("an index lies outside the 128³ grid")
    y, x, z = np.unravel_index(rows["index"], SHAPE)
    return np.ravel_multi_index((x, y, SHAPE[2] - 1 - z), SHAPE), rows["value"]


def _read_grid(path: Path) -> Grid:
    with wrap_parse_errors(path, "three voxel sizes in mm"):
        cells = [cell.strip('",;') for cell in path.read_text(encoding="utf-8-sig").split()]
        sizes_mm = [float(cell) for cell in cells if cell]
        if len(sizes_mm) != 3:
            raise ValueError(f"it has {len(sizes_mm)} numbers")
        dy, dx, dz = sizes_mm
        if not all(0.1 <= size_mm <= 50 for size_mm in sizes_mm):
            raise ValueError("each must be between 0.1 and 50")
    return Grid(SHAPE, (dx, dy, dz), (0.0, 0.0, 0.0))


def _describe_anomalies(structures: dict[str, Structure], hu: np.ndarray) -> tuple[str, ...]:
    """Return notes on the known faults of some published patients that `structures` and `hu` show."""
    notes = []
    if "SpinalCord" in structures and (volume_cc := structures["SpinalCord"].volume_cc) > MAX_CORD_CC:
        notes.append(f"SpinalCord is {volume_cc:.0f} cc, far more than a spinal cord; it is used as drawn.")
    nerves = [structures[name].voxels for name in ("SpinalCord", "Brainstem") if name in structures]
    if any(len(voxels) and np.median(hu.flat[voxels]) > MAX_NERVE_HU for voxels in nerves):
        notes.append("The CT is as dense as bone in the spinal cord or brainstem: it may be shifted.")
    return tuple(notes)


def read_openkbp(directory: Path) -> Case:
    for required in ("ct.csv", "voxel_dimensions.csv"):
        if not (directory / required).is_file():
            raise InputError(f"{directory} looks like an OpenKBP patient but has no {required}")
    grid = _read_grid(directory / "voxel_dimensions.csv")
    scanned, values = _read_rows(directory / "ct.csv", "f4")
    if not len(values) or not np.isfinite(values).all():
        raise InputError(f"{directory / 'ct.csv'} is empty or has values that are not numbers")
    hu = np.full(SHAPE, -1000, dtype=np.int16)
    hu.reshape(-1)[scanned] = np.clip(values, 0, 4095) - 1000

    structures = {
        path.stem: Structure.from_voxels(grid, _read_rows(path, "S1")[0])
        for path in sorted(list_children(directory))
        if path.suffix == ".csv" and path.stem not in NOT_STRUCTURES
    }
    drawn = np.zeros(SHAPE, dtype=bool)
    for structure in structures.values():
        drawn.reshape(-1)[structure.voxels] = True
    covered = drawn.copy()
    if (directory / "possible_dose_mask.csv").is_file():
        covered.reshape(-1)[_read_rows(directory / "possible_dose_mask.csv", "S1")[0]] = True
    # Rows run from front to back, so a file cut short loses the back of the patient.
    if covered[:, np.unravel_index(scanned, SHAPE)[1].max() + 3 :].any():
        raise InputError(f"{directory / 'ct.csv'} ends before the masks do: the file was cut short")
    body = segment_body(hu, grid.spacing_mm, inside=drawn)
    return Case(directory.name, grid, structures, body, hu, notes=_describe_anomalies(structures, hu))
