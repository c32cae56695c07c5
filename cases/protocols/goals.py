"""Clinical goals, and the dose metrics that they are set on."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from beamzero.cases.protocols.field_types import (
    GY,
    Listed,
    NonNegative,
    Number,
    Pair,
    Positive,
    Section,
    normalise_keyword,
    read_number,
)
from beamzero.cases.protocols.radiobiology import PositiveGy

METRIC = re.compile(
    r"(?P<word>mean|max|min|ci|r50|geud|ntcp)|(?P<letters>d|v|cv)(?P<number>\d+(\.\d+)?)(?P<unit>cc|%)?", re.IGNORECASE
)
EXAMPLES = "mean, max, min, D95, D0.03cc, V50, V95%, CV15, gEUD, NTCP, CI or R50"
SMALL_CC, SMALL_PERCENT = 5.0, 5.0  # the dose to a volume up to this is a near-maximum
POINT_METRIC, POINT_CC = "D0.03cc", 0.1  # the dose to a volume up to POINT_CC is a point maximum


class Priority(IntEnum):
    """The priority of a goal. In a conflict, the lower number takes precedence."""

    HARD = 1
    TARGET = 2
    OTHER = 3


@dataclass(frozen=True)
class Metric:
    kind: str  # mean, max, min, geud, ntcp, ci, r50; d (dose to a volume), v or cv (volume at or under a dose)
    number: float = 0.0  # the volume of d, or the dose of v and cv
    unit: str = ""  # of that number: cc or % for d; Gy, or % of the prescription, for v and cv

    @property
    def is_dose(self) -> bool:
        return self.kind in ("mean", "max", "min", "geud", "d")

    @property
    def is_volume(self) -> bool:
        return self.kind in ("v", "cv")

    @property
    def is_maximum(self) -> bool:
        small = SMALL_CC if self.unit == "cc" else SMALL_PERCENT
        return self.kind == "max" or (self.kind == "d" and self.number <= small)

    @property
    def is_point_maximum(self) -> bool:
        return self.kind == "max" or (self.kind == "d" and self.unit == "cc" and self.number <= POINT_CC)

    @property
    def is_ratio(self) -> bool:
        return self.kind in ("ci", "r50")

    @property
    def units(self) -> tuple[str, ...]:
        """The units that a limit on this metric may have. The first is the default."""
        if self.is_volume:
            return ("%", "cc") if self.kind == "v" else ("cc", "%")
        return ("Gy", "%") if self.is_dose else ("%",) if self.kind == "ntcp" else ("",)

    def get_level_gy(self, prescription_gy: float) -> float:
        """Return the dose in Gy at which a volume, or a ratio of volumes, is measured for `prescription_gy`."""
        if self.is_volume:
            return self.number * prescription_gy / 100 if self.unit == "%" else self.number
        return prescription_gy / 2 if self.kind == "r50" else prescription_gy


@lru_cache(maxsize=1024)
def parse_metric(text: str) -> Metric:
    """Parse the metric name `text`, such as D95 or V20. Raises `ValueError` for an unknown metric."""
    match = METRIC.fullmatch(text)
    if match and match["word"]:
        return Metric(match["word"].lower())
    if match:
        kind, number, unit = match["letters"].lower(), float(match["number"]), (match["unit"] or "").lower()
        if kind == "d":
            return Metric(kind, number, unit or "%")
        if unit != "cc":
            return Metric(kind, number, unit or "Gy")
    raise ValueError(f"unknown metric {text!r}; write {EXAMPLES}, and a volume in cc as in at_most: 10 cc")


def _normalise_metric_name(text: str) -> str:
    """Return the canonical form of a metric name such as Dmean, D95%, V50Gy, V5000cGy or D0,03 cc."""
    text = re.sub(r"[\s_]", "", text).replace(",", ".")
    text = re.sub(r"(?i)^(C?V)(\d+)cGy$", lambda match: f"{match[1]}{int(match[2]) / 100:g}", text)
    return re.sub(r"(?i)^D(mean|max|min)$|^(D[\d.]+)%$|^(C?V[\d.]+)Gy$", r"\1\2\3", text)


def _parse_priority(value: object) -> object:
    """Convert a priority's name or number in the string `value` to a `Priority`; return other types unchanged."""
    if not isinstance(value, str):
        return value
    names = {priority.name.lower(): priority for priority in Priority} | {str(p.value): p for p in Priority}
    if normalise_keyword(value) not in names:
        raise ValueError(f"priority cannot be {value!r}; choose from {', '.join(names)}")
    return names[normalise_keyword(value)]


