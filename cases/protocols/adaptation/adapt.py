"""Adapts a protocol to one case: its prescription, its fractionation and the organs that it has."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from math import inf

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.options import Options
from beamzero.cases.protocols.adaptation import fractionation, terms, tolerance
from beamzero.cases.protocols.adaptation.custom_rules import build_custom_rules
from beamzero.cases.protocols.adaptation.lesions import find_neighbours, measure_lesions_cc
from beamzero.cases.protocols.adaptation.maximum_dose import add_default_maxima
from beamzero.cases.protocols.adaptation.ntcp_models import add_ntcp_model
from beamzero.cases.protocols.adaptation.prescription import (
    FILE,
    PROTOCOL,
    Doses,
    Prescriber,
    is_same_dose,
    parse_prescription_option,
)
from beamzero.cases.protocols.adaptation.regions import StructureResolver, compute_overlap_fraction
from beamzero.cases.protocols.adaptation.repeated_organs import add_repeated_organs
from beamzero.cases.protocols.adaptation.shipped_rules import ShippedRules, strip_terms
from beamzero.cases.protocols.adaptation.sites import (
    BENCHMARKS,
    GENERIC,
    SITES,
    STEREOTACTIC_PROTOCOLS,
    get_protocol_site,
    infer_site,
)
from beamzero.cases.protocols.goals import Goal
from beamzero.cases.protocols.matching import list_drawn_names, list_organ_identities, lookup_name, match_structures
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.protocols.protocol_file import CLINIC, is_shipped, list_shipped_protocols, load_protocol
from beamzero.cases.protocols.structure_roles import get_role
from beamzero.errors import InputError

GOAL_SMOOTHING = 0.15


@dataclass(frozen=True)
class AdaptationRequest:
    """The user's options that control the adaptation of a protocol."""

    is_custom: bool = False  # a user-written protocol overrides the case and gets no unlisted organs
    is_explicit: bool = False  # the user chose the protocol; otherwise it was inferred from the organs
    doses: Doses = None
    fractions: int | None = None
    structures: dict[str, str] = field(default_factory=dict)
    family: str = "penalty"
    uses_clinic_goals: bool = False  # the site is inferred, and planning takes the limits from the RTDOSE

    @classmethod
    def from_options(cls, protocol: Protocol, options: Options, family: str = "penalty") -> AdaptationRequest:
        """Build the request from `options` for the objective `family`.

        `protocol` is custom if it came from a file or a mapping, or if it is a checkpoint's edited protocol.
        """
        doses = parse_prescription_option(options.prescription)
        if protocol.name == CLINIC and protocol == load_protocol(CLINIC):
            return cls(False, False, doses, options.fractions, options.structures, family, uses_clinic_goals=True)
        source = options.protocol or protocol.name
        is_custom = not is_shipped(protocol) or not isinstance(source, str) or source not in list_shipped_protocols()
        return cls(is_custom, bool(options.protocol), doses, options.fractions, options.structures, family)


@dataclass(frozen=True)
class Intent:
    """The site, prescription and fractionation that are planned, each with its source."""

    site: str
    site_source: str
    anatomy: str | None  # the site inferred from the case
    doses_gy: dict[str, float]  # by the case's names
    dose_sources: dict[str, str]
    fractions: int
    fractions_source: str
    is_stereotactic: bool = False
    limits_source: str = ""  # of the organ limits, if they come from the tolerance table
    clinic_plan_mismatch: str | None = None  # why the case's RTPLAN or RTDOSE is for other targets or doses

    def format_lines(self) -> list[str]:
        """Return one line of text each for the site, every target's dose, the fractions and the organ limits."""
        doses = [f"{name}: {dose_gy:g} Gy ({self.dose_sources[name]})" for name, dose_gy in self.doses_gy.items()]
        fraction_dose_gy = max(self.doses_gy.values()) / self.fractions
        return [
            f"Site: {self.site.replace('_', ' ')} ({self.site_source})",
            *doses,
            f"Fractions: {self.fractions}, of {fraction_dose_gy:.3g} Gy ({self.fractions_source})",
            *([f"Organ limits: {self.limits_source}"] if self.limits_source else []),
        ]


