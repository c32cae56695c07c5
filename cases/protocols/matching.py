"""Matches the structures of a case to those of a protocol."""

from __future__ import annotations

from collections.abc import Iterable

from beamzero.cases.case import Case
from beamzero.cases.protocols.name_dose import SAME_DOSE_GY, parse_name_dose_gy
from beamzero.cases.protocols.name_words import get_word_set, has_truncated_length, split_words
from beamzero.cases.protocols.names import (
    get_name_organ,
    get_name_role,
    list_substituted_organs,
    parse_name,
    parse_target_type,
    strip_name_formatting,
    unsided,
)
from beamzero.cases.protocols.organ_names import SIDES
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.protocols.structure_roles import get_base_name, get_role, get_target_type
from beamzero.errors import InputError


def _has_same_spelling(rule_name: str, name: str) -> bool:
    """Return whether `rule_name` and `name` are equal but for case, accents and separators.

    A helper structure's name matches only another helper's.
    """
    return strip_name_formatting(rule_name) == strip_name_formatting(name) and (
        get_name_role(rule_name) == "helper"
    ) == (get_name_role(name) == "helper")


def _has_dose_of(rule_name: str, rule: StructureRule, name: str) -> bool:
    """Return whether `name` states the dose of the protocol's target `rule_name`, whose rule is `rule`."""
    stated_gy = parse_name_dose_gy(name)
    levels_gy = [rule.prescription_gy, *map(parse_name_dose_gy, (rule_name, *rule.aliases))]
    return any(stated_gy and level and abs(level - stated_gy) < SAME_DOSE_GY for level in levels_gy)


def _is_exact_match(case: Case, rule_name: str, rule: StructureRule, name: str) -> bool:
    return name == rule_name


def _is_spelling_match(case: Case, rule_name: str, rule: StructureRule, name: str) -> bool:
    return _has_same_spelling(rule_name, name) or _has_same_spelling(rule_name, get_base_name(case, name))


def _is_alias_match(case: Case, rule_name: str, rule: StructureRule, name: str) -> bool:
    return any(_is_spelling_match(case, alias, rule, name) for alias in rule.aliases)


def _is_semantic_match(case: Case, rule_name: str, rule: StructureRule, name: str) -> bool:
    """Return whether `name` is a truncation of `rule_name`, a target with the same type and dose, or the same organ."""
    spellings, base_name = (rule_name, *rule.aliases), get_base_name(case, name)
    if has_truncated_length(name) and any(_has_same_spelling(full[: len(name)], name) for full in spellings):
        return True
    if rule.role == "target":
        has_type = get_target_type(case, name) in (parse_target_type(rule_name) or "ptv", "target")
        return has_type and _has_dose_of(rule_name, rule, base_name)
    return get_name_organ(base_name) in list_organ_identities(rule_name, rule)


# Strongest evidence first. The first predicate that is true assigns a structure.
MATCH_PREDICATES = (_is_exact_match, _is_spelling_match, _is_alias_match, _is_semantic_match)


def find_candidates(case: Case, rule_name: str, rule: StructureRule) -> list[str]:
    """Return the structures of `case`, drawn or empty, whose names match the protocol's structure `rule_name`."""
    return [
        name
        for name in case.structures
        if any(predicate(case, rule_name, rule, name) for predicate in MATCH_PREDICATES)
    ]


def list_drawn_names(case: Case) -> list[str]:
    """Return the names of the non-empty structures of `case`."""
    return [name for name, structure in case.structures.items() if len(structure.voxels)]


def is_recognised(case: Case, name: str) -> bool:
    """Return whether structure `name` of `case` is a known organ, target, body, helper or anatomy without a limit."""
    return get_role(case, name) is not None


def format_quoted_names(names: Iterable[str]) -> str:
    """Return `names` quoted and separated by commas, or `none`."""
    return ", ".join(map(repr, names)) or "none"


def format_structures_option(rule_name: str, name: str) -> str:
    """Return the command-line option that assigns the case's structure `name` to the protocol's `rule_name`."""
    return f'"structures={{{rule_name if rule_name.isidentifier() else repr(rule_name)}:{name!r}}}"'


def lookup_name(query: str, names: Iterable[str]) -> str | None:
    """Return the one of `names` that equals `query` or, failing that, has its spelling; None if it is not unique."""
    found = [name for name in names if name == query] or [n for n in names if _has_same_spelling(query, n)]
    return found[0] if len(found) == 1 else None


