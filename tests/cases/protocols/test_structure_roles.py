"""Names in the context of their case: shared affixes, variants of targets, and several contours of one organ."""

import pytest
from rods import CENTRE, CHEST, LEFT, NECK, PELVIS, RIGHT, make_rod_case, prepare_rod_patient, write_protocol_file

from beamzero.cases.protocols.matching import is_recognised
from beamzero.cases.protocols.structure_roles import get_role

LUNG_TARGET = {"PTV_6000": (50, 0, 14)}


def get_roles(rods):
    case = make_rod_case(rods)
    return [get_role(case, name) for name in rods]


def get_goals_by_structure(patient):
    return {name: patient.protocol.structures[key].goals for key, name in patient.matched.items()}


@pytest.mark.parametrize(
    "template",
    ["{}_P", "MIM_{}", "{} Dr Smith", "{}_20270110", "{}_50", "{}_EX", "z{}", "{}_old", "CT1_{}_v3", "{}_R", "A_{}"],
)
def test_an_affix_of_the_whole_structure_set_changes_no_role(template):
    rods = LUNG_TARGET | CHEST | {"BODY": (0, 0, 100), "Cord_PRV": (0, 70, 10), "Lungs-GTV": LEFT, "Mystery": RIGHT}
    assert get_roles({template.format(name): rod for name, rod in rods.items()}) == get_roles(rods)


@pytest.mark.parametrize("template", ["{}_P", "DL {}", "{}_opt"])
def test_an_affix_of_all_organs_changes_no_goal(template):
    organs = CHEST | {"Spleen": (0, -80, 8)}
    expected = prepare_rod_patient(make_rod_case(LUNG_TARGET | organs))
    renamed = {template.format(name): rod for name, rod in organs.items()}
    patient = prepare_rod_patient(make_rod_case(LUNG_TARGET | renamed | {"Heart": None}))
    assert patient.protocol.name == "lung" and patient.matched["SpinalCord"] == template.format("SpinalCord")
    assert list(get_goals_by_structure(patient).values()) == list(get_goals_by_structure(expected).values())


def test_a_shared_number_is_not_a_dose():
    case = make_rod_case({f"{name}_50": rod for name, rod in ({"PTV": CENTRE} | PELVIS).items()})
    assert prepare_rod_patient(case).intent.doses_gy == {"PTV_50": 68}


@pytest.mark.parametrize(
    ("names", "expected_roles"),
    [
        ("PTV Rectum Rectum_opt Bladder_opt", ["target", "rectum", "helper", "helper"]),
        ("PTV Cord_PRV Brainstem_PRV", ["target", "helper", "helper"]),
        ("PTV Rectum-PTV Bladder-PTV", ["target", "helper", "helper"]),
        ("PTV Heart Liver Heart_hot Liver_hot", ["target", "heart", "liver", None, None]),
        ("PTV Heart Liver_DL Cord_DL", ["target", "heart", "liver", "spinal_cord"]),
        ("PTV_L Lung_L Breast_L", ["target", "lung_left", "breast_left"]),
        (
            "PTV Lung_LUL Lung_LLL Lung_R Lung_RUL Lung_RLL",
            ["target", *["lung_left"] * 2, "lung_right", *["no_limit"] * 2],
        ),
    ],
)
def test_an_affix_that_distinguishes_structures_keeps_its_meaning(names, expected_roles):
    assert get_roles(dict.fromkeys(names.split(), CENTRE)) == expected_roles


def test_only_unknown_names_are_unrecognised():
    case = make_rod_case(
        dict.fromkeys(["PTV", "BODY", "Heart", "Bolus", "CouchSurface", "Markers", "Sacrum", "Xyz"], CENTRE)
    )
    assert [name for name in case.structures if not is_recognised(case, name)] == ["Xyz"]


@pytest.mark.parametrize(
    ("targets", "expected_doses_gy"),
    [
        ({"PTV_7000": CENTRE, "E-PTV_7000": (0, 0, 100)}, {"PTV_7000": 70}),
        ({"PTV70": CENTRE, "PTV_70_3mm": (0, 0, 24), "PTV+10": (0, 0, 30)}, {"PTV70": 70}),
        ({"PTV_High_7000": CENTRE, "PTV70+5mm": (0, 0, 25), "PTV_7000-05": (0, 0, 16)}, {"PTV_High_7000": 70}),
        ({"PTV70": CENTRE, "PTV56_5mm": (0, 0, 30)}, {"PTV70": 70, "PTV56_5mm": 56}),
        ({"PTV70_3mm": CENTRE, "CTV70": (0, 0, 16)}, {"PTV70_3mm": 70}),
        ({"PTV70_crop": CENTRE, "PTV70_opt": CENTRE}, {"PTV70_crop": 70}),
        ({"PTV70_Eval": CENTRE, "CTV70": (0, 0, 16)}, {"PTV70_Eval": 70}),
        ({"PTV70": CENTRE, "PTV_Eval": (0, 0, 16), "PTV63_Eval": None}, {"PTV70": 70}),
        ({"PTV70_Eval": (0, 0, 10), "PTV56": CENTRE, "PTV!_56": (0, 0, 18)}, {"PTV70_Eval": 70, "PTV56": 56}),
        ({"PTV70": LEFT, "PTV70_Eval": RIGHT}, {"PTV70": 70, "PTV70_Eval": 70}),
        ({"PTV70": LEFT, "PTV56": RIGHT, "PTV_Total_Eval": [LEFT, RIGHT]}, {"PTV70": 70, "PTV56": 56}),
    ],
)
def test_a_variant_is_planned_unless_it_repeats_a_target(targets, expected_doses_gy):
    assert prepare_rod_patient(make_rod_case(targets | NECK)).intent.doses_gy == expected_doses_gy


def test_a_chest_wall_drawn_only_for_evaluation_is_planned():
    case = make_rod_case({"CW_PTV_Eval": (55, -60, 16)} | CHEST, {"CW_PTV_Eval": "ptv"})
    patient = prepare_rod_patient(case, prescription=50, fractions=25)
    assert (patient.intent.doses_gy, patient.protocol.name) == ({"CW_PTV_Eval": 50}, "chest_wall")


@pytest.mark.parametrize(
    "names",
    [
        ("SpinalCord", "SpinalCord_Cerv"),
        ("SpinalCord_Thor", "SpinalCord_Cerv"),
        ("Cord max 45", "Myelon"),
        ("Cord (#3)", "Cord (#4)"),
    ],
)
@pytest.mark.parametrize("has_user_protocol", [False, True])
def test_every_contour_of_an_organ_gets_its_limit(tmp_path, names, has_user_protocol):
    text = "structures:\n  PTV70: {role: target}\n  SpinalCord: {goals: [{metric: D0.03cc, at_most: 45}]}"
    options = {"protocol": write_protocol_file(tmp_path, text)} if has_user_protocol else {}
    case = make_rod_case({"PTV70": CENTRE, "Parotid_L": LEFT, names[0]: (0, 60, 7), names[1]: (0, 40, 7)})
    goals = get_goals_by_structure(prepare_rod_patient(case, **options))
    assert goals[names[0]] == goals[names[1]] and goals[names[0]][0].limit == 45


def test_an_organ_that_is_left_out_has_no_goal_on_any_contour():
    case = make_rod_case({"PTV70": CENTRE, "SpinalCord_Cerv": (0, 40, 7)} | NECK)
    assert not any("Cord" in name for name in prepare_rod_patient(case, structures={"SpinalCord": ""}).matched.values())
