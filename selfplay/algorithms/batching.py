"""Pads and stacks examples, and converts them to the network's inputs."""

from collections.abc import Sequence
from dataclasses import fields
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from beamzero.networks.policy_value import StateBatch

Arrays = dict[str, np.ndarray]
S = TypeVar("S", bound=StateBatch)


def pad_array(values: np.ndarray, length: int, dtype: type, padding: int = 0) -> np.ndarray:
    """Return `values` as `dtype`, extended along axis 0 to `length` with `padding`."""
    result: np.ndarray = np.full((length, *values.shape[1:]), padding, dtype=dtype)
    result[: len(values)] = values
    return result


def stack_arrays(examples: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([example[name] for example in examples]) for name in examples[0]}


def concatenate_arrays(parts: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def select_inputs(batch_type: type[S], tensors: dict[str, Tensor]) -> S:
    """Create the network input `batch_type` from the entries of `tensors` that have its fields' names."""
    return batch_type(**{field.name: tensors[field.name] for field in fields(batch_type)})


def to_tensors(arrays: Arrays, device: torch.device) -> dict[str, Tensor]:
    """Copy `arrays` to `device`, widened from their storage types to float32, int64 or bool."""
    dtypes = {"f": torch.float32, "i": torch.long, "b": torch.bool}
    return {name: torch.tensor(array, device=device).to(dtypes[array.dtype.kind]) for name, array in arrays.items()}
