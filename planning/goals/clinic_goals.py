"""Derives the goals of `protocol=clinic` from the RTDOSE beside a case."""

from __future__ import annotations

from math import ceil, floor

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import POINT_METRIC, ClinicGoal, DefaultMaximum, Goal, Priority
from beamzero.cases.protocols.protocol import StructureRule
from beamzero.errors import InputError
from beamzero.planning.goals.metrics import GoalResult, SampleGetter, compute_goal_value, make_sample_getter

MEDIAN_DOSE_RANGE = (0.85, 1.6)  # of a target's prescription, for the RTDOSE to be that of this course
# Under this fraction of the prescription a maximum is mostly scatter and leakage, so its goal is only evaluated.
MIN_DRIVING_MAXIMUM = 0.05
MIN_VOLUME_PERCENT = 1.0  # a smaller volume at a dose says no more than the near-maximum does
ENGINE_NOTE = (
    "the goals are the figures of the case's RTDOSE, which comes from another dose engine and machine, so a "
    "difference need not be one between the plans; method=clinic_plan recomputes the clinic's plan on this engine"
)


def apply_clinic_goals(patient: Patient) -> Patient:
    """Return `patient` with goals whose limits are the values that its case's RTDOSE achieves.

    Raise `InputError` if that dose does not suit the prescription of a target.
    """
    assert patient.case.clinic_dose_gy is not None, "adaptation has checked that there is an RTDOSE"
    get_sample = make_sample_getter(patient, patient.case.clinic_dose_gy)
    for name, prescription_gy in patient.targets.items():
        median_gy, (low, high) = get_sample(name).compute_metric("D50"), MEDIAN_DOSE_RANGE
        if not low * prescription_gy <= median_gy <= high * max(patient.targets.values()):
            raise InputError(
                f"protocol=clinic: the RTDOSE gives {patient.matched[name]} a median of {median_gy:.1f} Gy, but its "
                f"prescription is {prescription_gy:g} Gy; give the clinic's targets and doses with prescription="
            )
    rules = {
        name: rule.model_copy(
            update={"goals": _build_goals(patient, name, get_sample) if name in patient.regions else ()}
        )
        for name, rule in patient.protocol.structures.items()
    }
    patient = patient.replace_protocol(patient.protocol.model_copy(update={"structures": rules}))
    patient.notes = [*patient.notes, ENGINE_NOTE]
    return patient


def _build_goals(patient: Patient, name: str, get_sample: SampleGetter) -> tuple[Goal, ...]:
    """Return the clinic's goals for the structure `name`, and its hard limits and default maximum."""
    rule, top_gy = patient.protocol.structures[name], max(patient.targets.values())

    def measure_goal(goal: Goal) -> GoalResult:
        return GoalResult(name, goal, compute_goal_value(patient, name, goal, get_sample))

    goals: list[Goal] = []
    for template in _list_templates(rule, top_gy):
        value = measure_goal(template).value
        if template.parsed.kind == "v" and template.limit_unit == "%" and value < MIN_VOLUME_PERCENT:
            continue
        limit = (ceil if template.at_least is None else floor)(round(100 * value, 3)) / 100  # the clinic meets it
        is_target_dose = rule.role == "target" and not template.parsed.is_ratio
        is_low_maximum = template.parsed.is_maximum and value < MIN_DRIVING_MAXIMUM * top_gy
        is_tissue_mean = not rule.is_drawn and template.parsed.kind == "mean"
        weight = 0.0 if is_low_maximum or is_tissue_mean else 1.0
        goal = template.replace_limit(
            limit, priority=Priority.TARGET if is_target_dose else Priority.OTHER, weight=weight
        )
        goals.append(ClinicGoal.model_construct(**dict(goal)))
    # A safety limit stays if the clinic meets it. Otherwise it would forbid the plan that is to be matched.
    limits = [goal for goal in rule.goals if goal.priority == Priority.HARD or isinstance(goal, DefaultMaximum)]
    for result in map(measure_goal, limits):
        goals.append(result.goal if result.met else result.goal.replace_limit(ceil(100 * result.value) / 100))
    return tuple(goals)


def _list_templates(rule: StructureRule, top_gy: float) -> list[Goal]:
    """Return one goal, with any limit, on each metric that is compared for `rule`. `top_gy` is the top prescription."""
    stated = [goal for goal in rule.goals if not isinstance(goal, DefaultMaximum)]
    metric_names = {"target": ["D2"], "organ": ["mean", POINT_METRIC], "body": ["mean"], "ring": []}[rule.role]
    if rule.role == "organ" and not any(goal.parsed.is_volume for goal in stated):
        metric_names.append(f"V{round(top_gy / 2, 1):g}")
    goals = [Goal(metric="D95", at_least=0)] if rule.role == "target" else []
    goals += [Goal(metric=metric, at_most=0) for metric in metric_names]
    goals += [goal for goal in stated if not (rule.role == "organ" and goal.parsed.is_point_maximum)]
    return list({(goal.parsed, goal.limit_unit, goal.a, goal.wants_dose): goal for goal in goals}.values())
