"""Integrates the fluence of any control points over the monitor units, with transmission and the leaf gap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beamzero.cases.control_points import ControlPoints
from beamzero.dose.machine.linac import Mlc

MAX_TRAVEL_MM, MAX_ROTATION_DEG = 0.5, 0.25  # of a leaf or jaw, and of the gantry, during one time step
MAX_SECTOR_DEG = 2.0
STEPS_PER_BATCH = 512  # bounds the memory of one sector's fluence


@dataclass(frozen=True)
class Sector:
    """Time steps of `beam` whose dose is computed at one gantry angle. Each array is [steps]."""

    beam: ControlPoints
    segments: np.ndarray  # the control point at or before each step
    fractions: np.ndarray  # the step's midpoint between that control point and the next, from 0 to 1
    step_mu: np.ndarray

    def interpolate_values(self, values: np.ndarray) -> np.ndarray:
        """Return `values` [control points, ...] at the midpoint of each step, [steps, ...]."""
        start, end = values[self.segments], values[self.segments + 1]
        return start + self.fractions.reshape(-1, *[1] * (values.ndim - 1)) * (end - start)

    def select_steps(self, steps: np.ndarray | slice) -> Sector:
        """Return the sector of the indices, mask or slice `steps`."""
        return Sector(self.beam, self.segments[steps], self.fractions[steps], self.step_mu[steps])

    def compute_fluence_mu(self, mlc: Mlc, x_edges_mm: np.ndarray, y_edges_mm: np.ndarray) -> np.ndarray:
        """Return the mean fluence in MU of the cells [X, Y] between the ascending `x_edges_mm` and `y_edges_mm`.

        `mlc` gives the leaves' transmission and dosimetric gap. Jaws transmit nothing.
        """
        boundaries_mm = self.beam.leaf_boundaries_mm
        # A strip lies within one row of cells and one leaf pair. Strips beyond the outermost leaves get a height of 0.
        strips_mm = np.union1d(y_edges_mm, boundaries_mm.clip(y_edges_mm[0], y_edges_mm[-1]))
        pairs = (np.searchsorted(boundaries_mm, strips_mm[:-1], side="right") - 1).clip(0, len(boundaries_mm) - 2)
        widening_mm = mlc.dosimetric_gap_mm * np.array([[-0.5], [0.5]])
        integral = np.zeros((len(pairs), len(x_edges_mm) - 1))
        for first in range(0, len(self.step_mu), STEPS_PER_BATCH):
            batch = self.select_steps(slice(first, first + STEPS_PER_BATCH))
            (x1_mm, x2_mm), (y1_mm, y2_mm) = batch.interpolate_values(self.beam.jaws_mm).transpose(1, 2, 0)[..., None]
            heights_mm = np.diff(strips_mm.clip(y1_mm, y2_mm).clip(boundaries_mm[0], boundaries_mm[-1]))
            weights = batch.step_mu[:, None] * heights_mm  # [steps, strips]
            left_mm, right_mm = (batch.interpolate_values(self.beam.leaves_mm) + widening_mm)[..., pairs].swapaxes(0, 1)
            left_mm = left_mm.clip(x1_mm, x2_mm)
            opened = _integrate_intervals(left_mm, right_mm.clip(left_mm, x2_mm), weights, x_edges_mm)
            exposed = weights.T @ np.diff(x_edges_mm.clip(x1_mm, x2_mm))
            integral += opened + mlc.transmission * (exposed - opened)
        rows = np.add.reduceat(integral, np.searchsorted(strips_mm, y_edges_mm[:-1]))
        return (rows.T / np.outer(np.diff(x_edges_mm), np.diff(y_edges_mm))).clip(0)


def _integrate_intervals(
    starts_mm: np.ndarray, ends_mm: np.ndarray, weights: np.ndarray, edges_mm: np.ndarray
) -> np.ndarray:
    """Return the weighted sum over the steps of each interval's length within each cell, [strips, cells].

    `starts_mm`, `ends_mm` and `weights` are [steps, strips], and `edges_mm` is [cells + 1].
    """
    strip_count, bin_count = weights.shape[1], len(edges_mm) + 1
    ends_mm, signed = np.stack([starts_mm, ends_mm]), np.stack([weights, -weights])
    bins = (np.searchsorted(edges_mm, ends_mm) + bin_count * np.arange(strip_count)).ravel()
    # Up to an edge, the integral is the sum of signed weight × (edge − end) over the ends before that edge.
    total, moment = (
        np.bincount(bins, values.ravel(), strip_count * bin_count).reshape(strip_count, -1).cumsum(axis=1)[:, :-1]
        for values in (signed, signed * ends_mm)
    )
    return np.diff(total * edges_mm - moment)


def _sample_steps(beam: ControlPoints) -> Sector:
    """Return all of `beam` as one sector, with steps within MAX_TRAVEL_MM and MAX_ROTATION_DEG."""
    segment_mu = np.diff(beam.cumulative_mu)
    needed = np.maximum(beam.travel_mm / MAX_TRAVEL_MM, np.abs(np.diff(beam.gantry_deg)) / MAX_ROTATION_DEG)
    counts = np.where(segment_mu > 0, np.ceil(needed).clip(1), 0).astype(int)
    segments = np.repeat(np.arange(len(counts)), counts)
    fractions = (np.arange(len(segments)) - (counts.cumsum() - counts)[segments] + 0.5) / counts[segments]
    return Sector(beam, segments, fractions, segment_mu[segments] / counts[segments])


def group_sectors(beams: Sequence[ControlPoints]) -> list[list[Sector]]:
    """Return the sectors of `beams` that have monitor units, in groups that can be traced as one beam.

    Arcs are divided at the multiples of MAX_SECTOR_DEG, and a static beam is one sector. The sectors of a group have
    one couch and one collimator angle.
    """
    groups = defaultdict(list)
    for beam in beams:
        steps = _sample_steps(beam)
        angles_deg = steps.interpolate_values(beam.gantry_deg) % 360
        labels = angles_deg // MAX_SECTOR_DEG if beam.is_arc else angles_deg
        for label in np.unique(labels):
            groups[beam.is_arc, label, beam.couch_deg, beam.collimator_deg].append(steps.select_steps(labels == label))
    return list(groups.values())


def compute_mean_gantry_deg(sectors: Sequence[Sector]) -> float:
    """Return the gantry angle of a group from `group_sectors`: the mean, weighted by monitor units."""
    angles_deg = np.concatenate([sector.interpolate_values(sector.beam.gantry_deg) for sector in sectors]) % 360
    step_mu = np.concatenate([sector.step_mu for sector in sectors])
    return float(angles_deg[0] + np.average(angles_deg - angles_deg[0], weights=step_mu))


def compute_fluence_mu(beam: ControlPoints, mlc: Mlc, x_edges_mm: np.ndarray, y_edges_mm: np.ndarray) -> np.ndarray:
    """Return the fluence of all of `beam`, summed over its gantry angles. See `Sector.compute_fluence_mu`."""
    return _sample_steps(beam).compute_fluence_mu(mlc, x_edges_mm, y_edges_mm)
