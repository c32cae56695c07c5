"""Evaluates clinical goals on a dose, and chooses the dose's normalisation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from math import inf, isnan, log, nan

import numpy as np
from scipy.optimize import brentq

from beamzero.cases.dose_sample import DoseSample
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import ClinicGoal, Goal, Guard, Priority
from beamzero.cases.protocols.protocol import StructureRule
from beamzero.cases.protocols.radiobiology import compute_eqd2_gy, compute_geud_gy

GOAL_TOLERANCE = 1e-3  # normalising puts a goal exactly on its limit, up to rounding
CLINIC_TIE = 0.05  # in the unit of a goal: a smaller gain over the clinic counts as equal
SCALING_RANGE = (0.5, 1.25)  # of the factor on an optimal dose, within which goals may move it
MAX_LIMITING_FACTOR = 1e3  # a goal that still holds at this multiple of the dose does not limit it
MAX_UPSCALING = 1.01  # a dose that must be scaled up by more has too little coverage
GoalKey = tuple[str, int]  # a goal's structure, and its index among that structure's goals
# The doses in a structure, by the protocol's name for it; None stands for the whole body.
SampleGetter = Callable[[str | None], DoseSample]


@dataclass(frozen=True)
class GoalResult:
    structure: str  # the protocol's name
    goal: Goal
    value: float  # NaN if the case lacks the structure
    conflict: str = ""  # the conflict that explains a missed goal, if known

    @property
    def shortfall(self) -> float | None:
        """The amount by which the goal is missed, in its unit: zero if it is met, and None if it is not assessed."""
        if isnan(self.value):
            return None
        miss = self.goal.limit - self.value if self.goal.at_least is not None else self.value - self.goal.limit
        return miss if miss > GOAL_TOLERANCE else 0.0

    @property
    def met(self) -> bool | None:
        return None if isnan(self.value) else not self.shortfall

    @property
    def label(self) -> str:
        return self.goal.format_label(self.structure)

    @property
    def unit(self) -> str:
        return self.goal.limit_unit

    @property
    def reading(self) -> str:
        """The value with its unit."""
        return "–" if isnan(self.value) else self._format_amount(self.value)

    @property
    def versus_clinic(self) -> str | None:
        """`better`, `equal` or `worse` for a goal that is taken from the clinic's dose, and otherwise None."""
        if not isinstance(self.goal, ClinicGoal):
            return None
        return "worse" if self.shortfall else "better" if abs(self.value - self.goal.limit) >= CLINIC_TIE else "equal"

    @property
    def verdict(self) -> str:
        if self.shortfall is None:
            return "NOT ASSESSED: not drawn"
        if self.versus_clinic == "equal":
            return "equal to the clinic"
        if self.versus_clinic:
            comparison = "WORSE" if self.shortfall else "better"
            text = f"{comparison} than the clinic by {self._format_amount(abs(self.value - self.goal.limit))}"
            return "; ".join(filter(None, [text, self.conflict]))
        return (
            "; ".join(filter(None, [f"MISSED by {self._format_amount(self.shortfall)}", self.conflict]))
            if self.shortfall
            else "met"
        )

    def to_record(self) -> dict[str, object]:
        """Return the goal's entry in plan.json."""
        return {
            "goal": self.label,
            "value": None if self.met is None else self.value,
            "met": self.met,
            "shortfall": self.shortfall,
            "priority": self.goal.priority and self.goal.priority.value,
            "conflict": self.conflict or None,
        } | ({"versus_clinic": self.versus_clinic} if self.versus_clinic else {})

    def _format_amount(self, value: float) -> str:
        return f"{value:.{1 if self.unit and value >= 0.1 else 2}f} {self.unit}".rstrip()


def compute_dvh_levels_gy(patient: Patient, *doses_gy: np.ndarray) -> np.ndarray:
    """Return the dose levels of a DVH figure, which extend past the prescription and every volume of `doses_gy`."""
    maxima_gy = [1.04 * float(dose_gy.max()) for dose_gy in doses_gy]
    return np.linspace(0, max([1.25 * max(patient.targets.values()), *maxima_gy]), 300)


def make_sample_getter(patient: Patient, dose_gy: np.ndarray) -> SampleGetter:
    """Return a cached function that samples the volume `dose_gy` in a named structure of `patient`."""
    return cache(lambda name: patient.sample_dose(dose_gy, name))


