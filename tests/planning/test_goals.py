"""Goal metrics against their definitions, and plans that goals alone drive."""

import numpy as np
import pytest
from rods import CENTRE, CHEST, GRID, LEFT, NECK, PELVIS, RIGHT, make_rod_case, prepare_rod_patient, write_protocol_file

import beamzero
from beamzero.cases.protocols.goals import DefaultMaximum, Goal
from beamzero.planning.goals import metrics

SEVEN = [0, 51, 103, 154, 206, 257, 309]
TARGET = """structures:
  PTV: {role: target, prescription_gy: 60, goals: [{metric: D95, at_least: 100%}, {metric: D2, at_most: 110%}]}
"""
CLINIC = """fractions: 23
structures:
  PTV: {role: target, prescription_gy: 41.4, goals: [{metric: D95, at_least: 40.7}, {metric: D2, at_most: 43.8}]}
  Lungs: {goals: [{metric: V20, at_most: 29.2}, {metric: mean, at_most: 16}]}
  Heart: {goals: [{metric: mean, at_most: 24.3}]}
  SpinalCord: {goals: [{metric: max, at_most: 34.7}]}
  Liver: {goals: [{metric: mean, at_most: 16}]}
"""


def get_structure_dose(plan, name):
    return plan.dose_gy.reshape(-1)[plan.patient.case.structures[name].voxels]


def get_stated_goals(plan):
    return [result for result in plan.goals if not isinstance(result.goal, DefaultMaximum)]


def plan_with(directory, rods, organs, angles_deg=SEVEN):
    return beamzero.score_angles(
        make_rod_case({"PTV": CENTRE} | rods), angles_deg, protocol=write_protocol_file(directory, TARGET + organs)
    )


@pytest.mark.parametrize(
    ("goal", "truth"),
    [
        ({"metric": "V30Gy", "at_most": "40%"}, lambda structure, body: 100 * np.mean(structure >= 30)),
        ({"metric": "V30", "at_most": "10 cc"}, lambda structure, body: np.sum(structure >= 30) * 0.064),
        ({"metric": "V95%", "at_least": "50"}, lambda structure, body: 100 * np.mean(structure >= 57)),
        ({"metric": "CV15", "at_least": "20"}, lambda structure, body: np.sum(structure < 15) * 0.064),
        ({"metric": "CV15", "at_least": "30%"}, lambda structure, body: 100 * np.mean(structure < 15)),
        ({"metric": "CI", "at_most": "1.2"}, lambda structure, body: np.sum(body >= 60) / len(structure)),
        ({"metric": "R50", "at_most": "4"}, lambda structure, body: np.sum(body >= 30) / len(structure)),
        ({"metric": "gEUD", "a": "8", "at_most": "50"}, lambda structure, body: np.mean(structure**8) ** (1 / 8)),
        ({"metric": "gEUD", "a": "-10", "at_least": "5"}, lambda structure, body: np.mean(structure**-10) ** -0.1),
        ({"metric": "Dmean", "at_most": "2000 cGy"}, lambda structure, body: structure.mean()),
    ],
)
def test_metrics_match_their_definitions_and_the_limiting_factor_just_meets_them(goal, truth):
    goal, patient = Goal.model_validate(goal), prepare_rod_patient(make_rod_case({"PTV60": CENTRE}))
    dose_gy = np.random.default_rng(0).uniform(1, 66, GRID.shape)

    def evaluate_goal(factor):
        return metrics.compute_goal_value(patient, "PTV60", goal, metrics.make_sample_getter(patient, factor * dose_gy))

    assert evaluate_goal(1) == pytest.approx(truth(dose_gy.ravel()[patient.drawn["PTV60"]], dose_gy[patient.case.body]))
    factor = metrics.compute_limiting_factor(patient, "PTV60", goal, metrics.make_sample_getter(patient, dose_gy))
    beyond = factor * (0.999 if goal.wants_dose else 1.001)
    assert [metrics.GoalResult("PTV60", goal, evaluate_goal(f)).met for f in (factor, beyond)] == [True, False]


@pytest.mark.parametrize(
    "goal",
    [
        "{metric: mean, at_most: 14}",
        "{metric: max, at_most: 42}",
        "{metric: V20, at_most: 25%}",
        "{metric: V20, at_most: 5 cc}",
        "{metric: CV20, at_least: 15 cc}",
        "{metric: D1cc, at_most: 55%}",
        "{metric: gEUD, a: 8, at_most: 27}",
    ],
)
def test_a_goal_alone_drives_the_plan(tmp_path, goal):
    judged = plan_with(tmp_path, PELVIS, f"  Rectum: {{weight: 0, goals: [{goal}]}}")
    driven = plan_with(tmp_path, PELVIS, f"  Rectum: {{goals: [{goal}]}}")
    assert [goal.met for goal in get_stated_goals(judged)] == [True, True, False]
    assert [goal.met for goal in get_stated_goals(driven)] == [True, True, True]


