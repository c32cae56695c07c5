"""A scorer with a formula in place of the solver."""

from types import SimpleNamespace

import numpy as np
from small import make_plan_config

from beamzero.fmo.angle_gradients import AngleDifferences
from beamzero.fmo.solvers.problem import ObjectiveBounds
from beamzero.planning.attempt import Attempt

ITERATION_COUNT = 64  # of every solve


class FormulaScorer:
    """`compute_score` gives log J of a set of `candidates`. An unfinished solve's excess halves every 4 iterations.

    `batch_sizes` records how many new sets each call brings, and `iteration_counts` each set's iterations.
    """

    influence = None

    def __init__(self, candidates, compute_score):
        self.candidates, self.compute_score = candidates, compute_score
        self.scores, self.unfinished, self.iteration_counts, self.batch_sizes = {}, {}, {}, []

    @property
    def calls(self):
        return len(self.scores)

    def score(self, sets):
        self.solve_sets([beams for beams in sets if beams not in self.scores])
        return np.array([self.scores[beams] for beams in sets])

    def solve_sets(self, sets):
        self.advance_solves(dict.fromkeys(sets, np.inf))

    def advance_solves(self, allowances):
        if new := allowances.keys() - self.iteration_counts.keys():
            self.batch_sizes.append(len(new))
        for beams, allowance in allowances.items():
            count = min(self.iteration_counts.get(beams, 0) + allowance, ITERATION_COUNT)
            self.iteration_counts[beams], objective = count, np.exp(self.compute_score(beams))
            if count == ITERATION_COUNT:
                self.scores[beams] = objective
            else:
                values = list(objective * np.exp(0.01 * 0.5 ** np.arange(count // 4 + 1)))
                self.unfinished[beams] = SimpleNamespace(values=values, bounds=ObjectiveBounds(0, values[-1]))

    def get_solution(self, beams):
        return SimpleNamespace(iterations=ITERATION_COUNT)

    def compute_relative_objective(self, objective, reference):
        return np.log(objective / reference)

    def compute_prices(self, beams, others, scaled):
        return np.exp([-self.compute_score((*beams, other)) for other in others])

    def estimate_slopes(self, beams):
        sides = self.candidates.sides[list(beams), 0]
        indices = np.flatnonzero(sides[:, 0] != sides[:, 1])
        scores = [[self.compute_score((*beams[:i], side, *beams[i + 1 :])) for side in sides[i]] for i in indices]
        return AngleDifferences(indices, *sides[indices].T, np.reshape(scores, (-1, 2)) @ [1, -1])

    def estimate_batch_slopes(self, sets):
        return [*map(self.estimate_slopes, sets)]


def create_formula_attempt(rules, compute_score, **settings):
    """Return an attempt under `rules` and the plan's `settings`, whose log J is `compute_score`."""
    attempt = Attempt(SimpleNamespace(rules=rules, setup=None), make_plan_config(**settings))
    attempt.scorer = FormulaScorer(rules.candidates, compute_score)
    return attempt
