"""Samples a dose volume inside a region, and computes dose-volume metrics on the sample."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numba import njit

from beamzero.cases.geometry.region import ALL_POINTS, POINT_COUNT, POINT_OFFSETS, Region, pack_points, unpack_points
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.protocols.goals import parse_metric

# A region is sampled at the lowest density that gives it this many points, and at no less than one point per voxel.
MIN_POINT_COUNT, MIN_POINT_COUNT_NEAR_TARGETS = 8_000, 24_000
CENTRE = POINT_COUNT  # the index of the voxel's centre in _OFFSETS
_OFFSETS = np.vstack([POINT_OFFSETS - 0.5, np.zeros(3)])


@dataclass(frozen=True)
class DoseSample:
    """Doses in a region, with the volume that each represents."""

    dose_gy: np.ndarray  # [n]
    voxel_cc: float
    weights: np.ndarray | None = None  # [n] volumes in voxels; None if each dose represents one voxel
    voxels: np.ndarray | None = None  # [n] flat index of the voxel that contains each point, if known

    @cached_property
    def size(self) -> float:
        """The region's volume in voxels."""
        return self._sum_weights(None)

    @property
    def volume_cc(self) -> float:
        return self.size * self.voxel_cc

    def select_points(self, selection: np.ndarray) -> DoseSample:
        """Return the points that a boolean array [n] selects."""
        weights, voxels = (None if array is None else array[selection] for array in (self.weights, self.voxels))
        return DoseSample(self.dose_gy[selection], self.voxel_cc, weights, voxels)

    def compute_metric(self, metric: str) -> float:
        """Return `mean`, `max`, `min`, `D95` or `D0.03cc` in Gy, or `V50` (at 50 Gy) in percent."""
        parsed = parse_metric(metric)
        if parsed.kind == "v":
            return 100 * (self.count_voxels_at(parsed.number) / self.size)
        if parsed.kind == "d":
            return float(self.compute_dose_to(parsed.number / (self.volume_cc if parsed.unit == "cc" else 100)))
        if parsed.kind == "mean":
            return float(np.average(self.dose_gy, weights=self.weights))
        return float(getattr(np, parsed.kind)(self.dose_gy))

    def compute_dose_to(self, fraction: float | np.ndarray) -> np.ndarray:
        """Return the minimum dose in Gy of the hottest `fraction` (0 to 1) of the volume."""
        if self.weights is None:
            return np.asarray(np.quantile(self.dose_gy, (1 - np.minimum(fraction, 1)).tolist(), method="hazen"))
        dose_gy, cumulative = self._cumulative
        return np.interp(fraction * self.size, (cumulative[:-1] + cumulative[1:]) / 2, dose_gy)

    def count_voxels_at(self, level_gy: float) -> float:
        """Return the volume, in voxels, that receives at least `level_gy`."""
        return self._sum_weights(self.dose_gy >= level_gy)

    def compute_volume_cc(self, level_gy: float) -> float:
        """Return the volume that receives at least `level_gy`."""
        return self.count_voxels_at(level_gy) * self.voxel_cc

    def compute_dvh(self, levels_gy: np.ndarray) -> np.ndarray:
        """Return the percentage of the volume that receives at least each of `levels_gy`."""
        dose_gy, cumulative = self._cumulative
        return 100 * cumulative[len(dose_gy) - np.searchsorted(dose_gy[::-1], levels_gy)] / cumulative[-1]

    def find_threshold_gy(self, voxel_count: float, must_exceed: bool) -> float:
        """Return the highest level whose `count_voxels_at` reaches `voxel_count`, or exceeds it if `must_exceed`.

        The result is +inf if every level does, and -inf if none does.
        """
        voxel_count += 1e-9 if must_exceed else -1e-9
        if not 0 < voxel_count < self.size:
            return np.inf if voxel_count <= 0 else -np.inf
        if self.weights is None:
            rank = int(voxel_count) + 1
            return float(np.partition(self.dose_gy, -rank)[-rank])
        dose_gy, cumulative = self._cumulative
        return float(dose_gy[np.searchsorted(cumulative[1:-1], voxel_count)])

    def _sum_weights(self, selection: np.ndarray | None) -> float:
        if self.weights is None:
            return len(self.dose_gy) if selection is None else int(np.count_nonzero(selection))
        return float((self.weights if selection is None else self.weights[selection]).sum(dtype=np.float64))

    @cached_property
    def _cumulative(self) -> tuple[np.ndarray, np.ndarray]:
        """The doses [n] in descending order, and the volume in voxels [n + 1] before each and after the last."""
        if self.weights is None:
            return np.sort(self.dose_gy)[::-1], np.arange(len(self.dose_gy) + 1)
        # Non-negative floats order like their bit patterns. Sorting packed keys is several times faster than argsort.
        dose_bits = np.maximum(self.dose_gy, 0, dtype=np.float32).view(np.int32).astype(np.int64)
        order = np.sort(dose_bits << 32 | np.arange(len(dose_bits)))[::-1] & (2**32 - 1)
        return self.dose_gy[order], np.r_[0, np.cumsum(self.weights[order], dtype=np.float64)]


