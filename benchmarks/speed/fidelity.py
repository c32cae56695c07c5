"""Measures the loss from searching at the coarse fidelity and re-scoring only a few finalists."""

from __future__ import annotations

import numpy as np

from beamzero.benchmarks.timing import Row, make_row, measure_call
from beamzero.cases.cohort import load_case
from beamzero.fmo.scorer import Scorer
from beamzero.planning.attempt import Attempt
from beamzero.planning.config import PlanConfig
from beamzero.planning.selection import SHORTLIST_SIZE, select_finalists
from beamzero.planning.selectors.learned import run_search
from beamzero.planning.task import PlanningInputs


def measure_regret(sources: list[str], label: str) -> list[Row]:
    """Return a row with the time of re-scoring the finalists and the whole shortlist, averaged over `sources`.

    `regret` is the mean relative excess of J of the returned set over the best of the shortlist, at full fidelity.
    """
    few_s, all_s, regrets = np.array([_measure_case(source) for source in sources]).T
    regret = {"patients": len(sources), "regret": regrets.mean(), "worst_regret": regrets.max()}
    return [make_row("finalists", label, few_s.mean(), f"re-scoring {SHORTLIST_SIZE}", all_s.mean()) | regret]


def _measure_case(source: str) -> tuple[float, float, float]:
    """Return the seconds to re-score the finalists of `source`, those for its whole shortlist, and the regret."""
    config = PlanConfig()
    inputs = PlanningInputs.from_case(load_case(source), config)
    attempt = Attempt(inputs.build_task(config), config, inputs.checkpoint)
    run_search(attempt)
    full = Scorer(attempt.task.setup, full=True)
    few_s, finalists = measure_call(lambda: full.score(select_finalists(attempt)))
    rest_s, shortlist = measure_call(lambda: full.score(attempt.rank_sets()[:SHORTLIST_SIZE]))
    return few_s, few_s + rest_s, finalists.min() / shortlist.min() - 1
