"""The default maximum dose, and the goals of radiosurgery."""

import numpy as np
import pytest
from rods import CENTRE, GRID, X, Y, list_goal_labels, make_rod_case, prepare_rod_patient

import beamzero
from beamzero.cases.protocols.goals import DefaultMaximum
from beamzero.planning.goals import metrics

PTV = {"role": "target", "prescription_gy": 60}
LESIONS = {"PTV_1": (40, 0, 9), "PTV_2": (-40, 0, 6), "Brain": (0, 0, 80)}


def get_default_maxima_gy(rods, structures, fractions=30, **entries):
    patient = prepare_rod_patient(
        make_rod_case(rods), protocol={"structures": structures, "fractions": fractions, **entries}
    )
    rules = patient.protocol.structures.items()
    return {name: goal.limit for name, rule in rules for goal in rule.goals if isinstance(goal, DefaultMaximum)}


@pytest.mark.parametrize(
    ("goals", "fractions", "expected_gy"),
    [
        ([], 30, {"PTV": 69, "Normal tissue": 66}),
        ([], 5, {"PTV": 78, "Normal tissue": 72}),
        ([{"metric": "D2", "at_most": "140%"}], 30, {"PTV": 87, "Normal tissue": 72}),
        ([{"metric": "D50", "at_least": 80}], 30, {"PTV": 92, "Normal tissue": 72}),
        ([{"metric": "max", "at_most": "107%"}], 30, {"Normal tissue": 66}),
    ],
)
def test_the_default_maxima_follow_the_users_goals(goals, fractions, expected_gy):
    assert get_default_maxima_gy({"PTV": CENTRE}, {"PTV": PTV | {"goals": goals}}, fractions) == expected_gy


def test_the_default_maxima_can_be_disabled():
    assert not get_default_maxima_gy({"PTV": CENTRE}, {"PTV": PTV}, limit_maximum="false")


@pytest.mark.parametrize(("lower_target", "expected_gy"), [((44, 20, 6), 46), ((0, 0, 30), 69)])
def test_a_lower_level_has_its_own_maximum_unless_it_adjoins_a_higher_one(lower_target, expected_gy):
    structures = {"PTV": PTV, "Low": PTV | {"prescription_gy": 40}}
    assert get_default_maxima_gy({"PTV": CENTRE, "Low": lower_target}, structures)["Low"] == expected_gy


def test_sparing_does_not_create_a_hot_spot():
    angles_rad = np.radians([0, 60, 120, 180, 240])
    organs = {f"Organ{i}": (45 * np.sin(angle), -45 * np.cos(angle), 12) for i, angle in enumerate(angles_rad)}
    structures = {"PTV": PTV} | {name: {"goals": [{"metric": "mean", "at_most": 4}]} for name in organs}

    def get_maximum_gy(limit_maximum):
        protocol = {"structures": structures, "fractions": 30, "limit_maximum": limit_maximum}
        case = make_rod_case({"PTV": CENTRE} | organs)
        return beamzero.score_angles(case, [0, 120, 240], protocol=protocol, sequence=False).dose_gy.max()

    assert get_maximum_gy(True) <= 69.01 < get_maximum_gy(False)


@pytest.mark.parametrize(
    ("dose_gy", "fractions", "expected"), [(20, 1, "V12 ≤ 12.5 cc"), (27, 3, "V20 ≤ 22.5 cc"), (30, 5, "V24 ≤ 22.5 cc")]
)
def test_the_brain_limit_follows_the_fractions_and_the_lesions(dose_gy, fractions, expected):
    patient = prepare_rod_patient(
        make_rod_case(LESIONS), prescription={"PTV_1": dose_gy, "PTV_2": dose_gy}, fractions=fractions
    )
    assert f"Brain {expected}" in list_goal_labels(patient)


def test_each_lesion_is_judged_on_its_own_isodoses():
    patient = prepare_rod_patient(make_rod_case(LESIONS), prescription={"PTV_1": 24, "PTV_2": 16}, fractions=1)
    assert "PTV_2 D95 ≥ 16 Gy" in list_goal_labels(patient)
    dose_gy = np.maximum(36 - np.hypot(X - 40, Y), 30 - 2 * np.hypot(X + 40, Y)).clip(0)
    values = {(r.structure, r.goal.metric): r.value for r in metrics.check_goals(patient, dose_gy)}
    for name, prescription_gy, is_side in (("PTV_1", 24, X > 0), ("PTV_2", 16, X < 0)):
        for metric, level_gy in (("CI", prescription_gy), ("R50", prescription_gy / 2)):
            expected = np.sum((dose_gy >= level_gy) & is_side) / len(patient.drawn[name])
            assert values[name, metric] == pytest.approx(expected)


def test_one_structure_with_many_lesions_has_the_gradient_limit_of_their_size():
    def get_r50_limit(lesions):
        patient = prepare_rod_patient(
            make_rod_case({"PTV": lesions, "Brain": (0, 0, 80)}), prescription=20, fractions=1
        )
        assert len(patient.target_voxels) * GRID.voxel_cc < 15
        return next(goal.limit for goal in patient.protocol.structures["PTV"].goals if goal.metric == "R50")

    assert get_r50_limit([(40, 0, 5), (-40, 0, 5), (0, 40, 5)]) == get_r50_limit([(40, 0, 5)])
