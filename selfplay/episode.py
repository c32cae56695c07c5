"""The base class of the replay buffer's entries, and their stored form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from beamzero.networks.storage import from_record, store_as, to_record


@dataclass(frozen=True)
class Episode:
    """The games on one task. Scores are log J relative to its equispaced set. Subclasses add their training data."""

    number: np.ndarray = store_as("number")  # [], unique in the run
    outcomes: np.ndarray = store_as("outcomes")  # [games] the final score of each best response
    scores: np.ndarray = store_as("scores")  # [sets] of every solved set

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(array).all() for array in vars(self).values())


def pack_episodes(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Return each field of `episodes` as one flat tensor and its parts' shapes, which saves much faster."""
    records = [*map(to_record, episodes)]
    columns = {key: [record[key] for record in records] for key in (records[0] if records else ())}
    return {
        key: (torch.from_numpy(np.concatenate([a.ravel() for a in arrays])), [a.shape for a in arrays])
        for key, arrays in columns.items()
    }


def unpack_episodes(packed: dict[str, Any], episode_type: type[Episode]) -> list[Episode]:
    """Return the instances of `episode_type` from `packed`, a result of `pack_episodes`."""

    def split_column(values: torch.Tensor, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
        parts = values.split([int(np.prod(shape)) for shape in shapes])
        return [part.numpy().reshape(shape).copy() for part, shape in zip(parts, shapes, strict=True)]

    rows = zip(*(split_column(*entry) for entry in packed.values()), strict=True)
    return [from_record(episode_type, dict(zip(packed, row, strict=True))) for row in rows]
