"""Tests DICOM exports that span several directories, and BeamZero's output files among them."""

import shutil
from dataclasses import replace

import pytest
from dicom_writer import (
    SMALL_CT,
    assert_is_pelvis,
    build_beam_item,
    build_pelvis_rois,
    get_read_error,
    set_dicom_tags,
    write_pelvis,
    write_plan,
)

from beamzero.benchmarks.dicom_series import Study, write_ct, write_structure_set
from beamzero.cases.readers import find_cases, read_case
from beamzero.output import OutputDirectory


def write_by_series(directory):
    """Write a pelvis into the subdirectories 1-ct, 2-structures and 3-plan of `directory`, and return its `Study`."""
    study = write_pelvis(directory / "1-ct")
    for name in ("2-structures", "3-plan"):
        (directory / name).mkdir()
    (directory / "1-ct" / "RS.dcm").rename(directory / "2-structures" / "1-1.dcm")
    write_plan(directory / "3-plan" / "1-1.dcm", study, [build_beam_item(40)])
    return study


def assert_is_complete(path):
    case = read_case(path)
    assert case.hu is not None and case.clinic_angles_deg == (40,)
    assert_is_pelvis(case)


def test_the_other_series_are_found_from_any_series(tmp_path):
    directory = tmp_path / "patient" / "study"
    study = write_by_series(directory)
    for path in (directory.parent, directory):
        assert_is_complete(path)
    cone_beam = replace(study, series_uid="1.2.3", structure_set_uid="1.2.4")
    write_ct(directory / "4-cbct", cone_beam, *SMALL_CT)
    write_structure_set(directory / "5-structures" / "1-1.dcm", cone_beam, build_pelvis_rois()[:2])
    assert "2-structures/1-1.dcm, 5-structures/1-1.dcm; give one" in get_read_error(directory)
    for name in ("2-structures/1-1.dcm", "2-structures", "3-plan/1-1.dcm", "1-ct/CT004.dcm"):
        assert_is_complete(directory / name)
    assert read_case(directory / "5-structures" / "1-1.dcm").grid.shape[2] == 4


def test_the_ct_may_be_in_another_study_or_in_the_parent_directory(tmp_path):
    first, second = tmp_path / "patient" / "first", tmp_path / "patient" / "second"
    write_by_series(first)
    second.mkdir()
    for name in ("2-structures", "3-plan"):
        (first / name).rename(second / name)
    assert_is_complete(second / "2-structures" / "1-1.dcm")
    for path in list((first / "1-ct").iterdir()):
        path.rename(second / path.name)
    assert_is_complete(second / "2-structures" / "1-1.dcm")


def test_a_collection_is_a_cohort_of_patients(tmp_path):
    for name in ("a", "b"):
        write_by_series(tmp_path / name / "study")
    (tmp_path / "LICENSE").write_text("Made up")
    assert find_cases(tmp_path) == [tmp_path / "a", tmp_path / "b"]


def test_another_patients_ct_is_never_taken(tmp_path):
    directory = tmp_path / "cohort"
    study = write_pelvis(directory / "a", image=None)
    write_ct(directory / "same ID", Study(), *SMALL_CT)
    write_ct(directory / "same UIDs", replace(study, patient_id="OTHER"), *SMALL_CT)
    assert read_case(directory / "a").hu is None and read_case(directory / "a" / "RS.dcm").hu is None


def test_the_ct_of_another_case_is_used_only_if_a_file_is_passed(tmp_path):
    study = write_pelvis(tmp_path / "first")
    second = write_structure_set(tmp_path / "second" / "RS.dcm", study, build_pelvis_rois()[:2])
    case = read_case(second.parent)
    assert case.hu is None and "give this one's file as the case" in case.notes[1]
    assert read_case(second).hu is not None


def write_export(directory, study, has_manifest):
    """Write the files of `beamzero plan` for `study` into `directory`, with a manifest if `has_manifest` is true."""
    output = OutputDirectory(directory)
    for name in ("plan.json", "report.html", "dose.nii.gz", "dvh.csv"):
        output.write_text(name, "")
    for name, modality in (("rtplan.dcm", "RTPLAN"), ("rtdose.dcm", "RTDOSE")):
        with output.stage_files() as staged_files, staged_files.create_file(name) as path:
            set_dicom_tags(write_plan(path, study, [build_beam_item(123)]), Manufacturer="BeamZero", Modality=modality)
    if not has_manifest:
        (directory / ".beamzero-files.json").unlink()


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("out", [".", "runs/plan", "3-plan"])
def test_an_export_does_not_change_the_case(tmp_path, out, has_manifest):
    directory = tmp_path / "patient"
    write_export(directory / out, write_by_series(directory), has_manifest)
    for path in (directory, directory / "2-structures" / "1-1.dcm", tmp_path):
        case = read_case(path)
        assert (case.clinic_angles_deg, case.notes) == ((40,), ())
    assert find_cases(directory) == [directory]


def test_a_clinic_plan_that_overwrites_an_export_is_read(tmp_path):
    study = write_pelvis(tmp_path, image=None)
    write_export(tmp_path, study, has_manifest=True)
    assert read_case(tmp_path).clinic_angles_deg == ()
    write_plan(tmp_path / "rtplan.dcm", study, [build_beam_item(40)])
    assert read_case(tmp_path).clinic_angles_deg == (40,)


@pytest.mark.parametrize("has_manifest", [True, False])
@pytest.mark.parametrize("patients", [["a"], ["a", "b"]])
def test_output_directories_in_a_cohort_are_not_patients(tmp_path, request, patients, has_manifest):
    for name in patients:
        study = write_pelvis(tmp_path / name, image=None)
    for out in (".", "a", "plan", "runs/plan"):
        write_export(tmp_path / out, study, has_manifest)
    OutputDirectory(tmp_path / "interrupted" / "cache" / "0a").write_text("result.json", "{}")
    (tmp_path / "results").mkdir()
    for name in ("results.csv", "report.html", "my notes.txt"):
        (tmp_path / "results" / name).touch()
    shutil.copytree(request.config.rootpath / "tests" / "stored" / "0.2.0", tmp_path / "run")
    assert [path.name for path in find_cases(tmp_path)] == patients
