"""Reorients an image that is stored along any of the patient's axes to [x, y, z] in LPS."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beamzero.cases.geometry.resample import Edges
from beamzero.errors import InputError

MAX_TILT_DEG = 0.1  # under 1 mm across the widest scan


@dataclass(frozen=True)
class Orientation:
    stored_axes: tuple[int, ...]  # the stored axis that runs along x, along y and along z
    reversed_axes: tuple[int, ...]  # of x, y and z, those stored in descending order
    edges: Edges

    @classmethod
    def from_steps(
        cls, label: str, shape: Sequence[int], origin_mm: Sequence[float], steps_mm: np.ndarray
    ) -> Orientation:
        """Build the orientation from the first voxel's centre `origin_mm` and the LPS `steps_mm` [stored axes, 3].

        Two stored axes describe an axial slice.
        """
        lengths_mm = np.linalg.norm(steps_mm, axis=1)
        if not (np.isfinite([*lengths_mm, *origin_mm]).all() and lengths_mm.all()):
            raise InputError(f"{label} has no valid position or voxel size")
        tilt_deg = np.degrees(np.arccos(np.minimum(np.abs(steps_mm).max(axis=1) / lengths_mm, 1))).max()
        if tilt_deg > MAX_TILT_DEG:
            raise InputError(f"{label} is oblique, by {tilt_deg:.1f}°; resample it to axial slices")
        runs_along = np.abs(steps_mm).argmax(axis=1)
        if sorted(runs_along) != list(range(len(shape))):
            raise InputError(f"{label} is not made of axial slices; export the original scan")
        stored_axes = tuple(np.argsort(runs_along).tolist())
        edges, reversed_axes = [], []
        for axis, stored in enumerate(stored_axes):
            step_mm = steps_mm[stored, axis]
            edges.append(np.sort(origin_mm[axis] + step_mm * (np.arange(shape[stored] + 1) - 0.5)))
            reversed_axes += [axis] if step_mm < 0 else []
        return cls(stored_axes, tuple(reversed_axes), tuple(edges))

    def convert_to_lps(self, stored: np.ndarray) -> np.ndarray:
        """Return a view of the array `stored` with axes [x, y, z] in LPS."""
        return np.flip(stored.transpose(self.stored_axes), self.reversed_axes)

    def compute_stored_indices(self) -> np.ndarray:
        """Return, for each voxel in the grid's flat order, its 0-based index in the stored array in MATLAB's order."""
        counts = np.array([len(axis) - 1 for axis in self.edges])[np.argsort(self.stored_axes)]
        return self.convert_to_lps(np.arange(counts.prod(), dtype=np.int32).reshape(counts, order="F")).ravel()
