"""Reads the control points and monitor units of an RTPLAN's beams, so that their dose can be computed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from pydicom import Dataset

from beamzero.cases.control_points import ClinicBeam, ControlPoints
from beamzero.cases.geometry.resample import to_point
from beamzero.cases.readers.dicom.beams import get_couch_deg, get_radiation_type, is_rotating, is_tilted

MAX_POSITION_MM = 300.0  # of a jaw or leaf from the axis
MAX_POINT_COUNT, MAX_PAIR_COUNT, MAX_ARC_DEG = 10_000, 200, 400.0  # of one beam
ACCESSORIES = {  # by name: the attribute that counts them, and the sequence that lists them
    "a wedge": ("NumberOfWedges", "WedgeSequence"),
    "a block": ("NumberOfBlocks", "BlockSequence"),
    "a compensator": ("NumberOfCompensators", "CompensatorSequence"),
    "an applicator or cone": (None, "ApplicatorSequence"),
}
MOTIONS = {
    "a couch that rotates during the beam": ("PatientSupportAngle", "TableTopEccentricAngle"),
    "a collimator that rotates during the beam": ("BeamLimitingDeviceAngle",),
}
TRANSLATION_KEYWORDS = (
    "IsocenterPosition",
    *(f"TableTop{axis}Position" for axis in ("Vertical", "Longitudinal", "Lateral")),
)
DEVICE_AXES = {"X": 0, "ASYMX": 0, "MLCX": 0, "Y": 1, "ASYMY": 1, "MLCY": 1}


class _UnsupportedError(Exception):
    """Raised for a plan whose dose cannot be computed. The message is a noun phrase that names the cause."""


def read_clinic_beams(
    beams: Sequence[Dataset], groups: Sequence[Dataset], roi_names: Mapping[int, str]
) -> tuple[tuple[ClinicBeam, ...], str | None]:
    """Return the treatment `beams` as the fraction `groups` deliver them, or no beams and the reason.

    `roi_names` maps the ROINumber of each of the case's structures to its name.
    """
    clinic_beams, subject = [], "the RTPLAN"
    try:
        if not beams:
            raise _UnsupportedError("no external treatment beams")
        for beam in beams:
            number = int(beam.get("BeamNumber") or 0)
            subject = f"beam {number} of the RTPLAN"
            _check_supported(beam)
            _check_bolus(beam, beams, roi_names)
            clinic_beams += [_read_beam(beam, number, *use) for use in _list_metersets(number, groups)]
    except _UnsupportedError as cause:
        return (), f"{subject} has {cause}"
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError):  # the rest of the plan stays usable
        return (), f"{subject} has damaged or incomplete control points"
    return tuple(clinic_beams), None


def _check_supported(beam: Dataset) -> None:
    """Raise `_UnsupportedError` if `beam` has a radiation type, accessory or motion that the engine does not model."""
    if (radiation_type := get_radiation_type(beam)) != "photon":
        raise _UnsupportedError(f"{radiation_type} radiation")
    for name, (count_keyword, sequence_keyword) in ACCESSORIES.items():
        if (count_keyword and int(beam.get(count_keyword) or 0)) or beam.get(sequence_keyword):
            raise _UnsupportedError(name)
    if not 2 <= (point_count := len(beam.ControlPointSequence)) <= MAX_POINT_COUNT:
        raise _UnsupportedError(f"{point_count:,} control point(s), where 2 to {MAX_POINT_COUNT:,} are needed")
    for name, keywords in MOTIONS.items():
        if any(is_rotating(beam, keyword) for keyword in keywords):
            raise _UnsupportedError(name)
    for keyword in TRANSLATION_KEYWORDS:
        if (stated := _read_series(beam.ControlPointSequence, keyword)) is not None and np.ptp(
            stated, axis=0
        ).max() > 1:
            raise _UnsupportedError("a couch that moves during the beam")
    if is_tilted(beam):
        raise _UnsupportedError("a pitched or rolled couch or gantry")
    if (beam.get("PrimaryDosimeterUnit") or "MU") != "MU":
        raise _UnsupportedError("a meterset that is not in monitor units")


def _check_bolus(beam: Dataset, beams: Sequence[Dataset], roi_names: Mapping[int, str]) -> None:
    """Raise `_UnsupportedError` unless the bolus of `beam` is in `roi_names`, and is that of the first of `beams`."""
    numbers, first_numbers = (
        {item.get("ReferencedROINumber") for item in each.get("ReferencedBolusSequence", ())}
        for each in (beam, beams[0])
    )
    if len(numbers & roi_names.keys()) < max(len(numbers), int(beam.get("NumberOfBoli") or 0)):
        raise _UnsupportedError("a bolus that is not in the structure set")
    if numbers != first_numbers:
        raise _UnsupportedError("another bolus than the first beam")


def _list_metersets(beam_number: int, groups: Sequence[Dataset]) -> list[tuple[float, int]]:
    """Return the monitor units and the fraction count of beam `beam_number` in each of `groups` that delivers it."""
    uses = [
        (float(reference.get("BeamMeterset") or 0), int(group.get("NumberOfFractionsPlanned") or 0))
        for group in groups
        for reference in group.get("ReferencedBeamSequence", ())
        if reference.get("ReferencedBeamNumber") == beam_number
    ]
    if not uses or not all(0 < monitor_units < np.inf for monitor_units, _ in uses):
        raise _UnsupportedError("no monitor units (BeamMeterset)")
    if any(fraction_count < 1 for _, fraction_count in uses):
        raise _UnsupportedError("no fraction count (NumberOfFractionsPlanned)")
    return uses


def _read_numbers(item: Dataset | None, keyword: str) -> np.ndarray | None:
    """Return the finite values of the decimal string `keyword` in `item`, or None if it is absent or empty."""
    value = item.get_item(keyword).value if item is not None and keyword in item else None
    if isinstance(value, bytes):  # not yet converted: pydicom takes a second for the leaves of one plan
        value = value.strip(b" \0").split(b"\\") if value.strip(b" \0") else None
    if value is None or not (numbers := np.array(value if value != "" else [], dtype=float).reshape(-1)).size:
        return None
    if not np.isfinite(numbers).all():
        raise ValueError(f"{keyword} is not finite")
    return numbers


def _read_series(items: Sequence[Dataset | None], keyword: str) -> np.ndarray | None:
    """Return `keyword` of each of `items`, [items, values], or None if no item has it.

    A control point states only what changes, so an item without the attribute repeats the preceding value.
    """
    stated = [_read_numbers(item, keyword) for item in items]
    latest = next((values for values in stated if values is not None), None)
    return None if latest is None else np.array([latest := latest if values is None else values for values in stated])


def _read_constant(items: Sequence[Dataset], keyword: str) -> float | None:
    """Return the first value of `keyword` in `items`, or None if no item has it."""
    return None if (series := _read_series(items, keyword)) is None else float(series[0, 0])


def _read_gantry_deg(points: Sequence[Dataset]) -> np.ndarray:
    """Return the unwrapped gantry angles [points]. Without a stated direction, the gantry takes the shorter way."""
    if (series := _read_series(points, "GantryAngle")) is None:
        raise _UnsupportedError("no GantryAngle")
    steps_deg, direction = np.diff(series[:, 0]).round(6), None
    for index, point in enumerate(points[:-1]):
        direction = point.get("GantryRotationDirection") or direction
        sign = {"CW": 1, "CC": -1}.get(str(direction))
        step_deg = sign * (sign * steps_deg[index] % 360) if sign else (steps_deg[index] + 180) % 360 - 180
        # Equal angles with a direction are a full rotation in a beam of two control points, and a pause in others.
        steps_deg[index] = 360 * sign if sign and not step_deg and len(points) == 2 else step_deg
    gantry_deg = series[0, 0] + np.append(0, steps_deg.cumsum())
    if np.ptp(gantry_deg) > MAX_ARC_DEG:
        raise _UnsupportedError(f"gantry angles and directions that span {np.ptp(gantry_deg):.0f}°")
    return gantry_deg


def _read_device_positions_mm(beam: Dataset) -> dict[str, np.ndarray]:
    """Return the positions [points, 2, pairs] of each of the jaws and leaves of `beam`, by device type."""
    by_point = []
    for point in beam.ControlPointSequence:
        items = point.get("BeamLimitingDevicePositionSequence", ())
        by_point.append({str(item.RTBeamLimitingDeviceType): item for item in items})
        if len(by_point[-1]) < len(items):
            raise _UnsupportedError("several layers of leaves or jaws")
    device_types = set().union(*by_point)
    if sum(device_type.startswith("MLC") for device_type in device_types) > 1:
        raise _UnsupportedError("several layers of leaves or jaws")
    if not device_types or device_types - DEVICE_AXES.keys():
        raise _UnsupportedError("no jaws or leaves of a standard type")
    positions_mm = {}
    for device_type in sorted(device_types):
        series = _read_series([items.get(device_type) for items in by_point], "LeafJawPositions")
        if series is None or device_type not in by_point[0] or series.shape[1] > 2 * MAX_PAIR_COUNT:
            raise ValueError(f"{device_type} has no valid initial position")
        positions_mm[device_type] = series.reshape(len(series), 2, -1).clip(-MAX_POSITION_MM, MAX_POSITION_MM)
    return positions_mm


def _read_aperture(beam: Dataset) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    """Return the jaws, leaves and leaf boundaries of `ControlPoints`, and an angle to add to the collimator's.

    Leaves that travel along Y become leaves along X of a collimator that is rotated by another 90°.
    """
    positions_mm = _read_device_positions_mm(beam)
    point_count, open_mm = len(beam.ControlPointSequence), np.array([-MAX_POSITION_MM, MAX_POSITION_MM])
    leaves_mm, boundaries_mm = np.tile(open_mm[:, None], (point_count, 1, 1)), open_mm
    jaws_mm = np.full((point_count, 2, 2), np.nan)
    for device_type, device_mm in positions_mm.items():
        if device_type.startswith("MLC"):
            (device,) = (d for d in beam.BeamLimitingDeviceSequence if d.RTBeamLimitingDeviceType == device_type)
            leaves_mm, boundaries_mm = device_mm, np.array(_read_numbers(device, "LeafPositionBoundaries"), dtype=float)
        else:
            jaws_mm[:, DEVICE_AXES[device_type]] = device_mm.squeeze(axis=2)
    if len(boundaries_mm) != leaves_mm.shape[2] + 1 or (np.diff(boundaries_mm) <= 0).any():
        raise ValueError("LeafPositionBoundaries does not match the leaves")
    if (np.diff(jaws_mm) < 0).any():
        raise ValueError("the jaws cross")
    if np.isnan(jaws_mm).any():
        if leaves_mm.shape[2] == 1:
            raise _UnsupportedError("neither leaves nor both pairs of jaws")
        reach_mm = min(max(np.abs(boundaries_mm).max(), np.abs(leaves_mm).max()), MAX_POSITION_MM)
        jaws_mm = np.where(np.isnan(jaws_mm), [-reach_mm, reach_mm], jaws_mm)
    if "MLCY" not in positions_mm:
        return jaws_mm, leaves_mm, boundaries_mm, 0.0
    return np.stack([jaws_mm[:, 1], -jaws_mm[:, 0, ::-1]], axis=1), leaves_mm[..., ::-1], -boundaries_mm[::-1], 90.0


def _read_beam(beam: Dataset, number: int, monitor_units: float, fraction_count: int) -> ClinicBeam:
    """Return `beam`, whose BeamNumber is `number`, with `monitor_units` in each of `fraction_count` fractions."""
    points = list(beam.ControlPointSequence)
    weights = np.array([float(point.CumulativeMetersetWeight) for point in points])
    final_weight = _read_constant([beam], "FinalCumulativeMetersetWeight") or weights[-1]
    is_complete = not weights[0] and np.isclose(weights[-1], final_weight, rtol=1e-3, atol=0)
    if not (is_complete and 0 < final_weight < np.inf and (np.diff(weights) >= 0).all()):
        raise _UnsupportedError("meterset weights that do not rise from 0 to FinalCumulativeMetersetWeight")
    if (isocentre_mm := _read_numbers(points[0], "IsocenterPosition")) is None:
        raise _UnsupportedError("no IsocenterPosition")
    if (energies_mv := _read_series(points, "NominalBeamEnergy")) is not None and np.ptp(energies_mv):
        raise _UnsupportedError("an energy that changes during the beam")
    jaws_mm, leaves_mm, boundaries_mm, rotation_deg = _read_aperture(beam)
    control_points = ControlPoints(
        cumulative_mu=monitor_units * weights / weights[-1],
        gantry_deg=_read_gantry_deg(points),
        couch_deg=get_couch_deg(beam),
        collimator_deg=round((_read_constant(points, "BeamLimitingDeviceAngle") or 0) + rotation_deg, 3) % 360,
        jaws_mm=jaws_mm,
        leaves_mm=leaves_mm,
        leaf_boundaries_mm=boundaries_mm,
        isocentre_mm=to_point(isocentre_mm.reshape(3)),
    )
    modes = [item.get("FluenceMode") for item in beam.get("PrimaryFluenceModeSequence", ())]
    return ClinicBeam(
        number,
        control_points,
        fraction_count,
        energy_mv=None if energies_mv is None else float(energies_mv[0, 0]),
        is_flattened=modes[0] == "STANDARD" if any(modes) else None,
        sad_mm=_read_constant([beam], "SourceAxisDistance"),
        mu_per_min=max(_read_constant(points, "DoseRateSet") or 0, 0) or None,
    )
