"""Builds the rules of a custom (user-written) protocol for one case."""

from __future__ import annotations

from beamzero.cases.protocols.adaptation import terms
from beamzero.cases.protocols.adaptation.prescription import Target
from beamzero.cases.protocols.adaptation.regions import StructureResolver
from beamzero.cases.protocols.adaptation.sites import BENCHMARKS
from beamzero.cases.protocols.matching import format_quoted_names, format_structures_option, list_drawn_names
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.errors import InputError


def build_custom_rules(
    regions: StructureResolver, protocol: Protocol, targets: list[Target], family: str
) -> tuple[dict[str, StructureRule], dict[str, str], list[str]]:
    """Return the rules of `protocol` scaled to the doses of `targets`, the case's name for each rule, and notes.

    A rule is added for each target that `protocol` lacks. `family` is the objective family.
    """
    structures, case = _rescale_edited_rules(protocol), regions.case
    for name, rule in structures.items():
        terms.check_settings(name, rule, family)
        if rule.role == "target":
            terms.check_agreement(name, rule)
    for rule_name in protocol.get_rules("organ"):
        regions.resolve_rule(rule_name, [target.name for target in targets])
        if structures[rule_name].required and not regions.matched.get(rule_name):
            raise InputError(
                f"{case.name}: no structure matches the organ {rule_name}; "
                f"it has {format_quoted_names(list_drawn_names(case))}; "
                f"choose with {format_structures_option(rule_name, 'name')}"
            )
    matched = {rule_name: name for rule_name, name in regions.matched.items() if structures[rule_name].role != "target"}
    added: dict[str, StructureRule] = {}
    notes = []
    for target in targets:
        rule = structures[target.rule] if target.rule else terms.LOWER_LEVEL_RULE
        rule = terms.scale_rule(rule, target.rank_gy / (rule.prescription_gy or target.rank_gy))
        key = target.rule or (f"{target.name} (target)" if target.name in structures else target.name)
        (structures if target.rule else added)[key] = rule.model_copy(update={"prescription_gy": target.rank_gy})
        matched[key] = target.name
        if not target.rule:
            notes.append(
                f"the protocol file does not list {target.name}, which is planned too (a dose of 0 leaves it out)"
            )
    first_gy = next(
        rule.prescription_gy or 0 for key, rule in structures.items() if rule.role == "target" and key in matched
    )
    higher = {key: rule for key, rule in added.items() if (rule.prescription_gy or 0) > first_gy}
    drawn = {key: rule for key, rule in structures.items() if rule.is_drawn}
    return higher | (drawn | added | structures if added else structures), matched, notes


def _rescale_edited_rules(protocol: Protocol) -> dict[str, StructureRule]:
    """Return the rules of `protocol`, rescaled if it is a copy of a benchmark with an edited `prescription_gy`.

    Only the terms that still equal the shipped ones are scaled to the new prescription.
    """
    structures = dict(protocol.structures)
    for shipped in map(load_protocol, BENCHMARKS):
        for target_index, original in enumerate(shipped.get_rules("target").values()):
            for name, rule in protocol.get_rules("target").items():
                if rule.penalties != original.penalties or not (rule.prescription_gy and original.prescription_gy):
                    continue
                factor = rule.prescription_gy / original.prescription_gy
                fields = tuple(
                    key for key in ("penalties", "linear", "goals") if getattr(rule, key) == getattr(original, key)
                )
                bounds = {"min_dose_gy": rule.min_dose_gy, "max_dose_gy": rule.max_dose_gy}
                structures[name] = terms.scale_rule(rule, factor, fields).model_copy(update=bounds)
                for other, unedited in shipped.get_rules("organ", "ring", "body").items():
                    if target_index == 0 and protocol.structures.get(other) == unedited:
                        structures[other] = terms.scale_hot_spot_limits(unedited, original.prescription_gy, factor)
    return structures
