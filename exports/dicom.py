"""Write an RTDOSE and an unapproved RTPLAN, the only outputs that contain the source's patient tags."""

from __future__ import annotations

from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from statistics import mode

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.config import disable_value_validation
from pydicom.tag import Tag

from beamzero.cases.patient import Patient
from beamzero.cases.readers.dicom.files import read_rt_dataset
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.exports.dicom_beams import build_beams, build_dataset, format_text, round_decimals
from beamzero.planning.plan import PlanResult

COPIED_TAGS = (
    "PatientName", "PatientID", "PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "StudyID",
    "AccessionNumber", "ReferringPhysicianName",
)  # fmt: skip
DOSE_LEVEL_COUNT = 2**30  # below the sign bit, which some readers misread


class DicomExport:
    """The RTDOSE and RTPLAN of `plan`, which share a study and a frame of reference and reference each other.

    The source's tags are copied without validation, because pydicom's warning about a malformed value quotes it.
    """

    def __init__(self, plan: PlanResult) -> None:
        self._plan = plan
        self._plan_uid, self._dose_uid, self._now = uid.generate_uid(), uid.generate_uid(), datetime.now()

    @disable_value_validation()
    def write_dose(self, path: Path) -> None:
        """Write the dose of the whole course to `path`."""
        grid, dose_gy = self._plan.patient.grid, self._plan.dose_gy
        step_gy = float(f"{max(dose_gy.max(), 1) / DOSE_LEVEL_COUNT:.6e}")
        dataset = self._build_common_tags("RTDOSE", uid.RTDoseStorage, self._dose_uid) | {
            "ImagePositionPatient": round_decimals(grid.origin_mm),
            "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
            "PixelSpacing": round_decimals(grid.spacing_mm[1::-1]),  # between rows, then between columns
            "SliceThickness": None,
            "Columns": grid.shape[0],
            "Rows": grid.shape[1],
            "NumberOfFrames": grid.shape[2],
            "FrameIncrementPointer": Tag("GridFrameOffsetVector"),
            "GridFrameOffsetVector": round_decimals(np.arange(grid.shape[2]) * grid.spacing_mm[2]),
            "SamplesPerPixel": 1,
            "PhotometricInterpretation": "MONOCHROME2",
            "BitsAllocated": 32,
            "BitsStored": 32,
            "HighBit": 31,
            "PixelRepresentation": 0,
            "DoseUnits": "GY",
            "DoseType": "PHYSICAL",
            "DoseSummationType": "PLAN",
            "DoseComment": self._plan.final.caution,
            "DoseGridScaling": step_gy,
            "ReferencedRTPlanSequence": [_build_reference(uid.RTPlanStorage, self._plan_uid)],
            "PixelData": np.rint(dose_gy.T.clip(0).astype(float) / step_gy).astype("<u4").tobytes(),
        }
        dataset.pop("ReferencedStructureSetSequence", None)  # in a dose, it belongs to the DVH module
        _save_dataset(dataset, path)

    @disable_value_validation()
    def write_plan(self, path: Path, with_dose: bool) -> None:
        """Write the RTPLAN to `path`. It references the RTDOSE if `with_dose` is true."""
        plan, patient = self._plan, self._plan.patient
        beams, metersets = build_beams(plan)
        dataset = self._build_common_tags("RTPLAN", uid.RTPlanStorage, self._plan_uid)
        fractions = build_dataset(
            FractionGroupNumber=1,
            NumberOfFractionsPlanned=patient.protocol.fractions,
            NumberOfBeams=len(beams),
            NumberOfBrachyApplicationSetups=0,
            ReferencedBeamSequence=metersets,
        )
        leaves = "with sliding windows" if plan.final.delivery else "without leaves or monitor units"
        if plan.arcs:
            leaves = plan.dose_kind
        dataset |= {
            "RTPlanLabel": "BeamZero",
            "RTPlanDescription": f"Beams by {plan.method}, {leaves}. {plan.final.caution}",
            "RTPlanDate": f"{self._now:%Y%m%d}",
            "RTPlanTime": f"{self._now:%H%M%S}",
            "PlanIntent": "RESEARCH",
            "ApprovalStatus": "UNAPPROVED",
            # DICOM allows PATIENT only with a structure set.
            "RTPlanGeometry": "PATIENT" if "ReferencedStructureSetSequence" in dataset else "TREATMENT_DEVICE",
            "DoseReferenceSequence": _build_dose_references(patient),
            "FractionGroupSequence": [fractions],
            "PatientSetupSequence": [build_dataset(PatientSetupNumber=1, PatientPosition=patient.case.position)],
            "BeamSequence": beams,
        }
        if with_dose:
            dataset["ReferencedDoseSequence"] = [_build_reference(uid.RTDoseStorage, self._dose_uid)]
        _save_dataset(dataset, path)

    @cached_property
    def _shared_tags(self) -> dict[str, object]:
        path = self._plan.patient.case.dicom_source
        if path is None:
            return _read_study_tags(Dataset())
        with wrap_parse_errors(path, "an RTSTRUCT"):
            return _read_study_tags(read_rt_dataset(path))

    def _build_common_tags(self, modality: str, sop_class_uid: str, instance_uid: str) -> dict[str, object]:
        """Return the patient, study, series and instance tags of a new object of this `modality`."""
        return self._shared_tags | {
            "SpecificCharacterSet": "ISO_IR 192",
            "SOPClassUID": sop_class_uid,
            "SOPInstanceUID": instance_uid,
            "InstanceCreationDate": f"{self._now:%Y%m%d}",
            "InstanceCreationTime": f"{self._now:%H%M%S}",
            "InstanceNumber": 1,
            "Modality": modality,
            "SeriesInstanceUID": uid.generate_uid(),
            "SeriesNumber": 1,
            "SeriesDescription": "BeamZero, synthetic patient" if self._plan.patient.case.synthetic else "BeamZero",
            "OperatorsName": None,
            "PositionReferenceIndicator": None,
            "Manufacturer": "BeamZero",
            "SoftwareVersions": version("beamzero"),
        }


