"""A cohort's doses: doses.csv, the paired differences and the mean histograms."""

import csv

import numpy as np
import pytest
from cohort_results import make_result
from scipy import stats
from small import COARSE_OPTIONS, load_small_inputs, make_plan_config, plan_by_method

from beamzero.cases.protocols.goals import Goal
from beamzero.evaluation.doses import compute_structure_doses, get_metric_name
from beamzero.evaluation.groups import group_by_coverage
from beamzero.evaluation.paired_doses import compute_cohort_dvhs, compute_dose_rows
from beamzero.evaluation.results import Evaluation, Result
from beamzero.reports.cohort import render_cohort_report
from beamzero.scripts.main import main


def test_doses_are_those_of_the_plan_whether_measured_or_cached(tmp_path):
    options = ["evaluate", "cases=synthetic:7", "methods=[equispaced]", "workers=1", f"out={tmp_path}"]
    options += [*COARSE_OPTIONS, "fmo.full.voxels=3000"]
    tables = []
    for _ in range(2):
        assert main(options) == 0
        tables.append((tmp_path / "doses.csv").read_text())
    assert tables[0] == tables[1] and "from the cache" in (tmp_path / "report.html").read_text("utf-8")
    rows = list(csv.DictReader(tables[0].splitlines()))
    values = {(row["structure"], row["metric"], row["unit"]): float(row["value"]) for row in rows}
    assert len(values) == len(rows)
    plan = plan_by_method(load_small_inputs(), make_plan_config(), "equispaced")
    rectum_gy = plan.dose_gy.flat[plan.patient.case.structures["Rectum"].voxels]
    assert values["Rectum", "mean", "Gy"] == pytest.approx(rectum_gy.mean(), rel=1e-3)
    assert values["Rectum", "V50", "%"] == pytest.approx(100 * np.mean(rectum_gy >= 50), abs=0.2)
    assert values["PTV", "D95", "Gy"] == pytest.approx(68, abs=0.1)
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (row["prescription_gy"], row["fractions"]) == ("68.0", str(plan.patient.protocol.fractions))
    for name in ("delivered_objective", "monitor_units"):
        assert float(row[name]) == pytest.approx(getattr(plan, name), rel=0.02)
    measured = Result(
        "a",
        "x",
        0,
        [0.0],
        1,
        1,
        0,
        0.0,
        {},
        [],
        None,
        True,
        [],
        doses=compute_structure_doses(plan.patient, plan.dose_gy),
    )
    dvh = next(
        dvh for dvh in compute_cohort_dvhs(*group_by_coverage(Evaluation([measured]))) if dvh.structure == "Rectum"
    )
    assert dvh.percent["x"][0] == pytest.approx(100 * np.mean(rectum_gy >= dvh.levels_gy[:, None], axis=1), abs=0.6)


def test_differences_are_paired_by_patient_after_averaging_seeds():
    rng = np.random.default_rng(0)
    reference_gy, gains = rng.uniform(10, 60, 40), rng.normal(1, 1, 40)
    results = [make_result(f"p{i}", "equispaced", dose) for i, dose in enumerate(reference_gy)]
    for seed, noise in enumerate((-3, 3)):
        results += [
            make_result(f"p{i}", "search", dose + noise, seed=seed) for i, dose in enumerate(reference_gy - gains)
        ][::-1]
    results += [make_result("p0", "clinic", reference_gy[0] + 2), make_result("unpaired", "search", 500)]
    search_only, paired, with_clinic = group_by_coverage(Evaluation(results))
    assert search_only.methods == ["search"] and paired.methods == ["equispaced", "search"]
    (row,) = compute_dose_rows(paired)
    search = row.by_method["search"]
    assert row.case_count == 40 and search.mean == pytest.approx(np.mean(reference_gy - gains))
    assert search.difference == pytest.approx(-gains.mean())
    assert search.interval == pytest.approx(stats.ttest_rel(reference_gy - gains, reference_gy).confidence_interval())
    assert [row.get_verdict(method) for method in paired.methods] == ["", "better"]
    (row,) = compute_dose_rows(with_clinic)
    clinic = row.by_method["clinic"]
    assert (row.case_count, clinic.difference, clinic.interval) == (1, pytest.approx(2), None)
    assert row.by_method["equispaced"].mean == reference_gy[0]
    (dvh,) = compute_cohort_dvhs(paired)
    assert list(dvh.percent) == ["equispaced", "search"] and dvh.case_count == 40
    expected_percent = 100 * np.clip(1 - dvh.levels_gy / (2 * reference_gy[:, None]), 0, 1)
    assert dvh.percent["equispaced"] == pytest.approx(expected_percent)


def test_the_report_leads_with_doses_and_names_stay_text():
    doses = {"x": (20, 30), "y": (21, 32)}
    evaluation = Evaluation([make_result(f"p{i}", m, gy, "=<i>") for m in doses for i, gy in enumerate(doses[m])])
    page = " ".join(render_cohort_report(evaluation).split())
    assert page.index("-1.5 (-7.9 to +4.9)") < page.index("Cohort dose-volume") < page.index("Objective J")
    assert "<i>" not in page and ",'=<i>,mean," in evaluation.format_doses_csv()
    assert evaluation.dose_records()[0]["structure"] == "=<i>"


def test_each_quantity_has_one_name():
    goals = [("Dmean", 1), ("d95%", 1), ("D0,03 cc", 1), ("v20Gy", "30%"), ("V20", "9 cc"), ("V95%", 1), ("CV15", 7)]
    names = [get_metric_name(Goal(metric=metric, at_most=limit)) for metric, limit in goals]
    assert names == ["mean", "D95", "D0.03cc", "V20", "V20[cc]", "V95%", "CV15"]
