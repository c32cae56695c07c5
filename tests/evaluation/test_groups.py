"""Which patients each mean covers, and how it is labelled, in the terminal and in the report."""

import re
from dataclasses import replace

import numpy as np
import pytest
from cohort_results import make_dose, make_result
from small import make_plan_config

from beamzero.cases.cohort import load_case
from beamzero.evaluation import cohort
from beamzero.evaluation.cores import SynchronousExecutor
from beamzero.evaluation.groups import group_by_coverage, group_by_prescription
from beamzero.evaluation.results import Evaluation, compute_bootstrap_interval
from beamzero.reports import figures_cohort
from beamzero.reports.cohort import list_caveats
from beamzero.scripts.evaluate import write_and_print_results


@pytest.fixture
def render_text(tmp_path, capsys, monkeypatch):
    """A function that returns an evaluation's terminal output and report as text. A figure becomes its row labels."""

    def get_row_labels(figure):
        labels = figure.axes[0].get_yticklabels() if figure.axes[0].get_xlabel() == "Gap (%)" else []
        return f"> {' '.join(label.get_text() for label in labels)} <"

    def render(evaluation):
        write_and_print_results(evaluation, tmp_path)
        page = (tmp_path / "report.html").read_text("utf-8").replace("&gt;", ">").replace("&lt;", "<")
        return [" ".join(text.split()) for text in ("".join(capsys.readouterr()), re.sub("<[^>]*>", " ", page))]

    monkeypatch.setattr(figures_cohort, "to_data_uri", get_row_labels)
    return render


def test_a_method_on_fewer_patients_is_compared_on_those_and_the_clinic_is_labelled(render_text):
    # Over its one patient, clinic would seem to beat the mean of equispaced. On that patient it is worse.
    entries = [("a", "equispaced", 10, 100), ("a", "clinic", 12, 110), ("b", "equispaced", 40, 300)]
    evaluation = Evaluation([make_result(case, method, gy, objective=j) for case, method, gy, j in entries])
    terminal, page = render_text(evaluation)
    label, subset = "clinic’s angles, re-optimised", "the 1 of 2 patients planned by every method shown"
    assert "Means over 2 patients dose unit patients equispaced Rectum mean Gy 2 25.0 Means" in terminal
    assert f"patients equispaced {label} Rectum mean Gy 1 10.0 12.0 (+2.0)" in terminal.split(f"over {subset}")[1]
    assert re.search(rf"2 patients \(synthetic\).*equispaced 200 .*{subset}.*equispaced 100 .*{label} 110 ", terminal)
    assert "Rectum mean (Gy) 1 10.0 12.0 +2.0" in page.split(f"Doses: {subset}")[1]
    whole, partial = page.split("Objective J: ")[1:]
    assert "equispaced 2 200" in whole and label not in whole
    assert "equispaced 1 100" in partial and f"{label} 1 110" in partial
    for text in (terminal, page):
        assert "not the clinic’s dose" in text and not re.search(r"\bclinic(?!’s|al| in the CSV)", text)
    assert evaluation.records()[1]["method"] == "clinic"


def test_methods_that_failed_on_different_patients_are_compared_on_the_rest():
    cases = {"x": "abc", "y": "bcd"}
    groups = group_by_coverage(Evaluation([make_result(case, method, 1) for method in cases for case in cases[method]]))
    assert [("".join(g.evaluation.cases), *g.methods) for g in groups] == [("abc", "x"), ("bcd", "y"), ("bc", "x", "y")]


@pytest.mark.parametrize(
    "names", [("Heart", "HEART", "Coeur"), ("Parotid_L", "Lt Parotid", "parotid left"), ("My organ", "MY_ORGAN") * 2]
)
def test_spellings_of_one_organ_are_one_row(names, render_text):
    evaluation = Evaluation([make_result(f"p{i}", "x", 10 + 10 * i, name) for i, name in enumerate(names[:3])])
    terminal, page = render_text(evaluation)
    assert f"{names[0]} mean Gy 3 20.0" in terminal and f"{names[0]} mean ≤ 25 Gy 3 67%" in page
    assert {row["structure"] for row in evaluation.dose_records()} == {names[0]}


