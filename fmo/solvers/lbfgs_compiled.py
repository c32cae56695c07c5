"""The primitives of `lbfgs` for one set on a CPU, as Numba kernels. `lbfgs_torch` documents each of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from beamzero.dose.factored import CompiledOperator
from beamzero.dose.influence import DoseOperator
from beamzero.dose.kernels import subroutine, tables
from beamzero.fmo.objectives.smooth import SmoothObjective
from beamzero.fmo.solvers.problem import HISTORY_LENGTH, DoseProblem, Iterate, Solution

ZERO = np.float32(0)


def can_compile(operator: DoseOperator, objective: SmoothObjective) -> bool:
    """Return whether `operator` is the pencil beam on a CPU and `objective` has only per-voxel penalties."""
    return isinstance(operator, CompiledOperator) and type(objective) is SmoothObjective and not objective.terms


class CompiledBuffers(NamedTuple):
    """One set's problem and vectors. Beamlet vectors omit the padding, which halves the history's size."""

    beams: tables.Beams
    indices: np.ndarray  # of those beamlets in the flat maps
    links: np.ndarray  # [2, flat maps]: see `Roughness`
    lower_gy: np.ndarray
    upper_gy: np.ndarray
    under: np.ndarray
    over: np.ndarray
    slope: np.ndarray
    dose: np.ndarray
    scale: np.ndarray
    x: np.ndarray
    gradient: np.ndarray
    cost_gradient: np.ndarray
    step: np.ndarray
    cost_step: np.ndarray
    dose_step: np.ndarray
    dual: np.ndarray
    maps: np.ndarray  # [2, beams, across, up]: scratch, of which the first stays zero at padding
    history: np.ndarray  # [MEMORY, 2, beamlets], a circular buffer
    inverse_sy: np.ndarray  # [MEMORY]
    slot: np.ndarray  # [1]

    @classmethod
    def build_per_set(cls, problem: DoseProblem, initial: Iterate) -> Iterator[CompiledBuffers]:
        """Yield a workspace for each set of `problem`, starting at the iterate `initial`."""
        assert isinstance(problem.operator, CompiledOperator)
        f, links, doses = problem.objective, problem.roughness.links.numpy(), initial.dose.numpy()
        fixed = [np.ascontiguousarray(a.numpy()) for a in (f.lower_gy, f.upper_gy, f.under, f.over, f.slope)]
        padded = [a.numpy() for a in (initial.scale, initial.x, initial.gradient, initial.cost_gradient)]
        for row, beams in enumerate(problem.operator.sets):
            indices, set_links = np.flatnonzero(beams.aperture != 0), np.ascontiguousarray(links[:, row]).reshape(2, -1)
            vectors = (a[row].take(indices) for a in padded)
            scratch = (np.empty(size, np.float32) for size in (len(indices), len(indices), *[doses.shape[1]] * 2))
            maps = np.zeros((2, *beams.aperture.shape), np.float32)
            history = (
                np.empty((HISTORY_LENGTH, 2, len(indices)), np.float32),
                np.zeros(HISTORY_LENGTH),
                np.zeros(1, np.int64),
            )
            geometry = beams, indices.astype(np.uint32), set_links
            yield cls._make((*geometry, *fixed, doses[row], *vectors, *scratch, maps, *history))

    def build_solution(self, value: float, iterations: int) -> Solution:
        """Return the current iterate with J = `value`. Its dual is valid only directly after an accepted step."""
        fluence = np.zeros((1, len(self.beams.slots), self.beams.aperture[0].size), np.float32)
        fluence.put(self.indices, self.x * self.scale)
        return Solution(torch.tensor([value]), torch.from_numpy(fluence), iterations, torch.from_numpy(self.dual[None]))


@subroutine
def where(condition: bool, if_true: float, if_false: float) -> float:
    return if_true if condition else if_false


@subroutine
def is_known_true(condition: bool) -> bool:
    return condition


@subroutine
def propose_step(work: CompiledBuffers, hessian_scale: float, step_factor: float) -> tuple[float, float, float]:
    x, gradient, step, scale, indices = work.x, work.gradient, work.step, work.scale, work.indices
    fluence, roughness, cost_step = work.maps[0].ravel(), work.maps[1].ravel(), work.cost_step
    for i in range(len(x)):
        step[i] = gradient[i] if (x[i] > 0) | (gradient[i] < 0) else ZERO
    _apply_inverse_hessian(work.history, work.inverse_sy, work.slot[0], hessian_scale, step)
    factor = np.float32(-step_factor)
    for i in range(len(x)):
        step[i] = max(factor * step[i], -x[i]) if (x[i] > 0) | (gradient[i] < 0) else ZERO
    for i in range(len(x)):
        fluence[indices[i]] = step[i] * scale[i]
    tables.write_dose(work.beams, work.maps[0], work.dose_step)
    _compute_roughness_gradient(work.links, work.maps.shape[3], fluence, roughness)
    for i in range(len(x)):
        cost_step[i] = roughness[indices[i]] * scale[i]
    return _compute_dot(gradient, step), _compute_dot(work.cost_gradient, step), _compute_dot(cost_step, step)


@subroutine
def evaluate_penalty(work: CompiledBuffers, length: float) -> tuple[float, float]:
    dose, step, dual, slope, fraction = work.dose, work.dose_step, work.dual, work.slope, np.float32(length)
    value = 0.0
    for v in range(len(dose)):
        dual[v] = slope[v]
        value += slope[v] * (dose[v] + fraction * step[v])
    for layer in range(len(work.over)):
        lower, upper, under, over = work.lower_gy[layer], work.upper_gy[layer], work.under[layer], work.over[layer]
        doubled = 0.0
        for v in range(len(dose)):
            trial = dose[v] + fraction * step[v]
            above, below = max(trial - upper[v], ZERO), min(trial - lower[v], ZERO)
            derivative = above * over[v] + below * under[v]
            dual[v] += derivative
            doubled += derivative * (above + below)
        value += doubled / 2
    return value, _compute_dot(dual, step)


@subroutine
def apply_step(work: CompiledBuffers, length: float, accepted: bool) -> tuple[float, float]:
    tables.write_adjoint(work.beams, work.dual, work.maps[1])
    s, y, fraction = work.history[work.slot[0], 0], work.history[work.slot[0], 1], np.float32(length)
    x, step, gradient, adjoint, scale = work.x, work.step, work.gradient, work.maps[1].ravel(), work.scale
    cost_gradient, cost_step, indices = work.cost_gradient, work.cost_step, work.indices
    for i in range(len(x)):
        y[i] = adjoint[indices[i]] * scale[i] + cost_gradient[i] + fraction * cost_step[i] - gradient[i]
    if accepted:
        _add_scaled(gradient, 1.0, y)
        _add_scaled(cost_gradient, length, cost_step)
        _add_scaled(work.dose, length, work.dose_step)
        for i in range(len(x)):
            x[i] = max(x[i] + fraction * step[i], ZERO)
    for i in range(len(x)):
        s[i], y[i] = fraction * step[i], y[i] if step[i] != 0 else ZERO
    return _compute_dot(s, y), _compute_dot(y, y)


@subroutine
def store_pair(work: CompiledBuffers, inverse_sy: float) -> None:
    work.inverse_sy[work.slot[0]] = inverse_sy
    work.slot[0] = (work.slot[0] + 1) % HISTORY_LENGTH


@subroutine
def _apply_inverse_hessian(
    history: np.ndarray, inverse_sy: np.ndarray, oldest: int, hessian_scale: float, q: np.ndarray
) -> None:
    """Multiply `q` in place by the inverse Hessian of `history`, with the two-loop recursion."""
    alphas = np.empty(HISTORY_LENGTH)
    for age in range(HISTORY_LENGTH):
        slot = (oldest - 1 - age) % HISTORY_LENGTH
        if inverse_sy[slot]:
            alphas[slot] = inverse_sy[slot] * _compute_dot(history[slot, 0], q)
            _add_scaled(q, -alphas[slot], history[slot, 1])
    for i in range(len(q)):
        q[i] *= np.float32(hessian_scale)
    for age in range(HISTORY_LENGTH):
        slot = (oldest + age) % HISTORY_LENGTH
        if inverse_sy[slot]:
            _add_scaled(q, alphas[slot] - inverse_sy[slot] * _compute_dot(history[slot, 1], q), history[slot, 0])


@subroutine
def _compute_roughness_gradient(links: np.ndarray, up: int, fluence: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = 0
    for axis in range(2):
        stride = up if axis else 1
        link, shifted, out_shifted = links[axis], fluence[stride:], out[stride:]
        for i in range(len(shifted)):
            out[i] -= link[i] * (shifted[i] - fluence[i])
        for i in range(len(shifted)):
            out_shifted[i] += link[i] * (shifted[i] - fluence[i])


@subroutine
def _compute_dot(first: np.ndarray, second: np.ndarray) -> float:
    total = ZERO
    for i in range(len(first)):
        total += first[i] * second[i]
    return np.float64(total)


@subroutine
def _add_scaled(total: np.ndarray, factor: float, values: np.ndarray) -> None:
    single = np.float32(factor)
    for i in range(len(total)):
        total[i] += single * values[i]
