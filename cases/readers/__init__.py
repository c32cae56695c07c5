"""Reads a case in any supported format, recognised from its path. Parsers are imported when needed."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.readers import discovery, layout
from beamzero.errors import InputError

FORMATS = "DICOM, NIfTI, NRRD, matRad, CORT or OpenKBP"
ARCHIVES = (".zip", ".tar", ".gz", ".tgz", ".xz", ".7z")


def _resolve_existing(path: Path) -> Path:
    """Return `path` made absolute, so that '.' has a name. Symlinks are not resolved, as they name the cases."""
    absolute = Path(os.path.abspath(os.path.expanduser(path)))
    if not absolute.exists():
        raise InputError(f"{path} does not exist")
    return absolute


def _read_as(case_format: layout.Format | None, path: Path, grid: Grid | None) -> Case:
    if case_format == "openkbp":
        from beamzero.cases.readers.openkbp import read_openkbp

        return read_openkbp(path)
    if case_format == "cort":
        from beamzero.cases.readers.cort import read_cort

        return read_cort(path)
    if case_format == "matrad":
        from beamzero.cases.readers.matrad import read_matrad

        return read_matrad(path, grid)
    if case_format == "volumes":
        from beamzero.cases.readers.volumes import read_volumes

        return read_volumes(path, grid)
    if case_format == "dicom":
        from beamzero.cases.readers.dicom.export import read_dicom

        return read_dicom(path, grid)
    suggestion = "; unpack it first" if path.suffix.lower() in ARCHIVES else ""
    raise InputError(f"{path} holds no case in {FORMATS} format{suggestion}")


def _read_path(path: Path, grid: Grid | None) -> Case:
    """Detect the format of `path` and read its case."""
    if path.is_file():
        case_format, parent_format = layout.detect_file_format(path), layout.detect_directory_format(path.parent)
        if parent_format and (case_format is None or path.name.endswith(("_VOILIST.mat", "_D.mat"))):
            return _read_as(parent_format, path.parent, grid)
        return _read_as(case_format, path, grid)
    if case_format := layout.detect_directory_format(path):
        return _read_as(case_format, path, grid)
    cases = list(filter(discovery.is_case_candidate, discovery.list_case_paths(path)))
    if len(cases) > 1:
        names = ", ".join(case.name for case in cases[:5]) + (", ..." if len(cases) > 5 else "")
        raise InputError(f"{path} holds {len(cases)} cases ({names}); give one of them")
    if cases and cases != [path]:
        return replace(_read_path(cases[0], grid), name=path.name)
    formats = discovery.find_formats(path)
    if {"dicom", "volumes"} <= formats:
        from beamzero.cases.readers.dicom.headers import has_structure_set

        return _read_as("dicom" if has_structure_set(path) else "volumes", path, grid)
    return _read_as(min(formats - {"matrad"}, default=None), path, grid)


def read_case(path: Path, grid: Grid | None = None) -> Case:
    """Read the case in the file or directory `path`. Any fault raises an InputError that names `path`.

    `grid` replaces the default dose grid, except in OpenKBP and CORT cases and those with influence matrices.
    """
    try:
        return _read_path(_resolve_existing(path), grid)
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}") from error
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"{path}: {error}") from error


def find_cases(directory: Path) -> list[Path]:
    """Return the cases in `directory` in natural order, or the path itself if it is one case.

    Damaged cases are listed too, so that reading each raises an error that names it.
    """
    try:
        _resolve_existing(directory)
        directory = Path(directory).expanduser()
        cases = [directory] if directory.is_file() else discovery.list_case_paths(directory)
        if not any(map(discovery.is_case_candidate, cases)):
            raise InputError(f"{directory} holds no cases in {FORMATS} format")
    except OSError as error:
        raise InputError(f"{error.filename or directory}: {error.strerror}") from error
    return cases
