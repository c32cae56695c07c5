"""NIfTI and NRRD directories, written from boxes of known size and position."""

import numpy as np
import pytest
import SimpleITK as sitk

from beamzero.cases.readers import find_cases, read_case
from beamzero.errors import InputError

RAS = np.diag([-1.0, -1.0, 1.0])
SAGITTAL = np.array([[0.0, 0, 1], [1, 0, 0], [0, -1, 0]])  # columns: the direction of each stored axis


def make_box(centre_mm, half_mm):
    return lambda points: (np.abs(points - centre_mm) < half_mm).all(axis=-1).astype(np.uint8)


BODY, TARGET = make_box((0, 0, 0), (60, 48, 99)), make_box((24, -12, 6), (12, 12, 6))


def compute_ct_values(points):
    return (1000 * BODY(points).astype(np.int16) - 1000 + 100 * TARGET(points)).astype(np.int16)


def write_image(path, field, spacing_mm=(2.0, 2.0, 2.0), direction=None, extent_mm=(168, 144, 48)):
    direction = np.eye(3) if direction is None else direction
    shape = np.rint(np.abs(direction.T) @ extent_mm / spacing_mm).astype(int)
    points = (np.moveaxis(np.indices(shape), 0, -1) - (shape - 1) / 2) * spacing_mm @ direction.T
    image = sitk.GetImageFromArray(field(points).T)
    image.SetSpacing(spacing_mm)
    image.SetOrigin(points[0, 0, 0].tolist())
    image.SetDirection(direction.ravel().tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, str(path))


def assert_has_target(case):
    target = case.structures["PTV"]
    assert target.volume_cc == pytest.approx(6.912)
    assert target.centroid_mm == pytest.approx((24, -12, 6), abs=1e-3)
    assert case.grid.compute_points_mm(target.voxels).mean(axis=0) == pytest.approx((24, -12, 6), abs=1e-3)
    assert case.body.sum() * case.grid.voxel_cc == pytest.approx(12 * 9.6 * 4.8, rel=0.01)
    assert case.hu is None or set(case.hu.flat[target.voxels]) == {100}


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd"])
@pytest.mark.parametrize("direction", [None, RAS, SAGITTAL])
def test_any_axis_order_gives_the_same_anatomy(tmp_path, suffix, direction):
    write_image(tmp_path / f"CT{suffix}", compute_ct_values, (2.0, 1.5, 2.0), direction)
    write_image(tmp_path / f"PTV{suffix}", TARGET, (2.0, 1.5, 2.0), direction)
    case = read_case(tmp_path)
    assert case.grid.spacing_mm == (3, 3, 3)
    assert_has_target(case)


def test_masks_may_be_on_other_grids_in_a_subfolder(tmp_path):
    write_image(tmp_path / "planning.nii.gz", compute_ct_values)
    write_image(tmp_path / "masks" / "mask_PTV.nrrd", lambda p: 255 * TARGET(p), (1.0, 1.0, 6.0), RAS, (80, 60, 36))
    write_image(tmp_path / "masks" / "Seed.nrrd", make_box((0.5, 0.5, 0.5), 0.4), (1.0, 1.0, 1.0), extent_mm=(4, 4, 4))
    write_image(tmp_path / "masks" / f"{tmp_path.name}_Undrawn.seg.nrrd", lambda p: 0 * TARGET(p))
    write_image(tmp_path / "dose.nii.gz", lambda p: 70.0 * TARGET(p))
    write_image(tmp_path / "labels.nii.gz", lambda p: BODY(p) + TARGET(p))
    assert find_cases(tmp_path) == [tmp_path]
    for path in (tmp_path, tmp_path / "planning.nii.gz"):
        case = read_case(path)
        assert_has_target(case)
        assert {name: len(s.voxels) for name, s in case.structures.items()} == {
            "Seed": 1, "Undrawn": 0, "PTV": 256,
        }  # fmt: skip
        assert case.name == tmp_path.name and "1 file(s) are not masks" in case.notes[-1]


