"""The fluence and dose of control points, against hand calculations, time sampling and the analytical water dose."""

from dataclasses import replace

import numpy as np
import pytest
from leaf_motion import simulate_leaf_motion
from phantoms import get_voxel_coordinates_mm, load_generic_machine, make_centred_grid, make_phantom_patient

from beamzero import InputError
from beamzero.cases.control_points import ControlPoints
from beamzero.delivery.control_point_dose import compute_fraction_dose_gy
from beamzero.delivery.control_point_fluence import compute_fluence_mu, compute_mean_gantry_deg, group_sectors
from beamzero.delivery.control_point_time import compute_beam_on_s, compute_move_time_s
from beamzero.dose.machine.linac import MILLENNIUM_120, Linac
from beamzero.fmo.config import FmoConfig

BOUNDARIES_MM = np.arange(-60.0, 61, 10)
EDGES_MM = np.arange(-60.0, 61, 2.5)


def make_beam(cumulative_mu=(0, 100), leaves_mm=((-99, 99),), jaws_mm=((-50, 50), (-50, 50)), gantry_deg=0.0, **fields):
    """Return a beam whose leaf pairs all have the positions `leaves_mm` [control points or 1, banks]."""
    count = len(cumulative_mu)
    beam = ControlPoints(
        np.array(cumulative_mu, dtype=float),
        np.broadcast_to(np.array(gantry_deg, dtype=float), count),
        0.0,
        0.0,
        np.broadcast_to(np.array(jaws_mm, dtype=float), (count, 2, 2)),
        np.broadcast_to(np.array(leaves_mm, dtype=float)[..., None], (count, 2, len(BOUNDARIES_MM) - 1)),
        BOUNDARIES_MM,
        (0.0, 0.0, 0.0),
    )
    return replace(beam, **fields)


