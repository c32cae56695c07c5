"""Serialises a user's function for other processes."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PicklableFunction:
    """A function that can be pickled even if it is a lambda or a closure, or was defined in a notebook."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        from numba import cloudpickle  # Numba ships it, but is slow to load

        return _load_function, (cloudpickle.dumps(self.function),)


def _load_function(payload: bytes) -> PicklableFunction:
    return PicklableFunction(pickle.loads(payload))
