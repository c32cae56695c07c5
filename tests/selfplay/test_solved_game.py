"""Three of twelve angles, solved exactly by enumeration."""

from collections import Counter
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from scipy.special import softmax
from small import load_small_inputs, make_plan_config, make_train_config

from beamzero.dose.geometry.beams import pad_rows, unpad_sets
from beamzero.fmo.scorer import Scorer
from beamzero.game.beam_game import compute_payoff
from beamzero.networks.checkpoint import Checkpoint
from beamzero.planning.attempt import Attempt
from beamzero.planning.selectors import learned
from beamzero.selfplay.config import GameConfig, GameLogConfig, LearnerConfig
from beamzero.selfplay.training import train

PATIENT = "synthetic:7"
SETS = list(combinations(range(12), 3))


@pytest.fixture(scope="module")
def task():
    return load_small_inputs(PATIENT).build_task(make_plan_config())


@pytest.fixture(scope="module")
def log_j(task):
    return dict(zip(SETS, np.log(Scorer(task.setup).score(SETS)), strict=True))


@pytest.fixture(scope="module")
def snapshots(tmp_path_factory):
    """The network after 0, 12 and 40 episodes of self-play on the one patient."""
    directory, checkpoints = tmp_path_factory.mktemp("run"), []
    config = make_train_config(
        directory,
        cases=PATIENT,
        val_cases="synthetic:8",
        game=GameConfig(games=1, exchanges=2, vary_anatomy=False, vary_weights=False),
        game_log=GameLogConfig(megabytes=0),
        learner=LearnerConfig(steps_per_episode=10, batch_episodes=8, window=10, averaging=0.9, learning_rate=0.01),
    )
    for episodes in (0, 12, 40):
        train(replace(config, episodes=episodes))
        checkpoints.append(Checkpoint.load(directory / "checkpoints" / "latest.pt"))
    return checkpoints


def create_evaluator(checkpoint, task):
    return learned.create_evaluator(Attempt(task, make_plan_config(), checkpoint))


def list_actions(evaluator, states):
    """Return the predictions for `states`, the indices of their legal actions, and those actions' two states."""
    tasks, sets = np.zeros(len(states), dtype=int), pad_rows(states, 3)
    predictions = evaluator.predict_actions(tasks, sets)
    owners, rows, columns = indices = np.nonzero(np.isfinite(predictions.policy))
    successors = evaluator.game.apply_actions(
        tasks[owners], sets[owners], rows, predictions.candidates[owners, columns]
    )
    return predictions, indices, [*zip(unpad_sets(sets[owners]), unpad_sets(successors), strict=True)]


def compute_exploitability(evaluator, log_j):
    """The expected payoff of the best set against the average strategy. It is zero at the equilibrium."""
    reach = {(): 1.0}
    for _ in range(3 + 2):
        after = Counter()
        predictions, indices, pairs = list_actions(evaluator, list(reach))
        for (state, beams), probability in zip(pairs, softmax(predictions.average, axis=(1, 2))[indices], strict=True):
            after[beams if len(state) < 3 else min(beams, state, key=log_j.get)] += reach[state] * float(probability)
        reach = after
    assert sum(reach.values()) == pytest.approx(1, abs=1e-4)
    return sum(probability * compute_payoff(min(log_j.values()), log_j[beams]) for beams, probability in reach.items())


def test_the_average_strategy_becomes_less_exploitable(snapshots, task, log_j):
    untrained, early, late = (
        compute_exploitability(create_evaluator(checkpoint, task), log_j) for checkpoint in snapshots
    )
    assert untrained > early > late >= 0
    assert late < 0.5 * untrained


def test_the_score_head_learns_what_exchanges_do_and_how_sure_it_may_be(snapshots, task, log_j):
    predictions, indices, pairs = list_actions(create_evaluator(snapshots[-1], task), sorted(SETS, key=log_j.get)[:40])
    score, sd = predictions.score[indices], predictions.sd[indices]
    change = np.array([log_j[after] - log_j[before] for before, after in pairs])
    assert np.corrcoef(score, change)[0, 1] > 0.7
    assert 0.3 < np.median(np.abs(score - change) / sd) < 2


@pytest.mark.parametrize("method", [learned.run_search, learned.run_mcts])
def test_a_tenth_of_the_sets_finds_one_of_the_two_best_and_a_fifth_the_optimum(snapshots, task, log_j, method):
    """Those two are mirror images with no beam in common, so no exchange leads from one towards the other."""
    sooner, later = (method(Attempt(task, make_plan_config(budget=budget), snapshots[-1])) for budget in (22, 44))
    best, second, *_ = sorted(SETS, key=log_j.get)
    assert sooner in (best, second) and later == best
