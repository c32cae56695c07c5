"""Measures how much of a method's gain over the baselines remains after leaf sequencing and set-up shifts.

python -m beamzero.benchmarks.surviving_gain COHORT [METHOD [COUNT]]
"""

from __future__ import annotations

import sys

import numpy as np
from scipy.stats import bootstrap

import beamzero
from beamzero.benchmarks.timing import use_one_core
from beamzero.cases.cohort import list_cases
from beamzero.planning.config import SHIFT_MM
from beamzero.planning.plan import PlanResult
from beamzero.reports.baselines import run_baselines

BASELINES = ("equispaced", "column_generation")
STAGES = ("Ideal fluence", "Delivered", f"Delivered, mean of the {SHIFT_MM:g} mm shifts")
RESAMPLES = 2000


def get_stage_objectives(plan: PlanResult) -> list[float]:
    """Return J of `plan` at each of `STAGES`."""
    assert plan.delivered_objective and plan.robustness, plan.all_notes
    return [plan.objective, plan.delivered_objective, float(np.mean([*plan.robustness.objectives.values()]))]


def compute_gains(source: str, method: str) -> np.ndarray:
    """Return the gain [BASELINES, STAGES] in J of `method` on `source`, as a fraction of the baseline's ideal J.

    A shift raises every plan's J equally at the targets' edges, which would dilute a fraction of the shifted J.
    """
    plan = beamzero.choose_beams(source, method=method)
    others = {other.method: other for other in run_baselines(plan).plans}
    baseline = np.array([get_stage_objectives(others[name]) for name in BASELINES])
    return (baseline - get_stage_objectives(plan)) / baseline[:, :1]


def compute_remaining_interval(gains_by_case: np.ndarray) -> np.ndarray:
    """Return the 95% bootstrap interval [2, BASELINES, STAGES] of the mean gain over the mean ideal gain.

    `gains_by_case` is [patients, BASELINES, STAGES], and is resampled over patients.
    """
    samples = gains_by_case, np.broadcast_to(gains_by_case[..., :1], gains_by_case.shape)
    result = bootstrap(
        samples, lambda gain, ideal, axis: gain.mean(axis) / ideal.mean(axis),
        paired=True, n_resamples=RESAMPLES, method="percentile", random_state=np.random.default_rng(0),
    )  # fmt: skip
    return np.array(result.confidence_interval)


def main(cohort: str, method: str = "auto", count: str | None = None) -> None:
    table = np.array(
        [compute_gains(source, method) for source in list_cases(cohort, int(count) if count else None, "test")]
    )
    mean, (low, high) = table.mean(axis=0), compute_remaining_interval(table)
    print(f"{len(table)} patients, beams by {method}; 95% bootstrap intervals over patients")
    print("Dose", *(f"Gain over {name} | Left" for name in BASELINES), sep=" | ")
    for stage, label in enumerate(STAGES):
        cells = [
            f"{mean[b, stage]:.1%} | {mean[b, stage] / mean[b, 0]:.0%} ({low[b, stage]:.0%} to {high[b, stage]:.0%})"
            for b in range(len(BASELINES))
        ]
        print(label, *cells, sep=" | ")


if __name__ == "__main__":
    with use_one_core():
        main(*sys.argv[1:])
