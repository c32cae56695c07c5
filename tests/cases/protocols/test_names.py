"""Tests the parsing of structure names, and their matching to a protocol's structures."""

import numpy as np
import pytest

from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.cases.protocols.matching import match_structures
from beamzero.cases.protocols.name_dose import parse_name_schedule
from beamzero.cases.protocols.names import get_name_role, list_substituted_organs
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.readers import read_case
from beamzero.errors import InputError

GRID = Grid((2, 2, 2), (3.0, 3.0, 3.0), (0.0, 0.0, 0.0))
ROLES = {
    "femoral_head_left": "Femoral Head Lt|FemurHead_L|Femur_Head_L|Lt_femoral_head|LFEMHEAD|Left Femoral Hea"
    "|Femoral Head Lef|Tête fémorale G|Hüftkopf links|femoral head (left)",
    "femoral_head_right": "Femoral Head RT|Rt_femoral_head|Femoral Head Rig|Right Femoral He|FemoralHeadR",
    "parotid_right": "RightParotid|Parotid_R|R Parotid Gland|Right Parotid Gl|Glnd_Parotid_R|PAROTIDE DROITE",
    "submandibular_left": "Glnd_Submand_L|Left Submandibul",
    "optic_nerve_left": "OpticNrv_L|Opt Nerve L|Lt Optic Nerve",
    "spinal_cord": "SpinalCord|spinal cord|CORD|Moelle épinière|SpinalCord^RTOG|Rückenmark",
    "esophagus": "Esophagus|Oesophagus|Œsophage",
    "mandible": "Bone_Mandible|mandible",
    "rectum": "RECTUM|OAR_Rectum|Rectum1|Rectum (#4)",
    "rectal_wall": "Rectum_Wall",
    "penile_bulb": "Penile_bulb|PenileBulb",
    "lung": "Lungs|Total Lung",
    "lung_left": "Lt Lung|Lung_L",
    "kidney_right": "Kidney_R",
    "body": "BODY|External|Outer Contour|Körper",
    "target": "PTV|ptv70|PTV_7000|CTV_High|GTVp|PTVn|Prostate PTV|PTV-Prostate|PTV_Rectum|OuterTarget|PTV-70",
    "helper": "optRectum|OPTBLADDER|Rectum_opt|z_ring|zRectum|_Rectum|Rectum-PTV|PTV-Rectum|Rectum in PTV"
    "|Lungs-GTV|PTV56-PTV70|PTV_eval|zPTV70|SpinalCord_PRV05|SpinalCord_05|Cord+3mm|CouchSurface|Body-PTV",
    None: "X1|Vessels - left|Core||Parotid_L_Sup|Zygoma",
}


def build_case(*drawn, empty=(), declared=()):
    """Return a case with the structures `drawn` and `empty`. Those in `declared` have the type `target`."""
    structures = {
        name: Structure.from_voxels(GRID, np.arange(int(name in drawn)), "target" if name in declared else None)
        for name in (*drawn, *empty)
    }
    return Case("pt", GRID, structures, np.ones(GRID.shape, dtype=bool))


def build_protocol(targets, organs):
    """Return a protocol with `targets`, each [dose in Gy, *aliases] by name, and the space-separated `organs`.

    Only the first target is required.
    """
    rules = {
        name: {"role": "target", "prescription_gy": dose_gy, "aliases": aliases, "required": index == 0}
        for index, (name, (dose_gy, *aliases)) in enumerate(targets.items())
    }
    rules |= {name: {} for name in organs.split()} | {"Ring": {"role": "ring"}}
    return Protocol.model_validate({"name": "test", "structures": rules})


NECK = build_protocol({"PTV70": [70], "PTV63": [63], "PTV56": [56]}, "SpinalCord Parotid_L Parotid_R Mandible")
PELVIS = build_protocol(
    {"PTV": [68, "PTV_68", "PTV_High", "PTV_Prostate_and_SV"], "PTV_Nodes": [56, "PTV_Low"]},
    "Rectum Bladder Femur_Head_L Femur_Head_R PenileBulb",
)


@pytest.mark.parametrize("role", ROLES)
def test_spellings_give_their_role(role):
    names = ROLES[role].split("|")
    assert {name: get_name_role(name) for name in names} == dict.fromkeys(names, role)


def test_a_declared_target_is_one_unless_it_is_a_helper():
    structure = build_case("a", declared=["a"]).structures["a"]
    assert (get_name_role("Breast", structure), get_name_role("PTV_opt", structure)) == ("target", "helper")


