"""The dose and the roughness of the static beams that are optimised together with arcs."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from beamzero.dose.influence import DoseOperator
from beamzero.fmo.solvers.problem import Roughness


class StaticBeamModel:
    """One set of static beams on a CPU. Its variables are the open times of the beamlets in the apertures, [size]."""

    def __init__(self, operator: DoseOperator, smoothing: float) -> None:
        """`smoothing` is the weight of the roughness."""
        self._operator, self._roughness = operator, Roughness(operator, smoothing)
        self._is_open = operator.aperture > 0
        self.size = int(self._is_open.sum())

    def to_fluence(self, open_times: np.ndarray) -> Tensor:
        """Convert `open_times` to the engine's fluence [1, beams, beamlets]."""
        return torch.zeros(self._is_open.shape).masked_scatter_(self._is_open, torch.from_numpy(open_times).float())

    def compute_dose_gy(self, open_times: np.ndarray) -> np.ndarray:
        """Return the dose of `open_times`, [voxels]."""
        return self._operator.compute_dose(self.to_fluence(open_times))[0].numpy()

    def compute_gradient(self, dual: np.ndarray) -> np.ndarray:
        """Return the gradient of `dual`·dose with respect to the open times. `dual` is [voxels]."""
        return self._operator.apply_adjoint(torch.from_numpy(dual)[None])[self._is_open].numpy()

    def compute_roughness_gradient(self, open_times: np.ndarray) -> np.ndarray:
        """Return the gradient of the roughness, which itself is ½·`open_times`·gradient."""
        return self._roughness.compute_gradient(self.to_fluence(open_times))[self._is_open].numpy()

    def estimate_diagonal(self, curvature: np.ndarray) -> np.ndarray:
        """Estimate the Hessian's diagonal from the second derivatives `curvature` [voxels]."""
        energy = self._operator.compute_column_energy(torch.from_numpy(curvature))
        return (energy + self._roughness.diagonal)[self._is_open].numpy()
