"""Site inference, and the organs and limits that a case gets."""

import numpy as np
import pytest
from rods import (
    CENTRE,
    CHEST,
    GRID,
    NECK,
    PELVIS,
    list_goal_labels,
    make_rod,
    make_rod_case,
    prepare_rod_patient,
    write_protocol_file,
)

from beamzero.cases.cohort import load_case
from beamzero.cases.protocols.adaptation.organs import find_generic_rule
from beamzero.cases.protocols.adaptation.sites import infer_site
from beamzero.cases.protocols.name_words import load_vocabulary
from beamzero.cases.protocols.protocol_file import list_shipped_protocols, load_protocol
from beamzero.errors import InputError

TARGET = "structures:\n  PTV: {role: target, prescription_gy: 60}\n"


@pytest.mark.parametrize(
    ("rods", "site"),
    [
        ({"PTV": CENTRE} | PELVIS, "prostate"),
        ({"PTV": CENTRE, "Uterus": (0, 0, 12)} | PELVIS, "gynaecological"),
        ({"PTV_Cervix": CENTRE} | PELVIS, "gynaecological"),
        ({"PTV": (0, 36, 24)} | PELVIS, None),  # a rectal cancer
        ({"PTV": CENTRE} | NECK, "head_and_neck"),
        ({"PTV70": CENTRE, "SpinalCord": (0, 60, 7)}, "head_and_neck"),
        ({"PTV60": CENTRE, "SpinalCord": (0, 60, 7)}, None),
        ({"PTV_7000": (50, 0, 14), "Larynx": (0, 30, 6)} | CHEST, "lung"),
        ({"PTV70": CENTRE} | CHEST, None),
        ({"PTV": CENTRE, "Oesophagus": (0, 0, 7)} | CHEST, "oesophagus"),
        ({"PTV": (-50, 0, 14), "Liver": (-50, 0, 40)} | CHEST, "liver"),
        ({"PTV": CENTRE, "Brain": (0, 0, 80), "Parotid_L": (85, 0, 8)}, "brain"),
        ({"PTV_Breast_L": (55, -60, 16)} | CHEST, "breast"),
        ({"PTV": CENTRE, "Rectum": (0, 36, 14), "Mandible": (0, -60, 10)}, None),
        ({"PTV70": CENTRE, "optRectum": (0, 36, 14)}, None),
    ],
)
def test_a_site_is_chosen_only_on_clear_evidence(rods, site):
    assert infer_site(make_rod_case(rods)) == site


@pytest.mark.parametrize(
    ("rods", "dose_gy", "fractions", "protocol"),
    [
        ({"PTV": CENTRE} | PELVIS, 78, 39, "prostate_conventional"),
        ({"PTV": CENTRE} | PELVIS, 60, 20, "prostate_moderate"),
        ({"PTV": CENTRE} | PELVIS, 40, 5, "prostate_sbrt"),
        ({"PTV": (50, 0, 14)} | CHEST, 54, 3, "lung_sbrt"),
        ({"PTV": (50, 0, 14)} | CHEST, 50, None, "lung"),
        ({"PTV": (-50, 0, 14), "Liver": (-50, 0, 40)}, 45, 3, "liver_sbrt"),
        ({"PTV": (-50, 0, 14), "Liver": (-50, 0, 40)}, 50, 25, "generic"),
        ({"PTV": (50, 0, 14)} | CHEST, 17, 2, "lung"),
        ({"PTV": (-50, 0, 14), "Liver": (-50, 0, 40)}, 8, 1, "generic"),
        ({"PTV_Breast": (55, -60, 16)} | CHEST, 26, 5, "breast_five_fractions"),
        ({"PTV": (0, 0, 8), "Brain": (0, 0, 80)}, 20, 1, "brain_srs"),
        ({"PTV": (0, 0, 8), "Brain": (0, 0, 80)}, 12, 1, "brain_srs"),
        ({"PTV": (0, 0, 20), "Brain": (0, 0, 80)}, 25, 5, "brain_srs"),
        ({"PTV": (0, 0, 8), "Brainstem": (0, 40, 10)}, 27, 3, "brain_srs"),
        ({"PTV": (0, 0, 8), "Brain": (0, 0, 80)}, 8, 1, "brain"),
        ({"PTV": (0, 0, 8), "Brain": (0, 0, 80)}, 20, None, "brain"),
        ({"PTV": (0, 0, 80), "Brain": (0, 0, 80)}, 20, 5, "brain"),
        ({"PTV": (0, 0, 80), "Brain": (0, 0, 80)}, 25, 5, "brain"),
        ({"PTV_ChestWall": (55, -60, 16)} | CHEST, 50, 25, "chest_wall"),
    ],
)
def test_the_protocol_suits_the_fractionation(rods, dose_gy, fractions, protocol):
    assert prepare_rod_patient(make_rod_case(rods), prescription=dose_gy, fractions=fractions).protocol.name == protocol


