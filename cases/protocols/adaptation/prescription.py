"""Determines which targets of a case are planned, their doses and fraction count, and the source of each value."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real

from beamzero.cases.case import Case
from beamzero.cases.protocols.adaptation.plan_evidence import (
    find_alternative_targets,
    find_exclusion,
    has_median_dose,
    is_boost_volume,
)
from beamzero.cases.protocols.adaptation.regions import compute_overlap_fraction
from beamzero.cases.protocols.field_types import GY, read_number
from beamzero.cases.protocols.matching import (
    find_candidates,
    format_quoted_names,
    format_structures_option,
    list_drawn_names,
    lookup_name,
)
from beamzero.cases.protocols.name_dose import SAME_DOSE_GY, parse_name_dose_gy, parse_name_schedule
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.protocols.structure_roles import get_base_name, get_role, get_target_type
from beamzero.errors import InputError

MAX_DOSE_GY, MAX_FRACTIONS = 200.0, 100
MIN_MAIN_FRACTION = 0.8  # of all declared targets, for one of them to be the only target
MAX_RELATIVE_DOSE_CHANGE = 0.2  # from the RTPLAN's dose, for its fraction count to apply
MIN_CONTAINED_FRACTION = 0.9  # of a structure, for it to count as lying within another
# The sources of a dose or fraction count, as shown to the user.
OPTION, FILE, PLAN, NAME, PROTOCOL = "option", "protocol file", "RTPLAN", "target's name", "shipped protocol"
Doses = float | dict[str, float] | None  # for the highest target, or by the case's names; 0 leaves a target out


@dataclass
class Target:
    """A planned target, with its prescribed dose and the source of that dose."""

    name: str  # the structure's name in the case
    rule: str | None = None  # the protocol's name for it, if it has one
    dose_gy: float | None = None
    source: str = ""
    stated: dict[str, float] = field(default_factory=dict)  # the doses that the case gives it, by source

    @property
    def rank_gy(self) -> float:
        """Return `dose_gy` or, until that is set, the highest stated dose; 0 if there is none."""
        return self.dose_gy or max(self.stated.values(), default=0.0)


def parse_prescription_option(value: object) -> Doses:
    """Return the value `value` of the `prescription` option in Gy. Its doses may be text with a unit."""
    if isinstance(value, Mapping):
        return {str(name): _read_dose(dose, min_gy=0) for name, dose in value.items()} or None
    return None if value is None else _read_dose(value, min_gy=0.1)


def _read_dose(value: object, min_gy: float) -> float:
    """Return `value` as a dose in Gy. Raise InputError unless it is from `min_gy` to MAX_DOSE_GY."""
    if isinstance(value, bool) or not isinstance(value, str | Real):
        raise InputError("prescription takes a dose in Gy, or one for each target, as in {PTV_high:66,PTV_low:54}")
    try:
        dose_gy = read_number(value, "prescription", GY) if isinstance(value, str) else float(value)
    except ValueError as error:
        raise InputError(str(error)) from None
    if not min_gy <= dose_gy <= MAX_DOSE_GY:
        raise InputError(f"prescription is the whole course's dose in Gy, from 0.1 to {MAX_DOSE_GY:g}, not {value}")
    return dose_gy


def is_same_dose(a_gy: float, b_gy: float) -> bool:
    """Return whether `a_gy` and `b_gy` differ by less than SAME_DOSE_GY."""
    return abs(a_gy - b_gy) < SAME_DOSE_GY


class Prescriber:
    """Collects the targets and their doses from the options, the user's protocol and the case.

    A shipped protocol is applied last, in `finish`, because the fraction count and doses found here select it.
    """

    def __init__(
        self,
        case: Case,
        protocol: Protocol,
        matched: dict[str, str],
        is_user_protocol: bool,
        doses: Doses,
        used: Iterable[str] = (),
    ) -> None:
        """Choose the targets of `case` and assign their doses.

        `matched` maps the names of `protocol` to those of `case`. `is_user_protocol` is false for a shipped protocol.
        `doses` is the `prescription` option. `used` are the structures from which the protocol derives targets.
        """
        self.case, self.protocol, self.is_user_protocol = case, protocol, is_user_protocol
        self.notes: list[str] = []
        self._rules, self._matched = protocol.get_rules("target"), matched
        value = doses if isinstance(doses, dict) else {}
        self._requested_gy = {name: dose for key, dose in value.items() if (name := self._resolve_name(key))}
        self.excluded_names = {
            name for name, dose in self._requested_gy.items() if not dose
        } | self._find_replaced_names()
        self.targets = self._choose_targets(set(used))
        self._skip_missing_levels([key for key in value if not self._resolve_name(key)])
        self._attribution_failure: str | None = None  # why a dose of the RTPLAN was not attributed to a target
        self._unattributed_gy = self._read_case()
        for target in self.targets:
            if target.name in self._requested_gy:
                target.dose_gy, target.source = self._requested_gy[target.name], OPTION
        self._drop_copies(isinstance(doses, float))
        if is_user_protocol:
            self._apply_file_doses()
        if isinstance(doses, float):
            self._assign_highest_dose(doses)
        self._apply_case_doses()

    def resolve_fraction_count(self, requested_count: int | None) -> tuple[int | None, str]:
        """Return the fraction count and its source. The count is None if only a shipped protocol can supply it.

        `requested_count` is the `fractions` option, which takes precedence.
        """
        if requested_count is not None:
            if not 1 <= requested_count <= MAX_FRACTIONS or requested_count != int(requested_count):
                raise InputError(f"fractions must be a whole number from 1 to {MAX_FRACTIONS}, not {requested_count}")
            return int(requested_count), OPTION
        base_names = [get_base_name(self.case, target.name) for target in self.targets]
        stated = {count: NAME for name in base_names if (count := parse_name_schedule(name)[1])}
        has_file_fractions = self.is_user_protocol and "fractions" in self.protocol.model_fields_set
        if self.case.plan_fractions and not (has_file_fractions or self._is_near_plan_dose()):
            self.notes.append(f"the RTPLAN's {self.case.plan_fractions} fractions are not used; set fractions=N")
        elif self.case.plan_fractions:
            stated[self.case.plan_fractions] = PLAN
        if has_file_fractions:
            count = self.protocol.fractions
            self.notes += [
                f"the protocol file has {count} fractions, but the {source} has {other}"
                for other, source in stated.items()
                if other != count
            ]
            return count, FILE
        if len(stated) > 1:
            statements = " and ".join(f"{count} in the {source}" for count, source in stated.items())
            raise InputError(f"{self.case.name}: the fractions are {statements}; choose with fractions={max(stated)}")
        if not stated:
            return None, PROTOCOL
        ((count, source),) = stated.items()
        changed = [t for t in self.targets if t.stated and not is_same_dose(t.rank_gy, max(t.stated.values()))]
        if changed:
            self.notes.append(
                f"the {count} fractions of the {source} were meant for {max(changed[0].stated.values()):g} Gy, "
                f"not {changed[0].rank_gy:g}; set fractions= if they differ"
            )
        return count, source

    def finalise_targets(self, shipped: Protocol | None) -> list[Target]:
        """Return the targets by decreasing dose, or raise InputError if a dose is unknown.

        The protocol `shipped` supplies missing doses, unless the protocol is the user's or the RTPLAN is ambiguous.
        """
        if shipped and not self.is_user_protocol and not self.case.plan_ambiguity:
            self._apply_shipped_doses(shipped)
        if missing := [target.name for target in self.targets if not target.dose_gy]:
            reason = f"nothing gives the dose of {format_quoted_names(missing)}"
            if self.case.plan_ambiguity:
                reason += f" ({self.case.plan_ambiguity})"
            elif self._unattributed_gy:
                failure = f", and {self._attribution_failure}" if self._attribution_failure else ""
                plan_doses = _format_doses_gy(self._unattributed_gy)
                reason += f" (the RTPLAN has {plan_doses}, but does not say for which target{failure})"
            raise self._build_dose_error(reason)
        for name, structure in self.case.structures.items():
            dose_gy = self._get_name_dose_gy(name) if self._is_ptv(name) and not len(structure.voxels) else None
            if (
                dose_gy
                and name not in self.excluded_names
                and not any(is_same_dose(dose_gy, t.rank_gy) for t in self.targets)
            ):
                raise self._build_dose_error(
                    f"{name!r} is empty, so its dose level cannot be planned", excluded_name=name
                )
        self._check_phase_doses()
        return sorted(self.targets, key=lambda target: -target.rank_gy)

    def _check_phase_doses(self) -> None:
        """Refuse a boost whose name states the dose of its phase, as PTV_Boost_3200 does within PTV_4600."""
        for target in self.targets:
            if target.source == NAME and (self.case.plan_ambiguity or is_boost_volume(target.name)):
                higher = [other.name for other in self.targets if other.rank_gy > target.rank_gy + SAME_DOSE_GY]
                if higher and compute_overlap_fraction(self.case, [target.name], higher) >= MIN_CONTAINED_FRACTION:
                    target.dose_gy, target.stated = None, {}
                    raise self._build_dose_error(
                        f"{target.name!r} lies within a higher dose, so its name is not its total dose"
                    )

    def find_plan_mismatch(self) -> str | None:
        """Return a clause that states why the case's RTPLAN or RTDOSE is for other targets or doses, or None.

        Call it after `finish`. It is None too for a case without an RTPLAN or RTDOSE.
        """
        highest_gy = max(target.rank_gy for target in self.targets)
        plan_gy = max((dose.dose_gy for dose in self.case.plan_doses), default=highest_gy)
        if not is_same_dose(plan_gy, highest_gy):
            return f"the RTPLAN prescribes {plan_gy:g} Gy, not {highest_gy:g} Gy"
        for target in self.targets:
            if PLAN not in target.stated:
                if exclusion := find_exclusion(self.case, target.name, target.rank_gy):
                    return exclusion
            elif not is_same_dose(target.stated[PLAN], target.rank_gy):
                return f"the RTPLAN prescribes {target.stated[PLAN]:g} Gy to {target.name!r}, not {target.rank_gy:g} Gy"
        return None

    def _is_near_plan_dose(self) -> bool:
        """Return whether the highest dose is unknown, or near enough to the RTPLAN's for its fractions to apply."""
        highest = max(self.targets, key=lambda target: target.rank_gy)
        if not highest.rank_gy:
            return True
        changes = [abs(highest.rank_gy / dose.dose_gy - 1) for dose in self.case.plan_doses]
        if changes:
            return min(changes) <= MAX_RELATIVE_DOSE_CHANGE
        return not find_exclusion(self.case, highest.name, highest.rank_gy)

    def _can_attribute(self, dose_gy: float, target: Target) -> bool:
        """Return whether the RTPLAN's `dose_gy` is evidently for `target`, which the plan does not name."""
        planned = [other.name for other in self.targets]
        failure = find_exclusion(self.case, target.name, dose_gy)
        if not failure and (alternatives := find_alternative_targets(self.case, target.name, dose_gy, planned)):
            failure = f"it can be for any of {format_quoted_names([target.name, *alternatives])}"
        self._attribution_failure = failure or self._attribution_failure
        return failure is None

    def _resolve_name(self, key: str) -> str | None:
        """Return the case's structure for the prescription's `key`, or None for a protocol target that it lacks."""
        rule = lookup_name(key, self._rules)
        name = lookup_name(key, self.case.structures) or self._matched.get(rule or "")
        if not name and not rule:
            raise self._build_unknown_name_error(key)
        return name or None

    def _skip_missing_levels(self, missing_keys: list[str]) -> None:
        """Add a note for each of the prescription keys `missing_keys`, so that one prescription serves a whole cohort.

        Raise InputError if a key may have meant a target that has no entry.
        """
        for key in missing_keys:
            if any(target.name not in self._requested_gy for target in self.targets):
                raise self._build_unknown_name_error(key)
            self.notes.append(f"the case has no {key}, so that level of the prescription is not used")

    def _build_unknown_name_error(self, key: str) -> InputError:
        return InputError(
            f"prescription: {self.case.name} has no {key!r}; "
            f"choose from {format_quoted_names(list_drawn_names(self.case))}"
        )

    def _find_replaced_names(self) -> set[str]:
        """Return the structures that `structures=` excludes, or replaces while their names state no dose."""
        names = set()
        for rule_name, rule in self._rules.items():
            if (chosen := self._matched.get(rule_name)) is not None:
                unselected = set(find_candidates(self.case, rule_name, rule)) - set(self._matched.values())
                names |= {
                    name
                    for name in unselected
                    if not chosen or (name == rule_name and not self._get_name_dose_gy(name))
                }
        return names - {name for name, dose in self._requested_gy.items() if dose}

    def _is_ptv(self, name: str) -> bool:
        structure_type = get_target_type(self.case, name) or self.case.structures[name].kind
        return structure_type == "ptv" and get_role(self.case, name) == "target"

    def _get_name_dose_gy(self, name: str) -> float | None:
        return parse_name_dose_gy(get_base_name(self.case, name))

    def _choose_targets(self, used: set[str]) -> list[Target]:
        """Return the targets that the user or the protocol names, and every PTV not in `used`.

        Without a PTV, the next widest target type is used.
        """
        case, rule_of = self.case, {self._matched.get(rule_name): rule_name for rule_name in self._rules}
        drawn = [name for name in list_drawn_names(case) if name not in self.excluded_names]
        if empty := [name for name, dose in self._requested_gy.items() if dose and name not in drawn]:
            raise InputError(f"prescription: {case.name} has nothing drawn in {empty[0]!r}")
        free = [name for name in drawn if name not in used and (name in rule_of or name not in self._matched.values())]
        names = [name for name in drawn if name in rule_of or name in self._requested_gy]
        names += [name for name in free if self._is_ptv(name) and name not in names]
        if not (self.is_user_protocol and names):
            prescribed = [dose.structure for dose in case.plan_doses]
            names += [
                name
                for name in free
                if name in prescribed and compute_overlap_fraction(case, [name], names) < MIN_CONTAINED_FRACTION
            ]
        others = [name for name in free if get_role(case, name) == "target" and name not in names]
        for kinds in (("itv", "target", None), ("ctv",), ("gtv",)):
            group = [name for name in others if get_target_type(case, name) in kinds]
            if not names:
                names = self._select_main_target(group)
            elif not self.is_user_protocol:  # a dose level that has no PTV
                dosed = [name for name in group if self._get_name_dose_gy(name)]
                names += [name for name in dosed if self._is_separate_level(name, names)]
        if not names:
            empty = [name for name in case.structures if self._is_ptv(name) and name not in self.excluded_names]
            reason = f"its target {empty[0]!r} is empty" if empty else "it has no target"
            raise InputError(
                f"{case.name}: {reason}; name one of {format_quoted_names(drawn)} with its dose, "
                'as in "prescription={NAME:GY}"'
            )
        return [Target(name, rule_of.get(name)) for name in names]

    def _select_main_target(self, names: list[str]) -> list[str]:
        """Return the first of `names` that contains nearly all of them, as a whole breast does, or else all `names`.

        This applies only if no name states a target type or a dose.
        """
        unnamed = not any(get_target_type(self.case, name) or self._get_name_dose_gy(name) for name in names)
        main = [
            name
            for name in names
            if unnamed and compute_overlap_fraction(self.case, names, [name]) >= MIN_MAIN_FRACTION
        ]
        return main[:1] or names

    def _is_separate_level(self, name: str, planned: list[str]) -> bool:
        """Return whether most of structure `name` lies outside the `planned` targets with at least its dose."""
        dose_gy = (self._get_name_dose_gy(name) or 0) - SAME_DOSE_GY
        as_high = [other for other in planned if (self._get_name_dose_gy(other) or dose_gy) >= dose_gy]
        return compute_overlap_fraction(self.case, [name], as_high) < 0.5

    def _read_case(self) -> list[float]:
        """Fill each target's `stated`, and return the RTPLAN's doses in Gy that cannot be attributed to a target."""
        case, unattributed = self.case, set()
        for target in self.targets:
            if dose_gy := self._get_name_dose_gy(target.name):
                target.stated[NAME] = dose_gy
        smallest_first = sorted(self.targets, key=lambda target: case.structures[target.name].volume_cc)
        for dose in sorted(case.plan_doses, key=lambda dose: -dose.dose_gy):
            name = dose.structure if dose.structure in list_drawn_names(case) else None
            owners = [target for target in self.targets if target.name == name]
            if name and not owners and name not in self.excluded_names:  # prescribed to the CTV, planned on its PTV
                owners = [
                    t
                    for t in smallest_first
                    if compute_overlap_fraction(case, [name], [t.name]) >= MIN_CONTAINED_FRACTION
                ]
                owners = owners if len(owners) == 1 and self._can_attribute(dose.dose_gy, owners[0]) else []
            if (
                owners
                and len(owners) == 1
                and is_same_dose(owners[0].stated.setdefault(PLAN, dose.dose_gy), dose.dose_gy)
            ):
                continue
            if name not in self.excluded_names:
                unattributed.add(dose.dose_gy)
        for target in self.targets:
            if agreeing := [
                dose for dose in unattributed if any(is_same_dose(dose, d) for d in target.stated.values())
            ]:
                target.stated.setdefault(PLAN, agreeing[0])
        remaining_gy = sorted(unattributed - {target.stated.get(PLAN) for target in self.targets}, reverse=True)
        undosed = [target for target in self.targets if not target.stated]
        highest = max(self.targets, key=lambda target: target.rank_gy)
        if len(remaining_gy) == 1 and len(undosed) == 1:
            # A dose below the others' is a further level only if the plan prescribes theirs too; else it is a boost.
            is_complete = all(PLAN in target.stated for target in self.targets if target.stated)
            if (is_complete or remaining_gy[0] > highest.rank_gy) and self._can_attribute(remaining_gy[0], undosed[0]):
                undosed[0].stated[PLAN] = remaining_gy.pop()
        elif (
            len(remaining_gy) == 1 and undosed and all(has_median_dose(case, t.name, remaining_gy[0]) for t in undosed)
        ):
            for target in undosed:
                target.stated[PLAN] = remaining_gy[0]
            remaining_gy.clear()
        elif remaining_gy and not undosed and (PLAN not in highest.stated or remaining_gy[0] > highest.rank_gy):
            highest.stated[f"{PLAN} also" if PLAN in highest.stated else PLAN] = remaining_gy.pop(0)
        return remaining_gy

    def _drop_copies(self, has_highest: bool) -> None:
        """Remove each PTV without a dose that is only the union of other targets, such as PTV_total.

        `has_highest` is true if the `prescription` option is a single dose.
        """
        for target in [
            t for t in self.targets if not (t.rank_gy or (t.rule and (self.is_user_protocol or has_highest)))
        ]:
            others = [other.name for other in self.targets if other is not target]
            parts = [
                name
                for name in others
                if compute_overlap_fraction(self.case, [name], [target.name]) >= MIN_CONTAINED_FRACTION
            ]
            if parts and compute_overlap_fraction(self.case, [target.name], parts) >= MIN_CONTAINED_FRACTION:
                self.targets.remove(target)

    def _apply_file_doses(self) -> None:
        """Assign the doses of the user's protocol.

        Unmatched targets get its unmatched rules in order of dose, if that assignment is unambiguous.
        """
        free = [
            rule_name
            for rule_name in self._rules
            if rule_name not in self._matched or self._matched[rule_name] in self.excluded_names
        ]
        unmatched = sorted((target for target in self.targets if not target.rule), key=lambda target: -target.rank_gy)
        free.sort(key=lambda rule_name: -(self._rules[rule_name].prescription_gy or MAX_DOSE_GY))
        needed = [rule_name for rule_name in free if self._rules[rule_name].required]
        if not any(target.rule for target in self.targets):
            needed = needed or free[:1]
        is_ranked = all(target.rank_gy for target in unmatched)
        ceiling_gy = max((t.rank_gy for t in self.targets if t.rule), default=0)
        if len(unmatched) == 1 and needed and (not is_ranked or unmatched[0].rank_gy > ceiling_gy):
            unmatched[0].rule = needed[0]
        elif is_ranked and needed:
            is_free = all(target.dose_gy for target in unmatched) or not self._rules[needed[0]].prescription_gy
            if len(unmatched) == len(free) or is_free:
                for target, rule_name in zip(unmatched, free, strict=False):
                    target.rule = rule_name
        if missing_keys := [
            rule_name for rule_name in needed if rule_name not in [target.rule for target in self.targets]
        ]:
            names = [target.name for target in unmatched] or list_drawn_names(self.case)
            raise InputError(
                f"{self.case.name}: no structure matches the protocol's target {missing_keys[0]}; "
                f"choose from {format_quoted_names(names)}, as in {format_structures_option(missing_keys[0], names[0])}"
            )
        for target in self.targets:
            if not target.dose_gy and target.rule and (dose_gy := self._rules[target.rule].prescription_gy):
                target.dose_gy, target.source = dose_gy, FILE

    def _assign_highest_dose(self, dose_gy: float) -> None:
        """Assign `dose_gy` to the highest dose level. Raise InputError if its targets are ambiguous."""
        undosed = [target for target in self.targets if not target.rank_gy]
        highest_gy = max(target.rank_gy for target in self.targets)
        chosen = [target for target in undosed if target.rule == next(iter(self._rules))] or undosed
        if not undosed:
            chosen = [target for target in self.targets if is_same_dose(target.rank_gy, highest_gy)]
        elif len(chosen) > 1 or dose_gy < highest_gy + SAME_DOSE_GY:
            chosen = [target for target in self.targets if is_same_dose(target.rank_gy, dose_gy)]
        others = [target for target in self.targets if target not in chosen]
        if not chosen or any(target.rank_gy >= dose_gy for target in others):
            raise self._build_dose_error(f"prescription={dose_gy:g} is one dose, but there are several targets")
        for target in chosen:
            target.dose_gy, target.source = dose_gy, OPTION

    def _apply_case_doses(self) -> None:
        """Assign the stated doses to the targets without a dose, and add notes for those that are not used."""
        for target in self.targets:
            doses = list(target.stated.values())
            statements = " and ".join(f"{dose:g} Gy in the {source}" for source, dose in target.stated.items())
            if target.dose_gy and not all(is_same_dose(dose, target.dose_gy) for dose in doses):
                self.notes.append(
                    f"{target.name} is planned to {target.dose_gy:g} Gy ({target.source}), but has {statements}"
                )
            elif not target.dose_gy and doses:
                if not is_same_dose(min(doses), max(doses)):
                    target.stated = {}
                    raise self._build_dose_error(f"{target.name!r} has {statements}")
                target.source = PLAN if PLAN in target.stated else NAME
                target.dose_gy = target.stated[target.source]
        unused_gy = [
            dose for dose in self._unattributed_gy if not any(is_same_dose(dose, t.rank_gy) for t in self.targets)
        ]
        if unused_gy and all(target.dose_gy for target in self.targets):
            self.notes.append(f"the RTPLAN prescribes {_format_doses_gy(unused_gy)}, to which no target is planned")

    def _apply_shipped_doses(self, shipped: Protocol) -> None:
        """Assign the doses of `shipped` to the targets without one.

        A lower level applies only with its highest level.
        """
        if not shipped.targets:
            return
        (first, first_gy), undosed = next(iter(shipped.targets.items())), [t for t in self.targets if not t.dose_gy]
        if not all(
            any(is_same_dose(dose, level) for level in shipped.targets.values()) for dose in self._unattributed_gy
        ):
            return
        highest_gy = max(target.rank_gy for target in self.targets)
        unnamed = [target for target in undosed if not target.rule]
        if len(unnamed) == 1 and first not in [target.rule for target in self.targets]:
            unnamed[0].rule = first
        for target in sorted(undosed, key=lambda target: target.rule != first):
            if target.rule == first and highest_gy < first_gy - SAME_DOSE_GY:
                target.dose_gy = highest_gy = first_gy
            elif target.rule != first and is_same_dose(highest_gy, first_gy):
                target.dose_gy = shipped.targets.get(target.rule or "")
            target.source = PROTOCOL

    def _build_dose_error(self, reason: str, excluded_name: str | None = None) -> InputError:
        """Return an InputError with `reason` and the option that resolves it, in which `excluded_name` has 0 Gy."""
        if len(self.targets) == 1 and not excluded_name:
            return InputError(f"{self.case.name}: {reason}; give it with prescription=GY fractions=N")
        doses = {target.name: f"{target.rank_gy:g}" if target.rank_gy else "GY" for target in self.targets}
        doses |= {name: "0" for name in (*self._requested_gy, excluded_name) if name and name not in doses}
        entries = ",".join(f"{name!r}:{dose}" for name, dose in doses.items())
        options = f'"prescription={{{entries}}}"' + (" fractions=N" if self.case.plan_ambiguity else "")
        return InputError(f"{self.case.name}: {reason}; give each dose, or 0 for none, with {options}")


def _format_doses_gy(doses_gy: list[float]) -> str:
    return " and ".join(f"{dose:g}" for dose in doses_gy) + " Gy"
