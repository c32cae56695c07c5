"""The dose grid, and a drawn structure on it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from beamzero.cases.geometry.region import Region

Kind = Literal["ptv", "target", "body"] | None  # what a source file declares a structure to be
Point = tuple[float, float, float]


def sort_unique(voxels: np.ndarray) -> np.ndarray:
    """Return the unique `voxels` in ascending order. `np.unique` uses hashing, which is many times slower."""
    ordered = np.sort(voxels, axis=None)
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


@dataclass(frozen=True)
class Grid:
    """An axis-aligned voxel grid in DICOM LPS. Arrays on it are indexed [x, y, z], in C order."""

    shape: tuple[int, int, int]
    spacing_mm: Point  # all positive
    origin_mm: Point  # centre of voxel [0, 0, 0]

    @property
    def voxel_cc(self) -> float:
        return float(np.prod(self.spacing_mm)) / 1000

    def unravel_indices(self, voxels: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the x, y and z indices of the flat `voxels`, several times faster than `np.unravel_index`."""
        rows = voxels // self.shape[2]
        x = rows // self.shape[1]
        return x, rows - x * self.shape[1], voxels - rows * self.shape[2]

    def compute_centres_mm(self, axis: int) -> np.ndarray:
        """Return the coordinates [shape[axis]] of the voxel centres along `axis`."""
        return np.arange(self.shape[axis]) * float(self.spacing_mm[axis]) + self.origin_mm[axis]

    def compute_points_mm(self, voxels: np.ndarray) -> np.ndarray:
        """Return the centres [n, 3] of the flat indices `voxels` [n]."""
        indices = self.unravel_indices(np.asarray(voxels))
        return np.stack([self.compute_centres_mm(axis)[index] for axis, index in enumerate(indices)], axis=-1)

    def build_mask(self, voxels: np.ndarray) -> np.ndarray:
        """Return a boolean volume that is true at the flat indices `voxels`."""
        mask = np.zeros(self.shape, dtype=bool)
        mask.reshape(-1)[voxels] = True
        return mask


@dataclass(frozen=True)
class Structure:
    """A drawn region. Volume and centroid are measured at the source's resolution, not the dose grid's."""

    voxels: np.ndarray  # sorted flat indices on the case's grid, rounded to whole voxels; may be empty
    volume_cc: float
    centroid_mm: Point | None  # None if empty
    kind: Kind = None
    partial_volumes: Region | None = None  # the contours at sub-voxel resolution; None if `voxels` is exact

    @property
    def region(self) -> Region:
        """The volume inside the contours, on which dose is measured and optimised."""
        return self.partial_volumes or Region(self.voxels)

    @classmethod
    def from_voxels(cls, grid: Grid, voxels: np.ndarray, kind: Kind = None) -> Structure:
        voxels = sort_unique(voxels).astype(np.int64)
        centroid = tuple(grid.compute_points_mm(voxels).mean(axis=0).tolist()) if len(voxels) else None
        return cls(voxels, len(voxels) * grid.voxel_cc, centroid, kind)

    @classmethod
    def from_region(cls, grid: Grid, region: Region) -> Structure:
        """Build the structure of a non-empty `region`. Its fullest voxels represent it, keeping its volume."""
        if region.bits is None:
            return cls.from_voxels(grid, region.voxels)
        fractions = region.fractions
        fullest = np.argsort(-fractions, kind="stable")[: max(1, round(region.size))]
        x, y, z = np.average(grid.compute_points_mm(region.voxels), axis=0, weights=fractions).tolist()
        return cls(np.sort(region.voxels[fullest]), region.size * grid.voxel_cc, (x, y, z), None, region)
