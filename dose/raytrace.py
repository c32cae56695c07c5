"""Computes beam's-eye coordinates, radiological depth, and the fractions of dose that low density displaces."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numba import njit

from beamzero.cases.geometry.body import find_bounding_box
from beamzero.cases.geometry.structure import Grid
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.kernels.lanes import LANES, load, multiply_add, zeros
from beamzero.dose.kernels.quads import (
    QUAD,
    gather_quads,
    interpolate_quad,
    lerp,
    repeat,
    select_above,
    split,
    store_quads,
)
from beamzero.dose.low_density import DENSITY_STEP, Transport, compute_step_matrices

SKIN_MM = 3.0  # of water that a ray must have crossed before low density counts: the air before it is no cavity
MIN_FRACTION = 1e-12  # a smaller fraction is set to zero, as arithmetic on denormal numbers is slow
PAD = 2  # voxels of air round the volume. Samples beyond it are clipped to it, so none needs a bounds check.
MAX_STEP = 2**30  # stands for infinity, in steps from the source
NO_STEPS = np.zeros((0, 3, QUAD), dtype=np.float32)

# Numba widens float32 to float64 where it meets a plain number, and checks signed indices for negative ones.
f32: Any = np.float32
u32: Any = np.uint32
kernel = njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract", "nnan", "ninf", "nsz"})

Run = tuple[float, float, float]  # a step along a ray, in voxels


@dataclass(frozen=True)
class BeamView:
    """Points in a beam's-eye view, each field [points]. Lateral positions are in the isocentre plane."""

    across_mm: np.ndarray  # along the first row of `BeamFrame.view_axes`
    up_mm: np.ndarray  # along the second
    magnification: np.ndarray  # source-axis distance over the point's distance along the axis
    depth_mm: np.ndarray  # integral of the volume from the source to the point
    fractions: np.ndarray  # [3, points]: halo, far and lost, as in `low_density`; zero without a transport


class RayTracer:
    """Integrates a volume along divergent rays from a source in any direction.

    The volume lies on `grid` and is zero beyond it. The source is `sad_mm` from the isocentre.
    """

    def __init__(self, volume: np.ndarray, grid: Grid, isocentre_mm: np.ndarray, sad_mm: float) -> None:
        filled = volume != 0
        box = find_bounding_box(filled) if filled.any() else (slice(0, 1),) * 3
        # Each voxel is stored with its neighbour along y, so that a quad holds one face of a cell.
        self._volume = np.zeros((*(side + 2 * PAD for side in volume[box].shape), 2), dtype=np.float32)
        self._volume[PAD:-PAD, PAD:-PAD, PAD:-PAD, 0] = volume[box]
        self._volume[PAD:-PAD, PAD - 1 : -PAD - 1, PAD:-PAD, 1] = volume[box]
        self._spacing = np.array(grid.spacing_mm)
        self._origin = grid.origin_mm + self._spacing * [part.start - PAD for part in box] - isocentre_mm
        self._sad_mm = float(sad_mm)

    def trace_view(
        self, frame: BeamFrame, points_mm: np.ndarray, step_mm: float, transport: Transport | None = None
    ) -> BeamView:
        """Return the beam's-eye view from `frame` of the float32 `points_mm` [3, n], relative to the isocentre.

        The volume is accumulated on a fan of rays, and interpolated. Rays and samples are `step_mm` apart. The fan
        is anchored to the beam's axis, so a point's depth does not depend on the other points.
        """
        step_mm, steps = float(step_mm), compute_step_matrices(transport, step_mm) if transport else NO_STEPS
        projected = project_points(frame.view_axes, self._sad_mm, points_mm)
        cells, offsets, lowest, first, last = _find_fan_extent(projected, self._sad_mm, step_mm)
        strides = frame.view_axes * (step_mm / self._spacing)
        lines, counts = _build_fan(
            self._volume, self._get_source(frame), strides, self._sad_mm, step_mm, lowest, first, last
        )
        samples, starts = _trace_rays(self._volume, steps, lines, counts)
        traced = _interpolate_samples(samples, starts.reshape(first.shape) - LANES * first, cells, offsets)
        return BeamView(projected[0], projected[1], projected[2], traced[0], traced[1:])

    def trace_paths_mm(self, frame: BeamFrame, points_mm: np.ndarray, step_mm: float) -> np.ndarray:
        """Return the integral [n] along the ray to each of `points_mm` [3, n].

        For a few scattered points this is faster than a fan of rays.
        """
        rays_mm = np.ascontiguousarray(points_mm.T - self._sad_mm * frame.direction)
        lines, counts = _build_segments(self._volume, self._get_source(frame), rays_mm, self._spacing, float(step_mm))
        samples, starts = _trace_rays(self._volume, NO_STEPS, lines, counts)
        return samples[starts + LANES * (counts - 1), 0]

    def _get_source(self, frame: BeamFrame) -> np.ndarray:
        """Return the source position of `frame`, in voxels of the volume."""
        return (self._sad_mm * frame.direction - self._origin) / self._spacing


