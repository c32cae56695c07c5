"""The linear family against HiGHS, on a linear program written out separately from the protocol."""

from functools import cache

import numpy as np
import pytest
import torch
from phantoms import (
    CANDIDATES,
    LINEAR,
    SETS,
    get_beamlet_weights,
    get_dense_matrix,
    load_generic_machine,
    make_cylinder_patient,
    make_phantom_scorer,
    make_supplied_cylinder,
)
from scipy import sparse
from scipy.optimize import linprog

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol import LinearTerm
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.cases.synthetic.prostate import generate_benchmark_prostate
from beamzero.errors import InputError
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.scorer import Scorer, Setup
from beamzero.fmo.solvers.problem import Infeasible, NotConverged, Unbounded
from beamzero.fmo.solvers.splitting_solvers import LINEAR_FACTOR, SLACK_PRICE
from beamzero.fmo.solvers.working_set import WorkingSet

METHODS = ["chambolle_pock", "admm"]
TOLERANCE = FmoConfig().full.tolerance
GAP = LINEAR_FACTOR * TOLERANCE
RULES = {
    "ramps": LINEAR,
    "voxel bounds": {
        "PTV": {"linear": [{"type": "min_mean", "alpha": 0.4}], "min_dose_gy": 50, "max_dose_gy": 66},
        "Organ": {"linear": [{"type": "max_mean", "alpha": 1}]},
        "Tissue": {"linear": [{"type": "max_mean", "alpha": 0}]},
    },
    "term bounds": {
        "PTV": {"linear": [*LINEAR["PTV"]["linear"], {"type": "min_mean", "alpha": 0.5, "bound_gy": 56}]},
        "Organ": {"linear": [{"type": "max_mean", "alpha": 0.3, "bound_gy": 18}]},
        "Tissue": {"linear": [{"type": "ramp", "dose_gy": 20, "bound_gy": 8}]},
    },
    "mean bounds": {
        "PTV": {"linear": [{"type": "ramp", "dose_gy": 60, "slope_under": 2, "bound_gy": 3}]},
        "Organ": {"linear": [{"type": "max_mean", "alpha": 0, "bound_gy": 9}]},
        "Tissue": {"linear": [{"type": "max_mean", "alpha": 0}]},
    },
    "conflict": {
        "PTV": LINEAR["PTV"] | {"min_dose_gy": 58},
        "Organ": LINEAR["Organ"] | {"max_dose_gy": 1},
        "Tissue": LINEAR["Tissue"] | {"max_dose_gy": 500},
    },
}


class Program:
    """Rows `≤ limit` over non-negative variables, the first of which are the beamlets."""

    def __init__(self, beamlets):
        self.width, self.rows, self.limits, self.cost = beamlets, [], [], np.zeros((1, 0))

    def add_variables(self, count):
        self.width += count
        return sparse.eye_array(count, self.width, k=self.width - count)

    def sum_parts(self, *parts):
        """Return the sum of the expressions `parts`, each padded to the current variable count."""
        height = max(part.shape[0] for part in parts)
        total = sparse.csr_array((height, self.width))
        for part in map(sparse.csr_array, parts):
            part.resize(part.shape[0], self.width)
            total = total + (part if part.shape[0] == height else part[[0] * height])
        return total

    def add_upper_bound(self, limit, *parts):
        self.rows.append(self.sum_parts(*parts))
        self.limits.append(np.full(self.rows[-1].shape[0], limit))

    def solve_program(self):
        rows, cost = sparse.vstack([self.sum_parts(r) for r in self.rows]), self.sum_parts(self.cost).toarray()[0]
        return linprog(cost, rows, np.concatenate(self.limits), method="highs")


def list_terms(rule):
    lowest = LinearTerm(type="min_mean", alpha=1, bound_gy=rule.min_dose_gy)
    highest = LinearTerm(type="max_mean", alpha=1, bound_gy=rule.max_dose_gy)
    return [*rule.linear, *(term for term in (lowest, highest) if term.bound_gy is not None)]