def test_a_target_with_dose_in_its_name_is_not_taken_for_a_dose_file(tmp_path):
    write_image(tmp_path / "ct.nii", compute_ct_values)
    write_image(tmp_path / "mask_PTV_high_dose.nii", TARGET)
    write_image(tmp_path / "rtdose.nii", lambda p: 70.0 * TARGET(p))
    volumes_cc = {name: s.volume_cc for name, s in read_case(tmp_path).structures.items()}
    assert volumes_cc == pytest.approx({"PTV_high_dose": 6.912})


def test_a_coarse_grid_is_kept_and_masks_alone_are_water(tmp_path):
    write_image(tmp_path / "External.nii", BODY, (4.0, 4.0, 2.0))
    write_image(tmp_path / "PTV.nii", TARGET, (4.0, 4.0, 2.0))
    case = read_case(tmp_path)
    assert (case.grid.shape, case.grid.spacing_mm) == ((42, 36, 24), (4, 4, 2))
    assert "taken as water" in case.notes[0]
    assert_has_target(case)


def test_the_outline_keeps_arms_and_lungs_but_not_a_touching_couch(tmp_path):
    trunk, lung = make_box((0, 0, 0), (45, 45, 99)), make_box((12, 0, 0), (18, 18, 99))
    arm, couch = make_box((-66, 0, 0), (12, 15, 99)), make_box((0, 54, 0), (81, 9, 99))

    def compute_thorax_values(p):
        return -1000.0 + 1000.0 * (trunk(p) + arm(p)) - 850.0 * lung(p) + 600.0 * couch(p)

    write_image(tmp_path / "ct.nrrd", compute_thorax_values, (3.0, 3.0, 3.0))
    write_image(tmp_path / "PTV.nrrd", TARGET)
    case = read_case(tmp_path)
    points_mm = case.grid.compute_points_mm(np.arange(case.body.size))
    assert case.body.ravel()[trunk(points_mm) + arm(points_mm) > 0].all()
    assert points_mm[case.body.ravel(), 1].max() < 48


