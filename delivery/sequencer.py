"""Converts a beam's fluence map to treatment fields: their leaf pairs, jaw positions and splits."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from math import ceil

import numpy as np

from beamzero.delivery.jaws import clip_to_jaws, compute_jaw_motion
from beamzero.delivery.sliding_window import LeafTrajectory, compute_open_fractions, compute_trajectory
from beamzero.dose.beamlets import BeamletGrid
from beamzero.dose.machine.linac import Linac
from beamzero.errors import InputError

OVERLAP_MM = 20.0  # feathering width of a split field, so that a shift causes no hot spot at the junction
SPLIT_GAP_MM = 100.0  # minimum closed length between two targets for separate fields, whose Y jaws shield the gap
SPEED_FRACTION = 0.95  # of the maximum leaf speed; the rest is a margin for rounding and the final MU scaling
MIN_OPEN_FRACTION = 0.005  # of a beam's longest open time; shorter times, about a gap's leakage, are set to zero
CELLS_PER_BEAMLET = 4  # along the leaves, on which delivered fluence is taken; the dose engine's table is as fine


class UndeliverableError(InputError):
    """Raised when a beam's aperture exceeds the collimator's field."""


@dataclass(frozen=True)
class TreatmentField:
    """One sweep of the leaves, in the collimator's frame. A beam may be split into several."""

    jaws_mm: np.ndarray  # see `compute_jaw_motion`
    moving_pairs: np.ndarray  # the collimator's indices of the sweep's pairs
    sweep: LeafTrajectory
    linac: Linac

    @property
    def monitor_units(self) -> float:
        """The field's monitor units in one fraction."""
        return self.sweep.monitor_units

    @property
    def mu_per_min(self) -> float:
        """The machine's dose rate, reduced if the leaves would otherwise exceed their maximum speed."""
        moves_mm = np.abs(np.diff(np.vstack([self.sweep.trailing_mm, self.sweep.leading_mm, *self.jaws_mm])))
        step_mu = self.monitor_units / moves_mm.shape[1]
        max_rate = 60 * step_mu * self.linac.mlc.speed_mm_per_s / max(moves_mm.max(), 1e-9)
        return min(self.linac.output.mu_per_min, float(max(int(max_rate), 1)))

    @property
    def beam_on_s(self) -> float:
        return 60 * self.monitor_units / self.mu_per_min

    @property
    def openings_mm(self) -> np.ndarray:
        """The dosimetric edges of every leaf, [control points, banks, pairs].

        A pair without fluence rests closed before the start of the sweep: behind the X1 jaw, if the span allows that.
        """
        mlc, (x1_mm, x2_mm) = self.linac.mlc, self.jaws_mm[0]
        rest_mm = self.sweep.trailing_mm.min()
        if mlc.jaws != "y_only":
            rest_mm = max(x1_mm[0] - mlc.min_opening_mm, x2_mm[-1] - mlc.span_mm, -mlc.reach_mm)
        moving_mm = np.stack([self.sweep.trailing_mm.T, self.sweep.leading_mm.T], axis=1)
        openings_mm = np.empty((len(moving_mm), 2, len(mlc.boundaries_mm) - 1))
        openings_mm[:] = rest_mm + np.array([[0], [mlc.min_opening_mm]])
        openings_mm[..., self.moving_pairs] = moving_mm
        return openings_mm

    @property
    def leaves_mm(self) -> np.ndarray:
        """The physical ends of every leaf, as an RTPLAN states them, [control points, banks, pairs]."""
        return self.openings_mm + self.linac.mlc.dosimetric_gap_mm * np.array([[0.5], [-0.5]])

    def scale_monitor_units(self, factor: float) -> TreatmentField:
        """Return this field with its monitor units multiplied by `factor`."""
        return replace(self, sweep=replace(self.sweep, monitor_units=factor * self.monitor_units))


