"""The part of the GPU check that plays one group of games on a bank, in each way of launching its kernels."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from beamzero.agent.solves.solvers import ResidentTask
from beamzero.benchmarks.gpu.isolation import Record
from beamzero.benchmarks.speed.self_play import create_sampler
from beamzero.benchmarks.timing import measure_call, use_one_core
from beamzero.dose.fidelity import Fidelity
from beamzero.fmo.config import FmoConfig
from beamzero.networks.checkpoint import DEFAULT_CHECKPOINT, Checkpoint
from beamzero.selfplay.algorithms.lockstep.episodes import PlayedEpisode
from beamzero.selfplay.algorithms.lockstep.supply import TaskSupply, open_banks, prepare_anatomy
from beamzero.selfplay.config import GameConfig, TrainConfig
from beamzero.selfplay.solvers import EpisodeSolver
from beamzero.selfplay.tasks import EpisodeAssignment, PackedCase, TaskSampler
from beamzero.selfplay.training import create_algorithm
from beamzero.threads import count_cores
from beamzero.timing import StageTimer

CONFIG = TrainConfig(
    geometry="noncoplanar",
    fmo=FmoConfig(Fidelity(7.0, 5000, 9.0, 2e-3, leaf_mm=14.0), device="cuda"),
    game=GameConfig(verified=1),
)
# The likeliest to fail or to take long come last. The first run of each also warms up or compiles.
MODES: dict[str, dict[str, Any]] = {"eager": {}, "graphs": {"cuda_graphs": True}, "compiled": {"compiled": True}}
CORE_EPISODE_COUNT, WARM_UP_TASK_COUNT, COMPARED_SET_COUNT = 4, 8, 20


def measure_lockstep(case: str, record: Record) -> None:
    """Pass to `record` the sets per second of self-play on generated patients of all sites. `case` is unused."""
    sampler, _ = create_sampler(PackedCase.from_reference("synthetic:0").load_case(), CONFIG)
    game, network = sampler.config.game, Checkpoint.load(DEFAULT_CHECKPOINT).network
    cases = [
        PackedCase.from_reference(f"synthetic:mixed:{n}") for n in range(game.concurrent // game.tasks_per_anatomy)
    ]
    with use_one_core():
        core_rate = _measure_core_rate(sampler.to_device("cpu"), cases, network)
    record({"games": game.concurrent, "core_sets_per_s": core_rate})
    with closing(TaskSupply(sampler, count_cores() - 1)) as supply:
        functions = [partial(prepare_anatomy, sampler, (each, number)) for number, each in enumerate(cases)]
        supply.call_functions(functions)  # starts the processes
        seconds, anatomies = measure_call(partial(supply.call_functions, functions))
    record({"preparation_s": seconds})
    tasks = [task for anatomy in anatomies for task in anatomy.descriptions]
    residents = [task for anatomy in anatomies for task in anatomy.tasks if isinstance(task, ResidentTask)]
    algorithm, network = create_algorithm(sampler.config), network.to("cuda")

    def play_group(config: FmoConfig, count: int, timer: StageTimer) -> list[PlayedEpisode]:
        with timer.measure_stage("setup"):
            groups = [*open_banks([*zip(range(count), tasks, residents, strict=False)], config)]
        played = [each for group in groups for each in algorithm.collect_group(network, group, timer)]
        return sorted(played, key=lambda each: each.logged.number)

    for mode, settings in MODES.items():
        config = replace(sampler.config.fmo, **settings)
        warm_up_s, _ = measure_call(partial(play_group, config, WARM_UP_TASK_COUNT, StageTimer()))
        with _sample_utilisation() as percentages:
            seconds, played = measure_call(partial(play_group, config, len(tasks), timer := StageTimer()))
        rate = sum(len(each.episode.scores) for each in played) / seconds
        figures = {
            "sets_per_s": rate,
            "times_a_core": rate / core_rate,
            "warm_up_s": warm_up_s,
            "seconds": timer.seconds,
        }
        figures |= {"busy_percent": np.mean(percentages), "peak_gb": torch.cuda.max_memory_allocated() / 1e9}
        record({mode: figures | {"largest_score_difference": _compare_scores(sampler, cases[0], played[0])}})


def _measure_core_rate(sampler: TaskSampler, cases: list[PackedCase], network: Any) -> float:
    """Return the sets per second of `network` on the first tasks of some `cases`, without their preparation."""
    supply, algorithm, seconds, set_count = TaskSupply(sampler), create_algorithm(sampler.config), 0.0, 0
    for index, case in enumerate([cases[0], *cases[:CORE_EPISODE_COUNT]]):  # the first loads compiled code
        (group,) = supply.open_groups([EpisodeAssignment(case, max(0, index - 1) * sampler.tasks_per_anatomy)])
        elapsed_s, (played,) = measure_call(partial(algorithm.collect_group, network, group, StageTimer()))
        seconds, set_count = seconds + elapsed_s * (index > 0), set_count + len(played.episode.scores) * (index > 0)
    return set_count / seconds


def _compare_scores(sampler: TaskSampler, case: PackedCase, played: PlayedEpisode) -> float:
    """Return the largest difference in log J between some finished sets of `played` on `case`, and the CPU's."""
    task = sampler.to_device("cpu").sample_task(case.load_case(), played.logged.number)
    finished = [each for each in played.logged.solved if not each.error][-COMPARED_SET_COUNT:]
    expected = EpisodeSolver(task).score_sets(
        [task.rules.candidates.index_of(each.directions_deg) for each in finished]
    )
    return float(np.abs(expected - [each.score for each in finished]).max())


@contextmanager
def _sample_utilisation() -> Iterator[list[int]]:
    """Yield a list that the end of the block fills with samples of the share of time, in percent, that kernels ran."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop-ms=100"]
    percentages: list[int] = []
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield percentages
        finally:
            process.terminate()
        percentages += map(int, process.communicate()[0].split())
