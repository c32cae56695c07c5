"""Prints the ratio of J at full fidelity to J at search fidelity on generated patients, for two beam sets of each.

python -m beamzero.benchmarks.search_fidelity COUNT SITE...
"""

from __future__ import annotations

import sys
from itertools import cycle

import numpy as np

from beamzero.benchmarks.speed.walk import load_default_task
from beamzero.fmo.scorer import Scorer

FIRST_SEED = 2_000_000


def compute_objective_ratios(source: str) -> np.ndarray:
    """Return full J over search J for the equispaced set and one random set of the case `source`."""
    task = load_default_task(source)
    sets = [task.rules.equispaced(), task.rules.random(np.random.default_rng(0))]
    return Scorer(task.setup, full=True).score(sets) / Scorer(task.setup).score(sets)


def main(patient_count: str, *sites: str) -> None:
    ratios = []
    for index, site in zip(range(int(patient_count)), cycle(sites)):
        source = f"synthetic:{site}:{FIRST_SEED + index}"
        ratios.append(compute_objective_ratios(source))
        print(source, *ratios[-1].round(3), flush=True)
    print("lowest", *np.min(ratios, axis=0).round(3), "highest", *np.max(ratios, axis=0).round(3))


if __name__ == "__main__":
    main(*sys.argv[1:])
