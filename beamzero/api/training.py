"""Training from Python, with the options of `beamzero train` as keywords."""

from __future__ import annotations

import signal
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from warnings import warn

from beamzero.api.keywords import build_keyword_config
from beamzero.dose.raytrace import load_probe_kernel
from beamzero.planning.attempt import ProgressCallback, ignore_progress
from beamzero.selfplay import training
from beamzero.selfplay.config import TrainConfig
from beamzero.selfplay.loop import TrainingStatus
from beamzero.selfplay.records.run_dir import RunDirectory
from beamzero.startup import report_compilation
from beamzero.thread_limits import limit_library_threads


@dataclass(frozen=True)
class Training:
    """The progress of a training run."""

    checkpoint: Path  # the best checkpoint so far
    games: int
    steps: int
    curves: dict[str, float]  # the latest value of each metric, by TensorBoard tag
    findings: tuple[str, ...]  # the lines that the command prints at the end, such as whether training helped


def train(run_dir: str | Path, *, progress: ProgressCallback = ignore_progress, **options: Any) -> Training:
    """Start or resume the training run in the directory `run_dir`, with the `options` of `beamzero train`.

    Ctrl-C and SIGTERM save the run before they take their usual effect. `progress` receives stage, done and total.
    """
    config = build_keyword_config(TrainConfig, options | {"run_dir": run_dir})
    status = run_training(
        config, warn, lambda current: progress("training", round(100 * current.progress_fraction), 100)
    )
    if status.signal:
        signal.raise_signal(status.signal)
    best = RunDirectory(Path(config.run_dir).expanduser()).best_path
    return Training(best, status.counters.games, status.steps, dict(status.latest), status.findings)


def run_training(
    config: TrainConfig,
    on_note: Callable[[str], None],
    on_status: Callable[[TrainingStatus], None],
    sources: list[str] | None = None,
) -> TrainingStatus:
    """Train with `config` and return the final status. `sources`, if set, replace `config.cases`."""
    with limit_library_threads(), report_compilation():
        load_probe_kernel()
        return training.train(config, on_note, on_status, sources)
