"""Tunes the weights of the penalties derived from goals, until the goals are met in order of priority.

Methods must be compared on one J, so `tune_goal_weights` tunes once per patient, on equispaced beams.
The search keeps those weights. `tune_final_fluence` tunes again for the dose of the selected beams.
A goal's growth is the factor on its weight.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import ceil, exp

import numpy as np
import torch
from torch import Tensor

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import DefaultMaximum, Goal, Guard, Priority
from beamzero.cases.protocols.protocol import Protocol
from beamzero.dose.geometry.beams import BeamRules, BeamSet
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.constraints import Constraints
from beamzero.dose.influence import DoseOperator
from beamzero.fmo.objectives.goal_terms import GoalTerms
from beamzero.fmo.objectives.smooth import SmoothObjective, build_penalty_objective
from beamzero.fmo.scorer import Scorer, Setup
from beamzero.fmo.solvers.extreme_weights import report_extreme_weights
from beamzero.fmo.solvers.factory import iterate_screened_solve
from beamzero.fmo.solvers.problem import run_to_completion
from beamzero.fmo.voxels import VoxelSet, choose_voxels
from beamzero.planning.goals import metrics
from beamzero.planning.goals.conflicts import describe_overlap_conflict
from beamzero.planning.goals.metrics import MAX_UPSCALING, GoalKey, GoalScaleLimit
from beamzero.planning.goals.row_doses import RowDoseReader

SAMPLE_ROUNDS, FULL_ROUNDS = 36, 6
SAMPLE_VOXELS, TOLERANCE = 16_000, 2e-3
MIN_STEP, MAX_STEP, STEP_PER_MISS = 1.6, 4.0, 10.0  # of a weight in a round; the last is in log weight per log dose
# The maximum growth of a weight: of a hard limit, of a target's goal, of a mean, and of any other goal.
MAX_HARD_GROWTH, MAX_TARGET_GROWTH, MAX_MEAN_GROWTH, MAX_GROWTH = 3e4, 30.0, 200.0, 2000.0
MAX_RELAXED_GROWTH = 6.0  # the maximum growth that a relaxed goal retains
STALL_RATIO = 0.7  # of its last shortfall: a goal that still has this much takes the longest step
MAX_MEAN_MISS, MAX_MISS = 0.3, 0.7  # shortfalls in log dose, for a goal that already makes a higher one fail
MISS_RESOLUTION = 0.01  # in log dose: shortfalls that round up to the same multiple are tied
# Sparing may lower a target's near-minimum to this fraction of its prescription, or by GUARD_LOSS if it is lower.
GUARD_METRIC, GUARD_FRACTION, GUARD_LOSS = "D99", 0.94, 0.015


@dataclass(frozen=True)
class Trial:
    """The result of one tuning round."""

    growth: dict[GoalKey, float]  # the factors on the goals' weights
    fluence: Tensor
    goals: list[GoalScaleLimit]
    scale: float  # the best normalisation
    coverage_scale: float  # the normalisation that coverage alone requires
    objective: SmoothObjective | None = None  # that the fluence minimises, if it is not J

    def compute_miss(self, goal: GoalScaleLimit) -> float:
        """Return the shortfall of `goal` in log dose. Scaling the dose down does not count as meeting a hard limit."""
        is_limit = goal.priority == Priority.HARD and not goal.goal.wants_dose
        return goal.compute_log_shortfall(max(self.scale, min(self.coverage_scale, 1.0)) if is_limit else self.scale)

    @property
    def sort_key(self) -> tuple[float, ...]:
        """The shortfalls of hard limits, coverage and target goals, then the count of other misses; lowest wins."""
        tiers = [0.0, 0.0, 0.0]
        for s in self.goals:
            if s.priority != Priority.OTHER:
                tiers[0 if s.priority == Priority.HARD else 1 if _is_coverage(s.goal) else 2] += self.compute_miss(s)
        missed = [s for s in self.goals if s.priority == Priority.OTHER and self.compute_miss(s)]
        return *(ceil(shortfall / MISS_RESOLUTION) for shortfall in tiers), len(missed)


@dataclass(frozen=True)
class TunedFluence:
    """The ideal fluence of a final plan."""

    fluence: Tensor  # [1, beams, beamlets]
    objective: SmoothObjective | None = None  # see `Trial`
    # For each relaxed goal, the goal of higher priority that it conflicts with.
    relaxed_goals: dict[tuple[str, Goal], GoalScaleLimit] = field(default_factory=dict)


def _scale_goal_weights(protocol: Protocol, growth: dict[GoalKey, float]) -> Protocol:
    """Return `protocol` with each goal's weight multiplied by its factor in `growth`."""

    def scale_weight(name: str, index: int, goal: Goal) -> Goal:
        factor = growth.get((name, index), 1.0)
        return goal.model_copy(update={"weight": goal.weight * factor}) if goal.weight and factor != 1 else goal

    rules = dict(protocol.structures)
    for name in {name for name, _ in growth}:
        goals = tuple(scale_weight(name, *entry) for entry in enumerate(rules[name].goals))
        rules[name] = rules[name].model_copy(update={"goals": goals})
    return protocol.model_copy(update={"structures": rules})


