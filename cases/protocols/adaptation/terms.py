"""Adapts one structure's terms and goals to a prescription and an objective family."""

from __future__ import annotations

from typing import TypeVar

import numpy as np

from beamzero.cases.protocols.goals import Goal, Priority
from beamzero.cases.protocols.names import unsided
from beamzero.cases.protocols.protocol import LinearTerm, Penalty, StructureRule
from beamzero.errors import InputError

Term = TypeVar("Term", Penalty, LinearTerm, StructureRule)
SERIAL_ORGANS = ("spinal_cord", "spinal_canal", "cauda_equina", "brainstem", "optic_chiasm", "optic_nerve")
DOSE_FIELDS = ("dose_gy", "bound_gy", "min_dose_gy", "max_dose_gy", "falloff_gy_per_mm")
UNDERDOSE_RANGE = (0.85, 1.07)  # of the prescription, for a written penalty to agree with it
SECONDARY_GOAL_WEIGHT = 0.2  # the initial weight of a goal whose structure's explicit penalties should dominate
LOWER_LEVEL_RULE = StructureRule(role="target", goals=(Goal(metric="D95", at_least=95, unit="%"),))


def scale_rule(
    rule: StructureRule, factor: float, parts: tuple[str, ...] = ("penalties", "linear", "goals")
) -> StructureRule:
    """Return `rule` with its voxel bounds, and each dose in Gy in its fields `parts`, multiplied by `factor`."""

    def scale_doses(term: Term) -> Term:
        written = {key: value for key in DOSE_FIELDS if (value := getattr(term, key, None))}
        return term.model_copy(update={key: value * factor for key, value in written.items()})

    if factor == 1:
        return rule
    terms = {
        "penalties": tuple(map(scale_doses, rule.penalties)),
        "linear": tuple(map(scale_doses, rule.linear)),
        "goals": tuple(scale_goal(goal, factor) for goal in rule.goals),
    }
    return scale_doses(rule).model_copy(update={part: terms[part] for part in parts})


def scale_goal(goal: Goal, factor: float) -> Goal:
    """Return `goal` with its dose level or limit, if that is in Gy, multiplied by `factor`."""
    metric = goal.parsed
    if metric.is_volume and metric.unit == "Gy":
        return goal.replace_level(metric.number * factor)
    if goal.limit_unit == "Gy" and not goal.at_most_by_cc:
        return goal.replace_limit(round(goal.limit * factor, 4))
    return goal


def is_hot_spot(goal: Goal, rule: StructureRule, prescription_gy: float | None) -> bool:
    """Return whether `goal` only limits hot spots, and so scales with the prescription, not the organ's tolerance."""
    if not rule.is_drawn:
        return True
    return goal.parsed.is_maximum and goal.limit_unit == "Gy" and goal.limit > (prescription_gy or np.inf)


def scale_hot_spot_limits(rule: StructureRule, written_for_gy: float | None, factor: float) -> StructureRule:
    """Return the normal-tissue `rule`, written for `written_for_gy`, with its hot-spot limits scaled by `factor`."""
    if not rule.is_drawn:
        return scale_rule(rule, factor)
    goals = [scale_goal(g, factor) if is_hot_spot(g, rule, written_for_gy) else g for g in rule.goals]
    return rule.model_copy(update={"goals": tuple(goals)})


def resolve_limits(rule: StructureRule, prescription_gy: float, volumes_cc: np.ndarray) -> StructureRule:
    """Return `rule` with limits in percent of the prescription, and those that depend on the volume, as plain numbers.

    `volumes_cc` [parts] are the structure's lesions, or its whole volume. Each has the limit for its own volume, and
    the result is their mean weighted by volume.
    """
    goals = []
    for goal in rule.goals:
        if goal.at_most_by_cc:
            limits = np.interp(volumes_cc, *np.array(sorted(goal.at_most_by_cc)).T)
            goal = goal.replace_limit(round(float(np.average(limits, weights=np.maximum(volumes_cc, 1e-9))), 2))
        if goal.parsed.is_dose and goal.unit == "%":
            goal = goal.replace_limit(round(goal.limit * prescription_gy / 100, 4), unit=None)
        goals.append(goal)
    return rule.model_copy(update={"goals": tuple(goals)})


def needs_tuning(rule: StructureRule) -> bool:
    """Return whether `rule` has a goal or bound that requires derived penalties, whose weights are tuned."""
    has_bounds = rule.min_dose_gy is not None or rule.max_dose_gy is not None
    if rule.penalties:
        return has_bounds or any(goal.weight or (goal.priority and goal.weight is None) for goal in rule.goals)
    return rule.role == "target" or (rule.weight > 0 and (has_bounds or any(goal.weight != 0 for goal in rule.goals)))


