"""Regions with sub-voxel resolution, and Boolean operations on them.

Every voxel contains the same 64 sub-voxel points. A region stores, for each voxel that it intersects, a 64-bit mask
of the points inside it. Unions and differences are therefore bitwise operations, and a voxel's partial volume is its
bit count divided by 64.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

POINT_COUNT = 64
ALL_POINTS = np.uint64(2**POINT_COUNT - 1)
POINT_BITS = np.uint64(1) << np.arange(POINT_COUNT, dtype=np.uint64)
# [64, 3], in voxel widths from the voxel's lower corner. A rank-1 lattice has 64 distinct coordinates on each axis, so
# it resolves an axis-aligned face to 1/64 voxel, and every 2^k-th point again forms a uniform lattice.
POINT_OFFSETS = (np.arange(POINT_COUNT)[:, None] * [1, 37, 57] % POINT_COUNT + 0.5) / POINT_COUNT


def pack_points(is_inside: np.ndarray) -> np.ndarray:
    """Convert booleans [..., 64] to uint64 bit masks [...]."""
    return np.ascontiguousarray(np.packbits(is_inside, axis=-1, bitorder="little")).view("<u8")[..., 0]


def unpack_points(bits: np.ndarray) -> np.ndarray:
    """Convert uint64 bit masks [n] to booleans [n, 64]."""
    return np.unpackbits(bits.astype("<u8")[:, None].view(np.uint8), axis=1, bitorder="little").view(bool)


def match_sorted(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index pairs (i, j) with first[i] == second[j], at a cost proportional to the shorter array.

    Both arrays are sorted. `first` may repeat values; `second` may not.
    """
    if len(first) <= len(second):
        indices = np.minimum(np.searchsorted(second, first), len(second) - 1)
        matches = np.flatnonzero(second[indices] == first)
        return matches, indices[matches]
    starts = np.searchsorted(first, second)
    counts = np.searchsorted(first, second, side="right") - starts
    indices = np.repeat(np.arange(len(second)), counts)
    return (starts - np.cumsum(counts) + counts)[indices] + np.arange(len(indices)), indices


@dataclass(frozen=True)
class Region:
    """A subset of a grid's volume."""

    voxels: np.ndarray  # [n] sorted flat indices of the voxels that it intersects
    bits: np.ndarray | None = None  # [n] uint64, nonzero; None for an exact mask, which consists of whole voxels

    @classmethod
    def from_bits(cls, voxels: np.ndarray, bits: np.ndarray) -> Region:
        """Build a region from sorted `voxels` [n] and their `bits` [n], dropping voxels with no bit set."""
        is_occupied = bits != 0
        return cls(voxels[is_occupied], bits[is_occupied])

    @property
    def point_bits(self) -> np.ndarray:
        """`bits`, with all 64 set in each voxel of an exact mask."""
        return np.broadcast_to(ALL_POINTS, self.voxels.shape) if self.bits is None else self.bits

    @property
    def fractions(self) -> np.ndarray:
        """The fraction of each voxel inside the region, [n]."""
        return np.bitwise_count(self.point_bits) / POINT_COUNT

    @property
    def size(self) -> float:
        """The volume in voxels."""
        return len(self.voxels) if self.bits is None else float(np.bitwise_count(self.bits).sum()) / POINT_COUNT

    def select_entries(self, selection: np.ndarray | slice) -> Region:
        """Return the entries that a boolean array [n], an index array or a slice selects."""
        return Region(self.voxels[selection], None if self.bits is None else self.bits[selection])

    def intersect(self, other: Region) -> Region:
        indices, other_indices = match_sorted(self.voxels, other.voxels)
        if self.bits is None and other.bits is None:
            return Region(self.voxels[indices])
        bits = self.point_bits[indices] & other.point_bits[other_indices]
        return Region.from_bits(self.voxels[indices], bits)

    def subtract(self, other: Region) -> Region:
        indices, other_indices = match_sorted(self.voxels, other.voxels)
        if self.bits is None and other.bits is None:
            return Region(np.delete(self.voxels, indices))
        bits = self.point_bits.copy()
        bits[indices] &= ~other.point_bits[other_indices]
        return Region.from_bits(self.voxels, bits)


def merge_regions(regions: Sequence[Region]) -> Region:
    """Return the union, which is an exact mask if every operand is."""
    if len(regions) < 2:
        return regions[0] if regions else Region(np.zeros(0, dtype=np.int64))
    voxels = np.concatenate([region.voxels for region in regions])
    order = np.argsort(voxels, kind="stable")
    starts = np.flatnonzero(np.diff(voxels[order], prepend=-1))
    if all(region.bits is None for region in regions):
        return Region(voxels[order[starts]])
    bits = np.concatenate([region.point_bits for region in regions])[order]
    return Region(voxels[order[starts]], np.bitwise_or.reduceat(bits, starts))


def partition_regions(regions: dict[str, Region], available: np.ndarray) -> dict[str, Region]:
    """Assign each point of the boolean volume `available` to the first of `regions` that contains it.

    Voxels are split into elements that lie entirely inside or outside every region. The results have one entry per
    element, so a voxel index can repeat within a result and between results. Empty results are omitted.
    """
    assigned = {}
    if all(region.bits is None for region in regions.values()):
        is_free = available.reshape(-1).copy()
        for name, region in regions.items():
            assigned[name] = region.select_entries(is_free[region.voxels])
            is_free[region.voxels] = False
        return {name: region for name, region in assigned.items() if len(region.voxels)}
    free_bits, overlaps = np.where(available.reshape(-1), ALL_POINTS, np.uint64(0)), []
    for name, region in regions.items():
        bits = region.point_bits & free_bits[region.voxels]
        assigned[name] = Region.from_bits(region.voxels, bits)
        overlaps.append(region.select_entries((bits != region.point_bits) & (region.point_bits != ALL_POINTS)))
        free_bits[region.voxels] ^= bits
    layers = _stack_in_layers(overlaps)
    return {name: _split_elements(region, layers) for name, region in assigned.items() if len(region.voxels)}


def _stack_in_layers(regions: list[Region]) -> list[Region]:
    """Regroup the entries of `regions` into as few regions as there are entries in any one voxel."""
    voxels = np.concatenate([region.voxels for region in regions])
    order = np.argsort(voxels, kind="stable")
    stack = Region(voxels[order], np.concatenate([region.point_bits for region in regions])[order])
    depths = np.arange(len(order)) - np.searchsorted(stack.voxels, stack.voxels)
    return [stack.select_entries(depths == depth) for depth in range(depths.max(initial=-1) + 1)]


def _split_elements(elements: Region, layers: list[Region]) -> Region:
    """Split each element that lies partly inside an entry of `layers` into its inner and outer part."""
    voxels, bits = elements.voxels, elements.point_bits.copy()
    for layer in layers:
        indices, layer_indices = match_sorted(voxels, layer.voxels)
        inner_bits = bits[indices] & layer.point_bits[layer_indices]
        is_split = (inner_bits != 0) & (inner_bits != bits[indices])
        if is_split.any():
            indices, inner_bits = indices[is_split], inner_bits[is_split]
            bits[indices] ^= inner_bits
            voxels, bits = np.insert(voxels, indices, voxels[indices]), np.insert(bits, indices, inner_bits)
    return Region(voxels, bits)
