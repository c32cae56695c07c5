"""Prints the Markdown tables of docs/techniques.md from the results.csv files of studies with arms.

python -m beamzero.benchmarks.figures.arc_tables RESULTS_CSV... [--ideal COHORT]
"""

from __future__ import annotations

import argparse
import csv
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

from beamzero.cases.planned_case import load_planned_case
from beamzero.delivery.traced import compute_dose_objective
from beamzero.evaluation.results import compute_bootstrap_interval
from beamzero.fmo.scorer import Scorer
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import PlanningInputs

MEAN_COLUMNS = ("delivered_objective", "goals_met", "monitor_units", "treatment_time_s")
PAIRS = (("vmat", "even"), ("vmat", "coplanar"), ("vmat", "noncoplanar"), ("hybrid", "vmat"), ("hybrid", "gradient"))
IDEAL_BEAM_COUNT, IDEAL_CACHE_MB = 36, 2000


def compute_ideal_objective(source: Path) -> float:
    """Return J's dose terms for IDEAL_BEAM_COUNT evenly spaced beams with ideal fluence, on the case at `source`."""
    config = PlanConfig(candidates=IDEAL_BEAM_COUNT)
    setup = PlanningInputs.from_case(load_planned_case(str(source), config, None), config).build_task(config).setup
    fmo = replace(setup.config, cache_mb=IDEAL_CACHE_MB)
    scorer = Scorer(replace(setup, config=fmo), full=True)
    return compute_dose_objective(scorer, scorer.compute_dose_gy(tuple(range(IDEAL_BEAM_COUNT))))


def format_change(label: str, objectives: np.ndarray, reference: np.ndarray) -> str:
    """Return the table row of the mean relative change from `reference` to `objectives`, both [patients]."""
    changes = objectives / reference - 1
    low, high = compute_bootstrap_interval(changes)
    return f"| {label} | {changes.mean():+.1%} ({low:+.1%} to {high:+.1%}) | {(changes < 0).sum()} of {len(changes)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument("--ideal", type=Path, help="the directory of the cases, to compare vmat with ideal beams")
    arguments, rows_by_arm = parser.parse_args(), defaultdict(list)
    for path in arguments.results:
        for row in csv.DictReader(path.read_text("utf-8").splitlines()):
            rows_by_arm[row["arm"]].append(row)
    objectives = {arm: np.array([float(r["delivered_objective"]) for r in rows]) for arm, rows in rows_by_arm.items()}
    print("| Arm | J | Goals met | MU | Treatment time (s) |\n|---|---|---|---|---|")
    for arm, rows in rows_by_arm.items():
        means = (np.mean([float(row[column]) for row in rows]) for column in MEAN_COLUMNS)
        print(f"| {arm} |", " | ".join(f"{mean:.1f}" for mean in means), "|")
    print("\n| Comparison | Change in J | Lower in |\n|---|---|---|")
    for arm, reference in PAIRS:
        if {arm, reference} <= objectives.keys():
            print(format_change(f"{arm} against {reference}", objectives[arm], objectives[reference]))
    if arguments.ideal:
        ideal = np.array([compute_ideal_objective(arguments.ideal / row["case"]) for row in rows_by_arm["vmat"]])
        print(format_change(f"vmat against {IDEAL_BEAM_COUNT} ideal beams", objectives["vmat"], ideal))


if __name__ == "__main__":
    main()
