"""Determines the role of a structure from its name, its declared type and the other structures of its case."""

from __future__ import annotations

from beamzero.cases.case import Case
from beamzero.cases.protocols.name_words import split_words
from beamzero.cases.protocols.names import NO_LIMIT, find_target_type, get_name_organ, get_name_role, unsided
from beamzero.cases.protocols.shared_affixes import get_base_names
from beamzero.cases.protocols.target_variants import find_parent_name, is_redundant_variant

LUNG_LOBE_SIDES = {"lul": "left", "lll": "left", "rul": "right", "rml": "right", "rll": "right"}


def get_base_name(case: Case, name: str) -> str:
    """Return structure `name` of `case` without the prefix or suffix that the case's names share.

    Pass the result to the functions that parse a name, and show `name` to the user.
    """
    return get_base_names(case.structures).get(name, name)


def get_role(case: Case, name: str) -> str | None:
    """Return the role of structure `name` of `case`, with the values of `names.role_of`.

    A variant of a target, such as PTV_Eval or PTV_70_3mm, is a helper beside that target and otherwise a target.
    """
    base_names, structure = get_base_names(case.structures), case.structures[name]
    if structure.kind != "body" and find_parent_name(base_names[name]):
        return "helper" if is_redundant_variant(name, case.structures, base_names) else "target"
    role = get_name_role(base_names[name], structure)
    return get_organ(case, name) or role if role == NO_LIMIT else role


def get_target_type(case: Case, name: str) -> str | None:
    """Return the target type in the name of structure `name`, such as `ptv`, or None if it is not a target."""
    return find_target_type(get_base_name(case, name)) if get_role(case, name) == "target" else None


def get_organ(case: Case, name: str) -> str | None:
    """Return the organ identity of structure `name` of `case`. Lobes that replace a lung's contour have the lung's."""
    base_names = get_base_names(case.structures)
    base_name = base_names.get(name, name)
    if lung := _find_lung_of_lobe(base_name):
        drawn = [base_names[other] for other, structure in case.structures.items() if len(structure.voxels)]
        lobe_count = sum(_find_lung_of_lobe(other) == lung for other in drawn)
        if lobe_count > 1 and not {lung, unsided(lung)}.intersection(map(get_name_organ, drawn)):
            return lung
    return get_name_organ(base_name)


def _find_lung_of_lobe(name: str) -> str | None:
    """Return `lung_left` for Lung_LUL or lung_upper_lobe_left, and None for a name that is not a lung lobe's."""
    if get_name_role(name) != NO_LIMIT:
        return None
    words = split_words(name)
    if {"lung", "lobe"}.issubset(words):
        return next((organ for word in words if (organ := get_name_organ(f"lung {word}")) and organ != "lung"), None)
    return next((f"lung_{LUNG_LOBE_SIDES[word]}" for word in words if word in LUNG_LOBE_SIDES), None)
