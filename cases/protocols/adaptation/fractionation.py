"""Selects the shipped protocol for a fractionation schedule, and converts its organ limits to that schedule."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf, log, sqrt

from beamzero.cases.protocols.adaptation.sites import GENERIC, SITES, STEREOTACTIC_PROTOCOLS
from beamzero.cases.protocols.goals import Goal
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.protocols.protocol_file import load_protocol

ALPHA_BETA_GY = 2.0  # of nervous tissue; for other late effects it is conservative
CONVENTIONAL_GY, CONVENTIONAL_FRACTIONS = 2.25, 30  # published limits hold for any course of fractions up to this size
STEREOTACTIC_GY = 5.0  # per fraction
DEFAULT_FRACTION_GY = 2.0
MAX_LOG_DOSE_DISTANCE = 0.08  # in log dose: a prescription this close to a protocol's is taken for its schedule
TUMOUR_ALPHA_BETA_GY = 10.0
# By site, what stereotactic intent requires beside large fractions: the minimum biologically effective dose in Gy, and
# the maximum target volume in cc. 12 Gy in 1 fraction is 26 Gy of effective dose, and 25 Gy in 5 is 37.5 Gy.
STEREOTACTIC_THRESHOLDS = {
    "brain": (22.0, 150.0),
    "breast": (inf, 0.0),
    "liver": (40.0, inf),
    "lung": (40.0, inf),
    "prostate": (40.0, inf),
}
DEFAULT_STEREOTACTIC_THRESHOLDS = (40.0, 200.0)


@dataclass(frozen=True)
class Course:
    dose_gy: float  # the highest prescription
    fraction_count: int
    is_stereotactic: bool
    lesion_count: int = 1  # the connected components of the targets, if the course is stereotactic


def has_stereotactic_intent(site: str | None, dose_gy: float, fraction_count: int, target_cc: float) -> bool:
    """Return whether a course is ablative and its highest-dose targets, of `target_cc` in total, are small."""
    min_effective_gy, max_target_cc = STEREOTACTIC_THRESHOLDS.get(site or "", DEFAULT_STEREOTACTIC_THRESHOLDS)
    fraction_dose_gy = dose_gy / fraction_count
    effective_gy = dose_gy * (1 + fraction_dose_gy / TUMOUR_ALPHA_BETA_GY)
    return fraction_dose_gy >= STEREOTACTIC_GY and effective_gy >= min_effective_gy and target_cc <= max_target_cc


def get_max_prescription_gy(protocol: Protocol) -> float | None:
    return max(protocol.targets.values(), default=None)


def get_fraction_dose_gy(protocol: Protocol) -> float:
    dose_gy = get_max_prescription_gy(protocol)
    return dose_gy / protocol.fractions if dose_gy else DEFAULT_FRACTION_GY


def select_protocol(
    protocol: Protocol, is_explicit: bool, dose_gy: float | None, fractions: int | None, is_stereotactic: bool
) -> Protocol:
    """Return the protocol of `protocol`'s site that is nearest to `dose_gy` and `fractions`, and has their intent.

    A protocol for one specific schedule is never replaced if the user chose it (`is_explicit`).
    """
    names = next((names for names in SITES.values() if names[0] == protocol.name), (protocol.name,))
    choices = [load_protocol(name) for name in names]

    def get_distance(other: Protocol) -> float:
        return abs(log((dose_gy or 1) / (get_max_prescription_gy(other) or dose_gy or 1)))

    if dose_gy and fractions:
        fraction_dose_gy = dose_gy / fractions
        same_intent = [other for other in choices if (other.name in STEREOTACTIC_PROTOCOLS) == is_stereotactic]
        if not same_intent and protocol.name in STEREOTACTIC_PROTOCOLS and not is_explicit:
            return load_protocol(GENERIC)
        return min(
            same_intent or choices,
            key=lambda other: 2 * abs(log(fraction_dose_gy / get_fraction_dose_gy(other))) + get_distance(other),
        )
    if fractions:
        return next((other for other in choices if other.fractions == fractions), protocol)
    # 50 Gy to a lung is as often 25 fractions as 5, and 20 Gy to a brain as often 5 fractions as 1.
    unambiguous = [other for other in choices if other.name not in ("lung_sbrt", "brain_srs")]
    best = min(unambiguous, key=get_distance, default=protocol)
    return best if dose_gy and get_distance(best) < MAX_LOG_DOSE_DISTANCE else protocol


def infer_fractions(protocol: Protocol, dose_gy: float) -> int:
    """Return the fraction count for `dose_gy`.

    A conventional `protocol` keeps its dose per fraction, and any other keeps its fraction count.
    """
    fraction_dose_gy = get_fraction_dose_gy(protocol)
    if fraction_dose_gy > CONVENTIONAL_GY:
        return protocol.fractions
    return max(1, round(dose_gy / fraction_dose_gy))


def is_conventional(dose_gy: float, fractions: int) -> bool:
    return dose_gy / fractions <= CONVENTIONAL_GY


def _get_effective_fraction_count(fraction_dose_gy: float, fractions: int) -> int:
    """Return the fraction count to use in converting limits, which is the same for all conventional courses."""
    return CONVENTIONAL_FRACTIONS if fraction_dose_gy <= CONVENTIONAL_GY else min(fractions, CONVENTIONAL_FRACTIONS)


def convert_dose_gy(dose_gy: float, from_count: int, to_count: int, alpha_beta_gy: float = ALPHA_BETA_GY) -> float:
    """Return the dose in `to_count` fractions with the biologically effective dose of `dose_gy` in `from_count`."""
    effective_gy, scale_gy = dose_gy * (1 + dose_gy / from_count / alpha_beta_gy), to_count * alpha_beta_gy
    return scale_gy / 2 * (sqrt(1 + 4 * effective_gy / scale_gy) - 1)


def convert_goal(goal: Goal, protocol: Protocol, dose_gy: float, fractions: int) -> Goal:
    """Convert an organ's `goal` from the schedule of `protocol` to `dose_gy` in `fractions`.

    The biologically effective dose is preserved in fewer fractions. A limit is never raised.
    """
    from_count = _get_effective_fraction_count(get_fraction_dose_gy(protocol), protocol.fractions)
    to_count, metric = _get_effective_fraction_count(dose_gy / fractions, fractions), goal.parsed
    if to_count < from_count and metric.is_volume and metric.unit == "Gy":
        return goal.replace_level(round(convert_dose_gy(metric.number, from_count, to_count), 1))
    if to_count < from_count and goal.limit_unit == "Gy":
        return goal.replace_limit(round(convert_dose_gy(goal.limit, from_count, to_count), 1))
    return goal
