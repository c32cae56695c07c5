"""Executors for evaluation: a local process pool, or a Ray cluster."""

from __future__ import annotations

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from beamzero.runtime.signals import defer_signals, unblock_signals

MAX_DEFAULT_WORKERS = 4  # on one machine or one GPU, as each can hold about 2 GB


@contextmanager
def open_executor(
    workers: int | None, address: str | None = None, device: str = "cpu", warn: Callable[[str], None] = print
) -> Iterator[tuple[Executor, int]]:
    """Yield an executor and its number of concurrent calls, which is `workers` if that is given.

    With an `address` the calls run on that Ray cluster, each with a fraction of a GPU if `device` is cuda.
    `warn` is called if the cluster has no node for them yet.
    """
    if address:
        # Imported late: a local worker imports this module, and must set its threads before torch loads.
        from beamzero.runtime.config import RuntimeConfig, WorkerResources, compute_gpu_fraction
        from beamzero.runtime.placement import sum_resource
        from beamzero.runtime.ray_runtime import open_ray

        with open_ray(address) as runtime:
            cpus, gpus = (int(sum_resource(runtime.nodes, kind)) for kind in ("CPU", "GPU"))
            role = WorkerResources(workers or cpus or MAX_DEFAULT_WORKERS)
            if device == "cuda":
                count = workers or min(role.count, MAX_DEFAULT_WORKERS * max(gpus, 1))
                role = WorkerResources(count, gpus=compute_gpu_fraction(math.ceil(count / max(gpus, 1))))
            runtime.check_resources({"workers": replace(role, count=1)}, warn)  # the other calls queue
            yield runtime.create_executor(role, 60 * RuntimeConfig.stall_minutes), role.count
        return
    count = workers or min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS)
    existing_children = set(multiprocessing.active_children())
    pool = create_process_pool(count)
    try:
        yield pool, count
    except BaseException:
        for process in set(multiprocessing.active_children()) - existing_children:
            process.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def create_process_pool(count: int) -> Executor:
    """Return a pool of `count` single-threaded processes, which ignore SIGINT and end with this one."""
    return _Pool(count, multiprocessing.get_context("spawn"), _initialise_worker)


class _Pool(ProcessPoolExecutor):
    """A pool that masks SIGINT in `submit`, which starts processes long before their initialiser can ignore it."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with defer_signals(signal.SIGINT):
            return super().submit(function, *args, **kwargs)


def _initialise_worker() -> None:
    """Ignore SIGINT, limit library threads to one, and exit when the parent process ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    unblock_signals(signal.SIGTERM)  # a broken pool ends its processes with it, also in a Ray actor
    # Each worker has one core; the libraries that read these are imported later.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    parent = multiprocessing.parent_process()
    assert parent

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
