"""Tests which targets are planned, their doses, and the source of each dose."""

import re
import shlex

import numpy as np
import pytest
from rods import (
    CENTRE,
    CHEST,
    LEFT,
    NECK,
    PELVIS,
    RIGHT,
    list_goal_labels,
    make_rod_case,
    prepare_rod_patient,
    write_protocol_file,
)

from beamzero.cases.case import PlanDose
from beamzero.cases.options import Options
from beamzero.cases.protocols.protocol_file import list_shipped_protocols
from beamzero.errors import InputError
from beamzero.scripts.cli.options import parse_options

LEVELS = {"PTV_6600": CENTRE, "PTV_6000": LEFT, "PTV_5400": RIGHT}
USER_PROTOCOL = (
    "fractions: 20\nstructures:\n  PTV: {role: target, prescription_gy: 60, goals: [{metric: D95, at_least: 57}]}"
)


def build_plan_fields(*doses, fractions=None):
    """Return the `Case` fields of an RTPLAN with `doses`, each the arguments of a `PlanDose`, in `fractions`."""
    return {"plan_doses": tuple(PlanDose(*dose) for dose in doses), "plan_fractions": fractions}


@pytest.mark.parametrize(
    ("rods", "fields", "options", "doses_gy", "fractions", "source"),
    [
        ({"PTV": CENTRE} | PELVIS, {}, {}, [68], 34, "shipped protocol"),
        ({"PTV": CENTRE} | PELVIS, {}, {"fractions": 20}, [60], 20, "shipped protocol"),
        ({"PTV": CENTRE} | PELVIS, {}, {"prescription": "3625 cGy"}, [36.25], 5, "option"),
        ({"PTV": CENTRE} | PELVIS, build_plan_fields((36.25, "PTV"), fractions=5), {}, [36.25], 5, "RTPLAN"),
        ({"PTV": CENTRE} | PELVIS, build_plan_fields((46,), fractions=23), {}, [46], 23, "RTPLAN"),
        ({"PTV": CENTRE, "CTV": (0, 0, 12)} | PELVIS, build_plan_fields((78, "CTV")), {}, [78], 39, "RTPLAN"),
        (
            {"PTV60": CENTRE} | PELVIS,
            build_plan_fields((78,), fractions=39),
            {"prescription": 74, "fractions": 37},
            [74],
            37,
            "option",
        ),
        ({"PTV 30x2Gy": (50, 0, 14)} | CHEST, {}, {}, [60], 30, "target's name"),
        ({"PTV_T12": (0, 50, 10)} | CHEST, {}, {"prescription": 8, "fractions": 1}, [8], 1, "option"),
        ({"PTV": (50, 0, 14)} | CHEST, {}, {"protocol": "lung"}, [60], 30, "shipped protocol"),
        (LEVELS | NECK, {}, {}, [66, 60, 54], 33, "target's name"),
        (LEVELS | NECK, build_plan_fields((66,), fractions=30), {}, [66, 60, 54], 30, "RTPLAN"),
        (LEVELS | NECK, {}, {"prescription": 70}, [70, 60, 54], 35, "option"),
        (LEVELS | NECK, {}, {"structures": {"PTV70": "PTV_5400"}}, [66, 60, 54], 33, "target's name"),
        (LEVELS | NECK, {}, {"prescription": {"ptv 6000": 0}}, [66, 54], 33, "target's name"),
        (
            LEVELS | NECK | {"PTV50": (0, -50, 10), "PTV_total": [CENTRE, LEFT, RIGHT]},
            {},
            {},
            [66, 60, 54, 50],
            33,
            "target's name",
        ),
        ({"PTV70_L": LEFT, "PTV70_R": RIGHT} | NECK, {}, {}, [70, 70], 35, "target's name"),
        ({"PTV_boost": CENTRE, "PTV56": LEFT} | NECK, {}, {}, [70, 56], 35, "shipped protocol"),
        ({"PTV_High": CENTRE, "PTV_Low": LEFT} | PELVIS, {}, {}, [68, 56], 34, "shipped protocol"),
        ({"PTV70": CENTRE, "CTV_5600": LEFT, "CTV70": (0, 0, 12)} | NECK, {}, {}, [70, 56], 35, "target's name"),
        ({"PTV70": CENTRE, "PTV63": LEFT} | NECK, {}, {"structures": {"PTV63": ""}}, [70], 35, "target's name"),
        ({"PTV": LEFT, "Boost": CENTRE} | PELVIS, {}, {"structures": {"PTV": "Boost"}}, [68], 34, "shipped protocol"),
        ({"Tumour": CENTRE}, {}, {"prescription": {"Tumour": 50}}, [50], 25, "option"),
    ],
)
def test_the_dose_comes_from_the_best_source(rods, fields, options, doses_gy, fractions, source):
    patient = prepare_rod_patient(make_rod_case(rods, **fields), **options)
    assert list(patient.intent.doses_gy.values()) == doses_gy == sorted(patient.targets.values(), reverse=True)
    assert (patient.protocol.fractions, next(iter(patient.intent.dose_sources.values()))) == (fractions, source)
    assert {patient.matched[name]: dose for name, dose in patient.targets.items()} == patient.intent.doses_gy


