"""Operators and solves on the GPU against the CPU's, and how often a solve makes the host wait."""

from itertools import combinations, islice, permutations

import numpy as np
import pytest
import torch
from emulated_gpu import REAL, SETTINGS, waits_of
from phantoms import (
    CANDIDATES,
    LINEAR,
    PENALTIES,
    SETS,
    make_cylinder_patient,
    make_phantom_scorer,
    make_supplied_cylinder,
)

from beamzero.fmo.config import FAMILIES, SOLVERS

RULES = {name: PENALTIES[name] | LINEAR[name] for name in LINEAR}
RULES["PTV"] |= {"max_dose_gy": 66}
PATIENTS = {
    "engine": lambda: make_cylinder_patient(RULES, smoothing=0.2),
    "supplied": lambda: make_supplied_cylinder(RULES),
}
METHODS = [(family, solver) for family in FAMILIES for solver in SOLVERS if (family, solver) != ("linear", "admm")]
EMULATED = [  # which is slow, so it takes each source, family and solver without every combination of them
    ("engine", "penalty", "auto"),
    ("engine", "least_squares", "auto"),
    ("engine", "linear", "auto"),
    ("supplied", "penalty", "auto"),
    ("supplied", "penalty", "chambolle_pock"),
    ("supplied", "least_squares", "admm"),
]
PROBLEMS = [(source, *method) for source in PATIENTS for method in METHODS] if REAL else EMULATED
PLAIN = SETTINGS["cuda"] | {"cuda_graphs": False}


@pytest.mark.parametrize("source", PATIENTS)
def test_operators_agree(source):
    results = []
    for device, settings in SETTINGS.items():
        operator = make_phantom_scorer(PATIENTS[source](), "penalty", **settings).influence.build_operator(
            np.array(SETS)
        )
        dose = operator.compute_dose(operator.aperture)
        assert dose.device.type == device
        results.append([dose.cpu(), operator.apply_adjoint(dose).cpu(), operator.compute_column_energy(dose[0]).cpu()])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("source", "family", "solver"), PROBLEMS)
def test_scores_and_prices_agree(source, family, solver):
    tolerance, allowed = (1e-3, 1e-2) if family == "linear" else (1e-4, 2e-4)  # a linear gap may be ten tolerances
    cpu, gpu = (
        make_phantom_scorer(PATIENTS[source](), family, solver, tolerance, **settings) for settings in SETTINGS.values()
    )
    assert np.abs(cpu.compute_relative_objective(gpu.score(SETS), cpu.score(SETS))).max() <= allowed
    others = np.setdiff1d(np.arange(len(CANDIDATES)), SETS[0])
    assert gpu.compute_prices(SETS[0], others, True) == pytest.approx(
        cpu.compute_prices(SETS[0], others, True), rel=0.1
    )


@pytest.mark.skipif(not REAL, reason="graphs need a real GPU")
@pytest.mark.parametrize("source", PATIENTS)
@pytest.mark.parametrize("family", ["penalty", "least_squares"])
def test_graphs_give_what_plain_launches_give(family, source):
    """Over batches of changing sizes and sets, so that a graph that is used again on stale memory would show."""
    graphs, plain = (
        make_phantom_scorer(PATIENTS[source](), family, tolerance=1e-4, full=False, device="cuda", cuda_graphs=captured)
        for captured in (True, False)
    )
    rotated_sets = [[tuple(beam + offset for beam in beams) for beams in SETS] for offset in (1, 2)]
    wide = list(combinations(range(len(CANDIDATES)), 4))[::4]  # enough for finished sets to be dropped on the way
    for sets in (SETS, rotated_sets[0], [(0, 3, 6, 9)], rotated_sets[1], wide):
        assert graphs.score(sets) == pytest.approx(plain.score(sets), rel=2e-4)


def test_beams_are_uploaded_in_bulk():
    def count_waits(beams):
        influence = make_phantom_scorer(PATIENTS["engine"](), "penalty", **PLAIN).influence
        return waits_of(lambda: influence.build_operator(np.arange(beams)[None]))

    assert count_waits(len(CANDIDATES)) <= count_waits(2)


def count_waits_and_iterations(family, solver, tolerance, sets):
    """Return the host's waits and the mean iteration count of solving `sets`, whose beams are prepared first."""
    scorer = make_phantom_scorer(
        make_cylinder_patient(PENALTIES if family == "penalty" else LINEAR), family, solver, tolerance, **PLAIN
    )
    scorer.influence.build_operator(np.array(sets))
    return waits_of(lambda: scorer.score(sets)), scorer.iterations / len(sets)


WAITING = [("penalty", "auto"), ("penalty", "chambolle_pock"), ("linear", "admm")]


@pytest.mark.parametrize(("family", "solver"), WAITING)
def test_a_solve_waits_only_at_its_checks(family, solver):
    """One wait inside an iteration would add at least as many waits as iterations."""
    tolerances = (1e-1, 1e-6 if solver == "auto" else 1e-3)
    (loose, few), (tight, many) = (count_waits_and_iterations(family, solver, t, SETS[:1]) for t in tolerances)
    assert many > few and 0 < tight - loose <= 0.5 * (many - few)
    assert loose <= 15 + 0.5 * few


@pytest.mark.parametrize(("family", "solver"), WAITING if REAL else WAITING[:2])
def test_a_wide_batch_waits_no_more_than_one_set(family, solver):
    """The sets are the same beams in other orders, so that all need about the same iterations."""
    orders = list(islice(permutations((0, 2, 5, 7, 10)), 40))
    (one, _), (wide, _) = (count_waits_and_iterations(family, solver, 5e-2, sets) for sets in (orders[:1], orders))
    assert wide <= one + len(orders) // 2
