"""Computes the area that the polygons of one plane enclose, as spans along scan lines.

Planning systems write a hole as a polygon inside another, with no mark and in either direction. They also write
some polygons twice, and leave overlapping ones unmerged.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import coo_array

MIN_HOLE_INSIDE_FRACTION = 0.97  # of a hole's area; smoothing can push a little of it across the outer contour
MIN_COPY_FRACTION = 0.8  # of a polygon's area, which a copy of it must cover
COPY_GAP_MM = 0.15  # a ring that is thinner on average is a rounding error
MAX_COPY_VERTEX_FRACTION = 0.1  # the fraction of a copy's vertices that may differ
LINE_LENGTH_MM = 1e5  # longer than any scan line, so that lines can be laid end to end


def _find_spans(
    polygons: list[np.ndarray], bottom_mm: float, pitch_mm: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the polygon index [n], line index [n] and x bounds [n, 2] of each scan-line span inside `polygons`.

    Sorting a polygon's crossings of a line and pairing them handles keyholes too.
    """
    starts = np.concatenate(polygons)
    ends = np.concatenate([part for polygon in polygons for part in (polygon[1:], polygon[:1])])
    first, last = (np.ceil((p[:, 1] - bottom_mm) / pitch_mm - 0.5).astype(np.int64) for p in (starts, ends))
    counts = np.abs(last - first)
    side = np.repeat(np.arange(len(starts)), counts)
    lines = (np.minimum(first, last) - np.cumsum(counts) + counts)[side] + np.arange(len(side))
    start, step = starts[side], (ends - starts)[side]
    x_mm = start[:, 0] + step[:, 0] * (bottom_mm + (lines + 0.5) * pitch_mm - start[:, 1]) / step[:, 1]
    polygon_indices = np.repeat(np.arange(len(polygons)), [len(polygon) for polygon in polygons])[side]
    order = np.lexsort((x_mm, lines, polygon_indices))
    return polygon_indices[order][::2], lines[order][::2], x_mm[order].reshape(-1, 2)


def _find_overlaps(
    polygon_indices: np.ndarray, lines: np.ndarray, spans_mm: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygon indices [2, n] and the common length [n] of each overlapping pair of `spans_mm`."""
    laid_out = spans_mm + LINE_LENGTH_MM * lines[:, None]
    order = np.argsort(laid_out[:, 0])
    (starts, ends), polygon_indices = laid_out[order].T, polygon_indices[order]
    counts = np.maximum(np.searchsorted(starts, ends) - np.arange(1, len(starts) + 1), 0)
    first_index = np.repeat(np.arange(len(starts)), counts)
    second_index = first_index + 1 + np.arange(len(first_index)) - (np.cumsum(counts) - counts)[first_index]
    return polygon_indices[[first_index, second_index]], np.minimum(ends[first_index], ends[second_index]) - starts[
        second_index
    ]


def _is_copy(inner: np.ndarray, outer: np.ndarray, inner_mm2: float, outer_mm2: float) -> bool:
    """Return whether `inner`, which lies in `outer`, is a duplicate of it rather than the inside of a thin wall."""
    if inner_mm2 < MIN_COPY_FRACTION * outer_mm2:
        return False
    perimeter_mm = np.linalg.norm(outer - np.roll(outer, 1, axis=0), axis=1).sum()
    if outer_mm2 - inner_mm2 < COPY_GAP_MM * perimeter_mm:
        return True
    fewer, more = sorted((set(map(tuple, polygon.round(2).tolist())) for polygon in (inner, outer)), key=len)
    return len(fewer - more) <= max(1, MAX_COPY_VERTEX_FRACTION * len(fewer))


def _compute_weights(
    polygons: list[np.ndarray], areas_mm2: np.ndarray, shared_mm2: coo_array, is_xor: bool
) -> np.ndarray:
    """Return an integer per polygon, whose sum over the polygons at a point is positive (odd if `is_xor`) only inside.

    A hole cancels all the polygons around it, and an island in a hole brings the sum back to one.
    """
    by_size = np.argsort(-areas_mm2, kind="stable")
    ranks = np.argsort(by_size)
    enclosing: list[list[int]] = [[] for _ in polygons]
    weights = np.ones(len(polygons), dtype=np.int64)
    for first_index, second_index, area_mm2 in zip(*shared_mm2.coords, shared_mm2.data, strict=True):
        outer, inner = (
            (first_index, second_index) if ranks[first_index] < ranks[second_index] else (second_index, first_index)
        )
        if inner == outer:
            continue
        if area_mm2 >= MIN_COPY_FRACTION * areas_mm2[outer] and _is_copy(
            polygons[inner], polygons[outer], area_mm2, areas_mm2[outer]
        ):
            weights[inner] = 0
        elif area_mm2 >= MIN_HOLE_INSIDE_FRACTION * areas_mm2[inner]:
            enclosing[inner].append(outer)
    if not is_xor:
        for inner in by_size:
            total = weights[enclosing[inner]].sum()
            weights[inner] *= -total if total > 0 else 1 - total
    return weights


def find_enclosed_spans(
    polygons: list[np.ndarray], bottom_mm: float, pitch_mm: float, is_xor: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the line index i [n] and x bounds [n, 2] of the spans of y = `bottom_mm` + (i + ½)·`pitch_mm` inside
    `polygons`.

    A polygon inside another is a hole, and one inside a hole is an island. Copies count once. Polygons that
    overlap in part give their union, unless `is_xor`.
    """
    polygon_indices, lines, spans_mm = _find_spans(polygons, bottom_mm, pitch_mm)
    if len(polygons) == 1:
        return lines, spans_mm
    pairs, shared_mm = _find_overlaps(polygon_indices, lines, spans_mm)
    if not len(shared_mm):
        return lines, spans_mm
    shared_mm2 = coo_array((shared_mm * pitch_mm, tuple(np.sort(pairs, axis=0))), shape=(len(polygons),) * 2)
    shared_mm2.sum_duplicates()
    areas_mm2 = np.bincount(polygon_indices, np.diff(spans_mm)[:, 0], len(polygons)) * pitch_mm
    steps = _compute_weights(polygons, areas_mm2, shared_mm2, is_xor)[polygon_indices, None] * [1, -1]
    lines, x_mm = np.repeat(lines, 2), spans_mm.ravel()
    order = np.lexsort((x_mm, lines))
    totals = np.cumsum(steps.ravel()[order])  # each line's steps sum to zero
    is_inside = totals % 2 == 1 if is_xor else totals > 0
    crossings = order[np.diff(is_inside, prepend=False)]
    return lines[crossings][::2], x_mm[crossings].reshape(-1, 2)
