"""What the Gaussian process observes: scores of solves, their derivatives, and the score head's predictions."""

from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np


class ObservationKind(IntEnum):
    """Episodes store these values. 0 is padding."""

    PREDICTION = 1  # of the score head, for one exchange
    SCORE = 2  # of a finished solve, or extrapolated from an unfinished one
    DERIVATIVE = 3  # a central difference with respect to one beam's direction, from the dual of a finished solve


class Evidence(NamedTuple):
    """Observations of score(`after`) − score(`before`), one a row. Those of a task start with its predictions."""

    tasks: np.ndarray
    kinds: np.ndarray  # `ObservationKind`s
    after: np.ndarray  # [rows, beams], padded with -1
    before: np.ndarray  # likewise; empty for a score
    values: np.ndarray
    errors: np.ndarray  # the scale that the network predicts for a value's error, or 0
    pairwise_values: np.ndarray  # what the pairwise head predicts for `values`, but for the constant in a score

    @classmethod
    def from_values(
        cls,
        kind: ObservationKind,
        tasks: np.ndarray,
        after: np.ndarray,
        before: np.ndarray,
        values: np.ndarray,
        errors: np.ndarray | float = 0.0,
    ) -> Self:
        """Return observations of one `kind`, with `pairwise_values` of 0."""
        zeros = np.zeros(len(tasks))
        return cls(tasks, np.full(len(tasks), kind.value), after, before, zeros + values, zeros + errors, zeros)

    @classmethod
    def concatenate_rows(cls, *parts: "Evidence") -> Self:
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select_rows(self, rows: np.ndarray) -> "Evidence":
        return Evidence(*(array[rows] for array in self))
