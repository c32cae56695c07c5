"""Generated patients: their references, their anatomy against usual adult volumes, and their protocols."""

from functools import cache

import numpy as np
import pytest
from scipy import ndimage

from beamzero.cases.cohort import compute_fingerprint, get_case_name, list_cases, load_case
from beamzero.cases.protocols.adaptation.sites import get_protocol_site
from beamzero.cases.synthetic.phantom import Phantom, expand_mask
from beamzero.cases.synthetic.prostate import generate_benchmark_prostate
from beamzero.cases.synthetic.sites import GENERATORS
from beamzero.errors import InputError
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import choose_protocol, prepare_patient

# Of healthy adults, for organs that the site's scan holds whole.
VOLUMES_CC = {
    "brain": {"Brain": (1050, 1600), "Brainstem": (18, 36), "Eye_L": (5.5, 9), "Lens_R": (0.1, 0.35)},
    "head_and_neck": {"Parotid_L": (15, 45), "Parotid_R": (15, 45), "Bone_Mandible": (40, 100), "Larynx": (12, 50)},
    "lung": {"Lung_L": (1100, 2900), "Lung_R": (1300, 3300), "Heart": (450, 950), "Esophagus": (20, 60)},
    "lung_sbrt": {"Trachea": (18, 50), "GTV": (1, 50)},
    "oesophagus": {"Liver": (1100, 2100), "SpinalCord": (25, 70)},
    "breast": {"Heart": (450, 950)},
    "liver": {"Liver": (1100, 2100), "Kidney_L": (110, 230), "Stomach": (150, 600), "Duodenum": (40, 120)},
    "prostate": {"Rectum": (40, 130), "Bladder": (70, 450), "Femur_Head_L": (35, 80), "PenileBulb": (2, 10)},
    "gynaecological": {"Bladder": (70, 450), "Bag_Bowel": (800, 2500)},
}


@cache
def load_patients(site):
    return [load_case(source) for source in list_cases(f"synthetic:{site}", 3, "train")]


@pytest.mark.parametrize("site", GENERATORS)
def test_organs_have_adult_volumes_and_lie_on_the_correct_side(site):
    for name, (min_cc, max_cc) in VOLUMES_CC[site].items():
        assert min_cc < np.median([case.structures[name].volume_cc for case in load_patients(site)]) < max_cc, name
    for case in load_patients(site):
        assert not case.body[[0, -1]].any() and not case.body[:, [0, -1]].any()
        assert (case.hu[~case.body] == -1000).all()
        assert case.hu[case.body].min() < -650 and case.hu.max() > 500
        for name, structure in case.structures.items():
            assert case.body.reshape(-1)[structure.voxels].all()
            if name.endswith(("_L", "_R")):
                assert (structure.centroid_mm[0] > 0) == name.endswith("_L"), name


@pytest.mark.parametrize("site", GENERATORS)
def test_a_patient_gets_the_protocol_of_its_site_and_every_organ_is_used(site):
    for case in load_patients(site):
        patient = prepare_patient(case, choose_protocol(case, PlanConfig()), PlanConfig())
        assert get_protocol_site(patient.protocol.name) == site.removesuffix("_sbrt")
        assert patient.protocol.name.endswith("sbrt") == (patient.protocol.fractions == 5)
        assert set(case.structures) - patient.used <= {"Body", "GTV"}
        assert not patient.notes


def test_a_reference_always_gives_the_same_patient():
    first, other, _ = load_patients("prostate")
    again = load_case("synthetic:prostate:0")
    assert again.synthetic and again.grid == first.grid != other.grid and np.array_equal(again.hu, first.hu)
    assert all(np.array_equal(again.structures[name].voxels, s.voxels) for name, s in first.structures.items())


def test_cohorts_are_disjoint_and_the_mixed_one_takes_the_sites_in_turn():
    cohorts = [list_cases("synthetic:mixed", 18, cohort) for cohort in ("train", "validation", "test")]
    assert len({source for cohort in cohorts for source in cohort}) == 54
    assert all(sorted(source.split(":")[1] for source in cohort) == sorted([*GENERATORS] * 2) for cohort in cohorts)
    assert list_cases("synthetic:lung:3", 5, "test") == ["synthetic:lung:3"]
    assert get_case_name("synthetic:lung") == get_case_name(list_cases("synthetic:lung", None, "test")[0])
    assert (
        compute_fingerprint(load_case("synthetic:mixed:7"))
        == get_case_name("synthetic:mixed:7")
        == "synthetic_prostate_7"
    )


@pytest.mark.parametrize("invalid", ["lungs", "head-and-neck", "lung:-1", "3:lung", ""])
def test_the_error_for_an_invalid_reference_lists_the_sites(invalid):
    with pytest.raises(InputError, match="from brain, head_and_neck"):
        load_case(f"synthetic:{invalid}")
    with pytest.raises(InputError, match="from brain, head_and_neck"):
        list_cases(f"synthetic:{invalid}", None, "train")


def test_without_a_site_a_reference_is_to_the_benchmark_prostate():
    assert list_cases("synthetic", 2, "validation") == ["synthetic:1000000", "synthetic:1000001"]
    assert np.array_equal(load_case("synthetic").hu, generate_benchmark_prostate(2_000_000).hu)
    assert compute_fingerprint(load_case("synthetic:7")) == get_case_name("synthetic:7") == "synthetic_7"


def test_shapes_have_their_analytic_volumes():
    phantom = Phantom(np.random.default_rng(0), [(-60, 60)] * 3, 2.0, 0.0)
    shapes = {
        4 / 3 * np.pi * 40 * 30 * 20: phantom.build_ellipsoid((10, -5, 0), (40, 30, 20)),
        np.pi * 15**2 * (70 + 4 / 3 * 15): phantom.build_tube([(-10, -15, -30), (10, 15, 30)], 15),
        np.pi * 100 * (30**2 + 30 * 10 + 10**2) / 3: phantom.build_column([(-50, 0, 0, 30, 30), (50, 20, 0, 10, 10)]),
    }
    for volume_mm3, mask in shapes.items():
        assert mask.sum() * phantom.grid.voxel_cc * 1000 == pytest.approx(volume_mm3, rel=0.03)
    assert not phantom.build_ellipsoid((0, 0, 500), 10).any()
    spacing_mm = phantom.grid.spacing_mm
    assert np.array_equal(expand_mask(mask, 7.3, spacing_mm), ndimage.distance_transform_edt(~mask, spacing_mm) <= 7.3)
