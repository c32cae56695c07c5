"""The clinic's angles and dose are compared only with a plan for the same targets and doses."""

from dataclasses import replace

import numpy as np
import pytest
from dicom_writer import build_beam_item, write_pelvis, write_plan
from small import plan_by_method

from beamzero.agent.search_state import MethodNotApplicableError
from beamzero.benchmarks.dicom_series import make_item
from beamzero.cases.readers import read_case
from beamzero.planning.clinic import get_clinic_beams_deg, get_clinic_dose_gy, list_clinic_notes
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import PlanningInputs, prepare_patient


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The pelvis, with a non-coplanar plan of 60 Gy to its PTV and a uniform dose of 60 Gy."""
    directory = tmp_path_factory.mktemp("clinic")
    reference = make_item(DoseReferenceType="TARGET", TargetPrescriptionDose=60, ReferencedROINumber=2)
    beams = [build_beam_item(0), build_beam_item(90, couch_deg=350)]
    write_plan(directory / "RP.dcm", write_pelvis(directory, image=None), beams, DoseReferenceSequence=[reference])
    case = read_case(directory)
    return replace(case, clinic_dose_gy=np.where(case.body, 60.0, 0))


def build_problem(case, **options):
    config = PlanConfig(**options)
    inputs = PlanningInputs.from_case(case, config)
    return inputs, config, prepare_patient(case, inputs.protocol, config)


def test_method_clinic_takes_the_couch_angles(case):
    inputs, config, patient = build_problem(case, protocol="prostate")
    plan = plan_by_method(inputs, config, "clinic")
    assert sorted(zip(plan.angles_deg, plan.couch_deg, strict=True)) == [(0, 0), (90, 350)]
    assert get_clinic_dose_gy(patient) is case.clinic_dose_gy and not list_clinic_notes(patient)


def test_a_rescaled_course_keeps_the_angles_but_not_the_dose(case):
    inputs, config, patient = build_problem(case, prescription=66)
    assert get_clinic_beams_deg(inputs, config) == [(0, 0), (90, 350)]
    assert get_clinic_dose_gy(patient) is None and "clinic's dose, as" in list_clinic_notes(patient)[0]


def test_another_course_has_neither_the_angles_nor_the_dose(case):
    inputs, config, patient = build_problem(case, prescription=20, fractions=5)
    with pytest.raises(MethodNotApplicableError, match=r"60 Gy, not 20 Gy; 'angles=\[0,\[90,350\]\]'"):
        plan_by_method(inputs, config, "clinic")
    assert get_clinic_dose_gy(patient) is None and "dose or angles" in list_clinic_notes(patient)[0]


@pytest.mark.parametrize(
    ("group_fractions", "fractions", "expected"), [((23, 7), 30, True), ((23, 7), 23, False), ((30, 30), 30, True)]
)
def test_one_phase_is_not_compared_with_the_whole_course(case, group_fractions, fractions, expected):
    case = replace(case, plan_doses=(), plan_group_fractions=group_fractions)
    _, _, patient = build_problem(case, prescription=2 * fractions, fractions=fractions)
    assert (get_clinic_dose_gy(patient) is not None) == expected == (not list_clinic_notes(patient))


@pytest.mark.parametrize("dose_gy", [40.05, 14])
def test_the_breast_boost_is_not_the_clinics_plan_for_the_whole_breast(data, dose_gy):
    case = read_case(data / "dicom" / "breast")
    inputs, config, _ = build_problem(case, prescription={"Breast": dose_gy}, fractions=15)
    with pytest.raises(MethodNotApplicableError, match="RTPLAN for the planned targets"):
        get_clinic_beams_deg(inputs, config)
    inputs, config, _ = build_problem(case, prescription={"Tumor Bed": 14})
    assert get_clinic_beams_deg(inputs, config) == [(0, 0), (56, 0), (150, 0), (327, 0)]
