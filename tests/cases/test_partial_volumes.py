"""Dose metrics, derived structures and the optimiser's rows on contours with partial volumes."""

import csv
import shutil
import tarfile
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_writer import build_prism, build_square, set_dicom_tags, write_pelvis
from scipy.ndimage import map_coordinates

from beamzero.benchmarks.dicom_series import SyntheticRoi, make_cylinder, make_item
from beamzero.cases.cohort import compute_fingerprint, load_case
from beamzero.cases.dose_sample import DoseSample
from beamzero.cases.geometry.region import POINT_OFFSETS, merge_regions
from beamzero.cases.geometry.resample import compute_grid_edges, rasterise_mask
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.margins import apply_margin
from beamzero.cases.options import Options
from beamzero.cases.patient import Patient
from beamzero.cases.planned_case import load_planned_case
from beamzero.cases.protocols.adaptation.adapt import AdaptationRequest
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.cases.readers import read_case
from beamzero.errors import InputError
from beamzero.fmo.voxels import choose_voxels
from beamzero.planning.goals.row_doses import RowDoseReader

SLICES_MM = np.arange(-20.0, 21.0)
STRUCTURES = {
    "PTV": {"role": "target", "prescription_gy": 20},
    "Brain": {"goals": [{"metric": "mean", "at_most": 5}]},
    "Tissue": {"role": "body"},
    "Ring": {"role": "ring"},
}


def build_cylinder(name, x_mm, radius_mm, half_length_mm):
    slices_mm = SLICES_MM[np.abs(SLICES_MM) < half_length_mm]
    return SyntheticRoi(name, make_cylinder((x_mm, 0.7), (radius_mm, radius_mm), slices_mm), "")


def write_case(output_directory, *rois):
    rois = [build_cylinder("BODY", 0, 45, 21), *rois]
    write_pelvis(output_directory, rois=rois, slices_mm=SLICES_MM, image=None)
    return output_directory


def build_patient(case, structures=STRUCTURES):
    source = {"beams": 3, "fractions": 1, "ring_mm": 9, "structures": structures}
    protocol = load_protocol(source)
    return Patient.from_request(case, protocol, AdaptationRequest.from_options(protocol, Options(protocol=source)))


def build_ramp(grid, gradient):
    """Return the dose 60 + `gradient` · position, in Gy."""
    return (
        (60 + grid.compute_points_mm(np.arange(np.prod(grid.shape))) @ gradient).reshape(grid.shape).astype(np.float32)
    )


@pytest.fixture(scope="module")
def lesion_directory(tmp_path_factory):
    """A 0.57 cc PTV that lies half inside the brain."""
    rois = (
        build_cylinder("PTV", 1.1, 4.5, 4.5),
        SyntheticRoi("Brain", build_prism(build_square(16.1, 0, 15), SLICES_MM[5:-5]), ""),
    )
    return write_case(tmp_path_factory.mktemp("lesion"), *rois)


@pytest.fixture(scope="module")
def patient(lesion_directory):
    """On 3 mm voxels, of which the PTV fills 21."""
    return build_patient(read_case(lesion_directory))


def test_metrics_of_a_small_cylinder_match_the_analytical_values(patient):
    across, along = (patient.sample_dose(build_ramp(patient.grid, g), "PTV") for g in ([1, 0, 0], [0, 0, 1]))
    assert across.volume_cc == pytest.approx(np.pi * 4.5**2 * 9 / 1000, rel=0.01)
    # A chord 0.805 radii from a disc's centre cuts off 5% of its area.
    assert across.compute_metric("D95") == pytest.approx(61.1 - 0.805 * 4.5, abs=0.1)
    assert across.compute_metric("mean") == pytest.approx(61.1, abs=0.05)
    assert along.compute_metric("D5") == pytest.approx(60 + 0.9 * 4.5, abs=0.1)
    assert along.compute_dvh(np.array([50, 60, 62.25, 70])) == pytest.approx([100, 50, 25, 0], abs=1)


def test_weighted_metrics_equal_those_of_repeated_doses():
    rng = np.random.default_rng(0)
    dose_gy, counts = rng.uniform(0, 10, 4000).astype(np.float32), rng.integers(1, 4, 4000)
    weighted, repeated = DoseSample(dose_gy, 0.1, counts.astype(float)), DoseSample(np.repeat(dose_gy, counts), 0.1)
    for metric in ("mean", "max", "D95", "D2cc", "V5"):
        assert weighted.compute_metric(metric) == pytest.approx(repeated.compute_metric(metric), abs=0.01)
    for arguments in [(count, must_exceed) for count in (0, 7, 7.5, counts.sum()) for must_exceed in (False, True)]:
        assert weighted.find_threshold_gy(*arguments) == repeated.find_threshold_gy(*arguments)


