"""Segments the patient in a CT: the whole body outline, or the tissue outside a body contour."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from beamzero.cases.geometry.structure import Point

SKIN_HU = -500  # half way between air and water
SOLID_HU = -300  # foam and the blurred shells of masks and couches stay below this
SOFT_TISSUE_HU = (-170, 110)  # relative to the median of the solid voxels
THIN_MM = 4.0  # sheets up to twice this thick are hardware
BONE_REACH_MM = 20.0  # no part of the outline is further than this from bulk soft tissue
AIRWAY_MM = 8.0  # openings up to twice this wide are closed: nostrils, mouth, stoma
MIN_LIMB_CC = 20.0
MAX_LIMB_ASPECT = 4.0  # a separate part this much wider than high is a couch, not a limb
BULK_HU = (-200, 200)  # fat to enhanced muscle; a voxel on the skin that is a fifth air falls below it
MIN_MISSED_CC = 2.0  # a smaller volume outside a body contour is contouring error
MAX_ZERO_FRACTION = 0.95  # an image with more zeros than this outside the contour was masked by the contour
COUCH_WIDTH_MM = 120.0  # wider than an arm
COUCH_OVERHANG = 1.2  # a couch is this much wider than the part of the patient that rests on it


def dilate_mask(mask: np.ndarray, steps: tuple[int, ...]) -> np.ndarray:
    """Return `mask` dilated by `steps[axis]` voxels in both directions of each axis.

    Shifting the array is ten times faster than `ndimage.binary_dilation`.
    """
    mask = mask.copy()
    for axis, count in enumerate(steps):
        view = np.moveaxis(mask, axis, 0)
        for _ in range(count):
            before = view.copy(order="K")
            view[1:] |= before[:-1]
            view[:-1] |= before[1:]
    return mask


def _erode_mask(mask: np.ndarray, steps: tuple[int, ...]) -> np.ndarray:
    """Return `mask` eroded by `steps[axis]` voxels in both directions of each axis."""
    return ~dilate_mask(~mask, steps)


def close_gaps(mask: np.ndarray, steps: tuple[int, int]) -> np.ndarray:
    """Return the morphological closing of `mask` [x, y, z] on each axial slice, by `steps` voxels along x and y."""
    x, y = steps[0] + 1, steps[1] + 1  # padded, so that skin near the array's edge is not joined to it
    return _erode_mask(dilate_mask(np.pad(mask, ((x, x), (y, y), (0, 0))), steps), steps)[x:-x, y:-y]


def _count_voxel_steps(length_mm: float, spacing_mm: Point) -> tuple[int, int]:
    """Return `length_mm` as voxel counts along x and y, each at least 1."""
    return max(1, round(length_mm / spacing_mm[0])), max(1, round(length_mm / spacing_mm[1]))


def find_bounding_box(mask: np.ndarray, margin: int = 0) -> tuple[slice, ...]:
    """Return the slices that enclose the non-empty `mask` [x, y, z], extended by `margin` voxels within the array."""
    plane = np.asarray(mask.any(axis=2))
    filled = map(np.flatnonzero, (plane.any(axis=1), plane.any(axis=0), mask.any(axis=(0, 1))))
    return tuple(slice(max(index[0] - margin, 0), index[-1] + 1 + margin) for index in filled)


def fill_slices(mask: np.ndarray) -> np.ndarray:
    """Return `mask` [x, y, z] with the holes of each axial slice filled: lungs, bowel gas and sinuses."""
    in_plane = np.zeros((3, 3, 3), dtype=bool)
    in_plane[1] = ndimage.generate_binary_structure(2, 1)
    air = np.pad(~np.moveaxis(mask, 2, 0), ((0, 0), (1, 1), (1, 1)), constant_values=True)
    labels, _ = ndimage.label(air, in_plane)
    return np.ascontiguousarray(np.moveaxis(labels[:, 1:-1, 1:-1] != labels[:, :1, :1], 0, 2))


def _select_trunk_and_limbs(solid: np.ndarray, soft: np.ndarray, spacing_mm: Point) -> np.ndarray:
    """Return the connected components of the mask `solid` that contain enough of the mask `soft` and are not flat."""
    labels, count = ndimage.label(solid)
    soft_cc = np.bincount(labels[soft], minlength=count + 1) * np.prod(spacing_mm) / 1000
    is_patient = np.zeros(count + 1, dtype=bool)
    for label, (x, y, _) in enumerate(ndimage.find_objects(labels), start=1):
        aspect = (x.stop - x.start) * spacing_mm[0] / ((y.stop - y.start) * spacing_mm[1])
        is_patient[label] = soft_cc[label] >= MIN_LIMB_CC and aspect < MAX_LIMB_ASPECT
    if not is_patient.any():
        is_patient[soft_cc.argmax()] = True
    is_patient[0] = False
    return is_patient[labels]


def segment_body(hu: np.ndarray, spacing_mm: Point, inside: np.ndarray | None = None) -> np.ndarray:
    """Return the patient in the CT `hu` [x, y, z] as a mask, without couch or restraints.

    The mask includes `inside`.

    Hardware differs from the patient in having no bulk soft tissue: it is thin, hollow, or too dense.
    """
    body = np.zeros(hu.shape, dtype=bool) if inside is None else inside.copy()
    tissue = hu > SKIN_HU
    if not tissue.any():
        return body
    thin_steps, airway_steps = _count_voxel_steps(THIN_MM, spacing_mm), _count_voxel_steps(AIRWAY_MM, spacing_mm)
    box = find_bounding_box(tissue | body, margin=1)
    hu, tissue = hu[box], tissue[box]
    solid = dilate_mask(_erode_mask(hu > SOLID_HU, thin_steps), thin_steps)
    if not solid.any():
        return body
    low_hu, high_hu = np.median(hu[solid][::7]) + np.array(SOFT_TISSUE_HU)
    soft = dilate_mask(_erode_mask(solid & (hu > int(low_hu)) & (hu < int(high_hu)), thin_steps), thin_steps)
    solid = _select_trunk_and_limbs(solid, soft, spacing_mm)
    patient = soft & solid
    step_mm = max(spacing_mm[:2])
    for _ in range(round(BONE_REACH_MM / step_mm)):
        patient = dilate_mask(patient, (1, 1, max(1, round(step_mm / spacing_mm[2])))) & solid
    patient = (dilate_mask(patient, thin_steps) & tissue) | body[box]
    body[box] = fill_slices(close_gaps(patient, airway_steps))
    return body


def _find_couch_section(solid: np.ndarray, body: np.ndarray, spacing_mm: Point) -> np.ndarray:
    """Return the couch's section [x, y]: wide rows behind or in front of `body`, `solid` on most of its slices."""
    has_contour = body.any(axis=(0, 1))
    section = np.count_nonzero(solid[:, :, has_contour], axis=2) > has_contour.sum() / 2
    widths = np.count_nonzero(body.any(axis=2), axis=0)
    front, back = np.flatnonzero(widths)[[0, -1]]
    couch = np.zeros_like(section)
    for rows, contact in ((np.s_[: front + 1], widths[front]), (np.s_[back:], widths[back])):
        width = round(max(COUCH_WIDTH_MM / spacing_mm[0], COUCH_OVERHANG * contact))
        couch[:, rows] = ndimage.binary_opening(section[:, rows], np.ones((width, 1), dtype=bool))
    return couch