@pytest.mark.parametrize(
    ("rods", "fields", "options", "message"),
    [
        (
            {"PTV60": CENTRE} | PELVIS,
            build_plan_fields((78, "PTV60")),
            {},
            "60 Gy in the target's name and 78 Gy in the RTPLAN",
        ),
        (LEVELS | NECK, build_plan_fields((70,)), {}, "66 Gy in the target's name and 70 Gy in the RTPLAN"),
        (
            {"PTV60_20fx": CENTRE} | PELVIS,
            build_plan_fields((60,), fractions=30),
            {},
            "20 in the target's name and 30 in the RTPLAN",
        ),
        ({"PTV": CENTRE, "Uterus": (0, 0, 12)} | PELVIS, {}, {}, "nothing gives the dose of 'PTV'"),
        ({"PTV": CENTRE} | PELVIS, {}, {"fractions": 7}, "nothing gives the dose"),
        ({"PTV": CENTRE} | PELVIS, build_plan_fields((46,), (78,)), {}, "78 and 46 Gy, but does not say"),
        ({"PTV_T12": (0, 50, 10)} | CHEST, {}, {}, "nothing gives the dose"),
        ({"PTV a": LEFT, "PTV (#3)": RIGHT} | NECK, {}, {}, r"nothing gives the dose of 'PTV a', 'PTV \(#3\)'"),
        ({"PTV a": LEFT, "PTV b": RIGHT} | NECK, {}, {"prescription": 60}, "one dose, but there are several"),
        (LEVELS | NECK, {}, {"prescription": 50}, "one dose, but there are several"),
        (LEVELS | NECK | {"PTV_boost": (0, 0, 8)}, {}, {"fractions": 30}, "nothing gives the dose of 'PTV_boost'"),
        (
            {"PTV_High": CENTRE, "PTV_Low": LEFT} | PELVIS,
            {},
            {"prescription": 60},
            "nothing gives the dose of 'PTV_Low'",
        ),
        ({"PTV70": CENTRE, "PTV63": None} | NECK, {}, {}, "'PTV63' is empty"),
    ],
)
def test_an_ambiguous_dose_is_refused_with_a_remedy_that_works(rods, fields, options, message):
    case = make_rod_case(rods, **fields)
    with pytest.raises(InputError, match=message) as error:
        prepare_rod_patient(case, **options)
    remedy = re.sub(r"\bN\b", "30", str(error.value).rpartition(" with ")[2].replace("GY", "72"))
    remedy_options = {key: value for key, value in vars(parse_options(Options, shlex.split(remedy))).items() if value}
    patient = prepare_rod_patient(case, **options | remedy_options)
    assert set(patient.intent.doses_gy) == {name for name, shape in rods.items() if name.startswith("PTV") and shape}


@pytest.mark.parametrize("dose", [6000, 0, -5, float("nan"), "much", True, [60], {"PTV9": 60}])
def test_an_impossible_prescription_is_refused(dose):
    with pytest.raises(InputError, match="prescription"):
        prepare_rod_patient(make_rod_case({"PTV": CENTRE} | PELVIS), prescription=dose)


def test_declared_targets_whose_names_state_no_type():
    rods = {"Breast": (50, -40, 34), "Tumor Bed": (50, -40, 10), "Borders": (0, -80, 5), "Heart": (0, 0, 20)}
    case = make_rod_case(rods, dict.fromkeys(["Breast", "Tumor Bed", "Borders"], "target"))
    assert prepare_rod_patient(case, prescription=40.05).intent.doses_gy == {"Breast": 40.05}
    with pytest.raises(InputError, match="nothing gives the dose of 'Boost'"):
        prepare_rod_patient(make_rod_case({"PTV_7000": LEFT, "Boost": CENTRE} | NECK, {"Boost": "ptv"}))


