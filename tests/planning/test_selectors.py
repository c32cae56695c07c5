import subprocess
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy import sparse
from small import load_small_inputs, make_plan_config, plan_at_angles, plan_by_method

from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.cases.case import SuppliedInfluence
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.dose.geometry.constraints import Constraints
from beamzero.dose.geometry.frame import measure_arc_deg
from beamzero.errors import InputError
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.scorer import Scorer
from beamzero.networks.checkpoint import Checkpoint
from beamzero.planning.attempt import Attempt
from beamzero.planning.methods import LEARNED, METHODS
from beamzero.planning.selection import select_beams
from beamzero.planning.selectors import classical, learned
from beamzero.planning.studies.class_solution import fit_class_solution
from beamzero.planning.task import choose_protocol
from beamzero.threads import use_thread_count

SELECTORS = {name: method.load_selector() for name, method in METHODS.items() if method.function}
del SELECTORS["arc_gradient"]  # it needs arcs; see test_arc_selection.py


@pytest.fixture(scope="module")
def inputs():
    return load_small_inputs()


@pytest.fixture(scope="module")
def enumerated(inputs):
    sets = list(combinations(range(12), 3))
    return dict(zip(sets, Scorer(inputs.build_task(make_plan_config()).setup).score(sets), strict=True))


@pytest.mark.usefixtures("short_sparsity_rounds")
@pytest.mark.parametrize("method", SELECTORS)
def test_every_method_obeys_the_constraints_and_the_budget(inputs, method):
    constraints = Constraints([[100, 200]], [15], 40)
    config = make_plan_config(
        beams=5, candidates=18, constraints=constraints, budget=130 if method == "exhaustive" else 40
    )
    selection = select_beams(inputs, replace(config, finalists=2), method)
    angles = selection.angles_deg
    assert len(angles) == 5 and 15 in angles
    assert not any(100 <= angle <= 200 for angle in angles)
    assert min(measure_arc_deg(a, b) for a, b in combinations(angles, 2)) >= 40
    assert selection.fmo_calls <= config.budget


@pytest.mark.parametrize(
    "method",
    [
        pytest.param("annealing", marks=pytest.mark.slow),
        "exhaustive",
        "local_search",
        "bayesian",
        "search",
        "uniform_mcts",
        "mcts",
    ],
)
def test_searches_end_on_the_optimum_when_the_budget_covers_every_set(inputs, enumerated, method):
    config = make_plan_config(budget=300)
    beams = SELECTORS[method](Attempt(inputs.build_task(config), config, inputs.checkpoint))
    assert enumerated[beams] == pytest.approx(min(enumerated.values()), rel=3e-4)


def test_exchange_ends_on_a_set_that_no_single_exchange_improves(inputs, enumerated):
    config = make_plan_config(budget=300)
    beams = SELECTORS["exchange"](Attempt(inputs.build_task(config), config))
    one_away = [score for other, score in enumerated.items() if len({*other} - {*beams}) <= 1]
    assert enumerated[beams] == pytest.approx(min(one_away), rel=3e-4)


def test_greedy_adds_the_best_beam_at_each_step(inputs):
    task = inputs.build_task(make_plan_config())
    scorer, beams = Scorer(task.setup), ()
    for _ in range(3):
        beams = min(
            (tuple(sorted((*beams, b))) for b in range(12) if b not in beams), key=lambda s: scorer.score([s])[0]
        )
    assert classical.run_greedy(Attempt(task, make_plan_config())) == beams


@pytest.mark.parametrize("method", ["greedy", "exhaustive"])
def test_a_method_that_cannot_finish_is_left_out_before_it_solves(inputs, method):
    attempt = Attempt(inputs.build_task(make_plan_config()), make_plan_config(budget=20))
    with pytest.raises(MethodNotApplicableError, match="budget"):
        SELECTORS[method](attempt)
    assert attempt.calls == 0