def test_different_structures_keep_their_names():
    plans = [("Parotid_L", "Heart", "heart", "Cord"), ("Parotid_R", "HEART", "Cord_PRV")]
    results = [replace(make_result(p[0], "x", 1), doses=dict.fromkeys(p, make_dose(1))) for p in plans]
    assert [tuple(result.doses) for result in Evaluation(results).results] == plans


def test_doses_are_averaged_within_a_prescription(render_text):
    entries = [("boost", 2, 14, 7), ("a", 10, 41.4, 23), ("b", 14, 41.4, 23)]
    evaluation = Evaluation([make_result(c, "x", gy, targets={"PTV": rx}, fractions=n) for c, gy, rx, n in entries])
    terminal, page = render_text(evaluation)
    assert "1 patient, 14 Gy in 7 fractions dose unit patients x Rectum mean Gy 1 2.0" in terminal
    assert "2 patients, 41.4 Gy in 23 fractions dose unit patients x Rectum mean Gy 2 12.0" in terminal
    assert "Rectum mean (Gy) 2 12.0" in page.split("Doses: 2 patients, 41.4 Gy in 23 fractions")[1]
    note = "the prescriptions differ: 14 Gy in 7 fractions (boost); 41.4 Gy in 23 fractions (a, b)"
    assert note in terminal and note in page


def test_a_missing_dose_level_is_the_same_prescription_but_another_dose_or_fraction_count_is_not():
    prescriptions = [({"High": 70}, 35), ({"High": 70, "Low": 56}, 35), ({"HIGH": 70, "LOW": 54}, 35), ({"A": 70}, 28)]
    results = [make_result(str(i), "x", 1, targets=t, fractions=n) for i, (t, n) in enumerate(prescriptions)]
    assert [group.title for group in group_by_prescription(Evaluation(results))] == [
        "2 patients, 70/56 Gy in 35 fractions",
        "1 patient, 70/54 Gy in 35 fractions",
        "1 patient, 70 Gy in 28 fractions",
    ]


def test_a_copied_patient_is_planned_once_but_another_target_on_its_image_is_kept(monkeypatch):
    case = replace(load_case("synthetic:7"), synthetic=False)
    target = case.structures["PTV"]
    cases = {
        "original": case,
        "copy": replace(case, structures={name.upper(): s for name, s in case.structures.items() if name != "Bladder"}),
        "boost": replace(case, structures=case.structures | {"PTV": replace(target, voxels=target.voxels[:-200])}),
        "other": replace(load_case("synthetic:8"), synthetic=False),
    }
    monkeypatch.setattr(cohort, "load_planned_case", lambda source, *_: cases[source])
    monkeypatch.setattr(cohort, "measure_method", lambda *_: make_result("", "", 1))
    config = cohort.EvaluateConfig(**vars(make_plan_config()), out="", methods=["equispaced"])
    evaluation = cohort.evaluate(config, list(cases), SynchronousExecutor(), 1)
    assert evaluation.cases == ["original", "boost", "other"] and not evaluation.failures
    assert list_caveats(evaluation) == ["copy is a copy of original, and is counted once"]
    assert [note.split(" but ")[0] for note in evaluation.notes] == ["boost: has the image of original"]


def test_the_bootstrap_interval_of_a_large_sample_is_the_normal_one():
    values = np.random.default_rng(1).normal(size=400)
    half_width = 1.96 * values.std() / 20
    assert compute_bootstrap_interval(values) == pytest.approx(
        (values.mean() - half_width, values.mean() + half_width), abs=0.007
    )
    assert compute_bootstrap_interval(np.array([3.0])) == compute_bootstrap_interval(np.full(4, 3.0)) == (3, 3)
