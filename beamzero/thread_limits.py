"""Limits torch and BLAS to one thread during an API call, as their idle threads busy-wait on our threads' cores."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import scipy.linalg  # noqa: F401  (loads SciPy's BLAS, so that the controller finds it)
import torch
from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_blas_limit = ExitStack()
_torch_thread_counts: list[int] = []  # one entry for each active call: the count before the earliest of them
_get_controller = cache(ThreadpoolController)


@contextmanager
def limit_library_threads() -> Iterator[None]:
    """Limit torch and BLAS to one thread inside the context.

    Contexts may overlap: torch's thread count is per thread, and the last context to exit restores BLAS's.
    """
    with _lock:
        _torch_thread_counts.append(_torch_thread_counts[0] if _torch_thread_counts else torch.get_num_threads())
        _blas_limit.enter_context(_get_controller().limit(limits=1, user_api="blas"))
        torch.set_num_threads(1)
    try:
        yield
    finally:
        with _lock:
            torch.set_num_threads(_torch_thread_counts.pop())
            if not _torch_thread_counts:
                _blas_limit.close()
