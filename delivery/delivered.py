"""Computes the dose of a leaf sequence, and corrects the open times for leakage and transmission."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from beamzero.delivery.flash import SkinFlash
from beamzero.delivery.sequencer import Sequencer, TreatmentField
from beamzero.delivery.traced import TracedBeams
from beamzero.dose.machine.linac import Linac
from beamzero.fmo.objectives.smooth import SmoothObjective, StructureTerm
from beamzero.fmo.solvers.factory import iterate_screened_solve
from beamzero.fmo.solvers.problem import run_to_completion

TOLERANCE = 2e-3  # relative tolerance of the solve that compensates for leakage


@dataclass(frozen=True)
class SequencingResult:
    """A plan's leaf motion and its delivered fluence and dose, before normalisation. Maps are as in `TracedBeams`."""

    open_times: np.ndarray  # the requested open time of each beamlet
    fields: list[list[TreatmentField]]  # by beam
    fluence: np.ndarray  # in the sequencer's cells
    dose_gy: np.ndarray

    def scale_monitor_units(self, factor: float) -> SequencingResult:
        """Return the same leaf motion with its monitor units, and so its fluence and dose, multiplied by `factor`."""
        fields = [[part.scale_monitor_units(factor) for part in parts] for parts in self.fields]
        return SequencingResult(
            factor * self.open_times, fields, factor * self.fluence, self.dose_gy * np.float32(factor)
        )


class DeliverySimulator:
    """Sequences the fluence maps of one plan and computes their dose. `scale` is the expected normalisation factor."""

    def __init__(self, traced: TracedBeams, linac: Linac, scale: float) -> None:
        setup = traced.scorer.setup
        self.traced, self.sequencer = traced, Sequencer(linac, traced.grid)
        self.mu_per_fluence = (
            scale * linac.output.compute_mu_per_fluence(setup.machine) / setup.patient.protocol.fractions
        )
        self._on_cells = traced.adapt_to_cells(traced.whole, self.sequencer.x_mm, self.sequencer.y_mm)
        self._leaves = self.sequencer.y_mm, self.sequencer.leaf_means
        self._through_leaves = traced.adapt_to_leaves(traced.whole, *self._leaves)
        self._flash, self.flash_mask = None, np.zeros_like(traced.apertures)
        if setup.flash_mm:
            self._flash = SkinFlash.from_beams(
                setup.patient, traced.frames, traced.grid, setup.machine.sad_mm, setup.flash_mm
            )
            self.flash_mask = self._flash.mask & self.sequencer.reachable
        self.apertures = traced.apertures | self.flash_mask

    def sequence_maps(self, open_times: np.ndarray) -> SequencingResult:
        """Return the fields, fluence and dose that result from sequencing `open_times` [beams, X, Y]."""
        beams = zip(self.mu_per_fluence * open_times, self.apertures, strict=True)
        fields = [self.sequencer.build_fields(open_mu, aperture) for open_mu, aperture in beams]
        fluence = np.array([self.sequencer.compute_fluence_mu(parts) for parts in fields]) / self.mu_per_fluence
        return SequencingResult(open_times, fields, fluence, self.traced.compute_dose_gy(self._on_cells, fluence))

    def sequence_with_correction(self, ideal: np.ndarray, objective: SmoothObjective | None) -> SequencingResult:
        """Return the sequence that best reproduces the maps `ideal` [beams, X, Y], which minimise `objective`.

        The fluence that a first sequence delivers beyond its open times hardly depends on those times. It is therefore
        treated as a fixed background dose, and `objective` is minimised again. If `objective` is None, the excess is
        subtracted from each beamlet. Skin flash extends `ideal`, and is part of the background dose.
        """
        traced = self.traced
        is_free = traced.apertures & ~self.flash_mask
        flash = self._flash.compute_fluence(ideal) * self.flash_mask if self._flash else 0
        first = self.sequence_maps(ideal * is_free + flash)
        if objective is None:
            return self.sequence_maps((2 * ideal - self.average_over_beamlets(first)).clip(0) * is_free + flash)
        operator = replace(traced.adapt_to_leaves(traced.scored, *self._leaves), aperture=traced.to_fluence(is_free))
        start = traced.to_fluence(ideal * is_free)
        objective = add_background(traced.sample_scored_voxels(first.dose_gy) - operator.compute_dose(start), objective)
        solution = run_to_completion(
            iterate_screened_solve(operator, objective, start, TOLERANCE, traced.scorer.setup.config)
        )
        return self.sequence_maps(traced.to_maps(solution.fluence) + flash)

    def compute_gradient(self, prices: np.ndarray) -> np.ndarray:
        """Return the gradient of `prices`·dose with respect to the open times, [beams, X, Y].

        `prices` is a flat volume. The gradient is zero in the skin flash, whose fluence is fixed.
        """
        return self.traced.compute_gradient(self._through_leaves, prices) * ~self.flash_mask

    def average_over_beamlets(self, sequenced: SequencingResult) -> np.ndarray:
        """Return the delivered fluence of `sequenced`, averaged over each beamlet, [beams, X, Y]."""
        return np.array([self.sequencer.average_over_beamlets(cells) for cells in sequenced.fluence])


@dataclass(frozen=True)
class _OffsetTerm(StructureTerm):
    background_gy: Tensor

    def compute_value_and_gradient(self, dose: Tensor) -> tuple[Tensor, Tensor]:
        return super().compute_value_and_gradient(dose + self.background_gy)


def add_background(background_gy: Tensor, objective: SmoothObjective) -> SmoothObjective:
    """Return the objective that maps a dose to `objective` of dose + `background_gy` [1, voxels], up to a constant."""
    terms = tuple(_OffsetTerm(t.penalty, t.part, t.share, t.weight, background_gy[:, t.part]) for t in objective.terms)
    lower_gy, upper_gy = objective.lower_gy - background_gy, objective.upper_gy - background_gy
    return replace(objective, lower_gy=lower_gy, upper_gy=upper_gy, terms=terms)
