"""The compiled preparation of beams, against plain NumPy and SciPy."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from emulated_gpu import any_gpu, waits_of
from phantoms import CPU, load_generic_machine, make_centred_grid, make_cylinder_patient
from scipy.ndimage import map_coordinates

from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.beams import MAX_BEAMS
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.low_density import DENSITY_STEP, Transport, compute_step_matrices
from beamzero.dose.machine.model import OffAxis
from beamzero.dose.pencil import MARGIN_MM, PencilBeam
from beamzero.dose.raytrace import SKIN_MM, RayTracer
from beamzero.threads import use_thread_count

SAD_MM, STEP_MM = 1000.0, 4.0
COARSE = Fidelity(5.0, None, 6.0, 1e-3, 12.0)


def make_engine(frames, machine=None, fidelity=COARSE, cache_mb=100):
    patient = make_cylinder_patient()
    return PencilBeam(patient, machine or load_generic_machine(), frames, patient.voxels, fidelity, CPU, cache_mb)


@pytest.mark.parametrize("frame", [BeamFrame(0), BeamFrame(90, 270), BeamFrame(203, 41)])
def test_the_fans_samples_are_those_of_a_plain_march_and_points_lie_between_them(frame):
    rng, grid = np.random.default_rng(0), make_centred_grid((14, 11, 9), 5.0)
    volume = rng.uniform(0, 1.6, grid.shape).astype(np.float32)
    across, up, source = frame.view_axes
    # Some of these rays miss the volume, and some samples lie before or behind it.
    i, j, k = np.meshgrid(np.arange(-12, 13), np.arange(-9, 10), np.arange(230, 266), indexing="ij")
    runs = STEP_MM * ((i[..., None] * across + j[..., None] * up) * STEP_MM / SAD_MM - source)
    middles = (SAD_MM * source + (k[..., None] - 0.5) * runs - grid.origin_mm) / grid.spacing_mm
    density = map_coordinates(volume, np.moveaxis(middles, 3, 0), order=1, mode="grid-constant")
    fan = np.zeros((4, *density.shape))
    fan[0] = np.cumsum(density * np.linalg.norm(runs, axis=3), axis=2)
    steps = compute_step_matrices(Transport(), STEP_MM)[np.rint(density / DENSITY_STEP).astype(int)]
    for n in range(1, density.shape[2]):
        moved = np.einsum("ijab,bij->aij", steps[:, :, n, :, :3], fan[1:, :, :, n - 1])
        fan[1:, :, :, n] = (moved + np.moveaxis(steps[:, :, n, :, 3], 2, 0)) * (fan[0, :, :, n - 1] > SKIN_MM)

    positions = rng.uniform(0, 1, (3, 700)) * (np.array(density.shape)[:, None] - 1)
    u, w, t = positions + np.array([[-12], [-9], [230]])
    points = SAD_MM * source + STEP_MM * t[:, None] * (
        (np.outer(u, across) + np.outer(w, up)) * STEP_MM / SAD_MM - source
    )
    tracer = RayTracer(volume, grid, np.zeros(3), SAD_MM)
    for count in (1, len(points)):
        view = tracer.trace_view(frame, np.ascontiguousarray(points[:count].T, np.float32), STEP_MM, Transport())
        depth_mm, *shares = (map_coordinates(channel, positions[:, :count], order=1) for channel in fan)
        assert view.depth_mm == pytest.approx(depth_mm, abs=2e-3)
        assert view.fractions == pytest.approx(np.array(shares), abs=2e-3)


@pytest.mark.parametrize("off_axis", [OffAxis(30.0, 2.0, 2.0, -0.002), OffAxis(60.0, -2.0, -2.0, 0.002)])
def test_the_primary_gain_follows_the_off_axis_factor(off_axis):
    frame, patient = BeamFrame(40), make_cylinder_patient()
    flat, horned = (
        make_engine([frame], replace(load_generic_machine(), off_axis=each)).build_operator(np.array([[0]])).gains[0, 0]
        for each in (OffAxis(), off_axis)
    )
    tracer = RayTracer(patient.density, patient.grid, patient.isocentre_mm, SAD_MM)
    view = tracer.trace_view(frame, patient.compute_offsets_mm(patient.voxels), COARSE.ray_mm)
    assert horned == pytest.approx(
        flat * off_axis.compute_factor(np.hypot(view.across_mm, view.up_mm), view.depth_mm), 1e-5
    )


@pytest.mark.parametrize("beamlet_mm", [2.5, 4.0, 13.0])
def test_the_aperture_is_every_beamlet_within_the_margin_of_a_target_voxel(beamlet_mm):
    frame, patient = BeamFrame(33, 57), make_cylinder_patient()
    engine = make_engine([frame], fidelity=replace(COARSE, beamlet_mm=beamlet_mm))
    seen = frame.view_axes @ patient.compute_offsets_mm(patient.target_surface)
    across, up = (
        np.abs(engine.grid.get_centres_mm(axis)[:, None] - seen[axis] * SAD_MM / (SAD_MM - seen[2]))
        < size / 2 + MARGIN_MM
        for axis, size in enumerate(engine.grid.beamlet_mm)
    )
    assert np.array_equal(engine.build_operator(np.array([[0]])).aperture[0, 0], (across @ up.T).ravel())


def test_beams_are_the_same_whether_prepared_singly_or_together_on_threads():
    frames = [BeamFrame(gantry_deg, gantry_deg / 5) for gantry_deg in range(0, 360, 45)]
    singly, together, beams = make_engine(frames), make_engine(frames), np.arange(len(frames))[None]
    for beam in reversed(range(len(frames))):
        singly.load_beams([beam])
    with use_thread_count(3):
        operators = singly.build_operator(beams), together.build_operator(beams)
    assert torch.equal(*(operator.compute_dose(operator.aperture) for operator in operators))


def test_an_operator_keeps_its_dose_after_cache_eviction():
    frames, rng = [BeamFrame(angle) for angle in range(0, 360, 8)], np.random.default_rng(0)
    roomy, tight, held = make_engine(frames), make_engine(frames, cache_mb=0), []
    for _ in range(30):
        sets = rng.permutation(len(frames))[None, : rng.integers(1, MAX_BEAMS + 1)]
        held = [*held[rng.integers(3) :], (sets, tight.build_operator(sets).select_sets(torch.tensor([0])))]
        for beams, operator in held:
            assert torch.equal(
                operator.compute_dose(operator.aperture), roomy.build_operator(beams).compute_dose(operator.aperture)
            )
    assert pickle.loads(pickle.dumps(tight)).capacity == MAX_BEAMS


def test_the_cache_is_reused_once_its_operators_are_freed():
    engine = make_engine([BeamFrame(angle) for angle in range(2 * MAX_BEAMS)], cache_mb=0)
    positions = {engine.build_operator(sets).gains.ctypes.data for sets in np.arange(2 * MAX_BEAMS).reshape(2, 1, -1)}
    assert len(positions) == 1


def test_more_beams_than_the_cache_holds_raise():
    engine = make_engine([BeamFrame(angle) for angle in range(MAX_BEAMS + 1)], cache_mb=0)
    with pytest.raises(ValueError, match="do not fit"):
        engine.load_beams(range(MAX_BEAMS + 1))


@pytest.mark.parametrize(("voxels", "later_uploads"), [(1000, False), (None, True)])
def test_a_gpu_gets_every_beam_of_a_search_at_once_and_others_as_they_are_needed(voxels, later_uploads):
    patient, fidelity = make_cylinder_patient(), replace(COARSE, voxels=voxels)
    frames, sets = [BeamFrame(angle) for angle in range(0, 360, 30)], np.array([[7, 2, 9], [2, 3, 11]])
    arguments = patient, load_generic_machine(), frames, patient.voxels[:1000], fidelity
    expected = PencilBeam(*arguments, CPU, 100).build_operator(sets)
    with any_gpu():
        engine = PencilBeam(*arguments, torch.device("cuda"), 100)
        engine.load_beams([3])
        assert waits_of(lambda: engine.load_beams(sets.ravel().tolist())) == 4 * later_uploads  # the slots and 3 arrays
        operator = engine.build_operator(sets)
        dose = operator.compute_dose(operator.aperture).cpu()
    torch.testing.assert_close(dose, expected.compute_dose(expected.aperture))
