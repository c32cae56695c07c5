"""The goal tuner's problem for arcs, which corrects a model on sampled voxels by the computed dose of all voxels."""

from __future__ import annotations

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from beamzero.delivery.arcs.descent import evaluate_objective, minimise_dose_function
from beamzero.delivery.arcs.model import ArcDoseModel
from beamzero.fmo.objectives.smooth import SmoothObjective
from beamzero.fmo.scorer import Setup
from beamzero.fmo.solvers.factory import SCREENING_MARGIN_GY
from beamzero.fmo.voxels import VoxelSet
from beamzero.planning.goals.tuning import TuningProblem

TUNING_ITERATIONS = 30


class ArcTuningProblem(TuningProblem):
    """The goal tuner's problem on all of `voxels`, in which a trial's fluence is the arcs' variables.

    A row's dose is its computed reference dose plus the change that `model` gives at its nearest voxel.
    """

    def __init__(self, setup: Setup, model: ArcDoseModel, voxels: VoxelSet) -> None:
        super().__init__(setup, model.operator, voxels, ranks_by_dose=True)
        self.model, self._rows, get_offsets_mm = model, voxels.voxels, setup.patient.compute_offsets_mm
        self._nearest = KDTree(get_offsets_mm(model.voxels).T).query(get_offsets_mm(self._rows).T)[1]
        self._residual_gy = np.zeros(len(voxels), dtype=np.float32)

    def set_reference(self, variables: np.ndarray, dose_gy: np.ndarray) -> None:
        """Make the problem exact at `variables`, whose dose on the case's grid is `dose_gy`."""
        self._residual_gy = dose_gy.reshape(-1)[self._rows] - self.model.compute_dose_gy(variables)[self._nearest]

    def compute_dose_gy(self, fluence: Tensor) -> np.ndarray:
        return self.model.compute_dose_gy(fluence.numpy())[self._nearest] + self._residual_gy

    def minimise_objective(
        self, objective: SmoothObjective, start: Tensor, iteration_count: int = TUNING_ITERATIONS
    ) -> Tensor:
        """Return the variables after `iteration_count` iterations from `start`, on the rows near their limits."""
        start_gy, voxel_count = torch.from_numpy(self.compute_dose_gy(start)), len(self.model.voxels)
        is_near = start_gy > objective.upper_gy.amin(dim=0) - SCREENING_MARGIN_GY
        rows = (objective.essential | is_near).nonzero().squeeze(1)
        screened, nearest, residual_gy = (
            objective.select_rows(rows),
            self._nearest[rows.numpy()],
            self._residual_gy[rows.numpy()],
        )
        slope = np.bincount(self._nearest, objective.slope.numpy(), voxel_count)

        def evaluate_dose(dose_gy: np.ndarray) -> tuple[float, np.ndarray]:
            value, dual = evaluate_objective(screened, dose_gy[nearest] + residual_gy)
            return value + slope @ dose_gy, (slope + np.bincount(nearest, dual, voxel_count)).astype(np.float32)

        curvature = np.bincount(self._nearest, objective.estimate_local_curvature(start_gy[None])[0], voxel_count)
        return torch.from_numpy(
            minimise_dose_function(self.model, evaluate_dose, curvature, start.numpy(), iteration_count)
        )
