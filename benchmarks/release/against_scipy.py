"""Compares BeamZero's solver with SciPy's L-BFGS-B, on the same operator and objective."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from beamzero.benchmarks.speed.scipy_solve import measure_scipy
from beamzero.benchmarks.speed.walk import load_default_task, replace_tolerance, sample_search_batches
from beamzero.benchmarks.timing import Row, make_row, measure_call
from beamzero.fmo.scorer import Scorer
from beamzero.fmo.solvers.factory import LbfgsSolver
from beamzero.fmo.solvers.problem import DoseProblem, Iterate

# Keyed by `full`: the number of beam sets in a patient's random walk, and the stride of those that are compared.
SAMPLING = {False: (160, 7), True: (400, 100)}
METRICS = ("baseline_to_tolerance_s", "iterations", "baseline_evaluations", "baseline_evaluation_s")
TIGHTENING = 30  # divides the tolerance of the solve that gives the optimum


def compare_with_scipy(cases: list[str], full: bool, label: str) -> Row:
    """Return a row with the mean seconds per solve on `cases`, from the same start and with influence precomputed.

    `full` selects the fidelity. SciPy is stopped as soon as its J is as low as BeamZero's. `baseline_to_tolerance_s` is
    SciPy's time to come within the tolerance of the known optimum.
    """
    ours_s, scipy_s, *rest = np.concatenate([_measure_solves(case, full) for case in cases]).mean(axis=0)
    extra = dict(zip(METRICS, rest, strict=True))
    return make_row(f"scipy_{'full_solve' if full else 'solves'}", label, ours_s, "SciPy L-BFGS-B", scipy_s, **extra)


@torch.inference_mode()
def _measure_solves(case: str, full: bool) -> list[list[float]]:
    """Return, for each compared beam set of `case`, BeamZero's seconds, SciPy's seconds and the `METRICS`."""
    task, (count, stride) = load_default_task(case), SAMPLING[full]
    tolerance = (task.setup.config.full if full else task.setup.config.search).tolerance
    scorer, exact = (Scorer(task.setup, full), Scorer(replace_tolerance(task.setup, tolerance / TIGHTENING), full))
    assert isinstance(scorer.solver, LbfgsSolver)
    rows = []
    for index, beams in enumerate(beams for batch in sample_search_batches(task.rules, count) for beams in batch):
        if index % stride == 0:
            optimum, sets, before = exact.score([beams])[0], np.array([beams]), scorer.iterations
            problem = DoseProblem(scorer.influence.build_operator(sets), scorer.solver.objective)
            start = scorer.get_initial_fluence(sets, problem.operator)
            ours_s, (reached,) = measure_call(partial(scorer.score, [beams]))
            targets = [reached, optimum * (1 + tolerance)]
            seconds, evaluations = measure_scipy(problem, Iterate.from_fluence(problem, start).scale, start, targets)
            evaluation_s = min(measure_call(partial(problem.evaluate_objective, start))[0] for _ in range(3))
            rows.append([ours_s, *seconds, scorer.iterations - before, evaluations, evaluation_s])
        elif not full:
            scorer.score([beams])  # provides warm starts for later solves
    return rows[1:]  # the first solve loads compiled code
