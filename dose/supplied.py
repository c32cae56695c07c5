"""Dose from influence matrices that the user supplies, instead of the pencil beam."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from beamzero.cases.case import SuppliedInfluence


@dataclass
class MatrixOperator:
    """The `DoseOperator` of supplied matrices. Each set of a batch is one block of a block-diagonal matrix."""

    blocks: list[sparse.csr_array]  # per set, [voxels, beams × beamlets]
    aperture: Tensor
    grid: None = None
    _matrix: Tensor = field(init=False)
    _transpose: Tensor = field(init=False)

    def __post_init__(self) -> None:
        voxels, width = self.blocks[0].shape
        shape = voxels, len(self.blocks) * width
        shifted = [
            sparse.csr_array((b.data, b.indices + i * width, b.indptr), shape) for i, b in enumerate(self.blocks)
        ]
        matrix = sparse.vstack(shifted, format="csr")  # `block_diag` is far slower
        self._matrix, self._transpose = (self._to_torch(part) for part in (matrix, matrix.T.tocsr()))

    def compute_dose(self, fluence: Tensor) -> Tensor:
        return (self._matrix @ fluence.flatten()).view(len(fluence), -1)

    def apply_adjoint(self, dual: Tensor) -> Tensor:
        return (self._transpose @ dual.flatten()).view_as(self.aperture)

    def compute_column_energy(self, weights: Tensor) -> Tensor:
        squared = self._transpose.clone()
        squared.values().square_()
        return (squared @ weights.expand(len(self.blocks), -1).flatten()).view_as(self.aperture)

    def select_sets(self, sets: Tensor) -> MatrixOperator:
        return MatrixOperator([self.blocks[i] for i in sets.tolist()], self.aperture[sets])

    def select_voxels(self, rows: Tensor) -> MatrixOperator:
        return MatrixOperator([block[rows.cpu().numpy()] for block in self.blocks], self.aperture)

    def _to_torch(self, matrix: sparse.csr_array) -> Tensor:
        with warnings.catch_warnings(action="ignore"):  # torch calls its CSR support beta
            rows, columns, values = map(torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data))
            return torch.sparse_csr_tensor(rows, columns, values, matrix.shape, device=self.aperture.device)


class SuppliedMatrices:
    """The `Influence` of supplied matrices, which are loaded on demand into an LRU cache."""

    def __init__(self, supplied: SuppliedInfluence, voxels: np.ndarray, device: torch.device, cache_mb: int) -> None:
        self._supplied, self._voxels, self._device = supplied, voxels, device
        self._cache_bytes = cache_mb * 2**20
        self._cache: OrderedDict[int, sparse.csr_array] = OrderedDict()
        self.capacity = len(supplied.gantry_deg)
        self._counts = np.array(supplied.beamlets or [self._load_beam(beam).shape[1] for beam in range(self.capacity)])
        self.beamlets = int(self._counts.max())

    def build_operator(self, sets: np.ndarray) -> MatrixOperator:
        def pad_columns(beam: int) -> sparse.csr_array:
            matrix = self._load_beam(beam)
            return sparse.csr_array((matrix.data, matrix.indices, matrix.indptr), (matrix.shape[0], self.beamlets))

        blocks = [sparse.hstack([pad_columns(beam) for beam in beams], format="csr") for beams in sets.tolist()]
        exists = np.arange(self.beamlets) < self._counts[sets][..., None]
        return MatrixOperator(blocks, torch.tensor(exists, dtype=torch.float32, device=self._device))

    def iter_matrix_rows(self, beams: tuple[int, ...]) -> Iterator[sparse.csr_array]:
        yield sparse.hstack([self._load_beam(beam) for beam in beams], format="csr")

    def _load_beam(self, beam: int) -> sparse.csr_array:
        if beam not in self._cache:
            while sum(8 * matrix.nnz for matrix in self._cache.values()) > self._cache_bytes:
                self._cache.popitem(last=False)
            self._cache[beam] = sparse.csr_array(self._supplied.load(beam)[self._voxels], dtype=np.float32)
        self._cache.move_to_end(beam)
        return self._cache[beam]
