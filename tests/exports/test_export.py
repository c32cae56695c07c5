"""Each export, read back with another library and compared with the phantom's geometry."""

import csv
import json
import os
import warnings
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from dicom_writer import BODY_RADII_MM, CYLINDERS, build_pelvis_rois, write_pelvis
from phantoms import load_generic_machine, make_supplied_cylinder
from scipy.interpolate import RegularGridInterpolator
from scipy.sparse import csr_array
from small import plan_by_method

from beamzero import score_angles
from beamzero.benchmarks.dicom_series import PATIENT_ID, PATIENT_NAME, SyntheticRoi, make_cylinder
from beamzero.cases.cohort import load_case
from beamzero.errors import InputError
from beamzero.exports import problem as export_problem
from beamzero.exports.fields import build_fields
from beamzero.exports.kinds import EXPORT_FILE_NAMES, write_exports
from beamzero.output import OutputDirectory
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import PlanningInputs
from beamzero.scripts.main import main

ANGLES = [0, 100, 245]
CENTRE_MM, RADIUS_MM, HALF_LENGTH_MM, _ = CYLINDERS["PTV"]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """The study and the output directory of a plan with every export. The dose grid's voxels are not cubes."""
    case, out = tmp_path_factory.mktemp("case"), tmp_path_factory.mktemp("out")
    rois = [*build_pelvis_rois(), SyntheticRoi("=1+1", make_cylinder((-30, -20), (8, 8), [0, 3]))]
    study = write_pelvis(case, "FFS", rois, pixels=(60, 66), spacing_mm=(4.0, 3.0))
    options = [f"angles={ANGLES}", "objective=least_squares", "export=[dicom,nifti,dvh,problem]"]
    assert main(["plan", f"case={case}", f"out={out}", *options]) == 0
    return study, out


def export_plan(plan, exports, directory):
    with OutputDirectory(directory).stage_files() as staged_files:
        write_exports(plan, exports, staged_files)


def read_summary(out):
    return json.loads((out / "plan.json").read_text())


def read_rtdose(path):
    """Return the dose in `path`, and x, y and z of each voxel as the DICOM standard defines them."""
    dose = pydicom.dcmread(path)
    assert dose.ImageOrientationPatient == [1, 0, 0, 0, 1, 0] and dose.DoseUnits == "GY"
    frame, row, column = np.indices(dose.pixel_array.shape)
    x0, y0, z0 = map(float, dose.ImagePositionPatient)
    x, y = x0 + column * float(dose.PixelSpacing[1]), y0 + row * float(dose.PixelSpacing[0])
    z = z0 + np.array(dose.GridFrameOffsetVector, dtype=float)[frame]
    return dose.pixel_array * float(dose.DoseGridScaling), x, y, z


def is_in_target(x, y, z):
    return (np.hypot(x - CENTRE_MM[0], y - CENTRE_MM[1]) < RADIUS_MM) & (abs(z) < HALF_LENGTH_MM)


def read_jaws(beam):
    """Return the widest opening of the jaws of `beam`, [[X1, X2], [Y1, Y2]] in mm."""
    points = [point.get("BeamLimitingDevicePositionSequence", ())[:2] for point in beam.ControlPointSequence]
    assert [pair.RTBeamLimitingDeviceType for pair in points[0]] == ["ASYMX", "ASYMY"]
    jaws = np.array([[pair.LeafJawPositions for pair in point] for point in points if point], dtype=float)
    return np.column_stack([jaws[..., 0].min(axis=0), jaws[..., 1].max(axis=0)])


def compute_target_mean_gy(dose_gy, x, y, z):
    """Return the mean of `dose_gy` [z, y, x], interpolated by SciPy at random points inside the drawn cylinder."""
    points = np.random.default_rng(0).uniform(-50, 50, (3, 400_000))
    interpolate = RegularGridInterpolator((z[:, 0, 0], y[0, :, 0], x[0, 0]), dose_gy)
    return interpolate(points[::-1, is_in_target(*points)].T).mean()


