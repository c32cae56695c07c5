"""Build an RTPLAN's beams: one for each arc and leaf trajectory, or with jaws only if the plan has no leaf sequence."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from pydicom import Dataset

from beamzero.cases.case import Case
from beamzero.cases.control_points import ControlPoints
from beamzero.delivery.sequencer import TreatmentField
from beamzero.dose.machine.linac import Linac, Mlc
from beamzero.exports.fields import Field, build_fields
from beamzero.planning.plan import PlanResult


def build_beams(plan: PlanResult) -> tuple[list[Dataset], list[Dataset]]:
    """Return the BeamSequence of `plan`, and the fraction group's ReferencedBeamSequence."""
    beams: list[Dataset] = []
    metersets = []

    def add_beam(beam: Dataset, name: str, setup_tags: Dataset, monitor_units: float | None) -> None:
        beam.ControlPointSequence[0].update(setup_tags)
        beam.update(_build_beam_tags(plan, len(beams) + 1, name))
        beam.update(_build_bolus_tags(plan.patient.case))
        beam.NumberOfControlPoints = len(beam.ControlPointSequence)
        beams.append(beam)
        metersets.append(build_dataset(ReferencedBeamNumber=len(beams)))
        if monitor_units is not None:
            metersets[-1].BeamMeterset = round(monitor_units, 4)

    for number, (arc, points) in enumerate(zip(plan.arcs, plan.final.arcs, strict=True), start=1):
        setup_tags = _build_setup_tags(plan, arc.start_deg, points.couch_deg, arc.collimator_deg, arc.direction)
        add_beam(
            _build_arc(points, arc.direction, plan.inputs.linac), f"Arc {number}", setup_tags, points.monitor_units
        )
    for field in build_fields(plan):
        name = f"G{field.gantry_deg:g} C{field.couch_deg % 360:g}" if field.couch_deg else f"G{field.gantry_deg:g}"
        for part_number, part in enumerate(field.parts if plan.final.delivery else [None], start=1):
            add_beam(
                _build_sliding_window(part) if part else _build_open_field(field),
                f"{name} part {part_number}" if len(field.parts) > 1 else name,
                _build_setup_tags(plan, field.gantry_deg, field.couch_deg, plan.config.static_collimator_deg),
                part.monitor_units if part else None,
            )
    return beams, metersets


def _build_beam_tags(plan: PlanResult, number: int, name: str) -> Dataset:
    """Return the tags of the beam with this `number` and `name` that do not depend on its technique."""
    return build_dataset(
        BeamNumber=number,
        BeamName=name,
        TreatmentMachineName=format_text(plan.task.setup.machine.name, 16),
        RadiationType="PHOTON",
        TreatmentDeliveryType="TREATMENT",
        SourceAxisDistance=round(plan.task.setup.machine.sad_mm, 6),
        ReferencedPatientSetupNumber=1,
        NumberOfWedges=0,
        NumberOfCompensators=0,
        NumberOfBlocks=0,
        FinalCumulativeMetersetWeight=1,
    )


def _build_bolus_tags(case: Case) -> Dataset:
    """Return a beam's references to the bolus of `case`. Without a structure set, only a description can name it."""
    names_by_number = {number: name for name, number in case.roi_numbers}
    tags = build_dataset(NumberOfBoli=len(case.bolus_roi_numbers))
    if case.bolus_roi_numbers:
        tags.ReferencedBolusSequence = [
            build_dataset(ReferencedROINumber=number, BolusDescription=format_text(names_by_number[number], 1024))
            for number in case.bolus_roi_numbers
        ]
    elif case.bolus_structures:
        tags.BeamDescription = format_text(f"The dose is computed with bolus: {', '.join(case.bolus_structures)}", 1024)
    return tags


def _build_setup_tags(
    plan: PlanResult, gantry_deg: float, couch_deg: float, collimator_deg: float, direction: str = "NONE"
) -> Dataset:
    """Return the tags of a beam's first control point, at these angles. The gantry rotates in `direction`."""
    return build_dataset(
        NominalBeamEnergy=round(plan.inputs.linac.output.energy_mv, 6),
        GantryAngle=round(gantry_deg % 360, 6),
        GantryRotationDirection=direction,
        BeamLimitingDeviceAngle=round(collimator_deg, 6),
        BeamLimitingDeviceRotationDirection="NONE",
        PatientSupportAngle=round(couch_deg % 360, 6),
        PatientSupportRotationDirection="NONE",
        TableTopEccentricAngle=0,
        TableTopEccentricRotationDirection="NONE",
        TableTopVerticalPosition=None,
        TableTopLongitudinalPosition=None,
        TableTopLateralPosition=None,
        IsocenterPosition=round_decimals(plan.patient.isocentre_mm),
    )


