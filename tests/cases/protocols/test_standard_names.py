"""TG-263's names and grammar, abbreviations, and limits within names."""

import csv

import pytest

from beamzero.cases.protocols.name_dose import parse_name_schedule
from beamzero.cases.protocols.names import NO_LIMIT, get_name_role, list_substituted_organs, parse_target_type

EXPECTED_ROLES = {
    "spinal_cord": "SpinalCord_Cerv|Thor_SpinalCord|Cord C1-C7|Sp. Cord|SpnlCrd|Cord max 45|Cord D0.03cc<45Gy|Cord_45Gy"
    "|Cord Dmax=45|Myelon max. 45 Gy|Rückenmark HWS|Moelle < 45|Médula máx 45|Midollo max45|SpinalCord^in MRI",
    "brainstem": "Pons|Brainstem_Core|Br. Stem|Brainstem_MRI|Tronc cér.|Hirnst.|BRAINSTEM<54",
    "optic_nerve_left": "OPTIC N. LT|Opt N L|N. opticus li|N. optique G|N. óptico izq|Nervo ott. sx"
    "|OpticNrv_L D max 54",
    "parotid_left": "Parotid_L<26Gy|Parotid L mean 26|Parotid_L D mean 26|Parotis li Dmean<26|Parotide G moy 26"
    "|Parótida izq media ≤ 26 Gy|Parot. Lt|Parotide sx media 25,5",
    "parotid_right": "Parotide D moy 26|Parotide D<26Gy|Parotid_R_2600cGy",
    "lung": "Lungs V20<30%|Lungs V20Gy 30%|Poumons V20 < 35",
    "temporal_lobe_left": "Lobe_Temporal_L|Temp Lobe L",
    "esophagus": "Esophagus_NAdj|S_Esophagus|Oesoph.",
    "bronchial_tree": "Bronchus_Main_L|Carina|07_Bronchus",
    "rib_right": "Rib01_R|R_Rib12",
    "glottis": "VocalCord_L",
    "lacrimal_left": "Glnd_Lacrimal_L",
    NO_LIMIT: "Bone_Temporal_L|L_Temporal_Bone|Musc_Temporal_R|Bone_Lacrimal|Cartlg_Thyroid|A_Femoral_L|Femur_Shaft_L"
    "|LN_Neck_IIA_L|VB_T07|Kidney_Hilum_L|Lung_LUL|Spermatic cord|Stoma|Ventricle_L|Skin_Perineum",
    "target": "PTVsb|PTVpar1|GTVvas|ICTV|PTV!_5400|PTVn2_CT1PT1_High|PTV_7000-05|PTV_7000^no bladder fill"
    "|PTV 70Gy in 35|PTV Prostate and SV|PTV_Rib07_L",
    "helper": "E-PTV_7000|E-PTV_Ev05_7000|PTV_7000_Eval|PTVeval|zPTV_7000|_PTV|PTV_7000^opt|Mandible_P-PTV"
    "|OpticNrv_L_03|Colon_PTV05|PTV and Rectum|Cord PRV max 50",
    None: "Brain_S|Spinal C|Lung V20|Heart_P|Cerv|max|Cord_Block|Test|Luft",
}


@pytest.mark.parametrize("role", EXPECTED_ROLES)
def test_names_have_their_role(role):
    names = EXPECTED_ROLES[role].split("|")
    assert {name: get_name_role(name) for name in names} == dict.fromkeys(names, role)


def test_every_standard_anatomical_name_has_one_meaning_and_side_in_both_word_orders(data):
    with (data / "names" / "tg263.csv").open(encoding="utf-8") as file:
        rows = [row for row in csv.DictReader(file) if row["primary_name"] != "Boost"]
    assert len(rows) > 700
    for row in rows:
        name, reverse_name = row["primary_name"].strip(), row["reverse_name"].strip()
        role = get_name_role(name)
        assert role and (role, list_substituted_organs(name)) == (
            get_name_role(reverse_name),
            list_substituted_organs(reverse_name),
        ), name
        assert (role == "target") == (row["target_type"] == "Target"), name
        assert role.endswith("_left") <= name.endswith("_L") and role.endswith("_right") <= name.endswith("_R"), name
        if "PRV" in name:
            assert list_substituted_organs(name), name
        if row["category"] in ("Muscle", "Cartilage", "Valve", "Sinus", "Lymph Node"):
            assert role in (NO_LIMIT, "pharynx", "lymph_nodes", "spleen"), name


def test_prvs_substitute_under_abbreviations_and_limits():
    assert list_substituted_organs("Cord PRV max 50") == ["spinal_cord"]
    assert (
        list_substituted_organs("OPTIC N. LT PRV") == list_substituted_organs("OpticNrv_L_03") == ["optic_nerve_left"]
    )


def test_internal_volumes_have_the_type_of_their_source():
    assert [parse_target_type(name) for name in ("IGTV", "ICTVp", "ITV", "PTVsb")] == ["gtv", "ctv", "itv", "ptv"]


@pytest.mark.parametrize(
    ("names", "expected_schedule"),
    [
        ("PTV_Liver_2000x3|PTV_Liver_20Gyx3|PTV_2000x3-05|PTV_2000x3^Dr 50", (60, 3)),
        ("PTV_0800x1|PTV_800x1", (8, 1)),
        ("PTV_0800", (8, None)),
        ("PTV_2400x3|PTV_24Gyx3", (None, 3)),  # 24 Gy or 72 Gy
        ("PTV_7000-15|PTV_7000-25|PTV-70|PTV70-05|PTVp1_CT1PT1_7000|PTV_7000^v25|PTV^70Gy", (70, None)),
        ("PTV70 D95>66.5|PTV_70 max 75|PTV70 V95%>=98%|PTV_70_3mm|PTV_Ev15_7000", (70, None)),
        ("PTV-15|PTV-05|PTV-20|PTV-15^A|PTV-15 (#3)|PTV_Mid01|PTV^Room 25", (None, None)),
        ("PTV-15Gy", (15, None)),
    ],
)
def test_target_names_state_their_schedule(names, expected_schedule):
    names = names.split("|")
    assert {name: parse_name_schedule(name) for name in names} == dict.fromkeys(names, expected_schedule)
