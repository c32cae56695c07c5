"""Tests that tissue outside the body contour, bolus and density overrides attenuate, and that the couch does not."""

from dataclasses import replace

import numpy as np
import pytest
from phantoms import get_voxel_coordinates_mm, make_centred_grid

from beamzero.cases.geometry.body import fill_slices
from beamzero.cases.geometry.resample import RasterisedStructure
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.readers import read_case
from beamzero.cases.readers.assemble import assemble_case, crop_if_resampled
from beamzero.cases.readers.overrides import Override
from beamzero.cases.synthetic.augment import augment_anatomy
from beamzero.dose.artefacts import mask_artefact_angles
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.errors import InputError

GRID = make_centred_grid((130, 100, 21), 3.0)
X, Y, Z = get_voxel_coordinates_mm(GRID)
PROTOCOL = Protocol(
    name="phantom",
    structures={"PTV": {"role": "target", "prescription_gy": 60, "weight": 1}, "Tissue": {"role": "body", "weight": 1}},
    hu_to_density=((-1000, 0), (0, 0.9), (3000, 2)),  # no CT number gives the densities that are set below
)


def build_rod(x, y, radius, half_length=99):
    """Return the mask of a cylinder along z, centred at (`x`, `y`, 0). All lengths are in mm."""
    return (np.hypot(X - x, Y - y) < radius) & (abs(Z) < half_length)


TRUNK, PTV, ARMS = build_rod(0, 0, 100), build_rod(0, 0, 20, 16), build_rod(145, 60, 40) | build_rod(-139, 0, 40)


def build_ct(*parts):
    """Return the CT of a water trunk in air, overwritten by each (mask, HU) pair in `parts`."""
    hu = np.where(TRUNK, 0, -1000).astype(np.int16)
    for mask, value in parts:
        hu[mask] = value
    return hu


def build_case(hu, overrides=None, **masks):
    masks = {"BODY": TRUNK, "PTV": PTV} | masks
    placed = {
        name: RasterisedStructure(Structure.from_voxels(GRID, np.flatnonzero(mask))) for name, mask in masks.items()
    }
    return assemble_case("phantom", GRID, placed, hu, overrides=overrides)


def build_patient(hu, overrides=None, **masks):
    return Patient(build_case(hu, overrides, **masks), PROTOCOL)


def build_slab(top_mm, thickness_mm, width_mm):
    """Return the mask of a slab of `width_mm` along x that extends from y = `top_mm` by `thickness_mm`."""
    return (top_mm < Y) & (top_mm + thickness_mm > Y) & (abs(X) < width_mm / 2)


COUCHES = {
    "none": (build_slab(0, 0, 0), 0),
    "shell": (build_slab(99, 3, 380), 200),
    "dense": (build_slab(99, 20, 380), 600),
    "like water": (build_slab(99, 20, 380), 50),
    "narrow": (build_slab(99, 15, 160), 0),
    "apart": (build_slab(110, 30, 300), 100),
    "under a prone patient": (build_slab(-120, 21, 380), 50),
}


@pytest.mark.parametrize("couch", COUCHES)
def test_arms_join_the_body_and_the_couch_does_not(couch):
    case = build_case(build_ct((ARMS, 40), (build_rod(145, 60, 10), 900), COUCHES[couch]))
    hardware = COUCHES[couch][0] & ~TRUNK
    assert case.body[ARMS & ~hardware].all() and not case.body[hardware].any()
    assert case.body.sum() == pytest.approx((TRUNK | ARMS).sum(), rel=0.01)
    assert "outside BODY" in case.notes[0]


@pytest.mark.parametrize("couch", COUCHES)
def test_a_correct_contour_is_unchanged_despite_blur_and_a_mask(couch):
    blur, mask = build_rod(0, 0, 102) & ~TRUNK, build_rod(0, 0, 105) & ~build_rod(0, 0, 102) & (Y < 0)
    case = build_case(build_ct((blur, -150), (mask, 100), COUCHES[couch]))
    assert np.array_equal(case.body, TRUNK) and not case.notes