@dataclass(frozen=True)
class AdaptationResult:
    """The result of adapting a protocol to one case."""

    case: Case  # with the derived structures
    protocol: Protocol  # every target has its dose, and every limit is an absolute value
    matched: dict[str, str]  # the case's name for each target and organ that it has
    sources: dict[str, list[str]]  # the structures that each derived one is made of
    intent: Intent
    notes: tuple[str, ...]


def load_site_protocol(case: Case, options: Options) -> Protocol:
    """Return the first shipped protocol of the site inferred from `case`, or the generic protocol."""
    return _infer_protocol(case, parse_prescription_option(options.prescription))


def _infer_protocol(case: Case, doses: Doses) -> Protocol:
    dosed = (
        [lookup_name(key, list_drawn_names(case)) for key, dose in doses.items() if dose]
        if isinstance(doses, dict)
        else []
    )
    site = infer_site(case, [name for name in dosed if name])
    return load_protocol(SITES[site][0] if site else GENERIC)


def adapt_protocol(case: Case, protocol: Protocol, request: AdaptationRequest) -> AdaptationResult:
    """Adapt `protocol` to the targets, doses and organs of `case`, as `request` specifies.

    Raises `InputError`, with a remedy, if a target, its dose or a required organ is ambiguous or missing.
    """
    if request.uses_clinic_goals:
        _check_clinic_request(case, request)
        protocol = _infer_protocol(case, request.doses)
    rules = protocol.get_rules("target")
    overrides = {key: name for key, name in request.structures.items() if lookup_name(key, rules)}
    # Derived targets can be made of organs, but only in custom protocols.
    scope = protocol if request.is_custom else protocol.model_copy(update={"structures": rules})
    regions = StructureResolver(
        case, scope, match_structures(case, scope, request.structures if request.is_custom else overrides)
    )
    for rule_name in rules:
        regions.resolve_rule(rule_name, [])
    used = [
        name
        for rule_name, names in regions.sources.items()
        if names != [regions.matched.get(rule_name)]
        for name in names
    ]
    prescriber = Prescriber(regions.case, protocol, regions.matched, request.is_custom, request.doses, used)
    fractions, fractions_source = prescriber.resolve_fraction_count(request.fractions)
    names = [target.name for target in prescriber.targets]
    anatomy = infer_site(case, [name for name in names if name in case.structures])
    treated_site = anatomy if request.is_custom or protocol.name == GENERIC else get_protocol_site(protocol.name)

    def is_stereotactic(fraction_count: int | None) -> bool:
        dose_gy = max(target.rank_gy for target in prescriber.targets)
        highest = [target.name for target in prescriber.targets if is_same_dose(target.rank_gy, dose_gy)]
        target_cc = sum(regions.case.structures[name].volume_cc for name in highest)
        return fraction_count is not None and fractionation.has_stereotactic_intent(
            treated_site, dose_gy, fraction_count, target_cc
        )

    template = protocol
    if not request.is_custom:
        known_gy = max(target.rank_gy for target in prescriber.targets) or None
        template = fractionation.select_protocol(
            protocol, request.is_explicit, known_gy, fractions, is_stereotactic(fractions)
        )
    # A site alone does not determine a dose, but the benchmarks' cohorts are planned without one.
    gives_doses = (request.is_explicit or protocol.name in BENCHMARKS) and fractions in (None, template.fractions)
    targets = prescriber.finalise_targets(template if gives_doses else None)
    top_gy = targets[0].rank_gy
    if fractions is None:
        fractions = template.fractions if request.is_custom else fractionation.infer_fractions(template, top_gy)
        fractions_source = "default" if request.is_custom else PROTOCOL
    is_stereotactic_protocol = not request.is_custom and template.name in STEREOTACTIC_PROTOCOLS
    course = fractionation.Course(top_gy, fractions, is_stereotactic_protocol or is_stereotactic(fractions))
    if course.is_stereotactic:
        course = replace(course, lesion_count=len(measure_lesions_cc(regions.case, names)))

    if request.is_custom:
        structures, matched, notes = build_custom_rules(regions, template, targets, request.family)
    else:
        organs = {key: name for key, name in request.structures.items() if key not in overrides}
        builder = ShippedRules(regions.case, template, targets, course, organs)
        (structures, matched), regions, notes = builder.build_rules(), builder.regions, []
    structures, matched = add_repeated_organs(regions, structures, matched, request.structures)
    if request.uses_clinic_goals:
        structures = {key: strip_terms(rule) for key, rule in structures.items()}
    for key, name in matched.items():
        if name:
            parts = regions.sources.get(key) or [name]
            structures = structures | {key: add_ntcp_model(regions.case, key, structures[key], parts, course)}
    adapted = _finalise_protocol(regions.case, template, structures, matched, course, request)

    site, site_source = _resolve_site(template, anatomy, request)
    if request.is_explicit and not request.is_custom and anatomy not in (None, site):
        notes.append(f"the protocol is {template.name}, but the organs point to protocol={SITES[anatomy or ''][0]}")
    intent = Intent(
        site, site_source, anatomy, {target.name: target.rank_gy for target in targets},
        {target.name: target.source for target in targets}, fractions, fractions_source,
        course.is_stereotactic, "" if request.is_custom else tolerance.describe_source(course),
        clinic_plan_mismatch=prescriber.find_plan_mismatch(),
    )  # fmt: skip
    if request.uses_clinic_goals:
        if mismatch := find_clinic_mismatch(case, intent):
            raise InputError(f"protocol=clinic needs an RTDOSE for the planned targets and doses, but {mismatch}")
        intent = replace(intent, limits_source="the values of the case's RTDOSE")
        adapted = adapted.model_copy(update={"name": CLINIC})
    notes = [*prescriber.notes, *regions.notes, *notes, *_build_structure_notes(regions, names)]
    ordered = {name: matched[name] for name in adapted.structures if matched.get(name)}
    return AdaptationResult(regions.case, adapted, ordered, regions.sources, intent, tuple(dict.fromkeys(notes)))