class Goal(Section):
    """A limit on one metric of a structure's dose."""

    metric: str
    at_least: NonNegative | None = None
    at_most: NonNegative | None = None
    # An upper limit that depends on the structure's size: rows of volume in cc and limit, interpolated.
    at_most_by_cc: Annotated[tuple[Annotated[tuple[Positive, NonNegative], Pair], ...], Listed] = ()
    unit: Literal["Gy", "%", "cc"] | None = None  # of the limit; a dose in % is a percentage of the prescription
    a: Annotated[Number, Field(ge=-100, le=100)] | None = None  # the exponent of gEUD
    alpha_beta_gy: PositiveGy | None = None  # with it, a mean or a gEUD is of EQD2
    priority: Annotated[Priority | None, BeforeValidator(_parse_priority)] = None
    weight: NonNegative | None = None  # of the penalty derived from it; without one it is only evaluated

    @classmethod
    def _parse_entries(cls, entries: dict[str, Any]) -> dict[str, Any]:
        """Normalise the metric name in `entries`, and move a limit's unit, as in `95%`, to the key `unit`."""
        if not isinstance(entries.get("metric"), str):
            return entries
        entries["metric"] = _normalise_metric_name(entries["metric"])
        default, *others = parse_metric(entries["metric"]).units
        factors = (GY if default == "Gy" else {default: 1.0} if default else {}) | dict.fromkeys(others, 1.0)
        for key in ("at_least", "at_most"):
            if isinstance(text := entries.get(key), str):
                entries[key] = read_number(text, key, factors)
                if others and text.lower().endswith(others[0]):
                    entries["unit"] = others[0]
        return entries

    @model_validator(mode="after")
    def _validate_goal(self) -> Goal:
        metric = self.parsed
        if [self.at_least, self.at_most, self.at_most_by_cc or None].count(None) != 2:
            raise ValueError("give one of at_least and at_most")
        if self.unit and self.unit not in metric.units:
            raise ValueError(f"a limit on {self.metric} cannot be in {self.unit}")
        if (metric.kind == "geud") != bool(self.a):
            raise ValueError("the exponent a, which cannot be 0, goes with, and only with, the metric gEUD")
        if self.alpha_beta_gy and (metric.kind not in ("mean", "geud") or self.unit == "%"):
            raise ValueError("alpha_beta_gy goes with a limit in Gy on mean or gEUD; for NTCP it is a key of ntcp")
        if self.is_biological and self.at_most is None:
            raise ValueError("a goal on NTCP or with alpha_beta_gy needs at_most")
        if metric.kind == "ntcp" and not 0 < self.limit < 100:
            raise ValueError(f"a limit on NTCP must be above 0 and below 100%, not {self.limit:g}")
        return self

    @property
    def parsed(self) -> Metric:
        return parse_metric(self.metric)

    @property
    def is_biological(self) -> bool:
        """Whether this goal is on NTCP or on EQD2, neither of which is proportional to the dose."""
        return self.parsed.kind == "ntcp" or self.alpha_beta_gy is not None

    @property
    def parameter_suffix(self) -> str:
        """The metric's parameters in parentheses, as in `(a=8)` or `(EQD2 α/β=3)`, or "" if it has none."""
        parameters = [f"a={self.a:g}"] if self.a else []
        parameters += [f"EQD2 α/β={self.alpha_beta_gy:g}"] if self.alpha_beta_gy else []
        return f"({', '.join(parameters)})" if parameters else ""

    @property
    def limit(self) -> float:
        limit = self.at_most if self.at_least is None else self.at_least
        assert limit is not None, "at_most_by_cc is looked up when the protocol is adapted to a case"
        return limit

    @property
    def limit_unit(self) -> str:
        return self.unit or self.parsed.units[0]

    @property
    def wants_dose(self) -> bool:
        """Whether a higher dose helps to meet this goal."""
        return (self.at_least is not None) != (self.parsed.kind == "cv")

    def get_dose_gy(self, prescription_gy: float) -> float:
        """Return the limit of a dose metric, which must be in Gy, or the dose at which a volume is measured."""
        return self.limit if self.parsed.is_dose else self.parsed.get_level_gy(prescription_gy)

    def replace_limit(self, limit: float, **changes: object) -> Goal:
        """Return a copy with the constant `limit` and the field values `changes`."""
        side = "at_most" if self.at_least is None else "at_least"
        return self.model_copy(update={side: round(limit, 6), "at_most_by_cc": (), **changes})

    def replace_level(self, level_gy: float) -> Goal:
        """Return a copy of this volume goal that is measured at `level_gy`."""
        return self.model_copy(update={"metric": f"{self.parsed.kind.upper()}{round(level_gy, 4):g}"})

    def format_label(self, structure: str) -> str:
        """Return this goal on `structure` as text, such as 'Lung V20 ≤ 30 %'."""
        sign = "≤" if self.at_least is None else "≥"
        return f"{structure} {self.metric}{self.parameter_suffix} {sign} {self.limit:g} {self.limit_unit}".rstrip()


class DefaultMaximum(Goal):
    """A limit on the maximum dose that the protocol does not state. It has its own penalty and changes no other."""


class ClinicGoal(Goal):
    """A goal of `protocol=clinic`, whose limit is the value that the case's RTDOSE achieves."""


class Guard(Goal):
    """An unreported lower limit that tuning adds, so that sparing an organ causes no cold spot in a target."""
