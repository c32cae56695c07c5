"""Shortens start-up, and prints a notice when Numba compiles."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

COMPILATION_NOTICE = "note: compiling for this machine, which takes up to half a minute; later runs reuse the result"


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable garbage collection, which would repeatedly scan the long-lived objects that importing torch creates."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def report_compilation() -> Iterator[None]:
    """Print a notice, once, if Numba compiles a BeamZero kernel inside the context.

    Worker processes print nothing. The function imports no module, and has no effect unless Numba is loaded.
    """
    event, multiprocessing = sys.modules.get("numba.core.event"), sys.modules.get("multiprocessing")
    if event is None or (multiprocessing and multiprocessing.parent_process()):
        yield
        return

    class Listener(event.Listener):  # type: ignore[name-defined]
        def on_start(self, compile_event: Any) -> None:
            if compile_event.data["dispatcher"].py_func.__module__.startswith("beamzero."):
                _print_notice()

        def on_end(self, compile_event: Any) -> None:
            pass

    with event.install_listener("numba:compile", Listener()):
        yield


@cache
def _print_notice() -> None:
    print(COMPILATION_NOTICE, file=sys.stderr, flush=True)
