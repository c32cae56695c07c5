"""Dispatches each row of the release suite to its measurement."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

from beamzero.benchmarks.release import against_scipy, limits, runs, solves
from beamzero.benchmarks.release.contestants import TreeRunner
from beamzero.benchmarks.timing import Row, use_one_core

AGAINST_RELEASE = ("solves", "search", "full", "linear", "plan")
WORKLOADS = {"solves": solves.make_search_load, "full": solves.make_full_load, "linear": solves.make_linear_load}
RUNS = {"search": runs.compare_search, "plan": runs.compare_plan}


def measure_row(name: str, cohorts: dict[str, list[str]], release_tree: Path) -> Iterator[Row]:
    """Yield the row `name`, one of `ROWS`, for each of `cohorts`. The slowest rows use only the last cohort."""
    if name in ("linear", "threads"):
        cohorts = dict([*cohorts.items()][-1:])
    pinned = nullcontext() if name == "threads" else use_one_core()
    with pinned, TreeRunner() as ours, TreeRunner(release_tree) as release:
        if name == "compile":
            yield runs.measure_compilation(ours)
        for label, cases in cohorts.items():
            if name in WORKLOADS:
                yield solves.compare_solves(WORKLOADS[name](cases), ours, release, label)
            elif name in RUNS:
                yield RUNS[name](cases, ours, release, label)
            elif name == "threads":
                yield from runs.compare_threads(cases[0], label)
            elif name == "scipy":
                yield from (against_scipy.compare_with_scipy(cases, full, label) for full in (False, True))
            elif name == "limits":
                yield limits.measure_iteration(cases[0], label)
