"""Decides from file names and DICOM headers whether a directory contains one case or several."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

from beamzero.cases.readers.layout import (
    Format,
    contains_output,
    detect_directory_format,
    detect_file_format,
    is_dicom,
    is_named_ct,
    is_volume,
    iter_input_files,
    list_children,
)


def _is_beamzero_dicom(path: Path) -> bool:
    from beamzero.cases.readers.dicom.headers import is_beamzero_export

    return is_beamzero_export(path)


def _iter_formats(files: Iterable[Path]) -> Iterator[Format]:
    """Yield each distinct format among the `files` that could be part of a case."""
    seen: set[Format] = set()
    for path in files:
        if (
            (case_format := detect_file_format(path))
            and case_format not in seen
            and not (case_format == "dicom" and _is_beamzero_dicom(path))
        ):
            seen.add(case_format)
            yield case_format


def find_formats(directory: Path) -> set[Format]:
    return set(_iter_formats(iter_input_files(directory)))


def is_case_candidate(path: Path) -> bool:
    return path.is_file() or bool(detect_directory_format(path)) or any(_iter_formats(iter_input_files(path)))


def _is_one_volume_case(files: list[Path], directories: list[Path]) -> bool:
    """Return whether the images in `files`, or in `directories` such as image/ and masks/, form one case."""
    has_images = any(map(is_volume, files))
    for directory in directories:
        volumes = list(filter(is_volume, iter_input_files(directory)))
        cts = list(filter(is_named_ct, volumes))
        if 0 < len(cts) < len(volumes):
            return False  # this subdirectory is a complete case
        has_images |= bool(cts)
    return has_images


def _is_one_dicom_case(files: list[Path], directories: list[Path]) -> bool:
    """Return whether the DICOM files in `files`, or in `directories` such as CT/ and RTSTRUCT/, form one case."""
    has_dicom_files = "dicom" in _iter_formats(files)
    if not directories:
        return has_dicom_files
    patients: set[str] = set()
    modality_sets: list[set[str]] = []
    for directory in directories:
        if paths := list(filter(is_dicom, iter_input_files(directory))):
            from beamzero.cases.readers.dicom.headers import read_headers

            headers = read_headers(paths)[0]
            patients.update(header.patient for header in headers if header.modality in ("CT", "RTSTRUCT"))
            modality_sets += [{header.modality for header in headers}] if headers else []
        if len(patients) > 1 or sum({"CT", "RTSTRUCT"} <= modalities for modalities in modality_sets) > 1:
            return False
    if (
        not any("CT" in modalities for modalities in modality_sets)
        and sum("RTSTRUCT" in modalities for modalities in modality_sets) > 1
        and not has_dicom_files
    ):
        return False  # structure sets without images, one a directory
    return has_dicom_files or len(modality_sets) > 1


def list_case_paths(directory: Path) -> list[Path]:
    """Return `directory` if it is one case, or else its subdirectories and matRad files, valid or not.

    Subdirectories that contain BeamZero's output and no case are skipped.
    """
    if detect_directory_format(directory):
        return [directory]
    entries = [
        path
        for path in list_children(directory)
        if not (path.is_dir() and contains_output(path) and not is_case_candidate(path))
    ]
    files, directories = list(filter(Path.is_file, entries)), list(filter(Path.is_dir, entries))
    if not any(map(detect_directory_format, directories)) and (
        _is_one_dicom_case(files, directories) or _is_one_volume_case(files, directories)
    ):
        return [directory]
    return [path for path in entries if path.is_dir() or path.suffix.lower() == ".mat"]
