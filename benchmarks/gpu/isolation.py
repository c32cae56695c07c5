"""Runs a part in a process of its own, as a CUDA error corrupts its process and a hung kernel cannot be interrupted."""

from __future__ import annotations

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any
from unittest import mock

from beamzero.threads import get_thread_count, set_thread_count

Record = Callable[[dict[str, Any]], None]  # adds to a part's results, or replaces those of the same names
Part = Callable[[str, Record], None]  # takes the case


def run_isolated(part: Part, case: str, timeout_s: float) -> dict[str, Any]:
    """Run `part` on `case` for up to `timeout_s`. Return its records, with `seconds` and `error` (None on success)."""
    context, started = multiprocessing.get_context("spawn"), time.monotonic()
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_run_part, args=(part, case, sender, get_thread_count()))
    with mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):  # torch and NumPy get one thread, as in the commands
        process.start()
    sender.close()
    results: dict[str, Any] = {}
    try:
        while "error" not in results:
            remaining_s = started + timeout_s - time.monotonic()
            in_time = remaining_s > 0 and receiver.poll(remaining_s)
            results |= receiver.recv() if in_time else {"error": f"stopped at its limit of {timeout_s:g} s"}
    except EOFError:
        process.join(1)
        results["error"] = f"its process died with exit code {process.exitcode}"
    finally:
        process.kill()
        process.join()
    return results | {"seconds": time.monotonic() - started}


def _run_part(part: Part, case: str, sender: Connection, threads: int) -> None:
    """Run `part` on `case` with `threads` threads, and send its records and outcome through `sender`."""
    set_thread_count(threads)
    try:
        part(case, sender.send)
    except Exception:
        sender.send({"error": traceback.format_exc()})
    else:
        sender.send({"error": None})
