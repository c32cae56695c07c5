"""Select the torch device."""

import torch

from beamzero.errors import InputError


def get_torch_device(name: str) -> torch.device:
    """Return the device called `name`, or raise `InputError` if it is unavailable."""
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("device cuda was asked for, but torch sees no GPU")
    return torch.device(name)
