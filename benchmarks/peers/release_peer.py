"""Times the BeamZero on the path, release 0.3.0 or the current tree, so it may use only names that both have.

Each input line is a JSON request, [operation, keywords], and gets one line of JSON in response.
"""

import json
import os
import sys
import time
from dataclasses import replace
from functools import lru_cache
from importlib import import_module

import beamzero

# As in the commands, BeamZero's own threads take the requested count, and torch and BLAS then get one each.
import_module("beamzero.threads")
os.environ["OMP_NUM_THREADS"] = "1"
Scorer = import_module("beamzero.fmo.scorer").Scorer
load_case = lru_cache(maxsize=4)(beamzero.load_case)


@lru_cache(maxsize=4)
def load_setup(case, objective):
    return beamzero.score_angles(load_case(case), [0], objective=objective, sequence=False, shift_mm=0).task.setup


def solve_batches(case, batches, full=False, objective="penalty", tightening=1.0):
    """Solve `batches` of sets of gantry angles, with the default tolerance divided by `tightening`.

    The timer starts before any beam has been calculated.
    """
    setup, name = load_setup(case, objective), "full" if full else "search"
    fidelity = getattr(setup.config, name)
    config = replace(setup.config, **{name: replace(fidelity, tolerance=fidelity.tolerance / tightening)})
    if tightening > 1:
        config.max_iterations *= 10
    gantry_deg = setup.candidates.gantry_deg.tolist()
    batches = [[tuple(sorted(map(gantry_deg.index, angles_deg))) for angles_deg in batch] for batch in batches]
    started = time.perf_counter()
    scorer = Scorer(replace(setup, config=config), full)
    scores = [score for batch in batches for score in scorer.score(batch).tolist()]
    seconds = time.perf_counter() - started
    return {"seconds": seconds, "scores": scores, "scale": scorer.solver.scale, "iterations": scorer.iterations}


def run_search(case, **options):
    """Return the angles that `search` chooses, their J at full fidelity, and the seconds taken to choose them."""
    plan = beamzero.choose_beams(load_case(case), method="search", sequence=False, shift_mm=0, **options)
    return {"angles_deg": plan.angles_deg, "objective": plan.objective, "seconds": plan.seconds}


def score_angles(case, angles_deg):
    return beamzero.score_angles(load_case(case), angles_deg, sequence=False, shift_mm=0).objective


if __name__ == "__main__":
    responses, sys.stdout = sys.stdout, sys.stderr
    functions = {"solve": solve_batches, "search": run_search, "score": score_angles}
    for line in sys.stdin:
        function, keywords = json.loads(line)
        print(json.dumps(functions[function](**keywords)), file=responses, flush=True)
