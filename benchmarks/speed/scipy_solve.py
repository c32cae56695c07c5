"""Runs SciPy's L-BFGS-B on a `DoseProblem`, with BeamZero's scaling and start, and no convergence test."""

from __future__ import annotations

import time
from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import Bounds, OptimizeResult, minimize
from torch import Tensor

from beamzero.fmo.solvers.problem import DoseProblem


@torch.inference_mode()
def measure_scipy(
    problem: DoseProblem, scaling: Tensor, start: Tensor, targets: Sequence[float]
) -> tuple[np.ndarray, int]:
    """Return the seconds [targets] until J first reaches each of `targets`, and the total evaluation count.

    SciPy's variables are the open beamlets of the fluence `start`, divided by `scaling`, whose computation is not
    timed. If SciPy stops before it reaches a target, that target gets the total time.
    """
    used = np.flatnonzero(problem.operator.aperture.cpu().numpy())
    scale, fluence = scaling.cpu().numpy().ravel()[used].astype(float), np.zeros(start.shape, dtype=np.float32)
    shared, seconds = torch.from_numpy(fluence), np.full(len(targets), np.inf)

    def compute_j(x: np.ndarray) -> tuple[float, np.ndarray]:
        fluence.reshape(-1)[used] = x * scale
        value, gradient = problem.evaluate_objective(shared.to(start.device))
        return value.item(), gradient.cpu().numpy().ravel()[used] * scale

    def check_j(intermediate_result: OptimizeResult) -> None:
        for index, target in enumerate(targets):
            if intermediate_result.fun <= target:
                seconds[index] = min(seconds[index], time.perf_counter() - started)
        if intermediate_result.fun <= min(targets):
            raise StopIteration

    x, started = start.cpu().numpy().ravel()[used] / scale, time.perf_counter()
    options = {"ftol": 0, "gtol": 0}
    result = minimize(compute_j, x, jac=True, method="L-BFGS-B", bounds=Bounds(0), callback=check_j, options=options)
    return np.minimum(seconds, time.perf_counter() - started), result.nfev
