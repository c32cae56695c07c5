"""Derives penalties from goals. Each acts on single voxels of a whole structure, so their sum is convex.

A dose-volume goal allows some volume to exceed its dose. Those voxels are selected in advance and are exempt: the
nearest to the targets, which suits any beams, or the hottest in a known dose.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from math import log

import numpy as np

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.goals import POINT_CC, DefaultMaximum, Goal, Priority
from beamzero.cases.protocols.protocol import StructureRule
from beamzero.cases.protocols.radiobiology import invert_eqd2_gy
from beamzero.fmo.voxels import VoxelSet

# Doses are fractions of the prescription, and weights are for a structure's mean, before tuning.
UNDERDOSE, UNDERDOSE_WEIGHT = 1.015, 60.0
HOT, HOT_INSIDE_LIMIT, HOT_WEIGHT = 1.03, 0.07, 30.0
LOWER_LEVEL_HOT, LOWER_LEVEL_HOT_WEIGHT, LOWER_LEVEL_FALLOFF_PER_MM = 1.05, 7.5, 0.01
TISSUE, TISSUE_FALLOFF_PER_MM, TISSUE_WEIGHT = 0.3, 0.03, 0.2  # the weight is for as much tissue as there is target
MAXIMUM_WEIGHT, VOLUME_WEIGHT = 5.0, 1.0
ORGAN_MEAN_WEIGHT, MEAN_GOAL_WEIGHT = 0.015, 0.05  # on the mean dose of every organ, and of one with a goal on it
# A limit lies this far inside its goal, and further by the second figure each time that the weight doubles.
MARGIN, MARGIN_PER_DOUBLING, MAX_MARGIN = 0.04, 0.01, 0.15
CLOSE_MARGIN, VOLUME_MARGIN = 0.3, 0.1  # a fraction of that margin, and of the volume that a goal allows
MIN_TARGET_DOSE = 0.8  # only a hard limit lowers a target's voxels below this fraction of its prescription
ABSOLUTE_VOLUME_SPAN = 5.0  # the penalty of a limit in cc is a mean over at most this multiple of that volume
NEGLIGIBLE_VOLUME = 0.002  # of a structure: an allowed volume under this, and under 1 cc, exempts no voxel
UNDER, OVER = 0, 1


@dataclass(frozen=True)
class Hinge:
    """½·Σ weight·(excess over, or shortfall under, the limit)² on some rows of a voxel set."""

    rows: np.ndarray
    side: int  # UNDER or OVER
    limit_gy: np.ndarray | float
    weight: np.ndarray


class GoalTerms:
    """Builds the penalties of goals for one `patient` and one set of `voxels`, for any goal weights."""

    def __init__(self, patient: Patient, voxels: VoxelSet) -> None:
        self._patient, self._top_gy = patient, max(patient.targets.values())
        self._voxels, self._volume_cc = voxels.voxels, voxels.compute_volumes_cc(patient)
        self.rows = {name: voxels.find_rows(region) for name, region in patient.volumes.items()}
        self._prescribed_gy = np.zeros(len(voxels))
        for name, dose_gy in sorted(patient.targets.items(), key=lambda target: target[1]):
            self._prescribed_gy[self.rows[name]] = dose_gy
        self._target_cc = self._volume_cc[self._prescribed_gy > 0].sum()
        # Each voxel's estimated dose from nearby targets, or minus infinity far from all targets.
        self._expected_gy = self._get_falloff_gy(TISSUE_FALLOFF_PER_MM)
        self._tissue = self._prescribed_gy == 0
        self._near_tissue = np.flatnonzero(self._tissue & (self._expected_gy > -self._top_gy))
        for name, part in voxels.parts.items():
            rule = patient.protocol.structures[name]
            self._tissue[part] &= not (rule.penalties and not rule.is_drawn)
        allowed_gy = self._get_falloff_gy(patient.protocol.falloff_percent_per_mm / 100, np.flatnonzero(self._tissue))
        self._tissue_limit_gy = np.maximum(allowed_gy, TISSUE * self._top_gy)

    def build_terms(
        self, rules: dict[str, StructureRule], weights: dict[str, float], dose_gy: np.ndarray | None = None
    ) -> tuple[list[Hinge], np.ndarray]:
        """Return the hinges and the slope [voxels] of the linear terms, for `rules` and the structure `weights`.

        If `dose_gy` [voxels] is passed, its hottest voxels are exempt from dose-volume goals.
        """
        hinges, slope = [], np.zeros(len(self._volume_cc))
        rank_gy = self._expected_gy if dose_gy is None else dose_gy
        active = {
            name: [self._to_physical_goal(rules[name], goal) for goal in rules[name].goals if _has_penalty(goal)]
            for name, rows in self.rows.items()
            if len(rows)
        }
        hard_limits_gy = self._compute_hard_limits_gy(active)
        if any(rules[name].goal_driven for name in self._patient.targets):
            hinges.append(self._build_tissue_hinge(rules, weights))
        for name, goals in active.items():
            rule, rows, weight = rules[name], self.rows[name], weights[name]
            if rule.role == "target":
                maxima: list[Goal] = [goal for goal in goals if isinstance(goal, DefaultMaximum)]
                stated = [goal for goal in goals if not isinstance(goal, DefaultMaximum)]
                hinges += self._build_target_hinges(name, rule, stated, weight, hard_limits_gy)
                hinges += self._build_organ_hinges(rows, maxima, weight, rank_gy)
                hinges += [self._build_conformity_hinge(name, g, weight, rank_gy) for g in goals if g.parsed.is_ratio]
                continue
            sparing = [goal for goal in goals if not goal.wants_dose]
            mean_weight = sum(MEAN_GOAL_WEIGHT * (goal.weight or 0) for goal in sparing if _is_mean(goal))
            if rule.role == "organ" and rule.goal_driven and len(sparing) == len(goals) > 0:
                mean_weight = max(mean_weight, ORGAN_MEAN_WEIGHT)
            is_hard = any(_is_mean(goal) and goal.priority == Priority.HARD for goal in sparing)
            mean_rows = rows if is_hard else rows[self._prescribed_gy[rows] == 0]
            slope[mean_rows] += weight * mean_weight * self._top_gy * self._get_fractions(mean_rows, rows)
            hinges += self._build_organ_hinges(rows, [goal for goal in goals if not _is_mean(goal)], weight, rank_gy)
        return [hinge for hinge in hinges if len(hinge.rows) and hinge.weight.any()], slope

    def _to_physical_goal(self, rule: StructureRule, goal: Goal) -> Goal:
        """Return `goal` of `rule`; if it is biological, with the uniform physical dose that just meets it as limit."""
        if not goal.is_biological:
            return goal
        goal = rule.to_dose_goal(goal)
        limit_gy = invert_eqd2_gy(goal.limit, self._patient.protocol.fractions, goal.alpha_beta_gy)
        return goal.replace_limit(limit_gy, alpha_beta_gy=None)

    def _get_fractions(self, rows: np.ndarray, all_rows: np.ndarray) -> np.ndarray:
        """Return the volume of each of `rows` as a fraction of the total volume of `all_rows`."""
        return self._volume_cc[rows] / self._volume_cc[all_rows].sum()

    def _get_falloff_gy(self, per_mm: float, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the dose in Gy at `rows` for a falloff from each target of `per_mm` of the top prescription."""
        patient, voxels = self._patient, self._voxels[rows]
        distances_mm, gy_per_mm = patient.target_distance_mm, per_mm * self._top_gy
        return reduce(np.maximum, (gy - gy_per_mm * distances_mm[name][voxels] for name, gy in patient.targets.items()))

    def _compute_hard_limits_gy(self, goals: dict[str, list[Goal]]) -> np.ndarray:
        """Return each voxel's lowest hard maximum in `goals`, in Gy. It caps the dose requested for a target there."""
        hard_limits_gy = np.full(len(self._volume_cc), np.inf)
        for name, rows in self.rows.items():
            for goal in goals.get(name, ()):
                if goal.priority == Priority.HARD and goal.parsed.is_maximum and not goal.wants_dose:
                    hard_limits_gy[rows] = np.minimum(hard_limits_gy[rows], goal.limit)
        return hard_limits_gy

    def _build_tissue_hinge(self, rules: dict[str, StructureRule], weights: dict[str, float]) -> Hinge:
        """Return the overdose hinge on the normal tissue outside the targets."""
        weight = TISSUE_WEIGHT * self._volume_cc / self._target_cc
        factor = np.ones(len(weight))
        for role in ("body", "ring"):  # the body's region contains the ring, whose weight applies there
            for name in (name for name in self.rows if rules[name].role == role):
                factor[self.rows[name]] = weights[name]
        weight *= factor
        rows = np.flatnonzero(self._tissue)
        return Hinge(rows, OVER, self._tissue_limit_gy, weight[rows])

    def _build_target_hinges(
        self, name: str, rule: StructureRule, goals: list[Goal], weight: float, hard_limits_gy: np.ndarray
    ) -> Iterator[Hinge]:
        """Yield one hinge for all lower limits in `goals` of the target `name`, and one for all upper limits."""
        dose_gy, all_rows = self._patient.targets[name], self.rows[name]
        goals = [goal for goal in goals if not goal.parsed.is_ratio]
        lower, upper = ([goal for goal in goals if goal.wants_dose == side] for side in (True, False))
        rows = all_rows[self._prescribed_gy[all_rows] <= dose_gy]
        row_weights = weight * self._get_fractions(rows, rows if len(rows) else all_rows)
        under_gy = UNDERDOSE * max(
            [dose_gy, *(goal.get_dose_gy(dose_gy) for goal in lower if goal.parsed.number >= 50)]
        )
        is_top = dose_gy > 0.99 * self._top_gy
        over_gy: np.ndarray | float = (HOT if is_top else LOWER_LEVEL_HOT) * under_gy / UNDERDOSE
        if upper:
            limit_gy = min(goal.get_dose_gy(dose_gy) for goal in upper)
            inside_gy = max(limit_gy - HOT_INSIDE_LIMIT * dose_gy, min(under_gy + 0.005 * dose_gy, 0.98 * limit_gy))
            over_gy, under_gy = inside_gy, min(under_gy, inside_gy)
        if not is_top and not upper:
            over_gy = np.maximum(over_gy, self._get_falloff_gy(LOWER_LEVEL_FALLOFF_PER_MM, rows))
        if lower or rule.goal_driven:
            limit = np.minimum(under_gy, (1 - MARGIN) * hard_limits_gy[rows])
            yield Hinge(rows, UNDER, limit, UNDERDOSE_WEIGHT * _get_max_weight(lower) * row_weights)
        if upper or rule.goal_driven:
            yield Hinge(
                rows,
                OVER,
                over_gy,
                (HOT_WEIGHT if is_top else LOWER_LEVEL_HOT_WEIGHT) * _get_max_weight(upper) * row_weights,
            )

    def _build_conformity_hinge(self, name: str, goal: Goal, weight: float, rank_gy: np.ndarray) -> Hinge:
        """Return the hinge for `goal` on an isodose's volume, as a dose-volume goal outside the targets."""
        dose_gy, scope = self._patient.targets[name], self._patient.get_isodose_scope(name)
        target_cc, near = scope.target.size * self._patient.grid.voxel_cc, self._near_tissue
        if scope.is_in_scope is not None:
            near = near[scope.is_in_scope[self._voxels[near]]]
        limited = self._drop_hottest(near, (1 - VOLUME_MARGIN) * (goal.limit - 1) * target_cc, rank_gy)
        scale = 0 if goal.wants_dose else weight * VOLUME_WEIGHT * (goal.weight or 0) / target_cc
        return Hinge(
            limited,
            OVER,
            (1 - _compute_margin(goal)) * goal.parsed.get_level_gy(dose_gy),
            scale * self._volume_cc[limited],
        )

    def _build_organ_hinges(
        self, rows: np.ndarray, goals: list[Goal], weight: float, rank_gy: np.ndarray
    ) -> Iterator[Hinge]:
        """Yield the hinges of `goals` on `rows`.

        Dose-volume goals of equal weight share one hinge, in which each voxel has the lowest limit that applies to it.
        """
        total_cc = self._volume_cc[rows].sum()
        limits_by_weight: dict[float, np.ndarray] = {}
        for goal in goals:
            level_gy, scale = goal.get_dose_gy(self._top_gy), weight * (goal.weight or 0)
            if goal.wants_dose:
                yield Hinge(rows, UNDER, UNDERDOSE * level_gy, MAXIMUM_WEIGHT * scale * self._get_fractions(rows, rows))
                continue
            limited = self._drop_hottest(rows, (1 - VOLUME_MARGIN) * _get_allowed_cc(goal, total_cc), rank_gy)
            if goal.priority != Priority.HARD:
                limited = limited[MIN_TARGET_DOSE * self._prescribed_gy[limited] < level_gy]
            # Where a target needs nearly as much dose, there is little room inside the goal.
            is_close = np.abs(self._prescribed_gy[limited] - level_gy) < 0.1 * level_gy
            limit_gy = level_gy * (1 - _compute_margin(goal) * np.where(is_close, CLOSE_MARGIN, 1))
            if goal.parsed.is_maximum:  # a few voxels decide it, however large the organ is
                row_weights = self._volume_cc[limited] / min(total_cc, self._target_cc)
                yield Hinge(limited, OVER, limit_gy, MAXIMUM_WEIGHT * scale * row_weights)
                continue
            if goal.parsed.kind == "v" and goal.limit_unit == "cc":  # the size of the organ must not dilute it
                scale *= max(1.0, total_cc / (ABSOLUTE_VOLUME_SPAN * max(goal.limit, 1.0)))
            row_limits_gy = limits_by_weight.setdefault(scale, np.full(len(rows), np.inf))
            indices = np.searchsorted(rows, limited)
            row_limits_gy[indices] = np.minimum(row_limits_gy[indices], limit_gy)
        for scale, row_limits_gy in limits_by_weight.items():
            is_limited = np.isfinite(row_limits_gy)
            limited = rows[is_limited]
            yield Hinge(
                limited, OVER, row_limits_gy[is_limited], VOLUME_WEIGHT * scale * self._get_fractions(limited, rows)
            )

    def _drop_hottest(self, rows: np.ndarray, exempt_cc: float, rank_gy: np.ndarray) -> np.ndarray:
        """Return `rows` without the `exempt_cc` of them that are highest in `rank_gy` [voxels]."""
        if exempt_cc <= max(POINT_CC, min(1, NEGLIGIBLE_VOLUME * self._volume_cc[rows].sum())):
            return rows
        order = rows[np.argsort(-rank_gy[rows], kind="stable")]
        first = np.searchsorted(np.cumsum(self._volume_cc[order]), exempt_cc, side="right")
        # Voxels far from every target are not ranked, and none is exempt.
        return order[min(first, np.isfinite(rank_gy[rows]).sum()) :]