def test_rtdose_lies_on_the_drawn_target_and_body(exported):
    dose_gy, x, y, z = read_rtdose(exported[1] / "rtdose.dcm")
    mean_gy = read_summary(exported[1])["structures"]["PTV"]["mean_gy"]
    assert compute_target_mean_gy(dose_gy, x, y, z) == pytest.approx(mean_gy, rel=0.01)
    hot = dose_gy > 0.85 * dose_gy.max()  # above the entrance dose of three beams
    assert [axis[hot].mean() for axis in (x, y, z)] == pytest.approx([*CENTRE_MM, 0], abs=1.5)  # half a voxel
    reached = (dose_gy > 0) & (abs(z) < 1)
    assert [x[reached].max(), y[reached].max()] == pytest.approx(BODY_RADII_MM, abs=4)
    # Feet first, gantry 100° enters from the patient's right and a little behind.
    entering = (np.hypot(x + 70, y - 9) < 6) & (abs(z) < 6)
    assert dose_gy[entering].mean() > 2 * dose_gy[(np.hypot(x + 50, y + 42) < 6) & (abs(z) < 6)].mean()


def test_nifti_holds_the_same_dose_at_the_same_points(exported):
    dose_gy, x, y, z = read_rtdose(exported[1] / "rtdose.dcm")
    image = sitk.ReadImage(str(exported[1] / "dose.nii.gz"))
    np.testing.assert_allclose(sitk.GetArrayFromImage(image), dose_gy, atol=1e-5)
    point = image.TransformIndexToPhysicalPoint((7, 5, 3))
    assert point == pytest.approx([axis[3, 5, 7] for axis in (x, y, z)], abs=1e-3)


def test_dicom_objects_join_the_source_study(exported):
    study, out = exported
    dose, rtplan = (pydicom.dcmread(out / name) for name in ("rtdose.dcm", "rtplan.dcm"))
    for written in (dose, rtplan):
        assert (written.PatientName, written.PatientID) == (PATIENT_NAME, PATIENT_ID)
        assert (written.StudyInstanceUID, written.FrameOfReferenceUID) == (study.study_uid, study.frame_uid)
    assert rtplan.ReferencedStructureSetSequence[0].ReferencedSOPInstanceUID == study.structure_set_uid
    assert "ReferencedStructureSetSequence" not in dose  # it would announce a DVH module
    assert dose.ReferencedRTPlanSequence[0].ReferencedSOPInstanceUID == rtplan.SOPInstanceUID
    assert rtplan.ReferencedDoseSequence[0].ReferencedSOPInstanceUID == dose.SOPInstanceUID
    tagged = {path.name for path in out.iterdir() if PATIENT_ID.encode() in path.read_bytes()}
    assert tagged == {"rtdose.dcm", "rtplan.dcm"}


def test_rtplan_is_unapproved_and_has_the_beams(exported):
    rtplan = pydicom.dcmread(exported[1] / "rtplan.dcm")
    starts = [beam.ControlPointSequence[0] for beam in rtplan.BeamSequence]
    assert rtplan.ApprovalStatus == "UNAPPROVED" and rtplan.PatientSetupSequence[0].PatientPosition == "FFS"
    assert rtplan.FractionGroupSequence[0].NumberOfFractionsPlanned == 34
    assert [(start.GantryAngle, start.PatientSupportAngle) for start in starts] == [(a, 0) for a in ANGLES]
    assert list(starts[1].IsocenterPosition) == pytest.approx([*CENTRE_MM, 0], abs=1)


