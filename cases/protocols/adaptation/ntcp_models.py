"""Gives organs the complication models of configs/tolerance/ntcp.yaml."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

import yaml

from beamzero.cases.case import Case
from beamzero.cases.protocols.adaptation.fractionation import Course, is_conventional
from beamzero.cases.protocols.names import list_substituted_organs
from beamzero.cases.protocols.protocol import StructureRule
from beamzero.cases.protocols.radiobiology import NtcpModel
from beamzero.cases.protocols.structure_roles import get_organ
from beamzero.errors import InputError


@cache
def load_ntcp_models() -> dict[str, NtcpModel]:
    """Return the shipped models by organ identity."""
    table = yaml.safe_load((files("beamzero.configs") / "tolerance" / "ntcp.yaml").read_bytes())
    return {organ: NtcpModel.model_validate(entries) for organ, entries in table.items()}


def add_ntcp_model(case: Case, name: str, rule: StructureRule, parts: list[str], course: Course) -> StructureRule:
    """Return `rule` of the structure `name`, with a shipped model if it has none and one suits `course`.

    `parts` are the structures of `case` that it is made of. Raise `InputError` if a goal on NTCP has no model.
    """
    if rule.ntcp or rule.role != "organ" or not parts:
        return rule
    model = load_ntcp_models().get(_get_whole_organ(case, rule, parts) or "")
    is_conventional_course = is_conventional(course.dose_gy, course.fraction_count)
    if model and not course.is_stereotactic and (model.alpha_beta_gy or is_conventional_course):
        return rule.model_copy(update={"ntcp": model})
    if any(goal.parsed.kind == "ntcp" for goal in rule.goals):
        raise InputError(
            f"{name} has a goal on NTCP, but no shipped model suits it in {course.fraction_count} fractions; "
            "give it one, as in ntcp: {td50_gy: 48, m: 0.1, n: 0.35, alpha_beta_gy: 3}"
        )
    return rule


def _get_whole_organ(case: Case, rule: StructureRule, parts: list[str]) -> str | None:
    """Return the identity of the organ that `rule` derives from `parts`, or None if it is only a part or a margin."""
    if rule.margin_mm:
        return None
    organs = {get_organ(case, part) or ("lung" if "lung" in list_substituted_organs(part) else None) for part in parts}
    if organs in ({"lung"}, {"lung_left", "lung_right"}):  # lungs are evaluated with or without the tumour
        return "lung"
    return organs.pop() if len(organs) == 1 and not rule.minus else None
