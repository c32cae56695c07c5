"""The Ray runtime, and the only module that imports Ray."""

from __future__ import annotations

import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch

from beamzero.errors import InputError
from beamzero.runtime.config import WorkerResources
from beamzero.runtime.placement import Resources, describe_shortfall, group_gpu_shares, sum_resource
from beamzero.runtime.signals import defer_signals
from beamzero.runtime.workers import Future, RunFailedError, Worker, WorkerLostError
from beamzero.threads import set_thread_count

OBJECT_STORE_BYTES = 512 * 2**20
NODE_GROUP = "ray.io/node-group"  # the label of a node that an autoscaler or KubeRay launched
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
RESERVATION_TIMEOUT_S = 10  # after which the workers start, and those with a share of a GPU wait for it


def import_ray(loopback: bool) -> ModuleType:
    """Import Ray with its outbound connections disabled. With `loopback`, it listens on loopback only.

    By default it reports usage, listens on the routable address and starts an API server that queries cloud
    metadata addresses. The variables must be set before the first import, and the server has no switch.
    """
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
    if loopback:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray._private import node, ray_constants

    if not hasattr(node.Node, "start_api_server"):
        raise InputError(f"Ray {ray.__version__} cannot be kept from starting its API server; use runtime=inline")
    if loopback and ray_constants.ENABLE_RAY_CLUSTER:
        raise InputError("Ray was imported before BeamZero could confine it to loopback; use runtime=inline")
    node.Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    return ray


class _Host:
    """The Ray actor that holds a worker."""

    def __init__(self, build: Callable[[], object], threads: int, has_gpu: bool) -> None:
        if not has_gpu:  # Ray would leave all of the node's GPUs visible
            os.environ[VISIBLE_GPUS] = ""
        torch.set_num_threads(threads)
        set_thread_count(threads)
        self._build = build
        self._target: object = None

    def call(self, method: str, *args: Any) -> Any:
        """Return `method(*args)` of the worker."""
        # Building on the first call reports a constructor's error as an error, not as a lost process.
        self._target = self._target or self._build()
        return getattr(self._target, method)(*args)

    def get_node_address(self) -> str:
        import ray

        return ray.util.get_node_ip_address()

    def get_gpus(self) -> tuple[str, list[str]]:
        """Return the identifiers of this actor's node and of its visible GPUs."""
        import ray

        return ray.get_runtime_context().get_node_id(), os.environ[VISIBLE_GPUS].split(",")

    def share_gpus(self, *peers: tuple[str, list[str]]) -> None:
        """Make the GPUs of those `peers`, results of `get_gpus`, that are on this node visible, and select its own.

        NCCL needs that for direct transfers between the devices.
        """
        node, own_gpus = self.get_gpus()
        visible = sorted({gpu for peer_node, gpus in peers if peer_node == node for gpu in gpus})
        os.environ[VISIBLE_GPUS] = ",".join(visible)
        if torch.cuda.is_available():
            torch.cuda.set_device(visible.index(own_gpus[0]))


class RayWorker:
    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle, self.is_stopped = name, handle, False

    def submit(self, method: str, *args: Any) -> Future:
        return self.handle.call.remote(method, *args)

    def get_result(self, future: Future) -> Any:
        import ray

        try:
            return ray.get(future)
        except ray.exceptions.RayTaskError as error:
            cause = error.cause
            if isinstance(cause, WorkerLostError):  # of a worker that this one called
                raise cause from None
            if isinstance(cause, ray.exceptions.RayError):  # the source of an argument
                raise WorkerLostError(self.name, type(cause).__name__) from None
            kind = "" if isinstance(cause, InputError) else f"{type(cause).__name__}: "
            raise RunFailedError(f"{self.name}: {kind}{cause}") from error
        except ray.exceptions.RayError as error:
            raise WorkerLostError(self.name, " ".join(str(error).split())[-300:]) from None

    def get_node_address(self) -> Future:
        return self.handle.get_node_address.remote()

    def stop(self) -> None:
        import ray

        self.is_stopped = True
        ray.kill(self.handle)


@dataclass
class _GpuShare:
    """The reservation for one worker of `role` in the placement group of one GPU."""

    role: WorkerResources
    group: Any
    worker: RayWorker | None = None

    def is_free_for(self, role: WorkerResources) -> bool:
        return (role.cpus, role.gpus) == (self.role.cpus, self.role.gpus) and (
            not self.worker or self.worker.is_stopped
        )


