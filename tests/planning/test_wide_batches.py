"""The searches where the solver takes many sets at once, as a GPU does, with a formula in place of the solver."""

import numpy as np
import pytest
from formula import create_formula_attempt

from beamzero.dose.geometry.beams import BeamRules
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.constraints import Constraints
from beamzero.fmo.config import FmoConfig
from beamzero.planning.config import AnnealingConfig
from beamzero.planning.methods import METHODS
from beamzero.planning.selectors import classical

RING = Candidates.from_gantry_angles(np.arange(90) * 4.0)
SEARCHES = ["bayesian", "local_search", "gradient_search", "annealing", "exchange", "uniform_mcts", "random"]


def compute_score(beams):
    """Return log J, in which beams prefer some angles and repel one another."""
    phases = np.radians(RING.gantry_deg[list(beams)])
    return 0.03 * np.sin(3 * phases + 1).sum() + 0.01 * np.exp(4 * np.cos(phases[:, None] - phases) - 4).sum()


@pytest.fixture(autouse=True)
def wide(monkeypatch):
    monkeypatch.setattr(FmoConfig, "width", 32)


def attempt_at(budget, constraints=None):
    rules = BeamRules(RING, 6, constraints or Constraints())
    return create_formula_attempt(rules, compute_score, budget=budget, annealing=AnnealingConfig(start="equispaced"))


@pytest.mark.parametrize(("budget", "width"), [(1, 1), (31, 1), (128, 8), (5000, 32)])
def test_the_width_leaves_a_search_enough_rounds(budget, width):
    assert attempt_at(budget).get_batch_size() == width


@pytest.mark.parametrize("method", SEARCHES)
def test_the_whole_budget_goes_on_permitted_sets_in_wide_batches(method):
    attempt = attempt_at(133, Constraints([[100, 140]], [16], 12))
    best = METHODS[method].load_selector()(attempt)
    assert 132 <= attempt.calls <= 133  # exchange has no use for one last solve
    assert np.mean(attempt.scorer.batch_sizes) > attempt.get_batch_size() / 3  # starts and merged moves are narrower
    assert all(map(attempt.rules.permits, attempt.rank_sets()))
    assert attempt.objectives[best] == min(J for s, J in attempt.objectives.items() if len(s) == 6)


@pytest.mark.parametrize("method", ["bayesian", "local_search", "gradient_search", "annealing", "exchange"])
def test_wide_searches_beat_random_sets(method):
    searched, drawn = attempt_at(128), attempt_at(128)
    best, best_drawn = METHODS[method].load_selector()(searched), classical.run_random_search(drawn)
    assert searched.objectives[best] < drawn.objectives[best_drawn]


def test_the_moves_of_one_batch_that_help_are_made_together():
    attempt, start = attempt_at(128), (15, 20, 45, 50, 75, 80)
    attempt.score([start])
    helpful, harmful = [(17, *start[1:]), (*start[:2], 47, *start[3:])], (*start[:4], 70, 80)
    assert classical._apply_improvements(attempt, start, [harmful, *helpful]) == (17, 20, 47, 50, 75, 80)
