"""Compiled code for a CPU: how it is compiled, vector instructions, and the dose operator's inner loops."""

from collections.abc import Callable
from typing import Any

from numba import njit

_COMMON_OPTIONS: dict[str, Any] = {"fastmath": {"contract", "reassoc", "nsz", "arcp"}, "error_model": "numpy"}
_COMMON_OPTIONS["no_cfunc_wrapper"] = True
_SUBROUTINE_OPTIONS: dict[str, Any] = _COMMON_OPTIONS | {"no_cpython_wrapper": True}

kernel = njit(cache=True, nogil=True, **_COMMON_OPTIONS)
# For a function that only kernels call. Without an entry from Python, it compiles in half the time.
subroutine: Callable[[Any], Any] = njit(**_SUBROUTINE_OPTIONS)
