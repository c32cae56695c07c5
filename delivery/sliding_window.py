"""Sliding-window sequencing: computes the leaf motion for a map of open times, and the exposure of a motion.

Time is counted in monitor units. Both leaves of a pair travel towards +X, so a point is uncovered by the leading
leaf and covered again by the trailing one. Positions here are dosimetric edges, which lie half the dosimetric gap
behind the physical leaf ends.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from beamzero.dose.machine.linac import Mlc

STEP_MM = 2.0  # leaf travel between control points at maximum speed, unless the control point limit applies
ALIGNMENT_ROUND_COUNT = 3  # rounds of fitting the pairs' timing to their common one
DECIMALS = 2  # of a leaf's position in mm


@dataclass(frozen=True)
class LeafTrajectory:
    """Leaf positions at control points that are evenly spaced in monitor units. Motion between them is linear."""

    monitor_units: float
    trailing_mm: np.ndarray  # [pairs, control points]
    leading_mm: np.ndarray
    is_active: np.ndarray  # whether a pair is active in the step before or after a control point


def compute_open_fractions(trailing_mm: np.ndarray, leading_mm: np.ndarray, edges_mm: np.ndarray) -> np.ndarray:
    """Return the exact mean fraction of the time for which each cell is open, [cells, pairs].

    `edges_mm` are the cells' edges. `trailing_mm` and `leading_mm` are leaf paths [pairs, control points].
    """
    between = _integrate_passing_time(trailing_mm, edges_mm) - _integrate_passing_time(leading_mm, edges_mm)
    return (np.diff(between) / np.diff(edges_mm)).T


def _integrate_passing_time(path_mm: np.ndarray, edges_mm: np.ndarray) -> np.ndarray:
    """Return the integral, up to each of `edges_mm`, of the time fraction at which `path_mm` passes a point.

    The result is [pairs, edges], in mm.
    """
    pairs, steps = len(path_mm), path_mm.shape[1] - 1
    pair, within_mm = np.arange(pairs)[:, None], np.clip(edges_mm, path_mm[:, :1], path_mm[:, -1:])
    offset_mm = pair * (np.ptp(path_mm) + 1)  # so that one search serves all pairs
    step = np.searchsorted((path_mm + offset_mm).ravel(), within_mm + offset_mm, side="right") - 1 - pair * (steps + 1)
    step, moves_mm = np.minimum(step, steps - 1), np.diff(path_mm)
    areas = moves_mm * (np.arange(steps) + 0.5)
    into_mm = within_mm - path_mm[pair, step]
    last = into_mm * (step + 0.5 * into_mm / np.maximum(moves_mm[pair, step], 1e-9))
    return ((areas.cumsum(axis=1) - areas)[pair, step] + last) / steps + np.maximum(edges_mm - within_mm, 0)


def compute_trajectory(open_mu: np.ndarray, edges_mm: np.ndarray, mm_per_mu: float, mlc: Mlc) -> LeafTrajectory:
    """Return the shortest sweep that opens each cell for `open_mu` [cells, pairs], at speeds up to `mm_per_mu`.

    A pair goes from its first open cell to its last. Both leaves cross a cell at one speed, and at its edge the
    trailing leaf waits for a rise and the leading one for a fall. Pairs with time to spare slow down where they are
    wide open, since the minimum gap adds nothing there.
    """
    first, last = (open_mu > 0).argmax(axis=0), len(open_mu) - (open_mu[::-1] > 0).argmax(axis=0)
    cells = np.arange(len(open_mu))[:, None]
    used = (first <= cells) & (cells < last)
    travel_mu, changes_mu = used * np.diff(edges_mm)[:, None] / mm_per_mu, np.diff(open_mu, axis=0, prepend=0)
    needed_mu, falls_mu = (travel_mu + changes_mu.clip(0)).sum(axis=0), -changes_mu.clip(None, 0)
    total_mu, slowing = float(needed_mu.max()), used * (open_mu + 1e-9)
    slowing /= slowing.sum(axis=0)
    wait_mu, slack_mu = np.zeros_like(needed_mu), total_mu - needed_mu
    if mlc.jaws == "tracking":
        middles_mu = (travel_mu + falls_mu).cumsum(axis=0) + (open_mu - travel_mu) / 2
        wait_mu, slack_mu = _align_pairs(middles_mu, slowing.cumsum(axis=0) - slowing / 2, open_mu, used, slack_mu)
    crossing_mu = travel_mu + slack_mu * slowing
    uncovered_mu = wait_mu + (crossing_mu + falls_mu).cumsum(axis=0) - crossing_mu  # when the leading leaf enters

    steps = int(np.clip(np.ceil(total_mu * mm_per_mu / STEP_MM), 1, mlc.most_control_points - 1))
    times_mu, knots_mm = np.linspace(0, total_mu, steps + 1), edges_mm.repeat(2)[1:-1]

    def sample_path(entering_mu: np.ndarray) -> np.ndarray:
        knots_mu = np.stack([entering_mu, entering_mu + crossing_mu], axis=1).reshape(len(knots_mm), -1)
        rows = zip(np.maximum.accumulate(knots_mu).T, map(slice, 2 * first, 2 * last), strict=True)
        return np.round([np.interp(times_mu, row[span], knots_mm[span]) for row, span in rows], DECIMALS)

    # The larger or smaller of two paths is no faster than they are.
    ends_mm = np.maximum(edges_mm[last, None] - mlc.min_opening_mm, edges_mm[0])
    trailing_mm = np.minimum(sample_path(uncovered_mu + open_mu), ends_mm)
    leading_mm = np.maximum(sample_path(uncovered_mu), trailing_mm + mlc.min_opening_mm)
    since_mu = times_mu - wait_mu[:, None]
    working = (since_mu > -times_mu[1]) & (since_mu < (needed_mu + slack_mu)[:, None] + times_mu[1])
    return LeafTrajectory(total_mu, trailing_mm, leading_mm, working)


def _align_pairs(
    middles_mu: np.ndarray, progress: np.ndarray, open_mu: np.ndarray, used: np.ndarray, spare_mu: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the parts of each pair's `spare_mu` [pairs] to spend waiting at the start, and moving more slowly.

    Adjacent cells should be open simultaneously, so that jaws can track them. Arrays are [cells, pairs]: without
    any delay a cell is half way through its time at `middles_mu`, and it is delayed by wait + slack·progress.
    """

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return (values * used).sum(axis=0) / used.sum(axis=0)

    wait_mu, slack_mu, centred = np.zeros_like(spare_mu), spare_mu, progress - compute_mean(progress)
    for _ in range(ALIGNMENT_ROUND_COUNT):
        common_mu = np.average(
            middles_mu + wait_mu + slack_mu * progress, axis=1, weights=open_mu + 1e-6 * used + 1e-12
        )
        early_mu = common_mu[:, None] - middles_mu  # fitted by least squares as wait + slack·progress
        slack_mu = (compute_mean(centred * early_mu) / (compute_mean(centred**2) + 1e-9)).clip(0, spare_mu)
        wait_mu = (compute_mean(early_mu) - slack_mu * compute_mean(progress)).clip(0, spare_mu - slack_mu)
    return wait_mu, slack_mu