def find_tissue_outside(body: np.ndarray, hu: np.ndarray, spacing_mm: Point) -> np.ndarray:
    """Return the mask [x, y, z] of the tissue that the CT `hu` shows outside the contour `body`, such as arms.

    Only bulk soft tissue counts, with its skin, bone and enclosed air. The couch, restraints and the partial-volume
    voxels along a correct contour are therefore never included.
    """
    missed = np.zeros_like(body)
    min_voxel_count = MIN_MISSED_CC * 1000 / np.prod(spacing_mm)
    soft, thin_steps = (hu > BULK_HU[0]) & (hu < BULK_HU[1]), _count_voxel_steps(THIN_MM, spacing_mm)
    thick = dilate_mask(
        _erode_mask(soft & ~body, thin_steps), thin_steps
    )  # a mask that is moulded to the skin is thinner
    if np.count_nonzero(thick) < min_voxel_count:
        return missed
    if np.mean(hu[~body] == 0) > MAX_ZERO_FRACTION:
        return missed
    couch = _find_couch_section(hu > SOLID_HU, body, spacing_mm)[:, :, None] & ~body
    # A component with a thick part is included with its thinner parts, except along the contour's boundary.
    labels, count = ndimage.label(
        soft & ~dilate_mask(body, (1, 1)) & ~couch & dilate_mask(_erode_mask(soft, thin_steps), thin_steps)
    )
    is_large = np.bincount(labels[thick], minlength=count + 1) >= min_voxel_count
    is_large[0] = False
    if not is_large.any():
        return missed
    bulk = is_large[labels]
    slab = np.s_[:, :, find_bounding_box(bulk, round(BONE_REACH_MM / spacing_mm[2]))[2]]
    body, hu, couch = body[slab], hu[slab], couch[slab]
    outline = segment_body(np.where(couch, SKIN_HU, hu), spacing_mm) & ~couch
    bulk = bulk[slab] & outline
    near_bulk = dilate_mask(bulk, (*_count_voxel_steps(BONE_REACH_MM, spacing_mm), 0)) & (hu > SKIN_HU)
    near_bulk |= bulk.any(axis=(0, 1)) & ~body.any(axis=(0, 1))  # whole slices, beyond the contour's z range
    missed[slab] = fill_slices(body | (outline & near_bulk)) & outline & ~body
    return missed