def test_unusable_images_are_refused_with_their_cause(tmp_path):
    def assert_refused(cause, path=tmp_path):
        with pytest.raises(InputError, match=cause):
            read_case(path)

    write_image(tmp_path / "ct.nii", compute_ct_values)
    assert_refused("no masks")
    write_image(tmp_path / "PTV.nii", TARGET, direction=np.array([[0.8, -0.6, 0], [0.6, 0.8, 0], [0, 0, 1]]))
    assert_refused(r"PTV\.nii is oblique, by 36\.9°")
    write_image(tmp_path / "PTV.nii", TARGET)
    assert_refused("is a mask", tmp_path / "PTV.nii")
    write_image(tmp_path / "ct_contrast.nii", compute_ct_values)
    assert_refused(r"2 CTs: .*ct\.nii, .*ct_contrast\.nii")
    assert_has_target(read_case(tmp_path / "ct.nii"))
    (tmp_path / "ct_contrast.nii").unlink()
    write_image(tmp_path / "ct.nii", lambda p: compute_ct_values(p) + 1000)
    assert_refused("not in HU")
    (tmp_path / "ct.nii").unlink()
    header = "NRRD0004\ntype: short\ndimension: 3\nsizes: 4000 4000 4000\nendian: little\nencoding: raw\n\n"
    (tmp_path / "ct.nrrd").write_text(header)
    assert_refused("over the limit")
    (tmp_path / "ct.nrrd").write_text("not an image")
    assert_refused(r"ct\.nrrd cannot be read")


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz", ".nrrd"])
def test_an_image_cut_short_is_named(tmp_path, suffix):
    write_image(tmp_path / f"ct{suffix}", compute_ct_values)
    write_image(mask := tmp_path / f"PTV{suffix}", TARGET)
    mask.write_bytes(mask.read_bytes()[: mask.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match=f"PTV{suffix}"):
        read_case(tmp_path)


def add_header_keys(path, layers=None, **keys):
    """Rewrite `path` with the header `keys`, and optionally with the images in `layers` as its layers."""
    image = sitk.Compose([sitk.ReadImage(layer) for layer in layers]) if layers else sitk.ReadImage(path)
    for key, value in keys.items():
        image.SetMetaData(key, str(value))
    sitk.WriteImage(image, path, useCompression=True)
    for layer in layers or ():
        layer.unlink()


def test_an_nrrd_converted_from_nifti_is_read(tmp_path):
    for name, field in (("ct", compute_ct_values), ("PTV", TARGET)):
        write_image(tmp_path / f"{name}.nrrd", field)
        add_header_keys(tmp_path / f"{name}.nrrd", vox_offset=352, bitpix=16)
    assert_has_target(read_case(tmp_path))


@pytest.mark.parametrize("spacing", ["", "spacings: nan nan nan\n", "spacings: 3 3 nan\n", "spacings: 3 3 2.5\n"])
def test_an_nrrd_must_state_its_spacing(tmp_path, spacing):
    header = f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 8 8 8\n{spacing}encoding: raw\n\n"
    (tmp_path / "BODY.nrrd").write_bytes(header.encode() + bytes([1] * 512))
    if "2.5" in spacing:
        assert read_case(tmp_path).grid.spacing_mm == (3, 3, 2.5)
    else:
        with pytest.raises(InputError, match=r"BODY\.nrrd does not state its voxel spacing"):
            read_case(tmp_path)


CORD = make_box((-20, 10, 0), (4, 4, 10))


@pytest.mark.parametrize("direction", [None, RAS])
def test_a_slicer_segmentation_is_read_by_label_on_its_own_extent(tmp_path, direction):
    write_image(tmp_path / "2 Unnamed Series.nrrd", compute_ct_values)
    path = tmp_path / "Segmentation.seg.nrrd"
    write_image(path, lambda p: 7 * TARGET(p) + 2 * CORD(p), direction=direction, extent_mm=(80, 60, 28))
    segments = {"PTV": 7, "Rückenmark C1 to C7": 2, "Undrawn": 3}
    for number, (name, label) in enumerate(segments.items()):
        add_header_keys(path, **{f"Segment{number}_Name": name, f"Segment{number}_LabelValue": label})
    add_header_keys(path, Segmentation_ReferenceImageExtentOffset="22 21 5")
    for selected in (tmp_path, path):
        case = read_case(selected)
        assert_has_target(case)
        assert [case.structures[name].volume_cc for name in segments] == pytest.approx([6.912, 1.28, 0])
        assert case.hu is not None


@pytest.mark.parametrize("keys", [{}, {"Segment0_Layer": 0, "Segment1_Layer": 1, "Segment1_LabelValue": 1}])
def test_overlapping_segments_come_from_their_layers_in_old_and_new_files(tmp_path, keys):
    layers = [tmp_path / "0.nrrd", tmp_path / "1.nrrd"]
    for layer, field in zip(layers, (BODY, TARGET), strict=True):
        write_image(layer, field)
    add_header_keys(tmp_path / "All.seg.nrrd", layers, Segment0_Name="Body", Segment1_Name="PTV", **keys)
    assert_has_target(read_case(tmp_path))


@pytest.mark.parametrize(("file", "segment"), [("PTV.seg.nrrd", "Segment_1"), ("PTV.nrrd", "Rectum")])
def test_a_file_s_name_counts_where_its_segment_s_says_nothing_or_was_only_copied(tmp_path, file, segment):
    write_image(tmp_path / "ct.nrrd", compute_ct_values)
    write_image(tmp_path / file, TARGET)
    add_header_keys(tmp_path / file, Segment0_Name=segment, Segment0_LabelValue=1)
    assert_has_target(read_case(tmp_path))


def test_without_a_ct_a_cropped_mask_does_not_cut_the_body(tmp_path):
    write_image(tmp_path / "PTV.nrrd", TARGET, extent_mm=(80, 60, 28))
    write_image(tmp_path / "Skin.nrrd", BODY)
    assert read_case(tmp_path).structures["Skin"].volume_cc == pytest.approx(12 * 9.6 * 4.8)


def test_an_unnamed_scan_in_other_units_is_refused_unless_it_is_named_as_an_mr(tmp_path):
    write_image(
        tmp_path / "planning.nii",
        lambda p: compute_ct_values(p) + 1024 + np.random.default_rng(0).normal(0, 9, p.shape[:3]),
    )
    write_image(tmp_path / "BODY.nii", BODY)
    with pytest.raises(InputError, match=r"planning\.nii is not in HU: .*stored values"):
        read_case(tmp_path)
    (tmp_path / "planning.nii").rename(tmp_path / "T2.nii")
    assert read_case(tmp_path).hu is None
