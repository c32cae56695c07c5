"""Organ limits by number of fractions, from the table in configs/tolerance/organs.yaml."""

from __future__ import annotations

from functools import cache
from importlib.resources import files
from math import floor
from typing import Literal

import numpy as np
import yaml

from beamzero.cases.protocols.adaptation.fractionation import Course, convert_dose_gy, is_conventional
from beamzero.cases.protocols.field_types import Section
from beamzero.cases.protocols.goals import POINT_METRIC, Goal
from beamzero.cases.protocols.names import unsided

MAX_TABULATED_FRACTIONS = 8
MAX_EXTRAPOLATED_FRACTIONS = 20
# Converting to more fractions, a higher α/β gives the lower limit, so this exceeds the 2 Gy used for fewer fractions.
EXTRAPOLATION_ALPHA_BETA_GY = 3.0


class Limit(Section):
    """One row of the table, whose header defines the types. The keys of both mappings are numbers of fractions."""

    type: Literal["max", "mean", "dose", "volume", "spared"]
    dose_gy: dict[int, float]
    volume_cc: float | dict[int, float] = 0.0
    further_lesion_cc: float = 0.0  # added to the volume for each lesion after the first
    priority: Literal["hard", "other"] = "other"

    def get_dose_gy(self, fraction_count: int) -> float:
        """Return the limit's dose for `fraction_count` fractions, rounded down to 0.1 Gy.

        Between columns it is interpolated linearly, which lies below an isoeffect curve. Past the last column it is
        constant up to `MAX_TABULATED_FRACTIONS`. Elsewhere it has the nearest column's biologically effective dose.
        """
        first, last = min(self.dose_gy), max(self.dose_gy)
        if fraction_count < first:
            dose_gy = convert_dose_gy(self.dose_gy[first], first, fraction_count)
        elif fraction_count > MAX_TABULATED_FRACTIONS:
            dose_gy = convert_dose_gy(self.dose_gy[last], last, fraction_count, EXTRAPOLATION_ALPHA_BETA_GY)
        else:
            dose_gy = _interpolate_columns(self.dose_gy, fraction_count)
        return floor(10 * dose_gy + 1e-6) / 10

    def build_goal(self, course: Course) -> Goal:
        fraction_count = course.fraction_count
        dose_gy = self.get_dose_gy(fraction_count)
        volume_cc = (
            _interpolate_columns(self.volume_cc, fraction_count) if isinstance(self.volume_cc, dict) else self.volume_cc
        )
        volume_cc += self.further_lesion_cc * (course.lesion_count - 1)
        entries = {
            "max": {"metric": POINT_METRIC, "at_most": dose_gy},
            "mean": {"metric": "mean", "at_most": dose_gy},
            "dose": {"metric": f"D{volume_cc:g}cc", "at_most": dose_gy},
            "volume": {"metric": f"V{dose_gy:g}", "at_most": volume_cc, "unit": "cc"},
            "spared": {"metric": f"CV{dose_gy:g}", "at_least": volume_cc, "unit": "cc"},
        }
        return Goal.model_validate(entries[self.type] | {"priority": self.priority})


class OrganTolerance(Section):
    limits: tuple[Limit, ...]
    aliases: tuple[str, ...] = ()
    both_sides: bool = False  # the limits apply to the union of a paired organ only
    stereotactic_only: bool = False


class ToleranceTable(Section):
    source: str
    organs: dict[str, OrganTolerance]


def _interpolate_columns(columns: dict[int, float], fraction_count: int) -> float:
    return float(np.interp(fraction_count, list(columns), list(columns.values())))


@cache
def load_tolerance_table() -> ToleranceTable:
    path = files("beamzero.configs") / "tolerance" / "organs.yaml"
    return ToleranceTable.model_validate(yaml.safe_load(path.read_bytes()))


def is_tabulated(course: Course) -> bool:
    return course.fraction_count <= MAX_TABULATED_FRACTIONS


def is_extrapolated(course: Course) -> bool:
    """Return whether `course` has 9 to 20 large fractions, for which only the table's maxima are used."""
    is_in_range = MAX_TABULATED_FRACTIONS < course.fraction_count <= MAX_EXTRAPOLATED_FRACTIONS
    return is_in_range and not is_conventional(course.dose_gy, course.fraction_count)


def describe_source(course: Course) -> str:
    """Return where the organ limits of `course` come from, or '' if the table does not apply."""
    source = load_tolerance_table().source
    if is_tabulated(course):
        return f"{source}; the protocol's own where stricter"
    return f"the protocol's own, with maxima extrapolated from {source}" if is_extrapolated(course) else ""


def get_tolerance_goals(organ: str, volume_cc: float, course: Course) -> list[Goal]:
    """Return the table's goals for `course` and the identity `organ`, whose structure has `volume_cc` (0 if missing).

    A volume limit is omitted if the structure is smaller than that volume, as a partly scanned organ can be.
    """
    rows = load_tolerance_table().organs.items()
    entry = next((row for name, row in rows if unsided(organ) in (name, *row.aliases)), None)
    if entry is None or (entry.both_sides and organ != unsided(organ)):
        return []
    if entry.stereotactic_only and not course.is_stereotactic:
        return []
    if is_tabulated(course):
        limits = [limit for limit in entry.limits if isinstance(limit.volume_cc, dict) or limit.volume_cc <= volume_cc]
    else:
        limits = [limit for limit in entry.limits if limit.type == "max" and is_extrapolated(course)]
    return [limit.build_goal(course) for limit in limits]


def merge_goals(protocol_goals: list[Goal], tolerance_goals: list[Goal]) -> tuple[Goal, ...]:
    """Return both lists of one organ's goals, without those that another goal implies. Dose limits are in Gy."""
    retained = [
        goal for goal in protocol_goals if not any(_is_at_least_as_strict(other, goal) for other in tolerance_goals)
    ]
    added = [goal for goal in tolerance_goals if not any(_is_at_least_as_strict(other, goal) for other in retained)]
    return tuple(sorted([*added, *retained], key=lambda goal: not goal.parsed.is_point_maximum))


def _is_at_least_as_strict(goal: Goal, other: Goal) -> bool:
    """Return whether every dose that meets `goal` meets `other`."""
    metric, other_metric = goal.parsed, other.parsed
    if (metric.kind, metric.unit, goal.limit_unit) != (other_metric.kind, other_metric.unit, other.limit_unit):
        return False
    is_stricter = goal.limit >= other.limit if metric.kind == "cv" else goal.limit <= other.limit
    return is_stricter and metric.number <= other_metric.number
