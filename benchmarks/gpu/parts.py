"""The parts of the GPU check. Each records each measurement at once, so that a later failure loses none."""

from __future__ import annotations

import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from beamzero.benchmarks.gpu.isolation import Record
from beamzero.benchmarks.speed.walk import SIBLINGS, sample_search_batches
from beamzero.benchmarks.timing import measure_call, use_one_core
from beamzero.cases.cohort import list_cases, load_case
from beamzero.dose.geometry.beams import BeamSet
from beamzero.errors import InputError
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.scorer import Scorer, Setup
from beamzero.planning.config import PlanConfig
from beamzero.planning.plan import build_plan
from beamzero.planning.selection import select_beams
from beamzero.planning.task import PlanningInputs
from beamzero.runtime.config import RuntimeConfig
from beamzero.selfplay.config import TrainConfig
from beamzero.selfplay.loop import TrainingStatus
from beamzero.selfplay.training import train
from beamzero.threads import get_thread_count

TESTS = Path(__file__).resolve().parents[2] / "tests" / "cuda"
CUDA_CACHE_MB = 4000  # as `fmo=cuda` sets it
CPU_BATCHES, GPU_BATCHES = (1, 8, 64), (1, 4, 16, 64, 256, 1024)
GRAPHS = (False, True)  # plain launches first, as they are the less likely to fail
BATCH_SECONDS = 1.0  # for which one batch size is timed
TRAINING_MINUTES = 0.6


def run_cuda_tests(case: str, record: Record) -> None:
    """Pass to `record` the counts of test outcomes and the end of each failure's report. `case` is unused."""
    import pytest  # only a development install has it

    counts, failures = {"passed": 0, "failed": 0, "skipped": 0}, {}

    class Outcomes:
        def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
            counts[report.outcome] += report.when == "call" or not report.passed
            if report.failed:
                failures[report.nodeid] = report.longreprtext[-2000:]
            record(counts | {"failures": failures, "last_test": report.nodeid})

    if not TESTS.is_dir():
        raise InputError("the CUDA tests are only in a checkout of the source")
    code = pytest.main([str(TESTS), "-q", "--tb=short", "-p", "no:cacheprovider"], plugins=[Outcomes()])
    sys.stdout.flush()
    if code:
        record({"error": f"{counts['failed']} failed, and pytest's exit code is {int(code)}"})


def measure_solves(case: str, record: Record) -> None:
    """Pass to `record` the search-fidelity solves per second on `case`, by device and batch size.

    The GPU is compared with one core at its best batch size.
    """
    task = _load_inputs(case).build_task(PlanConfig())
    max_batch_size = max(CPU_BATCHES + GPU_BATCHES)
    sets = [beams for batch in sample_search_batches(task.rules, 5 * max_batch_size) for beams in batch]
    warm_up_sets, timed_sets = sets[:max_batch_size], sets[max_batch_size:]
    rows: list[dict[str, Any]] = []
    on_cpu: dict[BeamSet, float] = {}
    with use_one_core():
        for size in CPU_BATCHES:
            scores, figures = _measure_solve_rate(task.setup, warm_up_sets, timed_sets, size)
            on_cpu |= scores
            rows.append({"device": "cpu"} | figures)
    core = max(row["solves_per_s"] for row in rows)
    record({"tolerance": task.setup.config.search.tolerance, "core_solves_per_s": core, "rows": rows})
    for graphs in GRAPHS:
        setup = replace(task.setup, config=replace(_set_device("cuda", task.setup.config), cuda_graphs=graphs))
        for size in GPU_BATCHES:
            scores, figures = _measure_solve_rate(setup, warm_up_sets, timed_sets, size)
            differences = [abs(scores[beams] / on_cpu[beams] - 1) for beams in scores.keys() & on_cpu.keys()]
            figures |= {"times_a_core": figures["solves_per_s"] / core, "sets_compared": len(differences)}
            rows.append({"device": "cuda", "graphs": graphs} | figures | {"largest_j_difference": max(differences)})
            record({"rows": rows, "largest_j_difference": max(row.get("largest_j_difference", 0) for row in rows)})


