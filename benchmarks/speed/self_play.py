"""Self-play throughput, what Ray costs and can carry, and how many sets one actor process can drive."""

from __future__ import annotations

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

from beamzero.agent import network_evaluator
from beamzero.agent.gaussian_process.posterior import Posterior
from beamzero.agent.gaussian_process.process import GaussianProcess
from beamzero.benchmarks.timing import Row, make_row, measure_call
from beamzero.cases.case import Case
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.machine.model import load_machine
from beamzero.fmo.config import FmoConfig
from beamzero.networks.checkpoint import DEFAULT_CHECKPOINT, Checkpoint
from beamzero.planning.task import choose_protocol
from beamzero.runtime.config import RuntimeConfig, WorkerResources
from beamzero.runtime.jobs import JobTracker
from beamzero.runtime.start import open_runtime
from beamzero.runtime.workers import Runtime
from beamzero.selfplay.actor import Actor, EpisodeResult, Weights
from beamzero.selfplay.algorithms.lockstep.supply import TaskSupply
from beamzero.selfplay.config import GameConfig, TrainConfig
from beamzero.selfplay.pools import ActorPool, WeightsSnapshot, get_worker_resources
from beamzero.selfplay.replay_worker import ReplayWorker
from beamzero.selfplay.tasks import EpisodeAssignment, EpisodeQueue, PackedCase, TaskSampler
from beamzero.selfplay.training import create_algorithm
from beamzero.timing import StageTimer

EPISODES, REPLAYED = 8, 200
DRIVEN_GAME_COUNT = 64  # of one bank on a GPU
# The arithmetic is off the clock, so it is as small as it can be. The candidates and the game keep their sizes.
DRIVEN_FIDELITY = Fidelity(50.0, 100, 20.0, 0.02)
# The arithmetic of the posterior and of the descents, which runs on the network's device.
DEVICE_FUNCTIONS: list[tuple[Any, str]] = [
    (GaussianProcess, "__init__"),
    *((Posterior, name) for name in ("__init__", "predict_scores", "score_exchanges")),
    (network_evaluator, "score_pairwise_exchanges"),
]


def measure_throughput(case: Case, label: str, device: str) -> list[Row]:
    """Return the seconds per game on `case` and `device`, and the share of each stage, in a row named `label`."""
    sampler, snapshot = create_sampler(case, TrainConfig(fmo=replace(TrainConfig().fmo, device=device)))
    actor, packed = Actor(sampler, create_algorithm(sampler.config)), PackedCase.from_case(case)
    size, weights = sampler.config.game.concurrent, {key: each.numpy() for key, each in snapshot.weights.items()}
    actor.play_episodes(weights, [EpisodeAssignment(packed, 10**6)])  # loads compiled code
    groups = ([EpisodeAssignment(packed, first + n) for n in range(size)] for first in range(0, EPISODES, size))
    played, seconds = [result for group in groups for result in actor.play_episodes(None, group)], Counter[str]()
    for result in played:
        seconds.update(result.seconds)
    total_s, games = sum(seconds.values()), sum(len(one.episode.outcomes) for one in played)
    shares = {f"{name}_share": part / total_s for name, part in seconds.items()}
    return [make_row("self_play", label, total_s / games, games_per_s=games / total_s) | shares]


def measure_driving_rate(game_count: int = DRIVEN_GAME_COUNT) -> list[Row]:
    """Return the seconds per evaluated set of `game_count` games in lockstep on mixed sites, less the arithmetic.

    The clock stops in the group's solver, which solves and computes features, and in the network's forward passes.
    It also stops in DEVICE_FUNCTIONS. What remains is the host's work where a GPU computes: the game, the search, the
    examples and the log's records.
    """
    config = TrainConfig(geometry="noncoplanar", fmo=FmoConfig(DRIVEN_FIDELITY), game=GameConfig(tasks_per_anatomy=16))
    cases = [PackedCase.from_reference(f"synthetic:mixed:{number // 16}") for number in range(game_count)]
    sampler, _ = create_sampler(cases[0].load_case(), config)
    (group,) = TaskSupply(sampler).open_groups([*map(EpisodeAssignment, cases, range(game_count))])
    network: Any = Checkpoint.load(DEFAULT_CHECKPOINT).network
    algorithm, timer = create_algorithm(sampler.config), StageTimer()
    for module in (network, network.pairwise_head, network.extrapolation_head):
        module.forward = timer.measure_stage("setup")(module.forward)  # a stage that play does not use
    with ExitStack() as stack:
        for owner, name in DEVICE_FUNCTIONS:
            stack.enter_context(patch.object(owner, name, timer.measure_stage("setup")(getattr(owner, name))))
        set_count = sum(len(each.episode.scores) for each in algorithm.collect_group(network, group, timer))
    timer.switch_stage("tree")
    host_s = timer.seconds["tree"] + timer.seconds["network"]
    return [make_row("driving_rate", f"{game_count} games", host_s / set_count, sets_per_s=set_count / host_s)]


