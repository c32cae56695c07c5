"""Measures the cost of leaf sequencing in J, goals and time on a cohort, for each collimator.

python -m beamzero.benchmarks.sequencing COHORT [METHOD]
"""

from __future__ import annotations

import sys
from dataclasses import replace
from time import process_time

import numpy as np

import beamzero
from beamzero.benchmarks.timing import use_one_core
from beamzero.cases.cohort import list_cases
from beamzero.dose.machine.linac import MILLENNIUM_120, Linac, load_linac
from beamzero.planning.final_dose import compute_final_dose
from beamzero.planning.goals.metrics import check_goals

LINACS = {
    "Millennium 120, tracking jaws": load_linac("generic_6mv"),
    "Millennium 120, fixed jaws": Linac(replace(MILLENNIUM_120, jaws="fixed")),
    "Agility": load_linac("generic_agility"),
}
HEADER = ("Collimator", "Mean rise in J", "Largest", "Goals lost", "MU", "Beam-on (s)", "Fields", "Processor time (s)")


def measure_delivery(plan: beamzero.Plan, linac: Linac) -> list[float]:
    """Sequence `plan` for `linac`, and return the relative rise in J, the goal counts and the rest of `HEADER`.

    The counts are of the goals that ideal fluence meets, and of those among them that the delivered dose misses.
    """
    started = process_time()
    final = compute_final_dose(plan.scorer, plan.beams, plan.final.ideal, linac)
    seconds, delivery = process_time() - started, final.delivery
    assert delivery, final.notes
    ideal, delivered = ([g.met for g in check_goals(plan.patient, gy)] for gy in (final.ideal_gy, final.dose_gy))
    lost = sum(bool(before and not after) for before, after in zip(ideal, delivered, strict=True))
    costs = sum(delivery.monitor_units), sum(delivery.beam_on_s), sum(map(len, delivery.fields)), seconds
    return [delivery.objective / delivery.ideal_objective - 1, ideal.count(True), lost, *costs]


def main(cohort: str, method: str = "auto") -> None:
    plans = (beamzero.choose_beams(source, method=method) for source in list_cases(cohort, None, "test"))
    table = np.array([[measure_delivery(plan, linac) for linac in LINACS.values()] for plan in plans])
    print(f"{len(table)} patients, beams by {method}\n{' | '.join(HEADER)}")
    for name, (rise, met, lost, *costs) in zip(LINACS, table.transpose(1, 2, 0), strict=True):
        means = (format(cost.mean(), style) for cost, style in zip(costs, (".0f", ".0f", ".1f", ".2f"), strict=True))
        print(name, f"{rise.mean():.1%}", f"{rise.max():.1%}", f"{lost.sum():g} of {met.sum():g}", *means, sep=" | ")


if __name__ == "__main__":
    with use_one_core():
        main(*sys.argv[1:])