@pytest.mark.parametrize("drawn", [abs(Z) < 10, Z < 29, X < 10, Y < 70, Y > -85, build_rod(0, 0, 90)])
def test_a_truncated_contour_is_completed_with_its_lungs(drawn):
    patient = build_patient(build_ct((build_rod(50, 0, 30), -800), COUCHES["like water"]), BODY=TRUNK & drawn)
    assert np.count_nonzero(patient.case.body != TRUNK) < 0.005 * TRUNK.sum()
    assert np.array_equal(patient.drawn["PTV"], np.flatnonzero(PTV))


def test_a_ct_that_was_blanked_with_zeros_around_the_body_shows_no_tissue_there():
    assert np.array_equal(build_case(np.where(TRUNK, 30, 0)).body, TRUNK)


def test_the_real_lung_gains_only_the_arms_that_its_contour_drops(data):
    case = read_case(data / "thorax" / "lung")
    missed = case.body & ~fill_slices(case.grid.build_mask(case.structures["Patient"].voxels))
    assert not missed[:, :, :-6].any()
    assert case.body[:, :, -6:][abs(case.hu[:, :, -6:]) < 100].mean() > 0.99


@pytest.mark.parametrize("hu", [None, build_ct((build_rod(0, -85, 8), 700))])
@pytest.mark.parametrize(
    ("name", "declared", "density"), [("Bolus_5mm", None, 1), ("Wax", Override(0.8, "bolus"), 0.8)]
)
def test_bolus_attenuates_outside_the_patient_and_keeps_the_target_whole(hu, name, declared, density):
    target, bolus = build_rod(0, -88, 12, 16), build_rod(0, -100, 26)
    bare = build_patient(hu, PTV=target)
    covered = build_patient(hu, declared and {name: declared}, PTV=target, **{name: bolus})
    assert len(bare.drawn["PTV"]) < target.sum() == len(covered.drawn["PTV"])
    assert covered.density[bolus & ~TRUNK] == pytest.approx(density)
    assert np.array_equal(covered.density[TRUNK], bare.density[TRUNK])
    assert TRUNK.flat[covered.regions["Tissue"]].all() and name in covered.case.notes[-1]


def test_bolus_counts_inside_a_contour_drawn_around_it_and_across_a_seam():
    bolus, target = build_rod(0, 0, 108) & ~build_rod(0, 0, 101.5) & (Y < -60), build_rod(0, -88, 12, 16)
    for body in (TRUNK, TRUNK | (build_rod(0, 0, 108) & (Y < -60))):
        patient = build_patient(build_ct(), BODY=body, Bolus=bolus, PTV=target)
        assert patient.density[build_rod(0, 0, 108) & ~TRUNK & (Y < -80)] == pytest.approx(1)
        assert len(patient.drawn["PTV"]) == target.sum()


@pytest.mark.parametrize("template", ["{}_P", "AI_{}", "MIM_{}", "{}_opt", "{}_Patient1", "{}_Lesion1"])
def test_an_affix_of_the_structure_set_changes_no_density(template):
    masks = {
        "BODY": TRUNK,
        "PTV": PTV,
        "Lung_L": build_rod(55, 0, 30),
        "Heart": build_rod(-40, -40, 15),
        "Marker": build_rod(55, 0, 5),
    }
    masks |= {"Bolus": build_rod(0, -110, 15), "Couch": build_slab(110, 9, 300)}
    placed = {
        template.format(n): RasterisedStructure(Structure.from_voxels(GRID, np.flatnonzero(m)))
        for n, m in masks.items()
    }
    case = assemble_case("phantom", GRID, placed, None, overrides={template.format("Couch"): Override(0.7)})
    assert case.density_override[masks["Lung_L"]] == pytest.approx(0.26)
    assert case.bolus[masks["Bolus"] & ~TRUNK].all() and not case.body[masks["Couch"]].any()


@pytest.mark.parametrize("name", ["PTV_bolus", "Body+Bolus", "no bolus", "Skin under bolus", "Bolus_PTV"])
def test_a_name_that_only_mentions_bolus_is_not_a_bolus(name):
    assert np.array_equal(build_case(build_ct(), **{name: build_rod(0, -100, 26)}).body, TRUNK)