class TuningProblem:
    """The fluence optimisation of one beam set on one voxel set, for any growth of the weights."""

    def __init__(self, setup: Setup, operator: DoseOperator, voxels: VoxelSet, ranks_by_dose: bool) -> None:
        self.setup, self._operator, self._voxels, self._ranks_by_dose = setup, operator, voxels, ranks_by_dose
        self._terms = GoalTerms(setup.patient, voxels)
        self._reader = RowDoseReader(setup.patient, voxels, self._terms.rows)

    def run_trial(self, growth: dict[GoalKey, float], start: Tensor) -> Trial:
        """Optimise the fluence from `start` with the goal weights multiplied by `growth`, and evaluate the result."""
        setup = self.setup
        patient = setup.patient.replace_protocol(_scale_goal_weights(setup.patient.protocol, growth))
        known_gy = self.compute_dose_gy(start) if self._ranks_by_dose else None
        objective = build_penalty_objective(patient, self._voxels, setup.weights, start.device, self._terms, known_gy)
        with report_extreme_weights(setup.patient, setup.weights, setup.growth):
            fluence = self.minimise_objective(objective, start)
        return replace(self.evaluate_trial(growth, fluence), objective=objective)

    def minimise_objective(self, objective: SmoothObjective, start: Tensor) -> Tensor:
        """Return the fluence that minimises `objective`, from `start`."""
        descent = iterate_screened_solve(self._operator, objective, start, TOLERANCE, self.setup.config)
        return run_to_completion(descent).fluence

    def evaluate_trial(self, growth: dict[GoalKey, float], fluence: Tensor) -> Trial:
        """Return the trial for `fluence` [1, beams, beamlets], with its goal results and best normalisation."""
        patient, get_sample = self.setup.patient, self.read_doses(fluence)
        goals, coverage_scale = (
            metrics.compute_scale_limits(patient, get_sample),
            metrics.compute_coverage_factor(patient, get_sample),
        )
        return Trial(growth, fluence, goals, metrics.choose_scale_factor(goals, coverage_scale), coverage_scale)

    def read_doses(self, fluence: Tensor) -> metrics.SampleGetter:
        return self._reader.read_doses(self.compute_dose_gy(fluence))

    def compute_dose_gy(self, fluence: Tensor) -> np.ndarray:
        """Return the dose of `fluence` at the rows of the voxel set, [rows]."""
        return self._operator.compute_dose(fluence)[0].cpu().numpy()


