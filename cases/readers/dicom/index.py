"""Selects one structure set, its CT series, its plan and its dose from the DICOM headers of a directory."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

from beamzero.cases.readers.dicom.dose_selection import is_plan_sum
from beamzero.cases.readers.dicom.headers import (
    SCANS,
    Header,
    deduplicate_headers,
    filter_modality,
    read_header,
    read_headers,
)
from beamzero.cases.readers.dicom.neighbours import is_in_cohort, iterate_neighbours
from beamzero.cases.readers.dicom.series import is_axial
from beamzero.cases.readers.layout import is_dicom, iter_input_files, list_children
from beamzero.errors import InputError

MAX_LISTED_COUNT = 8
PHANTOM_INTENTS = ("VERIFICATION", "MACHINE_QA", "SERVICE")  # of plans that treat no patient


@dataclass(frozen=True)
class Selection:
    """The headers of the DICOM files that make up one case."""

    structure_set: Header
    slices: list[Header]  # empty without a CT
    scan: Header | None  # an image of the CT, or else of the MR or PET that the structures were drawn on
    frame: str | None  # of reference, as the structure set calls the CT's; without a CT, that of most structures
    plans: list[Header]  # that match the structure set; a plan is used only if it is the only one
    doses: list[Header]  # every RTDOSE found
    requested_dose: Header | None  # the one of `doses` that the user passed as the case
    notes: list[str]


def _format_paths(paths: Iterable[Path], directory: Path) -> str:
    """Return the first `paths`, relative to `directory`, as comma-separated text."""
    names = [os.path.relpath(path, directory) for path in paths]
    return ", ".join(names if len(names) <= MAX_LISTED_COUNT else [*names[:MAX_LISTED_COUNT], "..."])


def _choose_structure_set(headers: list[Header], requested: Header | None, directory: Path, remark: str) -> Header:
    """Return the RTSTRUCT among `headers`, or near `directory`, that matches the `requested` file.

    Raise InputError unless there is exactly one. `remark` is appended to the message if there is none.
    """
    if requested and requested.modality == "RTSTRUCT":
        return requested
    found = filter_modality(headers, "RTSTRUCT")
    if requested:
        nearby = (filter_modality(chain(*groups), "RTSTRUCT") for groups in iterate_neighbours(directory, requested))
        found = found or deduplicate_headers(next(filter(None, nearby), []))
        linked = [
            header for header in found if requested.has_reference_to(header) or header.has_reference_to(requested)
        ]
        found = linked or list(filter(requested.has_common_frame, found)) or found
    if not found:
        remedy = "export the structure set with the CT, or give the directory that holds both"
        raise InputError(f"{directory} has no RTSTRUCT; {remedy}. {remark}".strip())
    if len(found) > 1:
        choices = _format_paths((header.path for header in found), directory)
        raise InputError(f"{directory} has {len(found)} structure sets: {choices}; give one of them as the case")
    return found[0]


def _list_scans(headers: list[Header], structure_set: Header) -> list[Header]:
    """Return the images in `headers` that `structure_set` references or, without references, the CTs in its frame."""
    if structure_set.references:
        return list(filter(structure_set.has_reference_to, filter_modality(headers, *SCANS)))
    return list(filter(structure_set.has_common_frame, filter_modality(headers, "CT")))


def _add_neighbours(
    headers: list[Header], structure_set: Header, directory: Path, is_file_case: bool
) -> tuple[list[Header], list[str]]:
    """Return `headers` plus the scan, plans and doses of `structure_set` from directories near `directory`, and notes.

    A directory with another structure set is a separate case. Its scan is used only if `is_file_case` is true, which
    means that the user passed a file as the case.
    """
    if _list_scans(headers, structure_set) and (
        not is_file_case or filter_modality(headers, "RTPLAN") or is_in_cohort(directory)
    ):
        return headers, []
    notes = []
    for groups in iterate_neighbours(directory, structure_set):
        cases = [group for group in groups if filter_modality(group, "RTSTRUCT")]
        parts = [header for group in groups if not filter_modality(group, "RTSTRUCT") for header in group]
        if not filter_modality(headers, "RTPLAN"):
            headers = headers + filter_modality(parts, "RTPLAN", "RTDOSE")
        if not _list_scans(headers, structure_set):
            headers = headers + filter_modality(parts, *SCANS)
        cases_with_scan = [group for group in cases if _list_scans(group, structure_set)]
        if len(cases_with_scan) == 1 and not _list_scans(headers, structure_set):
            if is_file_case:
                headers = headers + filter_modality(cases_with_scan[0], *SCANS)
            else:
                notes = ["The scan lies with another structure set; to use it, give this one's file as the case."]
        if _list_scans(headers, structure_set):
            return deduplicate_headers(headers), []
    return deduplicate_headers(headers), notes


def _choose_ct_series(
    headers: list[Header], structure_set: Header, requested: Header | None, directory: Path
) -> tuple[list[Header], list[str]]:
    """Return the slices of the CT series of `structure_set`, and notes. A `requested` CT file selects its series.

    Raise InputError if several series match, or if the CT is in another frame of reference.
    """
    by_series = defaultdict(list)
    for header in filter_modality(headers, "CT"):
        by_series[header.series].append(header)

    def describe_series(uids: Iterable[str]) -> str:
        series = (by_series[uid] for uid in uids)
        return ", ".join(f"{_format_paths([s[0].path], directory)} ({len(s)} slices)" for s in series)

    candidates = [requested.series] if requested and requested.modality == "CT" else list(by_series)
    matching = [uid for uid in candidates if uid in structure_set.references]
    matching = matching or [uid for uid in candidates if any(map(structure_set.has_common_frame, by_series[uid]))]
    if len(matching) > 1:  # reformats and dose reports are not scans; some structures may be drawn on a second one
        matching = [uid for uid in matching if sum(map(is_axial, by_series[uid])) > 1] or matching
        matching = [uid for uid in matching if by_series[uid][0].frames == structure_set.frames[:1]] or matching
    if len(matching) > 1:
        raise InputError(
            f"{directory} has {len(matching)} CT series, and the structure set does not say which is its own: "
            f"{describe_series(matching)}; give one of these files as the case, or move the other series away"
        )
    drawn_on_other_scan = bool(_list_scans(headers, structure_set)) and not (requested and requested.modality == "CT")
    if candidates and not matching and not drawn_on_other_scan and requested is not structure_set:
        raise InputError(
            f"{structure_set.path} is in another frame of reference than the CT series of "
            f"{describe_series(candidates)}; export the CT that it was drawn on"
        )
    slices = by_series[matching[0]] if matching else []
    others = ", ".join(str(len(series)) for uid, series in by_series.items() if uid not in matching)
    used = f" The series of {len(slices)} slices is used." if matching else ""
    notes = [f"Other CT series, of {others} slices, are ignored.{used}"] if others else []
    if slices and not any(map(structure_set.has_common_frame, slices)):
        notes.append(
            "The structure set names the CT's series under another frame of reference: the two are taken as one."
        )
    return slices, notes


def _choose_scan(headers: list[Header], structure_set: Header, slices: list[Header]) -> Header | None:
    """Return the value of `Selection.scan`, preferring an image that states the patient position."""
    in_frame = [image for image in filter_modality(headers, "MR", "PT") if image.frames == structure_set.frames[:1]]
    images = slices or in_frame or _list_scans(headers, structure_set)
    return next((image for image in images if image.tags.get("PatientPosition")), next(iter(images), None))


def _choose_frame(structure_set: Header, slices: list[Header]) -> str | None:
    """Return the frame of reference of `structure_set` that matches the CT `slices`, or else its first."""
    of_ct = [*slices[0].frames, structure_set.references.get(slices[0].series)] if slices else []
    return next((frame for frame in (*of_ct, *structure_set.frames) if frame in structure_set.frames), None)


def _find_referenced_plan(dose: Header, headers: list[Header], directory: Path) -> Header | None:
    """Return the RTPLAN that `dose` references, from `headers` or else from the directories around `directory`."""
    if not dose.references or is_plan_sum(dose):
        return None
    nearby = (chain(*groups) for groups in iterate_neighbours(directory, dose))
    for found in chain([headers], nearby):
        if plans := deduplicate_headers(filter(dose.has_reference_to, filter_modality(found, "RTPLAN"))):
            return plans[0] if len(plans) == 1 else None
    return None


def _choose_plans(
    headers: list[Header], structure_set: Header, scan: Header | None, requested: Header | None
) -> tuple[list[Header], list[str]]:
    """Return the plans that match `structure_set` and the `requested` file, and a note if plans are not used."""
    plans = [requested] if requested and requested.modality == "RTPLAN" else filter_modality(headers, "RTPLAN")
    if plans and requested and is_plan_sum(requested):
        return [], [f"The case is a sum of plans, so the {len(plans)} plan(s) found are not used."]
    if plans and requested and requested.modality == "RTDOSE" and requested.references:
        if not any(map(requested.has_reference_to, plans)):
            return [], [f"The RTDOSE references none of the {len(plans)} plan(s) found, so they are not used."]
        plans = list(filter(requested.has_reference_to, plans))
    matching = [plan for plan in plans if plan.has_common_frame(structure_set) or (scan and plan.frames == scan.frames)]
    matching = [plan for plan in matching if plan.has_reference_to(structure_set)] or matching
    matching = [plan for plan in matching if plan.tags.get("PlanIntent") not in PHANTOM_INTENTS] or matching
    if len(matching) > 1:
        return matching, [f"There are {len(matching)} plans, so none is used; give one of them as the case."]
    return matching, [
        f"{len(plans)} plan(s) in another frame of reference are not used."
    ] if plans and not matching else []


def select_case_files(path: Path) -> Selection:
    """Return the files of the case at `path`: a directory, or a file that selects among the objects in and near its
    directory.
    """
    directory = path if path.is_dir() else path.parent
    headers, unreadable = read_headers(filter(is_dicom, iter_input_files(directory)))
    requested = read_header(path) if path.is_file() else None
    if (
        requested and requested.modality == "export"
    ):  # an export that the user passes explicitly is read as the clinic's
        requested = replace(requested, modality=str(requested.tags.Modality))
    notes = [f"{len(unreadable)} file(s) are not readable as DICOM, and so ignored."] if unreadable else []
    remark = f"Not readable as DICOM: {_format_paths(unreadable, directory)}." if unreadable else ""
    requested_dose = requested if requested and requested.modality == "RTDOSE" else None
    if requested_dose:  # its plan then chooses the structure set
        requested = _find_referenced_plan(requested_dose, headers, directory) or requested_dose
    structure_set = _choose_structure_set(headers, requested, directory, remark)
    if not structure_set.path.is_relative_to(directory):
        sibling_paths = filter(Path.is_file, list_children(structure_set.path.parent))
        headers = deduplicate_headers(headers + read_headers(filter(is_dicom, sibling_paths))[0])
    headers, neighbour_notes = _add_neighbours(headers, structure_set, directory, is_file_case=requested is not None)
    slices, series_notes = _choose_ct_series(headers, structure_set, requested, directory)
    scan = _choose_scan(headers, structure_set, slices)
    plans, plan_notes = _choose_plans(headers, structure_set, scan, requested)
    doses = deduplicate_headers([*filter(None, [requested_dose]), *filter_modality(headers, "RTDOSE")])
    notes += neighbour_notes + series_notes + plan_notes
    return Selection(
        structure_set, slices, scan, _choose_frame(structure_set, slices), plans, doses, requested_dose, notes
    )
