"""Prevents a target far outside the body from being cropped to the body and then reported as covered."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from beamzero.cases.case import Case
from beamzero.cases.geometry.body import find_bounding_box
from beamzero.errors import InputError

MARGIN_MM = 7.0  # a PTV's margin ordinarily reaches this far through the skin
MAX_UNREPORTED_FRACTION = 0.05  # of the target; a larger unplanned fraction would change D95
MAX_MARGIN_FRACTION = 0.4  # a margin alone does not put this much outside, even around a skin lesion
MAX_FAR_FRACTION = 0.25  # of the target, beyond MARGIN_MM


def _is_far_outside(case: Case, voxels: np.ndarray) -> np.ndarray:
    """Return whether each of the flat indices `voxels` is over MARGIN_MM outside the body, or beyond its z range."""
    spacing_mm, target = case.grid.spacing_mm, case.grid.build_mask(voxels)
    box = find_bounding_box(target & ~case.body, int(MARGIN_MM / min(spacing_mm)) + 2)
    distance_mm = np.zeros(case.grid.shape, dtype=np.float32)
    near_body = case.body[box].any()
    distance_mm[box] = ndimage.distance_transform_edt(~case.body[box], spacing_mm) if near_body else np.inf
    is_far = distance_mm.reshape(-1)[voxels] > MARGIN_MM + min(spacing_mm) / 2
    return is_far | ~np.asarray(case.body.any(axis=(0, 1)))[voxels % case.grid.shape[2]]


def check_target(case: Case, name: str) -> list[str]:
    """Return a note if a significant fraction of target `name` lies in the air outside the body of `case`.

    Raise InputError if the target is misplaced, or if there is no CT to show whether that part is tissue.
    """
    voxels = case.structures[name].voxels
    outside_fraction = np.count_nonzero(~case.body.reshape(-1)[voxels]) / max(len(voxels), 1)
    if outside_fraction <= MAX_UNREPORTED_FRACTION:
        return []
    far_fraction = _is_far_outside(case, voxels).mean()
    if far_fraction <= MAX_UNREPORTED_FRACTION and outside_fraction <= MAX_MARGIN_FRACTION:
        return []
    if case.hu is None and case.density is None:
        raise InputError(
            f"{case.name}: {outside_fraction:.0%} of target {name} lies outside the body contour, and no CT shows "
            "whether that is tissue; add the CT, extend the body contour, or crop the target to it"
        )
    if far_fraction > MAX_FAR_FRACTION:
        raise InputError(
            f"{case.name}: {outside_fraction:.0%} of target {name} lies outside all tissue on the CT; check that "
            "it was drawn on this CT, then crop it to the body or draw a structure named Bolus over it"
        )
    return [
        f"{outside_fraction:.0%} of {name} lies in the air outside the patient: it is neither planned nor in the DVH."
    ]
