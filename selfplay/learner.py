"""The learner: gradient steps on replayed batches, alone or as one rank of a data-parallel group."""

import copy
import math
import os
import socket
from collections import defaultdict
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor, distributed, nn
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.swa_utils import get_ema_multi_avg_fn

from beamzero.fmo.device import get_torch_device
from beamzero.networks.storage import StoredNetwork
from beamzero.selfplay.algorithms.interface import Algorithm, Batch

GROUP_TIMEOUT = timedelta(minutes=10)  # generous, as the driver detects a dead rank by itself
MAX_GRADIENT_NORM = 2.0
LEARNING_RATE, FINE_TUNING_RATE = 3e-3, 3e-4  # the defaults from random weights and from a checkpoint


class _LossModule(nn.Module):
    """`network` with the losses of `algorithm`, as one module so that DDP sees a single forward pass."""

    def __init__(self, network: StoredNetwork, algorithm: Algorithm) -> None:
        super().__init__()
        self.network, self._algorithm = network, algorithm

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, float]]:
        return self._algorithm.losses(self.network, batch)


def create_initial_state(network: StoredNetwork) -> dict[str, Any]:
    """Return the learner's state at step 0, with the weights of `network`."""
    return {"step": 0, "weights": network.export_weights(), "averaged": network.export_weights(), "optimiser": None}


def find_interface(address: str) -> str | None:
    """Return the name of this machine's network interface that has the IP address `address`."""
    return next((name for name, nic in psutil.net_if_addrs().items() if any(a.address == address for a in nic)), None)


class Learner:
    """Minimises the losses of `algorithm` on `device`, from a `state` of `create_initial_state` or `export_state`."""

    def __init__(self, algorithm: Algorithm, device: str, state: dict[str, Any]) -> None:
        self._config, self._device, self._step = algorithm.config.learner, get_torch_device(device), state["step"]
        network, config = algorithm.checkpoint_type.network_type(algorithm.config.network), self._config
        self._network, self._averaged = network.to(self._device), copy.deepcopy(network)
        self._network.load_weights(state["weights"])
        self._averaged.load_weights(state["averaged"])
        self._optimiser = torch.optim.AdamW(network.parameters(), weight_decay=config.weight_decay, fused=True)
        if state["optimiser"]:
            self._optimiser.load_state_dict(copy.deepcopy(state["optimiser"]))
        self._optimiser.param_groups[0]["initial_lr"] = config.learning_rate or LEARNING_RATE
        self._scheduler = LambdaLR(self._optimiser, self._compute_rate_factor, last_epoch=self._step - 1)
        self._loss_module: nn.Module = _LossModule(network, algorithm)
        self._listener: socket.socket | None = None
        self._rank = 0

    def open_listener(self, host: str) -> tuple[str, int]:
        """Open the group's rendezvous port on `host` alone, and return its address. Torch would listen on all."""
        self._listener = socket.create_server((host, 0))
        return host, self._listener.getsockname()[1]

    def join_group(self, address: tuple[str, int], host: str, rank: int, rank_count: int) -> None:
        """Become `rank` of `rank_count` in the group at rank 0's `address`. `host` is this node's IP address."""
        assert self._listener or rank
        self._rank, descriptor = rank, self._listener.detach() if self._listener else None
        # By default gloo uses the host's name, which Debian resolves to loopback.
        if interface := find_interface(host):
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
                if host == "127.0.0.1" or variable not in os.environ:  # a cluster's own setting has priority
                    os.environ[variable] = interface
        store = distributed.TCPStore(*address, rank_count, rank == 0, GROUP_TIMEOUT, master_listen_fd=descriptor)
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        distributed.init_process_group(backend, store=store, rank=rank, world_size=rank_count, timeout=GROUP_TIMEOUT)
        self._loss_module = nn.parallel.DistributedDataParallel(self._loss_module, broadcast_buffers=False)

    def check_ready(self) -> None:
        """Return, which shows that the worker has started."""

    def train_steps(self, batches: Iterable[Batch]) -> tuple[dict[str, Any], dict[str, float]]:
        """Take one step on each of `batches`. Return a state with `step` and `averaged`, and the mean metrics by tag.

        The ranks of a group have equal weights, so only the first returns them.
        """
        history, parameters = defaultdict[str, list[Any]](list), list(self._network.parameters())
        for batch in batches:
            with torch.autocast("cuda", torch.bfloat16, enabled=self._device.type == "cuda"):
                loss, metrics = self._loss_module(batch)
            loss.backward()
            self._step += 1
            # Gradients are averaged over the ranks by now, so all of them skip a non-finite step together.
            gradient_norm = float(nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM))
            if is_finite := math.isfinite(gradient_norm):
                self._optimiser.step()
                # The decay starts low, or the average would mostly be the random initial weights.
                update_average = get_ema_multi_avg_fn(min(self._config.averaging, self._step / (self._step + 10)))
                update_average(list(self._averaged.parameters()), parameters, None)
            status = {"learner/skipped_steps": not is_finite, "learner/learning_rate": self._scheduler.get_last_lr()[0]}
            for tag, value in (
                (metrics | {"learner/gradient_norm": gradient_norm} if is_finite else {}) | status
            ).items():
                history[tag].append(value)
            self._optimiser.zero_grad()
            self._scheduler.step()
        averaged = self._averaged.export_weights() if self._rank == 0 else {}
        return {"step": self._step, "averaged": averaged}, {
            tag: float(np.mean(values)) for tag, values in history.items()
        }

    def _compute_rate_factor(self, completed_steps: int) -> float:
        """Return the learning rate's factor after `completed_steps`: a linear warm-up times an inverse-time decay."""
        step = completed_steps + 1
        return min(1, step / self._config.warmup_steps) / (1 + step / self._config.halving_steps)

    def export_state(self) -> dict[str, Any]:
        """Return the state to resume from. With the optimiser's moments, it is four times the size of the network."""
        optimiser = self._optimiser.state_dict()
        optimiser["state"] = {
            index: {name: tensor.to("cpu", copy=True) for name, tensor in moments.items()}
            for index, moments in optimiser["state"].items()
        }
        weights, averaged = self._network.export_weights(), self._averaged.export_weights()
        return {"step": self._step, "weights": weights, "averaged": averaged, "optimiser": optimiser}