def _build_dose_references(patient: Patient) -> list[Dataset]:
    """Return one prescription for each target of `patient`. It references the target's ROI, if there is one."""
    roi_numbers = dict(patient.case.roi_numbers) if patient.case.dicom_source else {}
    references = []
    for number, (target, prescription_gy) in enumerate(patient.targets.items(), start=1):
        name = patient.matched[target]
        reference = build_dataset(
            DoseReferenceNumber=number,
            DoseReferenceStructureType="VOLUME" if name in roi_numbers else "SITE",
            DoseReferenceDescription=format_text(name, 64),
            DoseReferenceType="TARGET",
            TargetPrescriptionDose=round(prescription_gy, 6),
        )
        if name in roi_numbers:
            reference.ReferencedROINumber = roi_numbers[name]
        references.append(reference)
    return references


def _read_study_tags(structure_set: Dataset) -> dict[str, object]:
    """Return the tags that put a new object in the patient, study and frame of reference of `structure_set`."""
    tags: dict[str, object] = {keyword: str(structure_set.get(keyword) or "") for keyword in COPIED_TAGS}
    tags["StudyInstanceUID"] = structure_set.get("StudyInstanceUID") or uid.generate_uid()
    tags["FrameOfReferenceUID"] = _find_frame_uid(structure_set) or uid.generate_uid()
    if issuer := structure_set.get("IssuerOfPatientID"):
        tags["IssuerOfPatientID"] = issuer
    if instance_uid := structure_set.get("SOPInstanceUID"):
        tags["ReferencedStructureSetSequence"] = [_build_reference(uid.RTStructureSetStorage, instance_uid)]
    return tags


def _find_frame_uid(structure_set: Dataset) -> str | None:
    """Return the most frequent frame of reference in `structure_set`; some ROIs may belong to another scan."""
    frames = [roi.get("ReferencedFrameOfReferenceUID") for roi in structure_set.get("StructureSetROISequence", ())]
    frames += [f.get("FrameOfReferenceUID") for f in structure_set.get("ReferencedFrameOfReferenceSequence", ())]
    return mode(list(filter(None, frames)) or [structure_set.get("FrameOfReferenceUID")])


def _build_reference(sop_class_uid: str, instance_uid: str) -> Dataset:
    return build_dataset(ReferencedSOPClassUID=sop_class_uid, ReferencedSOPInstanceUID=instance_uid)


def _save_dataset(tags: dict[str, object], path: Path) -> None:
    dataset = build_dataset(**tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)
