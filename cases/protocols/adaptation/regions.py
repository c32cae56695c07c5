"""Derives structures from a case's drawn ones: unions, margins, differences and the organ on one side."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.geometry.region import Region, match_sorted, merge_regions
from beamzero.cases.geometry.structure import Structure, sort_unique
from beamzero.cases.margins import apply_margin
from beamzero.cases.protocols.matching import (
    find_substitute_structure,
    list_drawn_names,
    list_organ_identities,
    lookup_name,
)
from beamzero.cases.protocols.names import get_name_organ, strip_name_formatting, unsided
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.protocols.structure_roles import get_organ, get_target_type
from beamzero.errors import InputError

MIN_LATERAL_OFFSET_MM = 15.0  # targets whose centroid is nearer to the body's than this lie on neither side


def build_union_mask(case: Case, names: Iterable[str]) -> np.ndarray:
    """Return the union of the structures `names` of `case` as a boolean volume."""
    return case.grid.build_mask(np.concatenate([np.zeros(0, int), *(case.structures[name].voxels for name in names)]))


def compute_overlap_fraction(case: Case, names: Iterable[str], others: Iterable[str]) -> float:
    """Return the fraction of the voxels of the structures `names` that lie in the union of `others`."""
    voxels = [case.structures[name].voxels for name in names]
    inside_counts = []
    other_voxels = [case.structures[name].voxels for name in others]
    for structure_voxels in voxels:
        matches = [match_sorted(structure_voxels, other)[0] for other in other_voxels]
        inside_counts.append(len(sort_unique(np.concatenate(matches))) if matches else 0)
    return sum(inside_counts) / max(sum(map(len, voxels)), 1)


def find_organ_parts(case: Case, organ: str) -> list[str]:
    """Return the names of the structures that form `organ`: the whole organ if drawn, or else its sides."""
    named = {name: get_organ(case, name) for name in list_drawn_names(case)}
    whole = [name for name, identity in named.items() if identity == organ]
    return whole or [name for name, identity in named.items() if identity and unsided(identity) == organ]


def _find_lateral_parts(case: Case, organ: str, side: str, targets: list[str]) -> list[str]:
    """Return the structures of `organ` on `side` (`same` or the opposite) relative to `targets`."""
    if named := find_organ_parts(case, f"{organ}_{side}"):
        return named
    columns = np.arange(case.grid.shape[0])
    target_x, body_x = (
        np.average(columns, weights=m.sum(axis=(1, 2))) for m in (build_union_mask(case, targets), case.body)
    )
    if abs(target_x - body_x) * case.grid.spacing_mm[0] < MIN_LATERAL_OFFSET_MM:
        return []
    return find_organ_parts(case, f"{organ}_{'left' if (target_x > body_x) == (side == 'same') else 'right'}")


def _merge_structures(case: Case, names: Iterable[str]) -> Region:
    return merge_regions([case.structures[name].region for name in names])


class StructureResolver:
    """Resolves the rules that name matching left open, and adds each derived structure to `case`."""

    def __init__(self, case: Case, protocol: Protocol, matched: dict[str, str]) -> None:
        self.case, self.matched = case, dict(matched)
        self.sources: dict[str, list[str]] = {}  # by rule: the case's structures that it is derived from
        self.stand_ins: dict[str, str] = {}  # by rule
        self.notes: list[str] = []
        self._original, self._rules = case, protocol.structures
        self._is_resolved: dict[str, bool] = {}

    def add_rules(self, rules: dict[str, StructureRule], matched: dict[str, str]) -> None:
        self._rules, self.matched = self._rules | rules, self.matched | matched

    def resolve_rule(self, rule_name: str, targets: list[str]) -> None:
        """Find or derive the structure of `rule_name`, if possible. The planned `targets` determine a rule's `side`."""
        if rule_name in self._is_resolved:
            if not self._is_resolved[rule_name]:
                raise InputError(f"the protocol derives {rule_name} from itself")
            return
        self._is_resolved[rule_name] = False
        rule = self._rules[rule_name]
        self.sources[rule_name] = parts = self._find_parts(rule_name, rule, targets)
        minus = [name for operand in rule.minus if parts for name in self._resolve_operand(rule_name, operand, targets)]
        if len(parts) > 1 or (parts and (minus or rule.margin_mm)):
            self._add_derived(rule_name, parts, rule.margin_mm, minus)
        elif parts:
            self.matched[rule_name] = parts[0]
        self._is_resolved[rule_name] = True

    def _find_parts(self, rule_name: str, rule: StructureRule, targets: list[str]) -> list[str]:
        """Return the names of the case's structures whose union is the base of `rule`."""
        if rule_name in self.matched:
            return [self.matched[rule_name]] if self.matched[rule_name] else []
        if rule.union:
            return list(
                dict.fromkeys(
                    name for operand in rule.union for name in self._resolve_operand(rule_name, operand, targets)
                )
            )
        organs = list_organ_identities(rule_name, rule) if rule.role == "organ" else []
        for organ in organs:
            side = rule.side if targets else None
            parts = (
                _find_lateral_parts(self._original, unsided(organ), side, targets)
                if side
                else find_organ_parts(self._original, organ)
            )
            if parts := [name for name in parts if name not in targets]:
                if len(parts) == 1 and not side and get_organ(self._original, parts[0]) != organ:
                    self.notes.append(f"{rule_name} is judged on {parts[0]} alone, as the other side is not drawn")
                return parts
        if name := find_substitute_structure(self._original, organs, self.matched.values()):
            self.stand_ins[rule_name] = name
            return [name]
        return []

    def _resolve_operand(self, rule_name: str, operand: str, targets: list[str]) -> list[str]:
        """Return the structures for `operand`: a protocol name, a target type such as GTV, a case name or an organ."""
        if (other := lookup_name(operand, self._rules)) and other != rule_name and self._rules[other].is_drawn:
            self.resolve_rule(other, targets)
            if self.matched.get(other):
                return [self.matched[other]]
        drawn = list_drawn_names(self._original)
        found = [name for name in drawn if get_target_type(self._original, name) == strip_name_formatting(operand)]
        if not found and (name := lookup_name(operand, drawn)):
            found = [name]
        if not found and (organ := get_name_organ(operand)):
            found = find_organ_parts(self._original, organ)
        if not found:
            self.notes.append(f"{rule_name} is derived without {operand}, which is not drawn")
        return found

    def _add_derived(self, rule_name: str, parts: list[str], margin_mm: float, minus: list[str]) -> None:
        """Add the union of `parts`, expanded by `margin_mm` and without `minus`, as the structure of `rule_name`."""
        region, name = _merge_structures(self.case, parts), " + ".join(parts)
        if margin_mm:
            region, name = apply_margin(self.case.grid, region, margin_mm), f"{name} {margin_mm:+g} mm"
        region, name = region.subtract(_merge_structures(self.case, minus)), " − ".join([name, *minus])
        if not region.size:
            self.matched[rule_name] = ""
            self.notes.append(f"nothing is left of {rule_name} ({name})")
            return
        structure = Structure.from_region(self.case.grid, region)
        self.case = replace(self.case, structures=self.case.structures | {name: structure})
        self.matched[rule_name] = name
