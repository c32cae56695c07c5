"""Defers SIGINT and SIGTERM while a run is saved or a process is started."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collect_signals(*numbers: signal.Signals) -> Iterator[list[int]]:
    """Yield a list to which the signals `numbers` are appended as they arrive, instead of being handled."""
    received: list[int] = []
    handled = numbers if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, lambda number, _: received.append(number)) for number in handled}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def defer_signals(*numbers: signal.Signals) -> Iterator[None]:
    """Defer the signals `numbers` until the block ends. Processes started in it inherit a mask that blocks them."""
    with collect_signals(*numbers) as received:
        if sys.platform == "win32":
            yield
        else:
            before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            try:
                yield
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
    if received:
        signal.raise_signal(received[0])


def unblock_signals(*numbers: signal.Signals) -> None:
    """Remove `numbers` from the mask that this process inherited from `defer_signals`."""
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