def solve_with_highs(scorer, beams, price=None):
    matrix = get_dense_matrix(scorer, beams)
    program = Program(matrix.shape[1])
    for name, part in scorer.voxels.parts.items():
        rule, share = scorer.setup.patient.protocol.structures[name], scorer.voxels.volume_fractions[part][None]
        for term in list_terms(rule):
            dose, sign = matrix[part], -1 if term.type == "min_mean" else 1
            if term.type == "ramp":
                height = program.add_variables(len(dose))
                program.add_upper_bound(term.slope_over * term.dose_gy, term.slope_over * dose, -height)
                if term.slope_under:
                    program.add_upper_bound(-term.slope_under * term.dose_gy, -term.slope_under * dose, -height)
                value = share @ height
            elif price and term.bound_gy is not None:  # each voxel has a separate slack
                slack = program.add_variables(len(dose))
                mixed = term.alpha * dose + (1 - term.alpha) * share @ dose
                program.add_upper_bound(sign * term.bound_gy, sign * mixed, -slack)
                program.cost = program.sum_parts(program.cost, price * share @ slack)
                continue
            else:
                extreme = program.add_variables(1)
                program.add_upper_bound(0.0, sign * dose, -sign * extreme)
                value = sign * program.sum_parts(term.alpha * extreme, (1 - term.alpha) * share @ dose)
            if term.bound_gy is None:
                program.cost = program.sum_parts(program.cost, rule.weight * term.weight * value)
            else:
                slack = program.add_variables(1) * bool(price)
                program.add_upper_bound(sign * term.bound_gy, value, -slack)
                program.cost = program.sum_parts(program.cost, (price or 0) * slack)
    return program.solve_program()


def evaluate_term_gy(term, dose):
    if term.type == "ramp":
        return np.maximum(term.slope_over * (dose - term.dose_gy), term.slope_under * (term.dose_gy - dose)).mean()
    return term.alpha * (dose.max() if term.type == "max_mean" else dose.min()) + (1 - term.alpha) * dose.mean()


@cache
def compute_optimum(rules, beams, relaxed=False):
    scorer = make_phantom_scorer(make_cylinder_patient(RULES[rules]), "linear")
    result = solve_with_highs(scorer, beams, SLACK_PRICE * scorer.solver.scale if relaxed else None)
    assert result.status == 0
    return result.fun


