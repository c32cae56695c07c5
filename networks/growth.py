"""Grows the weights that an earlier format stored into today's network, without changing any of their outputs."""

import torch
from torch import Tensor

from beamzero.networks.extrapolation import TRACE_FEATURE_COUNT, ExtrapolationHead
from beamzero.networks.process_head import ProcessHead


def add_missing_heads(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the stored `weights` of a `PolicyValueNetwork`, with an untrained head for each that they lack."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        heads = {"extrapolation_head": ExtrapolationHead(), "process_head": ProcessHead(len(weights["gate.bias"]))}
    added = {f"{name}.{key}": value for name, head in heads.items() for key, value in head.state_dict().items()}
    if "extrapolation_head.out.bias" in weights:  # without coefficients, it scaled the latest decrease
        added["extrapolation_head.coefficients"] = torch.eye(1, TRACE_FEATURE_COUNT + 1).repeat(2, 1)
    return added | weights
