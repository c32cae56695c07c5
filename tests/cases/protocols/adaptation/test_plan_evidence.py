"""To which target an RTPLAN's dose is attributed, and whether the RTPLAN is for what is being planned."""

import pytest
from rods import CENTRE, CHEST, LEFT, NECK, PELVIS, RIGHT, make_rod, make_rod_case, prepare_rod_patient

from beamzero.cases.case import PlanDose
from beamzero.cases.readers import read_case
from beamzero.errors import InputError

BREAST, TUMOUR_BED = (50, -55, 24), (50, -55, 10)
BREAST_RODS = {"PTV_Breast": BREAST} | CHEST
BOOST_PLAN = {"plan_doses": (PlanDose(14),), "plan_fractions": 7}


@pytest.mark.parametrize(
    ("rods", "fields", "message"),
    [
        (BREAST_RODS | {"Tumor Bed": TUMOUR_BED}, BOOST_PLAN, "can be for any of 'PTV_Breast', 'Tumor Bed'"),
        (BREAST_RODS | {"CTV_Boost": TUMOUR_BED}, {"plan_doses": (PlanDose(14, "CTV_Boost"),)}, "can be for any of"),
        (BREAST_RODS, BOOST_PLAN | {"clinic_dose_gy": 14.0 * make_rod(*TUMOUR_BED)}, "the RTDOSE gives"),
        (BREAST_RODS, BOOST_PLAN | {"plan_z_range_mm": (-10, 10)}, "44% of 'PTV_Breast' lies outside"),  # 4 of 9 slices
        ({"PTV70": CENTRE, "PTV_Nodes": LEFT} | NECK, BOOST_PLAN, "the RTPLAN has 14 Gy"),
        ({"PTV": CENTRE} | PELVIS, {"plan_ambiguity": "there are 2 RTPLANs"}, r"\(there are 2 RTPLANs\)"),
    ],
)
def test_a_dose_whose_target_is_unclear_is_refused(rods, fields, message):
    with pytest.raises(InputError, match=f"nothing gives the dose.*{message}.*prescription="):
        prepare_rod_patient(make_rod_case(rods, **fields))


@pytest.mark.parametrize(
    ("rods", "fields", "expected_doses_gy"),
    [
        (BREAST_RODS, BOOST_PLAN, [14]),
        (BREAST_RODS | {"Tumor Bed": TUMOUR_BED}, {"plan_doses": (PlanDose(50),), "plan_fractions": 25}, [50]),
        (BREAST_RODS | {"Tumor Bed": TUMOUR_BED}, BOOST_PLAN | {"clinic_dose_gy": 14.0 * make_rod(*BREAST)}, [14]),
        ({"PTV70": CENTRE, "PTV_Nodes": LEFT} | NECK, {"plan_doses": (PlanDose(70), PlanDose(56))}, [70, 56]),
        ({"PTV_L": LEFT, "PTV_R": RIGHT}, BOOST_PLAN | {"clinic_dose_gy": 14.4 * make_rod(0, 0, 90)}, [14, 14]),
    ],
)
def test_a_dose_whose_target_is_clear_is_used(rods, fields, expected_doses_gy):
    intent = prepare_rod_patient(make_rod_case(rods, **fields)).intent
    assert (list(intent.doses_gy.values()), intent.clinic_plan_mismatch) == (expected_doses_gy, None)


def test_an_rtdose_without_a_prescription_is_compared_with_the_planned_dose():
    case = make_rod_case(BREAST_RODS, clinic_dose_gy=14.0 * make_rod(*BREAST), plan_fractions=7)
    assert prepare_rod_patient(case, prescription=14).intent.clinic_plan_mismatch is None
    intent = prepare_rod_patient(case, prescription=40.05).intent
    assert intent.fractions == 15 and "100% of 'PTV_Breast' less than 32 Gy" in intent.clinic_plan_mismatch


def test_the_real_boost_plan_does_not_prescribe_for_the_whole_breast(data):
    case = read_case(data / "dicom" / "breast")
    with pytest.raises(InputError, match=r"nothing gives the dose of 'Breast'.*prescription=GY fractions=N"):
        prepare_rod_patient(case)
    intent = prepare_rod_patient(case, prescription=40.05).intent
    assert (intent.fractions, intent.clinic_plan_mismatch) == (15, "the RTPLAN prescribes 14 Gy, not 40.05 Gy")
    intent = prepare_rod_patient(case, prescription={"Tumor Bed": 14}).intent
    assert (intent.fractions, intent.clinic_plan_mismatch) == (7, None)


@pytest.mark.parametrize(("name", "ambiguity"), [("PTV_Boost_3200", None), ("PTV_3200", "there are 2 RTPLANs")])
def test_a_boost_named_after_its_phase_is_refused(name, ambiguity):
    case = make_rod_case({"PTV_4600": CENTRE, name: (0, 0, 10)} | PELVIS, plan_ambiguity=ambiguity)
    with pytest.raises(InputError, match=f"'PTV_4600':46,'{name}':GY"):
        prepare_rod_patient(case)
    assert prepare_rod_patient(case, prescription={name: 78}).intent.doses_gy == {name: 78, "PTV_4600": 46}
