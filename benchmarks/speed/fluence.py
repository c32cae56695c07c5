"""Compares fluence optimisation with SciPy's L-BFGS-B on a sparse influence matrix."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import Tensor

from beamzero.benchmarks.speed.scipy_solve import measure_scipy
from beamzero.benchmarks.speed.walk import SIBLINGS, replace_tolerance, sample_search_batches
from beamzero.benchmarks.timing import Row, make_row, measure_call
from beamzero.dose.geometry.beams import BeamSet
from beamzero.fmo.scorer import Scorer, Setup
from beamzero.fmo.solvers.factory import LbfgsSolver
from beamzero.fmo.solvers.problem import DoseProblem, Iterate, scale_to_prescription
from beamzero.planning.task import Task

TOLERANCE, SETS, SAMPLED = 1e-3, 1000, 6
NAMES = {("least_squares", False): "fmo_search", ("least_squares", True): "fmo_full"}


def measure_solver(task: Task, case: str) -> list[Row]:
    """Return a row for each objective and fidelity of `task`, labelled with `case`.

    SciPy is timed on a sample of the search's sets and extrapolated. Building its matrices is not timed.
    """
    rows = []
    for family in ("least_squares", "penalty"):
        setup = replace_tolerance(replace(task.setup, family=family), TOLERANCE)
        for full in (False, True):
            batches = [[task.rules.equispaced()]] if full else sample_search_batches(task.rules, SETS)
            Scorer(setup, full).score(batches[0])  # loads compiled code
            ours_s, scorer = measure_call(lambda: _solve_all(setup, full, batches))  # noqa: B023
            sets = list(scorer.scores)
            sample = sets[len(sets) // (2 * SAMPLED) :: -(-len(sets) // SAMPLED)]
            exact = Scorer(replace_tolerance(setup, TOLERANCE / 50), full)
            optima = exact.score(sample)
            seconds = np.mean([_measure_sparse(exact, sets, beams) for beams in sample]) * len(sets)
            error = float(np.max(scorer.score(sample) / optima - 1))
            name, label = NAMES.get((family, full), "fmo_penalty"), f"{case}, {'full' if full else 'search'}"
            rows.append(make_row(name, label, ours_s, "SciPy L-BFGS-B", float(seconds), error=error))
            if name == "fmo_search":
                rows[-1]["gram_blocks_alone_s"] = _measure_gram_blocks(exact, sets)
    return rows


def _solve_all(setup: Setup, full: bool, batches: list[list[BeamSet]]) -> Scorer:
    scorer = Scorer(setup, full)
    for batch in batches:
        scorer.score(batch)
    return scorer


def _measure_gram_blocks(scorer: Scorer, sets: list[BeamSet]) -> float:
    """Return the estimated seconds to build only the Gram blocks of `sets`, from precomputed dense matrices."""
    matrix = torch.from_numpy(
        np.concatenate([block.toarray() for block in scorer.influence.iter_matrix_rows(sets[0][:1])])
    )
    block_s = min(measure_call(lambda: matrix.T @ matrix)[0] for _ in range(5))
    return block_s * len({pair for beams in sets for pair in combinations_with_replacement(beams, 2)})


class _SparseOperator:
    """The explicit sparse matrix of one set, in SciPy."""

    def __init__(self, scorer: Scorer, beams: BeamSet) -> None:
        operator = scorer.influence.build_operator(np.array([beams]))
        self.aperture, self.grid = operator.aperture, operator.grid
        self._blocks = list(scorer.influence.iter_matrix_rows(beams))
        self._ends = np.cumsum([block.shape[0] for block in self._blocks])[:-1]

    def compute_dose(self, fluence: Tensor) -> Tensor:
        x = fluence[self.aperture > 0].cpu().numpy()
        return torch.from_numpy(np.concatenate([block @ x for block in self._blocks]))[None].to(fluence)

    def apply_adjoint(self, dual: Tensor) -> Tensor:
        parts = zip(self._blocks, np.split(dual[0].cpu().numpy(), self._ends), strict=True)
        gradient = torch.tensor(sum(block.T @ part for block, part in parts)).to(dual)
        return torch.zeros_like(self.aperture).masked_scatter_(self.aperture > 0, gradient)


@torch.inference_mode()
def _measure_sparse(exact: Scorer, sets: list[BeamSet], beams: BeamSet) -> float:
    """Return SciPy's seconds to solve `beams` on the sparse matrix, to within `TOLERANCE` of the optimum in `exact`.

    It is warm-started from the preceding `sets`, as BeamZero's solver is.
    """
    assert isinstance(exact.solver, LbfgsSolver)
    objective, operator = exact.solver.objective, exact.influence.build_operator(np.array([beams]))
    start = scale_to_prescription(operator, operator.aperture, objective.prescription_gy)
    if earlier := sets[: sets.index(beams)][-SIBLINGS:]:
        warm = Scorer(exact.setup)
        warm.score(earlier)
        start = warm.get_initial_fluence(np.array([beams]), operator)
    explicit = DoseProblem(_SparseOperator(exact, beams), objective)  # type: ignore[arg-type]
    scaling = Iterate.from_fluence(DoseProblem(operator, objective), start).scale
    return measure_scipy(explicit, scaling, start, [exact.scores[beams] * (1 + TOLERANCE)])[0][0]
