"""The options that select the protocol, prescription and structures of a case."""

from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from beamzero.errors import InputError

DOSE_GRID_RANGE_MM = (0.5, 10.0)


@dataclass
class Options:
    """The user's choices of protocol, prescription and structure names."""

    protocol: Any = None  # a name, a YAML file or a mapping; by default the checkpoint's, or chosen by the organs
    prescription: Any = None  # in Gy: of the highest target, or by the case's names; by default the case's own
    fractions: int | None = None
    structures: dict[str, str] = field(default_factory=dict)  # the case's name for a structure of the protocol


def check_dose_grid_mm(dose_grid_mm: float | None) -> None:
    """Raise an InputError unless `dose_grid_mm` is None or a number in DOSE_GRID_RANGE_MM."""
    low_mm, high_mm = DOSE_GRID_RANGE_MM
    is_number = isinstance(dose_grid_mm, Real) and not isinstance(dose_grid_mm, bool)
    if dose_grid_mm is not None and not (is_number and low_mm <= dose_grid_mm <= high_mm):
        raise InputError(f"dose_grid_mm must be a number from {low_mm:g} to {high_mm:g}, not {dose_grid_mm!r}")
