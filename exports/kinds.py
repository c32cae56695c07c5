"""The file types of `export=`, and the writers of the NIfTI dose and the DVH table."""

from __future__ import annotations

import csv
import gzip
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from beamzero.errors import InputError
from beamzero.evaluation.results import escape_csv_cell
from beamzero.exports.fluence import write_fluence
from beamzero.exports.problem import write_problem
from beamzero.output import StagedFiles
from beamzero.planning.attempt import ProgressCallback, ignore_progress
from beamzero.planning.methods import has_fixed_dose
from beamzero.planning.plan import PlanResult

EXPORT_FILE_NAMES = {
    "rtdose": "rtdose.dcm",
    "rtplan": "rtplan.dcm",
    "nifti": "dose.nii.gz",
    "dvh": "dvh.csv",
    "fluence": "fluence.npz",
    "matrad": "matrad.mat",
    "problem": "problem.npz",
}
DOSE_EXPORTS = ("rtdose", "nifti", "dvh")  # they need no beams
ARC_EXPORTS = ("rtplan", *DOSE_EXPORTS)
GROUPS = {"dicom": ("rtdose", "rtplan")}


def resolve_exports(
    requested_exports: Sequence[str], objective: str, method: str, technique: str = "imrt"
) -> list[str]:
    """Return the exports that `requested_exports` select. Raise `InputError` if another argument bars one."""
    names = {name for requested in requested_exports for name in GROUPS.get(requested.lower(), (requested.lower(),))}
    if unknown := sorted(names - EXPORT_FILE_NAMES.keys()):
        raise InputError(f"unknown export {unknown[0]!r}; choose from {', '.join([*EXPORT_FILE_NAMES, *GROUPS])}")
    if has_fixed_dose(method) and (barred := sorted(names.difference(DOSE_EXPORTS))):
        raise InputError(f"method={method} has no {barred[0]} to export; choose from {', '.join(DOSE_EXPORTS)}")
    if technique != "imrt" and (barred := sorted(names.difference(ARC_EXPORTS))):
        raise InputError(f"technique={technique} has no {barred[0]} to export; choose from {', '.join(ARC_EXPORTS)}")
    if "problem" in names and objective != "least_squares":
        raise InputError(f"export=[problem] needs objective=least_squares, not {objective}")
    return [name for name in EXPORT_FILE_NAMES if name in names]


def write_exports(
    plan: PlanResult, exports: Sequence[str], staged_files: StagedFiles, progress: ProgressCallback = ignore_progress
) -> None:
    """Write the file of each of `exports` for `plan` to `staged_files`."""
    from beamzero.exports.dicom import DicomExport  # pydicom is slow to load
    from beamzero.exports.matrad import write_matrad  # as is SciPy's io

    dicom = DicomExport(plan)
    writers = {
        "rtdose": dicom.write_dose,
        "rtplan": lambda path: dicom.write_plan(path, with_dose="rtdose" in exports),
        "nifti": lambda path: write_nifti(plan, path),
        "dvh": lambda path: write_dvh(plan, path),
        "fluence": lambda path: write_fluence(plan, path),
        "matrad": lambda path: write_matrad(plan, path),
        "problem": lambda path: write_problem(plan, path, progress),
    }
    for index, name in enumerate(exports):
        progress(f"writing {EXPORT_FILE_NAMES[name]}", index, len(exports))
        with staged_files.create_file(EXPORT_FILE_NAMES[name]) as path:
            writers[name](path)


def write_nifti(plan: PlanResult, path: Path) -> None:
    """Write the dose of `plan` in Gy to `path`, as a compressed NIfTI volume."""
    import SimpleITK as sitk  # slow to load

    image = sitk.GetImageFromArray(plan.dose_gy.T)
    image.SetOrigin(plan.patient.grid.origin_mm)
    image.SetSpacing(plan.patient.grid.spacing_mm)
    image.SetMetaData("ITK_FileNotes", f"Gy. {plan.final.caution}")
    try:
        sitk.WriteImage(image, str(path))
    except RuntimeError as error:
        raise OSError(str(error).splitlines()[-1]) from error
    try:
        gzip.decompress(path.read_bytes() or b"empty")
    except (EOFError, gzip.BadGzipFile, zlib.error):  # ITK raises nothing on a partial write
        raise OSError("the file is truncated; is the disk full?") from None


def write_dvh(plan: PlanResult, path: Path) -> None:
    """Write the cumulative DVHs of `plan` to `path`: the percentage of each structure at or above each dose."""
    levels_gy, structures = plan.dvhs()
    percent = np.column_stack(list(structures.values()))
    with path.open("w", newline="", encoding="utf-8", errors="replace") as file:
        writer = csv.writer(file)
        writer.writerow(["dose_gy", *map(escape_csv_cell, structures)])
        writer.writerows(np.column_stack([levels_gy, percent.round(4)]).tolist())
