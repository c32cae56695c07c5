"""The interfaces through which solvers use a source of dose: the pencil beam or supplied matrices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np
from torch import Tensor

from beamzero.dose.beamlets import BeamletGrid

if TYPE_CHECKING:
    from scipy.sparse import csr_array


class DoseOperator(Protocol):
    """The influence matrices D of a batch of beam sets. Fluence is [sets, beams, beamlets], dose [sets, voxels]."""

    aperture: Tensor  # like fluence: 1 for the beamlets that exist, 0 for padding

    @property
    def grid(self) -> BeamletGrid | None:
        """The beamlet grid of every beam, or None if it is unknown, as it is for supplied matrices."""

    def compute_dose(self, fluence: Tensor) -> Tensor:
        """Return D·`fluence` in Gy, [sets, voxels]. `fluence` must be zero at padding."""

    def apply_adjoint(self, dual: Tensor) -> Tensor:
        """Return Dᵀ·`dual` in the shape of fluence, zero at padding. `dual` is [sets, voxels]."""

    def compute_column_energy(self, weights: Tensor) -> Tensor:
        """Return or estimate Σ_v `weights`[v]·D[v, j]² for each beamlet j. `weights` is [voxels] or [sets, voxels]."""

    def select_sets(self, sets: Tensor) -> DoseOperator:
        """Return the operator of the sets at the batch indices `sets`."""

    def select_voxels(self, rows: Tensor) -> DoseOperator:
        """Return the operator restricted to the voxels at the indices `rows` of its voxel list."""


class Influence(Protocol):
    """Dose from any candidate beam to a fixed list of voxels, computed on demand in a bounded cache."""

    beamlets: int  # per beam, padding included
    capacity: int  # beams that one operator may hold

    def build_operator(self, sets: np.ndarray) -> DoseOperator:
        """Return the operator of `sets` [sets, beams], which holds indices of candidates."""

    def iter_matrix_rows(self, beams: tuple[int, ...]) -> Iterator[csr_array]:
        """Yield D of the set `beams` in blocks of rows, with one column per beamlet that is not padding."""