def test_a_voxel_bound_acts_beside_written_penalties(tmp_path):
    rule = "  Rectum: {max_dose_gy: 40, penalties: [{type: overdose, dose_gy: 55}]}"
    assert 30 < get_structure_dose(plan_with(tmp_path, PELVIS, rule), "Rectum").max() <= 40


@pytest.mark.parametrize("limit_gy", [14, 1])
def test_a_goal_beside_a_target_with_written_penalties_leaves_its_coverage(tmp_path, limit_gy):
    written = "weight: 30, penalties: [{type: underdose, dose_gy: 61}, {type: overdose, dose_gy: 62}], goals:"
    text = TARGET.replace("goals:", written) + f"  Organ: {{goals: [{{metric: mean, at_most: {limit_gy}}}]}}"
    case = make_rod_case({"PTV": CENTRE, "Organ": (0, 27, 8)})
    plan = beamzero.score_angles(case, SEVEN, protocol=write_protocol_file(tmp_path, text))
    assert [goal.met for goal in get_stated_goals(plan)] == [True, True, limit_gy > 1]


def test_a_hard_limit_beats_coverage_and_coverage_beats_the_rest(tmp_path):
    rods = {"Organ": (0, 20, 10)}
    hard = plan_with(tmp_path, rods, "  Organ: {goals: [{metric: D0.03cc, at_most: 40, priority: hard}]}")
    assert [goal.met for goal in get_stated_goals(hard)] == [False, True, True]
    assert np.median(get_structure_dose(hard, "PTV")) > 59 and "overlaps Organ" in hard.goals[0].conflict
    soft = plan_with(tmp_path, rods, "  Organ: {goals: [{metric: D0.03cc, at_most: 40}]}")
    assert [goal.met for goal in get_stated_goals(soft)] == [True, True, False]
    missed = soft.summary()["goals"][3]
    assert missed["shortfall"] == pytest.approx(missed["value"] - 40) and "lies in PTV" in missed["conflict"]


def test_an_infeasible_goal_causes_no_cold_spot(tmp_path):
    plan = plan_with(tmp_path, {"Organ": (0, 27, 8)}, "  Organ: {goals: [{metric: mean, at_most: 3}]}")
    assert [goal.met for goal in get_stated_goals(plan)] == [True, True, False] and "gave way to PTV" in plan.goals[
        3
    ].conflict
    assert np.quantile(get_structure_dose(plan, "PTV"), 0.01) > 0.93 * 60


def test_a_missing_organ_is_shown_and_never_improves_the_count():
    plan = beamzero.score_angles(
        make_rod_case({"PTV": (50, 0, 14), "Lungs": (58, 0, 34), "X": RIGHT}), SEVEN, prescription=20
    )
    cord = next(entry for entry in plan.summary()["goals"] if entry["goal"].startswith("SpinalCord"))
    assert (cord["met"], cord["value"], plan.unplanned) == (None, None, ["X"])
    assert plan.verdict == "7 of 11 met, 4 not assessed"
    assert list(plan.summary())[:4] == ["site", "prescription_gy", "fractions", "sources"]


def test_every_level_gets_its_dose_and_a_substitute_organ_its_limit():
    rods = {"PTV_6600": CENTRE, "PTV_6000": LEFT, "PTV_5400": RIGHT, "SpinalCanal": (0, 31, 7)}
    plan = beamzero.choose_beams(make_rod_case(rods | NECK | {"SpinalCord": None}), budget=4, finalists=1)
    assert plan.method == "search" and get_structure_dose(plan, "SpinalCanal").max() <= 45
    for name, dose_gy in plan.intent.doses_gy.items():
        assert np.quantile(get_structure_dose(plan, name), 0.05) == pytest.approx(dose_gy, rel=0.03)


def test_all_methods_and_fixed_angles_share_one_objective():
    case, options = make_rod_case({"PTV": (50, 0, 14)} | CHEST), {"prescription": 60, "fractions": 30}
    chosen = beamzero.choose_beams(case, method="column_generation", beams=4, candidates=24, seed=3, **options)
    assert chosen.task.setup.growth
    assert beamzero.score_angles(case, chosen.angles_deg, **options).objective == pytest.approx(
        chosen.objective, rel=1e-3
    )


def test_goals_alone_match_the_clinics_oesophagus_plan(data, tmp_path):
    angles_deg = [0, 51, 102, 153, 204, 255, 306]
    plan = beamzero.score_angles(
        data / "thorax" / "oesophagus", angles_deg, protocol=write_protocol_file(tmp_path, CLINIC)
    )
    assert [goal.met for goal in get_stated_goals(plan)] == [True] * 7
    assert (
        np.mean(get_structure_dose(plan, "LUNGS") >= 20) <= 0.292 and get_structure_dose(plan, "HEART").mean() <= 24.3
    )
