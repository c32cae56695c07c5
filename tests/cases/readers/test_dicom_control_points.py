"""An RTPLAN's control points as they are read, and the plans that are refused by name."""

import numpy as np
import pytest
from dicom_writer import build_field_item, build_group_item, write_plan

from beamzero.benchmarks.dicom_series import Study, make_item
from beamzero.cases.readers.dicom.plan import read_plan

JAWS = {"X": (-5, 25), "Y": (-10, 30)}


def read_beams(directory, *beams, groups=None):
    groups = groups or [build_group_item({beam.BeamNumber: 100 for beam in beams})]
    plan = read_plan(write_plan(directory / "RP.dcm", Study("HFS"), beams, FractionGroupSequence=groups), {}, "")
    return plan.beams, plan.unsupported_reason


def test_a_control_point_repeats_the_values_that_it_omits(tmp_path):
    points = [
        {"BeamLimitingDeviceAngle": 355, "PatientSupportAngle": 20, "DoseRateSet": 600},
        {"CumulativeMetersetWeight": 25, "devices": {"MLCX": (1, 2, 3, 4, 5, 6)}},
        {"CumulativeMetersetWeight": 100, "devices": {"ASYMY": (-5, 5)}},
    ]
    (beam,), reason = read_beams(tmp_path, build_field_item(7, points), groups=[build_group_item({7: 80}, 5)])
    read = beam.control_points
    assert (reason, beam.number, beam.fraction_count, beam.energy_mv, beam.mu_per_min) == (None, 7, 5, 6, 600)
    assert (read.couch_deg, read.collimator_deg, read.isocentre_mm, read.is_arc) == (20, 355, (10, -5, 0), False)
    assert read.cumulative_mu.tolist() == [0, 20, 80]
    assert read.jaws_mm[:, 1].tolist() == [[-20, 20], [-20, 20], [-5, 5]]
    assert read.leaves_mm[2].tolist() == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("angles_deg", "directions", "expected_deg"),
    [
        ((350, 10, 30), ("CW", "", ""), (350, 370, 390)),
        ((10, 30), ("CC", "NONE"), (10, -330)),
        ((180, 180), ("CW", "NONE"), (180, 540)),
        ((10, 10, 350, 0), ("CC", "", "CW", ""), (10, 10, -10, 0)),
        ((359, 1), ("", ""), (359, 361)),
    ],
)
def test_the_gantry_rotates_in_the_stated_direction(tmp_path, angles_deg, directions, expected_deg):
    points = [{"GantryAngle": a, "GantryRotationDirection": d} for a, d in zip(angles_deg, directions, strict=True)]
    (beam,), _ = read_beams(tmp_path, build_field_item(1, points))
    assert beam.control_points.gantry_deg == pytest.approx(expected_deg)


def test_leaves_along_y_become_leaves_along_x_of_a_rotated_collimator(tmp_path):
    (beam,), _ = read_beams(tmp_path, build_field_item(devices=JAWS | {"MLCY": (1, 2, 3, 4, 5, 6)}))
    read = beam.control_points
    assert read.collimator_deg == 90 and read.jaws_mm[0].tolist() == [[-10, 30], [-25, 5]]
    assert read.leaf_boundaries_mm.tolist() == [-20, 0, 10, 20]
    assert read.leaves_mm[0].tolist() == [[3, 2, 1], [6, 5, 4]]


def test_absent_leaves_or_jaws_shield_nothing(tmp_path):
    without_jaws = build_field_item(2, devices={"ASYMY": (-5, 5), "MLCX": (-40, 2, 3, 4, 5, 6)})
    (first, second), _ = read_beams(tmp_path, build_field_item(devices=JAWS), without_jaws)
    assert np.abs(first.control_points.leaves_mm).min() > 200
    assert second.control_points.jaws_mm[0].tolist() == [[-40, 40], [-5, 5]]


def test_each_fraction_group_delivers_its_beams_and_set_up_fields_are_skipped(tmp_path):
    groups = [build_group_item({1: 100, 3: 0}, 25), build_group_item({1: 50, 2: 60}, 5)]
    beams, _ = read_beams(tmp_path, *map(build_field_item, (1, 2, 3)), groups=groups)
    read = [(beam.number, beam.control_points.monitor_units, beam.fraction_count) for beam in beams]
    assert read == [(1, 100, 25), (1, 50, 5), (2, 60, 5)]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"RadiationType": "ELECTRON"}, "electron radiation"),
        ({"NumberOfWedges": 1}, "a wedge"),
        ({"BlockSequence": [make_item(BlockNumber=1)]}, "a block"),
        ({"NumberOfCompensators": 1}, "a compensator"),
        ({"ApplicatorSequence": [make_item(ApplicatorType="STEREOTACTIC")]}, "an applicator or cone"),
        ({"NumberOfBoli": 1}, "a bolus that is not in the structure set"),
        ({"PrimaryDosimeterUnit": "MINUTE"}, "a meterset that is not in monitor units"),
        ({"FinalCumulativeMetersetWeight": 2}, "meterset weights that do not rise"),
        ({"points": [{}]}, "1 control point"),
        ({"points": [{"PatientSupportAngle": 0}, {"PatientSupportAngle": 9}]}, "a couch that rotates"),
        ({"points": [{"BeamLimitingDeviceAngle": 0}, {"BeamLimitingDeviceAngle": 9}]}, "a collimator that rotates"),
        ({"points": [{}, {"IsocenterPosition": [10, -5, 30]}]}, "a couch that moves"),
        ({"points": [{"TableTopPitchAngle": 10}, {}]}, "a pitched or rolled couch"),
        ({"points": [{"IsocenterPosition": None}, {}]}, "no IsocenterPosition"),
        ({"points": [{}, {"NominalBeamEnergy": 10}]}, "an energy that changes"),
        ({"points": [{"GantryRotationDirection": "CC"}, {"GantryAngle": 2}, {"GantryAngle": 4}]}, "gantry angles and"),
        ({"devices": JAWS | {"MLCX1": (0,) * 6, "MLCX2": (0,) * 6}}, "several layers of leaves"),
        ({"devices": {"X": (-5, 5)}}, "neither leaves nor both pairs of jaws"),
        ({"devices": JAWS | {"MLCX": (0,) * 4}}, "damaged or incomplete control points"),
        ({"points": [{}, {"CumulativeMetersetWeight": None}]}, "damaged or incomplete control points"),
    ],
)
def test_one_unsupported_beam_refuses_the_plan_by_name(tmp_path, changes, cause):
    beams, reason = read_beams(tmp_path, build_field_item(1), build_field_item(2, **changes))
    assert not beams and reason.startswith(f"beam 2 of the RTPLAN has {cause}")


def test_a_plan_needs_monitor_units_and_a_fraction_count(tmp_path):
    assert "no monitor units" in read_beams(tmp_path, build_field_item(), groups=[build_group_item({1: None})])[1]
    assert "no fraction count" in read_beams(tmp_path, build_field_item(), groups=[build_group_item({1: 9}, None)])[1]