def test_limits_keep_their_biological_effect_in_fewer_fractions_and_never_rise():
    def get_cord_limit_gy(**options):
        rules = prepare_rod_patient(make_rod_case({"PTV": (50, 0, 14)} | CHEST), **options).protocol.structures
        return rules["SpinalCord"].goals[0].limit

    limit_gy = get_cord_limit_gy(prescription=45, fractions=15)
    assert limit_gy * (1 + limit_gy / 15 / 2) == pytest.approx(48 * (1 + 48 / 30 / 2), rel=0.005)
    assert (get_cord_limit_gy(prescription=60, fractions=8), get_cord_limit_gy(prescription=66, fractions=33)) == (
        30,
        48,
    )


@pytest.mark.parametrize("name", list_shipped_protocols())
@pytest.mark.parametrize("family", ["penalty", "linear", "least_squares"])
def test_every_shipped_protocol_adapts_and_spares_an_organ_that_it_does_not_list(name, family):
    case = make_rod_case({"PTV": CENTRE, "Spleen": (60, 0, 14), "Mystery": (-60, 0, 14)})
    patient = prepare_rod_patient(case, family, protocol=name, prescription=50, fractions=25)
    assert "Spleen mean ≤ 10 Gy" in list_goal_labels(patient) and "Mystery" not in patient.used
    assert patient.protocol.has_weighted_goals == (family == "penalty")


def test_every_recognised_organ_has_a_limit_unless_it_is_always_treated():
    vocabulary = load_vocabulary()
    lacking = [organ for organ in (*vocabulary["single"], *vocabulary["paired"]) if not find_generic_rule(organ)]
    assert lacking == ["prostate_bed", "lymph_nodes"]


@pytest.mark.parametrize("name", ["SpinalCanal", "SpinalCord_PRV", "Cord+3mm"])
def test_a_prv_or_canal_substitutes_for_a_missing_cord_only(name):
    rods = {"PTV70": CENTRE, name: (0, 60, 10)} | NECK
    assert prepare_rod_patient(make_rod_case(rods)).matched["SpinalCord"] == "SpinalCord"
    patient = prepare_rod_patient(make_rod_case(rods | {"SpinalCord": None}))
    assert patient.matched["SpinalCord"] == name and patient.protocol.structures["SpinalCord"].goals[0].weight


def test_unlisted_organs_are_added_pooled_or_omitted():
    rods = {"PTV70": CENTRE, "Chiasm_PRV": (0, -40, 6), "Lung_L": (58, 50, 14), "Lung_R": (-58, 50, 14)} | NECK
    patient = prepare_rod_patient(make_rod_case(rods | {"X": (0, -70, 8)}), structures={"Thyroid": "X"})
    assert {"Chiasm_PRV D0.03cc ≤ 54 Gy", "Lungs V20 ≤ 30 %", "Thyroid mean ≤ 45 Gy"} <= set(list_goal_labels(patient))
    assert patient.matched["Lungs"] == "Lung_L + Lung_R"
    assert "Lungs" not in prepare_rod_patient(make_rod_case(rods), structures={"Lungs": ""}).matched


def test_the_treated_breast_is_not_spared_and_the_near_lung_is_found():
    rods = {"PTV": (-55, -60, 14), "Breast_R": (-55, -60, 16), "Breast_L": (55, -60, 16)} | CHEST
    patient = prepare_rod_patient(make_rod_case(rods), prescription=40.05, fractions=15)
    assert patient.matched["Lung_Ipsilateral"] == "Lung_R" and {"Lung_L", "Breast_L"} <= patient.used
    assert "Breast_R" not in patient.used


