"""The treatment beams of an RTPLAN: their angles, isocentre, extent and bolus."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from itertools import product

import numpy as np
from pydicom import Dataset

from beamzero.cases.geometry import resample
from beamzero.cases.geometry.structure import Point

ANGLE_TOLERANCE_DEG = 0.5
ISOCENTRE_TOLERANCE_MM = 1.0
MAX_TILT_DEG = 3.0  # the range of set-up corrections on a couch with six degrees of freedom
TILT_KEYWORDS = ("TableTopPitchAngle", "TableTopRollAngle", "GantryPitchAngle")


def select_treatment_beams(plan: Dataset) -> list[Dataset]:
    """Return the beams that deliver dose, of any radiation type.

    Set-up and imaging fields are often typed TREATMENT; they have no monitor units, or are in no fraction group.
    """
    beams = [*plan.get("BeamSequence", ()), *plan.get("IonBeamSequence", ())]
    beams = [beam for beam in beams if (beam.get("TreatmentDeliveryType") or "TREATMENT") == "TREATMENT"]
    references = [
        reference
        for group in plan.get("FractionGroupSequence", ())
        for reference in group.get("ReferencedBeamSequence", ())
    ]
    for keyword in ("BeamMeterset", "BeamDose", None):
        numbers = {
            reference.get("ReferencedBeamNumber")
            for reference in references
            if not keyword or float(reference.get(keyword) or 0) > 0
        }
        if delivered := [beam for beam in beams if beam.get("BeamNumber") in numbers]:
            return delivered
    return beams


def get_radiation_type(beam: Dataset) -> str:
    """Return `photon`, `electron`, `neutron`, `proton`, `ion` or `other`. The default is that of the beam's module."""
    stated = str(beam.get("RadiationType") or ("ion" if "IonControlPointSequence" in beam else "photon")).lower()
    return stated if stated in ("photon", "electron", "neutron", "proton", "ion") else "other"


def select_photon_beams(beams: list[Dataset]) -> tuple[list[Dataset], list[str]]:
    """Return the photon beams among `beams`, and notes that count the others."""
    counts = Counter(map(get_radiation_type, beams))
    notes = [
        f"The plan has {count} {radiation_type} beam(s), whose angles and isocentre are not used."
        for radiation_type, count in counts.items()
        if radiation_type != "photon"
    ]
    photon_beams = [beam for beam in beams if get_radiation_type(beam) == "photon"]
    return photon_beams, notes if beams else ["The plan has no external treatment beams."]


def _compute_separation_deg(first_deg: float, second_deg: float) -> float:
    return abs((first_deg - second_deg + 180) % 360 - 180)


def get_couch_deg(beam: Dataset) -> float:
    """Return the table top's rotation, 0° to 360°. The isocentric and the eccentric axis are parallel (IEC 61217)."""
    start = beam.ControlPointSequence[0]
    couch_deg = float(start.get("PatientSupportAngle") or 0) + float(start.get("TableTopEccentricAngle") or 0)
    return round(couch_deg, 3) % 360 if _compute_separation_deg(couch_deg, 0) > ANGLE_TOLERANCE_DEG else 0.0


def _list_values(beam: Dataset, keyword: str) -> list[float]:
    """Return the values of the attribute `keyword` in the control points that state it."""
    return [float(value) for point in beam.ControlPointSequence if (value := point.get(keyword)) not in (None, "")]


def is_rotating(beam: Dataset, keyword: str) -> bool:
    angles_deg = _list_values(beam, keyword)
    return any(_compute_separation_deg(angle_deg, angles_deg[0]) > ANGLE_TOLERANCE_DEG for angle_deg in angles_deg)


def _is_arc(beam: Dataset) -> bool:
    return beam.ControlPointSequence[0].get("GantryRotationDirection") in ("CW", "CC") or any(
        is_rotating(beam, keyword) for keyword in ("GantryAngle", "PatientSupportAngle")
    )


def is_tilted(beam: Dataset) -> bool:
    start = beam.ControlPointSequence[0]
    return any(_compute_separation_deg(float(start.get(keyword) or 0), 0) > MAX_TILT_DEG for keyword in TILT_KEYWORDS)


