"""How an evaluation on one machine uses its cores."""

from __future__ import annotations

import os
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

from beamzero.threads import get_thread_count


def allocate_cores(patient_count: int, max_process_count: int) -> tuple[int, int]:
    """Return the number of processes, at most `patient_count` and `max_process_count`, and of threads in each.

    Processes scale best, but each takes seconds to start. Threads use the remaining cores.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    processes = max(min(patient_count, cores, max_process_count), 1)
    return processes, min(cores // processes, get_thread_count())


class SynchronousExecutor(Executor):
    """An executor that runs each call synchronously, which avoids starting a process for a single worker."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        return future