class RayRuntime:
    concurrent = True

    def __init__(self, ray: ModuleType, joined: bool) -> None:
        self._ray, self._joined = ray, joined
        self._gpu_shares: list[_GpuShare] = []

    @property
    def nodes(self) -> list[Resources]:
        return [node["Resources"] for node in self._ray.nodes() if node["Alive"]]

    def check_resources(self, roles: dict[str, WorkerResources], warn: Callable[[str], None]) -> None:
        """Raise `InputError` if the workers of `roles` do not fit, or call `warn` if the cluster can still grow."""
        if reason := describe_shortfall(nodes := self.nodes, roles):
            # A head node without CPUs implies that worker nodes will be added.
            can_grow = not sum_resource(nodes, "CPU") or any(NODE_GROUP in node["Labels"] for node in self._ray.nodes())
            if not (self._joined and can_grow):
                raise InputError(reason)
            warn(f"{reason}; waiting for more nodes")

    def reserve_gpu_shares(self, roles: dict[str, WorkerResources]) -> None:
        """Reserve the fractional GPUs of `roles`, which Ray would otherwise fragment in the order of their requests.

        Each GPU has a placement group of its own, so the loss of a node leaves the others usable.
        """
        ready = []
        for members in group_gpu_shares(self.nodes, roles):
            cpus, gpus = (round(sum(getattr(role, kind) for role in members), 4) for kind in ("cpus", "gpus"))
            group = self._ray.util.placement_group([{"CPU": cpus, "GPU": gpus}])
            self._gpu_shares += [_GpuShare(role, group) for role in members]
            ready.append(group.ready())
        if ready:  # or other workers could take the CPUs beside those GPUs
            self._ray.wait(ready, num_returns=len(ready), timeout=RESERVATION_TIMEOUT_S)

    def spawn(self, name: str, role: WorkerResources, build: Callable[[], object], threads: int = 1) -> Worker:
        options: dict[str, Any] = {"num_cpus": role.cpus, "num_gpus": role.gpus, "max_concurrency": threads}
        if share := next((share for share in self._gpu_shares if share.is_free_for(role)), None):
            strategy_type = self._ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
            options["scheduling_strategy"] = strategy_type(share.group)
        # Ray titles a process after its class, so `top` shows ray::actor, ray::learner and so on.
        host = self._ray.remote(type(name.split()[0], (_Host,), {}))
        worker = RayWorker(name, host.options(**options).remote(build, max(1, int(role.cpus)), role.gpus > 0))
        if share:
            share.worker = worker
        return worker

    def share_gpus(self, workers: Sequence[Any]) -> None:
        peers = [worker.handle.get_gpus.remote() for worker in workers]
        for worker in workers:
            worker.handle.share_gpus.remote(*peers)

    def put_object(self, value: object) -> Future:
        return self._ray.put(value)

    def wait(self, pending: Sequence[Future], timeout_s: float) -> list[Future]:
        return list(self._ray.wait(list(pending), timeout=timeout_s)[0])

    def create_executor(self, role: WorkerResources, timeout_s: float) -> futures.Executor:
        """Return an executor whose tasks have the resources of `role`, waiting up to `timeout_s` for a node to fit."""
        executor = _TaskExecutor(self._ray, role)
        # A waiting task is also what makes an autoscaler add a node.
        if describe_shortfall(self.nodes, {"": WorkerResources(1, role.cpus, role.gpus)}):
            try:
                executor.submit(lambda: None).result(timeout_s)
            except TimeoutError:
                raise InputError(f"no node with room for a worker joined in {timeout_s / 60:g} minutes") from None
        return executor


class _TaskExecutor(futures.Executor):
    def __init__(self, ray: ModuleType, role: WorkerResources) -> None:
        # By default, Ray starts a new process for every call that has a GPU.
        self._remote = ray.remote(num_cpus=role.cpus, num_gpus=role.gpus, max_calls=0)

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> futures.Future[Any]:
        outcome: futures.Future[Any] = futures.Future()

        def copy_outcome(task: futures.Future[Any]) -> None:
            if error := task.exception():
                outcome.set_exception(getattr(error, "cause", error))  # without Ray's traceback in its message
            else:
                outcome.set_result(task.result())

        self._remote(function).remote(*args, **kwargs).future().add_done_callback(copy_outcome)
        return outcome


@contextmanager
def open_ray(address: str | None) -> Iterator[RayRuntime]:
    """Join the cluster at `address`, or if that is None start a private one on loopback that ends with the block."""
    # A loopback address must reach Ray as it is. It says nothing of where the cluster's other nodes are.
    ray = import_ray(loopback=address is None or address.startswith(("127.", "localhost:")))
    logging_options = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        if address is None:
            from beamzero.runtime import temporary_directory  # POSIX only, unlike the inline runtime

            # Ray ends a driver whose raylet has died, so its processes must outlive a signal to the whole job.
            with defer_signals(signal.SIGINT, signal.SIGTERM):
                temporary_directory.remove_abandoned_directories()
                directory = stack.enter_context(temporary_directory.create_ray_directory())
                storage = {"object_store_memory": OBJECT_STORE_BYTES, "_temp_dir": str(directory)}
                stack.callback(ray.shutdown)
                ray.init(address="local", include_dashboard=False, **storage, **logging_options)
        else:
            stack.callback(ray.shutdown)
            try:
                if address != "auto":  # Ray itself retries a wrong address for minutes
                    host, _, port = address.rpartition(":")
                    socket.create_connection((host, int(port)), timeout=10).close()
                ray.init(address=address, **logging_options)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot join the Ray cluster at {address} (HOST:PORT or auto): {error}") from None
        yield RayRuntime(ray, joined=address is not None)
