"""The grid that divides a beam's field into beamlets."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import chain, count

import numpy as np

Pair = tuple[float, float]  # across and up, as in `BeamFrame.view_axes`
TOLERANCE_MM = 1e-6


@dataclass(frozen=True)
class BeamletGrid:
    """A rectangle of beamlets in the plane of the isocentre, centred on the beam's axis.

    A beam's fluence is its map [across, up] flattened, so neighbours going up are next to each other.
    """

    shape: tuple[int, int]  # beamlets across and up
    beamlet_mm: Pair  # with `row_edges_mm`, the height is that of the narrowest row
    row_edges_mm: tuple[float, ...] | None = None  # [shape[1] + 1], symmetric about the axis; None for equal rows

    @classmethod
    def from_field(cls, field_mm: Pair, beamlet_mm: Pair, leaf_edges_mm: np.ndarray | None = None) -> BeamletGrid:
        """Return the smallest grid that covers a field with sides `field_mm`.

        Without `leaf_edges_mm` [pairs + 1], the axis lies at a corner of four beamlets. With them, each row is the
        fewest whole leaves that reach the height `beamlet_mm[1]`, and rows beyond the collimator repeat its last leaf.
        """
        across, up = (2 * math.ceil(side / 2 / size) for side, size in zip(field_mm, beamlet_mm, strict=True))
        if leaf_edges_mm is None:
            return cls((across, up), beamlet_mm)
        leaf_edges = leaf_edges_mm[leaf_edges_mm > -TOLERANCE_MM].tolist()
        upper_mm = leaf_edges[:1]
        for edge_mm in chain(leaf_edges[1:], count(leaf_edges[-1], leaf_edges_mm[1] - leaf_edges_mm[0])):
            if upper_mm[-1] >= field_mm[1] / 2:
                break
            if edge_mm - upper_mm[-1] > beamlet_mm[1] - TOLERANCE_MM:
                upper_mm.append(edge_mm)
        edges_mm = np.unique(np.round([*upper_mm, *np.negative(upper_mm)], 6))
        size_mm = beamlet_mm[0], float(np.diff(edges_mm).min())
        return cls((across, len(edges_mm) - 1), size_mm, tuple(edges_mm.tolist()))

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def get_centres_mm(self, axis: int) -> np.ndarray:
        """Return the beamlets' centres across (`axis` 0) or up (`axis` 1), [shape[axis]]."""
        edges_mm = self.get_edges_mm(axis)
        return (edges_mm[1:] + edges_mm[:-1]) / 2

    def get_edges_mm(self, axis: int) -> np.ndarray:
        """Return the beamlets' edges across (`axis` 0) or up (`axis` 1), [shape[axis] + 1]."""
        if axis and self.row_edges_mm:
            return np.array(self.row_edges_mm)
        return (np.arange(self.shape[axis] + 1) - self.shape[axis] / 2) * self.beamlet_mm[axis]

    def compute_row_overlap_mm(self, strip_edges_mm: np.ndarray) -> np.ndarray:
        """Return the height [strips, rows] that each strip between `strip_edges_mm` shares with each row."""
        rows_mm, strips_mm = self.get_edges_mm(1), strip_edges_mm[:, None]
        overlap_mm = np.minimum(strips_mm[1:], rows_mm[1:]) - np.maximum(strips_mm[:-1], rows_mm[:-1])
        return np.where(overlap_mm > TOLERANCE_MM, overlap_mm, 0)
