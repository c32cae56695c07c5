"""Find the class solution: the one set of angles with the best mean J over a cohort."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beamzero.dose.geometry.beams import BeamSet
from beamzero.errors import InputError
from beamzero.fmo.scorer import Scorer
from beamzero.planning.attempt import Attempt, ProgressCallback, ignore_progress
from beamzero.planning.config import PlanConfig
from beamzero.planning.selectors.classical import run_annealing
from beamzero.planning.task import Task


class CohortScorer(Scorer):
    """Scores a set by the geometric mean of J relative to each patient's equispaced plan."""

    def __init__(self, tasks: list[Task]) -> None:
        self._members = [(Scorer(task.setup), task.rules.equispaced()) for task in tasks]
        self.scores = {}

    def score(self, sets: Sequence[BeamSet]) -> np.ndarray:
        """Return the geometric mean of relative J for each of `sets`, [sets]."""
        excess = [
            scorer.compute_relative_objective(scorer.score(sets), scorer.score([reference]))
            for scorer, reference in self._members
        ]
        scores = np.exp(np.mean(excess, axis=0))
        self.scores.update(zip(sets, scores.tolist(), strict=True))
        return scores

    def compute_relative_objective(self, objective: np.ndarray | float, reference: np.ndarray | float) -> np.ndarray:
        """Return log(`objective` / `reference`) times the square root of the patient count.

        A mean over patients varies less than one patient's J, and the factor lowers the annealing temperature to match.
        """
        return np.log(np.divide(objective, reference)) * np.sqrt(len(self._members))


def fit_class_solution(
    tasks: list[Task], config: PlanConfig, progress: ProgressCallback = ignore_progress
) -> tuple[list[float], float]:
    """Anneal one beam set over `tasks`. Return its angles in the patient's frame and its mean J over equispaced J."""
    angles = tasks[0].setup.candidates.patient_deg
    if any(not np.array_equal(task.setup.candidates.patient_deg, angles) for task in tasks):
        raise InputError("a class solution needs patients with the same position and candidate beams")
    config = replace(config, annealing=replace(config.annealing, start="equispaced"))  # a cohort has no duals
    attempt = Attempt(tasks[0], config, progress=progress)
    attempt.scorer = CohortScorer(tasks)
    beams = run_annealing(attempt)
    return sorted(angles[list(beams)].tolist()), attempt.objectives[beams]
