"""Real Ray processes on loopback: scale, privacy and failures.

Every wait is for an event that must come, however slow the machine.
"""

import ipaddress
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from small import COARSE_OPTIONS, TINY_RUN_OPTIONS, make_train_config
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_training import create_episode

from beamzero.errors import InputError
from beamzero.networks.config import NetworkConfig
from beamzero.networks.policy_value import PolicyValueNetwork
from beamzero.runtime.config import RuntimeConfig, WorkerResources
from beamzero.runtime.jobs import JobTracker
from beamzero.runtime.ray_runtime import import_ray
from beamzero.runtime.start import open_runtime
from beamzero.runtime.workers import RunFailedError
from beamzero.selfplay.config import LearnerConfig
from beamzero.selfplay.learner import Learner, create_initial_state
from beamzero.selfplay.records.game_log import read_games
from beamzero.selfplay.replay_worker import ReplayWorker
from beamzero.selfplay.training import create_algorithm

TIMEOUT_S = 600  # only so that a hang fails instead of blocking; a wait takes seconds
COMMAND = [sys.executable, "-m", "beamzero.scripts.main"]


@pytest.fixture(scope="module", autouse=True)
def keep_worker_priority():
    """Ray lowers its workers' priority, so on a busy machine they would hardly run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_worker_niceness", "0")
        yield


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_S
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    return value


class Run:
    """`beamzero train` in a process of its own."""

    def __init__(self, directory, options, command):
        self.directory, self.log = directory, directory.with_suffix(".log")
        options = [*TINY_RUN_OPTIONS, f"run_dir={directory}", "save_every_s=0.5", "validate_every=1000", *options]
        with self.log.open("w") as log:
            self.process = psutil.Popen([*command, "train", *options], stdout=log, stderr=log, start_new_session=True)

    def read_state(self):
        with suppress(FileNotFoundError):
            return torch.load(self.directory / "state" / "current.pt", weights_only=True)["state"]

    def read_log(self):
        assert self.process.poll() is None, self.log.read_text()
        return self.log.read_text()

    def read_step_count(self):
        def read_saved_state():
            self.read_log()
            return self.read_state()

        return wait_until(read_saved_state)["learner"]["step"]

    def wait_for_steps(self, steps=12):
        before = self.read_step_count()
        wait_until(lambda: self.read_step_count() >= before + steps)

    def assert_loss_reported(self, kill):
        losses = self.read_log().count("was lost")
        kill()
        wait_until(lambda: self.read_log().count("was lost") > losses)

    def list_addresses(self):
        """Return the IP addresses at either end of any socket of the run."""
        sockets = []
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                sockets += process.net_connections()
        return {ipaddress.ip_address(end.ip) for s in sockets for end in (s.laddr, s.raddr) if end}

    def find_processes(self, title):
        found = []
        for child in self.process.children(recursive=True):
            with suppress(psutil.Error):
                found += [child] if title in " ".join(child.cmdline()) else []
        return found

    def get_ray_directory(self):
        (cleaner,) = self.find_processes("temporary_directory.py")
        return Path(cleaner.cmdline()[-1])

    def wait_for_exit(self, send):
        """Call `send`, and return the exit status once no process of the run is left."""
        descendants = self.process.children(recursive=True)
        send()
        status = self.process.wait(TIMEOUT_S)
        wait_until(lambda: not any(map(is_alive, descendants)))
        return status

    def assert_counted_once(self):
        state = self.read_state()
        numbers = state["replay"]["reservoir"]["number"][0].tolist()
        assert len(set(numbers)) == len(numbers) == state["counters"]["episodes"] == state["counters"]["games"] / 2
        assert [logged.number for _, logged in read_games(self.directory)] == numbers


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def start_training(directory, *options, command=COMMAND):
    run = Run(directory, options, command)
    try:
        yield run
    finally:
        if run.process.poll() is None:
            run.wait_for_exit(run.process.kill)


@contextmanager
def start_cluster(**head):
    import_ray(loopback=True)
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"include_dashboard": False, **head})
    try:
        yield cluster
    finally:
        cluster.shutdown()


def test_a_run_stays_on_loopback_survives_each_kind_of_death_and_saves_on_ctrl_c(tmp_path):
    options = ["runtime.fmo_workers.count=1", "runtime.learners.count=2", "runtime.actors.cpus=0.5"]
    with start_training(tmp_path / "run", *options, "game.tasks_per_anatomy=4") as run:
        run.wait_for_steps()
        assert not run.find_processes("dashboard.py")
        addresses = run.list_addresses()
        assert addresses and all((getattr(a, "ipv4_mapped", None) or a).is_loopback for a in addresses)
        # An actor that is in a call is up. Ray would quietly restart one that was killed before that.
        for title in ("actor.call", "FMO", "learner", "replay"):
            run.assert_loss_reported(wait_until(partial(run.find_processes, f"ray::{title}"))[0].kill)
            run.wait_for_steps()
        for process in run.find_processes("raylet/raylet") + run.find_processes("gcs_server"):
            process.terminate()  # as a job scheduler does; the driver needs both until it has saved
        run.wait_for_steps()
        assert run.wait_for_exit(lambda: os.killpg(run.process.pid, signal.SIGINT)) == 130
    assert "Stopped and saved" in run.log.read_text() and "Traceback" not in run.log.read_text()
    run.assert_counted_once()


@pytest.mark.slow
def test_the_same_command_resumes_after_sigkill_without_doubled_steps(tmp_path):
    with start_training(tmp_path / "run", "runtime.actors.count=1") as run:
        run.wait_for_steps()
        directory = run.get_ray_directory()
        assert any(directory.rglob("raylet.out"))
        run.wait_for_exit(run.process.kill)
    assert not directory.exists()
    with start_training(tmp_path / "run", "runtime.actors.count=1") as run:
        run.wait_for_steps(24)
        assert run.wait_for_exit(lambda: os.killpg(run.process.pid, signal.SIGTERM)) == 128 + signal.SIGTERM
    run.assert_counted_once()
    steps = [
        event.step for event in EventAccumulator(str(run.directory / "tensorboard")).Reload().Scalars("loss/score")
    ]
    assert len(steps) > 2 and steps == sorted(set(steps))


def test_an_actors_error_stops_the_run_with_its_message(tmp_path):
    with start_training(
        tmp_path / "run", "fmo.max_iterations=1", "start_from=general", "runtime.actors.count=1"
    ) as run:
        assert run.process.wait(TIMEOUT_S) == 2
    last = run.log.read_text().splitlines()[-1]
    assert last.startswith("beamzero: actor") and "did not converge" in last


# Runs the command, but stops its own process inside `ray.init`, between the starts of Ray's GCS server and raylet.
PAUSE_IN_RAY_INIT = """
import os, signal, sys
from beamzero.scripts.main import main
from beamzero.runtime.ray_runtime import import_ray

