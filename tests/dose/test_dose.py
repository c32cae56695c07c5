"""Geometry, inhomogeneity, excluded angles and the algebra of the dose operators."""

import numpy as np
import pytest
import torch
from phantoms import (
    CANDIDATES,
    CPU,
    SETS,
    compute_open_field_dose,
    get_dense_matrix,
    get_grid_axes_mm,
    get_voxel_coordinates_mm,
    load_generic_machine,
    make_centred_grid,
    make_cylinder_patient,
    make_phantom_patient,
    make_phantom_scorer,
    make_supplied_cylinder,
    make_water_tank,
)

from beamzero.dose.artefacts import mask_artefact_angles
from beamzero.dose.factored import TorchOperator
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.beams import MAX_BEAMS
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.frame import BeamFrame, measure_arc_deg
from beamzero.dose.pencil import PencilBeam
from beamzero.fmo.config import FmoConfig

ANTERIOR, POSTERIOR, LEFT, RIGHT = (0, -1), (0, 1), (1, 0), (-1, 0)  # in LPS
# The patient's side that faces the source at gantry 0° (above) and 90° (right, seen from the couch's foot).
SOURCE_SIDES = {"HFS": (ANTERIOR, LEFT), "HFP": (POSTERIOR, RIGHT), "FFS": (ANTERIOR, RIGHT), "FFP": (POSTERIOR, LEFT)}