@dataclass(frozen=True)
class SamplePoints:
    """The points at which a region's dose is read: voxel centres for an exact mask, else sub-voxel points."""

    grid: Grid
    voxels: np.ndarray  # [n] flat index of the voxel that contains each point
    point_indices: np.ndarray | None = None  # [n] uint8 rows of _OFFSETS; None for an exact mask
    weights: np.ndarray | None = None  # [n] volumes in voxels; None for an exact mask

    @classmethod
    def from_region(cls, grid: Grid, region: Region, is_near_target: np.ndarray) -> SamplePoints:
        """Choose the points of `region`, more densely where the flat boolean volume `is_near_target` is set."""
        if region.bits is None:
            return cls(grid, region.voxels)
        is_near = is_near_target[region.voxels]
        near, far = region.select_entries(is_near), region.select_entries(~is_near)
        far_stride = _choose_stride(region, MIN_POINT_COUNT)
        near_stride = min(far_stride, _choose_stride(near, MIN_POINT_COUNT_NEAR_TARGETS))
        parts = _select_points(near, near_stride), _select_points(far, far_stride)
        voxels, point_indices, weights = map(np.concatenate, zip(*parts, strict=True))
        return cls(grid, voxels, point_indices, weights * np.float32(region.size / weights.sum(dtype=np.float64)))

    def sample_dose(self, dose_gy: np.ndarray, has_dose: np.ndarray) -> DoseSample:
        """Interpolate the volume `dose_gy` trilinearly between the voxels where the boolean volume `has_dose` is set.

        Voxels outside the body hold zero, which would otherwise lower the dose at points just under the skin.
        """
        if self.point_indices is None:
            return DoseSample(dose_gy.reshape(-1)[self.voxels], self.grid.voxel_cc, voxels=self.voxels)
        values = np.zeros(len(self.voxels), dtype=np.float32)
        self._interpolate_trilinear(dose_gy.astype(np.float32, copy=False), has_dose, values, is_adjoint=False)
        return DoseSample(values, self.grid.voxel_cc, self.weights, self.voxels)

    def apply_adjoint(self, values: np.ndarray, has_dose: np.ndarray) -> np.ndarray:
        """Return the gradient of `values` · `sample_dose(...).dose_gy` in the dose, as a flat float32 volume."""
        gradient = np.zeros(has_dose.size, dtype=np.float32)
        if self.point_indices is None:
            gradient[self.voxels] = values
        else:
            self._interpolate_trilinear(gradient, has_dose, values.astype(np.float32), is_adjoint=True)
        return gradient

    def _interpolate_trilinear(
        self, volume: np.ndarray, has_dose: np.ndarray, values: np.ndarray, is_adjoint: bool
    ) -> None:
        assert self.point_indices is not None
        points = self.voxels, self.point_indices, _OFFSETS
        _interpolate_trilinear(volume.reshape(-1), has_dose.reshape(-1), self.grid.shape, *points, values, is_adjoint)


def _choose_stride(region: Region, min_point_count: int) -> int:
    """Return the largest power of two, up to 64, by which the region's points can be thinned."""
    return 2 ** int(np.log2(np.clip(region.size * POINT_COUNT / min_point_count, 1, POINT_COUNT)))


def _select_points(region: Region, stride: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the voxel, point index and weight of every `stride`-th lattice point inside `region`."""
    # At one point per voxel, a full voxel is read at its centre, which needs no interpolation.
    is_centred = (region.point_bits == ALL_POINTS) & (stride == POINT_COUNT)
    centres, region = region.voxels[is_centred], region.select_entries(~is_centred)
    # A hash of the voxel index selects the sub-lattice, so that the sample is unbiased and reproducible.
    shifts = (region.voxels.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(58)) % np.uint64(stride)
    pattern = pack_points(np.arange(POINT_COUNT) % stride == 0)
    rows, point_indices = np.nonzero(unpack_points(region.point_bits & (pattern << shifts)))
    voxels = np.concatenate([region.voxels[rows], centres])
    point_indices = np.concatenate([point_indices.astype(np.uint8), np.full(len(centres), CENTRE, dtype=np.uint8)])
    return voxels, point_indices, np.full(len(voxels), stride / POINT_COUNT, dtype=np.float32)


@njit(cache=True, nogil=True)
def _interpolate_trilinear(
    volume: np.ndarray,
    has_dose: np.ndarray,
    shape: tuple[int, int, int],
    voxels: np.ndarray,
    point_indices: np.ndarray,
    offsets: np.ndarray,
    values: np.ndarray,
    is_adjoint: bool,
) -> None:
    """Add the interpolated flat `volume` to `values` [n], or if `is_adjoint`, distribute `values` over `volume`."""
    neighbours, weights = np.empty(8, dtype=np.int64), np.empty(8)
    for point in range(len(voxels)):
        neighbours[0], weights[0], count = voxels[point], 1.0, 1
        if point_indices[point] != CENTRE:
            stride, remainder = 1, voxels[point]
            for axis in range(2, -1, -1):
                remainder, index = divmod(remainder, shape[axis])
                offset = offsets[point_indices[point], axis]
                step = 1 if offset > 0 else -1
                if 0 <= index + step < shape[axis]:
                    for corner in range(count):
                        neighbours[count + corner] = neighbours[corner] + step * stride
                        weights[count + corner] = weights[corner] * abs(offset)
                        weights[corner] *= 1 - abs(offset)
                    count *= 2
                stride *= shape[axis]
        total_weight = 0.0
        for corner in range(count):
            total_weight += weights[corner] * has_dose[neighbours[corner]]
        for corner in range(count):
            if has_dose[neighbours[corner]]:
                if is_adjoint:
                    volume[neighbours[corner]] += values[point] * weights[corner] / total_weight
                else:
                    values[point] += volume[neighbours[corner]] * weights[corner] / total_weight
