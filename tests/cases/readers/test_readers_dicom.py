"""DICOM exports, checked against the geometry they were written from."""

import shutil
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_writer import (
    BODY_RADII_MM,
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
from pydicom.uid import RLELossless, generate_uid

from beamzero.benchmarks.dicom_series import Study, SyntheticRoi, make_cylinder, write_ct, write_structure_set
from beamzero.cases.readers import find_cases, read_case


@pytest.mark.parametrize("position", ["HFS", "HFP", "FFS", "FFP"])
def test_every_position_gives_the_same_anatomy_in_lps(tmp_path, position):
    write_pelvis(tmp_path, position)
    case = read_case(tmp_path)
    assert (case.position, case.name, case.notes) == (position, tmp_path.name, ())
    assert case.dicom_source == tmp_path / "RS.dcm"
    assert case.structures["PTV"].kind == "ptv"
    assert_is_pelvis(case)


def test_non_square_pixels_and_a_wrong_slice_thickness(tmp_path):
    write_pelvis(tmp_path, pixels=(240, 125), spacing_mm=(1.0, 1.6), SliceThickness=7.5)
    assert_is_pelvis(read_case(tmp_path))


def test_uneven_slices_count_by_their_gaps(tmp_path):
    slices_mm = [-20, -15, -10, -5, 0, 2, 4, 6, 8, 10]
    rois = [build_pelvis_rois(slices_mm)[0], SyntheticRoi("Box", build_prism(build_square(0, 0, 10), [-5, 0, 2, 4]))]
    write_pelvis(tmp_path, rois=rois, slices_mm=slices_mm, image=lambda x, y, z: 10 * z + 0 * x)
    case = read_case(tmp_path)
    assert case.structures["Box"].volume_cc == pytest.approx(0.4 * 12.5, rel=0.005)  # z from -7.5 to 5
    assert case.structures["Box"].centroid_mm == pytest.approx((0, 0, -1.25), abs=0.05)
    z_mm = case.grid.origin_mm[2] + case.grid.spacing_mm[2] * np.arange(case.grid.shape[2])
    assert case.hu[10, 10] == pytest.approx(10 * z_mm, abs=15)
    assert any("2 to 5 mm apart" in note for note in case.notes)


def test_shuffled_nested_extensionless_repeated_and_stray_files(tmp_path):
    study = write_pelvis(tmp_path)
    write_ct(tmp_path / "scout", study, *SMALL_CT, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    for number, path in enumerate(np.random.default_rng(0).permutation(sorted(tmp_path.glob("*.dcm")))):
        directory = tmp_path / "export" / f"part{number % 3}"
        directory.mkdir(parents=True, exist_ok=True)
        shutil.copy(path.rename(directory / f"IM{number}"), directory / f"copy{number}")
    (tmp_path / "notes.txt").write_text("Not DICOM")
    (tmp_path / "._RS.dcm").write_bytes(b"\0\5\26\7")
    (tmp_path / "empty.dcm").touch()
    case = read_case(tmp_path)
    assert_is_pelvis(case)
    assert case.notes == ("1 file(s) are not readable as DICOM, and so ignored.",)
    assert find_cases(tmp_path) == [tmp_path]


def test_compressed_and_headerless_slices(tmp_path):
    write_pelvis(tmp_path)
    for number, path in enumerate(sorted(tmp_path.glob("CT*"))):
        dataset = pydicom.dcmread(path)
        if number % 2:
            dataset.compress(RLELossless)
        else:
            dataset.preamble = None
            del dataset.file_meta
        dataset.save_as(path)
    assert_is_pelvis(read_case(tmp_path))


SHAPES = {  # contours, volume in cc, centroid
    "ring": (
        build_prism(build_square(0, 0, 20), [0, 3]) + build_prism(build_square(5, 0, 10), [0, 3]),
        7.2,
        (-5 / 3, 0, 1.5),
    ),
    "keyhole": (
        build_prism(
            [
                *build_square(0, 0, 20),
                (-20, -20),
                *build_square(5, 0, 10)[:1],
                *build_square(5, 0, 10)[::-1],
                (-20, -20),
            ],
            [0],
        ),
        3.6,
        (-5 / 3, 0, 0),
    ),
    "islands": (
        build_prism(build_square(-30, 0, 5), [0]) + build_prism(build_square(30, 10, 10), [0]),
        1.5,
        (18, 8, 0),
    ),
    "island in a hole": ([c for h in (20, 10, 5) for c in build_prism(build_square(0, 0, h), [0])], 3.9, (0, 0, 0)),
    "drawn twice": (build_prism(build_square(0, 0, 10), [0, 0]), 1.2, (0, 0, 0)),
    "two parts": (build_prism(build_square(0, 0, 10), [-21, -18, 18, 21]), 4.8, (0, 0, 0)),
    "end slices": (build_prism(build_square(0, 0, 10), [27, 30]), 2.4, (0, 0, 28.5)),
    "beyond the end": (build_prism(build_square(0, 0, 10), [27, 30, 33, 36]), 2.4, (0, 0, 28.5)),
    "beyond the side": (build_prism(build_square(120, 0, 10), [0]), 0.6, (115, 0, 0)),
    "between slices": (build_prism(build_square(0, 0, 10), [1, 2, 3, 4, 5]), 2.0, (0, 0, 3)),
    "alternate slices": (build_prism(build_square(0, 0, 10), [-6, 0, 6, 12]), 9.6, (0, 0, 3)),
    "speck": (build_prism(build_square(1.1, 2.2, 0.25), [3]), 0.00075, (1.1, 2.2, 3)),
    "with a point and a line": (
        build_prism(build_square(0, 0, 10), [0]) + build_prism([(0, 0)], [3]) + build_prism([(0, 0), (9, 9)], [6]),
        1.2,
        (0, 0, 0),
    ),
}
NOTHING = {
    "undrawn": [],
    "point": build_prism([(0, 0)], [0]),
    "line": build_prism([(0, 0), (5, 5)], [0, 3]),
    "above": build_prism(build_square(0, 0, 10), [60, 63]),
    "beside": build_prism(build_square(300, 300, 10), [0]),
}


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shapes")
    drawn = {name: shape[0] for name, shape in SHAPES.items()} | NOTHING
    rois = [SyntheticRoi(name, contours, number=90 - 4 * i) for i, (name, contours) in enumerate(drawn.items())]
    study = write_pelvis(directory)
    write_structure_set(directory / "RS.dcm", study, [*rois, *build_pelvis_rois()[:1]], name_series=False)
    return read_case(directory)


@pytest.mark.parametrize("name", SHAPES)
def test_contours_enclose_their_geometric_volume(shapes, name):
    _, volume_cc, centroid_mm = SHAPES[name]
    structure = shapes.structures[name]
    assert structure.volume_cc == pytest.approx(volume_cc, rel=0.01)
    assert structure.centroid_mm == pytest.approx(centroid_mm, abs=0.15)
    assert shapes.grid.compute_points_mm(structure.voxels).mean(axis=0) == pytest.approx(centroid_mm, abs=2)


def test_a_hole_has_no_voxels(shapes):
    for name in ("ring", "keyhole"):
        points_mm = shapes.grid.compute_points_mm(shapes.structures[name].voxels)
        assert np.abs(points_mm[:, :2] - (5, 0)).max(axis=1).min() > 8


def test_what_encloses_nothing_in_the_image_is_empty_and_what_is_cut_is_noted(shapes):
    for name in NOTHING:
        structure = shapes.structures[name]
        assert (len(structure.voxels), structure.volume_cc, structure.centroid_mm) == (0, 0, None)
    beyond, filled = shapes.notes
    assert "beyond the end (2.4 of 4.8 cc)" in beyond and "above (2.4 of 2.4 cc)" in beyond
    assert filled.endswith("filled in between: alternate slices.")


def test_repeated_and_accented_names_are_kept_apart(tmp_path):
    body, ptv, rectum, *_ = build_pelvis_rois()
    write_pelvis(tmp_path, rois=[body, ptv, replace(rectum, name="PTV"), replace(rectum, name="Tête")])
    assert list(read_case(tmp_path).structures) == ["BODY", "PTV (#2)", "PTV (#3)", "Tête"]


def test_without_a_body_contour_the_couch_is_left_out(tmp_path):
    write_pelvis(tmp_path, rois=build_pelvis_rois()[1:])
    case = read_case(tmp_path)
    assert_is_pelvis(case)
    assert case.grid.compute_points_mm(np.flatnonzero(case.body))[:, 1].max() < BODY_RADII_MM[1] + 2
    assert "no body contour" in case.notes[0]


def test_cropping_keeps_air_beside_the_body_unless_the_scan_cut_it(tmp_path):
    write_pelvis(tmp_path / "whole", pixels=(200, 200))
    write_pelvis(tmp_path / "cut", pixels=(80, 200))
    whole, cut = read_case(tmp_path / "whole"), read_case(tmp_path / "cut")
    assert whole.grid.shape[0] < 70
    assert not whole.body[[0, -1]].any() and not whole.body[:, [0, -1]].any()
    assert cut.body[0].any() and cut.body[-1].any()


def test_a_small_implant_is_still_metal_after_averaging(tmp_path):
    write_pelvis(tmp_path, image=lambda x, y, z: np.where(np.hypot(x, y) < 2, 3071, compute_pelvis_hu(x, y, z)))
    case = read_case(tmp_path)
    metal_mm = case.grid.compute_points_mm(np.flatnonzero(case.hu >= 2800))
    assert 0 < np.abs(metal_mm[:, :2]).max() < 3


def test_a_structure_set_alone_is_water_inside_the_body(tmp_path):
    write_pelvis(tmp_path, image=None)
    for path in (tmp_path, tmp_path / "RS.dcm"):
        case = read_case(path)
        assert case.hu is None and "taken as water" in case.notes[0]
        assert not case.body[[0, -1]].any()
        assert_is_pelvis(case)
    write_pelvis(tmp_path, image=None, rois=build_pelvis_rois()[1:])
    assert "neither a CT nor a body contour" in get_read_error(tmp_path)


@pytest.mark.parametrize(
    ("beams", "angles_deg", "isocentre_mm", "note"),
    [
        (
            [build_beam_item(200), build_beam_item(360), build_beam_item(200), build_beam_item(90, delivery="SETUP")],
            (0, 200),
            (10, -5, 0),
            "",
        ),
        ([build_beam_item(181, rotation="CW")], (), (10, -5, 0), "arcs"),
        ([build_beam_item(0), build_beam_item(40, couch_deg=90)], (), (10, -5, 0), "couch rotations"),
        ([build_beam_item(0), build_beam_item(40, isocentre_mm=(0, 0, 20))], (0, 40), None, "several isocentres"),
    ],
)
def test_a_plan_gives_its_isocentre_angles_and_position(tmp_path, beams, angles_deg, isocentre_mm, note):
    write_plan(tmp_path / "RP.dcm", write_pelvis(tmp_path, "FFS", image=None), beams)
    case = read_case(tmp_path)
    assert (case.clinic_angles_deg, case.isocentre_mm, case.position) == (angles_deg, isocentre_mm, "FFS")
    assert note in case.notes[-1]


def test_of_two_plans_the_one_given_is_used(tmp_path):
    study = write_pelvis(tmp_path)
    for angle in (10, 20):
        write_plan(tmp_path / f"RP{angle}.dcm", study, [build_beam_item(angle)])
    case = read_case(tmp_path)
    assert case.clinic_angles_deg == () and "There are 2 plans" in case.notes[0]
    assert read_case(tmp_path / "RP20.dcm").clinic_angles_deg == (20,)


def test_two_structure_sets_are_named_and_either_can_be_given(tmp_path):
    study = write_pelvis(tmp_path)  # an edited copy keeps its UID
    write_structure_set(tmp_path / "RS2.dcm", study, build_pelvis_rois()[:2])
    assert "RS.dcm, RS2.dcm" in get_read_error(tmp_path)
    case = read_case(tmp_path / "RS2.dcm")
    assert list(case.structures) == ["BODY", "PTV"] and case.hu is not None


def test_two_series_are_named_unless_the_structure_set_chooses(tmp_path):
    study = write_pelvis(tmp_path)
    write_ct(tmp_path / "contrast", replace(study, series_uid=generate_uid()), *SMALL_CT)
    case = read_case(tmp_path)
    assert_is_pelvis(case)
    assert "of 4 slices, are ignored" in case.notes[0]
    write_structure_set(tmp_path / "RS.dcm", study, build_pelvis_rois(), name_series=False)
    assert "CT001.dcm (21 slices), contrast/CT001.dcm (4 slices)" in get_read_error(tmp_path)
    assert_is_pelvis(read_case(tmp_path / "CT001.dcm"))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 0, 0.98481, 0.17365]}, "oblique, by 10.0°"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "not made of axial slices"),
        ({"PatientPosition": "HFDL"}, "position is HFDL"),
        ({"FrameOfReferenceUID": "1.2.3", "SeriesInstanceUID": "1.2.4"}, "another frame of reference"),
        ({"Rows": 60000, "Columns": 60000}, "over the limit of 500 million"),
        ({"PixelSpacing": [400, 400]}, "check units"),
        ({"PixelSpacing": [0, 0]}, "no valid position or voxel size"),
        ({"ImagePositionPatient": [0, 0, 0]}, "at one position"),
        ({"NumberOfFrames": 40}, "multi-frame"),
    ],
)
def test_an_unusable_scan_is_refused_with_its_cause(tmp_path, tags, cause):
    write_pelvis(tmp_path, slices_mm=SLICES_MM[9:12])
    for path in tmp_path.glob("CT*"):
        set_dicom_tags(path, **tags)
    assert cause in get_read_error(tmp_path)


