"""EQD2, gEUD and NTCP against hand calculations, and as goals."""

from dataclasses import replace

import numpy as np
import pytest
from rods import CENTRE, GRID, LEFT, RIGHT, make_rod_case

import beamzero
from beamzero.cases.protocols.adaptation.ntcp_models import load_ntcp_models
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.cases.protocols.radiobiology import compute_eqd2_gy, compute_geud_gy, invert_eqd2_gy
from beamzero.errors import InputError
from beamzero.evaluation.doses import compute_structure_doses
from beamzero.planning.config import ProblemConfig
from beamzero.planning.goals import metrics
from beamzero.planning.task import prepare_patient

MODEL = {"td50_gy": "30 Gy", "m": 0.25, "n": 0.5, "alpha_beta_gy": 3}


def make_protocol(organs, fractions=30):
    return {"fractions": fractions, "structures": {"PTV": {"role": "target", "prescription_gy": 60}} | organs}


def make_patient(rods, organs, fractions=30):
    protocol = make_protocol(organs, fractions)
    case = make_rod_case({"PTV": CENTRE} | rods)
    structures = {name: replace(s, voxels=s.voxels[len(s.voxels) % 2 :]) for name, s in case.structures.items()}  # even
    return prepare_patient(replace(case, structures=structures), load_protocol(protocol), ProblemConfig(protocol))


def test_formulas_match_hand_calculations():
    # 60 Gy in 20 fractions: 60·(3 + 3)/5 = 72. 40 Gy in 20 is in 2 Gy fractions. 20 Gy: 20·(1 + 3)/5 = 16.
    assert compute_eqd2_gy(np.array([60, 40, 20]), 20, 3) == pytest.approx([72, 40, 16])
    assert [invert_eqd2_gy(eqd2_gy, 20, 3) for eqd2_gy in (72, 16, 0)] == pytest.approx([60, 20, 0])
    assert compute_geud_gy(np.array([10, 50]), np.array([2, 1]), 2) == pytest.approx(30)  # √((200 + 2500)/3)
    rectum, parotid = (load_ntcp_models()[organ] for organ in ("rectum", "parotid_left"))
    assert rectum.compute_percent(76.9 * 0.87) == pytest.approx(15.866, abs=1e-3)  # Φ(−1)
    assert rectum.compute_tolerance_gy(97.725) == pytest.approx(76.9 * 1.26, abs=1e-3)  # Φ(2)
    assert 17 < parotid.compute_percent(25) < 18 and 26 < parotid.compute_percent(30) < 27  # the paper has 17 to 26%


@pytest.mark.parametrize(
    ("goal", "expected"),
    [
        # In 20 fractions, half of the organ has an EQD2 of 16 Gy and half of 40 Gy: gEUD = √928 = 30.463 Gy.
        ({"metric": "NTCP", "at_most": "20%"}, 52.462),  # Φ(0.463 / 7.5)
        ({"metric": "gEUD", "a": 2, "alpha_beta_gy": 3, "at_most": 20}, 30.463),
        ({"metric": "mean", "alpha_beta_gy": "3 Gy", "at_most": 20}, 28),
    ],
)
def test_biological_goals_match_hand_calculations_and_the_limiting_factor_just_meets_them(goal, expected):
    patient = make_patient({"Heart": LEFT}, {"Heart": {"ntcp": MODEL, "goals": [goal]}}, fractions=20)
    voxels, dose_gy = patient.drawn["Heart"], np.full(GRID.shape, 20.0)
    dose_gy.flat[voxels[::2]] = 40
    (goal,) = patient.protocol.structures["Heart"].goals

    def compute_value(factor):
        return metrics.compute_goal_value(patient, "Heart", goal, metrics.make_sample_getter(patient, factor * dose_gy))

    factor = metrics.compute_limiting_factor(patient, "Heart", goal, metrics.make_sample_getter(patient, dose_gy))
    assert compute_value(1) == pytest.approx(expected, abs=1e-3) and 20 - 1e-3 < compute_value(factor) <= 20
    readings = compute_structure_doses(patient, dose_gy)["Heart"]["readings"]
    assert readings["NTCP"]["value"] == pytest.approx(52.462, abs=1e-3) and readings["mean"]["value"] == 30


@pytest.mark.parametrize(
    ("rods", "rule", "fractions", "td50_gy"),
    [
        ({"Lt Parotid": LEFT}, {"Parotid_L": {}}, 30, 39.9),
        ({"Lt Parotid": LEFT}, {"Parotid_L": {}}, 15, None),
        ({"Parotid_L": LEFT, "Parotid_R": RIGHT}, {"Parotids": {}}, 30, None),
        ({"Lung_L": LEFT, "Lung_R": RIGHT}, {"Lungs": {"minus": "PTV"}}, 15, 30.8),
        ({"Lung_L": LEFT}, {"Lungs": {}}, 30, None),
        ({"Rectum": LEFT}, {"Rectum": {}}, 20, 76.9),
        ({"Rectum": LEFT}, {"Rectum": {"margin_mm": 5}}, 20, None),
    ],
)
def test_a_shipped_model_applies_only_to_its_organ_and_fractionation(rods, rule, fractions, td50_gy):
    ((name, entries),) = rule.items()
    model = make_patient(rods, rule, fractions).protocol.structures[name].ntcp
    assert (model and model.td50_gy) == td50_gy
    if not td50_gy:
        with pytest.raises(InputError, match="no shipped model suits it"):
            make_patient(rods, {name: entries | {"goals": [{"metric": "NTCP", "at_most": 5}]}}, fractions)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"goals": [{"metric": "NTCP", "at_least": 5}]}, "needs at_most"),
        ({"goals": [{"metric": "NTCP", "at_most": 100}]}, "below 100%"),
        ({"goals": [{"metric": "V20", "alpha_beta_gy": 3, "at_most": 5}]}, "mean or gEUD"),
        ({"role": "body", "ntcp": MODEL}, "organs only"),
    ],
)
def test_invalid_biological_goals_are_refused(rule, message):
    with pytest.raises(InputError, match=message):
        load_protocol(make_protocol({"Heart": rule}))


@pytest.mark.parametrize("n", [1, 0.2])
def test_a_goal_on_ntcp_drives_the_plan(n):
    def plan_heart(**goal):
        organs = {"Heart": {"ntcp": MODEL | {"n": n}, "goals": [{"metric": "NTCP"} | goal]}}
        case = make_rod_case({"PTV": CENTRE, "Heart": LEFT})
        plan = beamzero.score_angles(case, [0, 72, 144, 216, 288], protocol=make_protocol(organs))
        assert all(result.met for result in plan.goals)
        return next(result.value for result in plan.goals if result.structure == "Heart")

    free_percent = plan_heart(at_most=99)
    assert free_percent > 0.1 and plan_heart(at_most=free_percent / 2) <= free_percent / 2
