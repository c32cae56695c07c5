"""Leaf motion against the collimator's limits, and its fluence against a simulation of that motion."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from leaf_motion import simulate_leaf_motion
from phantoms import load_generic_machine
from scipy.ndimage import gaussian_filter

from beamzero import InputError
from beamzero.delivery.sequencer import Sequencer, TreatmentField, UndeliverableError
from beamzero.delivery.sliding_window import LeafTrajectory, compute_open_fractions, compute_trajectory
from beamzero.dose.beamlets import BeamletGrid
from beamzero.dose.machine.linac import MILLENNIUM_120, Linac, Output, load_linac
from beamzero.dose.machine.model import load_machine

LINACS = [Linac(), load_linac("generic_agility"), Linac(replace(MILLENNIUM_120, jaws="fixed", least_gap_mm=2))]
HD120 = load_linac("generic_hd120")


def make_random_map(seed, shape):
    """Return a smooth random fluence map of `shape` with closed regions."""
    noise = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return 60 * (noise / noise.max() + 0.3).clip(0)


@pytest.mark.parametrize("linac", LINACS)
@pytest.mark.parametrize(("columns", "counts"), [(6, (1, 1)), (30, (1, 1)), (32, (2, 1)), (68, (3, 2))])
def test_motion_obeys_the_collimator_and_gives_the_map(linac, columns, counts):
    sequencer, mlc = Sequencer(linac, BeamletGrid((columns, 6), (5.0, 5.0))), linac.mlc
    requested = make_random_map(columns, sequencer.grid.shape)
    fields = sequencer.build_fields(requested, np.ones(requested.shape, bool))
    assert len(fields) == counts[mlc.span_mm > 150]
    opened = through = 0
    for field in fields:
        leaves, jaws, weights = field.leaves_mm, field.jaws_mm, np.linspace(0, 1, len(field.leaves_mm))
        assert len(leaves) <= mlc.most_control_points and field.mu_per_min == 400
        moves_mm = np.diff(leaves, axis=0)
        assert moves_mm.min() >= 0 and moves_mm.max() <= mlc.speed_mm_per_s * field.beam_on_s * weights[1]
        assert np.diff(leaves, axis=1).min() >= mlc.least_gap_mm - 1e-9
        assert np.ptp(leaves, axis=2).max() <= mlc.span_mm
        assert np.abs(np.diff(jaws)).max() <= mlc.speed_mm_per_s * field.beam_on_s * weights[1]
        assert np.all(jaws[:, 0] <= [[20], [100]]) and np.all(jaws[:, 1] >= [[-20], [-100]])
        assert np.diff(jaws, axis=1).min() >= 5
        central = leaves[..., leaves.shape[2] // 2 - 3 :][..., :6]
        jaws = jaws.transpose(2, 0, 1)
        shares = simulate_leaf_motion(weights, central, jaws, sequencer.x_mm, sequencer.y_mm, mlc.dosimetric_gap_mm)
        opened = opened + field.monitor_units * shares[0]
        through = through + field.monitor_units * mlc.transmission * shares[1]
    np.testing.assert_allclose(sequencer.compute_fluence_mu(fields), opened + through, atol=0.3)
    error = sequencer.average_over_beamlets(opened) - requested
    assert np.median(np.abs(error[requested > 5])) < 0.1 and error.min() > -1
    assert error.mean() < 0.02 * requested.max() * mlc.min_opening_mm  # what the gaps leak


def test_a_sliding_gap_delivers_its_physical_width_plus_the_dosimetric_gap():
    """A gap g that slides at constant speed over a length L exposes each point for (g + DLG) / L of the time."""
    linac, edges_mm = Linac(replace(MILLENNIUM_120, transmission=0, jaws="fixed")), np.linspace(-60, 60, 61)
    sequencer = Sequencer(linac, BeamletGrid((16, 2), (5.0, 5.0)))
    centres_mm, jaws_mm = np.tile(edges_mm, (2, 1)), np.tile([[[-90.0], [90]], [[-5], [5]]], 61)
    for gap_mm in (2, 10, 23):
        half_mm = (gap_mm + 1.2) / 2
        motion = LeafTrajectory(100, centres_mm - half_mm, centres_mm + half_mm, np.ones((2, 61), bool))
        field = TreatmentField(jaws_mm, np.array([29, 30]), motion, linac)
        np.testing.assert_allclose(np.diff(field.leaves_mm[..., 29:31], axis=1), gap_mm)
        np.testing.assert_allclose(sequencer.compute_fluence_mu([field]), 100 * (gap_mm + 1.2) / 120)


def test_the_sequencer_narrows_the_physical_gap_by_the_dosimetric_gap():
    """Uniform fluence of 5 MU at v mm/MU needs an opening of 5·v mm."""
    (field,) = Sequencer(Linac(), BeamletGrid((20, 2), (5.0, 5.0))).build_fields(
        np.full((20, 2), 5.0), np.ones((20, 2), bool)
    )
    trailing_mm, leading_mm = field.leaves_mm[len(field.leaves_mm) // 2, :, 30]
    assert leading_mm - trailing_mm == pytest.approx(5 * 0.95 * 25 * 60 / 400 - 1.2, abs=0.02)


@pytest.mark.parametrize("linac", [*LINACS, HD120])
def test_no_leaf_is_beyond_the_span_of_its_jaw_or_its_bank(linac):
    sequencer, mlc = Sequencer(linac, BeamletGrid((68, 6), (5.0, 5.0))), linac.mlc
    for left, right in [(0, 68), (0, 30), (38, 68), (19, 49), (20, 49), (60, 68), (0, 4), (5, 61)]:
        open_mu = np.zeros(sequencer.grid.shape)
        open_mu[left:right] = make_random_map(left, (right - left, 6)) + 1
        open_mu[:, 2] = 0
        for field in sequencer.build_fields(open_mu, open_mu > 0):
            leaves_mm, x_jaws_mm = field.leaves_mm, field.jaws_mm[0].T
            assert np.ptp(leaves_mm, axis=(0, 2)).max() <= mlc.span_mm and np.abs(leaves_mm).max() <= mlc.reach_mm
            if mlc.jaws != "y_only":
                assert ((leaves_mm - x_jaws_mm[..., None]) * [[1], [-1]]).max() <= mlc.span_mm


def test_a_pair_without_fluence_rests_behind_the_jaw():
    sequencer, open_mu = Sequencer(Linac(), BeamletGrid((12, 4), (5.0, 5.0))), np.zeros((12, 4))
    open_mu[2:10, [0, 3]] = 30
    (field,) = sequencer.build_fields(open_mu, open_mu > 0)
    assert sequencer.compute_fluence_mu([field])[:, 1:3].max() <= 0.015 * field.monitor_units + 1e-9


def test_the_y_jaws_shield_the_tissue_between_distant_targets():
    sequencer, open_mu = Sequencer(Linac(), BeamletGrid((8, 36), (5.0, 5.0))), np.zeros((8, 36))
    open_mu[:, :4] = open_mu[:, -4:] = 30
    fields = sequencer.build_fields(open_mu, open_mu > 0)
    fluence_mu = sequencer.average_over_beamlets(sequencer.compute_fluence_mu(fields))
    assert len(fields) == 2 and fluence_mu[:, 4:-4].max() < 1e-9
    np.testing.assert_allclose(fluence_mu[1:-1, [0, -1]], 30, atol=0.3)


def test_tracking_jaws_hide_what_lies_beside_a_diagonal_field():
    requested = 40 * (np.abs(np.subtract.outer(np.arange(20), np.arange(20))) < 3.0)
    leaks = []
    for jaws in ("tracking", "fixed"):
        sequencer = Sequencer(Linac(replace(MILLENNIUM_120, jaws=jaws)), BeamletGrid((20, 20), (5.0, 5.0)))
        fields = sequencer.build_fields(requested, requested > 0)
        leaks.append(sequencer.average_over_beamlets(sequencer.compute_fluence_mu(fields))[requested == 0].mean())
    assert leaks[0] < leaks[1] == pytest.approx(0.015 * fields[0].monitor_units)
    assert sequencer.build_fields(0 * requested, requested > 0) == []


def test_a_sweep_takes_the_travel_and_the_rises_of_its_slowest_row():
    rows = np.array([[10.0, 30, 5, 20], [15, 15, 15, 15]]).T
    motion = compute_trajectory(
        rows, np.arange(5) * 10.0, 2, replace(MILLENNIUM_120, least_gap_mm=0, dosimetric_gap_mm=0)
    )
    assert motion.monitor_units == pytest.approx(40 / 2 + 10 + 20 + 15)
    np.testing.assert_allclose(
        65 * compute_open_fractions(motion.trailing_mm, motion.leading_mm, np.arange(5) * 10.0), rows, atol=0.1
    )


def test_the_dose_rate_falls_if_the_leaves_would_exceed_their_speed():
    (field,) = Sequencer(Linac(), BeamletGrid((8, 2), (5.0, 5.0))).build_fields(np.ones((8, 2)), np.ones((8, 2), bool))
    halved = field.scale_monitor_units(0.5)
    assert halved.mu_per_min < 400 and 25 * halved.beam_on_s >= 40 - 0.5


def test_a_wide_leaf_gives_the_mean_of_its_rows():
    sequencer = Sequencer(Linac(), BeamletGrid((4, 44), (5.0, 5.0)))
    requested, aperture = np.tile(np.arange(44.0) + 20, (4, 1)), np.ones((4, 44), bool)
    delivered = sequencer.average_over_beamlets(
        sequencer.compute_fluence_mu(sequencer.build_fields(requested, aperture))
    )[1]
    assert delivered[0] == delivered[1] and delivered[-1] == delivered[-2]
    assert delivered[[0, 2, 3, -1]] == pytest.approx([20.5, 22, 23, 62.5], abs=0.8)  # with transmission
    assert "more than one 5 mm row" in sequencer.list_notes(aperture[None])[0]
    aperture[:, [0, 1, -2, -1]] = False
    assert not sequencer.list_notes(aperture[None])


@pytest.mark.parametrize("shape", [(82, 4), (4, 82)])
def test_a_beam_beyond_the_collimator_raises(shape):
    with pytest.raises(UndeliverableError, match="205 mm"):
        Sequencer(Linac(), BeamletGrid(shape, (5.0, 5.0))).build_fields(np.ones(shape), np.ones(shape, bool))


def test_monitor_units_follow_the_calibration():
    at_isocentre = Output(gy_per_mu=0.008, ssd_mm=900, depth_mm=100)  # where unit fluence gives 1 Gy
    assert at_isocentre.compute_mu_per_fluence(load_generic_machine()) == pytest.approx(125, rel=1e-3)
    assert (
        0.75 < 100 / Output().compute_mu_per_fluence(load_generic_machine()) < 0.83
    )  # 6 MV: TMR(10) of 0.78, from 101.5 cm


def test_the_shipped_machines_differ_only_in_their_collimator():
    assert replace(load_machine("generic_agility"), name="generic_6mv") == load_generic_machine()
    assert replace(load_machine("generic_hd120"), name="generic_6mv") == load_generic_machine()
    assert HD120.mlc.boundaries_mm[[0, 14, 15, 60]].tolist() == [-110, -40, -37.5, 110]
    assert load_linac("generic_6mv") == Linac() and load_linac("generic_agility").output == Output()
    assert MILLENNIUM_120.boundaries_mm[[0, 1, 10, 11, 60]].tolist() == [-200, -190, -100, -95, 200]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"transmission": 1.5}, "in mlc, transmission"),
        ({"speed": 25}, "did you mean speed_mm_per_s"),
        ({"span_mm": 15}, "in mlc, span_mm"),
        ({"leaves": [[10, 10], [40, 5]]}, "in mlc, the leaves must be symmetric"),
        ({"leaves": []}, "in mlc, leaves"),
    ],
)
def test_a_faulty_collimator_is_named(tmp_path, change, cause):
    mlc = vars(MILLENNIUM_120) | {"leaves": [[80, 5]]} | change
    (tmp_path / "linac.yaml").write_text(yaml.safe_dump({"mlc": mlc}))
    with pytest.raises(InputError, match=cause):
        load_linac(str(tmp_path / "linac.yaml"))
