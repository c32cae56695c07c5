"""Least squares and penalties against SciPy, on dense matrices and an objective written out separately."""

from functools import cache

import numpy as np
import pytest
import torch
from phantoms import (
    CANDIDATES,
    CPU,
    PENALTIES,
    PRESCRIPTION_GY,
    SETS,
    get_beamlet_weights,
    get_dense_matrix,
    make_cylinder_patient,
    make_phantom_scorer,
    make_supplied_cylinder,
)
from scipy.optimize import minimize, nnls

from beamzero.errors import InputError
from beamzero.fmo import scorer as scorer_module
from beamzero.fmo.config import SOLVERS
from beamzero.fmo.objectives.smooth import build_penalty_objective
from beamzero.fmo.solvers import factory, lbfgs
from beamzero.fmo.solvers.problem import DoseProblem, NotConverged
from beamzero.fmo.voxels import choose_voxels

PATIENTS = {
    "engine": lambda: make_cylinder_patient(PENALTIES, smoothing=0.2),
    "supplied": lambda: make_supplied_cylinder(PENALTIES),
}
EVERY_PENALTY = [
    {"type": "underdose", "dose_gy": 45},
    {"type": "overdose", "dose_gy": 30},
    {"type": "overdose", "dose_gy": 10, "falloff_gy_per_mm": 2},
    {"type": "mean"},
    {"type": "mean_overdose", "dose_gy": 10},
    {"type": "max_dose_volume", "dose_gy": 20, "volume_percent": 30},
    {"type": "min_dose_volume", "dose_gy": 50, "volume_percent": 80},
]


def evaluate_dose_objective(scorer, dose):
    """Return F and its gradient at `dose`, computed directly from the protocol of `scorer`."""
    value, gradient = 0.0, np.zeros_like(dose)
    for name, part in scorer.voxels.parts.items():
        rule, doses = scorer.setup.patient.protocol.structures[name], dose[part]
        if scorer.setup.family == "least_squares":
            error = doses - (rule.prescription_gy or 0)
            value += rule.weight * np.mean(error**2) / 2
            gradient[part] = rule.weight * error / len(doses)
            continue
        for penalty in rule.penalties:
            error = {
                "underdose": np.minimum(doses - penalty.dose_gy, 0),
                "overdose": np.maximum(doses - penalty.dose_gy, 0),
                "mean_overdose": max(doses.mean() - penalty.dose_gy, 0),
                "mean": 1,
            }[penalty.type]
            weight = rule.weight * penalty.weight
            value += weight * (doses.mean() if penalty.type == "mean" else np.mean(np.square(error)) / 2)
            gradient[part] += weight * error / len(doses)
    return value, gradient


def build_roughness_matrix(scorer, beams):
    """Return R of ½·xᵀRx for `beams`, from the differences between neighbouring beamlets in the aperture."""
    operator, patient = scorer.influence.build_operator(np.array([beams])), scorer.setup.patient
    exists = operator.aperture.flatten().numpy() > 0
    roughness = np.zeros((exists.sum(), exists.sum()))
    if operator.grid and scorer.setup.family == "penalty":
        maps = np.where(exists[:, None], np.eye(len(exists))[:, exists], np.nan)
        maps = maps.reshape(len(beams), *operator.grid.shape, exists.sum())
        for axis, weight in ((1, 20 / 15), (2, 15 / 20)):  # the shared edge over the distance between centres
            differences = np.nan_to_num(np.diff(maps, axis=axis)).reshape(-1, exists.sum())
            roughness += weight * differences.T @ differences
    return roughness * patient.protocol.smoothing / len(patient.target_voxels) ** (2 / 3)  # 1 cc voxels


def build_fluence_objective(scorer, beams):
    matrix, roughness = get_dense_matrix(scorer, beams), build_roughness_matrix(scorer, beams)

    def evaluate_objective(fluence):
        value, gradient = evaluate_dose_objective(scorer, matrix @ fluence)
        return value + fluence @ roughness @ fluence / 2, gradient @ matrix + roughness @ fluence

    return evaluate_objective