def read_angles(beams: list[Dataset]) -> tuple[list[tuple[float, float]], list[str]]:
    """Return the distinct (gantry, couch) angles of `beams` in degrees, if all are static, and notes."""
    if any(map(_is_arc, beams)):
        cause = "arcs"
    elif any(map(is_tilted, beams)):
        cause = "a pitched or rolled couch or gantry"
    elif not all(gantries_deg := [_list_values(beam, "GantryAngle") for beam in beams]):
        cause = "beams without a GantryAngle"
    else:
        starts_deg = (round(gantry_deg[0], 3) % 360 for gantry_deg in gantries_deg)
        couches_deg = list(map(get_couch_deg, beams))
        notes = ["The plan has couch rotations, so its beams are not coplanar."] if any(couches_deg) else []
        return sorted(set(zip(starts_deg, couches_deg, strict=True))), notes
    return [], [f"The plan has {cause}, so its angles are not used."]


def read_isocentre(beams: list[Dataset]) -> tuple[Point | None, list[str]]:
    """Return the isocentre that `beams` share, in mm, or None and a note if they have several."""
    stated = (beam.ControlPointSequence[0].get("IsocenterPosition") for beam in beams)
    points_mm = [resample.to_point(point_mm) for point_mm in stated if point_mm]
    if points_mm and np.ptp(points_mm, axis=0).max() > ISOCENTRE_TOLERANCE_MM:
        return None, ["The plan has several isocentres, so none of them is used."]
    return next(iter(points_mm), None), []


def _list_aperture_edges_mm(beam: Dataset, axis: str) -> list[float]:
    """Return the positions along the collimator's `axis`, X or Y, of the jaws or, without jaws, of the leaves."""
    devices = [
        item for point in beam.ControlPointSequence for item in point.get("BeamLimitingDevicePositionSequence", ())
    ]
    for device_types in ((axis, f"ASYM{axis}"), (f"MLC{axis}",)):
        chosen = [device for device in devices if device.get("RTBeamLimitingDeviceType") in device_types]
        if positions_mm := [float(value) for device in chosen for value in device.get("LeafJawPositions") or ()]:
            return [min(positions_mm), max(positions_mm)]
    return []


def compute_z_range_mm(beams: list[Dataset], is_feet_first: bool) -> tuple[float, float] | None:
    """Return the range of z that the jaws of `beams` expose in the planes of their isocentres.

    It is None unless every beam is a coplanar photon beam that states its isocentre and its aperture.
    """
    edges_mm = []
    for beam in beams:
        if get_radiation_type(beam) != "photon" or get_couch_deg(beam) or is_tilted(beam):
            return None
        isocentre_mm = beam.ControlPointSequence[0].get("IsocenterPosition")
        corners_mm = list(product(*(_list_aperture_edges_mm(beam, axis) for axis in "XY")))
        if not (isocentre_mm and corners_mm) or is_rotating(beam, "PatientSupportAngle"):
            return None
        collimator = np.radians(_list_values(beam, "BeamLimitingDeviceAngle") or [0])
        towards_gantry_mm = np.array(corners_mm) @ [np.sin(collimator), np.cos(collimator)]  # [corners, angles]
        edges_mm.append(float(isocentre_mm[2]) + (-1 if is_feet_first else 1) * towards_gantry_mm.ravel())
    return (float(min(map(np.min, edges_mm))), float(max(map(np.max, edges_mm)))) if edges_mm else None


def read_bolus(beams: list[Dataset], roi_names: Mapping[int, str]) -> tuple[frozenset[str] | None, list[str]]:
    """Return the structures that `beams` use as bolus, or None if they do not say, and a note if beams differ.

    `roi_names` maps ROINumber to name. It is empty if the plan was made on another structure set.
    """
    numbers = [{item.get("ReferencedROINumber") for item in beam.get("ReferencedBolusSequence", ())} for beam in beams]
    names = frozenset(roi_names[number] for used in numbers for number in used if number in roi_names)
    if not names:
        states_none = beams and roi_names and all(beam.get("NumberOfBoli") == 0 for beam in beams)
        return names if states_none else None, []
    if all(used == numbers[0] for used in numbers):
        return names, []
    return names, [f"Only some of the plan's beams use {', '.join(sorted(names))} as bolus; here every beam does."]
