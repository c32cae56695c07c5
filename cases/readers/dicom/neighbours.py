"""Finds the other files of an export that stores each series in a separate directory, as TCIA does."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from beamzero.cases.readers.dicom.headers import Header, read_header, read_headers
from beamzero.cases.readers.layout import is_dicom, is_hidden, iter_input_files
from beamzero.errors import InputError

MAX_DIRECTORY_COUNT = 1000  # inspected on one level of the directory tree
MAX_SERIES_COUNT = 30  # more sibling directories than this are a cohort
SAMPLED_FILE_COUNT = 5


def _list_entries(directory: Path) -> tuple[list[str], list[str]]:
    """Return the names of the visible subdirectories and files of `directory`; none if it cannot be listed."""
    _, subdirectories, files = next(os.walk(directory), ("", [], []))
    return sorted(n for n in subdirectories if not is_hidden(n)), sorted(n for n in files if not is_hidden(n))


def _is_related(header: Header, anchor: Header) -> bool:
    """Return whether `header` shares with `anchor` the patient ID, and a frame of reference or a reference."""
    in_frame = not set(anchor.frames).isdisjoint(header.frames)
    return header.patient == anchor.patient and (
        in_frame or anchor.has_reference_to(header) or header.has_reference_to(anchor)
    )


def _has_related_file(directory: Path, names: list[str], anchor: Header) -> bool:
    """Return whether one of the first files `names` in `directory` is related to `anchor`.

    Reading only a few files keeps the cost of checking a cohort's other patients low.
    """
    for path in (directory / name for name in names[:SAMPLED_FILE_COUNT]):
        with suppress(InputError, OSError):
            if not (path.is_file() and is_dicom(path)):
                continue
            header = read_header(path, brief=True)
            if header.patient != anchor.patient:
                return False
            if header.modality != anchor.modality and not header.frames:
                header = read_header(path)
            if _is_related(header, anchor):
                return True
    return False


def _read_siblings(directory: Path, anchor: Header) -> list[list[Header]]:
    """Return the headers related to `anchor` in the parent of `directory` and in each sibling, by directory."""
    parent = directory.parent
    found: list[Iterator[Path]] = []
    subdirectories, files = _list_entries(parent)
    if _has_related_file(parent, files, anchor):
        found.append(filter(Path.is_file, (parent / name for name in files)))
    budget = MAX_DIRECTORY_COUNT
    for sibling in (parent / name for name in subdirectories if name != directory.name):
        if budget <= 0:
            break
        inner, names = _list_entries(sibling)
        series = [sibling / name for name in inner[:MAX_SERIES_COUNT]]
        budget -= 1 + len(series)
        if _has_related_file(sibling, names, anchor) or any(
            _has_related_file(s, _list_entries(s)[1], anchor) for s in series
        ):
            found.append(iter_input_files(sibling))
    groups = []
    for paths in found:
        with suppress(InputError, OSError):  # a directory that is too large or unreadable is skipped
            groups.append(
                [header for header in read_headers(filter(is_dicom, paths))[0] if _is_related(header, anchor)]
            )
    return groups


def is_in_cohort(directory: Path) -> bool:
    """Return whether `directory` has too many sibling directories for them to be the series of one study."""
    return len(_list_entries(directory.parent)[0]) > MAX_SERIES_COUNT


def iterate_neighbours(directory: Path, anchor: Header) -> Iterator[list[list[Header]]]:
    """Yield the headers outside `directory` that are related to `anchor`, grouped by directory.

    The first item covers the same study, and the second the patient's other studies. `_is_related` defines the
    relation.
    """
    yield _read_siblings(directory, anchor)
    study, patient = directory.parent, directory.parent.parent
    if not (is_in_cohort(directory) or is_in_cohort(study) or _list_entries(study)[1] or _list_entries(patient)[1]):
        yield _read_siblings(study, anchor)
