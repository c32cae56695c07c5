"""The default limits on the maximum dose of a goal-driven plan, in its targets and in all other tissue."""

from __future__ import annotations

from beamzero.cases.protocols.goals import POINT_METRIC, DefaultMaximum, Goal, Priority
from beamzero.cases.protocols.protocol import StructureRule

# Factors on a target's prescription.
TARGET_MAXIMUM, STEREOTACTIC_TARGET_MAXIMUM, NEAR_MAXIMUM_HEADROOM = 1.15, 1.30, 0.05
# Factors on the highest prescription. The second applies beside a target with a hot centre.
TISSUE_MAXIMUM, STEREOTACTIC_TISSUE_MAXIMUM = 1.10, 1.20


def add_default_maxima(
    rules: dict[str, StructureRule], neighbours: dict[str, list[str]], is_stereotactic: bool
) -> dict[str, StructureRule]:
    """Return `rules` with a `DefaultMaximum` on each planned target and body rule that has no point maximum.

    Dose limits in `rules` are in Gy. `neighbours` maps each planned target to the targets with a higher dose that
    overlap or adjoin it. It takes the highest of their limits, because goals are evaluated on whole structures.
    """
    top_gy = max(rules[name].prescription_gy or 0 for name in neighbours)
    # An organ rule that requests dose, such as a GTV inside the PTV, acts as a boost of unknown location.
    boost_gy = max((_get_requested_gy(rule, top_gy) for rule in rules.values() if rule.role == "organ"), default=0.0)
    target_limits_gy = {name: _get_target_limit_gy(rules[name], boost_gy, is_stereotactic) for name in neighbours}
    limits_gy = {name: max(target_limits_gy[other] for other in (name, *others)) for name, others in neighbours.items()}
    is_peaked = max(limits_gy.values()) > STEREOTACTIC_TISSUE_MAXIMUM * top_gy + 0.01
    tissue_gy = (STEREOTACTIC_TISSUE_MAXIMUM if is_peaked else TISSUE_MAXIMUM) * max(top_gy, boost_gy)
    limits_gy |= {name: tissue_gy for name, rule in rules.items() if rule.role == "body"}

    def add_maximum(rule: StructureRule, limit_gy: float) -> StructureRule:
        if _get_point_maximum_gy(rule) is not None:
            return rule
        goal = DefaultMaximum(metric=POINT_METRIC, at_most=round(limit_gy, 2), priority=Priority.TARGET)
        return rule.model_copy(update={"goals": (*rule.goals, goal)})

    return rules | {name: add_maximum(rules[name], limit_gy) for name, limit_gy in limits_gy.items()}


def _get_target_limit_gy(rule: StructureRule, boost_gy: float, is_stereotactic: bool) -> float:
    if (point_maximum_gy := _get_point_maximum_gy(rule)) is not None:
        return point_maximum_gy
    dose_gy = rule.prescription_gy or 0
    minimum_limit_gy = TARGET_MAXIMUM * max(dose_gy, boost_gy, _get_requested_gy(rule, dose_gy))
    upper_gy = [goal.get_dose_gy(dose_gy) for goal in rule.goals if _is_upper_limit(goal)]
    if upper_gy:
        return max(minimum_limit_gy, max(upper_gy) + NEAR_MAXIMUM_HEADROOM * dose_gy)
    return max(minimum_limit_gy, STEREOTACTIC_TARGET_MAXIMUM * dose_gy if is_stereotactic else 0)


def _is_upper_limit(goal: Goal) -> bool:
    return not goal.wants_dose and not goal.parsed.is_ratio


def _get_point_maximum_gy(rule: StructureRule) -> float | None:
    limits_gy = [goal.limit for goal in rule.goals if goal.parsed.is_point_maximum and not goal.wants_dose]
    return min([*limits_gy, *([] if rule.max_dose_gy is None else [rule.max_dose_gy])], default=None)


def _get_requested_gy(rule: StructureRule, prescription_gy: float) -> float:
    """Return the highest dose that a lower limit of `rule` requests, or 0."""
    return max([rule.min_dose_gy or 0, *(goal.get_dose_gy(prescription_gy) for goal in rule.goals if goal.wants_dose)])
