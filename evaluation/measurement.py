"""Plans one case with one method on a worker, and measures the plan."""

from __future__ import annotations

from functools import cache
from math import nan

import numpy as np
import torch

from beamzero.cases.cohort import load_case
from beamzero.evaluation.doses import compute_normal_tissue_mean_gy, compute_structure_doses
from beamzero.evaluation.results import Result
from beamzero.fmo.scorer import Scorer
from beamzero.planning.config import PlanConfig
from beamzero.planning.goals.metrics import compute_coverage_factor, make_sample_getter
from beamzero.planning.methods import METHODS, SelectionMethod
from beamzero.planning.plan import build_plan
from beamzero.planning.selection import select_beams
from beamzero.planning.task import PlanningInputs
from beamzero.threads import use_thread_count


def measure_method(
    inputs: PlanningInputs,
    config: PlanConfig,
    method: str,
    traits: SelectionMethod,
    threads: int = 1,
    equal_coverage: bool = False,
) -> Result:
    """Plan `inputs` with `method` on `threads` threads. `traits` is the method's entry in the caller's `METHODS`.

    With `equal_coverage`, doses and monitor units are scaled so that the first target's coverage equals its
    prescription. Goals are always evaluated at the plan's own normalisation.
    """
    METHODS[method] = traits  # selectors registered in the parent process do not exist in a worker
    _warm_up_worker()
    with use_thread_count(threads):
        plan = build_plan(select_beams(inputs, config, method))
        patient = plan.patient
        is_static = bool(plan.beams) and not plan.arcs  # otherwise the search's J does not describe the plan
        search_objective = float(Scorer(plan.task.setup).score([plan.beams])[0]) if is_static else nan
        trace = list(plan.trace) if is_static else []
        scale = compute_coverage_factor(patient, make_sample_getter(patient, plan.dose_gy)) if equal_coverage else 1.0
        dose_gy = plan.dose_gy * np.float32(scale)
        return Result(
            inputs.case.name, method, config.seed, plan.angles_deg, plan.objective, search_objective, plan.fmo_calls,
            plan.seconds, {goal.label: goal.met for goal in plan.goals}, trace, plan.scorer.solver.scale,
            inputs.case.synthetic, plan.all_notes,
            couch_deg=plan.couch_deg,
            delivered_objective=plan.delivered_objective,
            monitor_units=plan.monitor_units and scale * plan.monitor_units,
            doses=compute_structure_doses(patient, dose_gy),
            fractions=patient.protocol.fractions,
            coverage_scale=scale,
            integral_dose_gy_l=scale * plan.checks.integral_dose_gy_l,
            normal_tissue_mean_gy=compute_normal_tissue_mean_gy(patient, dose_gy),
            treatment_time_s=plan.treatment_time_s,
        )  # fmt: skip


@cache
def _warm_up_worker() -> None:
    """Load the compiled kernels once per process, so that loading is not timed as part of the first method."""
    torch.set_num_threads(1)
    config = PlanConfig(protocol="prostate", budget=2, finalists=1, candidates=12, beams=2)
    inputs = PlanningInputs.from_case(load_case("synthetic"), config)
    for method in ("untrained_policy", "bayesian"):
        select_beams(inputs, config, method)
