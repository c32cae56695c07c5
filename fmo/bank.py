"""Solves sets of many tasks as one batch of torch operations, whose number does not depend on the batch's size.

The beams and the objectives stay on the device. The iteration is that of `lbfgs`, as for a single task.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from beamzero.dose.bank import BankOperator, BeamBank, TracedAnatomy, stack_padded
from beamzero.dose.geometry.beams import hash_sets
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.device import get_torch_device
from beamzero.fmo.evaluator import TRACE_LENGTH, SolveProgress
from beamzero.fmo.objectives.smooth import SmoothObjective
from beamzero.fmo.solvers.lbfgs import BLOCK_SIZE, MIN_GPU_DROP_COUNT, TYPICAL_ITERATIONS, BatchDescent
from beamzero.fmo.solvers.problem import DoseProblem, Iterate, Roughness, Solution, compute_open_field_weights
from beamzero.fmo.warm_starts import MAX_DISTANCE_DEG, complete_warm_start

OBJECTIVE_ARRAYS = "lower_gy", "upper_gy", "under", "over", "slope", "prescription_gy"
MAX_OPERATOR_PAIRS = 200_000_000  # of a voxel and a beam in one operator of `iter_operators`, at about 60 bytes each


class BankObjective(NamedTuple):
    """A `SmoothObjective` without structure terms. It holds no tensor, as each would cost a process a file handle."""

    arrays: dict[str, np.ndarray]  # by the names in OBJECTIVE_ARRAYS
    smoothing: float

    @classmethod
    def from_objective(cls, objective: SmoothObjective) -> BankObjective:
        return cls({name: getattr(objective, name).numpy() for name in OBJECTIVE_ARRAYS}, objective.smoothing)


class BankTask(NamedTuple):
    """An `objective` on the voxels of the anatomy at the index `anatomy`."""

    anatomy: int
    objective: BankObjective


@dataclass
class _RunningSolves:
    """A batch of solves that advance together."""

    keys: np.ndarray  # [sets], ascending
    trace: np.ndarray  # as in `SolveProgress`
    iteration_counts: np.ndarray  # [sets], until each converged
    descent: BatchDescent

    def retain_solves(self, rows: np.ndarray) -> None:
        """Drop all solves but those at the ascending indices `rows`."""
        self.descent.filter_sets(torch.from_numpy(rows))
        self.keys, self.trace, self.iteration_counts = self.keys[rows], self.trace[rows], self.iteration_counts[rows]


class TaskBank:
    """Evaluates sets of `tasks` on `anatomies` at the search fidelity and on the device of `config`.

    `directions` [tasks, candidates, 3] are the beams' unit vectors. Sets are rows of `beam_count` candidate indices,
    padded at the end with -1. The bank retains every finished solution, and the unfinished solves of the latest call.
    """

    def __init__(
        self,
        anatomies: Sequence[TracedAnatomy],
        tasks: Sequence[BankTask],
        directions: np.ndarray,
        beam_count: int,
        config: FmoConfig,
    ) -> None:
        self.device = device = get_torch_device(config.device)
        self.beams, self._config, self._directions = BeamBank(anatomies, device, config.compiled), config, directions
        self._anatomy_indices = np.array([task.anatomy for task in tasks])
        arrays = {name: stack_padded([task.objective.arrays[name] for task in tasks]) for name in OBJECTIVE_ARRAYS}
        self.objective = SmoothObjective(terms=(), smoothing=0.0, **{name: a.to(device) for name, a in arrays.items()})
        grids, host = [anatomies[task.anatomy].grid for task in tasks], torch.device("cpu")
        weights = [
            compute_open_field_weights(g, t.objective.smoothing, host) for g, t in zip(grids, tasks, strict=True)
        ]
        links = [self.beams.pad_maps(each[:, 0], grid) for (each, _), grid in zip(weights, grids, strict=True)]
        self.open_links = torch.stack(links, dim=1).to(device)  # [2, tasks, 1, beamlets]
        self.smoothing_diagonals = torch.tensor([diagonal for _, diagonal in weights], device=device)
        self.beamlet_counts = torch.tensor([float(grid.size) for grid in grids], device=device)
        # The finished solves, starting with each task's empty set.
        self._keys = hash_sets(np.arange(len(tasks)), np.full((len(tasks), 1), -1))
        value, self._duals = self.objective.evaluate(torch.zeros_like(self.objective.slope))
        self._values, self._fluence = value.cpu().numpy(), value.new_zeros(len(tasks), beam_count, links[0].shape[-1])
        self._iteration_counts = np.zeros(len(tasks), dtype=int)
        self._running: _RunningSolves | None = None

    @torch.inference_mode()
    def evaluate_sets(
        self, tasks: np.ndarray, sets: np.ndarray, parents: np.ndarray, allowance: float
    ) -> SolveProgress:
        """Advance the solves of `sets` [sets, beams] of `tasks` [sets] by `allowance` iterations, or until all finish.

        If all unfinished ones were in the previous call, they continue. Otherwise they start from the fluence of
        `parents` [sets, beams], each of which is finished or empty.
        """
        keys = hash_sets(tasks, sets)
        pending = np.flatnonzero(self._find_finished(keys) < 0)
        pending_keys, first_rows = np.unique(keys[pending], return_index=True)
        if len(pending):
            if (running := self._running) and np.isin(pending_keys, running.keys).all():
                running.retain_solves(running.keys.searchsorted(pending_keys))
            else:
                rows, self._running = pending[first_rows], None  # which frees the abandoned solves first
                self._running = running = self._start_solves(pending_keys, tasks[rows], sets[rows], parents[rows])
            self._advance_solves(running, allowance)
        stored = self._find_finished(keys)
        trace = self._values[stored, None].repeat(TRACE_LENGTH, axis=1)
        progress = SolveProgress(trace, self._iteration_counts[stored], stored >= 0)
        if self._running and len(rows := np.flatnonzero(stored < 0)):
            progress.trace[rows] = self._running.trace[self._running.keys.searchsorted(keys[rows])]
            progress.iteration_counts[rows] = self._running.descent.iteration_count
        return progress

    def get_solutions(self, tasks: np.ndarray, sets: np.ndarray) -> Solution:
        """Return the solutions of `sets` [sets, beams] of `tasks` [sets], each of which is finished or empty."""
        if ((stored := self._find_finished(hash_sets(tasks, sets))) < 0).any():
            raise KeyError(f"the set {sets[stored.argmin()].tolist()} has no finished solve")
        rows, values = (torch.as_tensor(array, device=self.device) for array in (stored, self._values[stored]))
        return Solution(values, self._fluence[rows], 0, self._duals[rows])

    def build_operator(self, tasks: np.ndarray, sets: np.ndarray) -> BankOperator:
        """Return the dose operator of `sets` [sets, beams] of `tasks` [sets]."""
        return self.beams.build_operator(self._anatomy_indices[tasks], sets)

    def iter_operators(self, tasks: np.ndarray, beams: np.ndarray) -> Iterator[BankOperator]:
        """Yield operators that cover the columns of `beams` [sets, beams] of `tasks` [sets], as memory allows."""
        step = max(1, MAX_OPERATOR_PAIRS // (len(tasks) * self.beams.voxel_count))
        for first in range(0, beams.shape[1], step):
            yield self.build_operator(tasks, beams[:, first : first + step])

    def _find_finished(self, keys: np.ndarray) -> np.ndarray:
        """Return the index of each of `keys` among the finished solves, or -1."""
        order = self._keys.argsort()
        indices = order[np.minimum(self._keys[order].searchsorted(keys), len(order) - 1)]
        return np.where(self._keys[indices] == keys, indices, -1)

    def _start_solves(
        self, keys: np.ndarray, tasks: np.ndarray, sets: np.ndarray, parents: np.ndarray
    ) -> _RunningSolves:
        operator = self.build_operator(tasks, sets)
        problem = _BankProblem(self, operator, torch.as_tensor(tasks, device=self.device))
        own, inherited = (self._directions[tasks[:, None], beams] for beams in (sets, parents))
        cosines = np.where(parents[:, None] >= 0, own @ inherited.swapaxes(1, 2), -1)
        has_match = (cosines.max(axis=2) >= np.cos(np.radians(MAX_DISTANCE_DEG))) | (sets < 0)
        nearest = torch.as_tensor(cosines.argmax(axis=2) + sets.shape[1] * np.arange(len(sets))[:, None])
        maps = self.get_solutions(tasks, parents).fluence.flatten(0, 1)[nearest.to(self.device)]
        mask, prescription_gy = torch.as_tensor(has_match, device=self.device), problem.objective.prescription_gy
        first = Iterate.from_fluence(problem, complete_warm_start(operator, maps, mask, prescription_gy, True))
        descent = BatchDescent(problem, first, self._config.search.tolerance, self._config, TYPICAL_ITERATIONS)
        trace = first.value.cpu().numpy()[:, None].repeat(TRACE_LENGTH, axis=1)
        return _RunningSolves(keys, trace, np.zeros(len(keys), dtype=int), descent)

    def _advance_solves(self, running: _RunningSolves, allowance: float) -> None:
        descent = running.descent
        while allowance > 0 and not descent.is_converged.all():
            if descent.is_converged.sum() >= max(MIN_GPU_DROP_COUNT, len(running.keys) // 2):
                self._store_finished(running)
                running.retain_solves(np.flatnonzero(~descent.is_converged.numpy()))
            running.iteration_counts += BLOCK_SIZE * ~descent.is_converged.numpy()
            running.trace = np.column_stack([running.trace[:, 1:], descent.run_block().value.numpy()])
            allowance -= BLOCK_SIZE
        self._store_finished(running)

    def _store_finished(self, running: _RunningSolves) -> None:
        finished, work = np.flatnonzero(running.descent.is_converged.numpy()), running.descent.work
        rows = torch.as_tensor(finished, device=self.device)
        self._keys = np.concatenate([self._keys, running.keys[finished]])
        self._values = np.concatenate([self._values, running.trace[finished, -1]])
        self._iteration_counts = np.concatenate([self._iteration_counts, running.iteration_counts[finished]])
        self._fluence = torch.cat([self._fluence, work.iterate.fluence[rows]])
        self._duals = torch.cat([self._duals, work.problem.objective.evaluate(work.iterate.dose)[1][rows]])


class _BankProblem(DoseProblem):
    """The problem of the sets of `operator`, which belong to `tasks` [sets] of `bank`."""

    operator: BankOperator

    def __init__(self, bank: TaskBank, operator: BankOperator, tasks: Tensor) -> None:
        self._bank, self._tasks, self.operator, self._price = bank, tasks, operator, None
        arrays = {name: getattr(bank.objective, name)[tasks] for name in OBJECTIVE_ARRAYS}
        self.objective, self.roughness = replace(bank.objective, **arrays), _BankRoughness(bank, operator, tasks)

    def select_sets(self, sets: Tensor) -> _BankProblem:
        return _BankProblem(self._bank, self.operator.select_sets(sets), self._tasks[sets])


class _BankRoughness(Roughness):
    def __init__(self, bank: TaskBank, operator: BankOperator, tasks: Tensor) -> None:
        diagonals = bank.smoothing_diagonals[tasks][:, None, None]
        self._set_weights(operator.aperture, bank.open_links[:, tasks], diagonals, bank.beams.map_shape[1])
