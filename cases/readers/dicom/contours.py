"""Turns stacks of axial polygons into structures on the dose grid."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from beamzero.cases.geometry.region import POINT_COUNT, POINT_OFFSETS, pack_points
from beamzero.cases.geometry.resample import (
    RasterisedStructure,
    build_structure,
    compute_grid_edges,
    compute_overlap_mm,
    create_empty_structure,
)
from beamzero.cases.geometry.structure import Grid, Kind
from beamzero.cases.readers.dicom.polygons import find_enclosed_spans

# [65]: entry i has the bits of the sub-voxel points whose x offset is at least i / 64.
POINTS_FROM_X = pack_points(POINT_OFFSETS[:, 0] * POINT_COUNT >= np.arange(POINT_COUNT + 1)[:, None])
SAME_PLANE_MM = 0.1
MAX_SLAB_MM = 10.0  # a wider gap between contours that are on no slices separates two parts
MAX_SPARSE_GAP_MM = 20.5  # between the contours of a structure that skips slices throughout
TAPER_AREA_RATIO = 0.8  # a cross-section below this fraction of the one before it is closing
SCANLINE_COUNT = 300  # across a structure, so that small ones are measured as well as large ones
TIP_AREA_FRACTION = 0.005  # an end contour with less than this of its neighbour's area is a point or a line
TAPER_SLAB_COUNT = 6

Slab = tuple[list[np.ndarray], float, float]  # polygons, and their lower and upper z in mm


@dataclass(frozen=True)
class Outline:
    """Polygons [points, 2] by plane."""

    planes_mm: np.ndarray  # ascending z
    polygons: list[list[np.ndarray]]
    is_xor: bool = False  # the source declares the overlap of two polygons to be outside

    @classmethod
    def from_contours(cls, contours: list[np.ndarray], is_xor: bool = False) -> Outline:
        """Group axial `contours` [points, 3], in any order, by plane."""
        planes_mm: list[float] = []
        polygons: list[dict[bytes, np.ndarray]] = []
        for contour in sorted(contours, key=lambda contour: contour[0, 2]):
            if not planes_mm or contour[0, 2] - planes_mm[-1] > SAME_PLANE_MM:
                planes_mm.append(contour[0, 2])
                polygons.append({})
            polygons[-1][contour[:, :2].tobytes()] = contour[:, :2]
        return cls(np.array(planes_mm), [list(plane.values()) for plane in polygons], is_xor)

    def compute_bounds_mm(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and the maximum (x, y) of all polygons."""
        points = np.concatenate([polygon for plane in self.polygons for polygon in plane])
        return points.min(axis=0), points.max(axis=0)