def test_the_policy_solves_nothing(inputs, monkeypatch):
    config = make_plan_config(beams=5, candidates=180)
    attempt = Attempt(inputs.build_task(config), config, inputs.checkpoint)
    monkeypatch.setattr(Scorer, "_solve", None)
    assert len(learned.run_policy(attempt)) == 5


@pytest.mark.parametrize("checkpoint", ["prostate", None])
def test_the_shipped_policies_beat_equispaced_beams_on_unseen_patients(checkpoint):
    ratios = []
    for seed in range(2_000_100, 2_000_104):
        config = make_plan_config(beams=5, candidates=180, fmo=FmoConfig())
        inputs = load_small_inputs(f"synthetic:{seed}", checkpoint=checkpoint)
        selection = select_beams(inputs, config, "policy")
        policy, equispaced = selection.scorer.score([selection.beams, selection.task.rules.equispaced()])
        ratios.append(policy / equispaced)
    assert np.mean(ratios) < 0.95


def test_the_default_falls_back_and_says_so_only_for_a_ring_network_that_does_not_suit(inputs):
    config, ring = make_plan_config(budget=4, objective="least_squares"), load_small_inputs(checkpoint="prostate")
    assert plan_by_method(inputs, config).method == plan_by_method(ring, make_plan_config(budget=4)).method == "search"
    plan = plan_by_method(ring, config)
    assert plan.method == "bayesian"
    assert "trained for the penalty objective" in plan.notes[-1]


@pytest.mark.parametrize("method", LEARNED)
def test_every_learned_method_runs_with_a_ring_network(method):
    selection = select_beams(load_small_inputs(checkpoint="prostate"), make_plan_config(budget=12, finalists=1), method)
    selected, equispaced = selection.scorer.score([selection.beams, selection.task.rules.equispaced()])
    assert selected < equispaced


@pytest.mark.usefixtures("short_sparsity_rounds")
def test_supplied_non_coplanar_matrices_are_searched_with_the_network_but_not_with_a_ring_network(inputs):
    def create_matrix(beam):
        rng, columns = np.random.default_rng(beam), 6
        voxels = inputs.case.structures["PTV"].voxels
        entries = np.repeat(voxels, columns), np.tile(np.arange(columns), len(voxels))
        return sparse.csr_array((rng.random(len(voxels) * columns), entries), (inputs.case.body.size, columns))

    supplied = SuppliedInfluence((0, 70, 140, 210, 280, 90), (0, 0, 30, 0, 330, 270), create_matrix)
    inputs, config = (
        replace(inputs, case=replace(inputs.case, influence=supplied)),
        make_plan_config(budget=8, finalists=1),
    )
    assert plan_by_method(inputs, config).method == "search"
    inputs = replace(inputs, checkpoint=Checkpoint.load("prostate"))
    plan = plan_by_method(inputs, config)
    assert plan.method == "bayesian" and "not coplanar" in plan.notes[-1]
    assert plan_by_method(inputs, config, "uniform_mcts").fmo_calls == 8
    with pytest.raises(MethodNotApplicableError, match="search works on coplanar beams only"):
        plan_by_method(inputs, config, "search")
    assert len(plan_by_method(inputs, config, "group_sparsity").beams) == 3


@pytest.mark.usefixtures("short_sparsity_rounds")
@pytest.mark.parametrize("method", [name for name in SELECTORS if METHODS[name].deterministic])
def test_the_seed_does_not_change_a_method_that_is_listed_as_deterministic(inputs, method):
    configs = [make_plan_config(beams=5, candidates=7, budget=30, seed=seed) for seed in (0, 1)]
    attempts = [Attempt(inputs.build_task(config), config) for config in configs]
    first, second = (SELECTORS[method](attempt) for attempt in attempts)
    assert first == second
    assert attempts[0].rng.random() == np.random.default_rng(0).random()  # it drew no random number