@pytest.mark.parametrize(
    ("names", "schedule"),
    [
        ("PTV_7000|PTV 70Gy|PTV70|ptv_700|PTV70_5mm|PTV_70_2024-03-01|PTV70+5|PTV_T12_70Gy|PTV2_70", (70, None)),
        ("PTV 35x2Gy|PTV 2Gy/70Gy|PTV 70Gy/2Gy|PTV_2Gyx35|PTV70_35fx|PTV_70/35|PTV 70Gy in 35|PTV_70_35", (70, 35)),
        ("PTV 35x200cGy|PTV 70Gy/35#|PTV_70Gyx35|PTV 2Gy 35fx|PTV_35x2|PTV 35 × 2,0 Gy", (70, 35)),
        ("PTV_5x7.25|PTV 36,25Gy/5|PTV_3625_5fx", (36.25, 5)),
        ("PTV_50_4|PTV504|PTV_5040|PTV 50,4 Gy|PTV_50p4|PTV_50_4Gy", (50.4, None)),
        ("PTV_36_25", (36.25, None)),
        ("PTV_50_25", (50, 25)),
        ("PTV_69.96", (69.96, None)),
        ("PTV_800cGy|PTV 8Gy|PTV_L3_8Gy", (8, None)),
        ("PTV|PTV2|PTV_15mm|PTV (#70)|PTV_T12|PTV_Th10-12|PTV_T11_12|PTV_12|PTV_2024|PTV+20|PTV_800", (None, None)),
        ("PTV_70_56|PTV 2Gy/fx|PTV_20240301|PTV_95%", (None, None)),
    ],
)
def test_doses_and_fractions_are_read_from_names(names, schedule):
    assert {name: parse_name_schedule(name) for name in names.split("|")} == dict.fromkeys(names.split("|"), schedule)


def test_prvs_and_canals_substitute_for_their_organ():
    cord = ["SpinalCord_PRV", "PRV_Cord", "CORDPRV", "Cord+3mm", "SpinalCord_05", "SpinalCanal", "SpinalCanal_PRV03"]
    assert all("spinal_cord" in list_substituted_organs(name) for name in cord)
    assert (list_substituted_organs("Lungs-GTV"), list_substituted_organs("OpticNrv_L_PRV")) == (
        ["lung"],
        ["optic_nerve_left"],
    )
    assert not any(map(list_substituted_organs, ["Rectum-PTV", "optRectum", "SpinalCord", "PTV_PRV", "z_ring"]))


def test_targets_match_by_dose_and_organs_by_identity_and_helpers_never():
    case = build_case("PTV 56Gy", "CTV_7000", "PTV_6996", "ptv63", "Cord_PRV", "Lt Parotid", "Ring", "_Mandible")
    expected = {"PTV70": "PTV_6996", "PTV63": "ptv63", "PTV56": "PTV 56Gy", "Parotid_L": "Lt Parotid"}
    assert list(match_structures(case, NECK).items()) == list(expected.items())


def test_the_closest_match_is_chosen_and_empty_structures_are_ignored():
    case = build_case("PTV_Prostate_and", "PTV_low", "Rectum", "Rektum", "Vessie", empty=["Bladder", "PTV"])
    expected = {"PTV": "PTV_Prostate_and", "PTV_Nodes": "PTV_low", "Rectum": "Rectum", "Bladder": "Vessie"}
    assert match_structures(case, PELVIS) == expected


def test_two_equally_good_organs_are_refused_with_the_choices_and_the_fix():
    with pytest.raises(
        InputError, match=r"Parotid_L could be any of 'L Parotid', 'Parotid Lt'.*structures={Parotid_L:"
    ):
        match_structures(build_case("PTV70", "L Parotid", "Parotid Lt"), NECK)


def test_one_structure_is_not_assigned_to_two_targets():
    with pytest.raises(InputError, match="'PTV_7000' could be Primary or Nodes"):
        match_structures(build_case("PTV_7000"), build_protocol({"Primary": [70], "Nodes": [70]}, ""))


def test_overrides_select_swap_and_exclude_structures():
    case = build_case("PTV70", "PTV56", "Cord_PRV", "Mandible", empty=["PTV63"])
    overrides = {"ptv70": "ptv56", "PTV63": "", "SpinalCord": "Cord_PRV", "Mandible": ""}
    assert match_structures(case, NECK, overrides) == {
        "PTV70": "PTV56",
        "PTV63": "",
        "SpinalCord": "Cord_PRV",
        "Mandible": "",
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"PTV71": "A"}, "no 'PTV71'; choose from 'PTV70'"),
        ({"PTV70": "C"}, "has no 'C'; choose from 'A'"),
        ({"PTV70": "B"}, "nothing drawn in 'B'"),
        ({"PTV70": "A", "PTV56": "A"}, "given for two"),
        ({"PTV70": ""}, "required"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        match_structures(build_case("A", empty=["B"]), NECK, overrides)


def test_the_public_samples_match_without_organ_aliases(data, openkbp):
    cort = match_structures(read_case(data / "cort" / "prostate"), PELVIS)
    assert list(cort.values()) == [
        "PTV_68", "PTV_56", "Rectum", "Bladder", "Lt_femoral_head", "Rt_femoral_head", "Penile_bulb",
    ]  # fmt: skip
    eclipse = match_structures(read_case(data / "dicom" / "eclipse_prostate_phantom"), PELVIS)
    assert list(eclipse.values()) == ["PTV", "Rectum", "Bladder", "Femoral Head Lt", "Femoral Head RT"]
    neck = match_structures(read_case(openkbp / "pt_201"), NECK)
    assert list(neck) == list(NECK.structures)[:-1] and neck["Parotid_L"] == "LeftParotid"