def make_cylinder(position="HFS", shape=(41, 41, 25)):
    """Return a water cylinder of radius 78 mm along z, on a 4 mm grid with a voxel at the origin."""
    grid = make_centred_grid(shape, 4.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    return make_phantom_patient(grid, np.hypot(x, y) < 78, {"PTV": x**2 + y**2 + z**2 < 100}, position=position)


def compute_dose(patient, *beams, shift_mm=None):
    return compute_fraction_dose_gy(patient, load_generic_machine(), Linac(), beams, FmoConfig().full, shift_mm)


def test_a_sweeping_gap_delivers_its_dosimetric_width_and_the_transmission():
    fluence_mu = compute_fluence_mu(make_beam(leaves_mm=((-70, -60), (60, 70))), MILLENNIUM_120, EDGES_MM, EDGES_MM)
    open_fraction = (10 + 1.2) / 130
    assert fluence_mu[4:-4, 4:-4] == pytest.approx(100 * (open_fraction + 0.015 * (1 - open_fraction)), rel=0.005)
    assert fluence_mu[:4].max() < 1e-9 and fluence_mu[:, -4:].max() < 1e-9


def test_step_and_shoot_delivers_nothing_while_the_leaves_move():
    beam = make_beam((0, 30, 30, 100), ((-40, -20), (-40, -20), (20, 40), (20, 40)))
    row_mu = compute_fluence_mu(beam, MILLENNIUM_120, np.array([-35.0, -25, -15, 15, 25, 35]), EDGES_MM)[::2, 20]
    assert row_mu == pytest.approx([30 + 0.015 * 70, 1.5, 70 + 0.015 * 30])


def test_leaves_and_jaws_that_reverse_give_the_fluence_of_time_sampling():
    rng = np.random.default_rng(0)
    weights = np.append(0, rng.uniform(0.1, 1, 11).cumsum())
    leaves_mm = np.sort(rng.uniform(-55, 55, (12, 2, 12)), axis=1)
    jaws_mm = rng.uniform(20, 58, (12, 2, 2)) * [-1, 1]
    beam = replace(make_beam(100 * weights / weights[-1]), leaves_mm=leaves_mm, jaws_mm=jaws_mm)
    opened, behind_leaves = simulate_leaf_motion(
        weights / weights[-1], leaves_mm.repeat(4, axis=2), jaws_mm, EDGES_MM, EDGES_MM, 1.2, 3000
    )
    expected_mu = 100 * (opened + 0.015 * behind_leaves)
    assert compute_fluence_mu(beam, MILLENNIUM_120, EDGES_MM, EDGES_MM) == pytest.approx(expected_mu, abs=0.05)
    across_leaves_mu = compute_fluence_mu(beam, MILLENNIUM_120, EDGES_MM[::2], EDGES_MM[::3])
    assert across_leaves_mu == pytest.approx(expected_mu.reshape(24, 2, 16, 3).mean(axis=(1, 3)), abs=0.05)


def test_arcs_are_divided_into_sectors_of_two_degrees_which_they_share():
    beams = [make_beam((0, 10, 70), gantry_deg=(370, 360, 340)), make_beam((0, 5), gantry_deg=(0, 10))]
    groups = group_sectors([*beams, replace(beams[1], collimator_deg=5.0), make_beam(gantry_deg=0.5)])
    expected_deg = [*range(1, 10, 2), *range(341, 360, 2), *range(1, 10, 2), 0.5]
    assert [compute_mean_gantry_deg(sectors) for sectors in groups] == pytest.approx(expected_deg)
    group_mu = [sum(sector.step_mu.sum() for sector in sectors) for sectors in groups]
    assert group_mu == pytest.approx([3] * 5 + [6] * 10 + [1] * 5 + [100])


def test_the_calibration_field_gives_one_centigray_per_monitor_unit():
    grid = make_centred_grid((41, 25, 41), 3.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    tank = make_phantom_patient(grid, y > -34, {"PTV": x**2 + y**2 + z**2 < 100})  # the surface is at y = −34.5
    dose_gy = compute_dose(tank, make_beam(isocentre_mm=(0.0, -34.5, 0.0)))
    assert dose_gy[20, 5:7, 20].mean() == pytest.approx(1.0, rel=0.005)


@pytest.mark.parametrize(
    ("position", "collimator_deg", "expected_mm"),
    [
        ("HFS", 0, (30, 10)),
        ("HFS", 90, (-10, 30)),
        ("HFP", 90, (10, 30)),
        ("FFS", 90, (10, -30)),
        ("FFP", 0, (30, -10)),
    ],
)
def test_an_off_axis_aperture_lies_where_iec_61217_puts_it(position, collimator_deg, expected_mm):
    patient = make_cylinder(position)
    beam = make_beam(leaves_mm=((20, 40),), jaws_mm=((10, 50), (0, 20)), collimator_deg=collimator_deg)
    plane_gy = compute_dose(patient, beam)[:, 20]
    x, _, z = (mm[:, 20] for mm in get_voxel_coordinates_mm(patient.grid))
    weights = plane_gy * (plane_gy > 0.2 * plane_gy.max())
    assert [np.average(mm, weights=weights) for mm in (x, z)] == pytest.approx(expected_mm, abs=1)


def test_a_full_arc_gives_the_axis_of_a_cylinder_the_water_dose_at_its_radius():
    machine, patient = load_generic_machine(), make_cylinder(shape=(41, 41, 7))
    dose_gy = compute_dose(patient, make_beam(jaws_mm=((-20, 20), (-20, 20)), gantry_deg=(180, 540)))
    water, calibration = (
        machine.compute_water_dose(*np.array(point)) for point in ([922.0, 40, 78, 0], [1000.0, 100, 15, 0])
    )
    assert dose_gy[20, 20, 3] == pytest.approx(water / calibration, rel=0.005)
    assert np.abs(np.rot90(dose_gy) - dose_gy).max() < 0.01 * dose_gy.max()


def test_beams_with_several_isocentres_add_up_and_follow_a_shift():
    patient, beam = make_cylinder(), make_beam(jaws_mm=((-10, 10), (-10, 10)))
    single_gy = compute_dose(patient, beam)
    moved_gy = np.roll(single_gy, 2, axis=2)
    both_gy = compute_dose(patient, beam, replace(beam, isocentre_mm=(0.0, 0.0, 8.0)))
    assert both_gy[..., 2:-2] == pytest.approx((single_gy + moved_gy)[..., 2:-2], abs=1e-3)
    shifted_gy = compute_dose(patient, beam, shift_mm=np.array([0, 0, -8.0]))
    assert shifted_gy[..., 2:-2] == pytest.approx(moved_gy[..., 2:-2], abs=1e-3)


def test_a_source_inside_the_body_is_refused():
    with pytest.raises(InputError, match="within 100 mm of the source; check the beam's isocentre"):
        compute_dose(make_cylinder(), make_beam(isocentre_mm=(0.0, 1000.0, 0.0)))


def test_each_interval_takes_as_long_as_its_slowest_axis():
    # 40 MU at 400 MU/min, then 60° at 6°/s, then 50 mm at 25 mm/s.
    beam = make_beam((0, 40, 41, 42), ((0, 9),) * 3 + ((50, 59),), gantry_deg=(181, 183, 243, 244))
    assert compute_beam_on_s(beam, Linac()) == pytest.approx(6 + 10 + 2)
    assert compute_beam_on_s(beam, Linac(), mu_per_min=1200) == pytest.approx(2 + 10 + 2)


def test_the_gantry_does_not_pass_180_degrees_between_beams():
    clockwise, back = make_beam(gantry_deg=(181, 539)), make_beam(gantry_deg=(179, -179))
    assert compute_move_time_s(clockwise, back, Linac()) == 0
    assert compute_move_time_s(clockwise, replace(clockwise, couch_deg=10.0), Linac()) == pytest.approx(358 / 6 + 30)
