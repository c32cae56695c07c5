"""Writes the large DICOM export whose loading `bench` times."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from beamzero.benchmarks.dicom_series import Study, SyntheticRoi, make_cylinder, write_ct, write_structure_set

SLICES_MM = 2.0 * np.arange(300)
BODY_RADII_MM = (190.0, 130.0)


def _compute_hu(x: np.ndarray, y: np.ndarray, z: float) -> np.ndarray:
    """Return the HU at LPS `x`, `y` and `z` in mm of an elliptical body on a couch."""
    couch = (np.abs(x) < 230) & (np.abs(y - 150) < 3)
    return np.where(np.hypot(x / BODY_RADII_MM[0], y / BODY_RADII_MM[1]) < 1, 20, np.where(couch, 200, -1000))


def write_large_dicom(directory: Path) -> None:
    """Write a 512×512×300 CT to `directory`, with a body, a target, and 48 organs of 100 slices each."""
    study, rng = Study(), np.random.default_rng(0)
    write_ct(directory, study, _compute_hu, SLICES_MM, (512, 512), (0.9765625, 0.9765625))
    rois = [
        SyntheticRoi("BODY", make_cylinder((0, 0), BODY_RADII_MM, SLICES_MM, points=1000), "EXTERNAL"),
        SyntheticRoi("PTV", make_cylinder((0, 0), (40, 35), SLICES_MM[130:170]), "PTV"),
    ]
    for number in range(48):
        x, y = rng.uniform(-60, 60, size=2)
        width, height = rng.uniform(5, 60, size=2)
        start = rng.integers(200)
        rois.append(
            SyntheticRoi(f"Organ {number}", make_cylinder((x, y), (width, height), SLICES_MM[start : start + 100]))
        )
    write_structure_set(directory / "RS.dcm", study, rois)
