"""Which images make the CT, and the densities that a structure set lays over it."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_writer import (
    SLICES_MM,
    SMALL_CT,
    assert_is_pelvis,
    build_beam_item,
    build_pelvis_rois,
    build_prism,
    build_square,
    compute_pelvis_hu,
    get_read_error,
    set_dicom_tags,
    write_pelvis,
    write_plan,
)
from pydicom import uid

from beamzero.benchmarks.dicom_series import SyntheticRoi, make_item, write_ct, write_structure_set
from beamzero.cases.readers import read_case

DERIVED = ["DERIVED", "SECONDARY"]
CORONAL = [1, 0, 0, 0, 0, -1]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original") / "pelvis"
    return directory, write_pelvis(directory)


@pytest.fixture
def pelvis(original, tmp_path):
    """A directory to change, and its study."""
    return shutil.copytree(original[0], tmp_path / "pelvis"), original[1]


@pytest.mark.parametrize("encoding", ["implicit", "explicit", "meta"])
def test_files_with_neither_preamble_nor_extension(pelvis, encoding):
    directory, _ = pelvis
    for path in list(directory.iterdir()):
        if encoding == "meta":
            path.with_suffix("").write_bytes(path.read_bytes()[132:])
        else:
            bare = pydicom.Dataset({element.tag: element for element in pydicom.dcmread(path)})
            bare.save_as(path.with_suffix(""), implicit_vr=encoding == "implicit", little_endian=True)
        path.unlink()
    case = read_case(directory)
    assert case.hu is not None and case.notes == ()
    assert_is_pelvis(case)


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageOrientationPatient": CORONAL, "ImageType": DERIVED},
        {"ImageOrientationPatient": CORONAL},
        {"ImageType": DERIVED, "PixelSpacing": [0.5, 0.5]},
        {"ImageType": DERIVED},
        {"SOPClassUID": uid.SecondaryCaptureImageStorage, "ImageOrientationPatient": None, "PixelSpacing": None},
    ],
)
@pytest.mark.parametrize("z_mm", [0, 0.5])
def test_a_stray_image_in_the_series_is_ignored(pelvis, tags, z_mm):
    directory, study = pelvis
    write_ct(directory / "A", study, lambda x, y, z: 500, [z_mm], (120, 100), (2.0, 2.0), **tags)
    case = read_case(directory)
    assert_is_pelvis(case)
    assert len(case.notes) == 1 and "1 image(s)" in case.notes[0]


def test_derived_slices_that_fit_in_are_used(pelvis):
    directory, _ = pelvis
    for path in sorted(directory.glob("CT*"))[::2]:
        set_dicom_tags(path, ImageType=DERIVED)
    assert read_case(directory).notes == ()


def test_an_original_slice_that_differs_is_named(pelvis):
    directory, _ = pelvis
    set_dicom_tags(directory / "CT007.dcm", PixelSpacing=[1, 1])
    assert "CT007.dcm differs" in get_read_error(directory)
    (directory / "CT007.dcm").unlink()
    assert read_case(directory).hu is not None


def test_a_series_of_reformats_is_not_a_candidate(pelvis):
    directory, study = pelvis
    write_structure_set(directory / "RS.dcm", study, build_pelvis_rois(), name_series=False)
    write_ct(directory / "coronal", replace(study, series_uid="1.2.3"), *SMALL_CT, ImageOrientationPatient=CORONAL)
    assert_is_pelvis(read_case(directory))


def test_the_named_series_counts_under_another_frame(pelvis):
    directory, study = pelvis
    renamed = replace(study, frame_uid="1.2.3")
    write_structure_set(directory / "RS.dcm", renamed, build_pelvis_rois())
    write_ct(directory / "other", replace(renamed, series_uid="1.2.4"), *SMALL_CT)
    write_plan(directory / "RP.dcm", study, [build_beam_item(40)])
    case = read_case(directory)
    assert_is_pelvis(case)
    assert case.clinic_angles_deg == (40,) and "under another frame of reference" in case.notes[1]


def test_of_two_named_series_the_one_with_most_structures_is_used(pelvis):
    directory, study = pelvis
    second = replace(study, frame_uid="1.2.3", series_uid="1.2.4")
    write_ct(directory / "diagnostic", second, *SMALL_CT)
    write_structure_set(directory / "RS.dcm", second, [])
    named = pydicom.dcmread(directory / "RS.dcm").ReferencedFrameOfReferenceSequence[0]
    rois = build_pelvis_rois()
    write_structure_set(directory / "RS.dcm", study, [replace(rois[1], name="GTV", frame_uid="1.2.3"), *rois])
    frame_reference = pydicom.dcmread(directory / "RS.dcm").ReferencedFrameOfReferenceSequence[0]
    set_dicom_tags(directory / "RS.dcm", ReferencedFrameOfReferenceSequence=[named, frame_reference])
    case = read_case(directory)
    assert_is_pelvis(case)
    assert "GTV" not in case.structures


def test_an_mr_gives_its_position_and_no_densities(tmp_path):
    study = write_pelvis(tmp_path, "FFS", Modality="MR", SOPClassUID=uid.MRImageStorage)
    write_ct(tmp_path / "old", replace(study, frame_uid="1.2.3", series_uid="1.2.4", position="HFS"), *SMALL_CT)
    case = read_case(tmp_path)
    assert (case.position, case.hu) == ("FFS", None)
    assert_is_pelvis(case)


def compute_padded_stored_values(x, y, z):
    return np.where(np.hypot(x, y) > 115, -2000, compute_pelvis_hu(x, y, z) + 1000) + 1024


def compute_mr_values(x, y, z):
    return (compute_pelvis_hu(x, y, z) > -500) * (300 + 2 * x + y)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"RescaleIntercept": None, "RescaleSlope": None}, "no rescale tags"),
        ({"image": compute_padded_stored_values, "RescaleIntercept": -2048}, "stored values"),
        ({"image": compute_mr_values}, "like an MR"),
    ],
)
def test_images_that_are_not_in_hu_are_refused_by_cause(tmp_path, options, cause):
    write_pelvis(tmp_path, **options)
    message = get_read_error(tmp_path)
    assert "not in HU" in message and cause in message


def test_values_in_hu_need_no_rescale_tags_unless_other_slices_have_them(pelvis):
    directory, _ = pelvis
    for number, path in enumerate(sorted(directory.glob("CT*"))):
        dataset = pydicom.dcmread(path)
        dataset.set_pixel_data(dataset.pixel_array.astype(np.int16) - 1024, "MONOCHROME2", 16)
        del dataset.RescaleIntercept, dataset.RescaleSlope
        dataset.save_as(path)
        if number == 0:
            assert "CT001.dcm has no rescale tags" in get_read_error(directory)
    assert_is_pelvis(read_case(directory))


def pad_file(path, size):
    with path.open("rb+") as file:
        file.truncate(size)


def test_zeros_after_a_structure_set_are_not_parsed(pelvis, monkeypatch):
    directory, _ = pelvis
    whole = (directory / "RS.dcm").stat().st_size
    pad_file(directory / "RS.dcm", 60 * 10**6)
    assert_is_pelvis(read_case(directory))
    pad_file(directory / "RS.dcm", whole // 2)
    pad_file(directory / "RS.dcm", whole)
    assert "RS.dcm was cut short" in get_read_error(directory)
    monkeypatch.setattr("beamzero.cases.readers.dicom.files.MAX_FILE_BYTES", whole - 1)
    assert "over the limit" in get_read_error(directory)


def make_slab(name, x, interpreted_type="BOLUS", density=None):
    """Return an ROI that extends outside the skin, on the patient's left if x is positive."""
    return SyntheticRoi(name, build_prism(build_square(x, 0, 12), SLICES_MM[5:16]), interpreted_type, density=density)


