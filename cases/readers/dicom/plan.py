"""Reads the beams, prescription and bolus of an RTPLAN."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydicom import Dataset

from beamzero.cases.case import PlanDose
from beamzero.cases.control_points import ClinicBeam
from beamzero.cases.geometry.structure import Point
from beamzero.cases.readers.dicom import dose_references
from beamzero.cases.readers.dicom.beams import (
    compute_z_range_mm,
    read_angles,
    read_bolus,
    read_isocentre,
    select_photon_beams,
    select_treatment_beams,
)
from beamzero.cases.readers.dicom.control_points import read_clinic_beams
from beamzero.cases.readers.dicom.files import read_rt_dataset
from beamzero.cases.readers.dicom.structure_set import Roi
from beamzero.cases.readers.parsing import wrap_parse_errors


@dataclass(frozen=True)
class FractionGroup:
    """An item of FractionGroupSequence that delivers dose."""

    number: int
    fraction_count: int | None
    beam_numbers: frozenset[int]  # of its treatment beams
    is_brachytherapy: bool = False


@dataclass(frozen=True)
class ClinicPlan:
    """The fields of `Case` that an RTPLAN gives, and what is needed to choose its RTDOSE files and bolus."""

    isocentre_mm: Point | None = None
    angles_deg: tuple[tuple[float, float], ...] = ()  # (gantry, couch) of its static photon beams
    position: str | None = None
    doses: tuple[PlanDose, ...] = ()
    fractions: int | None = None
    ambiguity: str | None = None  # see `Case.plan_ambiguity`
    bolus: frozenset[str] | None = None  # the structures that its beams use as bolus; None if they do not say
    groups: tuple[FractionGroup, ...] = ()
    machine_name: str | None = None
    z_range_mm: tuple[float, float] | None = None
    notes: tuple[str, ...] = ()
    beams: tuple[ClinicBeam, ...] = ()
    unsupported_reason: str | None = None  # see `Case.clinic_unsupported_reason`


def _read_groups(plan: Dataset, beams: list[Dataset]) -> list[tuple[Dataset, FractionGroup]]:
    """Return the fraction groups, less any that hold set-up fields alone. A plan without groups has one."""
    treatment_numbers = frozenset(int(beam.get("BeamNumber") or 0) for beam in beams)
    groups = []
    for index, item in enumerate(plan.get("FractionGroupSequence") or [Dataset()]):
        numbers = {
            int(reference.get("ReferencedBeamNumber") or 0) for reference in item.get("ReferencedBeamSequence", ())
        }
        group = FractionGroup(
            number=int(item.get("FractionGroupNumber") or index + 1),
            fraction_count=max(int(item.get("NumberOfFractionsPlanned") or 0), 0) or None,
            beam_numbers=treatment_numbers & (numbers or treatment_numbers),
            is_brachytherapy=bool(item.get("NumberOfBrachyApplicationSetups"))
            or bool(item.get("ReferencedBrachyApplicationSetupSequence")),
        )
        groups.append((item, group))
    has_beams = [(item, group) for item, group in groups if item.get("ReferencedBeamSequence") and group.beam_numbers]
    return [pair for pair in groups if pair[1].is_brachytherapy or pair in has_beams] or groups


def _list_positions(plan: Dataset, beams: list[Dataset]) -> list[str]:
    """Return the distinct patient positions of the set-ups that `beams` use, or else that of the first set-up."""
    setups = list(plan.get("PatientSetupSequence", ()))
    numbers = {beam.get("ReferencedPatientSetupNumber") for beam in beams} - {None}
    used = [setup for setup in setups if setup.get("PatientSetupNumber") in numbers] or setups[:1]
    return list(dict.fromkeys(filter(None, (setup.get("PatientPosition") for setup in used))))


def _read_prescription(
    plan: Dataset, beams: list[Dataset], rois: Mapping[str, Roi], roi_names: Mapping[int, str]
) -> tuple[tuple[PlanDose, ...], int | None, str | None]:
    """Return the doses, the fraction count, and the reason if the plan's doses cannot be used."""
    groups = _read_groups(plan, beams)
    if len(groups) > 1:
        # DICOM does not say whether groups are concurrent or sequential, nor whether their doses are cumulative.
        summaries = []
        for item, group in groups:
            numbers = {
                reference.get("ReferencedDoseReferenceNumber")
                for reference in item.get("ReferencedDoseReferenceSequence", ())
            }
            stated = dose_references.list_stated_doses(plan, item, rois, roi_names)
            group_doses = [pair for pair in stated if pair[0].get("DoseReferenceNumber") in numbers]
            doses = dose_references.select_prescriptions(group_doses)
            summaries.append(dose_references.format_doses(doses, group.fraction_count))
        return (
            (),
            None,
            f"the RTPLAN has {len(groups)} fraction groups ({'; '.join(summaries)}), whose doses may add up",
        )
    ((item, group),) = groups
    if group.is_brachytherapy or (not beams and "ApplicationSetupSequence" in plan):
        return (), None, "the RTPLAN is a brachytherapy plan"
    stated = dose_references.list_stated_doses(plan, item, rois, roi_names)
    doses = dose_references.select_prescriptions(dose_references.drop_beam_doses(stated, beams, group.fraction_count))
    if stated and not doses:
        return (), group.fraction_count, "the RTPLAN states only the doses of single beams, or computed doses at points"
    if not dose_references.is_plausible(doses, group.fraction_count):
        summary = dose_references.format_doses(doses, group.fraction_count)
        cause = f"the RTPLAN's target doses ({summary}) are contradictory, or not Gy for a whole course"
        return (), group.fraction_count, cause
    return doses, group.fraction_count, None


