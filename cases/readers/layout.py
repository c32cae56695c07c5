"""Lists the files that may belong to a case, and tells their format from their names and first bytes."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from beamzero.errors import InputError
from beamzero.output import MANIFEST_NAME

Format = Literal["openkbp", "cort", "matrad", "volumes", "dicom"]

MAX_FILES = 20_000
VOLUME_SUFFIX = re.compile(r"(?i)\.(nii|nii\.gz|nrrd|nhdr)$")
CT_NAME = re.compile(r"(?i)(^|[^a-z])(p?ct|image|img|scan)($|[^a-z])")
MASK_NAME = re.compile(r"(?i)mask|seg|label|struct")
# The standard's mark after the preamble; or, without one, an early tag of group 2 or 8 and its type or length.
DICOM_START = re.compile(rb"(?s).{128}DICM|([\x02\x08]\0[\0-\x18]\0|\0\x08\0[\0-\x18])([A-Z]{2}|.\0\0\0)")
# Output directories without a manifest (copies, or from release 0.2.0): their marker names and their other contents.
UNLISTED_OUTPUTS = (
    ({"plan.json", "report.html"}, {"dose.nii.gz", "dvh.csv"}),
    ({"results.csv", "report.html"}, {"doses.csv"}),
    ({"results.csv", "cache"}, {"doses.csv"}),
    ({"config.yaml", "state"}, {"checkpoints"}),
    ({"config.yaml", "tensorboard"}, {"checkpoints"}),
    ({"state", "checkpoints"}, {"tensorboard"}),
)


def is_hidden(name: str) -> bool:
    return name.startswith((".", "__", "@", "$"))  # also __MACOSX, @eaDir and $RECYCLE.BIN


def _get_natural_sort_key(path: Path) -> list[str | int]:
    parts = re.split("([0-9]+)", path.name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]


def _find_output_names(directory: Path, names: Collection[str]) -> set[str]:
    """Return the `names` in `directory` that BeamZero wrote. Its DICOM files are recognised by their tags instead."""
    output_names = {name for markers, rest in UNLISTED_OUTPUTS if markers.issubset(names) for name in markers | rest}
    if MANIFEST_NAME in names:
        with suppress(OSError, ValueError, TypeError):
            output_names.update(dict(json.loads((directory / MANIFEST_NAME).read_bytes())))
        output_names.add(MANIFEST_NAME)
    return {name for name in output_names if not name.endswith(".dcm")}


def list_children(directory: Path) -> list[Path]:
    """Return the visible entries of `directory` that BeamZero did not write, with pt_2 before pt_10."""
    names = sorted(os.listdir(directory))
    output_names = _find_output_names(directory, names)
    return sorted(
        (directory / name for name in names if not is_hidden(name) and name not in output_names),
        key=_get_natural_sort_key,
    )


def contains_output(directory: Path) -> bool:
    """Return whether BeamZero wrote anything in or below `directory`."""
    return any(
        _find_output_names(Path(parent), [*directories, *names]) for parent, directories, names in os.walk(directory)
    )


def iter_input_files(directory: Path) -> Iterator[Path]:
    """Yield the visible files in and below `directory` that BeamZero did not write."""
    count = 0
    for parent, directories, names in os.walk(directory, followlinks=True):
        output_names = _find_output_names(Path(parent), [*directories, *names])
        directories[:] = sorted(name for name in directories if not is_hidden(name) and name not in output_names)
        names = [name for name in names if name not in output_names]
        count += len(names) + 1
        if count > MAX_FILES:
            raise InputError(f"{directory} has over {MAX_FILES} files; put the patient in a directory of its own")
        paths = (Path(parent, name) for name in sorted(names) if not is_hidden(name))
        yield from filter(Path.is_file, paths)


def is_volume(path: Path) -> bool:
    return VOLUME_SUFFIX.search(path.name) is not None


def get_volume_stem(path: Path) -> str:
    return VOLUME_SUFFIX.sub("", path.name)


def is_named_ct(path: Path) -> bool:
    return bool(CT_NAME.search(get_volume_stem(path))) and not MASK_NAME.search(path.name)


def is_dicom(path: Path) -> bool:
    if path.suffix.lower() == ".dcm":
        return True
    with path.open("rb") as file:
        return DICOM_START.match(file.read(132)) is not None


def detect_directory_format(directory: Path) -> Format | None:
    """Return the format of `directory` if its top-level files mark it as one OpenKBP or CORT case, or else None."""
    names = os.listdir(directory)
    if {"ct.csv", "voxel_dimensions.csv", "possible_dose_mask.csv"}.intersection(names):
        return "openkbp"
    if any(name == "CTVOXEL_INFO.txt" or name.endswith("_VOILIST.mat") for name in names):
        return "cort"
    return None


def detect_file_format(path: Path) -> Format | None:
    if path.suffix.lower() == ".mat":
        return "matrad"
    if is_volume(path):
        return "volumes"
    return "dicom" if is_dicom(path) else None