@pytest.fixture(scope="module")
def pelvis(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pelvis")
    write_pelvis(directory, image=None)
    return load_case(directory)


# The target lies 40 mm to the isocentre's left, 25 mm anterior and 15 mm superior. At gantry 0°, IEC X is
# to the right of someone at the foot of the couch; at 90° it points to the floor. Y points to the gantry.
@pytest.mark.parametrize(
    ("position", "x_at_0", "x_at_90", "y"),
    [("HFS", 40, -25, 15), ("HFP", -40, 25, 15), ("FFS", -40, -25, -15), ("FFP", 40, 25, -15)],
)
def test_jaws_enclose_a_target_off_the_axis(pelvis, tmp_path, position, x_at_0, x_at_90, y):
    case = replace(pelvis, position=position, isocentre_mm=(CENTRE_MM[0] - 40, CENTRE_MM[1] + 25, -15))
    scored = score_angles(case, [0, 90])
    export_plan(scored, ["rtplan"], tmp_path)
    rtplan = pydicom.dcmread(tmp_path / "rtplan.dcm")
    assert "ReferencedDoseSequence" not in rtplan
    for beam, field, x in zip(rtplan.BeamSequence, build_fields(scored), (x_at_0, x_at_90), strict=True):
        assert field.jaws_mm.mean(axis=1) == pytest.approx([x, y], abs=4)
        margins = np.ptp(field.jaws_mm, axis=1) / 2 - [RADIUS_MM, HALF_LENGTH_MM]
        assert np.all((margins > 2) & (margins < 12))
        assert read_jaws(beam) == pytest.approx(field.jaws_mm, abs=7.5)  # a beamlet without fluence is left out
        assert field.axes[:2] @ [40, -25, 15] == pytest.approx([x, y])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_malformed_patient_tags_are_copied_but_never_printed(pelvis, tmp_path, caplog):
    source = pydicom.dcmread(pelvis.dicom_source)
    source.PatientID, source.PatientBirthDate, source.StudyInstanceUID = "7" * 70, "1950-01-31", "1.02.3"
    source.save_as(tmp_path / "RS.dcm")
    scored = score_angles(replace(pelvis, dicom_source=tmp_path / "RS.dcm"), [0])
    caplog.clear()
    with warnings.catch_warnings(record=True, action="always") as printed:
        export_plan(scored, ["rtdose", "rtplan"], tmp_path / "out")
    assert [str(warning.message) for warning in printed] == [] and not caplog.text
    for name in ("rtdose.dcm", "rtplan.dcm"):
        written = pydicom.dcmread(tmp_path / "out" / name)
        assert (written.PatientID, written.PatientBirthDate) == ("7" * 70, "1950-01-31")


def test_only_dicom_exports_need_the_structure_set_to_still_be_there(pelvis, tmp_path):
    scored = score_angles(replace(pelvis, dicom_source=tmp_path / "moved.dcm"), [0])
    export_plan(scored, ["dvh"], tmp_path)
    assert (tmp_path / "dvh.csv").read_text().startswith("dose_gy,BODY")
    with pytest.raises(InputError, match=r"moved\.dcm cannot be read"):
        export_plan(scored, ["rtdose"], tmp_path)


def test_dvh_matches_the_rtdose_and_names_stay_text(exported):
    with (exported[1] / "dvh.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    table = dict(zip(header, np.array(rows, dtype=float).T, strict=True))
    assert header[-1] == "'=1+1" and set(CYLINDERS) < set(header)
    assert all(table[name][0] == 100 and table[name][-1] == 0 for name in header[1:])
    assert np.interp(68, table["dose_gy"], table["PTV"]) == pytest.approx(95, abs=0.5)
    dose_gy, *points = read_rtdose(exported[1] / "rtdose.dcm")
    area = np.trapezoid(table["PTV"] / 100, table["dose_gy"])
    assert area == pytest.approx(compute_target_mean_gy(dose_gy, *points), rel=0.01)


def read_problem(path):
    problem = dict(np.load(path))
    matrix = csr_array((problem["data"], problem["indices"], problem["indptr"]), shape=problem["shape"])
    residual = matrix @ problem["fluence"] - problem["target_gy"]
    return problem, matrix, 0.5 * problem["weights"] @ residual**2


def test_problem_reproduces_the_objective(exported):
    summary = read_summary(exported[1])
    problem, matrix, objective = read_problem(exported[1] / "problem.npz")
    assert objective == pytest.approx(summary["objective"], rel=1e-4)
    assert problem["fluence"].min() >= 0 and matrix.sum(axis=0).min() > 0
    target = problem["target_gy"] == 68
    # A voxel that the contour crosses has a row on each side of it, so the rows' centres are exact only elsewhere.
    _, voxel_indices, row_counts = np.unique(problem["voxel_mm"], axis=0, return_inverse=True, return_counts=True)
    agrees = is_in_target(*(problem["voxel_mm"] + summary["isocentre_mm"]).T) == target
    assert agrees[row_counts[voxel_indices] == 1].mean() > 0.995
    assert problem["weights"][target].sum() == pytest.approx(30)
    mean_gy = summary["normalisation"] * np.average(matrix @ problem["fluence"], weights=problem["weights"] * target)
    dose_gy, x, y, z = read_rtdose(exported[1] / "rtdose.dcm")  # which is as delivered
    interpolate = RegularGridInterpolator((z[:, 0, 0], y[0, :, 0], x[0, 0]), dose_gy)
    delivered_gy = interpolate((problem["voxel_mm"] + summary["isocentre_mm"])[target, ::-1])
    assert mean_gy == pytest.approx(np.average(delivered_gy, weights=problem["weights"][target]), rel=0.01)


def test_problem_size_is_estimated_from_a_sample(pelvis):
    scored = score_angles(pelvis, [40], objective="least_squares")
    entries = sum(rows.nnz for rows in scored.scorer.influence.iter_matrix_rows(scored.beams))
    assert export_problem.estimate_bytes(scored) == pytest.approx(8 * entries, rel=0.1)


def test_supplied_matrices_export_without_patient_tags(tmp_path):
    patient = make_supplied_cylinder()
    inputs = PlanningInputs(patient.case, patient.protocol, load_generic_machine(), None)
    chosen = plan_by_method(inputs, PlanConfig(beams=2, objective="least_squares"), "equispaced")
    export_plan(chosen, list(EXPORT_FILE_NAMES), tmp_path)
    assert read_problem(tmp_path / "problem.npz")[2] == pytest.approx(chosen.objective, rel=1e-4)
    dose, rtplan = (pydicom.dcmread(tmp_path / name) for name in ("rtdose.dcm", "rtplan.dcm"))
    assert dose.PatientName == dose.PatientID == rtplan.PatientName == rtplan.PatientID == ""
    assert dose.FrameOfReferenceUID == rtplan.FrameOfReferenceUID and dose.FrameOfReferenceUID.is_valid
    assert "ReferencedStructureSetSequence" not in rtplan and rtplan.BeamSequence[0].BeamType == "STATIC"
    fluence = np.load(tmp_path / "fluence.npz")
    matrices = [patient.case.influence.load(beam) for beam in chosen.beams]
    dose_gy = sum(matrix @ fluence["weights"][fluence["beam"] == i] for i, matrix in enumerate(matrices))
    np.testing.assert_allclose(dose_gy[patient.voxels], chosen.dose_gy.flat[patient.voxels], atol=1e-3)
    assert chosen.summary()["monitor_units"] is None and chosen.summary()["robustness"] is None
    assert read_jaws(rtplan.BeamSequence[0]) == pytest.approx(np.array([[-31, 31], [-21, 21]]), abs=2)


def test_an_image_truncated_by_a_full_disk_is_discarded(pelvis, tmp_path, monkeypatch):
    def write_half(image, path, write=sitk.WriteImage):  # as ITK does, without an error
        write(image, path)
        os.truncate(path, os.path.getsize(path) // 2)

    monkeypatch.setattr(sitk, "WriteImage", write_half)
    with pytest.raises(OSError, match="disk full"):
        export_plan(score_angles(pelvis, [0]), ["nifti"], tmp_path)
    assert not any(tmp_path.iterdir())
