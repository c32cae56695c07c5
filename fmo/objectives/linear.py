"""The linear objective family (Bertsimas et al. 2013) and its bounds, as blocks."""

from __future__ import annotations

import torch

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol import LinearTerm, StructureRule
from beamzero.errors import InputError
from beamzero.fmo.objectives.blocks import Block, Extreme, Hinges, RampBound, RowBound
from beamzero.fmo.objectives.composite import Composite, Rows
from beamzero.fmo.objectives.smooth import get_row_prescriptions_gy
from beamzero.fmo.voxels import VoxelSet


class LinearObjective:
    """The protocol's weighted linear terms and its bounds on one list of voxels."""

    def __init__(self, patient: Patient, voxels: VoxelSet, weights: dict[str, float], device: torch.device) -> None:
        self.prescription_gy, self._fractions = (
            torch.tensor(a, dtype=torch.float32, device=device)
            for a in (get_row_prescriptions_gy(patient, voxels), voxels.volume_fractions)
        )
        rules = patient.protocol.structures
        self._terms = [
            (part, term, weights[name] * term.weight)
            for name, part in voxels.parts.items()
            for term in rules[name].linear
            if term.bound_gy is None and weights[name] * term.weight * _get_max_slope(term) > 0
        ]
        self._bound_terms = [
            (f"{name} {label}", part, term)
            for name, part in voxels.parts.items()
            for label, term in _list_bounds(rules[name])
        ]
        self.has_bounds = bool(self._bound_terms)
        self.rewards_dose = any(term.type == "min_mean" for _, term, _ in self._terms)
        if not any(_is_dose_seeking(term) for term in [t[1] for t in self._terms] + [b[2] for b in self._bound_terms]):
            raise InputError(
                f"protocol {patient.protocol.name}: no linear term or bound asks for dose, so the best dose "
                "is none; give a target min_mean, a ramp with slope_under, or min_dose_gy"
            )
        # The cost of one Gy on the steep side of every term.
        self.scale = sum(weight * _get_max_slope(term) for _, term, weight in self._terms) or 1.0
        self.curvature = torch.zeros_like(self._fractions)
        for part, term, weight in self._terms:
            self.curvature[part] += weight * _get_max_slope(term) * self._fractions[part]
        for _, part, _ in self._bound_terms:
            self.curvature[part] += self.scale * self._fractions[part]

    def build_composite(self, violation_weight: float | None) -> Composite:
        """Return the terms and bounds. The bounds are hard unless `violation_weight`, per Gy in units of `scale`, is
        set.
        """
        slope, ramps = torch.zeros_like(self._fractions), []
        blocks: list[tuple[Block, list[Rows]]] = []
        for part, term, weight in self._terms:
            fractions, sign = self._fractions[part], _get_sign(term)
            if term.type == "ramp":
                ramps.append((self._build_ramp(part, term, weight), Rows(part)))
                continue
            slope[part] += sign * weight * (1 - term.alpha) * fractions
            if term.alpha:
                blocks.append((Extreme(sign, weight * term.alpha, weight * fractions), [Rows(part)]))
        if ramps:
            columns = zip(*((ramp.knot_gy, ramp.low, ramp.high) for ramp, _ in ramps), strict=True)
            blocks.append((Hinges(*map(torch.cat, columns)), [rows for _, rows in ramps]))
        blocks += self._build_bound_blocks(violation_weight and violation_weight * self.scale)
        if not blocks:  # only means: add one row of zero weight, as the methods need a multiplier
            blocks.append((Hinges(*slope.new_zeros(3, 1)), [Rows(slice(0, 1))]))
        return Composite(slope, blocks)

    def build_violation_composite(self) -> Composite:
        """Return the penalised bounds alone. The minimum is zero if, and only if, they can all be met."""
        return Composite(torch.zeros_like(self._fractions), self._build_bound_blocks(self.scale))

    def _build_ramp(self, part: slice, term: LinearTerm, weight: float) -> Hinges:
        fractions = weight * self._fractions[part]
        return Hinges(
            torch.full_like(fractions, term.dose_gy), -term.slope_under * fractions, term.slope_over * fractions
        )

    def _build_bound_blocks(self, violation_weight: float | None) -> list[tuple[Block, list[Rows]]]:
        blocks: list[tuple[Block, list[Rows]]] = []
        for name, part, term in self._bound_terms:
            assert term.bound_gy is not None
            fractions = self._fractions[part]
            if term.type == "ramp":
                ramp = self._build_ramp(part, term, 1.0)
                blocks.append(
                    (RampBound(name, ramp, term.bound_gy, self.scale * fractions, violation_weight), [Rows(part)])
                )
                continue
            # α·max + (1−α)·mean is within a bound when α·dose + (1−α)·mean is in every voxel.
            rows = Rows(part, term.alpha, fractions if term.alpha < 1 else None)
            fractions = fractions if term.alpha else fractions.new_ones(1)
            blocks.append(
                (
                    RowBound(name, _get_sign(term), term.bound_gy, fractions, self.scale * fractions, violation_weight),
                    [rows],
                )
            )
        return blocks


def _list_bounds(rule: StructureRule) -> list[tuple[str, LinearTerm]]:
    """Return the labelled bounds of `rule`. Voxel bounds become bounds on the minimum and the maximum."""
    named: list[tuple[str, LinearTerm]] = [(term.type, term) for term in rule.linear]
    named += [
        ("min_dose_gy", LinearTerm(type="min_mean", alpha=1, bound_gy=rule.min_dose_gy)),
        ("max_dose_gy", LinearTerm(type="max_mean", alpha=1, bound_gy=rule.max_dose_gy)),
    ]
    return [
        (f"{label} {'≥' if term.type == 'min_mean' else '≤'} {term.bound_gy:g} Gy", term)
        for label, term in named
        if term.bound_gy is not None
    ]


def _get_sign(term: LinearTerm) -> int:
    return -1 if term.type == "min_mean" else 1


def _get_max_slope(term: LinearTerm) -> float:
    return max(term.slope_over, term.slope_under) if term.type == "ramp" else 1.0


def _is_dose_seeking(term: LinearTerm) -> bool:
    return term.type == "min_mean" or (term.type == "ramp" and term.slope_under * term.dose_gy > 0)
