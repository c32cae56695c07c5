"""Makes Numba's cache key of each BeamZero kernel depend on everything that the kernel is compiled from.

Numba checks only the file that defines a kernel. After an upgrade, it would therefore load machine code that holds the
old version of a function or constant from another file.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

CACHING_MODULE = "numba.core.caching"


def track_kernel_dependencies() -> None:
    """Extend the cache keys now if Numba is loaded, and otherwise when it is: importing it would slow start-up."""
    if CACHING_MODULE in sys.modules:
        _extend_cache_keys(sys.modules[CACHING_MODULE])
    else:
        sys.meta_path.insert(0, _NumbaImportHook())


class _NumbaImportHook:
    """A meta path finder that calls `_extend_cache_keys` once Numba's caching module has been executed."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != CACHING_MODULE:
            return None
        sys.meta_path.remove(self)
        spec: Any = find_spec(name)
        execute_module = spec.loader.exec_module

        def execute_and_extend(module: ModuleType) -> None:
            execute_module(module)
            _extend_cache_keys(module)

        spec.loader.exec_module = execute_and_extend
        return spec


def _extend_cache_keys(caching: ModuleType) -> None:
    """Add the digest to the signature under which `caching` stores a kernel. Other packages' keys do not change."""

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def call_with_digest(self: Any, signature: Any, argument: Any) -> Any:
            if _is_in_package(self._py_func):
                signature = signature, compute_kernel_digest(self._py_func, signature)
            return method(self, signature, argument)

        return call_with_digest

    caching.Cache.load_overload = wrap_method(caching.Cache.load_overload)
    caching.Cache.save_overload = wrap_method(caching.Cache.save_overload)


def compute_kernel_digest(function: FunctionType, signature: object = ()) -> str:
    """Return a digest of the code, constants and compiler options that the Python `function` of a kernel refers to.

    References are followed transitively. The field order of the named tuples in `signature` counts too.
    """
    dispatchers = [value for value in function.__globals__.values() if _get_python_function(value) is function]
    return hashlib.sha256("\n".join(_describe_value([function, dispatchers, signature], set())).encode()).hexdigest()


def _describe_value(value: Any, visited: set[object]) -> Iterator[str]:
    """Yield text that is the same in every process and changes with `value`. `visited` holds the functions seen."""
    children: Any = ()
    if isinstance(value, FunctionType | type) and _is_in_package(value):
        yield value.__qualname__
        if value not in visited:
            visited.add(value)
            yield _hash_source_file(value.__module__)
            children = _find_references(value) if isinstance(value, FunctionType) else ()
    elif function := _get_python_function(value):
        children = function, getattr(value, "targetoptions", None)
    elif isinstance(value, CodeType):
        children = value.co_code, value.co_consts
    elif isinstance(value, ModuleType):
        yield value.__name__
    elif isinstance(value, list | tuple):
        children = [getattr(value, "_fields", None), *value]
    elif isinstance(value, dict):
        children = value.items()
    elif isinstance(value, set | frozenset):
        children = sorted(value, key=repr)
    elif hasattr(type(value), "__array__"):  # the repr of a NumPy array is rounded and abbreviated
        children = value.dtype.str, value.shape, value.tobytes()
    else:
        yield re.sub(r" at 0x\w+", "", repr(value))
        # The class may define a Numba type. Numba's tuple types have `types`, and the named ones have `fields`.
        children = [type(value)] if _is_in_package(type(value)) else []
        children += [getattr(value, name) for name in ("fields", "types") if hasattr(value, name)]
    for child in children:
        yield from _describe_value(child, visited)


def _find_references(function: FunctionType) -> list[object]:
    """Return the code and defaults of `function`, and the closure variables, globals and module attributes it names."""
    names = sorted(_collect_names(function.__code__))
    values = [cell.cell_contents for cell in function.__closure__ or ()]
    values += [function.__globals__[name] for name in names if name in function.__globals__]
    modules: list[ModuleType] = []
    for value in values:  # grows during the loop, which resolves chains such as `kernels.lanes.LANES`
        if isinstance(value, ModuleType) and _is_in_package(value) and value not in modules:
            modules.append(value)
            values += [vars(value)[name] for name in names if name in vars(value)]
    return [function.__code__, function.__defaults__, *values]


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in the functions nested in it."""
    return set(code.co_names).union(*(_collect_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _get_python_function(value: object) -> FunctionType | None:
    """Return the function that `value` wraps if it is a Numba dispatcher or intrinsic, and otherwise None."""
    function = getattr(value, "__dict__", {}).get("__wrapped__")
    return function if isinstance(function, FunctionType) else None


def _is_in_package(value: Any) -> bool:
    """Return whether the module, class or function `value` is BeamZero's."""
    return str(value.__name__ if isinstance(value, ModuleType) else value.__module__).startswith("beamzero.")


@cache
def _hash_source_file(module_name: str) -> str:
    return hashlib.sha256(Path(inspect.getfile(sys.modules[module_name])).read_bytes()).hexdigest()
