"""Gives an organ's rule to its further contours, such as SpinalCord_Cerv beside SpinalCord."""

from __future__ import annotations

from beamzero.cases.protocols.adaptation.organs import is_at_risk
from beamzero.cases.protocols.adaptation.regions import StructureResolver
from beamzero.cases.protocols.matching import list_drawn_names, list_organ_identities, lookup_name
from beamzero.cases.protocols.name_words import get_word_set
from beamzero.cases.protocols.names import parse_name, unsided
from beamzero.cases.protocols.protocol import StructureRule
from beamzero.cases.protocols.structure_roles import get_base_name, get_role


def add_repeated_organs(
    regions: StructureResolver, structures: dict[str, StructureRule], matched: dict[str, str], overrides: dict[str, str]
) -> tuple[dict[str, StructureRule], dict[str, str]]:
    """Return the rules `structures` and their `matched` names, with a copy of a rule for each further contour.

    Where `overrides`, the `structures` option, selects an organ's contour, only parts of the organ get a copy.
    """
    case = regions.case
    used = {*matched.values(), *(name for names in regions.sources.values() for name in names)}
    targets = [matched[key] for key, rule in structures.items() if rule.role == "target" and matched.get(key)]
    roles = {
        name: get_role(case, name) for name in list_drawn_names(case) if name not in used and name not in structures
    }
    rules, matched = {}, dict(matched)
    for key, rule in structures.items():
        rules[key] = rule
        if rule.role != "organ" or not matched.get(key) or rule.side or rule.union:
            continue
        organs = set(list_organ_identities(key, rule))
        for name, role in list(roles.items()):
            is_same_organ = role in organs or unsided(role) in organs & get_word_set("segmented")
            is_deselected = lookup_name(key, overrides) and not parse_name(get_base_name(case, name)).is_part
            if is_same_organ and not is_deselected and is_at_risk(case, name, targets):
                changes = {"aliases": (key, *rule.aliases), "required": False, "minus": (), "margin_mm": 0.0}
                rules[name], matched[name] = rule.model_copy(update=changes), name
                del roles[name]
    return rules, matched
