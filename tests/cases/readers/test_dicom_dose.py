"""Tests the resampling of an RTDOSE, the choice among several, and its display in the report."""

from dataclasses import replace

import numpy as np
import pydicom
import pytest
from dicom_writer import build_beam_item, build_pelvis_rois, set_dicom_tags, write_pelvis, write_plan
from pydicom import uid

from beamzero import score_angles
from beamzero.benchmarks.dicom_series import make_dataset, make_item, write_structure_set
from beamzero.cases.case import PlanDose
from beamzero.cases.readers import read_case


def compute_ramp_gy(points_mm):
    """Return the dose in Gy of a linear ramp at `points_mm` [..., 3]."""
    return 50 + points_mm @ [0.2, -0.1, 0.3]


def write_dose(path, study, plan=None, scale=1.0, signs=(1, 1), first_mm=0.0, frames=17, beam_number=None, **tags):
    """Write an RTDOSE of `scale` times the ramp. Its rows are 5 mm apart, its columns 4 mm, and its frames uneven."""
    along_row, along_column = np.diag([*signs, 1])[:2]
    normal = np.cross(along_row, along_column)
    corner_mm, offsets_mm = -100 * along_row - 75 * along_column - 40 * normal, np.arange(frames) * 5.0
    offsets_mm[1::2] += 1
    frame, row, column = (index[..., None] for index in np.indices((frames, 31, 51)))
    dose_gy = scale * compute_ramp_gy(
        corner_mm + 4 * column * along_row + 5 * row * along_column + offsets_mm[frame] * normal
    )
    group = make_item(ReferencedBeamSequence=[make_item(ReferencedBeamNumber=beam_number)])
    reference = {"ReferencedFractionGroupSequence": [group]} if beam_number else {}
    plans = [make_item(ReferencedSOPInstanceUID=pydicom.dcmread(plan).SOPInstanceUID, **reference)] if plan else []
    dose = make_dataset(study, "RTDOSE", uid.RTDoseStorage, ReferencedRTPlanSequence=plans)
    dose.set_pixel_data(np.rint(dose_gy * 500).astype(np.uint16), "MONOCHROME2", 16)
    dose.update(
        make_item(
            FrameOfReferenceUID=study.frame_uid,
            ImagePositionPatient=corner_mm.tolist(),
            ImageOrientationPatient=[*along_row.tolist(), *along_column.tolist()],
            PixelSpacing=[5, 4],
            GridFrameOffsetVector=(first_mm + offsets_mm).tolist(),
            DoseGridScaling=0.002,
            DoseUnits="GY",
            DoseSummationType="BEAM" if beam_number else "PLAN",
        )
    )
    dose.update(make_item(**tags))
    dose.save_as(path, enforce_file_format=True)
    return path


@pytest.fixture
def study(tmp_path):
    return write_pelvis(tmp_path, image=None)


def is_ramp(case, scale=1.0):
    voxels = np.flatnonzero(case.body)
    return np.allclose(
        case.clinic_dose_gy.flat[voxels], scale * compute_ramp_gy(case.grid.compute_points_mm(voxels)), atol=0.01
    )


@pytest.mark.parametrize("layout", [{}, {"signs": (-1, 1)}, {"signs": (-1, -1)}, {"first_mm": -40.0}])
def test_the_dose_is_sampled_at_its_dicom_coordinates(tmp_path, study, layout):
    write_dose(tmp_path / "RD.dcm", study, **layout)
    case = read_case(tmp_path)
    assert is_ramp(case) and not case.clinic_dose_gy[~case.body].any() and "RTDOSE" not in " ".join(case.notes)


def test_the_plan_or_the_user_chooses_among_doses(tmp_path, study):
    for name, scale in (("a", 1), ("b", 0.5)):
        write_dose(
            tmp_path / f"RD{name}.dcm",
            study,
            write_plan(tmp_path / f"RP{name}.dcm", study, [build_beam_item(0)]),
            scale,
        )
    assert read_case(tmp_path).clinic_dose_gy is None and "There are 2 plan doses" in " ".join(
        read_case(tmp_path).notes
    )
    assert is_ramp(read_case(tmp_path / "RPb.dcm"), 0.5) and is_ramp(read_case(tmp_path / "RDa.dcm"))


