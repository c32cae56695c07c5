"""Organ limits by number of fractions, against published values and hand calculations."""

import pytest
from rods import CENTRE, CHEST, NECK, PELVIS, list_goal_labels, make_rod_case, prepare_rod_patient

from beamzero.cases.protocols.adaptation.fractionation import Course
from beamzero.cases.protocols.adaptation.tolerance import get_tolerance_goals
from beamzero.cases.protocols.protocol_file import list_shipped_protocols

# TG-101's maxima in Gy for 1, 3 and 5 fractions.
PUBLISHED_MAXIMA_GY = {
    "OpticNerve_L": (10, 17.4, 25),
    "Chiasm": (10, 17.4, 25),
    "Cochlea_R": (9, 17.1, 25),
    "Brainstem": (15, 23.1, 31),
    "SpinalCord": (14, 21.9, 30),
    "CaudaEquina": (16, 24, 32),
    "BrachialPlexus_L": (17.5, 24, 30.5),
    "Oesophagus": (15.4, 25.2, 35),
    "Heart": (22, 30, 38),
    "Aorta": (37, 45, 53),
    "Trachea": (20.2, 30, 40),
    "Rib": (30, 36.9, 43),
    "Stomach": (12.4, 22.2, 32),
    "Duodenum": (12.4, 22.2, 32),
    "SmallBowel": (15.4, 25.2, 35),
    "Colon": (18.4, 28.2, 38),
    "Rectum": (18.4, 28.2, 38),
    "Bladder": (18.4, 28.2, 38),
}
ALL_ORGANS = {"PTV": CENTRE} | {name: (8 * index - 70, 50, 5) for index, name in enumerate(PUBLISHED_MAXIMA_GY)}
LUNG_TUMOUR = {"PTV": (50, 0, 14), "Esophagus": (0, 40, 8)} | CHEST


def get_maxima_gy(patient):
    """Return the lowest point maximum of each structure, by the case's name."""
    return {
        name: min(goal.limit for goal in goals)
        for key, name in patient.matched.items()
        if (goals := [goal for goal in patient.protocol.structures[key].goals if goal.parsed.is_point_maximum])
    }


@pytest.mark.parametrize("protocol", list_shipped_protocols())
def test_no_maximum_exceeds_the_published_one_in_any_protocol(protocol):
    case = make_rod_case(ALL_ORGANS)
    for column, (dose_gy, fraction_count) in enumerate([(35, 1), (54, 3), (60, 5)]):
        maxima_gy = get_maxima_gy(
            prepare_rod_patient(case, protocol=protocol, prescription=dose_gy, fractions=fraction_count)
        )
        for name, published_gy in PUBLISHED_MAXIMA_GY.items():
            assert maxima_gy[name] <= published_gy[column], name
            assert protocol != "generic" or maxima_gy[name] == published_gy[column], name


@pytest.mark.parametrize(
    ("organ", "nccn_gy"),
    [("spinal_cord", 26), ("esophagus", 30), ("brachial_plexus", 27.2), ("heart", 34), ("stomach", 27.2)],
)
def test_interpolation_reproduces_the_nccn_column_for_four_fractions(organ, nccn_gy):
    assert get_tolerance_goals(organ, 100, Course(48, 4, True))[0].limit == pytest.approx(nccn_gy, abs=0.11)


def test_lung_limits_by_fraction_count():
    def get_heart_limit_gy(dose_gy, fraction_count):
        return get_maxima_gy(
            prepare_rod_patient(make_rod_case(LUNG_TUMOUR), prescription=dose_gy, fractions=fraction_count)
        )["Heart"]

    assert [get_heart_limit_gy(*course) for course in [(54, 3), (50, 5), (60, 8), (20, 1)]] == [30, 38, 44, 21]
    limit_gy = get_heart_limit_gy(60, 15)
    assert limit_gy * (1 + limit_gy / 15 / 3) == pytest.approx(44 * (1 + 44 / 8 / 3), rel=0.005)


def test_volume_limits_and_the_source_are_shown():
    patient = prepare_rod_patient(make_rod_case(LUNG_TUMOUR), prescription=54, fractions=3)
    expected = {"SpinalCord D0.35cc ≤ 18 Gy", "Esophagus D5cc ≤ 17.7 Gy", "Heart D15cc ≤ 24 Gy", "Lungs mean ≤ 8 Gy"}
    assert expected <= set(list_goal_labels(patient)) and "TG-101" in patient.intent.format_lines()[-1]
    assert not prepare_rod_patient(make_rod_case(LUNG_TUMOUR), prescription=60, fractions=30).intent.limits_source


def test_a_stricter_site_limit_is_retained():
    rods = {"PTV": (-50, 0, 14), "Liver": (-50, 0, 40), "SpinalCord": (0, 70, 7), "Esophagus": (0, 40, 8)}
    maxima_gy = get_maxima_gy(prepare_rod_patient(make_rod_case(rods), prescription=50, fractions=5))
    assert (maxima_gy["SpinalCord"], maxima_gy["Esophagus"]) == (25, 35)


def test_a_five_fraction_breast_has_no_hot_centre():
    patient = prepare_rod_patient(make_rod_case({"PTV_Breast": (55, -60, 16)} | CHEST), prescription=26, fractions=5)
    expected = {"V107% ≤ 2 %", "D0.03cc ≤ 28.6 Gy", "V8 ≤ 15 %", "mean ≤ 2.1 Gy"}
    assert (
        expected <= {label.split(" ", 1)[1] for label in list_goal_labels(patient)}
        and not patient.intent.is_stereotactic
    )


@pytest.mark.parametrize(
    ("rods", "dose_gy", "fraction_count", "hot_percent"),
    [
        ({"PTV": (0, 50, 12), "SpinalCord": (0, 70, 7)}, 24, 2, 125),
        ({"PTV": (0, 50, 12), "SpinalCord": (0, 70, 7)}, 8, 1, 110),
        ({"PTV": (0, 36, 24)} | PELVIS, 25, 5, 110),
        ({"PTV": (0, -10, 50), "SpinalCord": (0, 70, 7)}, 36, 6, 110),
        ({"PTV": CENTRE} | NECK, 40, 5, 125),
    ],
)
def test_a_hot_centre_requires_stereotactic_intent(rods, dose_gy, fraction_count, hot_percent):
    patient = prepare_rod_patient(make_rod_case(rods), prescription=dose_gy, fractions=fraction_count)
    assert f"PTV D2 ≤ {dose_gy * hot_percent / 100:g} Gy" in list_goal_labels(patient)


@pytest.mark.parametrize(("dose_gy", "fraction_count"), [(48, 6), (50, 10), (60, 20)])
@pytest.mark.parametrize("protocol", ["brain_srs", "lung", "prostate"])
def test_every_serial_organ_has_a_maximum_in_large_fractions(protocol, dose_gy, fraction_count):
    patient = prepare_rod_patient(
        make_rod_case(ALL_ORGANS), protocol=protocol, prescription=dose_gy, fractions=fraction_count
    )
    assert get_maxima_gy(patient).keys() == ALL_ORGANS.keys()


def test_radiosurgery_organs_keep_a_limit_in_a_conventional_course():
    patient = prepare_rod_patient(make_rod_case(ALL_ORGANS), protocol="brain_srs", prescription=54, fractions=30)
    assert get_maxima_gy(patient)["Brainstem"] == 54
