"""Reads the doses in structures from the doses of an optimiser's rows."""

from __future__ import annotations

from functools import cache

import numpy as np

from beamzero.cases.dose_sample import DoseSample
from beamzero.cases.patient import Patient
from beamzero.cases.voxel_blocks import fill_blocks
from beamzero.fmo.voxels import VoxelSet
from beamzero.planning.goals.metrics import SampleGetter


class RowDoseReader:
    """Prepared once for a patient and a voxel set.

    With all of a patient's elements, it interpolates inside the contours as the reported metrics do. With a sample,
    each row's dose represents the row's volume.
    """

    def __init__(self, patient: Patient, voxels: VoxelSet, rows: dict[str, np.ndarray]) -> None:
        """`rows` has the indices of the rows of `voxels` inside each of `patient.volumes`."""
        self._patient, self._voxels = patient, voxels
        self._rows: dict[str | None, np.ndarray] = {None: np.arange(len(voxels))}
        self._rows.update(rows.items())
        self._weights = voxels.compute_volumes_cc(patient) / patient.grid.voxel_cc
        is_complete = voxels.bits is not None and len(voxels) == sum(map(len, patient.element_voxels.values()))
        self._has_dose = self._scatter_rows(np.ones(len(voxels), dtype=bool)) if is_complete else None
        if voxels.bits is None:  # whole voxels: repeat each row once for each voxel that it represents
            self._rows = {
                name: np.repeat(indices, np.diff(np.rint(np.cumsum(self._weights[indices])), prepend=0).astype(int))
                for name, indices in self._rows.items()
            }

    def read_doses(self, row_dose_gy: np.ndarray) -> SampleGetter:
        """Return the sample of each structure, given the dose of each row, [rows]."""
        patient, has_dose = self._patient, self._has_dose
        if has_dose is None:
            return cache(lambda name: self._select_rows(row_dose_gy, self._rows[name]))
        dose_gy = self._scatter_rows(row_dose_gy)
        return cache(lambda name: patient.get_sample_points(name).sample_dose(dose_gy, has_dose))

    def _scatter_rows(self, row_values: np.ndarray) -> np.ndarray:
        """Return a volume with the value of each row, [rows], in the voxels that it represents."""
        volume = np.zeros(self._patient.grid.shape, dtype=row_values.dtype)
        volume.reshape(-1)[self._voxels.voxels] = row_values
        if self._patient.represented_counts is not None:
            fill_blocks(volume, self._patient.represented_counts)
        return volume

    def _select_rows(self, row_dose_gy: np.ndarray, rows: np.ndarray) -> DoseSample:
        voxel_cc = self._patient.grid.voxel_cc
        if not len(rows):
            return DoseSample(np.zeros(1), voxel_cc)
        weights = None if self._voxels.bits is None else self._weights[rows]
        return DoseSample(row_dose_gy[rows], voxel_cc, weights, self._voxels.voxels[rows])
