"""Register custom selectors and penalties for the lifetime of the process."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import TYPE_CHECKING

from beamzero.cases.protocols.protocol import PENALTY_TYPES, REGISTERED_PENALTIES
from beamzero.dose.geometry.beams import BeamSet, to_beam_set
from beamzero.errors import InputError
from beamzero.planning.methods import METHODS, SelectionMethod
from beamzero.serialisation import PicklableFunction

if TYPE_CHECKING:
    from torch import Tensor

    from beamzero.planning.attempt import Attempt

CustomSelector = Callable[["Attempt"], Iterable[int]]


def register_selector(name: str, selector: CustomSelector, *, deterministic: bool = False) -> None:
    """Register `selector` as the method `name`. It takes an `Attempt` and returns the candidate indices of its beams.

    An evaluation runs a `deterministic` method with one seed only.
    """
    _validate_registration(
        name, selector, ["given", *(known for known, method in METHODS.items() if not method.registered)]
    )
    checked = PicklableFunction(partial(_run_selector, name, selector))
    METHODS[name] = SelectionMethod("your own selector", None, deterministic=deterministic, registered=checked)


def register_penalty(name: str, penalty: Callable[[Tensor, Tensor, float], Tensor]) -> None:
    """Register `penalty` as the penalty type `name`, for the protocols that are loaded afterwards.

    It takes one structure's doses in Gy [sets, voxels], each voxel's fraction of the volume [voxels] and the protocol's
    `dose_gy`. It returns non-negative values [sets], which torch differentiates.
    """
    _validate_registration(name, penalty, PENALTY_TYPES)
    REGISTERED_PENALTIES[name] = PicklableFunction(penalty)


def _validate_registration(name: str, function: object, built_in: Iterable[str]) -> None:
    """Raise `InputError` if `name` is malformed or among `built_in`, or if `function` is not callable."""
    if not isinstance(name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise InputError(f"cannot register {name!r}; a name has small letters, digits and _, and begins with a letter")
    if name in built_in:
        raise InputError(f"{name} is built in; choose another name")
    if not callable(function):
        raise InputError(f"{name} needs a function, not {type(function).__name__}")


def _run_selector(name: str, selector: CustomSelector, attempt: Attempt) -> BeamSet:
    """Run the `selector` called `name` on `attempt`, and raise `InputError` unless its beams obey the constraints."""
    returned, rules = selector(attempt), attempt.rules
    indices = list(returned) if isinstance(returned, Iterable) else None
    if indices is None or not all(index in range(len(rules.candidates)) for index in indices):
        raise InputError(f"{name} must return indices of candidates, from 0 to {len(rules.candidates) - 1}")
    if not rules.permits(beams := to_beam_set(indices)):
        raise InputError(f"{name} returned {list(beams)}, which is not {rules.beams} beams that obey the constraints")
    if attempt.calls:
        # Finalists are drawn from the solved sets. They may overrule a selector only if it chose by J itself.
        permitted = {to_beam_set(s): objective for s, objective in attempt.objectives.items() if rules.permits(s)}
        attempt.scorer.scores = permitted if min(permitted, key=permitted.__getitem__, default=None) == beams else {}
    return beams
