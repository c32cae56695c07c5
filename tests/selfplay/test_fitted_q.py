"""Fitted Q-learning on three of six angles, where dynamic programming gives the true values."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import numpy as np
import pytest
import torch
from small import TINY_RUN_OPTIONS, load_small_inputs, make_plan_config, make_train_config, plan_by_method

from beamzero.errors import InputError
from beamzero.fmo.scorer import Scorer
from beamzero.networks.checkpoint import Checkpoint
from beamzero.networks.config import NetworkConfig
from beamzero.planning.attempt import Attempt
from beamzero.planning.selectors import learned
from beamzero.scripts.main import main
from beamzero.selfplay.actor import Actor
from beamzero.selfplay.cohorts import load_cohorts
from beamzero.selfplay.config import GameConfig, LearnerConfig
from beamzero.selfplay.offline.episodes import load_offline_episodes
from beamzero.selfplay.offline.overlap import Overlap
from beamzero.selfplay.offline.values import QValues, build_q_states
from beamzero.selfplay.records.game_log import GameLog
from beamzero.selfplay.records.games import (
    LoggedEpisode,
    LoggedGame,
    LoggedProblem,
    LoggedTask,
    Move,
    SolvedSet,
    get_direction,
)
from beamzero.selfplay.records.validation_history import ValidationHistory
from beamzero.selfplay.training import train

PATIENT, ANGLES = "synthetic:7", 6
SETS = list(combinations(range(ANGLES), 3))


def create_config(directory, **changes):
    game = GameConfig(vary_anatomy=False, vary_weights=False)
    learner = LearnerConfig(learning_rate=0.006, batch_episodes=12, averaging=0.95, halving_steps=150, weight_decay=0)
    settings = {"cases": PATIENT, "val_cases": "synthetic:8", "candidates": ANGLES, "game": game, "learner": learner}
    settings["network"] = NetworkConfig(32, 1)
    return make_train_config(
        directory / "q", episodes=None, algorithm="fitted_q", log=str(directory), **settings | changes
    )


@pytest.fixture(scope="module")
def task():
    return load_small_inputs(PATIENT).build_task(make_plan_config(candidates=ANGLES))


@pytest.fixture(scope="module")
def scores(task):
    log_j = np.log(Scorer(task.setup).score(SETS))
    return dict(zip(SETS, (log_j - log_j[SETS.index(task.rules.equispaced())]).tolist(), strict=True))


def write_log(directory, task, scores, beams, games):
    """One episode, in which an opponent draws evenly from these beams."""
    cohorts, rng = load_cohorts(create_config(directory), print), np.random.default_rng(0)
    at = [get_direction(task.rules.candidates, beam) for beam in range(ANGLES)]
    lines = [rng.permutation(beams)[:3] for _ in range(games)]
    played = [LoggedGame("opponent", [Move(at[b], 1 / (len(beams) - n)) for n, b in enumerate(line)]) for line in lines]
    solved = [SolvedSet([at[b] for b in subset], scores[subset]) for subset in combinations(beams, 3)]
    log = GameLog(directory, LoggedProblem.from_sampler(cohorts.sampler), 0, 10)
    for number in range(10):
        log.add_episode(
            LoggedEpisode(number, LoggedTask.from_task(cohorts.train[0], number, task), played[number::10], solved)
        )
    log.write_pending()


def promote_network(history, step, scores, patients):
    history.steps.append(step)
    history.scores.append(scores)
    return True


def fit_q(directory, steps):
    """Fit Q to the log of one task. The last network is promoted, although it cannot generalise to other patients."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ValidationHistory, "add_network", promote_network)
        status = train(config := create_config(directory, extra_steps=steps))
    episodes, _ = load_offline_episodes(str(directory), load_cohorts(config, print), print)
    return status, Checkpoint.load(directory / "q" / "checkpoints" / "best.pt"), episodes