def _has_penalty(goal: Goal) -> bool:
    """Return whether `goal` needs a hinge. A default maximum, rarely reached, has none until its weight is raised."""
    return (goal.weight or 0) > (1 if isinstance(goal, DefaultMaximum) else 0)


def _is_mean(goal: Goal) -> bool:
    return not goal.wants_dose and (goal.parsed.kind == "mean" or (goal.a or 2) <= 1)


def _get_allowed_cc(goal: Goal, total_cc: float) -> float:
    """Return the volume in cc, of a structure of `total_cc`, that may exceed the dose of the upper limit `goal`."""
    metric = goal.parsed
    amount, unit = (goal.limit, goal.limit_unit) if metric.is_volume else (metric.number, metric.unit)
    volume_cc = amount if unit == "cc" else amount / 100 * total_cc
    return total_cc - volume_cc if metric.kind == "cv" else total_cc if metric.kind == "min" else volume_cc


def _compute_margin(goal: Goal) -> float:
    """Return the fraction by which the penalty's threshold lies below the dose of `goal`."""
    return min(MARGIN + MARGIN_PER_DOUBLING * log(max(goal.weight or 1, 1), 2), MAX_MARGIN)


def _get_max_weight(goals: list[Goal]) -> float:
    return max((goal.weight or 0 for goal in goals), default=1.0)