def test_gaps_tilts_and_missing_structure_sets_are_refused(tmp_path):
    write_pelvis(tmp_path / "gap", slices_mm=[0, 3, 6, 60, 63])
    assert "missing between z = 6 and 60" in get_read_error(tmp_path / "gap")
    set_dicom_tags(tmp_path / "gap" / "CT002.dcm", ImagePositionPatient=[-119, -97, 3])
    assert "tilted gantry" in get_read_error(tmp_path / "gap")
    write_ct(tmp_path / "bare", Study(), *SMALL_CT)
    assert "no RTSTRUCT" in get_read_error(tmp_path / "bare")
    slanted = [contour + np.outer(contour[:, 0], (0, 0, 0.2)) for contour in make_cylinder((0, 0), (9, 9), [0])]
    write_pelvis(tmp_path / "slanted", rois=[SyntheticRoi("PTV", slanted)])
    assert "PTV is drawn on oblique planes" in get_read_error(tmp_path / "slanted")


@pytest.mark.parametrize("name", ["RS.dcm", "CT005.dcm"])
@pytest.mark.parametrize("remaining", [0.3, 0.9])
def test_a_file_cut_short_is_named(tmp_path, name, remaining):
    write_pelvis(tmp_path)
    content = (tmp_path / name).read_bytes()
    (tmp_path / name).write_bytes(content[: int(remaining * len(content))])
    assert name in get_read_error(tmp_path)