def test_search_solves_the_same_sets_on_any_number_of_threads(inputs):
    def run_on_threads(threads):
        config = make_plan_config(beams=5, candidates=36, budget=48)
        attempt = Attempt(inputs.build_task(config), config, inputs.checkpoint)
        with use_thread_count(threads):
            learned.run_search(attempt)
        return attempt.objectives

    assert run_on_threads(1) == run_on_threads(3)


def test_the_registry_loads_without_torch():
    check = "import sys, beamzero.planning.methods; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_checkpoint_brings_its_edit_of_a_shipped_protocol(inputs):
    def choose_with(trained_with):
        checkpoint = replace(inputs.checkpoint, provenance=replace(inputs.checkpoint.provenance, protocol=trained_with))
        return choose_protocol(inputs.case, make_plan_config(protocol=None), checkpoint)

    assert choose_with(inputs.protocol.model_copy(update={"ring_mm": 12.0})).ring_mm == 12
    assert choose_with(inputs.protocol.model_copy(update={"class_solutions_deg": ()})) == inputs.protocol
    assert choose_with(load_protocol("head_and_neck")) == inputs.protocol


@pytest.mark.parametrize("family", ["penalty", "least_squares", "linear"])
def test_plans_are_normalised_to_the_prescription_in_every_family(inputs, family):
    plan = plan_at_angles(inputs, make_plan_config(objective=family), [359, 119.5, 241])
    assert plan.angles_deg == [119.5, 241, 359]
    assert plan.summary()["structures"]["PTV"]["d95_gy"] == pytest.approx(68, abs=1e-3)


def test_a_repeated_angle_or_an_empty_target_is_refused(inputs):
    with pytest.raises(InputError, match="twice"):
        plan_at_angles(inputs, make_plan_config(), [0, 360, 90])
    emptied = inputs.case.structures | {"PTV": Structure(np.array([], dtype=int), 0.0, None)}
    with pytest.raises(InputError, match="PTV"):
        plan_by_method(replace(inputs, case=replace(inputs.case, structures=emptied)), make_plan_config(), "equispaced")


@pytest.mark.usefixtures("short_sparsity_rounds")
@pytest.mark.parametrize(
    "method",
    [
        "search",
        "bayesian",
        "mcts",
        "uniform_mcts",
        "annealing",
        "local_search",
        "gradient_search",
        "exchange",
        "group_sparsity",
    ],
)
@pytest.mark.parametrize(("beams", "fixed", "budget"), [(1, [], 5), (2, [0, 90], 5), (3, [], 1), (12, [], 14)])
def test_searches_cope_with_the_smallest_and_fullest_problems(inputs, method, beams, fixed, budget):
    config = make_plan_config(beams=beams, constraints=Constraints(fixed=fixed), budget=budget)
    attempt = Attempt(inputs.build_task(config), config, inputs.checkpoint)
    assert attempt.rules.permits(SELECTORS[method](attempt)) and attempt.calls <= budget


def test_slopes_from_one_solve_match_solving_the_turned_sets(inputs):
    scorer, beams = (
        Scorer(inputs.build_task(make_plan_config(candidates=180, fmo=FmoConfig())).setup),
        (5, 30, 70, 110, 150),
    )
    indices, ahead, behind, slopes = scorer.estimate_slopes(beams)
    solved = [scorer.score([(*beams[:i], int(side[i]), *beams[i + 1 :]) for i in indices]) for side in (ahead, behind)]
    assert ahead.tolist() == [7, 32, 72, 112, 152]
    assert np.linalg.norm(slopes - scorer.compute_relative_objective(*solved)) < 0.3 * np.linalg.norm(slopes)


def test_the_class_solution_is_the_best_set_over_the_cohort():
    config = make_plan_config(candidates=6, budget=40)
    tasks, sets = (
        [load_small_inputs(f"synthetic:{seed}").build_task(config) for seed in (1, 2)],
        list(combinations(range(6), 3)),
    )
    best = sets[np.sum([np.log(Scorer(task.setup).score(sets)) for task in tasks], axis=0).argmin()]
    assert fit_class_solution(tasks, config)[0] == [60.0 * beam for beam in best]
