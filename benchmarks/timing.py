"""The result rows of benchmarks, and their timing utilities."""

from __future__ import annotations

import os
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import torch

from beamzero.threads import use_thread_count

Row = dict[str, Any]
Value = TypeVar("Value")
LIBRARIES = ("torch", "numpy", "scipy", "numba")
CPU_INFO = Path("/proc/cpuinfo")


def make_row(
    name: str, case: str, ours_s: float, baseline: str | None = None, baseline_s: float | None = None, **extra: Any
) -> Row:
    """Return the result row of benchmark `name` on `case`, with times in seconds and the `extra` fields."""
    return {"name": name, "case": case, "ours_s": ours_s, "baseline": baseline, "baseline_s": baseline_s, **extra}


def measure_call(function: Callable[[], Value]) -> tuple[float, Value]:
    """Call `function`, wait for any CUDA work, and return the elapsed seconds and the result."""
    started = time.perf_counter()
    value = function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started, value


@contextmanager
def use_one_core() -> Iterator[None]:
    """Limit this thread and its subprocesses to one thread and, where the platform supports affinity, one core."""
    threads, pin = torch.get_num_threads(), getattr(os, "sched_setaffinity", None)
    allowed = os.sched_getaffinity(0) if pin else set()
    torch.set_num_threads(1)
    if pin:
        pin(0, {max(allowed)})
    try:
        with use_thread_count(1):
            yield
    finally:
        torch.set_num_threads(threads)
        if pin:
            pin(0, allowed)


def describe_machine() -> dict[str, Any]:
    """Return the processor, its core count and the library versions, to record with a measurement."""
    versions = {"python": platform.python_version()} | {name: version(name) for name in LIBRARIES}
    return {"cpu": get_cpu_name(), "cores": os.cpu_count(), "versions": versions}


def get_cpu_name() -> str:
    """Return the processor's name, with its family and model on Linux, as a virtual machine's name may be generic."""
    if not CPU_INFO.exists():
        return platform.processor() or platform.machine()
    entries = (line.partition(":") for line in CPU_INFO.read_text().splitlines())
    info = {key.strip(): value.strip() for key, _, value in entries}
    if "model name" not in info:
        return platform.machine()
    return f"{info['model name']} (family {info.get('cpu family')}, model {info.get('model')})"
