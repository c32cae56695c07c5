"""Packs workers onto a cluster's nodes and GPUs. Ray would leave those that do not fit pending indefinitely."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from beamzero.runtime.config import WorkerResources

Resources = dict[str, float]  # of one node, by Ray's names: CPU and GPU
TOLERANCE = 1e-6


@dataclass
class _Node:
    cpus: float
    gpus: list[float]  # the free fraction of each device

    def reserve_resources(self, role: WorkerResources) -> list[int] | None:
        """Reserve one worker of `role` and return its devices, or None if it does not fit.

        A fractional GPU never spans devices.
        """
        fraction, device_count = min(role.gpus, 1), math.ceil(role.gpus)
        devices = [device for device, free in enumerate(self.gpus) if free + TOLERANCE >= fraction][:device_count]
        if self.cpus + TOLERANCE < role.cpus or len(devices) < device_count:
            return None
        self.cpus -= role.cpus
        for device in devices:
            self.gpus[device] -= fraction
        return devices


def sum_resource(nodes: list[Resources], kind: str) -> float:
    """Return the total of the resource `kind`, CPU or GPU, over `nodes`."""
    return math.fsum(node.get(kind, 0.0) for node in nodes)


def describe_shortfall(nodes: list[Resources], roles: dict[str, WorkerResources]) -> str | None:
    """Return why the workers of `roles`, keyed by setting name, do not fit on `nodes`, or None if they fit."""
    for name, index, location in _place_workers(nodes, roles):
        if location is None:
            role = roles[name]
            reason = (
                f"{name}: only {index} of {role.count} fit, each with {role.cpus:g} CPU and "
                f"{role.gpus:g} GPU; the cluster's {len(nodes)} node(s) have "
                f"{sum_resource(nodes, 'CPU'):g} CPU and "
                f"{sum_resource(nodes, 'GPU'):g} GPU for all workers"
            )
            return f"{reason}, and a share cannot span two GPUs" if 0 < role.gpus < 1 else reason
    return None


def group_gpu_shares(nodes: list[Resources], roles: dict[str, WorkerResources]) -> list[list[WorkerResources]]:
    """Return the workers of `roles` that have a fraction of a GPU, in one list for each device of `nodes` in use.

    If they do not fit, as on a cluster that is still growing, only the capacity of a GPU limits a list.
    """
    if describe_shortfall(nodes, roles):
        nodes = [{"CPU": math.inf, "GPU": sum(role.count * math.ceil(role.gpus) for role in roles.values())}]
    groups = defaultdict(list)
    for name, _, location in _place_workers(nodes, roles):
        if 0 < roles[name].gpus < 1:
            groups[location].append(roles[name])
    return list(groups.values())


def _place_workers(
    nodes: list[Resources], roles: dict[str, WorkerResources]
) -> Iterator[tuple[str, int, tuple[int, ...] | None]]:
    """Place the workers of `roles` on `nodes` by first fit, largest first.

    Yield each one's role name, its index in that role, and the indices of its node and devices, or None for no room.
    """
    free = [_Node(node.get("CPU", 0.0), [1.0] * int(node.get("GPU", 0))) for node in nodes]
    for name, role in sorted(roles.items(), key=lambda item: (-item[1].gpus, -item[1].cpus)):
        for index in range(role.count):
            attempts = enumerate(node.reserve_resources(role) for node in free)
            yield name, index, next(((node, *devices) for node, devices in attempts if devices is not None), None)