services = import_ray(loopback=True)._private.services
start_raylet = services.start_raylet

def pause_and_start_raylet(*args, **kwargs):
    os.kill(os.getpid(), signal.SIGSTOP)
    return start_raylet(*args, **kwargs)

services.start_raylet = pause_and_start_raylet
sys.exit(main(sys.argv[1:]))
"""


def test_ctrl_c_while_ray_starts_leaves_no_traceback_no_process_and_no_directory(tmp_path):
    def interrupt_and_resume():
        os.killpg(run.process.pid, signal.SIGINT)
        run.process.resume()

    def is_in_session(process):
        with suppress(ProcessLookupError):
            return os.getsid(process.pid) == run.process.pid and is_alive(process)

    with start_training(tmp_path / "run", command=[sys.executable, "-c", PAUSE_IN_RAY_INIT]) as run:
        wait_until(lambda: run.read_log() is not None and run.process.status() == psutil.STATUS_STOPPED)
        assert run.find_processes("gcs_server") and not run.find_processes("raylet/raylet")
        directory = run.get_ray_directory()
        assert run.wait_for_exit(interrupt_and_resume) == 130
    wait_until(lambda: not any(map(is_in_session, psutil.process_iter())))  # also those started after the signal
    assert "Traceback" not in run.log.read_text() and not directory.exists()


@pytest.mark.slow
def test_a_run_waits_for_nodes_outlives_one_and_saves_while_a_learner_has_no_room(tmp_path):
    workers = ["runtime.actors.count=1", "runtime.learners.count=2", "runtime.learners.cpus=2"]
    with start_cluster(num_cpus=0) as cluster:
        with start_training(tmp_path / "run", f"runtime.address={cluster.address}", *workers) as run:
            wait_until(lambda: "waiting for more nodes" in run.read_log())
            # Each learner needs a node of its own, so the loss of one is certain to strike the group.
            cluster.add_node(num_cpus=3, wait=False)
            second = cluster.add_node(num_cpus=3, wait=False)
            run.wait_for_steps()
            run.assert_loss_reported(partial(cluster.remove_node, second))
            saved = (run.directory / "checkpoints" / "latest.pt").stat
            for _ in range(4):  # the driver goes on saving
                before = saved().st_mtime_ns
                wait_until(lambda: run.read_log() and saved().st_mtime_ns != before)  # noqa: B023
            assert run.wait_for_exit(run.process.terminate) == 128 + signal.SIGTERM
        run.assert_counted_once()
        options = [
            f"address={cluster.address}",
            "count=1",
            "methods=[equispaced,greedy]",
            "budget=9",
            f"out={tmp_path / 'results'}",
        ]
        done = subprocess.run(
            [*COMMAND, "evaluate", *options, *COARSE_OPTIONS], capture_output=True, text=True, timeout=TIMEOUT_S
        )
        assert "greedy is left out: greedy needs a budget" in done.stderr
        assert "0 120 240" in (tmp_path / "results" / "results.csv").read_text()


ON_LOGICAL_GPUS = """
import os, sys
from beamzero.errors import InputError
from beamzero.runtime.config import WorkerResources
from beamzero.runtime.config import RuntimeConfig, WorkerResources
from beamzero.runtime.executors import open_executor
from beamzero.runtime.start import open_runtime