def find_clinic_mismatch(case: Case, intent: Intent | None) -> str | None:
    """Return why the case's RTPLAN or RTDOSE is not for `intent`, or None.

    The beams and dose of several fraction groups are those of the whole course, so `intent` must not be one phase.
    """
    if intent is None:
        return None
    counts = case.plan_group_fractions
    is_concurrent = set(counts) == {intent.fractions}
    if len(counts) > 1 and intent.fractions < sum(counts) and not is_concurrent:
        return f"the RTPLAN's {len(counts)} fraction groups have {sum(counts)} fractions, not {intent.fractions}"
    return intent.clinic_plan_mismatch


def _check_clinic_request(case: Case, request: AdaptationRequest) -> None:
    """Raise `InputError` unless `case` has an RTDOSE and the objective of `request` tunes goals."""
    if case.clinic_dose_gy is None:
        raise InputError(f"{case.name}: protocol=clinic needs a usable RTDOSE beside the case, and there is none")
    if request.family != "penalty":
        raise InputError(f"protocol=clinic needs objective=penalty, as objective={request.family} only evaluates goals")


def _resolve_site(template: Protocol, anatomy: str | None, request: AdaptationRequest) -> tuple[str, str]:
    """Return the site to report and a description of its source. `anatomy` is the site inferred from the case."""
    if request.is_custom:
        return template.name, FILE
    if request.is_explicit:
        return get_protocol_site(template.name), f"option, protocol {template.name}"
    if anatomy is None and template.name == GENERIC:
        return GENERIC, "no site is evident, so the case's own organs are spared"
    return anatomy or get_protocol_site(template.name), f"the case's organs, protocol {template.name}"