def _measure_solve_rate(
    setup: Setup, warm_up_sets: Sequence[BeamSet], timed_sets: Sequence[BeamSet], size: int
) -> tuple[dict[BeamSet, float], dict[str, Any]]:
    """Solve `timed_sets` in batches of `size` for BATCH_SECONDS. Return J of each solved set, and the solve rate.

    Before timing, the beams are prepared and the last of `warm_up_sets` are solved, which provides warm starts.
    """
    scorer, beams = Scorer(setup), np.unique(timed_sets)
    for first in range(0, len(beams), SIBLINGS):
        scorer.influence.build_operator(beams[None, first : first + SIBLINGS])
    for first in range(len(warm_up_sets) - max(size, SIBLINGS), len(warm_up_sets), size):
        scorer.score(warm_up_sets[first : first + size])
    seconds, count, before = 0.0, 0, scorer.iterations
    while seconds < BATCH_SECONDS and count + size <= len(timed_sets):
        seconds += measure_call(partial(scorer.score, timed_sets[count : count + size]))[0]
        count += size
    figures = {"batch": size, "solves_per_s": count / seconds, "iterations": (scorer.iterations - before) / count}
    return {beams: scorer.scores[beams] for beams in timed_sets[:count]}, figures | {"sets": count}


def measure_plans(case: str, record: Record) -> None:
    """Pass to `record` the time of a default plan of `case`, after a warm-up: on one core, all threads and the GPU."""
    for name, device in (("one_core", "cpu"), ("cpu", "cpu"), ("cuda", "cuda")):
        config = PlanConfig(fmo=_set_device(device, FmoConfig()))
        with use_one_core() if name == "one_core" else nullcontext():
            _compute_plan(_load_inputs(case), replace(config, budget=16, finalists=2))
            seconds, plan = measure_call(partial(_compute_plan, _load_inputs(case), config))
            record({name: {"seconds": seconds, "threads": get_thread_count()} | plan})


def _compute_plan(inputs: PlanningInputs, config: PlanConfig) -> dict[str, Any]:
    summary = build_plan(select_beams(inputs, config)).summary()
    return {key: summary[key] for key in ("method", "fmo_calls", "objective", "angles_deg")}


def measure_training(case: str, record: Record) -> None:
    """Pass to `record` the rates of inline training with `fmo=cuda` on the cohort `case`, without its start-up."""
    cases = case if len(list_cases(case, 2, "train")) > 1 else "synthetic"
    progress_by_step: dict[int, tuple[float, int, int]] = {}  # by the learner's steps: the time, games and sets

    def record_progress(status: TrainingStatus) -> None:
        """Retain the last moment before any game has finished, and the first at each later step."""
        if not status.counters.games or status.steps not in progress_by_step:
            progress_by_step[status.steps] = time.perf_counter(), status.counters.games, status.counters.solves
            record({"games": status.counters.games, "steps": status.steps, "curves": status.latest})

    with tempfile.TemporaryDirectory() as directory:
        config = TrainConfig(
            run_dir=directory,
            cases=cases,
            count=40,
            val_count=1,
            val_tasks=2,
            val_budget=0,
            minutes=TRAINING_MINUTES,
            validate_every=10**6,
            fmo=_set_device("cuda", TrainConfig().fmo),
            runtime=RuntimeConfig("inline"),
        )
        train(config, report_status=record_progress)
    first, *_, last = progress_by_step.values()
    seconds, games, sets = np.subtract(last, first).tolist()
    record({"synthetic": cases == "synthetic", "games_per_s": games / seconds, "sets_per_s": sets / seconds})


def _load_inputs(case: str) -> PlanningInputs:
    return PlanningInputs.from_case(load_case(list_cases(case, 1, "test")[0]), PlanConfig())


def _set_device(device: str, config: FmoConfig) -> FmoConfig:
    return replace(config, device=device, cache_mb=CUDA_CACHE_MB) if device == "cuda" else config
