"""What moving leaves and jaws let through, by looking at many moments."""

import numpy as np
from scipy.interpolate import make_interp_spline


def simulate_leaf_motion(weights, leaves_mm, jaws_mm, x_mm, y_mm, dosimetric_gap_mm, time_step_count=1000):
    """Return the time fractions for which each cell [X, Y] is open, and is behind a leaf but no jaw.

    Leaves are physical positions [control points, 2, Y] and jaws [control points, X and Y, 2].
    """
    leaves_mm = leaves_mm + np.array([[-dosimetric_gap_mm / 2], [dosimetric_gap_mm / 2]])
    times = (np.arange(time_step_count) + 0.5) / time_step_count
    leaves, jaws = (make_interp_spline(weights, positions, k=1)(times) for positions in (leaves_mm, jaws_mm))

    def compute_open_fraction(low, high, edges_mm):
        overlap = np.minimum(high[..., None], edges_mm[1:]) - np.maximum(low[..., None], edges_mm[:-1])
        return overlap.clip(0) / np.diff(edges_mm)

    (x1, x2), (y1, y2) = jaws.transpose(1, 2, 0)
    gaps = compute_open_fraction(np.maximum(leaves[:, 0], x1[:, None]), np.minimum(leaves[:, 1], x2[:, None]), x_mm)
    opened = np.einsum("tyx,ty->xy", gaps, compute_open_fraction(y1, y2, y_mm)) / time_step_count
    return opened, compute_open_fraction(x1, x2, x_mm).T @ compute_open_fraction(
        y1, y2, y_mm
    ) / time_step_count - opened
