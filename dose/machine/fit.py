"""Fits a machine to water-tank depth doses, profiles and output factors."""

from __future__ import annotations

import numpy as np
from scipy.optimize import least_squares

from beamzero.dose.machine.model import MAX_SAD_MM, MIN_SAD_MM, Kernel, Machine, OffAxis
from beamzero.dose.machine.scans import Scan, ScanModel
from beamzero.errors import InputError

REFERENCE_FIELD_MM, REFERENCE_DEPTH_MM = 100.0, 100.0  # of output factors, with the point at the isocentre
BUILDUP_MM = 15.0
# Start, lower and upper bound of each field of Kernel. The widths are bounded so that the primary part stays
# narrow and the scatter smooth: the dose engine tabulates them at different resolutions.
PRIMARY = (
    (1.0, 0.1, 10), (0, 0, 1e-9), (5e-3, 1e-3, 0.02), (1e-6, 0, 2e-5), (0.6, 0, 1), (4, 1, 15),
    (2.5, 1, 6), (6, 3, 9), (0.2, 0, 0.6),
)  # fmt: skip
SCATTER = (
    (0.05, 1e-3, 1), (0.03, 0, 1), (5e-3, 1e-3, 0.02), (1e-6, 0, 2e-5), (0, -3, 1), (6, 2, 20),
    (18, 12, 25), (32, 25, 36), (0.5, 0, 1),
)  # fmt: skip
OFF_AXIS = (0, -1, 1), (0, -1.5, 1), (0, -1e-3, 1e-3)  # likewise, after the radius
FLATNESS_WEIGHT = 10.0  # regularises towards a flat beam where the scans do not determine the parameters


def get_axis_dose(machine: Machine, field_mm: float) -> float:
    """Return the Gy per unit fluence of a square field of side `field_mm`, at the isocentre and reference depth."""
    depth = np.array(REFERENCE_DEPTH_MM)
    return float(machine.compute_water_dose(machine.sad_mm - depth, np.array(field_mm), depth, 0 * depth))


def compute_output_factor(machine: Machine, field_mm: float) -> float:
    """Return the ratio of `get_axis_dose` at `field_mm` to that of the reference field."""
    return get_axis_dose(machine, field_mm) / get_axis_dose(machine, REFERENCE_FIELD_MM)


def fit_machine(scans: list[Scan], output_factors: dict[float, float], name: str, sad_mm: float = 1000.0) -> Machine:
    """Return the least-squares fit to `scans`, scaled so that unit fluence gives 1 Gy at the reference point.

    `output_factors` maps a square field's side in mm to its measured `compute_output_factor`.
    """
    if not MIN_SAD_MM <= sad_mm <= MAX_SAD_MM:
        raise InputError(f"sad_mm must be {MIN_SAD_MM} to {MAX_SAD_MM}, not {sad_mm:g}")
    if not all(0 < field < np.inf and 0.1 < factor < 2 for field, factor in output_factors.items()):
        raise InputError("output_factors pairs a field side in mm with a ratio to 100 mm: [[50,0.906]]")
    # Misfit counts less on steep gradients, as in a gamma test, and less in the build-up region.
    weights = [
        1 / np.hypot(1, np.gradient(s.percent, s.off_axis_mm))
        if s.is_profile
        else np.where(s.depth_mm < BUILDUP_MM, 0.6, 2.0)
        for s in scans
    ]
    model = ScanModel(scans)
    radius_mm = max(1.0, *(min(s.field_mm / 2, np.abs(s.off_axis_mm).max()) for s in scans))
    start, lower, upper = np.array(PRIMARY + SCATTER + OFF_AXIS).T
    splits = np.cumsum([len(PRIMARY), len(SCATTER)])

    def build_machine(values: np.ndarray) -> Machine:
        primary, scatter, off_axis = (part.tolist() for part in np.split(values, splits))
        return Machine(name, sad_mm, Kernel(*primary), Kernel(*scatter), OffAxis(float(radius_mm), *off_axis))

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        trial = build_machine(values)
        curves = [w * (percent - s.percent) for s, percent, w in zip(scans, model(trial), weights, strict=True)]
        reference = get_axis_dose(trial, REFERENCE_FIELD_MM)
        factors = [1000 * (get_axis_dose(trial, side) / reference - ratio) for side, ratio in output_factors.items()]
        unevenness = FLATNESS_WEIGHT * (values / upper)[splits[-1] :]
        return np.concatenate([*curves, factors, [1e4 * (reference - 1)], unevenness])

    fit = least_squares(compute_residuals, start, bounds=(lower, upper), x_scale=upper - lower, ftol=1e-6)
    return build_machine(np.array([float(f"{value:.5g}") if abs(value) > 1e-9 else 0.0 for value in fit.x]))