def test_the_benchmarks_stay_as_written_on_their_cohorts(data, openkbp):
    cases = {"synthetic:3": "prostate", data / "cort" / "prostate": "prostate", openkbp / "pt_201": "head_and_neck"}
    for source, name in cases.items():
        protocol = prepare_rod_patient(load_case(source)).protocol
        # An organ's default NTCP model is only reported, and is no part of J.
        rules = {key: rule.model_copy(update={"ntcp": None}) for key, rule in protocol.structures.items()}
        assert protocol.model_copy(update={"structures": rules}) == load_protocol(name)


def test_at_another_dose_a_benchmarks_goals_drive_the_plan():
    patient = prepare_rod_patient(make_rod_case({"PTV": CENTRE} | PELVIS), prescription=46, fractions=23)
    assert patient.protocol.structures["PTV"].goal_driven and "PTV D2 ≤ 50.6 Gy" in list_goal_labels(patient)


def test_the_real_patients_get_their_sites(data):
    cases = {"thorax/lung": ("lung", 30), "cort/liver": ("liver", 5), "dicom/breast": ("breast", 15)}
    for directory, (site, fractions) in cases.items():
        assert (
            prepare_rod_patient(load_case(data / directory), prescription=45, fractions=fractions).intent.site == site
        )


def test_derived_structures_are_the_right_voxels(tmp_path):
    text = """structures:
      PTV: {role: target, prescription_gy: 60, union: CTV, margin_mm: 8 mm, minus: Cord}
      Cord: {margin_mm: 4}
      Lungs: {union: [Lung_L, Lung_R, Lung_M], minus: [GTV]}
      Core: {union: Heart, margin_mm: -8}"""
    rods = {"CTV": (0, 52, 12), "GTVp": (50, 0, 10), "GTVn": (-50, 0, 8)} | CHEST
    patient = prepare_rod_patient(make_rod_case(rods), protocol=write_protocol_file(tmp_path, text))

    def expand_mask(mask, margin_mm):
        points, everywhere = GRID.compute_points_mm(np.flatnonzero(mask)), GRID.compute_points_mm(np.arange(mask.size))
        near = [(np.linalg.norm(everywhere - point, axis=1) <= margin_mm + 1) for point in points]
        return np.any(near, axis=0).reshape(mask.shape)

    cord = expand_mask(make_rod(0, 70, 7), 4)
    lungs = (make_rod(58, 0, 34) | make_rod(-58, 0, 34)) & ~make_rod(50, 0, 10) & ~make_rod(-50, 0, 8)
    for name, mask in {"PTV": expand_mask(make_rod(0, 52, 12), 8) & ~cord, "Cord": cord, "Lungs": lungs}.items():
        assert np.array_equal(patient.drawn[name], np.flatnonzero(mask))
    assert len(patient.drawn["Core"]) * GRID.voxel_cc == pytest.approx(np.pi * 14**2 * 20 / 1000, rel=0.15)
    assert "Lungs is derived without Lung_M, which is not drawn" in patient.notes


@pytest.mark.parametrize(
    ("rule", "family", "message"),
    [
        ("{max_dose_gy: 40}", "least_squares", "least squares cannot hold"),
        ("{linear: [{type: max_mean, bound_gy: 40}]}", "penalty", "only objective=linear holds"),
        ("{linear: [{type: max_mean}]}", "penalty", "only linear terms"),
        ("{penalties: [{type: mean}]}", "linear", "no linear terms"),
        ("{linear: [{type: ramp, alpha: 0.2}]}", "linear", "ramp term with alpha"),
        ("{weight: 3}", "penalty", "no goal or penalty for it to weigh"),
        ("{union: Wall}\n  Wall: {union: Rectum}", "penalty", "from itself"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(tmp_path, rule, family, message):
    with pytest.raises(InputError, match=message):
        prepare_rod_patient(
            make_rod_case({"PTV": CENTRE} | PELVIS),
            family,
            protocol=write_protocol_file(tmp_path, f"{TARGET}  Rectum: {rule}"),
        )
