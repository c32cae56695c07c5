"""Splits an evaluation into groups of patients within which the methods' means are comparable."""

from __future__ import annotations

from dataclasses import dataclass, replace

from beamzero.evaluation.results import Evaluation, Result


@dataclass(frozen=True)
class PatientGroup:
    """Patients, and methods that each planned every one of them."""

    evaluation: Evaluation  # all results on these patients, so gaps are the same as in the whole evaluation
    methods: list[str]
    title: str  # says which patients these are

    @property
    def results(self) -> list[Result]:
        return [result for result in self.evaluation.results if result.label in self.methods]


def group_by_coverage(evaluation: Evaluation) -> list[PatientGroup]:
    """Return a group for each distinct set of patients that a method planned, and for those that all planned.

    The largest group comes first. If every method planned every patient, it is the only one.
    """
    cases_by_method = {method: frozenset(evaluation.group_by_case(method)) for method in evaluation.methods}
    case_sets = list(cases_by_method.values())
    if case_sets and (common_cases := frozenset.intersection(*case_sets)):
        case_sets.append(common_cases)
    groups = []
    for cases in sorted(dict.fromkeys(case_sets), key=len, reverse=True):
        methods = [method for method, planned_cases in cases_by_method.items() if cases <= planned_cases]
        title = format_patient_count(len(evaluation.cases))
        if len(cases) < len(evaluation.cases):
            title = f"the {len(cases)} of {title} planned by every method shown"
        groups.append(PatientGroup(evaluation.select_cases(cases), methods, title))
    return groups


def group_by_prescription(evaluation: Evaluation) -> list[PatientGroup]:
    """Return the groups of `group_by_coverage` within each prescription of `evaluation`, for averaging doses."""
    return [
        replace(group, title=f"{group.title}, {prescription}" if prescription else group.title)
        for cases, prescription in _partition_cases(evaluation)
        for group in group_by_coverage(evaluation.select_cases(set(cases)))
    ]


def describe_mixed_prescriptions(evaluation: Evaluation) -> str | None:
    """Return a note that lists the prescriptions in `evaluation`, or None if there is only one."""
    if len(parts := _partition_cases(evaluation)) < 2:
        return None
    listing = "; ".join(f"{text} ({', '.join(cases)})" for cases, text in parts)
    return (
        f"the prescriptions differ: {listing}. Doses and goals are averaged separately for each; "
        "J, gaps, wins, monitor units and the overall share of goals met are averaged over all of them"
    )


def format_patient_count(count: int) -> str:
    return f"{count} patient{'' if count == 1 else 's'}"


def _partition_cases(evaluation: Evaluation) -> list[tuple[list[str], str]]:
    """Return the cases of each prescription, with its description, as in `70/63/56 Gy in 35 fractions`.

    Cases share a prescription if they agree in the highest dose, the fraction count and the dose of each target that
    both have. A patient who lacks a lower dose level therefore stays with the others.
    """
    parts: list[tuple[tuple[float | None, int | None], dict[str, float], list[str]]] = []
    for case, result in {result.case: result for result in evaluation.results}.items():
        schedule, doses_gy = (result.prescription_gy, result.fractions), result.target_doses_gy
        for part_schedule, part_doses_gy, cases in parts:
            if schedule == part_schedule and all(part_doses_gy.get(name, gy) == gy for name, gy in doses_gy.items()):
                part_doses_gy |= doses_gy
                cases.append(case)
                break
        else:
            parts.append((schedule, doses_gy, [case]))
    return [(cases, _describe_prescription(doses_gy, fractions)) for (_, fractions), doses_gy, cases in parts]


def _describe_prescription(doses_gy: dict[str, float], fractions: int | None) -> str:
    levels = "/".join(f"{dose_gy:g}" for dose_gy in sorted(set(doses_gy.values()), reverse=True))
    return f"{levels} Gy in {fractions} fraction{'' if fractions == 1 else 's'}" if levels else ""
