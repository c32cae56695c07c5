"""Distinguishes a CT in Hounsfield units from other images that are supplied as a CT."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from beamzero.cases.geometry import resample
from beamzero.cases.geometry.body import SKIN_HU
from beamzero.cases.geometry.structure import Grid
from beamzero.errors import InputError

SAMPLES_PER_AXIS = 64
PADDING_HU = -1100  # scanners fill what lies beyond their field of view with a value below this
AIR_HU = -800
FAT_HU = -30
TISSUE_HU = (-250, 500)  # where the median of everything denser than lung must lie
STORED_WATER = 1000  # or 1024, before the rescale intercept is added
NORMALISED_SPAN = 25
TRACE_FRACTION, MINOR_FRACTION, MAJOR_FRACTION = 0.001, 0.02, 0.25  # of the image


def _subsample_image(values: np.ndarray) -> np.ndarray:
    return values[tuple(slice(None, None, max(1, count // SAMPLES_PER_AXIS)) for count in values.shape)]


def _measure_stored_water_peak(dense: np.ndarray) -> float:
    """Return the fraction of `dense` in a peak at `STORED_WATER`, or 0 without a peak. Bone forms no peak."""
    below, peak, above = (np.mean(np.abs(dense - STORED_WATER - shift) < 140) for shift in (-400, 0, 400))
    return float(peak) if peak > 3 * max(below, above) else 0.0


def _has_air_in_view(image: np.ndarray) -> bool:
    """Return whether `image` has air outside its corners, where padding can have the value of air."""
    x, y = (np.linspace(-1, 1, count) for count in image.shape[:2])
    in_view = image[np.hypot(x[:, None], y) < 0.9]
    return bool(np.count_nonzero((in_view > PADDING_HU) & (in_view < AIR_HU)) > TRACE_FRACTION * in_view.size)


def _find_fault(image: np.ndarray) -> str | None:
    """Return the reason why `image` [x, y, z] cannot be in HU, or None."""
    values = image[np.isfinite(image) & (image > PADDING_HU)]
    dense = values[values > SKIN_HU]
    if not len(dense):
        return "nothing in it is denser than lung"
    low, high, median = values.min(), values.max(), np.median(dense)
    span = f"it runs from {low:.4g} to {high:.4g}"
    has_air = _has_air_in_view(image)
    if _measure_stored_water_peak(dense) > (MAJOR_FRACTION if has_air else MINOR_FRACTION):
        return "its soft tissue is at about 1000, as in a scanner's stored values before rescaling"
    if not TISSUE_HU[0] < median < TISSUE_HU[1]:
        return f"its tissue is at about {median:.4g}"
    if has_air or np.mean(image <= PADDING_HU) > 2 * MAJOR_FRACTION:  # padding may replace all the air
        return None
    # What is left of a true CT is a crop that lies inside the patient, or a block of water.
    if 0 < high - low < NORMALISED_SPAN:
        return f"{span}, like a normalised image"
    if AIR_HU < low < FAT_HU and low < high and np.mean(values == low) > MAJOR_FRACTION:
        return f"{span} with its air at {low:.4g}, like an image cut to a display window"
    if np.mean(values < FAT_HU) < MINOR_FRACTION < np.mean(np.abs(dense - median) > -FAT_HU):
        return f"{span} and shows neither air nor fat, like an MR or an image scaled for display"
    return None


def check_hounsfield(label: str, image: np.ndarray) -> None:
    """Raise an InputError, which starts with `label` and names the cause, unless `image` [x, y, z] is a CT in HU.

    Pass the file's original values, as `resample_checked_ct` does, since rounding and clipping hide some causes.
    """
    if fault := _find_fault(_subsample_image(image).astype(np.float32)):
        raise InputError(f"{label} is not in HU: {fault}; export a CT with air at -1000 and water at 0")


def resample_checked_ct(label: str, slices: Iterable[np.ndarray], edges: resample.Edges, grid: Grid) -> np.ndarray:
    """Average the [x, y] `slices` onto `grid` in one pass, and validate them with `check_hounsfield`."""
    samples = []

    def iter_and_sample() -> Iterator[np.ndarray]:
        for plane in slices:
            samples.append(_subsample_image(plane).copy())
            yield plane

    hu = resample.average_ct(iter_and_sample(), edges, grid)
    check_hounsfield(label, np.stack(samples, axis=2))
    return hu
