"""Directions against values worked out by hand, and the ray tracer's and the engine's use of them."""

import numpy as np
import pytest
from phantoms import (
    CPU,
    compute_open_field_dose,
    get_grid_axes_mm,
    get_voxel_coordinates_mm,
    load_generic_machine,
    make_centred_grid,
    make_phantom_patient,
)
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial.transform import Rotation

from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.pencil import PencilBeam
from beamzero.dose.raytrace import RayTracer
from beamzero.fmo.config import FmoConfig

LEFT, POSTERIOR, HEAD = np.eye(3)
RIGHT, ANTERIOR, FEET = -np.eye(3)
# The patient's sides that face the room's axes with the couch at 0°: to the right of someone who stands at
# the couch's foot, towards the gantry, and up.
ROOM = {
    "HFS": (LEFT, HEAD, ANTERIOR),
    "HFP": (RIGHT, HEAD, POSTERIOR),
    "FFS": (RIGHT, FEET, ANTERIOR),
    "FFP": (LEFT, FEET, POSTERIOR),
}


# At gantry 30° the source is √3/2 up and 1/2 to the right. A couch at 60° has turned anticlockwise as seen from
# above, so that half is 1/4 along the couch's own right and √3/4 towards its foot.
@pytest.mark.parametrize(
    ("position", "oblique", "at_90_270"),
    [
        ("HFS", (0.25, -0.866, -0.433), HEAD),
        ("HFP", (-0.25, 0.866, -0.433), HEAD),
        ("FFS", (-0.25, -0.866, 0.433), FEET),
        ("FFP", (0.25, 0.866, 0.433), FEET),
    ],
)
def test_the_source_is_where_iec_61217_puts_it(position, oblique, at_90_270):
    assert BeamFrame(30, 60, position).direction == pytest.approx(oblique, abs=1e-3)
    assert BeamFrame(90, 270, position).direction == pytest.approx(at_90_270)


@pytest.mark.parametrize("position", ROOM)
def test_the_collimator_turns_with_the_gantry_and_against_the_couch(position):
    for gantry_deg, couch_deg in [(0, 0), (90, 0), *np.random.default_rng(0).uniform(0, 360, (20, 2))]:
        on_couch = Rotation.from_euler("yz", [gantry_deg, -couch_deg], degrees=True).apply(np.eye(3))
        frame = BeamFrame(gantry_deg, couch_deg, position)
        assert frame.collimator_axes == pytest.approx(on_couch @ ROOM[position])
        assert frame.rotate_direction(25) == pytest.approx(BeamFrame(gantry_deg + 25, couch_deg, position).direction)


@pytest.mark.parametrize("position", ROOM)
def test_the_collimator_rotates_anticlockwise_as_seen_from_the_source(position):
    right, gantry, up = ROOM[position]
    assert BeamFrame(0, 0, position, 90).collimator_axes == pytest.approx(np.array([gantry, -right, up]))
    for gantry_deg, couch_deg, collimator_deg in np.random.default_rng(0).uniform(0, 360, (10, 3)):
        on_couch = Rotation.from_euler("zyz", [collimator_deg, gantry_deg, -couch_deg], degrees=True).apply(np.eye(3))
        frame = BeamFrame(gantry_deg, couch_deg, position, collimator_deg)
        assert frame.collimator_axes == pytest.approx(on_couch @ ROOM[position])
        assert frame.rotate_direction(25) == pytest.approx(BeamFrame(gantry_deg + 25, couch_deg, position).direction)


@pytest.mark.parametrize(("position", "gantry_deg"), [("HFS", 90), ("HFP", 270), ("FFS", 270), ("FFP", 90)])
def test_a_beam_from_the_left_has_one_view_however_the_patient_lies(position, gantry_deg):
    assert BeamFrame(gantry_deg, 0, position).view_axes == pytest.approx(np.array([POSTERIOR, HEAD, LEFT]))


@pytest.mark.parametrize("position", ROOM)
def test_depth_from_any_direction_is_the_path_through_a_ball(position):
    grid, centre_mm, radius_mm = make_centred_grid((64, 60, 56), 2.5), np.array([12.0, -8.0, 6.0]), 55.0
    ball = np.linalg.norm(np.stack(get_voxel_coordinates_mm(grid), axis=-1) - centre_mm, axis=-1) < radius_mm
    tracer, rng = RayTracer(ball, grid, np.zeros(3), 1000.0), np.random.default_rng(0)
    points_mm = centre_mm + rng.uniform(-20, 20, (50, 3))
    for gantry_deg, couch_deg in [(90, 270), *rng.uniform(0, 360, (4, 2))]:
        frame = BeamFrame(gantry_deg, couch_deg, position)
        rays = 1000 * frame.direction - points_mm
        passed_mm = np.vecdot(points_mm - centre_mm, rays) / np.linalg.norm(rays, axis=1)
        exact_mm = np.sqrt(radius_mm**2 - np.sum((points_mm - centre_mm) ** 2, axis=1) + passed_mm**2) - passed_mm
        points = np.ascontiguousarray(points_mm.T, dtype=np.float32)
        view = tracer.trace_view(frame, points, 2.0)
        assert view.depth_mm == pytest.approx(exact_mm, abs=1.5)
        assert tracer.trace_paths_mm(frame, points, 2.0) == pytest.approx(exact_mm, abs=1.5)
        seen_mm = np.stack([view.across_mm, view.up_mm]) / view.magnification
        assert seen_mm == pytest.approx(frame.view_axes[:2] @ points, abs=1e-3)


