"""The organs at risk that a case has and a shipped protocol does not list."""

from __future__ import annotations

from beamzero.cases.case import Case
from beamzero.cases.protocols.adaptation.regions import StructureResolver, compute_overlap_fraction
from beamzero.cases.protocols.adaptation.sites import GENERIC
from beamzero.cases.protocols.matching import (
    find_substitute_structure,
    list_drawn_names,
    list_organ_identities,
    lookup_name,
)
from beamzero.cases.protocols.names import get_name_organ, list_substituted_organs, unsided
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.cases.protocols.structure_roles import get_base_name, get_organ, get_role

# Each of these is at risk in some cases and treated in others, depending on its overlap with the targets.
SOMETIMES_TREATED = ("breast", "chest_wall", "prostate", "seminal_vesicles", "uterus", "cervix", "vagina")
MIN_TREATED_FRACTION = 0.25
MIN_OUTLINE_FRACTION = 0.5  # a "skin" that fills this much of the body is its outline


def find_generic_rule(name: str) -> tuple[str, StructureRule] | None:
    """Return the generic protocol's key and rule for the organ that `name` denotes, or None."""
    organ = unsided(get_name_organ(name))
    rules = load_protocol(GENERIC).get_rules("organ").items()
    return next(((key, rule) for key, rule in rules if organ in list_organ_identities(key, rule)), None)


def get_override_rules(protocol: Protocol, overrides: dict[str, str]) -> dict[str, StructureRule]:
    """Return rules for the organs in `overrides` (the option `structures=`) that `protocol` does not list."""
    unlisted = [key for key in overrides if not lookup_name(key, protocol.structures)]
    return {key: found[1].model_copy(update={"aliases": ()}) for key in unlisted if (found := find_generic_rule(key))}


def find_unlisted_organs(
    regions: StructureResolver, protocol: Protocol, targets: list[str]
) -> dict[str, tuple[str | None, StructureRule]]:
    """Return the case's organs at risk that `protocol` does not list, given the planned `targets`.

    Each rule name maps to the structure's name, or None if it must be derived, and the generic protocol's rule.
    """
    case = regions.case
    used = {*targets, *(name for names in regions.sources.values() for name in names)}
    # The organs that a listed rule has matched, or that the user excluded.
    resolved_organs = {
        organ
        for rule_name, rule in protocol.get_rules("organ").items()
        if rule_name in regions.matched and not rule.side
        for organ in list_organ_identities(rule_name, rule)
    }
    drawn = {get_organ(case, name) for name in list_drawn_names(case)}
    found: dict[str, tuple[str | None, StructureRule]] = {}
    for name in list_drawn_names(case):
        organ = get_organ(case, name)
        if get_role(case, name) == "helper":  # a PRV whose organ is not drawn
            organ = next(iter(list_substituted_organs(get_base_name(case, name))), None)
            if (
                organ is None
                or organ in drawn
                or unsided(organ) in drawn
                or name != find_substitute_structure(case, [organ])
            ):
                continue
        if (
            name in used
            or not organ
            or {organ, unsided(organ)} & resolved_organs
            or not is_at_risk(case, name, targets)
        ):
            continue
        if general := find_generic_rule(organ):
            key, rule = general
            pooled = rule.is_derived and not any(unsided(get_organ(case, other)) == unsided(organ) for other in used)
            if pooled and organ == get_organ(case, name) and unsided(organ) == get_name_organ(key):
                found[key] = None, rule.model_copy(update={"aliases": ()})
            else:
                found[name] = name, rule.model_copy(update={"aliases": (organ,), "minus": ()})
    return {f"{key} (organ)" if key in protocol.structures else key: value for key, value in found.items()}


def is_at_risk(case: Case, name: str, targets: list[str]) -> bool:
    """Return whether the structure `name` is an organ to spare when `targets` are treated."""
    structure, organ = case.structures[name], unsided(get_organ(case, name))
    if organ == "skin":
        return len(structure.voxels) < MIN_OUTLINE_FRACTION * case.body.sum()
    if organ in SOMETIMES_TREATED:
        overlap = max(compute_overlap_fraction(case, [name], targets), compute_overlap_fraction(case, targets, [name]))
        return overlap < MIN_TREATED_FRACTION
    return structure.kind is None
