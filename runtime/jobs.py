"""Tracks pending worker calls, and handles the loss of workers during them."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from beamzero.runtime.config import RuntimeConfig, WorkerResources
from beamzero.runtime.workers import Future, RunFailedError, Runtime, Worker, WorkerLostError

POLL_INTERVAL_S = 0.2


@dataclass(eq=False)
class Job:
    """Calls that succeed or fail together."""

    label: str  # unchanged by a retry
    calls: list[tuple[Worker, Future]]
    done: Callable[[Any], None]  # callback for the first call's result
    lost: Callable[[str], None]  # callback for the name of a worker that died
    results: dict[int, Any] = field(default_factory=dict)  # of the finished calls, by index in `calls`
    error: RunFailedError | None = None  # the first that a call raised


class JobTracker:
    """The driver's pending jobs. No method blocks for long, so the driver can always save and stop."""

    def __init__(self, runtime: Runtime, config: RuntimeConfig, warn: Callable[[str], None]) -> None:
        self.runtime, self._config, self._warn = runtime, config, warn
        self.running: list[Job] = []
        self._loss_counts: Counter[str] = Counter()
        self._worker_numbers = count()
        self._last_progress_s = time.monotonic()

    def spawn(self, kind: str, role: WorkerResources, build: Callable[[], object], threads: int = 1) -> Worker:
        """Start a worker named `kind` and a number, with the resources of `role`. See `Runtime.spawn`."""
        return self.runtime.spawn(f"{kind} {next(self._worker_numbers)}", role, build, threads)

    def start(
        self, label: str, calls: list[tuple[Worker, Future]], done: Callable[[Any], None], lost: Callable[[str], None]
    ) -> None:
        """Track `calls` as the job `label`, which ends in the callback `done`, or in `lost` if a worker dies."""
        self.running.append(Job(label, calls, done, lost))

    def poll_jobs(self) -> None:
        """Wait up to `POLL_INTERVAL_S` for one call, and run its job's callback if the job has ended.

        Raise `RunFailedError` on a worker's error, after too many retries, or if no call ends in `stall_minutes`.
        """
        pending = {
            future: (job, index)
            for job in self.running
            for index, (_, future) in enumerate(job.calls)
            if index not in job.results
        }
        ready = self.runtime.wait(list(pending), POLL_INTERVAL_S)
        if not ready:
            if time.monotonic() - self._last_progress_s > 60 * self._config.stall_minutes:
                raise self._build_stall_error()
            return
        job, index = pending[ready[0]]
        try:
            job.results[index] = job.calls[index][0].get_result(ready[0])
        except WorkerLostError as loss:
            self._handle_worker_loss(job, *loss.args)
        except RunFailedError as error:
            # When one rank dies the others fail too, so an error counts only once no call can still report a death.
            job.results[index], job.error = None, job.error or error
        if len(job.results) == len(job.calls):
            self._finish_job(job)
        self._last_progress_s = time.monotonic()

    def _finish_job(self, job: Job) -> None:
        self.running.remove(job)
        if job.error:
            raise job.error
        self._loss_counts.pop(job.label, None)
        job.done(job.results[0])

    def _handle_worker_loss(self, job: Job, name: str, cause: str) -> None:
        """Drop `job`, whose worker `name` died of `cause`. Raise `RunFailedError` if it has no retry left."""
        self.running.remove(job)
        self._loss_counts[job.label] += 1
        if self._loss_counts[job.label] > self._config.retries:
            raise RunFailedError(f"{job.label} lost its worker {self._loss_counts[job.label]} times: {cause}") from None
        self._warn(f"{name} was lost during {job.label}; carrying on")
        job.lost(name)

    def _build_stall_error(self) -> RunFailedError:
        """Return the first error of a pending job, or else a timeout error that names the pending jobs."""
        waiting = ", ".join(dict.fromkeys(job.label for job in self.running))
        stall = RunFailedError(f"nothing finished in {self._config.stall_minutes:g} minutes; waiting for {waiting}")
        return next((job.error for job in self.running if job.error), stall)
