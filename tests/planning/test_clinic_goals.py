"""`protocol=clinic`: goals that come from the case's RTDOSE."""

from dataclasses import replace

import numpy as np
import pytest
from rods import CENTRE, GRID, LEFT, RIGHT, make_rod_case

import beamzero
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.errors import InputError
from beamzero.planning.config import ProblemConfig
from beamzero.planning.goals.metrics import check_goals
from beamzero.planning.task import prepare_patient


def make_clinic_case(**ranges_gy):
    """Return a case whose RTDOSE rises evenly over each structure's range in `ranges_gy`, and is 20 Gy elsewhere."""
    case = make_rod_case(dict(zip(ranges_gy, (CENTRE, LEFT, RIGHT), strict=False)))
    dose_gy = np.where(case.body, 20, 0).astype(np.float32)
    for name, range_gy in ranges_gy.items():
        voxels = case.structures[name].voxels
        dose_gy.flat[voxels] = np.linspace(*range_gy, len(voxels))
    return replace(case, clinic_dose_gy=dose_gy)


def prepare_clinic_patient(case, **settings):
    return prepare_patient(case, load_protocol("clinic"), ProblemConfig("clinic", fractions=30, **settings))


def test_the_limits_are_the_values_of_the_rtdose_which_meets_them_all():
    case = make_clinic_case(PTV60=(56, 66), Heart=(0, 40), SpinalCord=(40, 56))
    results = check_goals(prepare_clinic_patient(case), case.clinic_dose_gy)
    limits = {(result.structure, result.goal.metric): result.goal.limit for result in results if result.versus_clinic}
    expected = {("PTV60", "D95"): 56.5, ("PTV60", "D2"): 65.8, ("Heart", "mean"): 20, ("Heart", "D0.03cc"): 40}
    expected |= {("Heart", "V30"): 100 * 84 / 333, ("SpinalCord", "mean"): 48, ("SpinalCord", "D0.03cc"): 56}
    assert {key: limits[key] for key in expected} == pytest.approx(expected, rel=0.005)
    assert all(result.met for result in results)
    assert {result.verdict for result in results} == {"equal to the clinic", "met"}
    lower = {result.label: result for result in check_goals(prepare_clinic_patient(case), 0.9 * case.clinic_dose_gy)}
    assert lower["Heart mean ≤ 20 Gy"].verdict == "better than the clinic by 2.0 Gy"
    coverage = next(result for result in lower.values() if result.goal.metric == "D95")
    assert (
        coverage.verdict.startswith("WORSE than the clinic by 5.") and coverage.to_record()["versus_clinic"] == "worse"
    )


def test_a_plan_improves_on_a_poor_clinic_dose_and_says_that_the_engines_differ():
    case = make_clinic_case(PTV60=(56, 66), Rectum=(20, 66), Bladder=(20, 66))
    plan = beamzero.score_angles(case, [0, 72, 144, 216, 288], protocol="clinic", fractions=30, sequence=False)
    results = {(result.structure, result.goal.metric): result.versus_clinic for result in plan.goals}
    assert results["Rectum", "mean"] == results["Bladder", "mean"] == "better" and results["PTV60", "D95"] != "worse"
    assert plan.summary()["protocol"] == "clinic" and any("another dose engine" in note for note in plan.all_notes)


@pytest.mark.parametrize(
    ("dose_gy", "settings", "message"),
    [
        (None, {}, "needs a usable RTDOSE"),
        (np.full(GRID.shape, 2.0), {}, "RTDOSE"),
        (np.full(GRID.shape, 60.0), {"prescription": 78}, "RTDOSE"),
        (np.full(GRID.shape, 60.0), {"objective": "linear"}, "needs objective=penalty"),
    ],
)
def test_a_missing_or_unsuitable_rtdose_is_refused(dose_gy, settings, message):
    with pytest.raises(InputError, match=message):
        prepare_clinic_patient(make_rod_case({"PTV60": CENTRE}, clinic_dose_gy=dose_gy), **settings)