def _resolve_overrides(case: Case, rules: dict[str, StructureRule], overrides: dict[str, str]) -> dict[str, str]:
    """Return `overrides` with the keys spelt as in `rules` and the values as in `case`. '' excludes a structure."""
    chosen: dict[str, str] = {}
    for key, value in overrides.items():
        rule_name = lookup_name(str(key), rules)
        if rule_name is None:
            raise InputError(f"structures: the protocol has no {key!r}; choose from {format_quoted_names(rules)}")
        if value in ("", None):
            if rules[rule_name].required:
                raise InputError(f"structures: {rule_name} is required and cannot be left out")
            chosen[rule_name] = ""
            continue
        name = lookup_name(str(value), case.structures)
        if name not in list_drawn_names(case):
            problem = f"has no {value!r}" if name is None else f"has nothing drawn in {name!r}"
            raise InputError(
                f"structures: {case.name} {problem}; choose from {format_quoted_names(list_drawn_names(case))}"
            )
        if name in chosen.values():
            raise InputError(f"structures: {name!r} is given for two structures; give it for one")
        chosen[rule_name] = name
    return chosen


def _select_primary_contour(case: Case, rule_name: str, candidates: list[str]) -> str:
    """Return the one of several `candidates` for organ `rule_name` that takes its rule. The others take copies of it.

    Raises `InputError` for two contours with the same words in their names, unless a segment of the organ takes the
    organ's limits. One of the two may be obsolete, which changes a mean dose or a volume.
    """
    base_names = {name: get_base_name(case, name) for name in candidates}
    whole = [name for name in candidates if not parse_name(base_names[name]).is_part] or candidates
    primary = max(whole, key=lambda name: case.structures[name].volume_cc)
    words = {name: set(split_words(base_names[name])) - get_word_set(*SIDES) for name in whole}
    duplicates = [name for name in whole if words[name] == words[primary]]
    if len(duplicates) > 1 and unsided(get_name_organ(base_names[primary])) not in get_word_set("segmented"):
        raise InputError(
            f"{case.name}: {rule_name} could be any of {format_quoted_names(duplicates)}; "
            f"choose with {format_structures_option(rule_name, duplicates[0])}"
        )
    return primary


def _match_by_name(case: Case, rules: dict[str, StructureRule], matched: dict[str, str]) -> None:
    """Add to `matched` the structure of `case` that matches each of `rules` by name.

    Targets that match equally well all stay unmatched: each is later planned, or refused, by its dose.
    """
    for predicate in MATCH_PREDICATES:
        unmatched = [name for name in list_drawn_names(case) if name not in matched.values()]
        for rule_name in [rule_name for rule_name in rules if rule_name not in matched]:
            found = [name for name in unmatched if predicate(case, rule_name, rules[rule_name], name)]
            if len(found) > 1 and rules[rule_name].role == "target":
                continue
            if len(found) > 1:
                found = [_select_primary_contour(case, rule_name, found)]
            if conflicts := [other for other, name in matched.items() if name in found]:
                raise InputError(
                    f"{case.name}: {found[0]!r} could be {conflicts[0]} or {rule_name}; "
                    f"choose with {format_structures_option(conflicts[0], found[0])}"
                )
            if found:
                matched[rule_name] = found[0]


def list_organ_identities(rule_name: str, rule: StructureRule) -> list[str]:
    """Return the organ identities that `rule_name` and the aliases of its `rule` denote."""
    return [organ for organ in map(get_name_organ, (rule_name, *rule.aliases)) if organ]


def find_substitute_structure(case: Case, organs: Iterable[str], excluded: Iterable[str] = ()) -> str | None:
    """Return the smallest PRV or canal of `case`, not in `excluded`, that can substitute for one of `organs`."""
    organs, excluded = set(organs), set(excluded)
    unmatched = [name for name in list_drawn_names(case) if name not in excluded]
    found = [name for name in unmatched if organs.intersection(list_substituted_organs(get_base_name(case, name)))]
    return min(found, key=lambda name: case.structures[name].volume_cc, default=None)


def match_structures(case: Case, protocol: Protocol, overrides: dict[str, str] | None = None) -> dict[str, str]:
    """Return the name in `case` of each target and organ of `protocol` that matches by name or by `overrides`.

    An override of '' is kept as such. Rules with a `union` or a `side` are matched by an override only.
    """
    rules = protocol.get_rules("target", "organ")
    matched = _resolve_overrides(case, rules, overrides or {})
    _match_by_name(case, {name: rule for name, rule in rules.items() if not (rule.union or rule.side)}, matched)
    return {rule_name: matched[rule_name] for rule_name in rules if rule_name in matched}
