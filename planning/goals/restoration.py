"""Restores, after leaf sequencing, the goals that the ideal fluence meets.

Each goal bounds the dose scale factor from below or from above. While a lower bound exceeds an upper bound, the open
times take the smallest step that separates the bounds to first order, and are sequenced again.
"""

from __future__ import annotations

from math import log

import numpy as np
from scipy.optimize import nnls

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import Goal, Priority
from beamzero.cases.protocols.radiobiology import compute_eqd2_gy
from beamzero.delivery.delivered import DeliverySimulator, SequencingResult
from beamzero.planning.goals import metrics
from beamzero.planning.goals.metrics import GoalScaleLimit

MAX_ROUND_COUNT = 10
ACTIVE_RANGE, MARGIN, TOLERANCE = 0.02, 1e-3, 1e-5  # in log dose: of a step's goals, their separation, noise
MAX_RELATIVE_STEP = 0.25  # of an open time, per round
BAND_WIDTH = 0.005  # in log dose: of the voxels around the one that determines a goal
STALL_RATIO = 0.95  # a round that leaves more of the overlap than this has stalled
NamedGoal = tuple[str, Goal]  # with the protocol's name for its structure


def restore_goals(
    deliverer: DeliverySimulator, start: SequencingResult, met: list[NamedGoal], ideal_gy: np.ndarray
) -> tuple[SequencingResult, float]:
    """Return a sequence near `start` that meets as many of the goals in `met` as possible, and its normalisation.

    The first target's coverage in the normalised `ideal_gy` is preserved too, so that no goal is met by lowering dose.
    The corrections let the dose's scale drift, so the result is scaled to that target's mean dose in `start`.
    """
    patient = deliverer.traced.scorer.setup.patient
    target, metric = next(iter(patient.targets)), f"D{patient.protocol.normalise_percent:g}"
    covered_gy = patient.sample_dose(ideal_gy, target).compute_metric(metric)
    active_goals = [*met, (target, Goal(metric=metric, at_least=covered_gy, priority=Priority.TARGET))]
    while True:
        sequenced, goals = _run_corrections(deliverer, start, active_goals)
        low, high = _compute_scale_bounds(goals)
        if low <= high * (1 + TOLERANCE):
            preferred = metrics.compute_normalisation(patient, sequenced.dose_gy)
            scale = min(preferred if preferred > low * (1 - TOLERANCE) else low, high)
            if sequenced is start:
                return start, scale
            start_gy, mean_gy = (
                patient.sample_dose(s.dose_gy, target).compute_metric("mean") for s in (start, sequenced)
            )
            factor = start_gy / mean_gy if mean_gy else 1.0
            return sequenced.scale_monitor_units(factor), scale / factor
        # Infeasible: drop the worst-missed goal of the lowest priority, and restart with the others.
        crossed = [s for s in goals if s.compute_log_shortfall(high if s.goal.wants_dose else low)]
        active_goals.pop(
            max(
                crossed, key=lambda s: (s.priority, not s.goal.wants_dose, s.compute_log_shortfall((low * high) ** 0.5))
            ).goal_index
        )


def _compute_scale_bounds(goals: list[GoalScaleLimit]) -> tuple[float, float]:
    """Return the minimum and maximum scale factor that meet all `goals`."""
    low = max((s.factor for s in goals if s.goal.wants_dose), default=0.0)
    return low, min((s.factor for s in goals if not s.goal.wants_dose), default=np.inf)


