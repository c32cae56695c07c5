"""Skin flash on a hemispherical breast, whose skin is at y = −60 mm in the view of lateral beams."""

from dataclasses import replace

import numpy as np
import pytest
from phantoms import get_voxel_coordinates_mm, make_centred_grid

from beamzero import score_angles
from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol_file import read_protocol
from beamzero.delivery.flash import SkinFlash
from beamzero.delivery.traced import TracedBeams
from beamzero.planning.resolution import get_flash_mm

GRID = make_centred_grid((48, 44, 40), 4.0)
X, Y, Z = get_voxel_coordinates_mm(GRID)
RADIUS_MM = np.sqrt(X**2 + Y**2 + Z**2)


def plan_breast(target=(RADIUS_MM < 60) & (Y < 0), position="HFS", **protocol_entries):
    body = (RADIUS_MM < 60) | ((Y > 0) & (Y < 80) & (np.abs(X) < 90))
    case = Case("phantom", GRID, {"PTV": Structure.from_voxels(GRID, np.flatnonzero(target))}, body, position=position)
    structures = {"PTV": read_protocol("breast")["structures"]["PTV"]}
    protocol = {"name": "breast", "fractions": 15, "structures": structures} | protocol_entries
    return score_angles(case, [90, 270], protocol=protocol, shift_mm=0)


def compute_shifted_d99_gy(plan):
    traced, delivery = TracedBeams(plan.scorer, plan.beams), plan.final.delivery
    operator = traced.adapt_to_cells(
        traced.trace_shifted(np.array([0, -10, 0])), delivery.sequencer.x_mm, delivery.sequencer.y_mm
    )
    dose_gy = plan.normalisation * traced.compute_dose_gy(operator, delivery.fluence)
    return plan.patient.sample_dose(dose_gy, "PTV").compute_metric("D99")


@pytest.fixture(scope="module")
def flashed():
    return plan_breast()


def test_flash_keeps_the_coverage_of_a_breast_that_moves_outwards(flashed):
    """Without flash, the outer shell leaves the field. With it, only the tissue in front of each point changes."""
    assert compute_shifted_d99_gy(flashed) > 0.9 * 40.05
    assert compute_shifted_d99_gy(plan_breast(skin_flash_mm=0)) < 0.8 * 40.05
    assert not flashed.final.lost and "2 of 2 beams have 20 mm of skin flash" in " ".join(flashed.all_notes)


@pytest.mark.parametrize("position", ["HFS", "FFS"])
def test_the_leaves_open_20_mm_beyond_the_skin_and_not_into_the_body(flashed, position):
    plan = flashed if position == "HFS" else plan_breast(position=position)
    for frame, (field,) in zip(TracedBeams(plan.scorer, plan.beams).frames, plan.final.delivery.fields, strict=True):
        y_mm = plan.patient.isocentre_mm[1] + frame.collimator_axes[0, 1] * field.leaves_mm[..., 30]
        assert -90 < y_mm.min() <= -80 and y_mm.max() < 10


def test_neither_a_deep_target_nor_a_cut_end_of_the_scan_gets_flash(flashed):
    traced, patient = TracedBeams(flashed.scorer, flashed.beams), flashed.patient
    for target in (RADIUS_MM < 25, (np.hypot(X, Y - 40) < 12) & (Z > 50)):
        case = replace(patient.case, structures={"PTV": Structure.from_voxels(GRID, np.flatnonzero(target))})
        assert not SkinFlash.from_beams(
            Patient(case, patient.protocol), traced.frames, traced.grid, 1000, 20
        ).mask.any()


@pytest.mark.parametrize(("name", "expected_mm"), [("breast", 20), ("chest_wall", 20), ("lung", 0)])
def test_flash_is_the_default_for_breast_and_chest_wall_alone(flashed, name, expected_mm):
    assert (
        get_flash_mm(flashed.patient.replace_protocol(flashed.patient.protocol.model_copy(update={"name": name})))
        == expected_mm
    )
