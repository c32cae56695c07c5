"""Expands and contracts regions by a margin."""

from __future__ import annotations

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from beamzero.cases.geometry.body import dilate_mask, find_bounding_box
from beamzero.cases.geometry.region import ALL_POINTS, POINT_COUNT, POINT_OFFSETS, Region, pack_points, unpack_points
from beamzero.cases.geometry.structure import Grid


def apply_margin(grid: Grid, region: Region, margin_mm: float) -> Region:
    """Return `region` expanded by `margin_mm`, or contracted if that is negative. An exact mask stays one."""
    box_margin = int(max(margin_mm, 0) / min(grid.spacing_mm)) + 1
    mask = grid.build_mask(region.voxels)
    box = find_bounding_box(mask, box_margin)
    voxels = np.ravel_multi_index(tuple(np.ogrid[box]), grid.shape)
    if region.bits is None:
        reach_mm = abs(margin_mm) + 0.25 * min(grid.spacing_mm)  # as an edge lies between centres
        distance_mm = ndimage.distance_transform_edt(mask[box] ^ (margin_mm > 0), sampling=grid.spacing_mm)
        return Region(voxels[(distance_mm <= reach_mm) == (margin_mm > 0)])
    bits = np.zeros(voxels.shape, dtype=np.uint64)
    bits[mask[box]] = region.bits
    spacing_mm = np.array(grid.spacing_mm)
    bits = (
        _dilate_points(bits, spacing_mm, margin_mm) if margin_mm > 0 else ~_dilate_points(~bits, spacing_mm, -margin_mm)
    )
    return Region.from_bits(voxels.ravel(), bits.ravel())


def _dilate_points(bits: np.ndarray, spacing_mm: np.ndarray, margin_mm: float) -> np.ndarray:
    """Return the sub-voxel points [x, y, z] within `margin_mm` of those in `bits` [x, y, z]."""
    is_full = bits == ALL_POINTS
    is_surface = (bits != 0) & dilate_mask(~is_full, (1, 1, 1))
    if not is_surface.any():
        return bits
    rows, point_indices = np.nonzero(unpack_points(bits[is_surface]))
    points_mm = (np.argwhere(is_surface)[rows] + POINT_OFFSETS[point_indices]) * spacing_mm
    tree = KDTree(points_mm, balanced_tree=False, compact_nodes=False)
    # The same point of two voxels is as far apart as their centres, which decides the voxels clear of the new surface.
    result = bits.copy()
    if is_full.any():
        result[ndimage.distance_transform_edt(~is_full, sampling=spacing_mm) <= margin_mm] = ALL_POINTS
    is_reached = ndimage.distance_transform_edt(bits == 0, sampling=spacing_mm) <= margin_mm + np.linalg.norm(
        spacing_mm
    )
    is_undecided = is_reached & (result != ALL_POINTS)
    # A ball of radius r must reach a depth h behind a surface to contain one point: π·h²·r is the volume per point.
    depth_mm = np.sqrt(spacing_mm.prod() / POINT_COUNT / (np.pi * margin_mm))
    corners_mm, reach_mm = np.argwhere(is_undecided) * spacing_mm, margin_mm + min(depth_mm, margin_mm)
    # The points of one octant of a voxel share a query. The error is of second order in their offset.
    octants = (POINT_OFFSETS > 0.5) @ [4, 2, 1]
    is_inside = np.zeros((len(corners_mm), len(octants)), dtype=bool)
    for octant in range(8):
        offsets_mm = POINT_OFFSETS[octants == octant] * spacing_mm
        nearest_mm = points_mm[tree.query(corners_mm + offsets_mm.mean(axis=0))[1]]
        is_inside[:, octants == octant] = (
            np.linalg.norm((corners_mm - nearest_mm)[:, None] + offsets_mm, axis=2) <= reach_mm
        )
    result[is_undecided] |= pack_points(is_inside)
    return result