def load_probe_kernel() -> None:
    """Call one kernel, so that a command that delegates to other processes detects whether they must compile."""
    project_points(np.eye(3), 1.0, np.zeros((3, 1), dtype=np.float32))


@kernel
def project_points(axes: np.ndarray, sad_mm: float, points_mm: np.ndarray) -> np.ndarray:
    """Return `points_mm` [3, n] in the view `axes`: across and up in the isocentre plane, and the magnification."""
    across_x, across_y, across_z = f32(axes[0, 0]), f32(axes[0, 1]), f32(axes[0, 2])
    up_x, up_y, up_z = f32(axes[1, 0]), f32(axes[1, 1]), f32(axes[1, 2])
    source_x, source_y, source_z = f32(axes[2, 0]), f32(axes[2, 1]), f32(axes[2, 2])
    projected = np.empty((3, points_mm.shape[1]), dtype=np.float32)
    for p in range(points_mm.shape[1]):
        x, y, z = points_mm[0, p], points_mm[1, p], points_mm[2, p]
        magnification = f32(sad_mm) / (f32(sad_mm) - (x * source_x + y * source_y + z * source_z))
        projected[0, p] = (x * across_x + y * across_y + z * across_z) * magnification
        projected[1, p] = (x * up_x + y * up_y + z * up_z) * magnification
        projected[2, p] = magnification
    return projected


@kernel
def _find_fan_extent(
    projected: np.ndarray, sad_mm: float, step_mm: float
) -> tuple[np.ndarray, np.ndarray, tuple[int, int], np.ndarray, np.ndarray]:
    """Return the part of the fan that the projected points `projected` need.

    Sample k of a ray lies k steps from the source along the axis.

    Returns each point's cell [ray and sample, points] and its offset in that cell [3, points]; the first ray's steps
    from the axis, across and up; and the first and the last sample that each ray [across, up] must have.
    """
    count, per_mm = projected.shape[1], f32(1 / step_mm)
    cells, offsets = np.empty((3, count), dtype=np.int32), np.empty((3, count), dtype=np.float32)
    lowest, highest = np.empty(3, dtype=np.int32), np.empty(3, dtype=np.int32)
    for axis in range(3):
        low, high = np.int32(MAX_STEP), np.int32(-MAX_STEP)
        for p in range(count):
            position = (f32(sad_mm) / projected[axis, p] if axis == 2 else projected[axis, p]) * per_mm
            cell = np.int32(np.floor(position))
            cells[axis, p], offsets[axis, p], low, high = cell, position - f32(cell), min(low, cell), max(high, cell)
        lowest[axis], highest[axis] = low, high
    left, bottom = lowest[0], lowest[1]
    width, height = highest[0] - left + 2, highest[1] - bottom + 2
    first, last = np.empty(width * height, dtype=np.int32), np.empty(width * height, dtype=np.int32)
    for ray in range(len(first)):
        first[ray], last[ray] = MAX_STEP, -MAX_STEP
    for p in range(count):
        ray, k = u32((cells[0, p] - left) * height + cells[1, p] - bottom), cells[2, p]
        cells[1, p], first[ray], last[ray] = ray, min(first[ray], k), max(last[ray], k + 1)
    for offset in (1, height):  # a cell has four rays
        for ray in range(len(first) - 1, offset - 1, -1):
            before = u32(ray - offset)
            first[u32(ray)], last[u32(ray)] = min(first[u32(ray)], first[before]), max(last[u32(ray)], last[before])
    return cells[1:], offsets, (left, bottom), first.reshape(width, height), last.reshape(width, height)