@pytest.mark.parametrize("batched", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("rules", list(RULES)[:-1])
@pytest.mark.parametrize("solver", METHODS)
def test_the_plan_is_optimal_and_within_its_bounds(solver, rules, batched):
    patient, sets = make_cylinder_patient(RULES[rules]), SETS if batched else SETS[:1]
    scorer = make_phantom_scorer(patient, "linear", solver, TOLERANCE)
    for beams, score in zip(sets, scorer.score(sets), strict=True):
        assert score == pytest.approx(compute_optimum(rules, beams), abs=GAP * scorer.solver.scale)
        dose, value = get_dense_matrix(scorer, beams) @ get_beamlet_weights(scorer, beams), 0.0
        for name, part in scorer.voxels.parts.items():
            rule = patient.protocol.structures[name]
            for term in list_terms(rule):
                sign, reached_gy = -1 if term.type == "min_mean" else 1, evaluate_term_gy(term, dose[part])
                if term.bound_gy is None:
                    value += sign * rule.weight * term.weight * reached_gy
                else:
                    assert sign * (reached_gy - term.bound_gy) <= GAP * 60 + 1e-4
        assert score == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize("rules", ["term bounds", "mean bounds", "conflict"])
@pytest.mark.parametrize("solver", METHODS)
def test_search_prices_the_slack_of_bounds(solver, rules):
    scorer = make_phantom_scorer(make_cylinder_patient(RULES[rules]), "linear", solver, 1e-3, full=False)
    expected = compute_optimum(rules, SETS[0], relaxed=True)
    assert scorer.score(SETS[:1])[0] == pytest.approx(expected, abs=1e-2 * scorer.solver.scale)


@pytest.mark.parametrize("tolerance", [0.3, 0.1, 0.03])
@pytest.mark.parametrize("rules", ["ramps", "mean bounds", "conflict"])
@pytest.mark.parametrize("solver", METHODS)
def test_loose_tolerances_hold(solver, rules, tolerance):
    scorer = make_phantom_scorer(make_cylinder_patient(RULES[rules]), "linear", solver, tolerance, full=False)
    error = scorer.compute_relative_objective(scorer.score(SETS[:1])[0], compute_optimum(rules, SETS[0], relaxed=True))
    assert -1e-4 < error <= tolerance


@pytest.mark.parametrize("solver", METHODS)
def test_one_beam_converges_though_many_of_its_beamlets_are_zero(solver):
    scorer = make_phantom_scorer(make_cylinder_patient(LINEAR), "linear", solver, TOLERANCE, max_iterations=1000)
    assert scorer.score([(3,)])[0] == pytest.approx(compute_optimum("ramps", (3,)), abs=GAP * scorer.solver.scale)


def test_a_solve_ends_on_few_voxels(monkeypatch):
    working_sets, select = [], WorkingSet.from_mask
    monkeypatch.setattr(WorkingSet, "from_mask", lambda *args: working_sets.append(select(*args)) or working_sets[-1])
    scorer = make_phantom_scorer(make_cylinder_patient(LINEAR), "linear", tolerance=TOLERANCE)
    scorer.score(SETS[:1])
    assert len(working_sets[-1].objective.slope) < 0.25 * len(scorer.voxels)


@pytest.mark.parametrize("rules", RULES)
def test_a_working_set_takes_the_same_step_as_all_voxels_would(monkeypatch, rules):
    monkeypatch.setattr("beamzero.fmo.solvers.working_set.MAX_VOXEL_FRACTION", 1.0)
    scorer = make_phantom_scorer(make_cylinder_patient(RULES[rules]), "linear")
    whole, operator = (
        scorer.solver.objective.build_composite(SLACK_PRICE),
        scorer.influence.build_operator(np.array(SETS)),
    )
    fluence, step = scorer.get_initial_fluence(np.array(SETS), operator), whole.size.expand(len(SETS), -1)
    rows = whole.compute_rows(operator.compute_dose(fluence))
    multipliers = whole.compute_multipliers(rows, step)
    working = WorkingSet.from_mask(
        operator, whole, (whole.compute_margin_gy(rows, multipliers) < 1).any(dim=0), multipliers
    )
    fluence *= 1 + 0.4 / rows.max()  # no row moves by more than 0.4 Gy

    expected = whole.compute_multipliers(whole.compute_rows(operator.compute_dose(fluence)) + multipliers / step, step)
    working_rows = working.objective.compute_rows(working.operator.compute_dose(fluence))
    working_multipliers = working.objective.compute_multipliers(
        working_rows + working.select_rows(multipliers / step), working.select_rows(step)
    )
    torch.testing.assert_close(working.expand_rows(working_multipliers), expected, rtol=1e-3, atol=1e-4)
    gradient = working.operator.apply_adjoint(working.objective.apply_adjoint(working_multipliers)) + working.price
    torch.testing.assert_close(gradient, operator.apply_adjoint(whole.compute_dual(expected)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("solver", METHODS)
def test_supplied_matrices_reach_the_optimum(solver):
    scorer = make_phantom_scorer(make_supplied_cylinder(LINEAR), "linear", solver, TOLERANCE)
    expected = [solve_with_highs(scorer, beams).fun for beams in SETS[:2]]
    assert scorer.score(SETS[:2]) == pytest.approx(expected, abs=GAP * scorer.solver.scale)


@pytest.mark.parametrize("solver", METHODS)
def test_infeasible_bounds_are_named_and_satisfiable_ones_are_not(solver):
    scorer = make_phantom_scorer(make_cylinder_patient(RULES["conflict"]), "linear", solver, TOLERANCE)
    assert solve_with_highs(scorer, SETS[0]).status == 2
    with pytest.raises(Infeasible, match=r"meets PTV min_dose_gy ≥ 58 Gy and Organ max_dose_gy ≤ 1 Gy$"):
        scorer.score(SETS[:1])


@pytest.mark.parametrize("margin", [-0.05, 0.05])
@pytest.mark.parametrize("solver", METHODS)
def test_feasibility_is_decided_close_to_its_edge(solver, margin):
    target = {"min_dose_gy": 55, "max_dose_gy": 70}
    hottest = {"linear": [{"type": "max_mean", "alpha": 1, "weight": 0.5}]}
    minimum_gy = solve_with_highs(
        make_phantom_scorer(make_cylinder_patient({"PTV": target, "Organ": hottest}), "linear"), SETS[0]
    ).fun
    rules = {"PTV": target, "Organ": {"max_dose_gy": minimum_gy * (1 + margin)}}
    scorer = make_phantom_scorer(make_cylinder_patient(rules), "linear", solver, TOLERANCE)
    if margin > 0:
        assert scorer.score(SETS[:1])[0] == 0
    else:
        with pytest.raises(Infeasible, match="Organ max_dose_gy"):
            scorer.score(SETS[:1])


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("alpha", [0, 0.5])
@pytest.mark.parametrize("solver", METHODS)
def test_an_unbounded_objective_is_named(solver, alpha, full):
    rules = {"PTV": {"linear": [{"type": "min_mean", "alpha": alpha}], "min_dose_gy": 50}, "Organ": LINEAR["Organ"]}
    scorer = make_phantom_scorer(make_cylinder_patient(rules), "linear", solver, TOLERANCE, full)
    assert solve_with_highs(scorer, SETS[0]).status == 3
    with pytest.raises(Unbounded, match="unbounded"):
        scorer.score(SETS[:1])


def test_a_protocol_that_asks_for_no_dose_is_refused():
    with pytest.raises(InputError, match="no linear term or bound asks for dose"):
        make_phantom_scorer(make_cylinder_patient({"Organ": LINEAR["Organ"]}), "linear")


@pytest.mark.parametrize("solver", METHODS)
def test_an_unconverged_solve_is_not_a_score(solver):
    with pytest.raises(NotConverged):
        make_phantom_scorer(make_cylinder_patient(LINEAR), "linear", solver, max_iterations=10).score(SETS)


@pytest.mark.parametrize("solver", METHODS)
def test_duals_price_dose_as_moving_a_limit_does(solver):
    def build_patient(dose_gy):
        return make_cylinder_patient(LINEAR | {"Tissue": {"linear": [{"type": "ramp", "dose_gy": dose_gy}]}})

    lower, higher = (
        solve_with_highs(make_phantom_scorer(build_patient(20 + step), "linear"), SETS[0]).fun for step in (-0.05, 0.05)
    )
    scorer = make_phantom_scorer(build_patient(20), "linear", solver, TOLERANCE)
    dual = scorer.get_dual(SETS[0])
    assert float(dual[scorer.voxels.parts["Tissue"]].sum()) == pytest.approx((lower - higher) / 0.1, rel=0.02)
    prices = scorer.compute_prices(SETS[0], np.arange(len(CANDIDATES)), scaled=False)
    assert prices[list(SETS[0])].max() < 0.02 * np.delete(prices, SETS[0]).min()


def test_without_a_beam_only_the_target_rewards_dose():
    scorer = make_phantom_scorer(make_cylinder_patient(LINEAR), "linear")
    dual, parts = scorer.get_dual(()), scorer.voxels.parts
    sums = torch.stack([dual[parts[name]].sum() for name in ("PTV", "Organ", "Tissue")])
    assert sums.tolist() == pytest.approx([-10, 1, 0], abs=1e-4)
    assert scorer.solver.scale == 10 + 2 * 0.5 + 1


def test_the_shipped_protocol_covers_the_target_at_search_fidelity():
    patient = Patient(generate_benchmark_prostate(0), load_protocol("prostate"))
    scorer = Scorer(Setup(patient, load_generic_machine(), CANDIDATES, patient.protocol.get_weights(), "linear"))
    target_gy = scorer.compute_dose_gy((0, 2, 5, 7, 10)).reshape(-1)[patient.element_voxels["PTV"]]
    assert np.percentile(target_gy, 5) > 0.95 * 68 and np.percentile(target_gy, 98) < 1.1 * 68