def _build_open_field(field: Field) -> Dataset:
    """Return a static beam with the jaws of `field` and no leaves."""
    jaws = {"ASYMX": field.jaws_mm[0], "ASYMY": field.jaws_mm[1]}
    return build_dataset(
        BeamType="STATIC",
        BeamLimitingDeviceSequence=[
            build_dataset(RTBeamLimitingDeviceType=device_type, NumberOfLeafJawPairs=1) for device_type in jaws
        ],
        ControlPointSequence=[
            _build_control_point(0, 0, jaws),
            build_dataset(ControlPointIndex=1, CumulativeMetersetWeight=1),
        ],
    )


def _build_sliding_window(part: TreatmentField) -> Dataset:
    """Return a dynamic beam with the leaf and jaw positions of `part` at each control point."""
    leaves_mm = part.leaves_mm
    weights = np.linspace(0, 1, len(leaves_mm))
    return _build_dynamic_beam(part.linac.mlc, part.jaws_mm.transpose(2, 0, 1), leaves_mm, weights, part.mu_per_min)


def _build_arc(points: ControlPoints, direction: str, linac: Linac) -> Dataset:
    """Return the dynamic beam of the arc `points`, whose gantry rotates in `direction` until the last control point."""
    weights = points.cumulative_mu / points.monitor_units
    beam = _build_dynamic_beam(linac.mlc, points.jaws_mm, points.leaves_mm, weights, linac.output.mu_per_min)
    for point, gantry_deg in zip(beam.ControlPointSequence, round_decimals(points.gantry_deg % 360), strict=True):
        point.GantryAngle, point.GantryRotationDirection = gantry_deg, direction
    beam.ControlPointSequence[-1].GantryRotationDirection = "NONE"
    return beam


def _build_dynamic_beam(
    mlc: Mlc, jaws_mm: np.ndarray, leaves_mm: np.ndarray, weights: np.ndarray, mu_per_min: float
) -> Dataset:
    """Return a beam with the cumulative meterset `weights` [points]. Positions are as in `ControlPoints`."""
    positions_mm = {"ASYMX": jaws_mm[:, 0], "ASYMY": jaws_mm[:, 1], "MLCX": leaves_mm}  # by control point
    if mlc.jaws == "y_only":
        del positions_mm["ASYMX"]
    devices = [
        build_dataset(RTBeamLimitingDeviceType=device_type, NumberOfLeafJawPairs=1) for device_type in positions_mm
    ]
    devices[-1].NumberOfLeafJawPairs = leaves_mm.shape[2]
    devices[-1].LeafPositionBoundaries = round_decimals(mlc.boundaries_mm)
    points = [
        _build_control_point(
            index,
            weight,
            {device_type: device_positions_mm[index] for device_type, device_positions_mm in positions_mm.items()},
        )
        for index, weight in enumerate(weights)
    ]
    points[0].DoseRateSet = round(float(mu_per_min), 6)
    return build_dataset(
        BeamType="DYNAMIC", PrimaryDosimeterUnit="MU", BeamLimitingDeviceSequence=devices, ControlPointSequence=points
    )


def _build_control_point(index: int, weight: float, positions_mm: dict[str, np.ndarray]) -> Dataset:
    """Return control point `index` at the cumulative meterset `weight`, with `positions_mm` by device type."""
    devices = [build_dataset(RTBeamLimitingDeviceType=device_type) for device_type in positions_mm]
    for device, device_positions_mm in zip(devices, positions_mm.values(), strict=True):
        # pydicom takes seconds to check and format a plan's leaves one by one. The file states no types, so it
        # is the same if they go in as bytes.
        encoded = "\\".join(map(repr, device_positions_mm.round(6).ravel().tolist())).encode()
        device.add_new("LeafJawPositions", "OB", encoded + b" " * (len(encoded) % 2))
    weight = round(float(weight), 10)
    return build_dataset(
        ControlPointIndex=index, CumulativeMetersetWeight=weight, BeamLimitingDevicePositionSequence=devices
    )


def build_dataset(**tags: object) -> Dataset:
    """Return a dataset with `tags`, which are given by DICOM keyword."""
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def round_decimals(values: Iterable[float]) -> list[float]:
    """Round `values` to fit the 16 characters of a DICOM decimal string."""
    return [round(float(value), 6) for value in values]


def format_text(name: str, max_byte_count: int) -> str:
    """Return `name` as one DICOM text value: one line, no backslash, at most `max_byte_count` bytes of UTF-8."""
    return " ".join(name.split()).replace("\\", "/").encode(errors="replace")[:max_byte_count].decode(errors="ignore")
