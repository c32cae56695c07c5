"""The solves of a single task, for the algorithms that play one episode at a time."""

from collections.abc import Sequence

import numpy as np

from beamzero.agent.observations import Observer
from beamzero.dose.geometry.beams import BeamSet
from beamzero.fmo.scorer import Scorer
from beamzero.planning.task import Task
from beamzero.timing import StageTimer

COVER_FRACTION = 0.6  # of the directions that planning observes: many small tasks teach more than a few large ones


def create_observer(task: Task) -> Observer:
    """Return an observer of `task` with the cover that training uses."""
    return Observer.from_scorer(Scorer(task.setup), task.rules, COVER_FRACTION, task.setup.sample_seed)


class EpisodeSolver:
    """Scores sets of `task`, and records the scores. Solves are timed with `timer`."""

    def __init__(self, task: Task, timer: StageTimer | None = None) -> None:
        self.scorer, self.timer, self.reference = Scorer(task.setup), timer or StageTimer(), task.rules.equispaced()
        self.scores: dict[BeamSet, float] = {}  # log J relative to the equispaced set, in the order requested

    def score_sets(self, sets: Sequence[BeamSet]) -> np.ndarray:
        """Return the scores [sets] of `sets`. A non-finite score is returned as 0, but recorded as it is."""
        with self.timer.measure_stage("fmo"):
            objectives = self.scorer.score(requested := [self.reference, *sets])
        scores = self.scorer.compute_relative_objective(objectives, objectives[0])
        self.scores.update(zip(requested, scores.tolist(), strict=True))
        return np.nan_to_num(scores[1:], posinf=0, neginf=0)