def assign_goal_weights(rule: StructureRule, organs: list[str], coverage: Goal | None, is_tuned: bool) -> StructureRule:
    """Return `rule` for the penalty objective, with a weight and a priority on each goal that needs a penalty.

    Voxel bounds become hard goals. `organs` are the structure's identities. `coverage` is added to a target without a
    lower limit. Goals of a rule with explicit penalties stay unweighted, but if the protocol `is_tuned`, hard limits
    and target goals are weighted there too, so that they keep their priority.
    """
    goals = list(rule.goals)
    if rule.min_dose_gy is not None:
        goals.append(Goal(metric="min", at_least=rule.min_dose_gy, priority=Priority.HARD))
    if rule.max_dose_gy is not None:
        goals.append(Goal(metric="max", at_most=rule.max_dose_gy, priority=Priority.HARD))
    if coverage and is_tuned and not any(goal.wants_dose and goal.weight != 0 for goal in rule.goals):
        goals.insert(0, coverage)
    for index, goal in enumerate(goals):
        priority = Priority.OTHER
        if rule.role == "target" and not goal.parsed.is_ratio:
            priority = Priority.TARGET
        elif (
            goal.parsed.is_maximum and not goal.wants_dose and any(unsided(organ) in SERIAL_ORGANS for organ in organs)
        ):
            priority = Priority.HARD
        weight = 1.0 if goal.weight is None else goal.weight
        if rule.penalties and goal.priority is None and goal.weight is None:
            if not is_tuned or priority == Priority.OTHER:
                continue
            weight = SECONDARY_GOAL_WEIGHT / (rule.weight or 1)
        goals[index] = goal.model_copy(update={"priority": goal.priority or priority, "weight": weight})
    return rule.model_copy(update={"goals": tuple(goals)})


def add_linear_terms(rule: StructureRule, prescription_gy: float, weighted: bool) -> StructureRule:
    """Return `rule` for the objectives that only evaluate goals, with linear terms if it has nothing but goals.

    If `weighted`, the rule also gets the default weight of its role.
    """
    changes: dict[str, object] = {"goals": tuple(goal.model_copy(update={"weight": None}) for goal in rule.goals)}
    weight = {"target": 30.0, "organ": 1.0, "ring": 2.0, "body": 8.0}[rule.role]
    if weighted:
        changes["weight"], weight = weight, 1.0
    has_terms = rule.linear or rule.penalties or rule.min_dose_gy is not None or rule.max_dose_gy is not None
    if has_terms or (rule.role == "organ" and not rule.goals):
        return rule.model_copy(update=changes)
    if rule.role == "target":
        terms = [LinearTerm(type="ramp", dose_gy=1.015 * prescription_gy, slope_under=1, slope_over=0.5, weight=weight)]
    elif rule.role == "organ":
        maxima = [goal.limit for goal in rule.goals if goal.parsed.is_maximum and not goal.wants_dose]
        terms = [LinearTerm(type="ramp", dose_gy=0.8 * limit_gy, weight=3) for limit_gy in maxima]
        terms.append(LinearTerm(type="max_mean", alpha=0, weight=0.3))
    else:
        terms = [
            LinearTerm(type="ramp", dose_gy=(0.7 if rule.role == "ring" else 0.5) * prescription_gy, weight=weight)
        ]
    return rule.model_copy(update=changes | {"linear": tuple(terms)})


def check_agreement(name: str, rule: StructureRule) -> None:
    """Raise `InputError` if the terms in Gy of the target `name` are inconsistent with its prescription."""
    dose_gy = rule.prescription_gy
    under = [p.dose_gy for p in rule.penalties if p.type == "underdose"]
    over = [p.dose_gy for p in rule.penalties if p.type == "overdose" and not p.falloff_gy_per_mm]
    in_gy = [goal for goal in rule.goals if goal.limit_unit == "Gy" and not goal.at_most_by_cc]
    under += [goal.limit for goal in in_gy if goal.wants_dose and goal.parsed.number >= 90 and not under]
    over += [goal.limit for goal in in_gy if goal.parsed.is_maximum and not goal.wants_dose]
    if not dose_gy:
        return
    low, high = (dose_gy * factor for factor in UNDERDOSE_RANGE)
    is_low = rule.penalties and under and max(under) < low
    if is_low or max(under, default=0) > high or min(over, default=np.inf) < 0.95 * dose_gy:
        levels = ", ".join(f"{level:g}" for level in sorted({*under, *over}))
        raise InputError(
            f"the protocol prescribes {dose_gy:g} Gy to {name}, but its penalties or goals are written for another "
            f"dose ({levels} Gy); delete its penalties and write its goals in percent, or restore prescription_gy "
            "and give the new dose with prescription="
        )


def check_settings(name: str, rule: StructureRule, family: str) -> None:
    """Raise `InputError` if `rule` of the structure `name` has a setting that the objective `family` ignores."""

    def reject_setting(problem: str) -> None:
        raise InputError(f"the protocol's {name} has {problem}")

    has_bounds = rule.min_dose_gy is not None or rule.max_dose_gy is not None
    if family == "least_squares" and has_bounds:
        reject_setting(
            "min_dose_gy or max_dose_gy, which least squares cannot hold; delete it, or use another objective="
        )
    if family != "linear" and any(term.bound_gy is not None for term in rule.linear):
        reject_setting("a linear bound, which only objective=linear holds; write it as a goal with priority: hard")
    if family == "penalty" and not (rule.penalties or rule.goals or has_bounds):
        if rule.linear and rule.role != "target":
            reject_setting(
                "only linear terms, which the penalty objective does not use; add goals, or use objective=linear"
            )
        if rule.role == "organ" and rule.weight not in (0, 1):
            reject_setting("a weight, but no goal or penalty for it to weigh")
    if family == "linear" and rule.penalties and not (rule.linear or has_bounds):
        reject_setting("penalties, but no linear terms; add some, or delete the penalties so that its goals give them")
    if not rule.is_drawn and (rule.aliases or rule.required):
        reject_setting(f"aliases or required, but a structure with role: {rule.role} is not matched by name")
    for term in rule.linear:
        unused = {"alpha"} if term.type == "ramp" else {"dose_gy", "slope_over", "slope_under"}
        if ignored := (unused | ({"weight"} if term.bound_gy is not None else set())) & term.model_fields_set:
            reject_setting(f"a {term.type} term with {min(ignored)}, which such a term does not use")
