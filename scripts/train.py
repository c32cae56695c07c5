"""`beamzero train`."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace
from pathlib import Path

from beamzero.api.training import run_training
from beamzero.scripts.cli.options import expand_multirun, parse_options
from beamzero.scripts.cli.terminal import print_note, show_progress
from beamzero.selfplay.config import TrainConfig
from beamzero.selfplay.loop import TrainingStatus
from beamzero.selfplay.records.metrics_writer import VALIDATION_TAGS

SWEEP_FLAGS = ("--multirun", "-m")


def run(options: list[str]) -> int:
    settings = [option for option in options if option not in SWEEP_FLAGS]
    runs = expand_multirun(settings) if len(settings) < len(options) else [(settings, [])]
    configs = [parse_options(TrainConfig, chosen) for chosen, _ in runs]  # a mistake in any stops all before they start
    for config, (_, varied) in zip(configs, runs, strict=True):
        run_directory = Path(config.run_dir, re.sub(r"[^\w.=,-]", "_", ",".join(varied)))
        status = train_with_progress(replace(config, run_dir=str(run_directory)))
        print(describe(status), *status.findings, f"Checkpoints: {run_directory / 'checkpoints'}", sep="\n")
        if status.signal:
            print("Stopped and saved; the same command resumes.")
            return 128 + status.signal
    print(f"Curves: tensorboard --logdir {shlex.quote(configs[0].run_dir)}")
    return 0


def train_with_progress(config: TrainConfig, sources: list[str] | None = None) -> TrainingStatus:
    with show_progress() as update:
        return run_training(
            config, print_note, lambda status: update(describe(status), status.progress_fraction, 1), sources
        )


def describe(status: TrainingStatus) -> str:
    parts = [f"{status.counters.games} games", f"{status.steps} steps"]
    if VALIDATION_TAGS[0] in status.latest:
        over_equispaced, over_prices = (status.latest[tag] for tag in VALIDATION_TAGS)
        parts.append(f"validation J {over_equispaced:.3f} of equispaced, {over_prices:.3f} of column generation")
    return ", ".join(parts)