with open_executor(None, sys.argv[1], "cuda") as (executor, workers):
    print("evaluation sees GPU", executor.submit(lambda: os.environ["CUDA_VISIBLE_DEVICES"]).result())
    print("processes:", len({executor.submit(lambda: os.getpid()).result() for _ in range(3)}))
try:
    with open_runtime(RuntimeConfig(address=sys.argv[1]), {"actors": WorkerResources(3, 0, 0.6)}):
        pass
except InputError as error:
    print("refused:", error)

# Placed in the order of their requests, the two small shares would fill one GPU and leave no room for a large one.
small, large = WorkerResources(2, 0, 0.4), WorkerResources(2, 0, 0.6)
with open_runtime(RuntimeConfig(address=sys.argv[1]), {"small": small, "large": large}) as runtime:
    def spawn_worker(role):
        return runtime.spawn("actor", role, lambda: os.environ)

    def get_gpus(worker):
        assert runtime.wait([future := worker.submit("get", "CUDA_VISIBLE_DEVICES")], 600)
        return worker.get_result(future)

    workers = [spawn_worker(role) for role in (small, small, large, large, WorkerResources(cpus=0))]
    print("devices:", sorted(map(get_gpus, workers)))
    workers[2].stop()
    runtime.share_gpus(pair := [spawn_worker(large), workers[3]])
    print("shared:", *map(get_gpus, pair))
"""


def test_on_logical_gpus_processes_are_reused_shares_are_packed_or_refused_and_learners_see_each_other():
    with start_cluster(num_cpus=1, num_gpus=2) as cluster:
        done = subprocess.run([sys.executable, "-c", ON_LOGICAL_GPUS, cluster.address], capture_output=True, text=True)
    assert re.match(r"evaluation sees GPU \d\nprocesses: 1\nrefused: actors: only 2 of 3 fit", done.stdout), done
    assert done.stdout.endswith("devices: ['', '0', '0', '1', '1']\nshared: 0,1 0,1\n"), done


def test_an_address_where_no_cluster_answers_is_refused():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        config = RuntimeConfig(address=f"127.0.0.1:{unused_socket.getsockname()[1]}")
        with pytest.raises(InputError, match="cannot join"), open_runtime(config, {}):
            pass


@pytest.fixture(scope="module")
def runtime():
    with open_runtime(RuntimeConfig(), {}) as runtime:
        yield runtime


def test_two_ranks_end_equal_and_match_one_learner_on_both_batches(runtime):
    torch.manual_seed(0)
    network, config = NetworkConfig(8, 1), LearnerConfig(batch_episodes=4, warmup_steps=1)
    algorithm = create_algorithm(make_train_config("unused", network=network, learner=config))
    build, replay = (
        partial(Learner, algorithm, "cpu", create_initial_state(PolicyValueNetwork(network))),
        ReplayWorker(algorithm),
    )
    batches = [replay.sample_batches(0, 3, rank, [create_episode(number) for number in range(6)]) for rank in (0, 1)]
    ranks = [runtime.spawn(f"learner {rank}", WorkerResources(cpus=0), build) for rank in (0, 1)]
    for learner in ranks:
        learner.get_result(learner.submit("check_ready"))
    address = ranks[0].submit("open_listener", ranks[0].get_node_address())
    for rank, learner in enumerate(ranks):
        learner.submit("join_group", address, learner.get_node_address(), rank, 2)
    for learner, own in zip(ranks, batches, strict=True):
        learner.submit("train_steps", own)
    first, second = (learner.get_result(learner.submit("export_state"))["weights"] for learner in ranks)

    class Both(type(algorithm)):
        def losses(self, network, pair):
            return sum(algorithm.losses(network, batch)[0] for batch in pair) / 2, {}

    (single := Learner(Both(algorithm.config), *build.args[1:])).train_steps(list(zip(*batches, strict=True)))
    alone = single.export_state()["weights"]
    for name in alone:
        assert torch.equal(first[name], second[name])
        # A softmax ignores its bias, as the landscape does its level. That gradient is noise, which Adam scales up.
        assert name in ("heads.bias", "landscape.terms.3.bias") or torch.allclose(
            first[name], alone[name], atol=1e-4
        ), name


def test_a_fault_that_repeats_stops_the_run_with_its_cause(runtime):
    jobs = JobTracker(runtime, RuntimeConfig(retries=1), lambda message: None)

    def attempt(lost=""):
        worker = jobs.spawn("actor", WorkerResources(cpus=0), partial(os._exit, 1))
        jobs.start("episode 3", [(worker, worker.submit("check_ready"))], pytest.fail, attempt)

    attempt()
    with pytest.raises(RunFailedError, match="episode 3 lost its worker 2 times"):
        wait_until(jobs.poll_jobs)


def test_no_other_user_can_enter_rays_directory(runtime):
    directory = Path(import_ray(loopback=True).get_runtime_context().get_temp_dir())
    assert stat.S_IMODE(directory.parent.stat().st_mode) == 0o700
