"""Compares solve times with the release's, at equal true accuracy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from beamzero.benchmarks.release.contestants import RELEASE, Response, TreeRunner, run_interleaved, sum_key
from beamzero.benchmarks.speed.walk import load_default_task, sample_search_batches
from beamzero.benchmarks.timing import Row, make_row

STEP = 1.4  # the factor by which our tolerance is tightened at a time
LOOSENINGS = (2.0, 2.0, 2**0.5, 2**0.25)  # the factors by which it is loosened, each if the errors allow
SEARCH_SETS, STRIDE = 160, 7  # coprime with the batch size, so the sample has every index in one
FULL_SETS, FULL_SETS_APART = 3, 100  # the count and the stride along the random walk

Batches = list[list[list[float]]]  # of sets of gantry angles


@dataclass(frozen=True)
class Workload:
    """Solves of one kind. Each of `pieces` is a case and its batches, which one new scorer solves."""

    name: str
    pieces: list[tuple[str, Batches]]
    full: bool = False
    objective: str = "penalty"
    rounds: int = 2
    sample_every: int = 1  # stride of the sets whose true error is measured
    reference: float = 30.0  # divides the default tolerance for the reference optima

    def solve_piece(self, case: str, batches: Batches, side: TreeRunner, tightening: float = 1.0) -> Response:
        """Solve `batches` of `case` on `side`, with the default tolerance divided by `tightening`."""
        settings = {"full": self.full, "objective": self.objective, "tightening": tightening}
        return side.send_request("solve", case=case, batches=batches, **settings)

    def run_on(self, sides: Sequence[TreeRunner], tightening: float = 1.0) -> list[list[Response]]:
        """Solve every piece on each of `sides`, and return the fastest responses [sides][pieces]."""
        jobs = [partial(self.solve_piece, *piece, tightening=tightening) for piece in self.pieces]
        return run_interleaved(sides, jobs, self.rounds)

    def solve_optima(self, side: TreeRunner) -> list[np.ndarray]:
        """Return the optimal J of each piece's sampled sets on `side`, which also warms that side up."""
        optima = []
        for case, batches in self.pieces:
            sample = [[angles_deg] for batch in batches for angles_deg in batch][:: self.sample_every]
            optima.append(np.array(self.solve_piece(case, sample, side, self.reference)["scores"]))
        return optima

    def get_errors(self, responses: list[Response], optima: list[np.ndarray]) -> np.ndarray:
        """Return the mean and maximum error [2] of `responses`, relative to `optima` or a linear objective's scale."""
        errors = np.concatenate(
            [
                np.abs(response["scores"][:: self.sample_every] - optimum) / (response["scale"] or optimum)
                for response, optimum in zip(responses, optima, strict=True)
            ]
        )
        return np.array([errors.mean(), errors.max()])


def sample_batches(case: str, count: int) -> Batches:
    """Return `count` sets of gantry angles in degrees for `case`, in the batches of a simulated search."""
    rules = load_default_task(case).rules
    return [
        [rules.candidates.gantry_deg[list(s)].tolist() for s in batch] for batch in sample_search_batches(rules, count)
    ]


def make_search_load(cases: list[str]) -> Workload:
    return Workload("solves", [(case, sample_batches(case, SEARCH_SETS)) for case in cases], sample_every=STRIDE)


def make_full_load(cases: list[str]) -> Workload:
    return Workload("full_solve", [piece for case in cases for piece in _sample_sets(case, FULL_SETS)], full=True)


def make_linear_load(cases: list[str]) -> Workload:
    """Return one linear solve of the first of `cases`, as the release takes minutes to find a reference optimum."""
    return Workload("linear_solve", _sample_sets(cases[0], 1), full=True, objective="linear", rounds=1, reference=5.0)


def _sample_sets(case: str, count: int) -> list[tuple[str, Batches]]:
    """Return `count` pieces for `case`, each of one beam set."""
    sets = [angles_deg for batch in sample_batches(case, count * FULL_SETS_APART) for angles_deg in batch]
    return [(case, [[angles_deg]]) for angles_deg in sets[::FULL_SETS_APART]]


def compare_solves(work: Workload, ours: TreeRunner, release: TreeRunner, label: str) -> Row:
    """Return a row with the seconds per solve of `work`, for `ours` and `release`.

    Our tolerance is the loosest tried at which neither our mean nor our maximum error exceeds the release's.
    `same_accuracy` is false if that tolerance would be too close to the reference's for the error to be measured.
    """
    our_optima, release_optima = work.solve_optima(ours), work.solve_optima(release)
    at_default, baseline = work.run_on([ours, release])
    allowed, default_errors = work.get_errors(baseline, release_optima), work.get_errors(at_default, our_optima)
    responses, errors, tightening = at_default, default_errors, 1.0
    while (errors > allowed).any() and STEP * tightening <= work.reference / 2:
        tightening *= STEP
        (responses,) = work.run_on([ours], tightening)
        errors = work.get_errors(responses, our_optima)
    for step in LOOSENINGS if tightening == 1 else ():
        (looser,) = work.run_on([ours], tightening / step)
        if (work.get_errors(looser, our_optima) <= allowed).all():
            responses, errors, tightening = looser, work.get_errors(looser, our_optima), tightening / step
    count = sum(len(response["scores"]) for response in baseline)
    metrics = {"same_accuracy": bool((errors <= allowed).all()), "tolerance_tightened_by": tightening}
    metrics |= {"ratio_at_default": sum_key(baseline) / sum_key(at_default), "sets": count}
    metrics["sets_sampled"] = sum(map(len, our_optima))
    for prefix, (mean, worst) in {"": errors, "default_": default_errors, "baseline_": allowed}.items():
        metrics |= {f"{prefix}mean_error": mean, f"{prefix}worst_error": worst}
    metrics |= {"iterations": sum_key(responses, "iterations") / count}
    metrics |= {"baseline_iterations": sum_key(baseline, "iterations") / count}
    return make_row(
        f"release_{work.name}", label, sum_key(responses) / count, RELEASE, sum_key(baseline) / count, **metrics
    )
