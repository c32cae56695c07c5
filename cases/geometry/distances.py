"""The exact Euclidean distance transform, several times faster than SciPy's for a small region in a large box."""

from __future__ import annotations

import numpy as np
from numba import njit

from beamzero.cases.geometry.body import find_bounding_box
from beamzero.cases.geometry.structure import Point


def compute_distance_map_mm(region: np.ndarray, spacing_mm: Point) -> np.ndarray:
    """Return each voxel's distance from the nearest voxel of the non-empty boolean volume `region`."""
    box = find_bounding_box(region)
    squared_mm2 = np.where(region[box], 0.0, np.inf)
    # Squared distances add up over the axes. Each pass spreads them from the region's box along one axis.
    for axis in (2, 1, 0):
        steps = np.arange(region.shape[axis])[:, None] - np.arange(box[axis].start, box[axis].stop)
        planes = np.ascontiguousarray(np.moveaxis(squared_mm2, axis, 0))
        spread = _multiply_min_plus(np.square(steps * float(spacing_mm[axis])), planes.reshape(len(planes), -1))
        squared_mm2 = np.moveaxis(spread.reshape(-1, *planes.shape[1:]), 0, axis)
    return np.sqrt(squared_mm2, out=squared_mm2)


@njit(cache=True, nogil=True, fastmath={"nnan", "nsz"})
def _multiply_min_plus(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the min-plus matrix product [n, k] of `first` [n, m] and `second` [m, k]."""
    minima, block = np.empty((len(first), second.shape[1])), 512  # columns that stay in the cache
    for start in range(0, second.shape[1], block):
        for i in range(len(first)):
            row = minima[i, start : start + block]
            for k in range(len(row)):
                row[k] = np.inf
            for j in range(0, len(second), 2):  # unrolled by two to avoid masked stores, which are slow on some CPUs
                n = min(j + 1, len(second) - 1)
                term, next_term = first[i, j], first[i, n]
                terms, next_terms = second[j, start : start + block], second[n, start : start + block]
                for k in range(len(row)):
                    row[k] = min(min(row[k], term + terms[k]), next_term + next_terms[k])
    return minima
