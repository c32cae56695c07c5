"""Provides a synthetic patient under construction, and the geometric primitives that its anatomy consists of.

Shapes are specified in millimetres in the LPS coordinates of a standard adult. Each phantom scales, rolls and warps
these coordinates at random.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from beamzero.cases.case import Case
from beamzero.cases.geometry.body import find_bounding_box
from beamzero.cases.geometry.distances import compute_distance_map_mm
from beamzero.cases.geometry.structure import Grid, Point, Structure

AIR_HU, GAS_HU, FAT_HU, SOFT_HU, MARROW_HU, BONE_HU = -1000, -950, -90, 40, 280, 750
SIDES = (("L", 1), ("R", -1))  # with the sign of x
AIR_MARGIN_MM = 30.0  # the margin around the body, which allows for its deformation
Rows = Sequence[Sequence[float]]


def expand_mask(mask: np.ndarray, margin_mm: float, spacing_mm: Point) -> np.ndarray:
    """Return `mask` [x, y, z] expanded by the Euclidean distance `margin_mm`."""
    expanded = np.zeros_like(mask)
    if mask.any():
        box = find_bounding_box(mask, int(margin_mm / min(spacing_mm)) + 1)
        expanded[box] = compute_distance_map_mm(mask[box], spacing_mm) <= margin_mm
    return expanded


class Phantom:
    """A builder of one synthetic patient.

    Shapes are boolean masks on `grid`. `x`, `y` and `z` are the voxels' coordinates on the standard adult, in mm.
    """

    def __init__(self, rng: np.random.Generator, extent_mm: Rows, spacing_mm: float, spread: float) -> None:
        """Sample a grid with a spacing near `spacing_mm`, and its deformation.

        `extent_mm` [3, 2] bounds the body along x and y, and the scan along z. `spread` scales the random variation in
        the logarithm of the body's size.
        """
        self.rng, self.uniform = rng, rng.uniform
        scale = np.exp(spread * (self.uniform(-1, 1) + self.uniform(-0.6, 0.6, 3)))
        spacing = spacing_mm * self.uniform(0.92, 1.08, 2)[[0, 0, 1]]
        low, high = (np.array(extent_mm) + np.outer([1, 1, 0], [-AIR_MARGIN_MM, AIR_MARGIN_MM])).T * scale
        shape = np.ceil((high - low) / spacing).astype(int)
        self.grid = Grid(tuple(shape.tolist()), tuple(spacing.round(2).tolist()), tuple(low.round(1).tolist()))
        axes = [(self.grid.compute_centres_mm(axis) / scale[axis]).astype(np.float32) for axis in range(3)]
        x, y, self.z = np.meshgrid(*axes, indexing="ij", sparse=True)

        def sample_wave(along_mm: np.ndarray, max_amplitude_mm: float) -> np.ndarray:
            return self.uniform(0, max_amplitude_mm) * np.sin(
                along_mm / self.uniform(45, 120) + self.uniform(0, 2 * np.pi)
            )

        roll = self.uniform(-0.06, 0.06)
        self.x = x + roll * y + sample_wave(y, 4) + sample_wave(self.z, 6)
        self.y = y - roll * x + sample_wave(x, 4) + sample_wave(self.z, 6)
        self._spans = [
            (a.min(axis=o), a.max(axis=o)) for a, o in ((self.x, (1, 2)), (self.y, (0, 2)), (self.z, (0, 1)))
        ]
        self._min_radius_mm = 0.9 * float((spacing / scale).max())  # a ball of this radius always holds a voxel
        self.body, self._is_assigned = self.create_mask(), self.create_mask()
        self.hu = np.full(self.grid.shape, FAT_HU, dtype=np.int16)
        self.masks: dict[str, np.ndarray] = {}

    def sample_bool(self, probability: float) -> bool:
        """Return True with `probability`."""
        return self.rng.random() < probability

    def sample_side(self) -> int:
        """Return 1 (left) or -1 (right), the sign of x, with equal probability."""
        return 1 if self.sample_bool(0.5) else -1

    def create_mask(self) -> np.ndarray:
        return np.zeros(self.grid.shape, dtype=bool)

    def select_slices(self, bottom_mm: float, top_mm: float) -> np.ndarray:
        """Return the mask [1, 1, z] of the slices from `bottom_mm` to `top_mm`."""
        return (self.z >= bottom_mm) & (self.z <= top_mm)

    def sample_point(self, mask: np.ndarray) -> np.ndarray:
        """Return the coordinates [3] in mm of a voxel sampled uniformly from `mask`."""
        x, y, z = np.unravel_index(self.rng.choice(np.flatnonzero(mask)), mask.shape)
        return np.array([self.x[x, y, z], self.y[x, y, z], self.z[0, 0, z]], dtype=float)

    def build_ellipsoid(self, centre_mm: ArrayLike, radii_mm: ArrayLike) -> np.ndarray:
        """Return the mask of an ellipsoid. `radii_mm` is a scalar or [3]."""
        centre, radii = np.array(centre_mm), np.maximum(np.broadcast_to(radii_mm, 3), self._min_radius_mm)
        mask, (box, coordinates) = self.create_mask(), self._find_box(centre - radii, centre + radii)
        mask[box] = (
            sum(((a - c) / r) ** 2 for a, c, r in zip(coordinates, centre.tolist(), radii.tolist(), strict=True)) < 1
        )
        return mask

    def sample_ellipsoid(self, centre_mm: ArrayLike, radii_mm: ArrayLike, spread: float = 0.12) -> np.ndarray:
        """Return an ellipsoid whose size, proportions and centre vary at random by about `spread` times `radii_mm`."""
        radii = np.array(radii_mm) * np.exp(spread * (self.uniform(-0.7, 0.7) + self.uniform(-1, 1, 3)))
        return self.build_ellipsoid(centre_mm + spread * radii * self.uniform(-1, 1, 3), radii)

    def sample_tumour(self, centre_mm: ArrayLike, radius_mm: float) -> np.ndarray:
        """Return the mask of a tumour: a core of about `radius_mm` with up to four random lobes."""
        mask = self.sample_ellipsoid(centre_mm, radius_mm, 0.25)
        for offset in self.uniform(-0.9, 0.9, (self.rng.integers(5), 3)):
            mask |= self.sample_ellipsoid(centre_mm + radius_mm * offset, radius_mm * self.uniform(0.4, 0.75), 0.25)
        return mask

    def build_column(self, rows_mm: ArrayLike, margin_mm: float = 0.0, power: float = 2.0) -> np.ndarray:
        """Return a stack of superelliptic cross-sections with exponent `power`, expanded by `margin_mm`.

        The sections are interpolated between `rows_mm` [n, 5]: increasing z, the centre's x and y, and the radii in x
        and y.
        """
        rows = np.array(rows_mm, dtype=float)
        heights, centres, radii = rows[:, 0], rows[:, 1:3], np.maximum(rows[:, 3:] + margin_mm, self._min_radius_mm)
        box, (x, y, z) = self._find_box(
            [*(centres - radii).min(0), heights[0]], [*(centres + radii).max(0), heights[-1]]
        )
        cx, cy, rx, ry = (np.interp(z, heights, values).astype(np.float32) for values in (*centres.T, *radii.T))
        mask = self.create_mask()
        mask[box] = np.abs((x - cx) / rx) ** power + np.abs((y - cy) / ry) ** power < 1
        return mask

    def build_tube(
        self, points_mm: Sequence[ArrayLike] | np.ndarray, radius_mm: float, jitter_mm: float = 0.0
    ) -> np.ndarray:
        """Return the mask within `radius_mm` of the path `points_mm` [n, 3], each coordinate shifted by up to
        `jitter_mm`.
        """
        mask, radius_mm = self.create_mask(), max(radius_mm, self._min_radius_mm)
        for start, end in pairwise(np.array(points_mm) + self.uniform(-jitter_mm, jitter_mm, (len(points_mm), 3))):
            box, coordinates = self._find_box(np.minimum(start, end) - radius_mm, np.maximum(start, end) + radius_mm)
            offsets, step = [a - s for a, s in zip(coordinates, start.tolist(), strict=True)], (end - start).tolist()
            along = np.clip(sum(o * s for o, s in zip(offsets, step, strict=True)) / float(np.dot(step, step)), 0, 1)
            mask[box] |= sum((o - along * s) ** 2 for o, s in zip(offsets, step, strict=True)) < radius_mm**2
        return mask

    def add_margin(self, mask: np.ndarray, min_margin_mm: float, max_margin_mm: float) -> np.ndarray:
        """Return `mask` expanded by a margin sampled uniformly from `min_margin_mm` to `max_margin_mm`."""
        return expand_mask(mask, self.uniform(min_margin_mm, max_margin_mm), self.grid.spacing_mm)

    def fill_tissue(self, mask: np.ndarray, hu: float = SOFT_HU, name: str | None = None) -> np.ndarray:
        """Set the unassigned body voxels of `mask` to `hu`, and return them. With a `name`, they become a structure."""
        mask = mask & self.body & ~self._is_assigned
        self._is_assigned |= mask
        self.hu[mask] = hu
        if name:
            self.masks[name] = mask
        return mask

    def add_organ(self, name: str, mask: np.ndarray, hu: float = SOFT_HU) -> np.ndarray:
        """Add the structure `name` on the unassigned body voxels of `mask`, and return them."""
        return self.fill_tissue(mask, hu, name)

    def add_gtv(self, mask: np.ndarray) -> np.ndarray:
        """Add and return the GTV, `mask` within the body. It is soft tissue even inside an organ's contour."""
        self.masks["GTV"] = mask = mask & self.body
        self.hu[mask] = SOFT_HU
        return mask

    def add_targets(self, site: str, fractions: int, levels: Sequence[tuple[float, np.ndarray]]) -> None:
        """Add nested PTVs for `levels`, (dose in Gy, mask) pairs by decreasing dose.

        Their names state the prescription.
        """
        (top_gy, covered), *lower = levels
        targets = {f"PTV_{site}_{top_gy:g}Gy_{fractions}fx": covered}
        for dose_gy, mask in lower:
            targets[f"PTV_{dose_gy:g}Gy"] = covered = covered | mask
        self.masks = targets | self.masks

    def build_case(self, name: str) -> Case:
        """Return the case `name` on a grid cropped to the body, without the organs that lie outside the scan."""
        box = find_bounding_box(self.body, 3)
        body = self.body[box].copy()
        x, y, z = (float(self.grid.compute_centres_mm(axis)[part][0]) for axis, part in enumerate(box))
        grid = replace(self.grid, shape=body.shape, origin_mm=(x, y, z))
        drawn = {key: np.flatnonzero(mask[box] & body) for key, mask in (self.masks | {"Body": self.body}).items()}
        structures = {key: Structure.from_voxels(grid, voxels) for key, voxels in drawn.items() if len(voxels)}
        return Case(name, grid, structures, body, np.where(body, self.hu[box], AIR_HU), synthetic=True)

    def _find_box(self, low_mm: ArrayLike, high_mm: ArrayLike) -> tuple[tuple[slice, ...], list[np.ndarray]]:
        """Return the grid slices that enclose the box from `low_mm` to `high_mm` [3], and x, y and z within them."""
        spans = zip(self._spans, np.array(low_mm), np.array(high_mm), strict=True)
        planes = [
            np.flatnonzero((plane_max >= low) & (plane_min <= high)) for (plane_min, plane_max), low, high in spans
        ]
        box = tuple(slice(found[0], found[-1] + 1) if len(found) else slice(0) for found in planes)
        return box, [self.x[box], self.y[box], self.z[..., box[2]]]