def test_it_recovers_the_dynamic_programming_values_and_estimates_its_policys_score(tmp_path, task, scores):
    write_log(tmp_path, task, scores, range(ANGLES), 2500)
    status, checkpoint, episodes = fit_q(tmp_path, 400)
    median = np.median(list(scores.values()))

    @cache
    def compute_value(beams):
        if len(beams) == 3:
            return scores[beams] - median
        return min(compute_value(tuple(sorted({*beams, beam}))) for beam in range(ANGLES) if beam not in beams)

    states = [beams for size in range(3) for beams in combinations(range(ANGLES), size)]
    with torch.no_grad():
        q = QValues.from_network(
            checkpoint.network, build_q_states([(episodes[0], np.array(s, dtype=int)) for s in states])
        ).q.numpy()
    moves = [(row, beam) for row, beams in enumerate(states) for beam in range(ANGLES) if beam not in beams]
    fitted, true = np.transpose([(q[row, b], compute_value(tuple(sorted({*states[row], b})))) for row, b in moves])
    assert np.abs(fitted - true).mean() < 0.1 * true.std()

    chosen = learned.run_policy(Attempt(task, make_plan_config(), checkpoint))
    assert scores[chosen] < min(scores.values()) + 0.1 * true.std()
    overlap = Overlap.from_network(checkpoint.network, episodes)
    assert overlap.estimate == pytest.approx(scores[chosen]) and not overlap.holes
    assert overlap.sample_size == pytest.approx(overlap.followed_count) and "Off-policy estimate" in status.findings[1]


def test_a_hole_in_the_log_is_named_and_kept_out_of(tmp_path, task, scores):
    hole = min(scores, key=scores.get)[0]
    write_log(tmp_path, task, scores, [beam for beam in range(ANGLES) if beam != hole], 60)
    status, checkpoint, _ = fit_q(tmp_path, 150)
    assert hole not in learned.run_policy(Attempt(task, make_plan_config(), checkpoint))
    assert "Too little overlap" in status.findings[1]
    assert f"hole: no solved set has a beam at [{60 * hole},0], so" in status.findings[2]


def test_the_command_learns_from_a_real_log_with_no_solve_but_validations(tmp_path, monkeypatch, capsys):
    options = ["train", "runtime=inline", *TINY_RUN_OPTIONS]
    assert main([*options, "episodes=3", f"run_dir={tmp_path / 'play'}"]) == 0
    validate, solve = Actor.call_with_network, Scorer._solve

    def validate_with_solves(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(Scorer, "_solve", solve)
            return validate(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Actor, "call_with_network", validate_with_solves)
        patch.setattr(Scorer, "_solve", lambda *_: pytest.fail("a set was solved"))
        for steps in (4, 8):
            learn = [
                "algorithm=fitted_q",
                f"log={tmp_path / 'play'}",
                f"extra_steps={steps}",
                f"run_dir={tmp_path / 'q'}",
            ]
            assert main([*options, *learn]) == 0
    assert "8 steps" in (out := capsys.readouterr().out) and "effective sample size" in out
    inputs = load_small_inputs(checkpoint=str(tmp_path / "q" / "checkpoints" / "best.pt"))
    for method in ("policy", "auto", "mcts", "hierarchical"):
        plan = plan_by_method(inputs, make_plan_config(budget=12, finalists=1), method)
        assert plan.task.rules.permits(plan.beams)
    assert main([*options, *learn[:-1], f"run_dir={tmp_path / 'play' / '.'}"]) != 0
    assert main([*options, *learn[:1], f"log={tmp_path / 'q'}", f"run_dir={tmp_path / 'play'}"]) != 0
    assert "algorithm changed" in " ".join(capsys.readouterr().err.split())


def test_a_log_without_a_training_patient_is_refused(tmp_path, task, scores):
    write_log(tmp_path, task, scores, range(ANGLES), 10)
    with pytest.raises(InputError, match="give that run's cases="):
        train(replace(create_config(tmp_path), cases="synthetic:8", val_cases=PATIENT))