class GoalTuner:
    """Raises the weights of the missed goals of the highest priority that has a miss.

    A goal is relaxed, and its weight is no longer raised, when overlap makes it infeasible, when its weight reaches its
    maximum, or when a goal of higher priority is still missed at that goal's maximum weight.
    """

    def __init__(self, patient: Patient, base_growth: dict[GoalKey, float]) -> None:
        """`base_growth` is the growth already applied to the goal weights of `patient`."""
        self._base_growth = base_growth
        self.gave_way: dict[tuple[str, Goal], GoalScaleLimit] = {}  # see `TunedFluence`
        self._relaxed_growth: dict[GoalKey, float] = {}
        self._last_miss: dict[GoalKey, float] = {}
        goals = metrics.iter_weighted_goals(patient, patient.protocol.structures)
        self._relaxed = {(name, index) for name, index, goal in goals if describe_overlap_conflict(patient, name, goal)}

    def run_rounds(self, problem: TuningProblem, trial: Trial, rounds: int, lowest: Priority = Priority.OTHER) -> Trial:
        """Tune for up to `rounds` rounds from `trial`, and return the best trial, or the latest in a tie.

        Missed goals with a priority below `lowest` are ignored.
        """
        best, first = trial, trial.growth
        for _ in range(rounds):
            if not self.has_work(trial, lowest):
                break
            trial = problem.run_trial(self._compute_next_growth(trial, first), trial.fluence)
            best = trial if trial.sort_key <= best.sort_key else best
        return best

    def has_work(self, trial: Trial, lowest: Priority = Priority.OTHER) -> bool:
        """Return whether `trial` misses an unrelaxed goal of priority `lowest` or higher."""
        goals = [s for s in trial.goals if s.key not in self._relaxed]
        return any(trial.compute_miss(s) for s in goals if s.priority <= lowest)

    def _compute_next_growth(self, trial: Trial, first: dict[GoalKey, float]) -> dict[GoalKey, float]:
        """Return the growth for the round after `trial`. After relaxing a goal, restart from the growth `first`."""
        goals = {s.key: s for s in trial.goals if s.key not in self._relaxed}
        priority = min(s.priority for s in goals.values() if trial.compute_miss(s))
        missed = {
            key: trial.compute_miss(s) for key, s in goals.items() if s.priority == priority and trial.compute_miss(s)
        }
        if relaxed := self._select_relaxed_goals(trial, goals, missed):
            # The other goals no longer need the growth that offset the relaxed goals.
            self._relaxed.update(relaxed)
            return first | self._relaxed_growth
        # Scaling passes one goal's miss on to another, so the dose is also evaluated nearly as it was optimised.
        lost_coverage = any(_is_coverage(s.goal) for s in trial.goals if s.key in self._relaxed)
        scale = 1.0 if lost_coverage else min(trial.coverage_scale, MAX_UPSCALING)
        missed |= {
            key: s.compute_log_shortfall(scale)
            for key, s in goals.items()
            if s.priority <= priority and s.compute_log_shortfall(scale)
        }
        growth = dict(trial.growth)
        for key, miss in missed.items():
            stalled = miss > STALL_RATIO * self._last_miss.get(key, np.inf) and goals[key].priority == Priority.OTHER
            is_hard = goals[key].priority == Priority.HARD
            step = MAX_STEP if stalled or is_hard else min(MIN_STEP * exp(STEP_PER_MISS * miss), MAX_STEP)
            growth[key] = growth.get(key, 1.0) * min(step, 1 / self._get_saturation(trial, goals[key]))
            self._last_miss[key] = miss
        return growth

    def _select_relaxed_goals(
        self, trial: Trial, goals: dict[GoalKey, GoalScaleLimit], missed: dict[GoalKey, float]
    ) -> list[GoalKey]:
        """Return the keys of the `goals` to relax, given the `missed` goals of the highest priority."""
        priority = goals[next(iter(missed))].priority
        lower = [s for s in goals.values() if s.priority > priority and self._get_growth(trial, s) > MAX_RELAXED_GROWTH]
        relaxed = [
            s for s in lower if trial.compute_miss(s) > (MAX_MEAN_MISS if s.goal.parsed.kind == "mean" else MAX_MISS)
        ]
        saturated = [goals[key] for key in missed if self._get_saturation(trial, goals[key]) > 0.999]
        if saturated and not relaxed:
            relaxed = [
                max(lower or saturated, key=lambda s: (s.priority, trial.compute_miss(s), self._get_growth(trial, s)))
            ]
        for goal in relaxed:
            higher = [s for s in goals.values() if s.priority < goal.priority and self._get_growth(trial, s) > 1]
            if higher:
                self.gave_way[goal.structure, goal.goal] = max(higher, key=lambda s: self._get_saturation(trial, s))
            retained = MAX_RELAXED_GROWTH / self._base_growth.get(goal.key, 1.0)
            self._relaxed_growth[goal.key] = (
                trial.growth.get(goal.key, 1.0) if goal.priority == Priority.HARD else retained
            )
        return [goal.key for goal in relaxed]

    def _get_growth(self, trial: Trial, goal: GoalScaleLimit) -> float:
        return trial.growth.get(goal.key, 1.0) * self._base_growth.get(goal.key, 1.0)

    def _get_saturation(self, trial: Trial, goal: GoalScaleLimit) -> float:
        """Return the total growth of `goal` in `trial` as a fraction of its maximum."""
        return self._get_growth(trial, goal) / _get_max_growth(goal.goal)


def _is_coverage(goal: Goal) -> bool:
    return goal.priority == Priority.TARGET and goal.wants_dose and not isinstance(goal, Guard)


