"""Evaluation from Python, with the options of `beamzero evaluate` as keywords."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import Executor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from warnings import warn

from beamzero.api.keywords import build_keyword_config
from beamzero.cases.cohort import list_cases
from beamzero.dose.raytrace import load_probe_kernel
from beamzero.errors import InputError
from beamzero.evaluation import cohort
from beamzero.evaluation.config import EvaluateConfig
from beamzero.evaluation.cores import SynchronousExecutor, allocate_cores
from beamzero.evaluation.output_directory import DOSES_FILE_NAME, RESULTS_FILE_NAME, get_results_directory
from beamzero.evaluation.results import Evaluation
from beamzero.planning.attempt import ProgressCallback, ignore_progress
from beamzero.reports.cohort import list_caveats, render_cohort_report
from beamzero.reports.render import REPORT_FILE_NAME
from beamzero.runtime.executors import open_executor
from beamzero.startup import report_compilation
from beamzero.thread_limits import limit_library_threads

_warn = partial(warn, stacklevel=2)


def evaluate(
    cases: str | Path | Iterable[str | Path],
    *,
    out: str | Path | None = None,
    progress: ProgressCallback = ignore_progress,
    **options: Any,
) -> Evaluation:
    """Compare methods or arms on `cases`, a cohort or a list of patient paths, and return the results.

    `options` are those of `beamzero evaluate`. `arms` maps each name to its options, as in `{"nine": {"beams": 9}}`.
    Files are written only if `out` or `cache` is set. The evaluation runs in this process unless `workers` or
    `address` is set. `progress` receives stage, done and total.
    """
    config = replace(build_keyword_config(EvaluateConfig, options), out=str(out or ""))
    if isinstance(cases, str | Path):
        sources = list_cases(str(cases), config.count, "test")
    elif not (sources := [_to_source(case) for case in cases][: config.count]):
        raise InputError("cases is empty")
    if out:
        check_results_writable(Path(out).expanduser())
    with limit_library_threads(), report_compilation():
        evaluation = evaluate_on_cores(config, sources, progress, _warn, max_processes=1)
    if out:
        write_results(evaluation, Path(out).expanduser())
    for case, reason in evaluation.failures.items():
        _warn(f"{case} FAILED: {reason}")
    for method, reason in evaluation.left_out.items():
        _warn(f"{method} is left out: {reason}")
    for caveat in list_caveats(evaluation):
        _warn(caveat)
    return evaluation


def _to_source(case: object) -> str:
    if not isinstance(case, str | Path):
        raise InputError(f"cases takes the paths of patients, not a {type(case).__name__}")
    return str(case)


def evaluate_on_cores(
    config: EvaluateConfig,
    sources: list[str],
    progress: ProgressCallback,
    on_note: Callable[[str], None],
    max_processes: int,
) -> Evaluation:
    """Evaluate `sources` on the cluster or workers that `config` sets, or else in local processes.

    `max_processes` limits the local processes. `on_note` receives messages about the cluster.
    """
    executor_context: AbstractContextManager[tuple[Executor, int]]
    if config.address:
        executor_context, threads = open_executor(config.workers, config.address, config.fmo.device, on_note), 1
    else:
        allocation = allocate_cores(len(sources) * config.seeds, max_processes)
        processes, threads = (config.workers, 1) if config.workers else allocation
        executor_context = open_executor(processes) if processes > 1 else nullcontext((SynchronousExecutor(), 1))
        load_probe_kernel()
    with executor_context as (executor, workers):
        return cohort.evaluate(config, sources, executor, workers, progress, threads)


def write_results(evaluation: Evaluation, out: Path) -> None:
    """Atomically replace the tables and the report in the directory `out` with those of `evaluation`."""
    with get_results_directory(out).stage_files() as staged_files:
        staged_files.write_text(RESULTS_FILE_NAME, evaluation.format_results_csv())
        staged_files.write_text(DOSES_FILE_NAME, evaluation.format_doses_csv())
        staged_files.write_text(REPORT_FILE_NAME, render_cohort_report(evaluation))


def check_results_writable(out: Path) -> None:
    """Raise `InputError` if writing the results to the directory `out` would replace a user's files."""
    get_results_directory(out).check_writable([RESULTS_FILE_NAME, DOSES_FILE_NAME, REPORT_FILE_NAME])
