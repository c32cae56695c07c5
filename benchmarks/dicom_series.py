"""Writes synthetic DICOM CT series and structure sets, for the loading benchmark and the tests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.tag import Tag

PATIENT_NAME = "Madeup^Person"
PATIENT_ID = "MADEUP-4711"
# The signs of the row and column directions with which scanners store each position.
SIGNS = {"HFS": (1, 1), "HFP": (-1, -1), "FFS": (-1, 1), "FFP": (1, -1)}

Image = Callable[[np.ndarray, np.ndarray, float], np.ndarray]  # HU at LPS x, y and z in mm


@dataclass(frozen=True)
class Study:
    """The patient position and the identifiers that the files of one export share."""

    position: str = "HFS"
    patient_id: str = PATIENT_ID
    study_uid: str = field(default_factory=uid.generate_uid)
    frame_uid: str = field(default_factory=uid.generate_uid)
    series_uid: str = field(default_factory=uid.generate_uid)  # of the CT
    structure_set_uid: str = field(default_factory=uid.generate_uid)


@dataclass(frozen=True)
class SyntheticRoi:
    """One region of interest of a structure set."""

    name: str
    contours: Sequence[np.ndarray]  # each [points, 3] in LPS mm
    interpreted_type: str = "ORGAN"
    number: int | None = None  # by default its position in the list, from 1
    geometric_type: str = "CLOSED_PLANAR"
    frame_uid: str | None = None  # by default the study's
    density: float | None = None  # electron density relative to water


def make_item(**tags: object) -> Dataset:
    """Return a dataset with `tags`, by DICOM keyword."""
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def make_dataset(study: Study, modality: str, sop_class: str, **tags: object) -> Dataset:
    """Return a DICOM instance of `study` with `modality`, the SOP class UID `sop_class` and further `tags`."""
    common = {
        "SpecificCharacterSet": "ISO_IR 192",
        "SOPClassUID": sop_class,
        "SOPInstanceUID": uid.generate_uid(),
        "Modality": modality,
        "PatientName": PATIENT_NAME,
        "PatientID": study.patient_id,
        "StudyInstanceUID": study.study_uid,
        "SeriesInstanceUID": uid.generate_uid(),
    }
    dataset = make_item(**common | tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return dataset


def write_ct(
    directory: Path,
    study: Study,
    image: Image,
    slices_mm: Sequence[float] | np.ndarray,
    pixels: tuple[int, int],
    spacing_mm: tuple[float, float],
    **tags: object,
) -> list[Path]:
    """Write one CT file of `image` to `directory` for each z in `slices_mm`, and return the paths.

    Slices are centred on x = y = 0. `pixels` and `spacing_mm` are along x and y, and `tags` override the defaults.
    """
    directory.mkdir(parents=True, exist_ok=True)
    signs = SIGNS[study.position]
    x, y = (s * d * (np.arange(n) - (n - 1) / 2) for s, d, n in zip(signs, spacing_mm, pixels, strict=True))
    paths = []
    for number, z in enumerate(slices_mm, start=1):
        geometry = {
            "SeriesInstanceUID": study.series_uid,
            "FrameOfReferenceUID": study.frame_uid,
            "PatientPosition": study.position,
            "InstanceNumber": number,
            "ImagePositionPatient": np.round([x[0], y[0], z], 6).tolist(),
            "ImageOrientationPatient": [signs[0], 0, 0, 0, signs[1], 0],
            "PixelSpacing": [spacing_mm[1], spacing_mm[0]],
            "RescaleIntercept": -1024,
            "RescaleSlope": 1,
        }
        dataset = make_dataset(study, "CT", uid.CTImageStorage, **geometry | tags)
        hu = np.broadcast_to(image(x[None, :], y[:, None], z), pixels[::-1])
        dataset.set_pixel_data((hu + 1024).astype(np.uint16), "MONOCHROME2", 16)
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        paths.append(directory / f"CT{number:03}.dcm")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def _make_contour(points_mm: np.ndarray, geometric_type: str) -> Dataset:
    """Return the ContourSequence item of `points_mm` [points, 3]."""
    kind = "POINT" if len(points_mm) == 1 else geometric_type
    contour = make_item(ContourGeometricType=kind, NumberOfContourPoints=len(points_mm))
    # Written as raw text, or pydicom would validate each of millions of numbers.
    text = "\\".join(f"{value:.3f}" for value in points_mm.flat).encode()
    if len(text) % 2:
        text += b" "
    contour["ContourData"] = RawDataElement(Tag("ContourData"), "DS", len(text), text, 0, True, True)
    contour.set_original_encoding(True, True, "iso8859")
    return contour


def write_structure_set(path: Path, study: Study, rois: Sequence[SyntheticRoi], name_series: bool = True) -> Path:
    """Write the RTSTRUCT of `rois` to `path` and return `path`. It refers to the CT series only if `name_series`."""
    dataset = make_dataset(study, "RTSTRUCT", uid.RTStructureSetStorage, SOPInstanceUID=study.structure_set_uid)
    dataset.StructureSetLabel = "Made up"
    frame = make_item(FrameOfReferenceUID=study.frame_uid)
    if name_series:
        series = make_item(SeriesInstanceUID=study.series_uid)
        frame.RTReferencedStudySequence = [make_item(RTReferencedSeriesSequence=[series])]
    dataset.ReferencedFrameOfReferenceSequence = [frame]
    dataset.StructureSetROISequence, dataset.ROIContourSequence = [], []
    dataset.RTROIObservationsSequence = []
    for position, roi in enumerate(rois, start=1):
        number = position if roi.number is None else roi.number
        dataset.StructureSetROISequence.append(
            make_item(
                ROINumber=number, ROIName=roi.name, ReferencedFrameOfReferenceUID=roi.frame_uid or study.frame_uid
            )
        )
        contours = [_make_contour(points_mm, roi.geometric_type) for points_mm in roi.contours]
        drawn = {"ContourSequence": contours} if contours else {}
        # Reversed, so that only a reader that matches by ROI number reads it correctly.
        dataset.ROIContourSequence.insert(0, make_item(ReferencedROINumber=number, **drawn))
        dataset.RTROIObservationsSequence.append(
            make_item(ObservationNumber=position, ReferencedROINumber=number, RTROIInterpretedType=roi.interpreted_type)
        )
        if roi.density is not None:
            stated = make_item(ROIPhysicalProperty="REL_ELEC_DENSITY", ROIPhysicalPropertyValue=roi.density)
            dataset.RTROIObservationsSequence[-1].ROIPhysicalPropertiesSequence = [stated]
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_cylinder(
    centre_mm: tuple[float, float],
    radii_mm: tuple[float, float],
    slices_mm: Sequence[float] | np.ndarray,
    points: int = 180,
) -> list[np.ndarray]:
    """Return the contour [points, 3] of the ellipse with `centre_mm` and `radii_mm` at each z in `slices_mm`."""
    angles = np.linspace(0, 2 * np.pi, points, endpoint=False)
    ellipse = np.column_stack([np.cos(angles), np.sin(angles)]) * radii_mm + centre_mm
    return [np.column_stack([ellipse, np.full(points, z)]) for z in slices_mm]
