"""Reads the DICOM tags that identify a file and its references to other files."""

from __future__ import annotations

import filecmp
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import Dataset
from pydicom.tag import BaseTag, Tag

from beamzero.cases.readers.dicom.files import read_tags
from beamzero.cases.readers.layout import is_dicom, iter_input_files
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError

KEYWORDS = [
    "SOPClassUID", "SOPInstanceUID", "Modality", "Manufacturer", "ImageType", "PatientID", "PatientPosition",
    "SeriesInstanceUID", "FrameOfReferenceUID", "ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing",
    "Rows", "Columns", "NumberOfFrames", "RescaleIntercept", "ReferencedFrameOfReferenceSequence",
    "StructureSetROISequence", "ReferencedStructureSetSequence", "DoseUnits", "DoseType", "DoseSummationType",
    "ReferencedRTPlanSequence", "PlanIntent",
]  # fmt: skip
TAGS: list[BaseTag | int] = [Tag(keyword) for keyword in KEYWORDS]
FRAME_TAG, CONTOURS_TAG, LAST_TAG = (
    int(Tag(keyword)) for keyword in ("FrameOfReferenceUID", "ROIContourSequence", "ReferencedStructureSetSequence")
)
SCANS = ("CT", "MR", "PT")


@dataclass(frozen=True, eq=False)
class Header:
    """The identifying tags of one DICOM file."""

    path: Path
    modality: str  # "scout" for a localiser, and "export" for a plan or dose that BeamZero wrote
    uid: str
    patient: str = field(repr=False)  # PatientID, which is compared and never shown
    frames: tuple[str, ...]  # frame of reference UIDs; for a structure set, by decreasing structure count
    series: str
    references: dict[str, str]  # a structure set's series, each with its frame; a plan's structure set; a dose's plan
    tags: Dataset = field(repr=False)

    def has_common_frame(self, other: Header) -> bool:
        """Return whether this file and `other` have a frame of reference in common, or either states none."""
        return not self.frames or not other.frames or not set(self.frames).isdisjoint(other.frames)

    def has_reference_to(self, other: Header) -> bool:
        """Return whether this file references the series or the instance of `other`."""
        return other.series in self.references or other.uid in self.references


def _get_modality(tags: Dataset) -> str:
    """Return the value of `Header.modality` for `tags`."""
    if tags.Modality in ("RTPLAN", "RTDOSE") and tags.get("Manufacturer") == "BeamZero":
        return "export"
    return "scout" if "LOCALIZER" in (tags.get("ImageType") or ()) else str(tags.Modality)


def _get_references(tags: Dataset, frames: Iterable[str]) -> dict[str, str]:
    """Return the value of `Header.references` for `tags`, preferring the series in the frames of reference `frames`."""
    if tags.Modality != "RTSTRUCT":
        items = tags.get(
            "ReferencedRTPlanSequence" if tags.Modality == "RTDOSE" else "ReferencedStructureSetSequence", ()
        )
        return {uid: "" for item in items if (uid := item.get("ReferencedSOPInstanceUID"))}
    listed = list(tags.get("ReferencedFrameOfReferenceSequence", ()))
    drawn_in = [frame for frame in listed if frame.get("FrameOfReferenceUID") in frames]
    return {
        uid: frame.get("FrameOfReferenceUID") or ""
        for frame in drawn_in or listed
        for study in frame.get("RTReferencedStudySequence", ())
        for series in study.get("RTReferencedSeriesSequence", ())
        if (uid := series.get("SeriesInstanceUID"))
    }


def read_header(path: Path, brief: bool = False) -> Header:
    """Return the header of `path`.

    A `brief` one ends at the frame of reference, as the references are slow to reach.
    """
    last = FRAME_TAG if brief else LAST_TAG
    with wrap_parse_errors(path, "DICOM"):
        tags = read_tags(path, TAGS, lambda tag: tag > last or tag == CONTOURS_TAG)
        counts = Counter(roi.get("ReferencedFrameOfReferenceUID") for roi in tags.get("StructureSetROISequence", ()))
        frames = tuple(filter(None, [frame for frame, _ in counts.most_common()] or [tags.get("FrameOfReferenceUID")]))
        return Header(
            path,
            _get_modality(tags),
            uid=str(tags.get("SOPInstanceUID") or ""),
            patient=str(tags.get("PatientID") or ""),
            frames=frames,
            series=str(tags.get("SeriesInstanceUID")),
            references=_get_references(tags, frames),
            tags=tags,
        )


def is_beamzero_export(path: Path) -> bool:
    """Return whether `path` is an RTPLAN or RTDOSE that BeamZero wrote, which is never part of a case."""
    try:
        return read_header(path, brief=True).modality == "export"
    except InputError:
        return False


def deduplicate_headers(headers: Iterable[Header]) -> list[Header]:
    """Return `headers` without duplicates.

    RT objects are compared by content, as scripts and anonymisers reuse UIDs.
    """
    headers_by_key: dict[tuple[str, ...], list[Header]] = defaultdict(list)
    for header in headers:
        position = header.tags.get_item("ImagePositionPatient")
        others = headers_by_key[header.modality, header.series, header.uid, str(position and position.value)]
        if header.modality in ("RTSTRUCT", "RTPLAN", "RTDOSE"):
            is_copy = any(filecmp.cmp(header.path, other.path, shallow=False) for other in others)
        else:
            is_copy = bool(others)
        if not is_copy:
            others.append(header)
    return [header for others in headers_by_key.values() for header in others]


def read_headers(paths: Iterable[Path]) -> tuple[list[Header], list[Path]]:
    """Return the distinct headers of `paths`, without BeamZero's exports, and the paths that are unreadable."""
    headers, unreadable = [], []
    for path in paths:
        if path.name.upper() != "DICOMDIR":
            try:
                headers.append(read_header(path))
            except InputError:
                unreadable.append(path)
    return deduplicate_headers(header for header in headers if header.modality != "export"), unreadable


def filter_modality(headers: Iterable[Header], *modalities: str) -> list[Header]:
    """Return the `headers` whose modality is one of `modalities`."""
    return [header for header in headers if header.modality in modalities]


def has_structure_set(directory: Path) -> bool:
    """Return whether `directory` or a subdirectory contains an RTSTRUCT."""
    return bool(filter_modality(read_headers(filter(is_dicom, iter_input_files(directory)))[0], "RTSTRUCT"))
