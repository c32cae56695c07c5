"""Merges blocks of 2×2×2 voxels, so that a fine dose grid costs the optimiser little away from the targets."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from itertools import product

import numpy as np

from beamzero.cases.geometry.region import Region

BLOCK_VOXEL_COUNT = 8


def count_represented_voxels(regions: Iterable[Region], is_mergeable: np.ndarray) -> np.ndarray:
    """Return a uint8 volume of the voxels that each represents: 8 for a block's first voxel, 0 for its others, else 1.

    A block is merged if the boolean volume `is_mergeable` covers it and no boundary of `regions` crosses it.
    """
    signatures = np.zeros(is_mergeable.shape, dtype=np.uint64)  # a hash of each voxel's points in every region
    rng = np.random.default_rng(0)
    for region in regions:
        signatures.reshape(-1)[region.voxels] += region.point_bits * (
            rng.integers(2**64, dtype=np.uint64) | np.uint64(1)
        )
    first, *others = _list_corners(is_mergeable.shape)
    uniform = (is_mergeable[corner] & (signatures[corner] == signatures[first]) for corner in others)
    is_merged = reduce(np.logical_and, uniform, is_mergeable[first])
    counts = np.ones(is_mergeable.shape, dtype=np.uint8)
    counts[first][is_merged] = BLOCK_VOXEL_COUNT
    for corner in others:
        counts[corner][is_merged] = 0
    return counts


def fill_blocks(volume: np.ndarray, counts: np.ndarray) -> None:
    """Copy, in place, each merged block's first value in `volume` to its other voxels."""
    first, *others = _list_corners(counts.shape)
    is_merged = counts[first] == BLOCK_VOXEL_COUNT
    for corner in others:
        np.copyto(volume[corner], volume[first], where=is_merged)


def _list_corners(shape: tuple[int, ...]) -> list[tuple[slice, ...]]:
    """Return, for each of a block's eight voxels, the slices that select it in every complete block."""
    return list(product(*([slice(start, length - length % 2, 2) for start in (0, 1)] for length in shape)))
