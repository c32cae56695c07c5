"""Proves, from overlap alone, that a goal cannot be met together with one of higher priority."""

from __future__ import annotations

import numpy as np

from beamzero.cases.dose_sample import DoseSample
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import Goal, Priority
from beamzero.planning.goals.metrics import GoalResult, compute_goal_value


def _parse_coverage(patient: Patient, name: str, goal: Goal) -> tuple[float, float] | None:
    """Return the dose that a coverage `goal` requires and the voxel count that may fall below it, or None for other
    goals.
    """
    metric, size = goal.parsed, patient.volumes[name].size
    if goal.at_least is not None and metric.kind == "d" and metric.unit == "%":
        return goal.limit, size * (1 - metric.number / 100)
    if goal.at_least is not None and metric.kind == "v" and goal.limit_unit == "%":
        return metric.get_level_gy(patient.targets[name]), size * (1 - goal.limit / 100)
    return None


def _compute_conflict_fraction(patient: Patient, target: str, coverage: Goal, organ: str, limit: Goal) -> float:
    """Return the fraction of `organ` in `target` if `coverage` alone forces a violation of `limit`, or else 0."""
    required = _parse_coverage(patient, target, coverage)
    if required is None or limit.wants_dose or limit.parsed.kind in ("ci", "r50") or organ in patient.targets:
        return 0.0
    overlap, size = patient.volumes[organ].intersect(patient.volumes[target]).size, patient.volumes[organ].size
    min_dose_gy = np.zeros(max(round(size), 1), dtype=np.float32)
    min_dose_gy[: max(int(overlap - required[1]), 0)] = required[0]
    sample = DoseSample(min_dose_gy, patient.grid.voxel_cc)
    result = GoalResult(organ, limit, compute_goal_value(patient, organ, limit, lambda name: sample))
    return 0.0 if result.met else overlap / size


def describe_overlap_conflict(patient: Patient, name: str, goal: Goal) -> str:
    """Return why overlap makes `goal` of structure `name` incompatible with a higher-priority goal, or else ''."""
    rules = patient.protocol.structures
    # Only a target and an organ can exclude each other.
    for other in patient.drawn if name in patient.targets else patient.targets:
        for other_goal in rules[other].goals:
            if not other_goal.weight or (other_goal.priority or Priority.OTHER) >= (goal.priority or Priority.OTHER):
                continue
            if name in patient.targets and _compute_conflict_fraction(patient, name, goal, other, other_goal):
                return f"it overlaps {other} too much to keep {other_goal.format_label(other)}"
            if other in patient.targets and (
                fraction := _compute_conflict_fraction(patient, other, other_goal, name, goal)
            ):
                return f"{fraction:.0%} of it lies in {other}, too much to keep {other_goal.format_label(other)}"
    return ""