def _build_structure_notes(regions: StructureResolver, planned: list[str]) -> list[str]:
    """Return notes on substituted organs, and on unprescribed targets mostly outside the `planned` targets."""
    case = regions.case
    targets = [name for name in list_drawn_names(case) if get_role(case, name) == "target"]
    outside = [
        name
        for name in targets
        if name not in regions.matched.values() and compute_overlap_fraction(case, [name], planned) < 0.5
    ]
    notes = [f"{name} stands in for {rule_name}, which is not drawn" for rule_name, name in regions.stand_ins.items()]
    if outside:
        notes.append(f"nothing is prescribed to {', '.join(outside)}, mostly outside the planned targets")
    return notes


def _finalise_protocol(
    case: Case,
    template: Protocol,
    structures: dict[str, StructureRule],
    matched: dict[str, str],
    course: fractionation.Course,
    request: AdaptationRequest,
) -> Protocol:
    """Return `template` with `structures`, absolute limits, and the terms that the objective derives from goals."""
    planned = {key: rule for key, rule in structures.items() if rule.role == "target" and matched.get(key)}
    top_gy = max(rule.prescription_gy or 0 for rule in planned.values())
    only_goals = not any(rule.penalties or rule.linear for rule in structures.values())
    is_tuned = any(
        terms.needs_tuning(rule) for key, rule in structures.items() if matched.get(key) or not rule.is_drawn
    )
    limits_maximum = is_tuned and template.limit_maximum and request.family == "penalty"
    needs_body = limits_maximum or (request.family == "penalty" and not all(r.penalties for r in planned.values()))
    if needs_body and not any(rule.role == "body" for rule in structures.values()):
        structures = structures | {"Normal tissue": StructureRule(role="body")}

    def measure_volumes_cc(key: str) -> np.ndarray:
        if not matched.get(key):
            return np.zeros(1)
        if any(goal.at_most_by_cc and goal.parsed.is_ratio for goal in structures[key].goals):
            return measure_lesions_cc(case, [matched[key]])
        return np.array([case.structures[matched[key]].volume_cc])

    structures = {
        key: terms.resolve_limits(rule, rule.prescription_gy or top_gy, measure_volumes_cc(key))
        for key, rule in structures.items()
    }
    if limits_maximum:
        doses_gy = {key: rule.prescription_gy or 0 for key, rule in planned.items()}
        structures = add_default_maxima(structures, find_neighbours(case, matched, doses_gy), course.is_stereotactic)
    final_rules = {}
    for key, rule in structures.items():
        dose_gy = rule.prescription_gy or top_gy
        coverage = None
        if key in planned:
            percent = 100 if is_same_dose(dose_gy, top_gy) else 95
            coverage = Goal(metric=f"D{template.normalise_percent:g}", at_least=round(dose_gy * percent / 100, 4))
        if request.family == "penalty":
            final_rules[key] = terms.assign_goal_weights(rule, list_organ_identities(key, rule), coverage, is_tuned)
        else:
            final_rules[key] = terms.add_linear_terms(rule, dose_gy, weighted=only_goals and not request.is_custom)
    changes: dict[str, object] = {"fractions": course.fraction_count}
    if only_goals and request.family == "penalty":
        # Penalties from goals act on whole structures. The order only gives small ones their share of a voxel sample.
        def get_sort_key(key: str) -> tuple[int, float]:
            role = ("target", "organ", "ring", "body").index(final_rules[key].role)
            volume_cc = case.structures[matched[key]].volume_cc if matched.get(key) else inf
            return role, volume_cc if final_rules[key].role == "organ" else 0

        final_rules = {key: final_rules[key] for key in sorted(final_rules, key=get_sort_key)}
        if "smoothing" not in template.model_fields_set:
            changes["smoothing"] = GOAL_SMOOTHING
    return template.model_copy(update=changes | {"structures": final_rules})
