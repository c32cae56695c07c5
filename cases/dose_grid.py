"""Chooses a dose grid that resolves a case's smallest target."""

from __future__ import annotations

from dataclasses import replace
from math import ceil
from typing import Any

import numpy as np
from scipy import ndimage

from beamzero.cases.case import Case
from beamzero.cases.geometry.body import find_bounding_box
from beamzero.cases.geometry.region import Region, merge_regions
from beamzero.cases.geometry.resample import (
    MAX_DOSE_VOXELS,
    average_ct,
    average_slices,
    compute_grid_edges,
    rasterise_mask,
    to_point,
)
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.protocols.structure_roles import get_role
from beamzero.errors import InputError

AUTOMATIC_SPACINGS_MM = (1.0, 1.25, 1.5, 1.75, 2.0, 2.25, 2.5)
VOXELS_PER_DIAMETER = 10  # of the sphere with the smallest lesion's volume
MAX_REFINED_DIAMETER_MM, MAX_REFINED_SPACING_MM = 30.0, 2.0  # larger lesions keep the reader's grid
MAX_REFINED_CC = 60.0  # of all targets; a plan with more is conventional, and keeps the reader's grid
MAX_TARGET_VOXELS, MAX_BODY_VOXELS = 12_000, 2_250_000  # of an automatic grid; they bound time and memory
TARGET_COST = 0.02  # of each target's distance map, relative to all else that is stored per voxel
MIN_LESION_FRACTION = 0.01  # of a structure: a smaller island of it is a contouring artefact
AIR_MARGIN_MM = 9.0


def find_named_targets(case: Case) -> list[Region]:
    """Return the regions that the case names or declares as targets, or that its plan prescribes to."""
    prescribed = {dose.structure for dose in case.plan_doses}
    return [s.region for name, s in case.structures.items() if name in prescribed or get_role(case, name) == "target"]


def choose_spacing_mm(case: Case, targets: list[Region]) -> float | None:
    """Return the spacing that suits the `targets` of `case`, or None if its own grid does.

    A lesion is a connected component of their union, so a target inside a larger one does not count. Targets that are
    exact masks keep their grid, as the source has no finer detail.
    """
    regions = [region for region in targets if region.size]
    union = merge_regions(regions)
    if union.bits is None or case.influence:
        return None
    mask = case.grid.build_mask(union.voxels)
    box = find_bounding_box(mask)
    labels = ndimage.label(mask[box])[0][mask[box]]
    sizes = np.bincount(labels, union.fractions)
    smallest_size = union.size
    for region in regions:
        region_sizes = np.bincount(labels[np.searchsorted(union.voxels, region.voxels)], region.fractions, len(sizes))
        smallest_size = sizes[region_sizes >= MIN_LESION_FRACTION * region_sizes.max()].min(initial=smallest_size)
    voxel_mm3 = 1000 * case.grid.voxel_cc
    diameter_mm = np.cbrt(6 / np.pi * smallest_size * voxel_mm3)
    body_cost = np.count_nonzero(case.body) * (1 + TARGET_COST * len(regions))
    voxel_ratio = max(union.size / MAX_TARGET_VOXELS, body_cost / MAX_BODY_VOXELS)
    min_spacing_mm = np.cbrt(voxel_ratio * voxel_mm3)
    allowed_mm = [spacing_mm for spacing_mm in AUTOMATIC_SPACINGS_MM if spacing_mm >= min_spacing_mm]
    if diameter_mm > MAX_REFINED_DIAMETER_MM or union.size * case.grid.voxel_cc > MAX_REFINED_CC or not allowed_mm:
        return None
    needed_mm = min(diameter_mm / VOXELS_PER_DIAMETER, MAX_REFINED_SPACING_MM)
    spacing_mm = max((s for s in allowed_mm if s <= needed_mm), default=allowed_mm[0])
    return spacing_mm if spacing_mm < max(case.grid.spacing_mm) - 1e-6 else None


def build_grid(case: Case, spacing_mm: float) -> Grid:
    """Return a grid of cubes of `spacing_mm` over the body and structures of `case`, within its own grid."""
    is_occupied = case.body.copy()
    for structure in case.structures.values():
        is_occupied.reshape(-1)[structure.region.voxels] = True
    box = find_bounding_box(is_occupied, ceil(max(AIR_MARGIN_MM, 2 * spacing_mm) / min(case.grid.spacing_mm)))
    bounds_mm = np.array(
        [
            edges[axis_slice.start : axis_slice.stop + 1][[0, -1]]
            for edges, axis_slice in zip(compute_grid_edges(case.grid), box, strict=True)
        ]
    )
    counts = np.maximum(np.ceil(np.ptp(bounds_mm, axis=1) / spacing_mm - 1e-6), 1).astype(int)
    if counts.prod() > MAX_DOSE_VOXELS:
        raise InputError(
            f"dose_grid_mm={spacing_mm:g} gives {counts.prod():,} voxels; the limit is {MAX_DOSE_VOXELS:,}"
        )
    origin_mm = bounds_mm.mean(axis=1) - (counts - 1) / 2 * spacing_mm
    x_count, y_count, z_count = counts.tolist()
    return Grid((x_count, y_count, z_count), to_point([spacing_mm] * 3), to_point(origin_mm.round(9)))


def resample_case(case: Case, grid: Grid) -> Case:
    """Return a case whose source has no finer detail than its own grid, resampled onto `grid`."""
    edges = compute_grid_edges(case.grid)
    volumes: dict[str, Any] = {}
    for field, function in (
        ("hu", average_ct),
        ("density", average_slices),
        ("body", average_slices),
        ("bolus", average_slices),
    ):
        if (volume := getattr(case, field)) is not None:
            means = function(np.moveaxis(volume, 2, 0), edges, grid)
            volumes[field] = means >= 0.5 if volume.dtype == bool else means
    if case.density_override is not None:
        nearest = [
            np.searchsorted(axis_edges[1:-1], grid.compute_centres_mm(axis)) for axis, axis_edges in enumerate(edges)
        ]
        volumes["density_override"] = np.where(volumes["body"], case.density_override[np.ix_(*nearest)], np.nan)
    structures = {
        name: rasterise_mask(case.grid.build_mask(structure.voxels), edges, grid, structure.kind).structure
        for name, structure in case.structures.items()
    }
    return replace(case, grid=grid, structures=structures, **volumes)