def test_interpolation_matches_scipy_and_its_adjoint(patient):
    rng, grid, body = np.random.default_rng(1), patient.grid, patient.case.body
    dose_gy, points = rng.random(grid.shape, dtype=np.float32), patient.get_sample_points("PTV")
    indices = np.array(grid.unravel_indices(points.voxels)) + POINT_OFFSETS[points.point_indices].T - 0.5
    sampled_gy, values = points.sample_dose(dose_gy, body).dose_gy, rng.random(len(points.voxels))
    assert sampled_gy == pytest.approx(map_coordinates(dose_gy, indices, order=1), abs=1e-5)
    assert points.apply_adjoint(values, body) @ dose_gy.ravel() == pytest.approx(values @ sampled_gy, rel=1e-4)
    assert patient.sample_dose(body.astype(np.float32)).compute_metric("min") == pytest.approx(1)  # no air blends in


def test_rows_partition_the_body_and_each_region(patient):
    voxels, volumes = choose_voxels(patient, None), patient.volumes
    volume_cc, voxel_cc = voxels.compute_volumes_cc(patient), patient.grid.voxel_cc
    assert volume_cc.sum() == pytest.approx(len(patient.voxels) * voxel_cc) and not voxels.is_whole_body(patient)
    for region in volumes.values():
        assert volume_cc[voxels.find_rows(region)].sum() == pytest.approx(region.size * voxel_cc)
    assert volumes["Tissue"].size + volumes["PTV"].size == pytest.approx(len(patient.voxels))
    assert volumes["Ring"].intersect(volumes["Tissue"]).size == volumes["Ring"].size
    assert volumes["Ring"].subtract(volumes["Brain"]).size == patient.elements["Ring"].size
    assert volumes["PTV"].intersect(volumes["Brain"]).size == pytest.approx(volumes["PTV"].size / 2, rel=0.03)
    sample = choose_voxels(patient, 500)
    rows = voxels.find_subset_rows(sample)
    assert np.array_equal(voxels.voxels[rows], sample.voxels) and np.array_equal(voxels.bits[rows], sample.bits)


def test_derived_structures_keep_partial_volumes(patient):
    derived = {"Spared": {"union": ["Brain"], "minus": ["PTV"]}, "Both": {"union": ["Brain", "PTV"]}}
    volumes = build_patient(patient.case, STRUCTURES | derived).volumes
    half_cc = np.pi * 4.5**2 * 9 / 2000
    for name, expected_cc in (("Spared", -half_cc), ("Both", half_cc)):
        assert (volumes[name].size - volumes["Brain"].size) * patient.grid.voxel_cc == pytest.approx(
            expected_cc, rel=0.03
        )


@pytest.mark.parametrize("margin_mm", [-2, 1, 5])
def test_margin_of_a_fine_mask_has_the_analytical_radius(margin_mm):
    grid, fine = Grid((14,) * 3, (3.0,) * 3, (-19.0,) * 3), Grid((41,) * 3, (0.5,) * 3, (-10.0,) * 3)
    mask = np.linalg.norm(fine.compute_points_mm(np.arange(41**3)), axis=1).reshape(fine.shape) < 8
    region = apply_margin(grid, rasterise_mask(mask, compute_grid_edges(fine), grid).structure.region, margin_mm)
    assert np.cbrt(region.size * 27 * 3 / (4 * np.pi)) == pytest.approx(8 + margin_mm, abs=0.2)


def test_a_mask_on_the_dose_grid_stays_exact():
    grid = Grid((6, 6, 6), (3.0, 3.0, 2.5), (0.1, 0.2, 0.3))
    region = rasterise_mask(
        np.random.default_rng(0).random(grid.shape) < 0.5, compute_grid_edges(grid), grid
    ).structure.region
    assert region.bits is None and merge_regions([region, region]).bits is None


def test_the_default_grid_suits_the_smallest_planned_target(lesion_directory, tmp_path):
    fine, coarse = load_case(lesion_directory), load_case(lesion_directory, dose_grid_mm=4)
    assert (fine.grid.spacing_mm, coarse.grid.spacing_mm) == ((1, 1, 1), (4, 4, 4))
    assert compute_fingerprint(fine) == compute_fingerprint(coarse) == compute_fingerprint(read_case(lesion_directory))
    rois = build_cylinder("PTV", -10, 20, 15), build_cylinder("GTV", -10, 3, 3), build_cylinder("Nodule", 25, 5, 5)
    write_case(tmp_path, *rois)
    assert load_case(tmp_path).grid == load_planned_case(tmp_path, Options(prescription=60), None).grid
    assert load_case(tmp_path).grid == read_case(tmp_path).grid
    options = Options(prescription={"Nodule": 20, "PTV": 0}, fractions=1)
    assert load_planned_case(tmp_path, options, None).grid.spacing_mm == (1, 1, 1)


def test_dose_grid_mm_resamples_a_generated_case():
    original, coarse = load_case("synthetic"), load_case("synthetic", dose_grid_mm=7)
    for name, structure in original.structures.items():
        assert coarse.structures[name].region.size * coarse.grid.voxel_cc == pytest.approx(
            structure.volume_cc, rel=0.02
        )
    with pytest.raises(InputError, match="pass it to load_case"):
        load_planned_case(coarse, Options(), 2)


