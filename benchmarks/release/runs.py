"""Compares whole searches and commands with the release's, and two threads with one."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from beamzero.benchmarks.release.contestants import RELEASE, WARM_UP, Response, TreeRunner, run_interleaved, sum_key
from beamzero.benchmarks.release.solves import SEARCH_SETS, sample_batches
from beamzero.benchmarks.timing import Row, make_row


def compare_search(cases: list[str], ours: TreeRunner, release: TreeRunner, label: str) -> Row:
    """Return a row with the seconds per default search, and log J of our angles minus the release's, by patient.

    The dose models differ, so both versions score both sets of angles, each at its full fidelity.
    """
    for side in (ours, release):
        side.send_request("search", case=cases[0], **WARM_UP)
    responses = run_interleaved([ours, release], [_make_job("search", case=case) for case in cases])
    metrics: dict[str, object] = {"patients": len(cases)}
    for prefix, evaluator in (("", ours), ("baseline_judged_", release)):
        log_j = np.log(
            [
                [evaluator.send_request("score", case=case, angles_deg=response["angles_deg"]) for response in pair]
                for case, *pair in zip(cases, *responses, strict=True)
            ]
        )
        differences = log_j[:, 0] - log_j[:, 1]
        metrics[f"{prefix}log_j_difference"] = differences.mean()
        metrics[f"{prefix}standard_error"] = differences.std(ddof=1) / len(cases) ** 0.5 if cases[1:] else None
        metrics[f"{prefix}log_j_differences"] = differences.tolist()
    return make_row(
        "release_search",
        label,
        sum_key(responses[0]) / len(cases),
        RELEASE,
        sum_key(responses[1]) / len(cases),
        **metrics,
    )


def compare_plan(cases: list[str], ours: TreeRunner, release: TreeRunner, label: str) -> Row:
    """Return a row with the mean seconds of a default `beamzero plan` on `cases`, for `ours` and `release`."""
    for side in (ours, release):
        side.fill_caches()
    ours_s, release_s = map(
        sum_key, run_interleaved([ours, release], [partial(TreeRunner.run_plan, case=case) for case in cases])
    )
    return make_row("release_plan", label, ours_s / len(cases), RELEASE, release_s / len(cases))


def measure_compilation(ours: TreeRunner) -> Row:
    """Return a row with the extra seconds of a plan with an empty Numba cache, and whether it prints a notice."""
    with tempfile.TemporaryDirectory() as cache:
        first, second = (ours.run_plan("synthetic", NUMBA_CACHE_DIR=cache) for _ in range(2))
    announced = "compil" in first["printed"].lower() and "compil" not in second["printed"].lower()
    return make_row("compile", "prostate", first["seconds"] - second["seconds"], announced=announced)


def compare_threads(case: str, label: str) -> Iterator[Row]:
    """Yield the seconds per solve, search and `beamzero plan` of `case`, with OMP_NUM_THREADS at 2 and at 1."""
    jobs: dict[str, tuple[Callable[[TreeRunner], Response], int, str]] = {
        "solves": (_make_job("solve", case=case, batches=sample_batches(case, SEARCH_SETS)), SEARCH_SETS, "scores"),
        "search": (_make_job("search", case=case), 1, "objective"),
        "plan": (partial(TreeRunner.run_plan, case=case), 1, "objective"),
    }
    with TreeRunner(threads=2) as two, TreeRunner() as one:
        for side in (two, one):
            side.send_request("search", case=case, **WARM_UP)
        for name, (job, count, result) in jobs.items():
            (both,), (single,) = run_interleaved([two, one], [job], rounds=2)
            two_s, one_s = both["seconds"] / count, single["seconds"] / count
            yield make_row(
                f"threads_{name}", label, two_s, "one thread", one_s, same_result=both[result] == single[result]
            )


def _make_job(function: str, **keywords: object) -> Callable[[TreeRunner], Response]:
    """Return a job that calls the driver's `function` with `keywords`."""
    return lambda side: side.send_request(function, **keywords)