def test_no_dose_level_is_ever_dropped():
    rng = np.random.default_rng(0)
    for _ in range(12):
        doses = rng.choice(np.arange(30, 79), rng.integers(1, 7), replace=False).tolist()
        forms = ["PTV{}", "PTV_{}00", "PTV {} Gy"]
        names = {rng.choice(forms).format(dose): dose for dose in doses}
        rods = {name: (-60 + 24 * index, 0, 10) for index, name in enumerate(names)}
        patient = prepare_rod_patient(make_rod_case(rods | [NECK, PELVIS, {}][rng.integers(3)]))
        assert patient.intent.doses_gy == names
        for name, dose_gy in patient.targets.items():
            coverage = next(goal for goal in patient.protocol.structures[name].goals if goal.wants_dose)
            assert 0.95 * dose_gy - 1e-6 <= coverage.limit <= dose_gy + 1e-6


def test_the_protocol_file_overrides_the_case_with_a_note(tmp_path):
    case = make_rod_case(
        {"PTV_7800": CENTRE, "PTV_4500": LEFT} | PELVIS, **build_plan_fields((78, "PTV_7800"), fractions=39)
    )
    protocol_path = write_protocol_file(tmp_path, USER_PROTOCOL)
    with pytest.raises(InputError, match=r"structures={PTV:'PTV_7800'}"):
        prepare_rod_patient(case, protocol=protocol_path)
    patient = prepare_rod_patient(case, protocol=protocol_path, structures={"PTV": "PTV_7800"})
    assert (patient.intent.doses_gy, patient.intent.fractions) == ({"PTV_7800": 60, "PTV_4500": 45}, 20)
    notes = " ".join(patient.notes)
    assert "78 Gy in the RTPLAN" in notes and "the RTPLAN has 39" in notes and "does not list PTV_4500" in notes
    assert "Rectum" not in patient.matched
    patient = prepare_rod_patient(make_rod_case({"PTV": CENTRE}), protocol=protocol_path, prescription=30)
    assert list_goal_labels(patient)[:2] == ["PTV D95 ≥ 28.5 Gy", "PTV D0.03cc ≤ 34.5 Gy"]


def test_a_target_without_a_dose_in_the_file_gets_the_dose_of_the_case(tmp_path):
    protocol_path = write_protocol_file(
        tmp_path, "structures:\n  PTV: {role: target, goals: [{metric: D98, at_least: 95%}]}"
    )
    assert (
        list_goal_labels(prepare_rod_patient(make_rod_case({"PTV_5000": CENTRE}), protocol=protocol_path))[0]
        == "PTV D98 ≥ 47.5 Gy"
    )


def test_penalties_and_goals_follow_an_edited_prescription(tmp_path):
    case, text = make_rod_case({"PTV": CENTRE} | PELVIS), list_shipped_protocols()["prostate"].read_text()
    patient = prepare_rod_patient(
        case, protocol=write_protocol_file(tmp_path, text.replace("prescription_gy: 68", "prescription_gy: 34"))
    )
    assert [penalty.dose_gy for penalty in patient.protocol.structures["PTV"].penalties] == [34.5, 35]
    assert {"PTV D95 ≥ 34 Gy", "Rectum D0.03cc ≤ 37.4 Gy", "Rectum mean ≤ 45 Gy"} <= set(list_goal_labels(patient))
    with pytest.raises(InputError, match="written for another dose"):
        prepare_rod_patient(
            case,
            protocol=write_protocol_file(tmp_path, USER_PROTOCOL.replace("prescription_gy: 60", "prescription_gy: 40")),
        )


def test_a_missing_level_is_skipped_unless_it_may_mean_another_target():
    cohort_doses_gy = {"PTV70": 66, "PTV63": 60, "PTV56": 54}
    patient = prepare_rod_patient(make_rod_case({"PTV70": CENTRE, "PTV56": LEFT} | NECK), prescription=cohort_doses_gy)
    assert patient.intent.doses_gy == {"PTV70": 66, "PTV56": 54}
    assert any("has no PTV63" in note for note in patient.notes)
    for rods, doses in (({"PTV50": RIGHT}, cohort_doses_gy), ({}, cohort_doses_gy | {"PTV65": 60})):
        with pytest.raises(InputError, match="has no 'PTV6"):
            prepare_rod_patient(make_rod_case({"PTV70": CENTRE, "PTV56": LEFT} | rods | NECK), prescription=doses)