@kernel
def _build_fan(
    volume: np.ndarray,
    source: np.ndarray,
    strides: np.ndarray,
    sad_mm: float,
    step_mm: float,
    lowest: tuple[int, int],
    first: np.ndarray,
    last: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the fan's rays in the format of `_trace_rays`, moving `first` back to each entry into `volume`.

    `strides` [3, 3] is a step along each of the view's axes, in voxels.
    """
    lines, counts = np.empty((first.size, 7), dtype=np.float32), np.zeros(first.size, dtype=np.int32)
    for i in range(first.shape[0]):
        for j in range(first.shape[1]):
            if last[i, j] < first[i, j]:
                continue
            slope, rise = (lowest[0] + i) * (step_mm / sad_mm), (lowest[1] + j) * (step_mm / sad_mm)
            run = (
                slope * strides[0, 0] + rise * strides[1, 0] - strides[2, 0],
                slope * strides[0, 1] + rise * strides[1, 1] - strides[2, 1],
                slope * strides[0, 2] + rise * strides[1, 2] - strides[2, 2],
            )
            # The step to a sample has the density of its middle.
            first[i, j] = min(first[i, j], int(_find_span(volume.shape, source, run)[0] + 1.5))
            ray = i * first.shape[1] + j
            for axis in range(3):
                lines[ray, axis], lines[ray, 3 + axis] = source[axis] + (first[i, j] - 0.5) * run[axis], run[axis]
            lines[ray, 6] = step_mm * np.sqrt(1 + slope * slope + rise * rise)
            counts[ray] = last[i, j] + 1 - first[i, j]
    return lines, counts


@kernel
def _build_segments(
    volume: np.ndarray, source: np.ndarray, rays_mm: np.ndarray, spacing_mm: np.ndarray, step_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the parts of `rays_mm` [n, 3] inside `volume`, in equal steps and in the format of `_trace_rays`."""
    lines, counts = np.empty((len(rays_mm), 7), dtype=np.float32), np.empty(len(rays_mm), dtype=np.int32)
    for ray in range(len(rays_mm)):
        x, y, z = rays_mm[ray, 0], rays_mm[ray, 1], rays_mm[ray, 2]
        run = x / spacing_mm[0], y / spacing_mm[1], z / spacing_mm[2]
        enter, leave = _find_span(volume.shape, source, run)
        inside = max(min(leave, 1.0) - enter, 0.0)
        length_mm = inside * np.sqrt(x * x + y * y + z * z)
        counts[ray] = int(length_mm / step_mm) + 1
        for axis in range(3):
            lines[ray, axis] = source[axis] + (enter + inside / counts[ray] / 2) * run[axis]
            lines[ray, 3 + axis] = inside / counts[ray] * run[axis]
        lines[ray, 6] = length_mm / counts[ray]
    return lines, counts


@kernel
def _find_span(shape: tuple[int, ...], source: np.ndarray, run: Run) -> tuple[float, float]:
    """Return the multiples of `run` from `source` at which a ray enters and leaves the content, grown by a voxel."""
    enter, leave = 0.0, float(MAX_STEP)
    for axis in range(3):
        inverse = 1 / (run[axis] if abs(run[axis]) > 1e-12 else 1e-12)
        low, high = (PAD - 1 - source[axis]) * inverse, (shape[axis] - PAD - source[axis]) * inverse
        enter, leave = max(enter, min(low, high)), min(leave, max(low, high))
    return (enter, leave) if enter < leave else (float(MAX_STEP), 0.0)


@kernel
def _trace_rays(
    volume: np.ndarray, steps: np.ndarray, lines: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the depth and the three fractions after each step of each ray, [samples, 4], and each ray's first index.

    A line [rays, 7] is the middle of the first step and the run to the next, in voxels, and a step's length in mm.
    `counts` are the rays' steps. `steps` are `compute_step_matrices`, or none.
    LANES rays go together, as far as the longest,
    so one ray's samples lie LANES apart.
    """
    rays, used = np.empty(len(counts) + LANES, dtype=np.int32), 0
    for ray in range(len(counts)):
        rays[used] = ray
        used += counts[ray] > 0
    longest, size = np.zeros((used + LANES - 1) // LANES, dtype=np.int32), 0
    for index in range(used):
        longest[index // LANES] = max(longest[index // LANES], counts[rays[index]])
    for group in range(len(longest)):
        size += LANES * longest[group]
    samples, starts = np.empty((size, QUAD), dtype=np.float32), np.zeros(len(counts), dtype=np.int32)

    nx, ny, nz = volume.shape[:3]
    bundle, start = np.zeros((7, LANES), dtype=np.float32), 0
    for group in range(len(longest)):
        count = int(longest[group])
        for lane in range(min(LANES, used - group * LANES)):
            ray = u32(rays[group * LANES + lane])
            starts[ray] = start + lane
            for field in range(7):
                bundle[field, lane] = lines[ray, field]
        depth_mm = halo = far = lost = zeros()
        for step in range(count):
            taken = repeat(f32(step))
            i, x = split(multiply_add(taken, load(bundle, 3 * LANES), load(bundle, 0)), nx - PAD)
            j, y = split(multiply_add(taken, load(bundle, 4 * LANES), load(bundle, LANES)), ny - PAD)
            k, z = split(multiply_add(taken, load(bundle, 5 * LANES), load(bundle, 2 * LANES)), nz - PAD)
            a, b, c, d = gather_quads(volume, 0, i, 2 * ny * nz, j, 2 * nz, k, 2)
            near = lerp(lerp(a, b, y), lerp(c, d, y), z)
            a, b, c, d = gather_quads(volume, 2 * ny * nz, i, 2 * ny * nz, j, 2 * nz, k, 2)
            density = lerp(near, lerp(lerp(a, b, y), lerp(c, d, y), z), x)
            if len(steps):
                # Water leaves the fractions at zero, so it replaces the density in front of the skin.
                counted = select_above(depth_mm, repeat(f32(SKIN_MM)), density, repeat(f32(1)))
                row = split(multiply_add(counted, repeat(f32(1 / DENSITY_STEP)), repeat(f32(0.5))), len(steps) - 1)[0]
                a, b, _, d = gather_quads(steps, 0, row, 3 * QUAD)
                next_halo = multiply_add(a, halo, multiply_add(b, far, d))
                a, b, _, d = gather_quads(steps, QUAD, row, 3 * QUAD)
                halo, far = next_halo, multiply_add(a, halo, multiply_add(b, far, d))
                floor = repeat(f32(MIN_FRACTION))
                halo, far = select_above(halo, floor, halo, zeros()), select_above(far, floor, far, zeros())
                _, _, c, d = gather_quads(steps, 2 * QUAD, row, 3 * QUAD)
                lost = multiply_add(c, lost, d)
            depth_mm = multiply_add(density, load(bundle, 6 * LANES), depth_mm)
            store_quads(samples, start + LANES * step, depth_mm, halo, far, lost)
        start += LANES * count
    return samples, starts


@kernel
def _interpolate_samples(samples: np.ndarray, starts: np.ndarray, cells: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `samples` interpolated at the points, [4, points]. Sample k of ray [i, j] is at starts[i, j] + LANES·k."""
    traced, flat, height = np.empty((QUAD, cells.shape[1]), dtype=np.float32), starts.reshape(-1), starts.shape[1]
    for p in range(cells.shape[1]):
        ray, beside, k = u32(cells[0, p]), u32(cells[0, p] + height), LANES * cells[1, p]
        a, b, c, d = flat[ray] + k, flat[u32(ray + 1)] + k, flat[beside] + k, flat[u32(beside + 1)] + k
        quad = interpolate_quad(samples, a, b, c, d, offsets[0, p], offsets[1, p], offsets[2, p])
        traced[0, p], traced[1, p], traced[2, p], traced[3, p] = quad
    return traced