def get_goal_level_gy(patient: Patient, name: str, goal: Goal) -> float:
    """Return the dose level at which the volume `goal` of structure `name` is measured."""
    return goal.parsed.get_level_gy(patient.targets.get(name, max(patient.targets.values())))


def _get_counting_inputs(
    patient: Patient, name: str, goal: Goal, get_sample: SampleGetter
) -> tuple[DoseSample, float, float]:
    """Return the sample, the dose level and the value per voxel of the volume `goal` of structure `name`."""
    at_gy = get_goal_level_gy(patient, name, goal)
    if goal.parsed.is_volume:
        return (
            get_sample(name),
            at_gy,
            patient.grid.voxel_cc if goal.limit_unit == "cc" else 100 / get_sample(name).size,
        )
    scope = patient.get_isodose_scope(name)
    return scope.select_points(get_sample(None)), at_gy, 1 / scope.target.size


def _compute_equivalent_dose_gy(patient: Patient, goal: Goal, sample: DoseSample, scale: float = 1.0) -> float:
    """Return the mean or gEUD that `goal` limits, of the doses in `sample` times `scale`."""
    dose_gy = compute_eqd2_gy(scale * sample.dose_gy.astype(float), patient.protocol.fractions, goal.alpha_beta_gy)
    return compute_geud_gy(dose_gy, sample.weights, goal.a or 1)


def compute_ntcp_percent(patient: Patient, name: str, sample: DoseSample) -> float:
    """Return the complication probability of the organ `name`, which has a model, for its doses in `sample`."""
    model = patient.protocol.structures[name].ntcp
    assert model
    dose_gy = compute_eqd2_gy(sample.dose_gy.astype(float), patient.protocol.fractions, model.alpha_beta_gy)
    return model.compute_percent(compute_geud_gy(dose_gy, sample.weights, 1 / model.n))


def compute_goal_value(patient: Patient, name: str, goal: Goal, get_sample: SampleGetter) -> float:
    """Return the metric of `goal`, in its unit, on the whole structure `name`."""
    metric = goal.parsed
    if metric.kind == "ntcp":
        return compute_ntcp_percent(patient, name, get_sample(name))
    if goal.a or goal.alpha_beta_gy:
        return _compute_equivalent_dose_gy(patient, goal, get_sample(name))
    if metric.is_dose:
        return get_sample(name).compute_metric(goal.metric)
    sample, level_gy, step = _get_counting_inputs(patient, name, goal, get_sample)
    voxel_count = sample.count_voxels_at(level_gy)
    return step * (sample.size - voxel_count if metric.kind == "cv" else voxel_count)


def compute_limiting_factor(patient: Patient, name: str, goal: Goal, get_sample: SampleGetter) -> float:
    """Return the dose scale factor that just meets `goal`: the minimum for a lower limit, or else the maximum."""
    goal = patient.protocol.structures[name].to_dose_goal(goal)
    if goal.alpha_beta_gy:

        def compute_excess_gy(scale: float) -> float:
            return _compute_equivalent_dose_gy(patient, goal, get_sample(name), scale) - goal.limit

        if compute_excess_gy(MAX_LIMITING_FACTOR) <= 0:
            return inf
        return 0.0 if compute_excess_gy(0) >= 0 else brentq(compute_excess_gy, 0, MAX_LIMITING_FACTOR) * (1 - 1e-6)
    if goal.parsed.is_dose:
        return (
            goal.limit
            / max(compute_goal_value(patient, name, goal, get_sample), 1e-9)
            * (1 if goal.wants_dose else 1 - 1e-6)
        )
    sample, level_gy, step = _get_counting_inputs(patient, name, goal, get_sample)
    voxel_count = sample.size - goal.limit / step if goal.parsed.kind == "cv" else goal.limit / step
    threshold_gy = sample.find_threshold_gy(voxel_count, must_exceed=not goal.wants_dose)
    if threshold_gy < 0:
        return inf
    return level_gy / max(threshold_gy, 1e-9) * (1 + 1e-6 if goal.wants_dose else 1 - 1e-6)