def compute_slab_bounds_mm(planes_mm: np.ndarray, slices_mm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and upper z of the slab of each of `planes_mm`, given the scan's positions `slices_mm`.

    A plane on a slice has that slice's bounds. Planes between slices, beyond them, or on every n-th slice only extend
    half way to their neighbours.
    """
    slice_mm = float(np.median(np.diff(slices_mm)))
    gaps_mm = np.diff(planes_mm)
    typical_gap_mm = float(np.median(gaps_mm)) if len(gaps_mm) else slice_mm
    typical_gap_mm = typical_gap_mm if typical_gap_mm <= MAX_SLAB_MM else slice_mm
    plane_gaps_mm = np.r_[
        typical_gap_mm, np.where(gaps_mm < 1.9 * typical_gap_mm, gaps_mm, typical_gap_mm), typical_gap_mm
    ]
    lows_mm, highs_mm = planes_mm - plane_gaps_mm[:-1] / 2, planes_mm + plane_gaps_mm[1:] / 2

    nearest = np.abs(planes_mm[:, None] - slices_mm).argmin(axis=1)
    on_slice = np.abs(planes_mm - slices_mm[nearest]) <= max(SAME_PLANE_MM, slice_mm / 10)
    scanned = on_slice | ((planes_mm > slices_mm[0]) & (planes_mm < slices_mm[-1]))
    index = nearest[on_slice]
    steps = np.diff(index)
    skips_slices = len(steps) > 2 and steps.min() == steps.max() > 1 and gaps_mm.max() <= MAX_SLAB_MM
    if on_slice[scanned].all() and steps.all() and not skips_slices:
        slice_gaps_mm = np.pad(np.diff(slices_mm), 1, mode="edge")
        lows_mm[on_slice] = slices_mm[index] - slice_gaps_mm[index] / 2
        highs_mm[on_slice] = slices_mm[index] + slice_gaps_mm[index + 1] / 2
    return lows_mm, highs_mm


def _find_skipped_gaps(
    planes_mm: np.ndarray, is_open: np.ndarray, coverages: np.ndarray, unit_mm2: float
) -> np.ndarray:
    """Return which gaps [planes - 1] marked in `is_open` are skipped slices, not the space between two parts.

    `coverages` [planes, x, y] is the area of each cell inside each plane's contours, in units of `unit_mm2`.
    """
    gaps_mm, areas = np.diff(planes_mm), coverages.sum(axis=(1, 2))
    is_sparse = len(gaps_mm) > 1 and is_open.mean() >= 0.5 and is_open.sum() > 1
    skipped = np.zeros_like(is_open)
    for below in np.flatnonzero(is_open):
        above, gap_mm = below + 1, gaps_mm[below]
        overlap, smaller = np.minimum(coverages[below], coverages[above]).sum(), min(areas[below], areas[above])
        width_mm = 2 * np.sqrt(smaller * unit_mm2 / np.pi)
        if is_sparse:
            typical_gap_mm = np.median(np.delete(gaps_mm, below)[np.delete(is_open, below)])
            widest_mm = max(MAX_SLAB_MM, min(2 * typical_gap_mm, 2 * width_mm, MAX_SPARSE_GAP_MM))
            skipped[below] = gap_mm <= widest_mm + SAME_PLANE_MM and overlap > 0.2 * smaller
        else:
            closes_below = below > 0 and areas[below] < TAPER_AREA_RATIO * areas[below - 1]
            closes_above = above < len(gaps_mm) and areas[above] < TAPER_AREA_RATIO * areas[above + 1]
            is_near = gap_mm <= min(MAX_SLAB_MM, width_mm) + SAME_PLANE_MM
            skipped[below] = is_near and overlap > 0.6 * smaller and not (closes_below and closes_above)
    return skipped


def _build_tapered_end(outline: Outline, tip: int, step: int) -> Iterator[Slab]:
    """Yield thin slabs between the end plane `tip` and its neighbour `tip + step`.

    An end contour with no area marks where the surface closes, half a slice beyond the neighbour's slab. The
    neighbour's polygons shrink towards it, at a rate between a cone's and a sphere's that the third plane determines.
    """
    planes = [tip, tip + step, tip + 2 * step]
    bounds_mm = np.array([np.quantile(np.concatenate(outline.polygons[plane]), [0, 1], axis=0) for plane in planes])
    centres_mm, widths_mm = bounds_mm.mean(axis=1), np.ptp(bounds_mm, axis=1)
    tip_mm, base_mm, next_mm = outline.planes_mm[planes]
    growths_mm = np.maximum(widths_mm[1:] - widths_mm[0], 1e-6)
    exponents = np.clip(np.log(growths_mm[1] / growths_mm[0]) / np.log((next_mm - tip_mm) / (base_mm - tip_mm)), 0.5, 1)
    for start, stop in pairwise(np.linspace(0, 1, TAPER_SLAB_COUNT + 1)):
        progress = (stop ** (exponents + 1) - start ** (exponents + 1)) / (exponents + 1) / (stop - start)
        centre_mm, width_mm = (ends[0] + progress * (ends[1] - ends[0]) for ends in (centres_mm, widths_mm))
        polygons = [
            centre_mm + (polygon - centres_mm[1]) * width_mm / widths_mm[1] for polygon in outline.polygons[tip + step]
        ]
        low_mm, high_mm = sorted(tip_mm + (base_mm - tip_mm) * np.array([start, stop]))
        yield polygons, low_mm, high_mm


def _compute_row_coverage(rows: np.ndarray, spans: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the length of `spans` [n, 2] within each cell [x, y], in voxel widths. `rows` [n] are their y indices."""
    cells = np.floor(spans).astype(np.int64)
    offsets = spans - cells
    index = (cells * shape[1] + rows[:, None]).ravel()
    sign, size = np.array([1.0, -1.0]), (shape[0] + 2) * shape[1]
    steps = np.bincount(index, ((1 - offsets) * sign).ravel(), size)
    steps = steps + np.bincount(index + shape[1], (offsets * sign).ravel(), size)
    coverage = np.cumsum(steps.reshape(-1, shape[1])[: shape[0]], axis=0)
    return np.where(coverage > 1e-9, coverage, 0)


def _rasterise_spans(rows: np.ndarray, line_bits: np.ndarray, spans: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the sub-voxel points of each cell [x, y] inside disjoint `spans` [n, 2], which are in voxel widths.

    `rows` [n] has each span's y index, and `line_bits` [n] the points that its scan line decides.
    """
    cells, offsets = np.divmod(np.rint(spans * POINT_COUNT).astype(np.int64), POINT_COUNT)
    indices, bits = (cells * shape[1] + rows[:, None]).ravel(), POINTS_FROM_X[offsets]
    toggles = np.zeros((shape[0] + 2) * shape[1], dtype=np.uint64)  # each end of a span toggles all points beyond it
    np.bitwise_xor.at(toggles, indices, (line_bits[:, None] & bits).ravel())
    np.bitwise_xor.at(toggles, indices + shape[1], (line_bits[:, None] & ~bits).ravel())
    return np.bitwise_xor.accumulate(toggles.reshape(-1, shape[1])[: shape[0]], axis=0)


def _stack_planes(plane_bits: list[np.ndarray], lows: np.ndarray, highs: np.ndarray, layer_count: int) -> np.ndarray:
    """Return the sub-voxel points [x, y, layer_count] in slabs whose z bounds [planes] are in voxel widths."""
    bits = np.zeros((layer_count, *plane_bits[0].shape), dtype=np.uint64)
    for plane, low, high in zip(plane_bits, lows, highs, strict=True):
        for layer in range(max(int(low), 0), min(int(high) + 1, layer_count)):
            heights = layer + POINT_OFFSETS[:, 2]
            bits[layer] |= plane & pack_points((heights >= low) & (heights < high))
    return np.moveaxis(bits, 0, 2)


def rasterise_outline(
    outline: Outline, slices_mm: np.ndarray, grid: Grid, kind: Kind = None
) -> tuple[RasterisedStructure, bool]:
    """Return the structure that `outline` encloses on `grid`, and whether skipped slices were filled in.

    `slices_mm` are the scan's slice positions. Volume and centroid are computed from the polygons, not from voxels.
    """
    if not outline.polygons:
        return RasterisedStructure(create_empty_structure(kind)), False
    x_edges, y_edges, z_edges = compute_grid_edges(grid)
    dx, dy, dz = grid.spacing_mm
    low_mm, high_mm = outline.compute_bounds_mm()
    lines_per_row = int(np.clip(SCANLINE_COUNT * dy / max(high_mm[1] - low_mm[1], 0.1), 6, 1000))
    pitch_mm = dy / lines_per_row
    first = np.clip(np.floor((low_mm - (x_edges[0], y_edges[0])) / (dx, dy)), 0, np.add(grid.shape[:2], -1))
    last = np.clip(np.floor((high_mm - (x_edges[0], y_edges[0])) / (dx, dy)), 0, np.add(grid.shape[:2], -1))
    x0, y0 = map(int, first)
    nx, ny = map(int, last - first + 1)

    # Each sub-voxel point is decided by the scan line nearest to it.
    line_bits = pack_points((POINT_OFFSETS[:, 1] * lines_per_row).astype(int) == np.arange(lines_per_row)[:, None])
    coverages, plane_bits, sums = [], [], []

    def rasterise_plane(polygons: list[np.ndarray]) -> None:
        lines, spans_mm = find_enclosed_spans(polygons, y_edges[y0], pitch_mm, outline.is_xor)
        drawn_mm = np.diff(spans_mm).sum()
        on_grid = (lines >= 0) & (lines < ny * lines_per_row)
        lines, spans_mm = lines[on_grid], np.clip(spans_mm[on_grid], x_edges[x0], x_edges[x0 + nx])
        lengths_mm, y_mm = np.diff(spans_mm)[:, 0], y_edges[y0] + (lines + 0.5) * pitch_mm
        sums.append([drawn_mm, lengths_mm.sum(), lengths_mm @ spans_mm.mean(axis=1), lengths_mm @ y_mm])
        rows, spans = lines // lines_per_row, (spans_mm - x_edges[x0]) / dx
        coverages.append(_compute_row_coverage(rows, spans, (nx, ny)))
        plane_bits.append(_rasterise_spans(rows, line_bits[lines % lines_per_row], spans, (nx, ny)))

    for polygons in outline.polygons:
        rasterise_plane(polygons)
    planes_mm = outline.planes_mm
    lows_mm, highs_mm = compute_slab_bounds_mm(planes_mm, slices_mm)
    is_open = lows_mm[1:] - highs_mm[:-1] > SAME_PLANE_MM
    skipped = _find_skipped_gaps(planes_mm, is_open, np.array(coverages, dtype=np.float32), dx * dy / lines_per_row)
    highs_mm[:-1][skipped] = lows_mm[1:][skipped] = (planes_mm[:-1] + planes_mm[1:])[skipped] / 2
    is_filled = bool(skipped.any() or (highs_mm - lows_mm).min() > 1.5 * np.diff(slices_mm).max())
    is_joined = ~is_open | skipped
    end_slabs: list[Slab] = []
    for tip, step, inner_bounds_mm in ((0, 1, lows_mm), (-1, -1, highs_mm)) if len(planes_mm) > 3 else ():
        is_tip = sums[tip][0] < TIP_AREA_FRACTION * sums[tip + step][0]
        if is_tip and is_joined[::step][:2].all() and sums[tip + step][0] < sums[tip + 2 * step][0]:
            lows_mm[tip] = highs_mm[tip] = planes_mm[tip]
            inner_bounds_mm[tip + step] = planes_mm[tip + step]
            end_slabs += _build_tapered_end(outline, tip, step)
    for polygons, slab_low_mm, slab_high_mm in end_slabs:
        rasterise_plane(polygons)
        lows_mm, highs_mm = np.append(lows_mm, slab_low_mm), np.append(highs_mm, slab_high_mm)
    drawn_mm2, areas_mm2, x_moments, y_moments = np.transpose(sums) * pitch_mm
    drawn_mm3 = float(drawn_mm2 @ (highs_mm - lows_mm))
    lows_mm, highs_mm = np.clip([lows_mm, highs_mm], z_edges[0], z_edges[-1])
    heights_mm = highs_mm - lows_mm
    volume_mm3 = float(areas_mm2 @ heights_mm)
    if volume_mm3 < 1e-3:
        return RasterisedStructure(create_empty_structure(kind), drawn_mm3 / 1000), False
    moments = np.array([x_moments, y_moments, areas_mm2 * (lows_mm + highs_mm) / 2]) @ heights_mm
    along_z = compute_overlap_mm(z_edges, lows_mm, highs_mm) / (dz * lines_per_row)
    z0, z1 = np.flatnonzero(along_z.any(axis=1))[[0, -1]]
    filled = np.tensordot(np.array(coverages, dtype=np.float32), along_z[z0 : z1 + 1], axes=(0, 1))
    bits = _stack_planes(plane_bits, (lows_mm - z_edges[z0]) / dz, (highs_mm - z_edges[z0]) / dz, z1 + 1 - z0)
    structure = build_structure(grid, (x0, y0, z0), filled, bits, volume_mm3, moments, kind)
    return RasterisedStructure(structure, (drawn_mm3 - volume_mm3) / 1000), is_filled