class Sequencer:
    """Sequences fluence maps on `grid`, which are in the collimator's frame and in monitor units per fraction."""

    def __init__(self, linac: Linac, grid: BeamletGrid) -> None:
        self.linac, self.grid = linac, grid
        rows_mm, boundaries_mm = grid.get_edges_mm(1), linac.mlc.boundaries_mm
        used = np.flatnonzero((boundaries_mm[1:] > rows_mm[0] + 1e-6) & (boundaries_mm[:-1] < rows_mm[-1] - 1e-6))
        self._first_pair = int(used[0])
        # The edges of the cells of delivered fluence. Along Y these are the leaves, as far as the grid goes.
        self.x_mm = np.linspace(
            grid.get_edges_mm(0)[0], grid.get_edges_mm(0)[-1], CELLS_PER_BEAMLET * grid.shape[0] + 1
        )
        self.y_mm = boundaries_mm[used[0] : used[-1] + 2].clip(rows_mm[0], rows_mm[-1])
        self._overlap_mm = grid.compute_row_overlap_mm(self.y_mm)
        self.leaf_means = self._overlap_mm / np.diff(self.y_mm)[:, None]  # [pairs, rows of beamlets]
        self._mm_per_mu = SPEED_FRACTION * linac.mlc.speed_mm_per_s * 60 / linac.output.mu_per_min

    @property
    def reachable(self) -> np.ndarray:
        """Whether each beamlet [X, Y] lies within the collimator's field."""
        x, y = (
            np.abs(self.grid.get_centres_mm(axis)) + np.diff(self.grid.get_edges_mm(axis)) / 2 <= limit_mm + 1e-6
            for axis, limit_mm in enumerate(self.linac.mlc.field_limits_mm)
        )
        return x[:, None] & y

    def build_fields(self, open_mu: np.ndarray, aperture: np.ndarray) -> list[TreatmentField]:
        """Return the fields that open each beamlet of `aperture` [X, Y] for `open_mu` [X, Y].

        A leaf pair delivers the mean of the rows that it covers.
        """
        mlc, fields, by_leaf_mu = self.linac.mlc, [], open_mu @ self.leaf_means.T
        by_leaf_mu[by_leaf_mu < MIN_OPEN_FRACTION * by_leaf_mu.max()] = 0
        for fraction, in_group in product(self._split_columns(aperture), self._group_pairs(aperture)):
            if not (part_mu := fraction[:, None] * in_group * by_leaf_mu).any():
                continue
            (left, right), pairs = _find_extent(part_mu)[0], np.flatnonzero(part_mu.any(axis=0))
            motion = compute_trajectory(
                part_mu[left:right, pairs], self.grid.get_edges_mm(0)[left : right + 1], self._mm_per_mu, mlc
            )
            jaws_mm = compute_jaw_motion(mlc, motion, self.y_mm[[pairs, pairs + 1]], self._mm_per_mu)
            fields.append(TreatmentField(jaws_mm, self._first_pair + pairs, motion, self.linac))
        return fields

    def compute_fluence_mu(self, fields: list[TreatmentField]) -> np.ndarray:
        """Return the fluence in MU that `fields` deliver to the cells [X, Y], including leaf transmission."""
        centres_mm, transmission = (self.y_mm[1:] + self.y_mm[:-1]) / 2, self.linac.mlc.transmission
        fluence_mu = np.zeros((len(self.x_mm) - 1, len(centres_mm)))
        for field in fields:
            edges_mm = field.openings_mm[..., self._first_pair :][..., : len(centres_mm)].transpose(1, 2, 0)
            opened, exposed = (
                compute_open_fractions(*clip_to_jaws(first_mm, second_mm, field.jaws_mm, centres_mm), self.x_mm)
                for first_mm, second_mm in (edges_mm, field.jaws_mm[0])
            )
            fluence_mu += field.monitor_units * (opened + transmission * (exposed - opened))
        return fluence_mu.clip(0)

    def average_over_beamlets(self, cells: np.ndarray) -> np.ndarray:
        """Return the beamlet means [X, Y] of `cells`, a map with one row per leaf and n cells per beamlet."""
        columns = cells.reshape(self.grid.shape[0], -1, cells.shape[1]).mean(axis=1)
        return columns @ self._overlap_mm / np.diff(self.grid.get_edges_mm(1))

    def list_notes(self, apertures: np.ndarray) -> list[str]:
        """Return a note if a leaf covers several rows of the beamlets in `apertures` [beams, X, Y]."""
        in_use = self._overlap_mm @ apertures.any(axis=(0, 1)) > 0
        if (np.count_nonzero(self._overlap_mm[in_use], axis=1) == 1).all():
            return []
        return [
            f"some leaves of the {self.linac.mlc.name} cover more than one {self.grid.beamlet_mm[1]:g} mm row of "
            "beamlets; they deliver those rows' mean, and the dose allows for that"
        ]

    def _group_pairs(self, aperture: np.ndarray) -> np.ndarray:
        """Return masks [groups, pairs] that split the pairs where `aperture` is closed for `SPLIT_GAP_MM` along Y."""
        used = np.flatnonzero(self._overlap_mm @ aperture.any(axis=0))
        starts = used[1:][self.y_mm[used[1:]] - self.y_mm[used[:-1] + 1] >= SPLIT_GAP_MM]
        labels = np.searchsorted(starts, np.arange(len(self._overlap_mm)), side="right")
        return np.equal.outer(np.arange(len(starts) + 1), labels)

    def _split_columns(self, aperture: np.ndarray) -> np.ndarray:
        """Return each field's fraction of each column of `aperture`, [fields, X].

        The fields have equal widths, and their count is the minimum that the leaf span allows.
        """
        mlc, beamlet_mm = self.linac.mlc, self.grid.beamlet_mm[0]
        (left, right), rows = _find_extent(aperture)
        across_mm, up_mm = (
            np.abs(self.grid.get_edges_mm(0)[[left, right]]).max(),
            np.abs(self.grid.get_edges_mm(1)[[*rows]]).max(),
        )
        max_across_mm, max_up_mm = mlc.field_limits_mm
        if across_mm > max_across_mm or up_mm > max_up_mm + 1e-6:
            raise UndeliverableError(
                f"a beam reaches {across_mm:g} mm along the leaves and {up_mm:g} mm across them, and the {mlc.name} "
                f"covers {max_across_mm:g} and {max_up_mm:g} mm from the axis"
            )
        max_width, overlap = int(mlc.span_mm / beamlet_mm + 1e-9), round(OVERLAP_MM / beamlet_mm)
        count = max(ceil((right - left - overlap) / (max_width - overlap)), 1)
        junctions = np.linspace(left, right - overlap, count + 1).round()[1:-1, None]  # where each overlap starts
        ramps = ((np.arange(len(aperture)) - junctions + 1) / (overlap + 1)).clip(0, 1)
        return -np.diff(ramps, axis=0, prepend=1, append=0)


def _find_extent(values: np.ndarray) -> list[tuple[int, int]]:
    """Return the half-open index range of the non-zero entries of `values` along each axis."""
    return [(int(used.min()), int(used.max()) + 1) for used in np.nonzero(values)]