@dataclass(frozen=True)
class GoalScaleLimit:
    """The dose scale factor at which one goal is just met."""

    structure: str
    goal_index: int  # among the structure's goals
    goal: Goal
    factor: float  # see `compute_limiting_factor`

    @property
    def key(self) -> GoalKey:
        return self.structure, self.goal_index

    @property
    def priority(self) -> Priority:
        return self.goal.priority or Priority.OTHER

    def compute_log_shortfall(self, scale: float) -> float:
        """Return the shortfall in log dose, at most 1, when the dose is multiplied by `scale`."""
        excess = log(max(self.factor, 1e-9) / scale)
        excess = min(excess if self.goal.wants_dose else -excess, 1.0)
        return excess if excess > 1e-7 else 0.0


def iter_weighted_goals(patient: Patient, rules: dict[str, StructureRule]) -> Iterator[tuple[str, int, Goal]]:
    """Yield the structure name, the index and the goal of each goal in `rules` that has a weight."""
    for name in patient.regions:
        yield from ((name, index, goal) for index, goal in enumerate(rules[name].goals) if goal.weight)


def compute_scale_limits(patient: Patient, get_sample: SampleGetter) -> list[GoalScaleLimit]:
    """Return the scale limit of each weighted goal of `patient`."""
    goals = iter_weighted_goals(patient, patient.protocol.structures)
    return [
        GoalScaleLimit(name, index, goal, compute_limiting_factor(patient, name, goal, get_sample))
        for name, index, goal in goals
    ]


def compute_coverage_factor(patient: Patient, get_sample: SampleGetter) -> float:
    """Return the scale factor that makes the first target's coverage equal its prescription."""
    name, prescription_gy = next(iter(patient.targets.items()))
    covered_gy = get_sample(name).compute_metric(f"D{patient.protocol.normalise_percent}")
    return prescription_gy / covered_gy if covered_gy > 0 else 1.0


def choose_scale_factor(goals: list[GoalScaleLimit], preferred: float) -> float:
    """Return the factor nearest to `preferred` that meets `goals` by priority, then the most other goals."""
    goals = [s for s in goals if not isinstance(s.goal, Guard)]
    low, high = SCALING_RANGE if goals else (preferred, preferred)
    for s in sorted(goals, key=lambda s: (s.priority, not s.goal.wants_dose, abs(log(max(s.factor, 1e-9))))):
        if s.priority == Priority.OTHER:
            break
        if s.goal.wants_dose and s.factor > high:  # infeasible, so do not overdose the other structures
            preferred = min(preferred, MAX_UPSCALING)
            low = max(low, min(high, preferred))
        elif s.goal.wants_dose:
            low = max(low, s.factor)
        elif s.factor > SCALING_RANGE[0]:
            high = min(high, max(s.factor, low))
    others = [s for s in goals if s.priority == Priority.OTHER]
    factors = [min(max(preferred, low), high), *(s.factor for s in others if low <= s.factor <= high)]
    # The counts of goals that each factor misses, with the tolerance of `GoalScaleLimit.compute_log_shortfall`.
    lower, upper = (np.sort([s.factor for s in others if s.goal.wants_dose == side]) for side in (True, False))
    miss_counts = len(lower) - np.searchsorted(lower, np.multiply(factors, 1 + 1e-7), side="right")
    miss_counts += np.searchsorted(upper, np.multiply(factors, 1 - 1e-7))
    return min(zip(miss_counts, factors, strict=True), key=lambda pair: (pair[0], abs(log(pair[1] / preferred))))[1]


def compute_normalisation(patient: Patient, dose_gy: np.ndarray) -> float:
    """Return the `compute_coverage_factor` of the volume `dose_gy`, adjusted as far as the weighted goals require."""
    get_sample = make_sample_getter(patient, dose_gy)
    return choose_scale_factor(compute_scale_limits(patient, get_sample), compute_coverage_factor(patient, get_sample))


def check_goals(patient: Patient, dose_gy: np.ndarray) -> list[GoalResult]:
    """Evaluate every goal on `dose_gy` over whole structures, overlaps included. Absent targets are skipped."""
    get_sample = make_sample_getter(patient, dose_gy)
    return [
        GoalResult(name, goal, compute_goal_value(patient, name, goal, get_sample) if name in patient.regions else nan)
        for name, rule in patient.protocol.structures.items()
        for goal in rule.goals
        if (name in patient.regions or rule.role == "organ") and not isinstance(goal, Guard)
    ]