def _add_guards(patient: Patient, get_sample: metrics.SampleGetter, scale: float) -> Patient:
    """Return `patient` with a `Guard` on each goal-driven target, which the current dose times `scale` meets."""
    rules = dict(patient.protocol.structures)
    for name, dose_gy in patient.targets.items():
        if any(goal.weight and goal.wants_dose for goal in rules[name].goals):
            reached_gy = scale * get_sample(name).compute_metric(GUARD_METRIC)
            limit_gy = round(min(GUARD_FRACTION * dose_gy, reached_gy - GUARD_LOSS * dose_gy), 1)
            guard = Guard(metric=GUARD_METRIC, at_least=max(limit_gy, 0), priority=Priority.TARGET, weight=1)
            rules[name] = rules[name].model_copy(update={"goals": (*rules[name].goals, guard)})
    return patient.replace_protocol(patient.protocol.model_copy(update={"structures": rules}))


def _get_max_growth(goal: Goal) -> float:
    if goal.priority == Priority.OTHER:
        return MAX_MEAN_GROWTH if goal.parsed.kind == "mean" else MAX_GROWTH
    if isinstance(goal, DefaultMaximum):  # its penalty acts on a few voxels, like an organ's maximum
        return MAX_GROWTH
    return MAX_HARD_GROWTH if goal.priority == Priority.HARD else MAX_TARGET_GROWTH


@torch.inference_mode()
def tune_goal_weights(setup: Setup) -> Setup:
    """Return `setup` with tuned goal weights, which depend on neither the candidates nor the requested beams."""
    patient = setup.patient
    goals = metrics.iter_weighted_goals(patient, patient.protocol.structures)
    if unweighted := {(name, index): 0.0 for name, index, _ in goals if not setup.weights[name]}:
        patient = patient.replace_protocol(_scale_goal_weights(patient.protocol, unweighted))
        setup = replace(setup, patient=patient)
    if not patient.protocol.has_weighted_goals:
        return setup
    count, reference = patient.protocol.beams, replace(setup, sample_seed=0)
    if not setup.engine.candidates:
        reference = replace(
            reference, candidates=Candidates.from_gantry_angles(np.arange(count) * 360 / count, patient.case.position)
        )
    sets = np.array(
        [BeamRules(reference.candidates, min(count, len(reference.candidates)), Constraints()).equispaced()]
    )
    scorer = Scorer(reference)
    operator = scorer.influence.build_operator(sets)
    problem = TuningProblem(reference, operator, scorer.voxels, ranks_by_dose=False)
    tuner = GoalTuner(patient, {})
    trial = tuner.run_rounds(
        problem, problem.run_trial({}, scorer.get_initial_fluence(sets, operator)), SAMPLE_ROUNDS, Priority.TARGET
    )
    patient = _add_guards(patient, problem.read_doses(trial.fluence), trial.scale)
    problem.setup = replace(reference, patient=patient)
    growth = tuner.run_rounds(problem, problem.evaluate_trial(trial.growth, trial.fluence), SAMPLE_ROUNDS).growth
    return replace(
        setup, patient=patient.replace_protocol(_scale_goal_weights(patient.protocol, growth)), growth=growth
    )


@torch.inference_mode()
def tune_final_fluence(scorer: Scorer, beams: BeamSet) -> TunedFluence:
    """Return the fluence of `beams` that best meets the goals, at the fidelity of `scorer`."""
    setup, fluence = scorer.setup, scorer.get_solution(beams).fluence
    if not setup.patient.protocol.has_weighted_goals:
        return TunedFluence(fluence)
    operator, tuner = scorer.influence.build_operator(np.array([beams])), GoalTuner(setup.patient, setup.growth)
    full_problem = TuningProblem(setup, operator, scorer.voxels, ranks_by_dose=True)
    best = full_problem.evaluate_trial({}, fluence)
    if len(scorer.voxels) < 2 * SAMPLE_VOXELS:
        best = tuner.run_rounds(full_problem, best, SAMPLE_ROUNDS)
    elif tuner.has_work(best):
        sample = choose_voxels(setup.patient, SAMPLE_VOXELS)
        rows = torch.as_tensor(scorer.voxels.find_subset_rows(sample), device=fluence.device)
        trial = tuner.run_rounds(
            TuningProblem(setup, operator.select_voxels(rows), sample, ranks_by_dose=True), best, SAMPLE_ROUNDS
        )
        trial = tuner.run_rounds(full_problem, full_problem.run_trial(trial.growth, trial.fluence), FULL_ROUNDS)
        best = min(trial, best, key=lambda trial: trial.sort_key)
    return TunedFluence(best.fluence, best.objective, tuner.gave_way)