def test_a_vertex_beam_gives_the_dose_of_a_lateral_one_on_the_turned_patient():
    grid = make_centred_grid((30, 24, 30), 5.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    body, target = np.hypot(x / 70, y / 55) + z / 200 < 1, np.sqrt(x**2 + y**2 + z**2) < 10

    def rotate_head_to_left(volume):
        return np.ascontiguousarray(np.rot90(volume, axes=(2, 0)))

    vertex = compute_open_field_dose(
        make_phantom_patient(grid, body, {"PTV": target}), load_generic_machine(), BeamFrame(90, 270), 40.0
    )
    lateral = compute_open_field_dose(
        make_phantom_patient(grid, rotate_head_to_left(body), {"PTV": target}),
        load_generic_machine(),
        BeamFrame(90),
        40.0,
    )
    assert rotate_head_to_left(vertex) == pytest.approx(lateral, abs=1e-3) and lateral.max() > 1


@pytest.mark.parametrize("position", ROOM)
def test_a_phantom_turned_against_the_couch_gets_the_coplanar_dose(position):
    grid = make_centred_grid((72, 56, 72), 2.5)
    points_mm = np.stack(get_voxel_coordinates_mm(grid), axis=-1)
    # Turning the couch carries the patient round the room's vertical, so this turn of the phantom undoes it.
    undo = Rotation.from_rotvec(-40 * ROOM[position][2], degrees=True).as_matrix()

    def compute_dose(local_mm, frame):
        x, y, z = np.moveaxis(local_mm, -1, 0)
        body = np.sqrt(((x - 8) / 70) ** 2 + (y / 60) ** 2 + ((z + 10) / 50) ** 2) < 1
        density = body * (1 + x / 300 + z / 150).astype(np.float32)
        target = {"PTV": np.linalg.norm(local_mm, axis=-1) < 10}
        patient = make_phantom_patient(grid, body, target, density=density, position=position)
        return compute_open_field_dose(patient, load_generic_machine(), frame, 50.0)

    coplanar, turned = (
        compute_dose(points_mm, BeamFrame(65, 0, position)),
        compute_dose(points_mm @ undo, BeamFrame(65, 40, position)),
    )
    inner_mm = np.random.default_rng(0).uniform(-18, 18, (500, 3))
    expected, found = (RegularGridInterpolator(get_grid_axes_mm(grid), dose) for dose in (coplanar, turned))
    assert np.abs(found(inner_mm @ undo.T) - expected(inner_mm)).mean() < 0.01 * expected(inner_mm).max()
    assert np.abs(found(inner_mm) - expected(inner_mm)).mean() > 0.02 * expected(inner_mm).max()


@pytest.mark.parametrize("position", ROOM)
def test_an_oblique_beam_enters_through_the_side_that_faces_the_source(position):
    right, gantry, up = ROOM[position]
    source = 0.25 * right - 0.433 * gantry + 0.866 * up  # of gantry 30°, couch 60°
    grid = make_centred_grid((50, 46, 54), 4.0)
    points_mm = np.stack(get_voxel_coordinates_mm(grid), axis=-1)
    body = np.linalg.norm((points_mm - [10, -6, 14]) / [85, 80, 90], axis=-1) < 1
    patient = make_phantom_patient(grid, body, {"PTV": np.linalg.norm(points_mm, axis=-1) < 10}, position=position)
    dose = compute_open_field_dose(patient, load_generic_machine(), BeamFrame(30, 60, position), 20.0)
    shell = np.abs(np.linalg.norm(points_mm, axis=-1) - 50) < 8
    hottest = shell & (dose > 0.8 * dose[shell].max())
    entry_mm = points_mm[hottest].mean(axis=0)
    assert entry_mm / np.linalg.norm(entry_mm) == pytest.approx(source, abs=0.03)


@pytest.mark.parametrize("position", ROOM)
def test_the_field_covers_a_long_target_from_every_direction(position):
    grid = make_centred_grid((30, 30, 50), 5.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    patient = make_phantom_patient(grid, np.hypot(x, y) < 70, {"PTV": (np.hypot(x - z / 5, y) < 12) & (abs(z) < 90)})
    for *angles, collimator_deg in [(0, 90, 0), (90, 270, 0), (40, 55, 0), (200, 320, 0), (30, 0, 90), (70, 0, 325)]:
        frames = [BeamFrame(*angles, position, collimator_deg)]
        engine = PencilBeam(patient, load_generic_machine(), frames, patient.target_voxels, FmoConfig().full, CPU, 1)
        fitted = engine.build_operator(np.array([[0]]))
        wide = compute_open_field_dose(patient, load_generic_machine(), frames[0], 220.0).reshape(-1)[
            patient.target_voxels
        ]
        assert (fitted.compute_dose(fitted.aperture)[0].numpy() / wide).min() > 0.6
