"""Beamlets follow the collimator's leaves and the size of the targets, and fields must fit the collimator."""

from dataclasses import replace

import numpy as np
import pytest
from phantoms import PENALTIES, get_voxel_coordinates_mm, load_generic_machine, make_centred_grid, make_phantom_patient

from beamzero import InputError
from beamzero.dose.beamlets import BeamletGrid
from beamzero.dose.machine.linac import MILLENNIUM_120, load_linac
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.scorer import Scorer
from beamzero.planning.config import PlanConfig
from beamzero.planning.final_dose import compute_final_dose
from beamzero.planning.goals.tuning import TunedFluence
from beamzero.planning.task import make_task

HD120 = load_linac("generic_hd120").mlc
GRID = make_centred_grid((30, 20, 124), 4.0)
X, Y, Z = get_voxel_coordinates_mm(GRID)


def build_task(target, mlc=MILLENNIUM_120, protocol_name="phantom", **settings):
    patient = make_phantom_patient(GRID, np.hypot(X / 56, Y / 36) < 1, {"PTV": target}, PENALTIES)
    patient = patient.replace_protocol(patient.protocol.model_copy(update={"name": protocol_name}))
    config = PlanConfig(candidates=3, **settings)
    return make_task(patient, load_generic_machine(), config, 3, patient.protocol.get_weights(), mlc=mlc)


@pytest.mark.parametrize(
    ("mlc", "row_mm", "half_field_mm", "expected_mm"),
    [
        (MILLENNIUM_120, 5, 112, [*range(0, 101, 5), 110, 120]),
        (MILLENNIUM_120, 15, 112, [*range(0, 91, 15), 110, 130]),
        (HD120, 2.5, 48, [*np.arange(0, 41, 2.5), 45, 50]),
        (HD120, 10, 115, range(0, 121, 10)),
        (replace(HD120, leaves=((27, 10.0),)), 5, 20, [5, 15, 25]),
    ],
)
def test_rows_are_whole_leaves(mlc, row_mm, half_field_mm, expected_mm):
    grid = BeamletGrid.from_field((20, 2 * half_field_mm), (5, row_mm), mlc.boundaries_mm)
    assert grid.get_edges_mm(1).tolist() == sorted({sign * edge_mm for edge_mm in expected_mm for sign in (1, -1)})


def test_targets_under_wide_leaves_lose_little_in_sequencing():
    scorer = Scorer(build_task(np.sqrt(X**2 + Y**2 + (np.abs(Z) - 150) ** 2) < 17).setup, full=True)
    final = compute_final_dose(
        scorer, (0, 1, 2), TunedFluence(scorer.get_solution((0, 1, 2)).fluence), load_linac("generic_6mv")
    )
    assert final.delivery.objective < 1.05 * scorer.score([(0, 1, 2)])[0] and not final.notes


def test_only_small_targets_get_fine_beamlets():
    def get_sizes_mm(radius_mm, mlc, **settings):
        setup = build_task(np.sqrt(X**2 + Y**2 + Z**2) < radius_mm, mlc, **settings).setup
        return [Scorer(setup, full).grid.beamlet_mm for full in (False, True)]

    assert get_sizes_mm(8, HD120) == [(2.5, 5), (2.5, 2.5)]
    assert get_sizes_mm(8, MILLENNIUM_120) == [(2.5, 5), (2.5, 5)]
    assert get_sizes_mm(25, HD120) == [(5, 10), (5, 2.5)]
    assert get_sizes_mm(25, MILLENNIUM_120) == [(5, 10), (5, 5)]
    assert get_sizes_mm(8, HD120, fmo=FmoConfig(full=replace(FmoConfig().full, leaf_mm=5)))[1] == (5, 5)


@pytest.mark.parametrize("protocol_name", ["head_and_neck", "prostate"])
def test_the_benchmarks_keep_equal_rows_on_the_default_collimator(protocol_name):
    target = np.sqrt(X**2 + Y**2 + Z**2) < 8
    setup = build_task(target, protocol_name=protocol_name).setup
    assert setup.mlc is None and setup.config == FmoConfig()
    assert build_task(target, HD120, protocol_name).setup.mlc == HD120


@pytest.mark.parametrize("geometry", ["coplanar", "noncoplanar"])
def test_a_target_longer_than_the_collimator_raises_with_both_lengths(geometry):
    # The last voxel centres lie 226 mm from the isocentre and up to 15 mm nearer the source; the margin is 6 mm.
    with pytest.raises(InputError, match=r"at least 472 mm along Y.* Millennium 120 covers 400 mm"):
        build_task((np.hypot(X, Y) < 16) & (np.abs(Z) < 228), geometry=geometry)


def test_a_beam_that_alone_exceeds_the_collimator_is_not_allowed():
    task = build_task((np.abs(X) < 50) & (np.abs(Y) < 8) & (np.abs(Z) < 20), replace(HD120, reach_mm=60))
    assert task.rules.allowed.all()
    with pytest.raises(InputError, match="1 would need a field beyond the collimator"):
        build_task((np.abs(X) < 50) & (np.abs(Y) < 8) & (np.abs(Z) < 20), replace(HD120, reach_mm=50))
