"""What `plan` refuses before it searches, and what it may touch in its output directory."""

import errno
import json
import shutil
from dataclasses import replace

import pytest
from dicom_writer import write_pelvis
from small import COARSE_OPTIONS

from beamzero import Sweep, score_angles, write_report
from beamzero.cases.cohort import list_cases, load_case
from beamzero.cases.digest import compute_digest
from beamzero.exports import kinds
from beamzero.exports import problem as export_problem
from beamzero.output import MANIFEST_NAME
from beamzero.planning.selectors import classical
from beamzero.reports import plan_directory
from beamzero.scripts.main import main


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    directory = tmp_path_factory.mktemp("case")
    write_pelvis(directory, image=None)
    return directory


@pytest.fixture
def read_error(case, monkeypatch, capsys):
    """Return a function that runs a plan, which must fail before its search, and returns the error message."""
    monkeypatch.setattr(classical, "run_annealing", lambda attempt: pytest.fail("the search started"))

    def run_plan(out, *options):
        assert main(["plan", f"case={case}", f"out={out}", "method=annealing", *options]) == 2
        return capsys.readouterr().err

    return run_plan


def test_unknown_and_impossible_exports(read_error, tmp_path):
    assert "unknown export 'pdf'; choose from rtdose" in read_error(tmp_path, "export=[dvh,pdf]")
    assert "needs objective=least_squares" in read_error(tmp_path, "export=[problem]")
    assert not any(tmp_path.iterdir())


def test_a_problem_over_the_limit(read_error, tmp_path, monkeypatch):
    monkeypatch.setattr(export_problem, "MAX_BYTES", 10**6)
    message = read_error(tmp_path, "export=[problem]", "objective=least_squares")
    assert "over the limit of 0.001 GB" in message and "fmo.full.voxels=" in message


def test_user_files_are_never_overwritten(read_error, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert "report.html, which BeamZero did not write" in read_error(tmp_path)
    assert "cannot write to the directory" in read_error(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text() == "mine"


def test_a_new_plan_removes_stale_exports_but_not_edited_ones(case, tmp_path):
    command = ["plan", f"case={case}", f"out={tmp_path}", "candidates=12"]
    (tmp_path / "thesis.txt").write_text("mine")
    assert main([*command, "angles=[0,120]", "export=[rtdose,dvh]"]) == 0
    (tmp_path / "dvh.csv").write_text("edited")
    assert main([*command, "angles=[30,150]"]) == 0
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {MANIFEST_NAME, "plan.json", "report.html", "dvh.csv", "thesis.txt"}
    summary = json.loads((tmp_path / "plan.json").read_text())
    assert summary["angles_deg"] == [30, 150] and (tmp_path / "dvh.csv").read_text() == "edited"
    assert "dvh.csv in the output directory is not this plan's" in summary["notes"]
    assert "30° 150°" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.fixture
def without_report(monkeypatch):
    monkeypatch.setattr(plan_directory, "run_baselines", lambda *arguments: plan_directory.Baselines())
    monkeypatch.setattr(plan_directory, "render_plan_report", lambda plan, *arguments: str(plan.angles_deg))


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != MANIFEST_NAME}


@pytest.mark.usefixtures("without_report")
def test_a_second_patient_without_out_keeps_the_first_ones_results(case, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_pelvis(second_case := tmp_path / "second", image=None)  # the same anatomy under other UIDs
    options = ["angles=[0]", "shift_mm=0", "sequence=false", *COARSE_OPTIONS]
    assert main(["plan", f"case={case}", "export=[dicom]", *options]) == 0
    first_files = read_files(tmp_path / "runs" / "plan")
    for _ in range(2):
        assert main(["plan", f"case={second_case}", *options]) == 0
    assert capsys.readouterr().err.count("plan.old") == 1
    assert read_files(tmp_path / "runs" / "plan.old") == first_files
    assert read_files(tmp_path / "runs" / "plan").keys() == {"plan.json", "report.html"}
    assert not (tmp_path / "runs" / "plan.old2").exists()
    assert list_cases(str(tmp_path), None, "test") == [str(second_case)]


@pytest.mark.usefixtures("without_report")
def test_a_failed_last_export_leaves_the_earlier_plan(case, tmp_path, monkeypatch):
    plan = score_angles(load_case(case), [0], sequence=False, shift_mm=0)
    plan.write(tmp_path, ["rtdose", "dvh"])
    expected_files = read_files(tmp_path)

    def raise_disk_full(plan, path):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(kinds, "write_fluence", raise_disk_full)
    with pytest.raises(OSError, match=r"fluence\.npz: No space left"):
        replace(plan, notes=("changed",)).write(tmp_path, ["rtdose", "fluence"])
    assert read_files(tmp_path) == expected_files


@pytest.mark.usefixtures("without_report")
def test_a_study_of_another_case_does_not_join_a_plan(case, tmp_path, monkeypatch):
    monkeypatch.setattr(plan_directory, "format_study_table", lambda study: "table")
    monkeypatch.setattr(plan_directory, "format_study_page", lambda study: "page")
    first_plan, second_plan = (
        score_angles(load_case(source), [0], sequence=False, shift_mm=0) for source in (case, "synthetic")
    )
    first_plan.write(tmp_path / "plan")
    write_report(Sweep(first_plan, {}, {}), tmp_path / "plan")
    first_files = read_files(tmp_path / "plan")
    assert first_files.keys() == {"plan.json", "report.html", "sweep.csv", "sweep.html"}
    write_report(Sweep(second_plan, {}, {}), tmp_path / "plan")
    assert read_files(tmp_path / "plan").keys() == {"sweep.csv", "sweep.html"}
    assert read_files(tmp_path / "plan.old") == first_files


@pytest.mark.parametrize("kind", ["dicom", "openkbp"])
def test_output_among_the_patients_changes_neither_them_nor_the_cohort(kind, tmp_path, request):
    patient = tmp_path / "patient"
    if kind == "dicom":
        write_pelvis(patient)
    else:
        shutil.copytree(min(request.getfixturevalue("openkbp").iterdir()), patient)
    before = compute_digest(load_case(patient))
    options = [f"case={patient}", "angles=[0,120]", "export=[dicom,nifti,dvh]", *COARSE_OPTIONS]
    assert main(["plan", *options, f"out={patient}"]) == 0
    assert main(["inspect", f"case={patient}", f"out={tmp_path}/notes/of/case.json"]) == 0
    assert compute_digest(load_case(patient)) == before
    assert list_cases(str(tmp_path), None, "test") == [str(patient)]