def compute_polygon_volumes_cc(path, slice_mm):
    """Return the volumes by the shoelace formula, for structures without holes."""
    dataset = pydicom.dcmread(path)
    names = {roi.ROINumber: roi.ROIName for roi in dataset.StructureSetROISequence}
    volumes_cc = dict.fromkeys(names.values(), 0.0)
    for roi in dataset.ROIContourSequence:
        for contour in roi.get("ContourSequence", []):
            x, y, _ = np.reshape(contour.ContourData, (-1, 3)).T
            area_mm2 = abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2
            volumes_cc[names[roi.ReferencedROINumber]] += area_mm2 * slice_mm / 1000
    return volumes_cc


def test_the_eclipse_sample(data):
    directory = data / "dicom" / "eclipse_prostate_phantom"
    case = read_case(directory)
    volumes_cc = {name: structure.volume_cc for name, structure in case.structures.items()}
    assert volumes_cc == pytest.approx(compute_polygon_volumes_cc(directory / "RS.dcm", 2.5), rel=0.001)
    assert list(volumes_cc.values()).count(0) == 10
    assert case.clinic_angles_deg == (0, 90, 180, 270)


def test_the_breast_sample(data):
    case = read_case(data / "dicom" / "breast")
    assert case.clinic_angles_deg == (0, 56, 150, 327)
    assert case.isocentre_mm == pytest.approx((72.53, -304.34, -9.31), abs=0.01)
    assert case.structures["Lt Lung"].centroid_mm[0] > case.structures["BODY"].centroid_mm[0] + 50


def test_the_raystation_sample_has_its_dense_rod_inside_the_contour(data):
    case = read_case(data / "dicom" / "raystation_phantom")
    assert case.hu.argmax() in case.structures["max"].voxels
    assert "beyond the image" in case.notes[0]