def get_density_at(case, x):
    if case.density_override is None:
        return None
    index = np.rint((np.array([x, 0, 0]) - case.grid.origin_mm) / case.grid.spacing_mm).astype(int)
    density = case.density_override[tuple(np.clip(index, 0, np.array(case.grid.shape) - 1))]
    return None if np.isnan(density) else round(float(density), 3)


def test_bolus_and_densities_are_applied_but_not_the_couch(pelvis):
    directory, study = pelvis
    extra = [make_slab("Wax", 96), make_slab("Gas", -30, "ORGAN", 0.9), make_slab("Surface", -105, "SUPPORT", 0.7)]
    write_structure_set(directory / "RS.dcm", study, build_pelvis_rois() + extra)
    case = read_case(directory)
    assert [get_density_at(case, x) for x in (100, -30, -105, 10)] == [1, 0.9, None, None]
    assert all(name in " ".join(case.notes) for name in ("Wax (1)", "Gas (0.9)", "Surface"))


def test_a_density_on_every_drawn_structure_is_no_override(pelvis):
    directory, study = pelvis
    rois = [replace(roi, density=0.3) for roi in build_pelvis_rois()]
    write_structure_set(
        directory / "RS.dcm", study, [*rois, SyntheticRoi("Undrawn", []), make_slab("Wax", 96, density=1.1)]
    )
    case = read_case(directory)
    assert [get_density_at(case, x) for x in (100, 10)] == [1.1, None]
    assert "XiO" in case.notes[-1]


def test_a_plan_says_which_bolus_is_used(pelvis):
    directory, study = pelvis
    write_structure_set(
        directory / "RS.dcm", study, [make_slab("Left", 96), make_slab("Right", -96, ""), *build_pelvis_rois()]
    )
    write_plan(
        directory / "RP.dcm", study, [build_beam_item(0, ReferencedBolusSequence=[make_item(ReferencedROINumber=2)])]
    )
    case = read_case(directory)
    assert [get_density_at(case, x) for x in (100, -100)] == [None, 1]
    assert "Bolus that the plan's beams do not use is left out: Left." in case.notes