def _run_corrections(
    deliverer: DeliverySimulator, sequenced: SequencingResult, active_goals: list[NamedGoal]
) -> tuple[SequencingResult, list[GoalScaleLimit]]:
    """Correct `sequenced` until `active_goals` are met or progress stalls.

    Return the sequence and each goal's scale limit, which has the goal's index in `active_goals`.
    """
    patient, min_overlaps = deliverer.traced.scorer.setup.patient, [np.inf, np.inf]
    while True:
        get_sample = metrics.make_sample_getter(patient, sequenced.dose_gy)
        goals = [
            GoalScaleLimit(n, i, g, metrics.compute_limiting_factor(patient, n, g, get_sample))
            for i, (n, g) in enumerate(active_goals)
        ]
        low, high = _compute_scale_bounds(goals)
        overlap = low / max(high, 1e-9) - 1
        if (
            overlap <= TOLERANCE
            or len(min_overlaps) >= MAX_ROUND_COUNT + 2
            or not min(overlap, min_overlaps[-1]) < STALL_RATIO * min_overlaps[-2]
        ):
            return sequenced, goals
        min_overlaps.append(min(overlap, min_overlaps[-1]))
        near = [
            s
            for s in goals
            if s.compute_log_shortfall(high * (1 - ACTIVE_RANGE) if s.goal.wants_dose else low * (1 + ACTIVE_RANGE))
        ]
        sequenced = deliverer.sequence_maps(sequenced.open_times * (1 + _compute_step(deliverer, sequenced, near)))


def _compute_step(deliverer: DeliverySimulator, sequenced: SequencingResult, goals: list[GoalScaleLimit]) -> np.ndarray:
    """Return the relative change δ of each open time y that minimises Σ y·δ² and separates the bounds of `goals`."""
    patient, times = deliverer.traced.scorer.setup.patient, sequenced.open_times.ravel()
    slopes = [
        deliverer.compute_gradient(_compute_log_dose_gradient(patient, s, sequenced.dose_gy)).ravel() for s in goals
    ]
    lower, upper = ([i for i, s in enumerate(goals) if s.goal.wants_dose == side] for side in (True, False))
    rows = np.array([slopes[i] - slopes[j] for i in lower for j in upper])
    needed = [log(goals[i].factor / max(goals[j].factor, 1e-9)) + MARGIN for i in lower for j in upper]
    # Least-distance programming, as in Lawson and Hanson's Solving Least Squares Problems, through the Gram matrix.
    gram = (rows * times) @ rows.T
    unit = max(float(gram.diagonal().max()), 1e-30)
    root = np.linalg.cholesky(gram / unit + 1e-6 * np.eye(len(gram)))
    step = nnls(root.T, np.linalg.solve(root, np.minimum(needed, 1)))[0] @ rows / unit
    return step.clip(-MAX_RELATIVE_STEP, MAX_RELATIVE_STEP).reshape(sequenced.open_times.shape)


def _compute_log_dose_gradient(patient: Patient, scale_limit: GoalScaleLimit, dose_gy: np.ndarray) -> np.ndarray:
    """Return the gradient of the log dose that determines the goal of `scale_limit`, as a flat volume."""
    name, fraction_count = scale_limit.structure, patient.protocol.fractions
    goal = patient.protocol.structures[name].to_dose_goal(scale_limit.goal)
    metric = goal.parsed
    points = patient.get_sample_points(name if metric.is_dose or metric.is_volume else None)
    point_gy = np.maximum(points.sample_dose(dose_gy, patient.case.body).dose_gy.astype(float), 1e-6)
    if metric.kind in ("mean", "geud"):
        log_weights = ((goal.a or 1) - 1) * np.log(compute_eqd2_gy(point_gy, fraction_count, goal.alpha_beta_gy))
        if goal.alpha_beta_gy:  # the derivative of EQD2, up to a constant factor
            log_weights += np.log(2 * point_gy / fraction_count + goal.alpha_beta_gy)
    else:  # one voxel determines the metric, but voxels with nearly its dose would replace it
        level_gy = goal.limit if metric.is_dose else metrics.get_goal_level_gy(patient, name, goal)
        log_weights = -0.5 * (np.log(point_gy * max(scale_limit.factor, 1e-9) / max(level_gy, 1e-6)) / BAND_WIDTH) ** 2
    weights = np.exp(log_weights - log_weights.max()) * (1 if points.weights is None else points.weights)
    return points.apply_adjoint(np.where(weights > 1e-9, weights, 0) / (weights @ point_gy), patient.case.body)