def test_beam_doses_are_summed_only_if_all_are_there(tmp_path, study):
    plan = write_plan(tmp_path / "RP.dcm", study, [build_beam_item(0, BeamNumber=1), build_beam_item(90, BeamNumber=2)])
    write_dose(tmp_path / "RD1.dcm", study, plan, 0.25, beam_number=1)
    assert read_case(tmp_path).clinic_dose_gy is None and "not one for each beam" in read_case(tmp_path).notes[-1]
    write_dose(tmp_path / "RD2.dcm", study, plan, 0.75, beam_number=2)
    assert is_ramp(read_case(tmp_path))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"DoseUnits": "RELATIVE"}, "none is the physical dose"),
        ({"DoseType": "EFFECTIVE"}, "none is the physical dose"),
        ({"DoseSummationType": "CONTROL_POINT"}, "none is the physical dose"),
        ({"DoseSummationType": "FRACTION_SESSION"}, "no plan is in use"),
        ({"DoseSummationType": "MULTI_PLAN"}, "sum of several plans"),
        ({"NumberOfFrames": 1}, "a single plane"),
        ({"FrameOfReferenceUID": "1.2.3"}, "none is the physical dose"),
        ({"DoseGridScaling": 0.2}, "implausible"),
        ({"PixelData": b"\0\0"}, "damaged"),
        ({"Rows": 60000, "Columns": 60000}, "too large"),
        ({"PixelSpacing": [0, 0]}, "not shown"),
    ],
)
def test_an_unusable_dose_gives_a_note_and_no_error(tmp_path, study, tags, cause):
    set_dicom_tags(write_dose(tmp_path / "Roe.dcm", study), **tags)
    case = read_case(tmp_path)
    notes = " ".join(case.notes)
    assert case.clinic_dose_gy is None and cause in notes and "Roe" not in notes


def write_grouped_plan(path, study, fraction_counts, dose_gy=None):
    """Write a plan whose fraction group n has `fraction_counts[n - 1]` fractions of the beams 2n - 1 and 2n."""
    groups = [
        make_item(
            FractionGroupNumber=number,
            NumberOfFractionsPlanned=count,
            ReferencedBeamSequence=[make_item(ReferencedBeamNumber=2 * number - offset) for offset in (1, 0)],
        )
        for number, count in enumerate(fraction_counts, start=1)
    ]
    beams = [build_beam_item(10 * number, BeamNumber=number) for number in range(1, 2 * len(groups) + 1)]
    references = [make_item(DoseReferenceType="TARGET", TargetPrescriptionDose=dose_gy)]
    return write_plan(path, study, beams, FractionGroupSequence=groups, DoseReferenceSequence=references)


def write_group_dose(path, study, plan, group_number, scale, summation_type="FRACTION"):
    group = make_item(ReferencedFractionGroupNumber=group_number)
    plans = [
        make_item(
            ReferencedSOPInstanceUID=pydicom.dcmread(plan).SOPInstanceUID, ReferencedFractionGroupSequence=[group]
        )
    ]
    return write_dose(path, study, scale=scale, DoseSummationType=summation_type, ReferencedRTPlanSequence=plans)


def test_a_fraction_dose_is_the_whole_course_of_the_only_group(tmp_path, study):
    plan = write_grouped_plan(tmp_path / "RP.dcm", study, [25], dose_gy=50)
    write_group_dose(tmp_path / "RD.dcm", study, plan, 1, scale=1)
    assert is_ramp(read_case(tmp_path))
    plan.unlink()
    case = read_case(tmp_path)
    assert is_ramp(case) and "one fraction group" in case.notes[-1]


@pytest.mark.parametrize(("summation_type", "scales"), [("FRACTION", (0.8, 0.2)), ("FRACTION_SESSION", (0.2, 0.1))])
def test_group_doses_are_summed_only_if_all_are_there(tmp_path, study, summation_type, scales):
    plan = write_grouped_plan(tmp_path / "RP.dcm", study, [4, 2])
    write_group_dose(tmp_path / "RD1.dcm", study, plan, 1, scales[0], summation_type)
    case = read_case(tmp_path)
    assert case.clinic_dose_gy is None and "not one for each fraction group" in case.notes[-1]
    write_group_dose(tmp_path / "RD2.dcm", study, plan, 2, scales[1], summation_type)
    assert is_ramp(read_case(tmp_path))


@pytest.mark.parametrize(("fraction_count", "dose_gy"), [(5, 50), (25, None)])
def test_one_fraction_labelled_as_all_is_not_shown(tmp_path, study, fraction_count, dose_gy):
    plan = write_grouped_plan(tmp_path / "RP.dcm", study, [fraction_count], dose_gy)
    write_group_dose(tmp_path / "RD.dcm", study, plan, 1, scale=1 / fraction_count)
    case = read_case(tmp_path)
    assert case.clinic_dose_gy is None and f"too low for {fraction_count} fractions" in case.notes[-1]


@pytest.mark.parametrize("summation_type", ["MULTI_PLAN", "PLAN"])
def test_a_sum_of_plans_is_shown_only_as_the_case_and_without_a_plan(tmp_path, study, summation_type):
    plan = write_grouped_plan(tmp_path / "RP.dcm", study, [15], dose_gy=30)
    plans = [make_item(ReferencedSOPInstanceUID=value) for value in (pydicom.dcmread(plan).SOPInstanceUID, "1.2.3")]
    total = write_dose(tmp_path / "sum.dcm", study, DoseSummationType=summation_type, ReferencedRTPlanSequence=plans)
    case = read_case(tmp_path)
    assert case.clinic_dose_gy is None and "sum of 2 plans" in case.notes[-1]
    write_dose(tmp_path / "RD.dcm", study, plan, scale=0.6)
    assert is_ramp(read_case(tmp_path), 0.6)
    case = read_case(total)
    assert is_ramp(case) and case.plan_ambiguity and not case.plan_doses and not case.clinic_beams_deg