@pytest.mark.parametrize("hu", [None, build_ct((build_rod(60, 0, 20), -950))])
def test_overrides_are_exact_and_the_smaller_structure_takes_precedence(hu):
    masks = {
        "Clip": build_rod(60, 0, 6),
        "Gas": build_rod(60, 0, 20),
        "Block": build_rod(0, -125, 10),
        "Wire": build_rod(0, 120, 5),
    }
    masks["CouchSurface"], masks["Board"] = build_slab(130, 9, 300), build_slab(-145, 6, 300)
    densities = {"Clip": 4.5, "Gas": 1.0, "Block": 1.2, "Wire": 0.001, "CouchSurface": 0.7}
    overrides = {name: Override(value) for name, value in densities.items()} | {"Board": Override(1, "support")}
    patient = build_patient(hu, overrides, **masks)
    assert np.array_equal(patient.case.body, TRUNK | masks["Block"])
    assert not patient.density[~patient.case.body].any()
    for where, density in ((masks["Clip"], 4.5), (masks["Gas"] & ~masks["Clip"], 1), (masks["Block"], 1.2)):
        assert patient.density[where] == pytest.approx(density)
    assert np.array_equal(augment_anatomy(patient, np.random.default_rng(0)).density, patient.density)
    with pytest.raises(InputError, match="Gas has a density of -1000"):
        build_case(hu, {"Gas": Override(-1000)}, **masks)


def test_cropping_preserves_the_coordinates_of_bolus_and_overrides():
    case = build_case(build_ct(), {"Gas": Override(1.5)}, Gas=build_rod(60, 0, 20), Bolus=build_rod(0, -100, 26))
    cropped = crop_if_resampled(case, (np.arange(3.0),) * 3)
    assert cropped.grid.shape < GRID.shape
    for get_mask in (lambda c: c.bolus, lambda c: c.density_override == 1.5):
        before, after = (c.grid.compute_points_mm(np.flatnonzero(get_mask(c))) for c in (case, cropped))
        assert after == pytest.approx(before)


def test_overridden_metal_excludes_no_angle():
    hip, frames = build_rod(70, 0, 15), [BeamFrame(0), BeamFrame(90)]
    patient = build_patient(build_ct((build_rod(70, 0, 17), 3071)), {"Hip": Override(4.5)}, Hip=hip)
    assert not mask_artefact_angles(patient, frames, 1000).any()
    as_scanned = Patient(replace(patient.case, density_override=None), PROTOCOL)
    assert mask_artefact_angles(as_scanned, frames, 1000).tolist() == [False, True]


@pytest.mark.parametrize(
    "masks", [{"BODY": TRUNK & (abs(Z) < 10)}, {"BODY": TRUNK & (X < 5)}, {"PTV": build_rod(0, -100, 20)}]
)
def test_without_a_ct_a_target_well_outside_the_body_is_refused(masks):
    with pytest.raises(InputError, match=r"% of target PTV lies outside the body contour.*add the CT"):
        build_patient(None, **masks)


@pytest.mark.parametrize("hu", [None, build_ct()])
def test_a_margin_through_the_skin_and_an_unplanned_target_give_no_note(hu):
    patient = build_patient(hu, PTV=build_rod(0, -86, 20, 16), PTV_flash=build_rod(0, -110, 30))
    assert not patient.notes and 0 < len(patient.drawn["PTV"]) < build_rod(0, -86, 20, 16).sum()


def test_on_a_ct_a_target_in_the_air_is_reported_or_refused():
    assert "in the air outside the patient" in build_patient(build_ct(), PTV=build_rod(0, -85, 30, 16)).notes[0]
    with pytest.raises(InputError, match="outside all tissue on the CT"):
        build_patient(build_ct(), PTV=build_rod(0, -110, 30, 16))
    assert not build_patient(build_ct(), PTV=build_rod(0, -110, 30, 16), Bolus=build_rod(0, -110, 35)).notes
