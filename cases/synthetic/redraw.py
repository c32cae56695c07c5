"""Deforms the contours on a patient's image, so that a few patients give many training tasks."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.cases.protocols.adaptation.terms import SERIAL_ORGANS
from beamzero.cases.protocols.matching import list_drawn_names
from beamzero.cases.protocols.names import unsided
from beamzero.cases.protocols.structure_roles import get_organ, get_role
from beamzero.cases.synthetic.phantom import expand_mask


@dataclass(frozen=True)
class DeformationLimits:
    """The bounds on the random deformation of a contour."""

    shift_mm: float  # along each axis
    scales: tuple[float, float]  # the range of the scale factor along each axis
    bend_mm: float


TARGET_LIMITS, ORGAN_LIMITS = DeformationLimits(25, (0.55, 1.25), 9), DeformationLimits(10, (0.7, 1.35), 5)
NERVE_LIMITS = DeformationLimits(3, (0.9, 1.15), 2)
MIRROR_PROBABILITY, CUT_PROBABILITY, GROWTH_PROBABILITY = 0.5, 0.4, 0.3  # of the targets
CUT_FRACTIONS, GROWTH_MM, NERVE_GAP_MM = (0.2, 0.6), (3.0, 8.0), (3.0, 8.0)
DEEP_MM, MIN_DEEP_CC, MAX_ATTEMPT_COUNT = 6.0, 3.0, 20  # each target keeps MIN_DEEP_CC at DEEP_MM under the skin


def redraw(case: Case, rng: np.random.Generator) -> Case:
    """Return `case` with its targets and organs shifted, scaled and warped at random within the body.

    The image and the body are unchanged, and so is the patient's `fingerprint`. Contours for which no valid deformation
    is found are unchanged too, as is a case with supplied matrices, which are valid only for the original contours.
    """
    if case.influence:
        return case
    grid, drawn = case.grid, {name: case.structures[name].voxels for name in list_drawn_names(case)}
    targets = {name: voxels for name, voxels in drawn.items() if get_role(case, name) == "target"}
    redrawn, nerves = {}, np.zeros_like(case.body)
    for name in (name for name in drawn if name not in targets and get_organ(case, name)):
        is_nerve = unsided(get_organ(case, name) or "") in SERIAL_ORGANS
        (mask,) = _deform_structures(grid, [drawn[name]], NERVE_LIMITS if is_nerve else ORGAN_LIMITS, rng)
        mask &= case.body
        if mask.any():
            redrawn[name] = mask
        if is_nerve:
            nerves |= mask
    if targets:
        redrawn |= _deform_targets(
            case, targets, case.body & ~expand_mask(nerves, rng.uniform(*NERVE_GAP_MM), grid.spacing_mm), rng
        )
    structures = dict(case.structures)
    for name, mask in redrawn.items():
        structures[name] = Structure.from_voxels(grid, np.flatnonzero(mask), structures[name].kind)
    notes = (*case.notes, "the targets and organs were redrawn at random, and are not the patient's own")
    case = replace(case, isocentre_mm=None, clinic_angles_deg=(), clinic_noncoplanar_deg=(), dicom_source=None)
    return replace(case, structures=structures, notes=notes)


def _deform_targets(
    case: Case, targets: dict[str, np.ndarray], allowed: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Return deformed masks of `targets`, flat indices by name, within the mask `allowed`; {} if every attempt fails.

    All targets get the same deformation, so that a boost stays within its lower dose level.
    """
    grid = case.grid
    widths = 2 * np.ceil(DEEP_MM / np.array(grid.spacing_mm)).astype(int) + 1
    deep = ndimage.minimum_filter(case.body, widths.tolist())
    min_counts = [min(MIN_DEEP_CC / grid.voxel_cc, len(voxels) / 4) for voxels in targets.values()]
    midline_mm = np.average(grid.compute_centres_mm(0), weights=case.body.sum(axis=(1, 2)))
    for _ in range(MAX_ATTEMPT_COUNT):
        parts = list(targets.values())
        if rng.random() < CUT_PROBABILITY:
            normal = rng.normal(size=3)
            heights = [grid.compute_points_mm(voxels) @ normal for voxels in parts]
            level = np.quantile(np.concatenate(heights), rng.uniform(*CUT_FRACTIONS))
            parts = [voxels[height >= level] for voxels, height in zip(parts, heights, strict=True)]
        masks = _deform_structures(
            grid, parts, TARGET_LIMITS, rng, midline_mm if rng.random() < MIRROR_PROBABILITY else None
        )
        if rng.random() < GROWTH_PROBABILITY:
            margin_mm = rng.uniform(*GROWTH_MM)
            masks = [expand_mask(mask, margin_mm, grid.spacing_mm) for mask in masks]
        if all(np.count_nonzero(mask & allowed & deep) >= count for mask, count in zip(masks, min_counts, strict=True)):
            return {name: mask & allowed for name, mask in zip(targets, masks, strict=True)}
    return {}


def _deform_structures(
    grid: Grid,
    parts: list[np.ndarray],
    limits: DeformationLimits,
    rng: np.random.Generator,
    mirror_mm: float | None = None,
) -> list[np.ndarray]:
    """Return a mask for each array of flat indices in `parts`, under one smooth random deformation within `limits`.

    With `mirror_mm`, the deformation includes a reflection in the plane x = `mirror_mm`.
    """
    points_mm = grid.compute_points_mm(np.concatenate(parts))
    old_mm, half_mm = (points_mm.max(axis=0) + points_mm.min(axis=0)) / 2, np.ptp(points_mm, axis=0) / 2
    new_mm = old_mm + limits.shift_mm * rng.triangular(-1, 0, 1, 3)
    scale = np.exp(rng.uniform(np.log(limits.scales[0]), np.log(limits.scales[1]), 3))
    reach_mm = scale * (half_mm + 2 * limits.bend_mm + grid.spacing_mm)
    if mirror_mm is not None:
        new_mm[0], scale[0] = 2 * mirror_mm - new_mm[0], -scale[0]
    # Apply the inverse map to each voxel of the box that the deformed structures can occupy.
    box = np.ix_(*(np.flatnonzero(np.abs(grid.compute_centres_mm(a) - new_mm[a]) <= reach_mm[a]) for a in range(3)))
    offsets_mm = [grid.compute_centres_mm(a)[box[a]] - new_mm[a] for a in range(3)]
    source = []
    for a in range(3):
        bend_mm = sum(
            rng.uniform(0, limits.bend_mm) * np.sin(offsets_mm[b] / rng.uniform(15, 50) + rng.uniform(0, 2 * np.pi))
            for b in range(3)
            if b != a
        )
        from_mm = old_mm[a] + offsets_mm[a] / scale[a] + bend_mm
        source.append(np.rint((from_mm - grid.origin_mm[a]) / grid.spacing_mm[a]).astype(int))
    # Clipping the indices extends a structure that the edge of the scan truncates.
    voxels = np.ravel_multi_index(source, grid.shape, mode="clip")
    masks = [np.zeros(grid.shape, dtype=bool) for _ in parts]
    for mask, part in zip(masks, parts, strict=True):
        mask[box] = grid.build_mask(part).reshape(-1)[voxels]
    return masks
