"""Compares protocols of goals alone with written penalties on head-and-neck patients.

python -m beamzero.benchmarks.goals COHORT
"""

from __future__ import annotations

import sys

import numpy as np

import beamzero
from beamzero.benchmarks.timing import use_one_core
from beamzero.cases.cohort import list_cases

PROTOCOLS = ("head_and_neck", "head_and_neck_goals")
COLUMNS = ("goals met", "goals assessed", "D95 (%)", "D99 (%)", "lowest D99 (%)", "highest target's D2 (%)")


def measure_plan(plan: beamzero.Plan) -> list[float]:
    """Return the value of each of `COLUMNS` for `plan`. Doses are in percent of each target's prescription."""
    patient, dose_gy = plan.patient, plan.dose_gy
    d95, d99, d2 = (
        [100 * patient.sample_dose(dose_gy, n).compute_metric(metric) / gy for n, gy in patient.targets.items()]
        for metric in ("D95", "D99", "D2")
    )
    verdicts = [goal.met for goal in plan.goals if goal.met is not None]
    return [sum(verdicts), len(verdicts), float(np.mean(d95)), float(np.mean(d99)), min(d99), d2[0]]


def compare_protocols(sources: list[str]) -> np.ndarray:
    """Return the metrics [sources, PROTOCOLS, COLUMNS], with the beams of `policy` under the written penalties."""
    outcomes = []
    for case in map(beamzero.load_case, sources):
        written = beamzero.choose_beams(case, method="policy", protocol=PROTOCOLS[0])
        tuned = beamzero.score_angles(case, written.angles_deg, protocol=PROTOCOLS[1])
        outcomes.append([measure_plan(written), measure_plan(tuned)])
    return np.array(outcomes)


if __name__ == "__main__":
    with use_one_core():
        table = compare_protocols(list_cases(sys.argv[1], None, "test"))
    change = table[:, 1] - table[:, 0]
    errors = change.std(axis=0, ddof=1) / np.sqrt(len(table))
    rows = [[name, *(f"{value:.2f}" for value in table[:, i].mean(axis=0))] for i, name in enumerate(PROTOCOLS)]
    rows.append(["change", *(f"{m:+.2f} ± {e:.2f}" for m, e in zip(change.mean(axis=0), errors, strict=True))])
    print(f"Means over {len(table)} patients, with standard errors")
    print("\n".join(" | ".join(row) for row in [["protocol", *COLUMNS], *rows]))
