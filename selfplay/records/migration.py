"""Brings the stored state of a run up to the current format."""

from typing import Any

import torch

from beamzero.networks.extrapolation import TRACE_FEATURE_COUNT
from beamzero.networks.growth import add_missing_heads

BUFFER_KEYS = {"extrapolation_head.coefficients", "process_head.initial"}  # of the added heads


def migrate_state(state: dict[str, Any], version: int) -> dict[str, Any]:
    """Return the stored `state` of the format `version` in the current format. It may be changed in place."""
    state["counters"].pop("best_validation", None)
    if version < 6:  # it has no scores of today's agent, so its best network is validated again, as the baseline
        state["validation"] = {}
    if version < 6 and not state["ring"]:
        _migrate_networks(state)
        replay = state["replay"] or {}
        for packed in (replay.get("window"), replay.get("reservoir")):
            if packed and "change" in packed:
                _add_episode_fields(packed)
    return state


def _migrate_networks(state: dict[str, Any]) -> None:
    """Give the networks in `state` the heads that they lack. Those heads' parameters are the optimiser's last."""
    learner = state["learner"]
    added_count = len(add_missing_heads(learner["weights"]).keys() - learner["weights"].keys() - BUFFER_KEYS)
    for owner, key in ((learner, "weights"), (learner, "averaged"), (state, "best_weights")):
        owner[key] = add_missing_heads(owner[key])
    if learner["optimiser"]:
        indices = learner["optimiser"]["param_groups"][0]["params"]
        indices += range(len(indices), len(indices) + added_count)


def _add_episode_fields(packed: dict[str, Any]) -> None:
    """Give the `packed` episodes the fields that they lack, with no unfinished solve and no evidence."""
    changes, shapes = packed["change"]
    packed.setdefault("errors", (torch.zeros_like(changes, dtype=torch.float16), shapes))
    packed["coplanar"] = torch.zeros(len(shapes), dtype=torch.bool), [()] * len(shapes)  # only evidence needs it
    empty_fields = {
        "traces": (torch.float16, (0, TRACE_FEATURE_COUNT)),
        "remainders": (torch.float32, (0,)),
        "evidence_kinds": (torch.int8, (0,)),
        "evidence_sets": (torch.int16, (2, 0, 0)),
        "evidence_values": (torch.float32, (3, 0)),
    }
    for key, (dtype, shape) in empty_fields.items():
        packed.setdefault(key, (torch.zeros(0, dtype=dtype), [shape] * len(shapes)))