def measure_ray_costs(reference: str) -> list[Row]:
    """Return the seconds per game on `reference` with the learner paused, and per episode of replayed traffic."""
    packed = PackedCase.from_reference(reference)
    sampler, snapshot = create_sampler(packed.load_case(), TrainConfig())
    games = episodes = 2 * EPISODES
    inline, pair = RuntimeConfig("inline"), RuntimeConfig(actors=WorkerResources(count=2))
    with open_runtime(inline, {}) as runtime:
        inline_s, _ = _play_episodes(runtime, inline, sampler, snapshot, packed, episodes)
    with open_runtime(pair, get_worker_resources(replace(sampler.config, runtime=pair))) as runtime:
        single = replace(pair, actors=WorkerResources(count=1))
        one_s, played = _play_episodes(runtime, single, sampler, snapshot, packed, episodes)
        two_s, _ = _play_episodes(runtime, pair, sampler, snapshot, packed, episodes)
        weights = {key: tensor.numpy() for key, tensor in snapshot.weights.items()}
        replay_s, weights_s = _measure_ceilings(runtime, sampler, weights, played)
    waiting = 1 - sum(sum(episode.seconds.values()) for episode in played) / one_s
    return [
        make_row("ray_one_actor", "prostate", one_s / games, "inline", inline_s / games, waiting_share=waiting),
        make_row("ray_two_actors", "prostate", two_s / games, "one actor", one_s / games),
        make_row("replay_ceiling", "prostate", replay_s, "one actor's episode", one_s / episodes),
        make_row("weights_ceiling", "prostate", weights_s, "one actor's episode", one_s / episodes),
    ]


def create_sampler(case: Case, config: TrainConfig) -> tuple[TaskSampler, WeightsSnapshot]:
    """Return a sampler under `config` with the protocol of `case`, and the weights of the shipped network."""
    network = Checkpoint.load(DEFAULT_CHECKPOINT).network
    config = replace(config, network=network.config).resolve_device_defaults()
    sampler = TaskSampler(config, choose_protocol(case, config), load_machine(config.machine))
    return sampler, WeightsSnapshot(0, network.export_weights())


def _play_episodes(
    runtime: Runtime,
    config: RuntimeConfig,
    sampler: TaskSampler,
    snapshot: WeightsSnapshot,
    case: PackedCase,
    count: int,
) -> tuple[float, list[EpisodeResult]]:
    """Return the seconds and the results of `count` episodes, which the actors of `config` take as a run's do."""
    jobs, snapshot = JobTracker(runtime, config, print), replace(snapshot, reference=None)
    sampler = replace(sampler, config=replace(sampler.config, runtime=config))
    actors = ActorPool(jobs, sampler, create_algorithm(sampler.config))
    while jobs.running:
        jobs.poll_jobs()

    def play_numbers(first_number: int, remaining_count: int) -> list[EpisodeResult]:
        queue, played = EpisodeQueue(first_number, sampler.tasks_per_anatomy), list[EpisodeResult]()
        while remaining_count or jobs.running:
            while remaining_count and actors.is_available:
                assignment = EpisodeAssignment(case, queue.take_number(actors.idle[-1], remaining_count))
                actors.submit_episodes("an episode", snapshot, [assignment], played.extend, lambda: None)
                remaining_count -= 1
            jobs.poll_jobs()
        return played

    play_numbers(count, actors.size)  # loads compiled code in every actor
    result = measure_call(partial(play_numbers, 0, count))
    actors.stop_actors()
    return result


class _Receiver:
    def receive(self, payload: object) -> int:
        return id(payload)


def _measure_ceilings(
    runtime: Runtime, sampler: TaskSampler, weights: Weights, played: list[EpisodeResult]
) -> tuple[float, float]:
    """Seconds to store an episode and deliver the batches it earns, and to deliver a new version of the weights."""
    config = sampler.config.learner
    replay = runtime.spawn("replay", WorkerResources(cpus=0), partial(ReplayWorker, create_algorithm(sampler.config)))
    receiver = runtime.spawn("receiver", WorkerResources(cpus=0), _Receiver)

    def store(numbers: range) -> None:
        episodes = ([replace(played[n % len(played)].episode, number=np.array(n))] for n in numbers)
        batches = [replay.submit("sample_batches", 0, config.steps_per_episode, 0, arrived) for arrived in episodes]
        for future in [receiver.submit("receive", batch) for batch in batches]:
            receiver.get_result(future)

    def distribute() -> None:
        for future in [receiver.submit("receive", runtime.put_object(weights)) for _ in range(REPLAYED)]:
            receiver.get_result(future)

    store(range(2))
    return measure_call(lambda: store(range(2, 2 + REPLAYED)))[0] / REPLAYED, measure_call(distribute)[0] / REPLAYED