@pytest.mark.parametrize("position", SOURCE_SIDES)
@pytest.mark.parametrize("gantry_deg", [0, 40, 90, 180, 270])
def test_the_beam_enters_from_the_side_that_iec_61217_gives(position, gantry_deg):
    grid = make_centred_grid((48, 44, 9), 5.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    masks = {"PTV": np.sqrt((x - 25) ** 2 + (y + 15) ** 2 + z**2) < 12}  # left and anterior of the centre
    patient = make_phantom_patient(grid, np.hypot(x / 115, y / 100) < 1, masks, position=position)
    dose = compute_open_field_dose(patient, load_generic_machine(), BeamFrame(gantry_deg, 0, position), 20.0)

    above, beside = np.array(SOURCE_SIDES[position])
    towards_source = np.cos(np.radians(gantry_deg)) * above + np.sin(np.radians(gantry_deg)) * beside
    hottest = grid.compute_points_mm(np.flatnonzero(dose > 0.9 * dose.max())).mean(axis=0) - patient.isocentre_mm
    assert hottest[:2] @ towards_source / np.linalg.norm(hottest) > np.cos(np.radians(3))


def test_dose_in_and_behind_bone_is_that_of_water_at_the_radiological_depth():
    density = 1.8
    tank = make_water_tank(900.0, slab=(40.0, 100.0, density))
    depth_mm, axis = get_grid_axes_mm(tank.grid)[1], np.zeros(tank.grid.shape, dtype=bool)
    axis[64, :, 64] = True
    dose = compute_open_field_dose(tank, load_generic_machine(), BeamFrame(0), 100.0, axis)[axis]

    equivalent_mm = depth_mm + (density - 1) * (np.clip(depth_mm, 40, 100) - 40)
    # The same distance from the source, under the equivalent thickness of water.
    ssd_mm, field_mm = 900 + depth_mm - equivalent_mm, np.array(100.0)
    expected = load_generic_machine().compute_water_dose(ssd_mm, field_mm, equivalent_mm, 0 * depth_mm)
    assert dose[depth_mm > 15] == pytest.approx(expected[depth_mm > 15], rel=0.005)
    water = load_generic_machine().compute_water_dose(np.array(900.0), field_mm, depth_mm, 0 * depth_mm)
    assert np.all((dose / water)[depth_mm > 100] < 0.9)


def make_pelvis(half_width_mm=170, centre_mm=0, metal_at=None):
    grid = make_centred_grid((80, 56, 13), 5.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    body = np.hypot((x - centre_mm) / half_width_mm, y / 110) < 1
    hu = np.where(body, 0, -1000)
    if metal_at:
        hu[np.sqrt((x - metal_at[0]) ** 2 + y**2 + z**2) < metal_at[1]] = 3071
    return make_phantom_patient(grid, body, {"PTV": np.sqrt(x**2 + y**2 + z**2) < 25}, hu=hu)


@pytest.mark.parametrize(
    ("shape", "centre_deg", "inner_deg", "outer_deg"),
    [({"metal_at": (90, 22)}, 90, 20, 32), ({"half_width_mm": 200, "centre_mm": -30}, 270, 15, 26)],
    ids=["left hip prosthesis", "right side truncated"],
)
def test_only_angles_that_enter_through_an_artefact_are_excluded(shape, centre_deg, inner_deg, outer_deg):
    angles = np.arange(0.0, 360, 2)
    excluded = mask_artefact_angles(make_pelvis(**shape), Candidates.from_gantry_angles(angles).frames, 1000.0)
    assert excluded[measure_arc_deg(angles, centre_deg) <= inner_deg].all()
    assert not excluded[measure_arc_deg(angles, centre_deg) >= outer_deg].any()


@pytest.mark.parametrize("metal_at", [None, (0, 8), (90, 5)], ids=["clean", "seed in the target", "small clip"])
def test_no_angle_is_excluded_without_a_large_artefact(metal_at):
    frames = Candidates.from_gantry_angles(range(0, 360, 10)).frames
    assert not mask_artefact_angles(make_pelvis(metal_at=metal_at), frames, 1000.0).any()


def make_cylinder_with_lung():
    x, _, _ = get_voxel_coordinates_mm(make_cylinder_patient().grid)
    return make_cylinder_patient(density=np.where((x > -10) & (x < 60), 0.2, 1).astype(np.float32))


@pytest.fixture(scope="module", params=[make_cylinder_patient, make_cylinder_with_lung, make_supplied_cylinder])
def scorer(request):
    return make_phantom_scorer(request.param(), "least_squares")


def test_dose_and_adjoint_are_products_with_the_exported_matrix(scorer):
    operator, random = scorer.influence.build_operator(np.array(SETS)), torch.Generator().manual_seed(0)
    fluence = torch.rand(operator.aperture.shape, generator=random) * operator.aperture
    dual = torch.randn(len(SETS), len(scorer.voxels), generator=random)
    dose, adjoint = operator.compute_dose(fluence), operator.apply_adjoint(dual)
    assert not adjoint[operator.aperture == 0].any()
    for row, beams in enumerate(SETS):
        matrix, exists = get_dense_matrix(scorer, beams), operator.aperture[row] > 0
        assert matrix.min() >= 0
        assert dose[row].numpy() == pytest.approx(matrix @ fluence[row][exists].numpy(), abs=1e-5)
        assert adjoint[row][exists].numpy() == pytest.approx(dual[row].numpy() @ matrix, abs=1e-4)


def test_subsets_of_sets_and_voxels_keep_their_dose(scorer):
    operator = scorer.influence.build_operator(np.array(SETS))
    sets, rows = torch.tensor([2, 0]), torch.arange(5, len(scorer.voxels), 7)
    part = operator.select_sets(sets).select_voxels(rows)
    torch.testing.assert_close(
        part.compute_dose(part.aperture), operator.compute_dose(operator.aperture)[sets][:, rows]
    )


def test_column_energy_is_close_to_the_weighted_column_norms(scorer):
    operator, weights = scorer.influence.build_operator(np.array(SETS[:1])), scorer.solver.curvature
    exact = weights.numpy() @ get_dense_matrix(scorer, SETS[0]) ** 2
    estimate = operator.compute_column_energy(weights)[operator.aperture > 0].numpy()
    assert np.linalg.norm(estimate - exact) < 0.1 * np.linalg.norm(exact)


@pytest.mark.parametrize("seed", range(8))
def test_the_compiled_operator_equals_the_one_for_other_devices(seed):
    rng, patient = np.random.default_rng(seed), make_cylinder_with_lung()
    voxels = np.sort(rng.choice(patient.voxels, rng.integers(1, len(patient.voxels)) if seed else 5, replace=False))
    fidelity = Fidelity(rng.uniform(2, 30), None, 5.0, 1e-3, rng.uniform(2, 30))
    frames = [BeamFrame(*angles) for angles in rng.uniform(0, 360, (5, 2))]
    engine = PencilBeam(patient, load_generic_machine(), frames, voxels, fidelity, CPU, 1)
    compiled = engine.build_operator(np.arange(5)[None])
    arrays = torch.from_numpy(compiled.cells), torch.from_numpy(compiled.gains), compiled.aperture[0]
    sets = np.array([[0, 1, 4], [1, 2, 3]])
    operators = engine.build_operator(sets), TorchOperator.from_cache(compiled.blurs, *arrays, sets)
    fluence = torch.tensor(rng.random(operators[0].aperture.shape), dtype=torch.float32) * operators[0].aperture
    dual = torch.tensor(rng.normal(size=(2, len(voxels))), dtype=torch.float32)
    dual[:, len(voxels) // 2 : -3] = 0
    rows, second = torch.arange(0, len(voxels), 2), torch.tensor([1])
    results = [
        (
            o.compute_dose(fluence),
            o.apply_adjoint(dual),
            o.compute_column_energy(dual[0].abs()),
            o.select_voxels(rows).select_sets(second).compute_dose(fluence[1:]),
        )
        for o in operators
    ]
    torch.testing.assert_close(*results)


def test_evicting_beams_from_the_engine_changes_no_dose():
    patient, frames = make_cylinder_patient(), Candidates.from_gantry_angles(range(0, 360, 10)).frames
    large_cache, small_cache = (
        PencilBeam(patient, load_generic_machine(), frames, patient.voxels, FmoConfig().search, CPU, cache_mb)
        for cache_mb in (100, 0)
    )
    assert (large_cache.capacity, small_cache.capacity) == (36, MAX_BEAMS)
    rng = np.random.default_rng(0)
    for _ in range(20):
        sets = rng.choice(36, (2, 6))
        cached, recomputed = large_cache.build_operator(sets), small_cache.build_operator(sets)
        assert torch.equal(cached.compute_dose(cached.aperture), recomputed.compute_dose(recomputed.aperture))


def test_evicting_supplied_matrices_changes_no_score():
    sets = [(beam, (beam + 5) % len(CANDIDATES)) for beam in range(7)]
    large_cache, small_cache = (
        make_phantom_scorer(make_supplied_cylinder(), "least_squares", cache_mb=mb).score(sets) for mb in (100, 0)
    )
    assert np.array_equal(large_cache, small_cache)