@pytest.mark.parametrize("dose_grid_mm", [0, -1, 0.1, 50, float("nan"), "fine", True])
def test_invalid_dose_grid_mm_is_rejected(dose_grid_mm):
    with pytest.raises(InputError, match=r"dose_grid_mm must be a number from 0.5 to 10"):
        load_case("synthetic", dose_grid_mm=dose_grid_mm)


@pytest.mark.parametrize(("x_mm", "is_used"), [(20.0, True), (44.0, False)])
def test_the_plan_isocentre_is_used_only_near_the_targets(patient, x_mm, is_used):
    shifted = build_patient(replace(patient.case, isocentre_mm=(x_mm, 0.0, 0.0)))
    assert shifted.isocentre_mm == pytest.approx((x_mm, 0, 0) if is_used else patient.isocentre_mm)
    assert any("centroid is used" in note for note in shifted.notes) != is_used


def write_nelms_case(output_directory, structure_path, dose_path):
    """Copy a structure set and its RTDOSE, renaming the structure to PTV and adding a box around it as the body."""
    dataset = pydicom.dcmread(structure_path)
    roi_contour = max(dataset.ROIContourSequence, key=lambda entry: len(entry.get("ContourSequence", ())))
    roi = next(roi for roi in dataset.StructureSetROISequence if roi.ROINumber == roi_contour.ReferencedROINumber)
    roi.ROIName = "PTV"
    points_mm = np.concatenate([np.reshape(contour.ContourData, (-1, 3)) for contour in roi_contour.ContourSequence])
    planes_mm = np.unique(points_mm[:, 2])
    slices_mm = planes_mm[0] + np.median(np.diff(planes_mm)) * np.arange(-5, len(planes_mm) + 5)
    centre_mm = (points_mm.min(axis=0) + points_mm.max(axis=0)) / 2
    contours = [
        make_item(
            ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=4, ContourData=corners.round(3).ravel().tolist()
        )
        for corners in build_prism(build_square(*centre_mm[:2], 20.3), slices_mm)
    ]
    frame_uid = roi.ReferencedFrameOfReferenceUID
    dataset.StructureSetROISequence.append(
        make_item(ROINumber=99, ROIName="BODY", ReferencedFrameOfReferenceUID=frame_uid)
    )
    dataset.ROIContourSequence.append(make_item(ReferencedROINumber=99, ContourSequence=contours))
    output_directory.mkdir()
    dataset.save_as(output_directory / "RS.dcm")
    shutil.copy(dose_path, output_directory / "RD.dcm")
    set_dicom_tags(output_directory / "RD.dcm", DoseSummationType="PLAN")
    return output_directory


@pytest.mark.parametrize("slice_mm", [1, 2, 3])
def test_metrics_match_the_analytical_dvhs_of_nelms(data, tmp_path, slice_mm):
    with tarfile.open(data / "dvh" / "nelms.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with open(tmp_path / "nelms" / "analytical.csv") as table:
        rows = [row for row in csv.DictReader(table) if f"_{slice_mm}mm_" in row["dose_file"]]
    columns, errors_gy = {"D95": "d95_gy", "D5": "d5_gy", "mean": "mean_gy", "D0.03cc": "d0_03cc_gy"}, []
    for index, row in enumerate(rows):
        paths = (tmp_path / "nelms" / row[key] for key in ("structure_file", "dose_file"))
        case = read_case(write_nelms_case(tmp_path / str(index), *paths))
        sample = build_patient(case, {"PTV": STRUCTURES["PTV"]}).sample_dose(case.clinic_dose_gy, "PTV")
        errors_gy.append([sample.compute_metric(metric) - float(row[key]) for metric, key in columns.items()])
    max_errors_gy = np.abs(errors_gy).max(axis=0)
    print(f"{slice_mm} mm slices: maximum errors in Gy of {', '.join(columns)}: {max_errors_gy.round(2)}")
    assert len(rows) == 10 and np.all(max_errors_gy <= ([0.2, 0.2, 0.2, 0.5] if slice_mm < 3 else 0.5))


def test_merged_far_voxels_keep_every_volume_and_dose(lesion_directory):
    patient = build_patient(load_case(lesion_directory, dose_grid_mm=2))
    voxels, dose_gy = choose_voxels(patient, None), build_ramp(patient.grid, [0.1, 0, 0])
    assert len(voxels) < 0.6 * len(patient.voxels)
    rows = {name: voxels.find_rows(region) for name, region in patient.volumes.items()}
    read_dose = RowDoseReader(patient, voxels, rows).read_doses(dose_gy.reshape(-1)[voxels.voxels])
    for name, region in patient.volumes.items():
        assert voxels.compute_volumes_cc(patient)[rows[name]].sum() == pytest.approx(
            region.size * patient.grid.voxel_cc
        )
        expected_gy = patient.sample_dose(dose_gy, name).compute_metric("D95")
        assert read_dose(name).compute_metric("D95") == pytest.approx(expected_gy, abs=0 if name == "PTV" else 0.21)
