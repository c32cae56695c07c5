"""Measures the time and memory of whole commands, and their growth with the problem size."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from beamzero.benchmarks.speed.loading import write_large_dicom
from beamzero.benchmarks.timing import Row, make_row

ONE_THREAD = {"OMP_NUM_THREADS": "1"}


def measure_commands(case: str, label: str) -> list[Row]:
    """Return rows with the seconds and peak memory of the help, of planning `case` and of loading a large export."""
    with tempfile.TemporaryDirectory() as directory:
        (series := Path(directory, "series")).mkdir()
        write_large_dicom(series)
        commands = {
            ("help", ""): ["--help"],
            ("plan", label): ["plan", f"case={case}", f"out={directory}/plan"],
            ("load", "512×512×300 CT, 50 structures"): ["inspect", f"case={series}"],
        }
        runs = {key: _run_command(arguments) for key, arguments in commands.items()}
    return [make_row(name, subject, seconds, peak_gb=peak_gb) for (name, subject), (seconds, peak_gb) in runs.items()]


def measure_scaling(case: str, label: str) -> list[Row]:
    """Return rows that compare a command on `case` with the same at ten times the voxels, beamlets or patients."""
    with tempfile.TemporaryDirectory() as directory:
        plan = ["evaluate", f"cases={case}", "methods=[annealing]", "finalists=1", "workers=1"]
        cohort = ["evaluate", "cases=synthetic", "methods=[annealing]", "finalists=1", "workers=1"]
        coarse = ["fmo.search.beamlet_mm=15.8", "fmo.search.leaf_mm=31.6", "fmo.full.beamlet_mm=15.8"]
        pairs = {
            ("scale_voxels", label): (plan, [*plan, "fmo.search.voxels=100000"]),
            ("scale_beamlets", label): ([*plan, *coarse], plan),
            ("scale_patients", "prostate"): ([*cohort, "count=1"], [*cohort, "count=10"]),
        }
        rows = []
        for (name, subject), pair in pairs.items():
            (small_s, small_gb), (large_s, large_gb) = (
                _run_command([*arguments, f"out={directory}/{name}{i}"], ONE_THREAD) for i, arguments in enumerate(pair)
            )
            rows.append(
                make_row(
                    name, subject, large_s, "a tenth of the size", small_s, peak_gb=large_gb, baseline_peak_gb=small_gb
                )
            )
    return rows


def _run_command(arguments: list[str], environment: dict[str, str] | None = None) -> tuple[float, float]:
    """Run `beamzero` with `arguments`, and return its seconds and the peak memory in GB of its largest process."""
    command = [sys.executable, "-m", "beamzero.scripts.main", *arguments]
    started, peak = time.perf_counter(), 0
    with psutil.Popen(
        command, env=os.environ | (environment or {}), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, *(p.memory_info().rss for p in (process, *process.children(recursive=True))))
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.perf_counter() - started, peak / 1e9