@cache
def solve_with_scipy(source, family, beams):
    """Return the optimal J and dose of `beams` for the patient `source` and the objective `family`."""
    scorer = make_phantom_scorer(PATIENTS[source](), family)
    matrix = get_dense_matrix(scorer, beams)
    if family == "least_squares":
        root, target = np.zeros((2, len(matrix)))
        for name, part in scorer.voxels.parts.items():
            root[part] = np.sqrt(scorer.setup.patient.protocol.structures[name].weight / len(root[part]))
        target[scorer.voxels.parts["PTV"]] = PRESCRIPTION_GY
        fluence, residual = nnls(root[:, None] * matrix, root * target)
        return residual**2 / 2, matrix @ fluence
    start, options = np.ones(matrix.shape[1]), {"ftol": 1e-13, "gtol": 1e-8}
    bounds = [(0, None)] * len(start)
    fit = minimize(
        build_fluence_objective(scorer, beams), start, method="L-BFGS-B", jac=True, bounds=bounds, options=options
    )
    return fit.fun, matrix @ fit.x


@pytest.mark.parametrize("batched", [True, False])
@pytest.mark.parametrize("source", PATIENTS)
@pytest.mark.parametrize("family", ["least_squares", "penalty"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_the_objective_is_within_the_tolerance_of_scipys(solver, family, source, batched):
    scorer = make_phantom_scorer(PATIENTS[source](), family, solver, tolerance=1e-4)
    scores = scorer.score(SETS) if batched else [scorer.score([beams])[0] for beams in SETS]
    for beams, score in zip(SETS, scores, strict=True):
        fluence = get_beamlet_weights(scorer, beams)
        assert fluence.min() >= 0
        assert score == pytest.approx(build_fluence_objective(scorer, beams)(fluence)[0], rel=1e-5)
        assert score == pytest.approx(solve_with_scipy(source, family, beams)[0], rel=1e-4)


@pytest.mark.parametrize("solver", SOLVERS)
def test_warm_starts_reach_the_same_optimum(solver):
    scorer = make_phantom_scorer(PATIENTS["engine"](), "penalty", solver, tolerance=1e-4, full=False)
    for beams in SETS:
        assert scorer.score([beams])[0] == pytest.approx(solve_with_scipy("engine", "penalty", beams)[0], rel=1e-4)


@pytest.mark.parametrize("margin_gy", [factory.SCREENING_MARGIN_GY, 0.0])
@pytest.mark.parametrize("source", PATIENTS)
@pytest.mark.parametrize("family", ["least_squares", "penalty"])
def test_the_pilot_and_screening_leave_the_optimum_unchanged(monkeypatch, family, source, margin_gy):
    expected = [solve_with_scipy(source, family, beams)[0] for beams in SETS]
    monkeypatch.setattr(factory, "PILOT_VOXELS", 200)
    monkeypatch.setattr(factory, "SCREENING_MARGIN_GY", margin_gy)
    voxel_counts, solve = [], lbfgs.iterate_solve

    def record_voxel_count(problem, *arguments):
        voxel_counts.append(len(problem.objective.slope))
        return solve(problem, *arguments)

    monkeypatch.setattr(lbfgs, solve.__name__, record_voxel_count)
    scorer = make_phantom_scorer(PATIENTS[source](), family, tolerance=1e-4)
    assert scorer.score(SETS) == pytest.approx(expected, rel=1e-4)
    assert len(voxel_counts) >= 2 and voxel_counts[0] < len(scorer.voxels) / 2


@pytest.mark.parametrize("penalty", EVERY_PENALTY, ids=lambda penalty: penalty["type"])
def test_each_penalty_has_the_gradient_of_its_value(penalty):
    target = {"penalties": [{"type": "underdose", "dose_gy": 60, "weight": 0}]}
    patient = make_cylinder_patient({"PTV": target, "Organ": {"penalties": [penalty]}})
    voxels = choose_voxels(patient, 400)
    objective = build_penalty_objective(patient, voxels, {"PTV": 1.0, "Organ": 2.0, "Tissue": 1.0}, CPU)
    # Doses lie further apart than the step, so none changes its rank, and one step moves one voxel.
    organ, step_gy = voxels.parts["Organ"], 0.25
    count = organ.stop - organ.start
    dose, steps = torch.zeros(1, len(voxels)), torch.zeros(count, len(voxels))
    dose[0, organ] = torch.randperm(count, generator=torch.Generator().manual_seed(0)) * 70 / count
    steps[:, organ] = step_gy * torch.eye(count)
    differences = (objective.evaluate(dose + steps)[0] - objective.evaluate(dose - steps)[0]) / (2 * step_gy)
    gradient = objective.evaluate(dose)[1][0, organ]
    assert gradient.abs().max() > 0.01
    assert differences.numpy() == pytest.approx(gradient.numpy(), abs=0.005 * float(gradient.abs().max()))


def test_the_fluence_gradient_includes_the_smoothing():
    scorer = make_phantom_scorer(make_cylinder_patient(PENALTIES, smoothing=5.0), "penalty")
    operator = scorer.influence.build_operator(np.array(SETS[:1]))
    exists = operator.aperture > 0
    fluence = 40 * torch.rand(exists.shape, generator=torch.Generator().manual_seed(0)) * exists
    gradient = DoseProblem(operator, scorer.solver.objective).evaluate_objective(fluence)[1][exists].numpy()
    objective, x = build_fluence_objective(scorer, SETS[0]), fluence[exists].double().numpy()
    differences = [(objective(x + step)[0] - objective(x - step)[0]) / 2e-4 for step in 1e-4 * np.eye(len(x))]
    assert gradient == pytest.approx(differences, abs=1e-3)


@pytest.mark.parametrize("beams", [(), SETS[0]])
@pytest.mark.parametrize("solver", SOLVERS)
def test_prices_are_the_violations_at_scipys_optimum(solver, beams):
    scorer = make_phantom_scorer(PATIENTS["supplied"](), "penalty", solver, tolerance=1e-6)
    dose = solve_with_scipy("supplied", "penalty", beams)[1] if beams else np.zeros(len(scorer.voxels))
    others, dual = np.setdiff1d(np.arange(len(CANDIDATES)), beams), evaluate_dose_objective(scorer, dose)[1]
    matrices = [get_dense_matrix(scorer, (beam,)) for beam in others]
    violations = np.array([np.minimum(dual @ matrix, 0) for matrix in matrices], dtype=object)
    norms = [np.sqrt(scorer.solver.curvature.numpy() @ matrix**2) for matrix in matrices]
    raw = [np.linalg.norm(violation) for violation in violations]
    scaled = [np.linalg.norm(violation / norm) for violation, norm in zip(violations, norms, strict=True)]
    assert scorer.compute_prices(beams, others, scaled=False) == pytest.approx(raw, rel=0.01)
    assert scorer.compute_prices(beams, others, scaled=True) == pytest.approx(scaled, rel=0.01)


def test_scaled_prices_rank_first_beams_as_solving_each_does():
    scorer = make_phantom_scorer(make_cylinder_patient(), "least_squares", tolerance=1e-4)
    beams = np.arange(len(CANDIDATES))
    scores = scorer.score([(beam,) for beam in beams.tolist()])
    assert np.corrcoef(scorer.compute_prices((), beams, scaled=True), -scores)[0, 1] > 0.9


def test_an_evicted_solution_is_solved_again_to_the_same_plan(monkeypatch):
    monkeypatch.setattr(scorer_module, "KEPT_SOLUTIONS", 1)
    scorer = make_phantom_scorer(PATIENTS["engine"](), "penalty")
    first = scorer.get_solution(SETS[0])
    scorer.score(SETS[1:])
    again = scorer.get_solution(SETS[0])
    assert again is not first and torch.equal(again.fluence, first.fluence)
    assert scorer.calls == len(SETS)


def test_dose_volume_terms_need_the_default_solver():
    limit = {"type": "max_dose_volume", "dose_gy": 10, "volume_percent": 30, "weight": 50}
    patient = make_cylinder_patient(PENALTIES | {"Organ": {"penalties": [limit]}}, smoothing=0.2)
    for solver in ("chambolle_pock", "admm"):
        with pytest.raises(InputError, match="max_dose_volume penalties are not convex"):
            make_phantom_scorer(patient, "penalty", solver)
    organ_gy = (
        make_phantom_scorer(patient, "penalty", tolerance=1e-3)
        .compute_dose_gy(SETS[0])
        .reshape(-1)[patient.element_voxels["Organ"]]
    )
    assert np.mean(organ_gy > 11) <= 0.3


@pytest.mark.parametrize("solver", SOLVERS)
def test_an_unconverged_solve_is_not_a_score(solver):
    scorer = make_phantom_scorer(PATIENTS["engine"](), "penalty", solver, max_iterations=4)
    with pytest.raises(NotConverged):
        scorer.score(SETS)
    assert not scorer.scores
