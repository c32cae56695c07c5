"""Chooses the dose grid, and moves images and masks onto it by exact box averaging."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from scipy.sparse import csr_array

from beamzero.cases.geometry.body import find_bounding_box
from beamzero.cases.geometry.region import ALL_POINTS, POINT_OFFSETS, Region, pack_points
from beamzero.cases.geometry.structure import Grid, Kind, Point, Structure
from beamzero.errors import InputError

Edges = tuple[np.ndarray, ...]  # the ascending cell boundaries in mm along x, y and z; may be uneven

DOSE_SPACING_MM = 3.0
NATIVE_SPACING_RANGE_MM = (2.45, 5.05)  # an axis with even cells of this size is not resampled
MIN_NATIVE_VOXEL_MM3 = 15.0
EVEN_MM = 0.02  # positions are often written to two decimals
AIR_HU = -1000
METAL_HU = 2900
METAL_FRACTION = 0.25
PARTIAL_TOLERANCE = 0.005  # a voxel's fraction this close to 0 or 1 is rounding in the file's geometry

MAX_IMAGE_VOXELS = 500_000_000
MAX_DOSE_VOXELS = 40_000_000
MAX_EXTENT_MM = 2500.0
MAX_STRUCTURES = 500


def check_size(label: str, shape: Sequence[int], limit: int = MAX_IMAGE_VOXELS) -> None:
    if prod(map(int, shape)) > limit:
        size = "×".join(map(str, shape))
        raise InputError(f"{label} has {size} voxels, over the limit of {limit // 10**6} million; crop it")


def check_structure_count(count: int) -> None:
    if count > MAX_STRUCTURES:
        raise InputError(f"there are {count} structures, over the limit of {MAX_STRUCTURES}")


def compute_cell_edges(centres_mm: np.ndarray) -> np.ndarray:
    """Return the boundaries half way between two or more ascending `centres_mm`. End cells are one gap wide."""
    gaps_mm = np.diff(centres_mm)
    middles_mm = (centres_mm[:-1] + centres_mm[1:]) / 2
    return np.r_[centres_mm[0] - gaps_mm[0] / 2, middles_mm, centres_mm[-1] + gaps_mm[-1] / 2]


def compute_grid_edges(grid: Grid) -> Edges:
    axes = zip(grid.shape, grid.spacing_mm, grid.origin_mm, strict=True)
    return tuple(origin + spacing * (np.arange(count + 1) - 0.5) for count, spacing, origin in axes)


def is_evenly_spaced(edges_mm: np.ndarray) -> bool:
    return bool(np.ptp(np.diff(edges_mm)) <= EVEN_MM)


def to_point(values: Iterable[float]) -> Point:
    x, y, z = map(float, values)
    return x, y, z


def build_covering_grid(edges: Edges, shape: Sequence[int] | None = None) -> Grid:
    """Return the grid of `shape` that exactly covers `edges`; by default, with one voxel per cell."""
    nx, ny, nz = shape or [len(axis) - 1 for axis in edges]
    check_size("the dose grid", (nx, ny, nz), MAX_DOSE_VOXELS)
    spacing_mm = np.array([np.ptp(axis) for axis in edges]) / (nx, ny, nz)
    origin_mm = np.array([axis[0] for axis in edges]) + spacing_mm / 2
    return Grid((nx, ny, nz), to_point(spacing_mm.round(9)), to_point(origin_mm.round(9)))


def choose_dose_grid(edges: Edges) -> Grid:
    """Return the grid of `edges` if it is regular and coarse enough, or else a grid of about 3 mm that covers it."""
    extents_mm = [float(np.ptp(axis)) for axis in edges]
    if not all(1 <= extent <= MAX_EXTENT_MM for extent in extents_mm):
        size = "×".join(f"{extent:.4g}" for extent in extents_mm)
        raise InputError(f"it spans {size} mm, and each side must be 1 to {MAX_EXTENT_MM:.0f} mm; check units")
    cells_mm = [extent / (len(axis) - 1) for extent, axis in zip(extents_mm, edges, strict=True)]
    if all(map(is_evenly_spaced, edges)) and prod(cells_mm) >= MIN_NATIVE_VOXEL_MM3 - 1e-6:
        return build_covering_grid(edges)
    shape = []
    for axis, extent, cell in zip(edges, extents_mm, cells_mm, strict=True):
        is_unchanged = is_evenly_spaced(axis) and NATIVE_SPACING_RANGE_MM[0] <= cell <= NATIVE_SPACING_RANGE_MM[1]
        shape.append(len(axis) - 1 if is_unchanged else max(1, round(extent / DOSE_SPACING_MM)))
    return build_covering_grid(edges, shape)


def compute_overlap_mm(edges_mm: np.ndarray, lows_mm: np.ndarray, highs_mm: np.ndarray) -> np.ndarray:
    """Return the overlap [cells, intervals] of each cell of `edges_mm` with each interval `lows_mm` to `highs_mm`."""
    overlaps = np.minimum(edges_mm[1:, None], highs_mm) - np.maximum(edges_mm[:-1, None], lows_mm)
    return np.where(overlaps > 1e-6, overlaps, 0).astype(np.float32)


def _build_mean_weights(edges: Edges, grid: Grid) -> list[csr_array]:
    """Return averaging weights [voxels, cells] per axis. A voxel outside the image takes the nearest cell."""
    matrices = []
    for source, target in zip(edges, compute_grid_edges(grid), strict=True):
        extended_edges = np.r_[min(source[0], target[0]), source[1:-1], max(source[-1], target[-1])]
        overlaps = compute_overlap_mm(target, extended_edges[:-1], extended_edges[1:])
        matrices.append(csr_array(overlaps / overlaps.sum(axis=1, keepdims=True)))
    return matrices


def _resample_plane(along_x: csr_array, plane: np.ndarray, along_y: csr_array) -> np.ndarray:
    """Return `along_x @ plane @ along_y.T` without the sparse transposes that SciPy would build for every slice."""
    return (along_y @ (along_x @ plane.astype(np.float32, order="C", copy=False)).T).T


def _stack_mean(planes: list[np.ndarray], along_z: csr_array, grid: Grid) -> np.ndarray:
    mean = along_z @ np.reshape(planes, (len(planes), -1))
    return np.ascontiguousarray(mean.T).reshape(grid.shape)


def average_slices(slices: Iterable[np.ndarray], edges: Edges, grid: Grid) -> np.ndarray:
    """Return the mean in each voxel of `grid` of the [x, y] `slices`, which have cell `edges` and ascending z."""
    along_x, along_y, along_z = _build_mean_weights(edges, grid)
    return _stack_mean([_resample_plane(along_x, plane, along_y) for plane in slices], along_z, grid)


def average_ct(slices: Iterable[np.ndarray], edges: Edges, grid: Grid) -> np.ndarray:
    """Average CT `slices` onto `grid` as int16 HU.

    Padding counts as air, and a voxel that is a quarter metal stays metal.
    """
    along_x, along_y, along_z = _build_mean_weights(edges, grid)
    no_metal = np.zeros(grid.shape[:2], dtype=np.float32)
    planes, metal = [], []
    for plane in slices:
        hu = np.fmin(np.fmax(plane, AIR_HU, dtype=np.float32), np.iinfo(np.int16).max)
        planes.append(_resample_plane(along_x, hu, along_y))
        dense = hu >= METAL_HU
        metal.append(_resample_plane(along_x, dense, along_y) if dense.any() else no_metal)
    mean = _stack_mean(planes, along_z, grid)
    is_metal = _stack_mean(metal, along_z, grid) >= METAL_FRACTION
    mean[is_metal] = np.maximum(mean[is_metal], METAL_HU)
    return np.rint(mean).astype(np.int16)


def create_empty_structure(kind: Kind = None) -> Structure:
    return Structure(np.zeros(0, dtype=np.int64), 0.0, None, kind)


def _select_fullest_voxels(filled: np.ndarray, corner: Sequence[int], grid: Grid) -> np.ndarray:
    """Return the flat indices of the voxels that represent a region, given their fractions `filled` in a box at
    `corner`.

    The threshold preserves the volume. A threshold of one half would lose thin and small structures.
    """
    filled = filled.round(5) if filled.max() > 1e-3 else filled
    fractions = np.sort(filled[filled > 0])[::-1]
    count = max(1, round(float(fractions.sum(dtype=np.float64))))
    threshold = fractions[min(count, len(fractions)) - 1]
    above, with_ties = np.count_nonzero(fractions > threshold), np.count_nonzero(fractions >= threshold)
    chosen = filled > threshold if above and count - above < with_ties - count else filled >= threshold
    index = tuple(axis + start for axis, start in zip(np.nonzero(chosen), corner, strict=True))
    return np.ravel_multi_index(index, grid.shape)


def build_structure(
    grid: Grid,
    corner: Sequence[int],
    filled: np.ndarray,
    bits: np.ndarray | None,
    volume_mm3: float,
    moments_mm4: np.ndarray,
    kind: Kind,
) -> Structure:
    """Build a structure from a box of `grid` that starts at the voxel index `corner`.

    `filled` [x, y, z] has each voxel's fraction inside it, and `bits` [x, y, z] its sub-voxel points, or is None for
    an exact mask. `moments_mm4` [3] are the first moments of its volume.
    """
    voxels, region = _select_fullest_voxels(filled, corner, grid), None
    if bits is not None:
        index = np.nonzero(bits)
        region = Region(np.ravel_multi_index(tuple(np.add(index, np.array(corner)[:, None])), grid.shape), bits[index])
        if not len(region.voxels):  # it lies between the points, so one point represents it
            region = Region(voxels[:1], np.ones(1, dtype=np.uint64))
    return Structure(voxels, volume_mm3 / 1000, to_point(moments_mm4 / volume_mm3), kind, region)


def _sample_mask(mask: np.ndarray, edges: Edges, voxel_edges: Edges, filled: np.ndarray) -> np.ndarray | None:
    """Return the sub-voxel points [x, y, z] inside `mask`, or None if every voxel of `filled` is full or empty."""
    index = np.nonzero((filled > PARTIAL_TOLERANCE) & (filled < 1 - PARTIAL_TOLERANCE))
    if not len(index[0]) and filled.max() > 0.5:
        return None
    cells = []
    for source, target, offsets, voxels in zip(edges, voxel_edges, POINT_OFFSETS.T, index, strict=True):
        points_mm = target[:-1, None] + np.diff(target)[:, None] * offsets
        cells.append(np.searchsorted(source, points_mm).astype(np.int32)[voxels])
    bits = np.where(filled > 0.5, ALL_POINTS, np.uint64(0))
    bits[index] = pack_points(np.pad(mask, 1)[tuple(cells)])
    return bits


@dataclass(frozen=True)
class RasterisedStructure:
    """A structure on the dose grid, and the volume of it that lies outside the grid and is discarded."""

    structure: Structure
    outside_grid_cc: float = 0.0


def rasterise_mask(mask: np.ndarray, edges: Edges, grid: Grid, kind: Kind = None) -> RasterisedStructure:
    """Resample the boolean `mask` [x, y, z], whose cells have `edges`, to a structure on `grid`."""
    if not mask.any():
        return RasterisedStructure(create_empty_structure(kind))
    box = find_bounding_box(mask)
    mask = mask[box]
    edges = tuple(axis[cut.start : cut.stop + 1] for axis, cut in zip(edges, box, strict=True))
    voxel_edges = compute_grid_edges(grid)
    inside = [np.clip(axis, limits[0], limits[-1]) for axis, limits in zip(edges, voxel_edges, strict=True)]
    overlaps = [compute_overlap_mm(v, axis[:-1], axis[1:]) for v, axis in zip(voxel_edges, edges, strict=True)]
    reached = [np.flatnonzero(matrix.any(axis=1)) for matrix in overlaps]
    along_x, along_y, along_z = (csr_array(m[rows]) for m, rows in zip(overlaps, reached, strict=True))

    # Per axis [3, cells]: a cell's whole width, its width on the grid, and that width times its centre.
    mx, my, mz = (
        np.stack([np.diff(axis), np.diff(cut), np.diff(cut**2) / 2]) for axis, cut in zip(edges, inside, strict=True)
    )
    planes, plane_moments = [], []
    for plane in np.moveaxis(mask, 2, 0):
        planes.append(_resample_plane(along_x, plane, along_y).ravel())
        plane_moments.append(mx @ plane @ my.T)
    moments = np.einsum("zij,kz->ijk", plane_moments, mz)
    drawn_mm3, volume_mm3 = float(moments[0, 0, 0]), float(moments[1, 1, 1])
    filled = (along_z @ np.array(planes)).T.reshape([len(rows) for rows in reached]) / (1000 * grid.voxel_cc)
    if not filled.any():
        return RasterisedStructure(create_empty_structure(kind), drawn_mm3 / 1000)
    box_edges = tuple(axis[rows[0] : rows[-1] + 2] for axis, rows in zip(voxel_edges, reached, strict=True))
    corner, bits = [rows[0] for rows in reached], _sample_mask(mask, edges, box_edges, filled)
    moments_mm4 = np.array([moments[2, 1, 1], moments[1, 2, 1], moments[1, 1, 2]])
    structure = build_structure(grid, corner, filled, bits, volume_mm3, moments_mm4, kind)
    return RasterisedStructure(structure, (drawn_mm3 - volume_mm3) / 1000)
