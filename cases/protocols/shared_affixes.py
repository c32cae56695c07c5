"""Removes a prefix or suffix that the names of a structure set share, such as the _P of Heart_P and Lung_L_P."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import lru_cache

from beamzero.cases.geometry.structure import Structure
from beamzero.cases.protocols.name_words import DUPLICATE_NUMBER
from beamzero.cases.protocols.names import (
    find_target_type,
    get_name_organ,
    get_name_role,
    list_substituted_organs,
    parse_name,
)

MAX_AFFIX_TOKEN_COUNT = 5
TOKEN = re.compile(r"\d+|[A-Z]?[^\W\dA-Z_]+|[A-Z]+(?![^\W\dA-Z_])|^_+")
Affix = tuple[tuple[str, ...], tuple[str, ...]]  # the lower-case tokens of a prefix and of a suffix


def get_base_names(structures: Mapping[str, Structure]) -> Mapping[str, str]:
    """Return, for each key of `structures`, the name without the affix that the drawn structures share."""
    drawn = tuple(name for name, structure in structures.items() if len(structure.voxels))
    return remove_shared_affix(tuple(structures), drawn)


def _iterate_splits(name: str) -> Iterator[tuple[Affix, str]]:
    """Yield each division of `name` into an affix and a non-empty remainder."""
    name = DUPLICATE_NUMBER.sub("", name)
    tokens = list(TOKEN.finditer(name))
    words = tuple(token[0].casefold() for token in tokens)
    for start in range(min(len(tokens), MAX_AFFIX_TOKEN_COUNT + 1)):
        for stop in range(max(start + 1, len(tokens) - MAX_AFFIX_TOKEN_COUNT), len(tokens) + 1):
            if stop - start < len(tokens):
                first = tokens[start].start() if start else 0
                last = tokens[stop - 1].end() if stop < len(tokens) else len(name)
                yield (words[:start], words[stop:]), name[first:last]


def _is_known(name: str) -> bool:
    return parse_name(name).role not in (None, "helper")


def _select_base_names(remainders: dict[str, str], drawn: tuple[str, ...]) -> dict[str, str]:
    """Return the entries of `remainders`, a map from name to name less one affix, in which the affix has no meaning."""
    with_affix = [name for name in drawn if name in remainders]
    without_affix = [name for name in drawn if name not in remainders]
    anatomy = [name for name in with_affix if _is_known(remainders[name]) and not find_target_type(name)]
    if not without_affix and len(with_affix) > 1:
        return remainders
    if len(anatomy) < 2:
        return {}
    if plain_organs := {get_name_organ(name) for name in without_affix} - {None}:
        # Only some organs have the affix. It may mark helpers, or other versions of organs that are drawn without it.
        unknown = [
            name
            for name in anatomy
            if get_name_role(name) is None and get_name_organ(remainders[name]) not in plain_organs
        ]
        return {name: remainders[name] for name in unknown} if len(unknown) > 1 else {}
    if any(get_name_role(name) == "target" for name in without_affix):
        if all(get_name_role(name) == "helper" and list_substituted_organs(name) for name in anatomy):  # PRVs
            return {}
        return {name: remainder for name, remainder in remainders.items() if get_name_role(remainder) != "target"}
    return remainders


@lru_cache(maxsize=64)
def remove_shared_affix(names: tuple[str, ...], drawn: tuple[str, ...]) -> dict[str, str]:
    """Return each of `names` without the affix whose removal makes the most names of `drawn` recognised.

    Of equally good affixes, the shortest is removed.
    """
    remainders_by_affix: dict[Affix, dict[str, str]] = defaultdict(dict)
    for name in names:
        for affix, remainder in _iterate_splits(name):
            remainders_by_affix[affix][name] = remainder
    best_score, best_names = (0, 0), {}
    for (prefix, suffix), remainders in remainders_by_affix.items():
        if len(remainders) < 2 or find_target_type(" ".join(prefix + suffix)):
            continue
        base_names = _select_base_names(remainders, drawn)
        gain = sum(_is_known(base) - _is_known(name) for name, base in base_names.items() if name in drawn)
        if (score := (gain, -len(prefix + suffix))) > best_score:
            best_score, best_names = score, base_names
    return {name: best_names.get(name, name) for name in names}