def test_a_beam_adds_no_dose_outside_its_grid(tmp_path, study):
    plan = write_grouped_plan(tmp_path / "RP.dcm", study, [25])
    write_dose(tmp_path / "RD1.dcm", study, plan, 0.75, beam_number=1)
    write_dose(tmp_path / "RD2.dcm", study, plan, 0.25, beam_number=2, frames=9)  # up to z = 2 mm
    write_dose(tmp_path / "RD9.dcm", study, plan, 0.0, beam_number=9)  # of a set-up field
    case = read_case(tmp_path / "RD1.dcm")
    voxels = np.flatnonzero(case.body)
    points_mm = case.grid.compute_points_mm(voxels)
    scales = case.clinic_dose_gy.flat[voxels] / compute_ramp_gy(points_mm)
    assert scales[points_mm[:, 2] <= 0] == pytest.approx(1, abs=0.001)
    assert scales[points_mm[:, 2] > 2] == pytest.approx(0.75, abs=0.001)


def test_a_dose_passed_as_the_case_selects_its_plan_and_structure_set(tmp_path, study):
    other_study = replace(study, structure_set_uid="1.2.3")
    write_structure_set(tmp_path / "RS2.dcm", other_study, build_pelvis_rois()[:2])
    write_grouped_plan(tmp_path / "RP1.dcm", study, [23], dose_gy=46)
    boost = write_grouped_plan(tmp_path / "RP2.dcm", other_study, [16], dose_gy=32)
    case = read_case(write_dose(tmp_path / "RD.dcm", study, boost))
    assert (case.plan_doses, case.plan_fractions, len(case.structures)) == ((PlanDose(32),), 16, 2) and is_ramp(case)
    boost.unlink()
    (tmp_path / "RS2.dcm").unlink()
    case = read_case(tmp_path / "RD.dcm")
    assert is_ramp(case) and not case.plan_doses and "references none of the 1 plan(s)" in " ".join(case.notes)


def test_the_dose_of_one_of_several_plans_is_not_shown(tmp_path, study):
    write_grouped_plan(tmp_path / "RP1.dcm", study, [23], dose_gy=46)
    write_dose(tmp_path / "RD.dcm", study, write_grouped_plan(tmp_path / "RP2.dcm", study, [16], dose_gy=32))
    case = read_case(tmp_path)
    assert case.clinic_dose_gy is None and "46 Gy in 23 fractions; 32 Gy in 16 fractions" in case.plan_ambiguity


@pytest.mark.parametrize("signs", [(1, 1), (-1, 1)])
def test_single_frame_files_are_stacked_unless_some_are_missing(tmp_path, study, signs):
    source = write_dose(tmp_path / "RD.dcm", study, signs=signs)
    dose = pydicom.dcmread(source)
    source.unlink()
    corner_mm, frames = list(dose.ImagePositionPatient), zip(dose.GridFrameOffsetVector, dose.pixel_array, strict=True)
    del dose.GridFrameOffsetVector, dose.NumberOfFrames
    for index, (offset_mm, pixels) in enumerate(frames):
        dose.ImagePositionPatient = [*corner_mm[:2], corner_mm[2] + signs[0] * offset_mm]
        dose.SOPInstanceUID, dose.PixelData = uid.generate_uid(), pixels.tobytes()
        dose.save_as(tmp_path / f"RD{index * 7 % 17}.dcm")
    assert is_ramp(read_case(tmp_path)) and is_ramp(read_case(tmp_path / "RD3.dcm"))
    for index in (7, 8):
        (tmp_path / f"RD{index * 7 % 17}.dcm").unlink()
    assert "missing or repeated frames" in read_case(tmp_path).notes[-1]


def test_the_report_shows_the_dose_and_what_it_does_not_cover(tmp_path, study):
    write_dose(tmp_path / "RD.dcm", study, frames=12)  # up to z = 16 mm
    scored = score_angles(tmp_path, [0, 120], prescription=54)
    report = scored.write(tmp_path / "out", "rtdose")[1].read_text("utf-8")
    coverage = scored.summary()["clinic_goals"][0]
    expected_gy = np.quantile(compute_ramp_gy(scored.patient.target_mm), 0.05)
    assert coverage["goal"].startswith("PTV D95") and coverage["value"] == pytest.approx(expected_gy, abs=0.1)
    assert "another dose engine" in report and f"{coverage['value']:.1f} Gy ✗" in report
    assert "does not cover all of BODY, Rectum:" in report
    assert np.array_equal(read_case(tmp_path).clinic_dose_gy, scored.patient.case.clinic_dose_gy)  # ignores the export