def read_plan(path: Path, rois: dict[str, Roi], structure_set_uid: str) -> ClinicPlan:
    """Return the plan in `path`, for the structures `rois` of the structure set `structure_set_uid`."""
    with wrap_parse_errors(path, "an RTPLAN"):
        plan = read_rt_dataset(path)
        referenced_uids = {
            item.get("ReferencedSOPInstanceUID") for item in plan.get("ReferencedStructureSetSequence", ())
        }
        # The ROI numbers of another structure set say nothing about this one.
        roi_names = {roi.number: name for name, roi in rois.items() if referenced_uids <= {structure_set_uid, None, ""}}
        beams = select_treatment_beams(plan)
        photon_beams, radiation_notes = select_photon_beams(beams)
        position, *other_positions = _list_positions(plan, photon_beams or beams) or [""]
        angles_deg, angle_notes = read_angles(photon_beams)
        if other_positions:
            angles_deg, angle_notes = [], ["The plan has several patient positions, so its angles are not used."]
        isocentre_mm, isocentre_notes = read_isocentre(photon_beams)
        bolus, bolus_notes = read_bolus(photon_beams or beams, roi_names)
        doses, fraction_count, ambiguity = _read_prescription(plan, beams, rois, roi_names)
        dose_notes = [f"No prescription is taken from the plan: {ambiguity}."] if ambiguity else []
        machine_names = {str(beam.get("TreatmentMachineName") or "") for beam in photon_beams}
        groups = _read_groups(plan, beams)
        clinic_beams, unsupported_reason = read_clinic_beams(beams, [item for item, _ in groups], roi_names)
        if other_positions:
            clinic_beams, unsupported_reason = (), "the RTPLAN has several patient positions"
        if any(group.is_brachytherapy for _, group in groups):
            clinic_beams, unsupported_reason = (), "the RTPLAN has brachytherapy"
        return ClinicPlan(
            isocentre_mm=isocentre_mm,
            angles_deg=tuple(angles_deg),
            position=position or None,
            doses=doses,
            fractions=fraction_count,
            ambiguity=ambiguity,
            bolus=bolus,
            groups=tuple(group for _, group in groups),
            machine_name=(machine_names.pop() or None) if len(machine_names) == 1 else None,
            z_range_mm=None if other_positions else compute_z_range_mm(beams, position.startswith("FF")),
            notes=(*radiation_notes, *angle_notes, *isocentre_notes, *bolus_notes, *dose_notes),
            beams=clinic_beams,
            unsupported_reason=unsupported_reason,
        )
