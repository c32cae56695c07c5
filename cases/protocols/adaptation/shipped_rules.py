"""Builds the rules of a shipped protocol for one case."""

from __future__ import annotations

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.protocols.adaptation import fractionation, terms, tolerance
from beamzero.cases.protocols.adaptation.fractionation import Course
from beamzero.cases.protocols.adaptation.lesions import ADJACENT_MM, find_neighbours
from beamzero.cases.protocols.adaptation.organs import find_generic_rule, find_unlisted_organs, get_override_rules
from beamzero.cases.protocols.adaptation.prescription import Target, is_same_dose
from beamzero.cases.protocols.adaptation.regions import StructureResolver
from beamzero.cases.protocols.adaptation.sites import BENCHMARKS, GENERIC, STEREOTACTIC_PROTOCOLS
from beamzero.cases.protocols.goals import Goal
from beamzero.cases.protocols.matching import list_organ_identities, match_structures
from beamzero.cases.protocols.names import list_substituted_organs
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.protocols.protocol_file import load_protocol
from beamzero.cases.protocols.structure_roles import get_organ

STEREOTACTIC_HOT_PERCENT = 125.0


class ShippedRules:
    """Builds the rules of `template` for `targets` and `course`, including the organs at risk that it omits."""

    def __init__(
        self, case: Case, template: Protocol, targets: list[Target], course: Course, overrides: dict[str, str]
    ) -> None:
        self._template, self._targets, self._fractions = template, targets, course.fraction_count
        self._course = course
        self._top_gy, self._names = targets[0].rank_gy, [target.name for target in targets]
        # The generic protocol is a table to look organs up in, so none of its organs is ever missing.
        self._listed = {} if template.name == GENERIC else template.get_rules("organ")
        listing = template.model_copy(update={"structures": self._listed})
        self._unlisted = get_override_rules(listing, overrides)
        listing = listing.model_copy(update={"structures": self._listed | self._unlisted})
        matched = match_structures(case, listing, overrides)
        regions = StructureResolver(
            case, listing, {key: name for key, name in matched.items() if name not in self._names}
        )
        for rule_name in listing.structures:
            regions.resolve_rule(rule_name, self._names)
        found = find_unlisted_organs(regions, listing, self._names)
        self._unlisted |= {key: rule for key, (_, rule) in found.items()}
        regions.add_rules({key: rule for key, (_, rule) in found.items()}, {k: n for k, (n, _) in found.items() if n})
        for rule_name in found:
            regions.resolve_rule(rule_name, self._names)
        self.regions = regions

    def build_rules(self) -> tuple[dict[str, StructureRule], dict[str, str]]:
        """Return the rules and the case's name for each.

        A benchmark's explicit penalties are kept only for its doses, its organs and conventional fractionation.
        """
        template, matched = self._template, dict(self.regions.matched)
        generic = load_protocol(GENERIC)
        organs = {key: self._build_organ_rule(key, rule, template) for key, rule in self._listed.items()}
        unlisted = {
            key: self._build_organ_rule(key, rule, generic) for key, rule in self._unlisted.items() if matched.get(key)
        }
        tissue = {key: self._convert_rule(rule, template) for key, rule in template.get_rules("ring", "body").items()}
        targets = self._build_target_rules(matched)
        structures = targets | organs | unlisted | tissue
        if template.name not in BENCHMARKS:
            return structures, matched
        same_doses = all(
            is_same_dose(rule.prescription_gy or 0, template.targets.get(key, 0)) for key, rule in targets.items()
        )
        as_written = same_doses and not (unlisted or self.regions.stand_ins)
        if as_written and fractionation.is_conventional(self._top_gy, self._fractions):
            return template.structures | structures, matched
        return {key: strip_terms(rule) for key, rule in structures.items()}, matched

    def _build_organ_rule(self, key: str, rule: StructureRule, origin: Protocol) -> StructureRule:
        """Return `rule` of the protocol `origin` for this course, with the goals of the tolerance table.

        A rule without goals relies on that table, and takes the generic protocol's in a longer course.
        """
        if not rule.goals and not tolerance.is_tabulated(self._course) and (general := find_generic_rule(key)):
            rule, origin = rule.model_copy(update={"goals": general[1].goals}), load_protocol(GENERIC)
        rule, name = self._convert_rule(rule, origin), self.regions.matched.get(key)
        # A rule can match several organs through its aliases, so the structure's own identity comes first.
        parts = self.regions.sources.get(key, [])
        organs = [
            *(get_organ(self.regions.case, part) for part in parts if len(parts) == 1),
            *list_organ_identities(key, rule),
        ]
        organ = next(filter(None, [*organs, *list_substituted_organs(key)]), "")
        volume_cc = self.regions.case.structures[name].volume_cc if name else 0.0
        tolerance_goals = tolerance.get_tolerance_goals(organ, volume_cc, self._course)
        if not tolerance_goals:
            return rule
        goals = list(rule.goals)
        has_maximum = any(goal.parsed.is_point_maximum for goal in tolerance_goals)
        if has_maximum and tolerance.is_tabulated(self._course) and origin.name not in STEREOTACTIC_PROTOCOLS:
            # The table replaces a near-maximum that was converted from conventional fractions.
            goals = [goal for goal in goals if not (goal.parsed.is_maximum and goal.limit_unit == "Gy")]
        goals = list(
            terms.resolve_limits(rule.model_copy(update={"goals": goals}), self._top_gy, np.array([volume_cc])).goals
        )
        return rule.model_copy(update={"goals": tolerance.merge_goals(goals, tolerance_goals)})

    def _convert_rule(self, rule: StructureRule, origin: Protocol) -> StructureRule:
        """Convert `rule` from the prescription and fractionation of the protocol `origin` to this course."""
        written_for_gy = fractionation.get_max_prescription_gy(origin)
        factor = self._top_gy / (written_for_gy or self._top_gy)
        if is_same_dose(self._top_gy, written_for_gy or 0):
            factor = 1.0
        limits = [
            goal
            if terms.is_hot_spot(goal, rule, written_for_gy) and origin.name in BENCHMARKS
            else fractionation.convert_goal(goal, origin, self._top_gy, self._fractions)
            for goal in rule.goals
        ]
        rule = rule.model_copy(update={"goals": tuple(limits)})
        return terms.scale_hot_spot_limits(rule, written_for_gy, factor) if origin.name in BENCHMARKS else rule

    def _build_target_rules(self, matched: dict[str, str]) -> dict[str, StructureRule]:
        """Return a rule for each target, and add the targets' names to `matched`.

        A target keeps the protocol's name only at the protocol's dose; otherwise PTV70 could be prescribed 66 Gy.
        """
        template = self._template
        rules: dict[str, StructureRule] = {}
        first = next(iter(template.get_rules("target").values()))
        if self._course.is_stereotactic and template.name not in STEREOTACTIC_PROTOCOLS:
            maximum = Goal(metric="D2", at_most=STEREOTACTIC_HOT_PERCENT, unit="%")
            first = first.model_copy(update={"goals": (*(goal for goal in first.goals if goal.wants_dose), maximum)})
        doses_gy = {target.name: target.rank_gy for target in self._targets}
        primary = {name for name, dose_gy in doses_gy.items() if is_same_dose(dose_gy, self._top_gy)}
        if self._course.is_stereotactic:  # a separate lesion is no elective level, whatever its dose
            neighbours = find_neighbours(self.regions.case, {name: name for name in doses_gy}, doses_gy, ADJACENT_MM)
            primary |= {name for name, others in neighbours.items() if not others}
        for target in self._targets:
            rule, key = (first if target.name in primary else terms.LOWER_LEVEL_RULE), target.name
            if target.rule and is_same_dose(target.rank_gy, template.targets.get(target.rule, 0)):
                key, rule = target.rule, rule if rule is first else template.structures[target.rule]
            key = f"{key} (target)" if key in (*rules, *matched) else key
            rule = terms.scale_rule(rule, target.rank_gy / (rule.prescription_gy or target.rank_gy))
            rules[key], matched[key] = rule.model_copy(update={"prescription_gy": target.rank_gy}), target.name
        return rules


def strip_terms(rule: StructureRule) -> StructureRule:
    """Return `rule` without penalties and linear terms, and with its weight normalised to 1."""
    weight_range = rule.weight_range and tuple(end / rule.weight for end in rule.weight_range)
    return rule.model_copy(update={"penalties": (), "linear": (), "weight": 1.0, "weight_range": weight_range})
