"""J(S) for beam sets of one patient at one fidelity: batched, warm-started and cached by set."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from beamzero.cases.patient import Patient
from beamzero.dose.beamlets import BeamletGrid
from beamzero.dose.engines import DoseEngine, get_dose_engine
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.beams import BeamSet
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.influence import DoseOperator, Influence
from beamzero.dose.machine.linac import Mlc
from beamzero.dose.machine.model import Machine
from beamzero.dose.pencil import PencilBeam
from beamzero.fmo.angle_gradients import AngleDifferences, compute_angle_differences
from beamzero.fmo.config import SPHERE_VOXEL_FACTOR, FmoConfig
from beamzero.fmo.device import get_torch_device
from beamzero.fmo.evaluator import SolveRequest, UnfinishedSolve, evaluate_requests
from beamzero.fmo.solvers.extreme_weights import report_extreme_weights
from beamzero.fmo.solvers.factory import LbfgsSolver, make_solver
from beamzero.fmo.solvers.problem import Infeasible, ObjectiveBounds, Solution, scale_to_prescription
from beamzero.fmo.voxels import VoxelSet, choose_voxels
from beamzero.fmo.warm_starts import WarmStartCache, complete_warm_start
from beamzero.threads import map_in_parallel

# Limits of one batch. On a CPU the sets of a batch run on threads, warm-started from earlier batches.
BATCH_SETS = {"cpu": 8, "cuda": 1024}
BATCH_PAIRS = {"cpu": 20_000_000, "cuda": 80_000_000}  # of a voxel and a beam
SUPPLIED_PAIRS = 250_000  # a sparse matrix has hundreds of entries for each
KEPT_SOLUTIONS = 256
MIN_OBJECTIVE = 1e-12  # in logarithms and ratios of J


@dataclass(frozen=True)
class Setup:
    """Everything that J depends on, apart from the beam set and the fidelity."""

    patient: Patient
    machine: Machine
    candidates: Candidates
    weights: dict[str, float]  # by the protocol's structures
    family: str = "penalty"
    config: FmoConfig = field(default_factory=FmoConfig)
    sample_seed: int = 0
    # By structure and goal index: the factors by which tuning has raised the weights of the patient's goals.
    growth: dict[tuple[str, int], float] = field(default_factory=dict)
    mlc: Mlc | None = None  # whose leaves the rows of beamlets follow; None gives rows of equal height
    flash_mm: float = 0.0  # of skin flash in the delivered fluence, for which the full-fidelity grid has room
    # By structure, for each of its `Patient.elements`: the fraction of the penalty, which weights the voxel sample.
    importance: dict[str, np.ndarray] | None = None

    @property
    def engine(self) -> DoseEngine:
        return get_dose_engine(self.patient.case)

    @property
    def leaf_edges_mm(self) -> np.ndarray | None:
        return self.mlc.boundaries_mm if self.mlc else None


class Scorer:
    """Computes J, the objective at the optimal fluence, for beam sets.

    It uses the search fidelity of `setup`, or the full fidelity if `full`. It caches every J, and the latest solutions
    as warm starts for later solves.

    `traced` is a scorer whose voxel sample and traced beams are shared. Its setup may differ from `setup` only in the
    prescription, the limits and the weights, and it must have the same fidelity.
    """

    def __init__(self, setup: Setup, full: bool = False, traced: Scorer | None = None) -> None:
        patient, config = setup.patient, setup.config if setup.candidates.coplanar else setup.config.adapt_to_sphere()
        fidelity, device = config.full if full else config.search, get_torch_device(config.device)
        self.setup, self._fidelity = setup, fidelity
        # Full fidelity takes the same voxels in either geometry, so that both have one J.
        coplanar, importance = full or setup.candidates.coplanar, None if full else setup.importance
        self.voxels: VoxelSet = (
            traced.voxels
            if traced
            else choose_voxels(patient, fidelity.voxels, setup.sample_seed, coplanar, importance)
        )
        self.influence: Influence = (
            traced.influence if traced else _build_influence(setup, self.voxels.voxels, fidelity, device)
        )
        self.solver = make_solver(patient, self.voxels, setup.family, setup.weights, config, fidelity)
        self.scores: dict[BeamSet, float] = {}  # in the order solved
        self.unfinished: dict[BeamSet, UnfinishedSolve] = {}
        self.iterations = 0
        self._solutions: OrderedDict[BeamSet, Solution] = OrderedDict()
        self._device, has_grid = device, setup.engine.has_beamlet_grid
        separation_deg, beamlets = setup.candidates.separation_deg, self.influence.beamlets
        self._warm_starts = None if full else WarmStartCache(separation_deg, beamlets, has_grid, device)
        self._pairs = BATCH_PAIRS[device.type] if has_grid else SUPPLIED_PAIRS * config.width

    @property
    def calls(self) -> int:
        """The number of distinct sets that have been solved."""
        return len(self.scores)

    @property
    def grid(self) -> BeamletGrid | None:
        """The beamlet grid of every beam, or None for supplied matrices."""
        return self.influence.grid if isinstance(self.influence, PencilBeam) else None

    def release_influence(self) -> None:
        """Clear the cache of beams, which is most of a scorer's memory. Scores and solutions are retained."""
        self.influence = _build_influence(self.setup, self.voxels.voxels, self._fidelity, self._device)

    def score(self, sets: Sequence[BeamSet]) -> np.ndarray:
        """Return J of each of `sets`, [sets]. Sets may differ in size, and cached sets are not solved again."""
        return np.array([bounds.upper for bounds in evaluate_requests([SolveRequest(self, beams) for beams in sets])])

    def solve_sets(self, sets: list[BeamSet]) -> None:
        """Solve the new `sets` to convergence, in batches. `evaluate_requests` calls this."""
        for batch in self._iter_batches(sets):
            self._solve(batch)

    def advance_solves(self, allowances: dict[BeamSet, float]) -> None:
        """Start or continue each set of `allowances` for that many iterations. `evaluate_requests` calls this."""
        if not isinstance(solver := self.solver, LbfgsSolver):
            self.solve_sets(list(allowances))
            return
        for batch in self._iter_batches([beams for beams in allowances if beams not in self.unfinished]):
            self._start_solves(solver, batch)
        solves = {beams: self.unfinished.pop(beams) for beams in allowances}  # a solve that raises cannot continue

        def advance_solve(beams: BeamSet) -> None:
            solves[beams].run_iterations(allowances[beams])

        with report_extreme_weights(self.setup.patient, self.setup.weights, self.setup.growth):
            if all(solve.is_compiled for solve in solves.values()):
                map_in_parallel(advance_solve, solves)
            else:
                for beams in solves:
                    advance_solve(beams)
        for beams, solve in solves.items():
            if solve.solution:
                solver.record_iterations(solve.solution)
                self._store_solutions([beams], solve.solution)
            else:
                self.unfinished[beams] = solve

    def find_best(self, sets: Sequence[BeamSet]) -> BeamSet:
        """Return the one of `sets` with the lowest J, or raise `Infeasible` if none is feasible.

        Sets that cannot have the lowest J may be left unsolved.
        """
        failure = None
        for batch in self._iter_batches([beams for beams in dict.fromkeys(sets) if beams not in self.scores]):
            if isinstance(self.solver, LbfgsSolver):
                self._race(batch, min(self.scores.get(beams, np.inf) for beams in sets))
                continue
            for beams in batch:
                try:
                    self._solve([beams])
                except Infeasible as error:
                    failure = error
        if failure and not self.scores.keys() & set(sets):
            raise failure
        return min(sets, key=lambda beams: self.scores.get(beams, np.inf))

    def compute_relative_objective(self, objective: np.ndarray | float, reference: np.ndarray | float) -> np.ndarray:
        """Return log(`objective` / `reference`), or their scaled difference for the linear family."""
        if self.solver.scale is not None:
            return np.subtract(objective, reference) / self.solver.scale
        return np.log(np.maximum(objective, MIN_OBJECTIVE) / np.maximum(reference, MIN_OBJECTIVE))

    def get_solution(self, beams: BeamSet) -> Solution:
        """Return the solution of `beams` as a batch of one, solving again if it has been evicted from the cache."""
        if beams not in self._solutions:
            self._solve([beams])
        return self._solutions[beams]

    def get_dual(self, beams: BeamSet) -> Tensor:
        """Return the dual variable of each voxel's dose, [voxels], at the optimum of `beams`, which may be empty."""
        return self.get_solution(beams).dual[0] if beams else self.solver.compute_zero_dose_dual()

    def compute_dose_gy(self, beams: BeamSet, fluence: Tensor | None = None) -> np.ndarray:
        """Return the dose of `beams` on the case's grid, zero outside the body.

        `fluence` defaults to the optimal one.
        """
        fluence = self.get_solution(beams).fluence if fluence is None else fluence
        setup, patient = self.setup, self.setup.patient
        influence, voxels = self.influence, self.voxels.voxels
        if not self.voxels.is_whole_body(patient):  # some are in no structure of the protocol, or were not sampled
            influence, voxels = _build_influence(setup, patient.voxels, self._fidelity, self._device), patient.voxels
        dose = np.zeros(patient.grid.shape, dtype=np.float32)
        operator = influence.build_operator(np.array([beams]))
        dose.reshape(-1)[voxels] = operator.compute_dose(fluence)[0].cpu().numpy()
        return dose

    def compute_prices(self, beams: BeamSet, others: np.ndarray, scaled: bool) -> np.ndarray:
        """Return how much each of `others` violates the optimality conditions of `beams`, which may be empty.

        Returns a price for each of `others`: the norm of the negative part of its Dᵀ·dual. If `scaled`, each
        beamlet's column of D is first brought to unit weighted norm.
        """
        dual, prices = self.get_dual(beams), []
        for operator in self.iter_operators(others):
            violation = operator.apply_adjoint(dual[None])[0].clamp_(max=0)
            if scaled:
                violation /= operator.compute_column_energy(self.solver.curvature)[0].clamp_(min=1e-30).sqrt_()
            prices.append(violation.norm(dim=1))
        return torch.cat(prices).cpu().numpy()

    def iter_operators(self, beams: np.ndarray) -> Iterator[DoseOperator]:
        """Yield operators that cover `beams` in order, each of one set that is as large as memory allows."""
        step = max(1, min(self._pairs // len(self.voxels), self.influence.capacity))
        for first in range(0, len(beams), step):
            yield self.influence.build_operator(beams[None, first : first + step])

    def estimate_slopes(self, beams: BeamSet) -> AngleDifferences:
        """Return the relative change of J as each of `beams` rotates, estimated from the one solve of this set."""
        return self.estimate_batch_slopes([beams])[0]

    def estimate_batch_slopes(self, sets: Sequence[BeamSet]) -> list[AngleDifferences]:
        """Return the result of `estimate_slopes` for each of `sets`, computed in batches."""
        found, sides = {}, self.setup.candidates.sides
        if not self.setup.engine.has_beamlet_grid:  # no fluence can move to another beam, so there are no differences
            sides = np.zeros_like(sides)
        for batch in self._iter_batches(list(dict.fromkeys(sets))):
            solved = Solution.concatenate_batches([self.get_solution(beams) for beams in batch])
            rows, raw = compute_angle_differences(
                self.influence.build_operator, sides[np.array(batch)], solved.fluence, solved.dual
            )
            for row, beams in enumerate(batch):
                *indices, change = (field[rows == row] for field in raw)
                scale = self.solver.scale or max(self.scores[beams], MIN_OBJECTIVE)
                found[beams] = AngleDifferences._make([*indices, change / scale])
        return [found[beams] for beams in sets]

    def get_initial_fluence(self, sets: np.ndarray, operator: DoseOperator, separately: bool = False) -> Tensor:
        """Return the initial fluence [sets, beams, beamlets] for `sets` [sets, beams], from similar solved sets.

        Full fidelity always starts cold, so that a reported objective does not depend on what came before. If
        `separately`, no set's start depends on the other sets.
        """
        warm, prescription_gy = (
            self._warm_starts.find_initial_fluence(sets) if self._warm_starts else None,
            self.solver.prescription_gy,
        )
        if warm and warm[1].all():
            return warm[0].mul_(operator.aperture)
        if not warm:
            return scale_to_prescription(operator, operator.aperture, prescription_gy)
        has_match = torch.as_tensor(warm[1], device=self._device)
        return complete_warm_start(operator, warm[0], has_match, prescription_gy, separately)

    def _iter_batches(self, sets: list[BeamSet]) -> Iterator[list[BeamSet]]:
        """Yield `sets` in batches of equal set size, each within the capacity of one operator."""
        for size, group in groupby(sorted(sets, key=len), key=len):
            members = list(group)
            step = min(BATCH_SETS[self._device.type], self._pairs // (size * len(self.voxels)))
            if self.influence.capacity < len(self.setup.candidates):
                step = min(step, self.influence.capacity // size)
            step = max(step, 1)
            yield from (members[first : first + step] for first in range(0, len(members), step))

    @torch.inference_mode()
    def _solve(self, sets: list[BeamSet]) -> None:
        operator = self.influence.build_operator(np.array(sets))
        with report_extreme_weights(self.setup.patient, self.setup.weights, self.setup.growth):
            self._store_solutions(sets, self.solver.solve(operator, self.get_initial_fluence(np.array(sets), operator)))

    @torch.inference_mode()
    def _start_solves(self, solver: LbfgsSolver, sets: list[BeamSet]) -> None:
        """Add `sets`, which are one batch, to `unfinished`."""
        operator = self.influence.build_operator(np.array(sets))

        def solve_row(row: int) -> Generator[ObjectiveBounds, None, Solution]:
            single = operator.select_sets(torch.tensor([row], device=self._device))
            return (yield from solver.iterate_solve(single, self.get_initial_fluence(np.array([sets[row]]), single)))

        is_compiled = solver.uses_compiled_kernels(operator)
        if self._warm_starts:
            start = self.get_initial_fluence(np.array(sets), operator, separately=True)
            started = zip(*solver.start_descents(operator, start), strict=True)
            solves = [UnfinishedSolve(descent, is_compiled, [value]) for value, descent in started]
        else:  # at full fidelity a start is expensive, so it runs on the solve's own thread
            solves = [UnfinishedSolve(solve_row(row), is_compiled) for row in range(len(sets))]
        self.unfinished.update(zip(sets, solves, strict=True))

    def _race(self, sets: list[BeamSet], incumbent: float) -> None:
        """Advance `sets` a block at a time, and abandon those that cannot improve on `incumbent` or on each other."""
        bounds, running = dict.fromkeys(sets, ObjectiveBounds(-np.inf, np.inf)), sets
        while running:
            bounds.update(zip(running, evaluate_requests([SolveRequest(self, s, 1) for s in running]), strict=True))
            best = min(incumbent, *(each.upper for each in bounds.values()))
            running = [beams for beams in sets if beams in self.unfinished and bounds[beams].lower <= best]
        for beams in sets:
            self.unfinished.pop(beams, None)

    @torch.inference_mode()
    def _store_solutions(self, sets: list[BeamSet], solved: Solution) -> None:
        self.iterations += solved.iterations * len(sets)
        rows = solved.objective.tolist(), solved.objective.split(1), solved.fluence.split(1), solved.dual.split(1)
        for beams, value, objective, fluence, dual in zip(sets, *rows, strict=True):
            self.scores.setdefault(beams, value)
            self.unfinished.pop(beams, None)
            self._solutions[beams] = Solution(objective, fluence, solved.iterations, dual)
        while len(self._solutions) > max(KEPT_SOLUTIONS, len(sets)):
            self._solutions.popitem(last=False)
        if self._warm_starts:
            self._warm_starts.add_solutions(np.array(sets), solved.fluence)


def _build_influence(setup: Setup, voxels: np.ndarray, fidelity: Fidelity, device: torch.device) -> Influence:
    patient, cache_mb = setup.patient, setup.config.cache_mb
    if fidelity is not setup.config.full and not setup.candidates.coplanar:
        cache_mb *= SPHERE_VOXEL_FACTOR  # pricing goes through every beam, so all must still fit
    arguments = patient, setup.machine, setup.candidates.frames, voxels, fidelity, device, cache_mb
    padding_mm = setup.flash_mm if fidelity is setup.config.full else 0.0
    return setup.engine.build_influence(*arguments, leaf_edges_mm=setup.leaf_edges_mm, padding_mm=padding_mm)
