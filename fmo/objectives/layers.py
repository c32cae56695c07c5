"""Packs one-sided dose limits on overlapping sets of voxels into dense layers."""

from __future__ import annotations

import numpy as np

UNBOUNDED_GY = 1e9


class LimitLayers:
    """Each voxel's limits fill its layers in order, so the layer count is that of the voxel with the most limits."""

    def __init__(self, voxel_count: int) -> None:
        self._voxel_count = voxel_count
        self._used_counts = np.zeros((2, voxel_count), dtype=np.int32)  # layers in use, by side
        self.values = self._build_empty_layer()  # [4, layers, voxels]: lower_gy, upper_gy and their two weights

    def add_limit(self, rows: slice | np.ndarray, side: int, limit_gy: np.ndarray | float, weight: np.ndarray) -> None:
        """Add a lower (`side` 0) or upper (1) limit on `rows`, in each row's next layer that keeps lower ≤ upper."""
        rows = np.arange(*rows.indices(self._voxel_count)) if isinstance(rows, slice) else rows
        limit_gy, layer_indices = np.asarray(limit_gy, dtype=np.float32), self._used_counts[side][rows]
        while True:
            if layer_indices.max(initial=0) == self.values.shape[1]:
                self.values = np.concatenate([self.values, self._build_empty_layer()], axis=1)
            values = self.values.reshape(4, -1)
            indices = layer_indices.astype(np.intp) * self._voxel_count + rows
            is_crossed = limit_gy < values[0][indices] if side else limit_gy > values[1][indices]
            if not is_crossed.any():
                break
            layer_indices += is_crossed
        values[side][indices], values[2 + side][indices] = limit_gy, weight
        self._used_counts[side][rows] = layer_indices + 1

    def _build_empty_layer(self) -> np.ndarray:
        column = np.array([-UNBOUNDED_GY, UNBOUNDED_GY, 0, 0], dtype=np.float32)
        return np.repeat(column, self._voxel_count).reshape(4, 1, -1)
