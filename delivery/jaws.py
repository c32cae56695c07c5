"""Computes jaw positions during a sweep. Tracking jaws shield the inactive leaf pairs, which halves the leakage."""

from __future__ import annotations

import numpy as np

from beamzero.delivery.sliding_window import DECIMALS, LeafTrajectory
from beamzero.dose.machine.linac import Mlc

MARGIN_MM = 2.5  # of tracking X jaws behind the outermost leaves, which keeps the two jaws apart


def compute_jaw_motion(mlc: Mlc, sweep: LeafTrajectory, pair_edges_mm: np.ndarray, mm_per_mu: float) -> np.ndarray:
    """Return the jaw positions in mm, [X and Y, first and second, control points], during `sweep`.

    `pair_edges_mm` [2, pairs] are the Y edges of the moving pairs, and `mm_per_mu` is the maximum jaw speed. If `mlc`
    has no X jaws, they are set to the limit of leaf travel.
    """
    point_count = sweep.is_active.shape[1]
    # Positions are signed outwards, so each of the four is a lower bound on its jaw's opening.
    bounds = (-sweep.trailing_mm, sweep.leading_mm, -pair_edges_mm[0, :, None], pair_edges_mm[1, :, None])
    if mlc.jaws == "tracking":
        out_mm = np.array([np.where(sweep.is_active, bound, -np.inf).max(axis=0) for bound in bounds])
        prefix, suffix = np.maximum.accumulate(out_mm, axis=1), _compute_suffix_max(out_mm)
        # The X jaws travel one way, as the leaves do. A Y jaw opens once and closes once.
        out_mm = np.vstack([suffix[0] + MARGIN_MM, prefix[1] + MARGIN_MM, np.minimum(prefix, suffix)[2:]])
        travel_mm = mm_per_mu * np.linspace(0, sweep.monitor_units, point_count)
        closing_mm = np.maximum.accumulate(out_mm + travel_mm, axis=1) - travel_mm
        out_mm = np.maximum(closing_mm, _compute_suffix_max(out_mm - travel_mm) + travel_mm)
    else:
        out_mm = np.array([np.full(point_count, bound.max()) for bound in bounds])
    # The margin shrinks where it would put an X jaw more than the span from a leaf of its bank, moving or at rest.
    limits_mm = mlc.span_mm - np.array([[sweep.leading_mm.max()], [-sweep.trailing_mm.min()]])
    out_mm[:2] = mlc.reach_mm if mlc.jaws == "y_only" else np.minimum(out_mm[:2], limits_mm.clip(None, mlc.reach_mm))
    out_mm = np.maximum(out_mm.reshape(2, 2, point_count), -np.reshape(mlc.jaw_overtravel_mm, (2, 1, 1)))
    return (out_mm * [[-1], [1]]).round(DECIMALS + 1)


def _compute_suffix_max(values: np.ndarray) -> np.ndarray:
    """Return the cumulative maximum of `values` along axis 1, from the last column to the first."""
    return np.maximum.accumulate(values[:, ::-1], axis=1)[:, ::-1]


def clip_to_jaws(
    first_mm: np.ndarray, second_mm: np.ndarray, jaws_mm: np.ndarray, centres_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the paths `first_mm` and `second_mm` clipped to `jaws_mm`, non-decreasing and [pairs, control points].

    A pair is shielded while its centre in `centres_mm` is behind a Y jaw. Its gap is then closed, at the start of the
    field before the pair is exposed and at the end of the field afterwards.
    """
    (x1_mm, x2_mm), (y1_mm, y2_mm) = jaws_mm
    in_view = (y1_mm < centres_mm[:, None]) & (centres_mm[:, None] < y2_mm)
    closed_mm = np.where(np.logical_or.accumulate(in_view, axis=1), x2_mm[-1], x1_mm[0])
    first_mm, second_mm = (np.where(in_view, path.clip(x1_mm, x2_mm), closed_mm) for path in (first_mm, second_mm))
    return first_mm, second_mm
