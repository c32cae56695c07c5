"""Trains a new tower on the games in a run's replay buffer, for ablations that differ in one thing alone.

python -m beamzero.benchmarks.retrain runs/general all.pt
python -m beamzero.benchmarks.retrain runs/general blind.pt --hide-duals
python -m beamzero.benchmarks.retrain runs/general no_liver.pt --without liver
python -m beamzero.benchmarks.retrain runs/general inverse.pt --inverse-weight 0.1
"""

from __future__ import annotations

import argparse
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from beamzero.networks.checkpoint import Checkpoint
from beamzero.networks.policy_value import PolicyValueNetwork
from beamzero.selfplay.algorithms.action_examples import SelfPlayEpisode
from beamzero.selfplay.algorithms.self_play import SelfPlay
from beamzero.selfplay.config import LearnerConfig, TrainConfig
from beamzero.selfplay.learner import Learner, create_initial_state
from beamzero.selfplay.records.game_log import read_games
from beamzero.selfplay.records.run_dir import RunDirectory
from beamzero.selfplay.replay import ReplayBuffer
from beamzero.selfplay.streams import RandomStream


@dataclass(frozen=True)
class Recipe:
    steps: int
    start_from: str | None  # a checkpoint, in place of random weights
    hide_duals: bool
    without: Sequence[str]  # generated sites whose games are left out
    inverse_weight: float


def retrain(run: Path, recipe: Recipe) -> Checkpoint:
    run_directory = RunDirectory(run)
    state, trained = run_directory.load_state(print), Checkpoint.load(run_directory.latest_path)
    assert state
    start, steps = Checkpoint.load(recipe.start_from) if recipe.start_from else None, recipe.steps
    learning = LearnerConfig(halving_steps=max(1, steps // 6), inverse_weight=recipe.inverse_weight)
    config = TrainConfig(network=replace(trained.network.config, hide_duals=recipe.hide_duals), learner=learning)
    left_out = tuple(f"synthetic_{site}_" for site in recipe.without)
    barred = {episode.number for _, episode in read_games(run) if episode.task.patient.startswith(left_out)}
    replay = ReplayBuffer(learning, config.seed, SelfPlayEpisode, state.replay)
    replay.reservoir = [episode for episode in replay.reservoir if int(episode.number) not in barred]
    replay.window = deque(replay.reservoir)
    torch.manual_seed(config.seed)
    network, algorithm = PolicyValueNetwork(config.network), SelfPlay(config)
    # The buffers are the features' scales.
    network.load_state_dict(
        start.network.state_dict() if start else dict(trained.network.named_buffers()), strict=False
    )
    learner = Learner(algorithm, "cpu", create_initial_state(network))
    batches = (
        algorithm.sample(replay, RandomStream.BATCHES.create_generator(config.seed, step)) for step in range(steps)
    )
    network.load_weights(learner.train_steps(batches)[0]["averaged"])
    return Checkpoint(network, replace(trained.provenance, steps=steps, games=len(replay.reservoir)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--start-from")
    parser.add_argument("--hide-duals", action="store_true")
    parser.add_argument("--without", nargs="+", default=[], metavar="SITE")
    parser.add_argument("--inverse-weight", type=float, default=0.0)
    given = vars(parser.parse_args())
    run, out = given.pop("run"), given.pop("out")
    retrain(run, Recipe(**given)).save(out)


if __name__ == "__main__":
    main()
