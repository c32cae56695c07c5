"""Starts or resumes a training run."""

import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.errors import InputError
from beamzero.networks.checkpoint import Checkpoint
from beamzero.networks.config import NetworkConfig
from beamzero.networks.storage import StoredNetwork, select_class
from beamzero.runtime.jobs import JobTracker
from beamzero.runtime.signals import collect_signals
from beamzero.runtime.start import open_runtime
from beamzero.selfplay.algorithms.interface import Algorithm
from beamzero.selfplay.algorithms.self_play import Imitation, SelfPlay
from beamzero.selfplay.cohorts import Cohorts, load_cohorts
from beamzero.selfplay.config import TrainConfig
from beamzero.selfplay.learner import FINE_TUNING_RATE, LEARNING_RATE, create_initial_state
from beamzero.selfplay.loop import TrainingDriver, TrainingStatus
from beamzero.selfplay.offline.episodes import load_offline_episodes
from beamzero.selfplay.offline.fitted_q import FittedQ
from beamzero.selfplay.pools import get_worker_resources
from beamzero.selfplay.records.recorder import Recorder
from beamzero.selfplay.records.run_dir import RunDirectory, RunState, compute_identity
from beamzero.selfplay.replay import ReplayBuffer
from beamzero.selfplay.solvers import create_observer
from beamzero.selfplay.streams import RandomStream

CALIBRATION_TASK_COUNT = 12


def train(
    config: TrainConfig,
    warn: Callable[[str], None] = print,
    report_status: Callable[[TrainingStatus], None] = lambda status: None,
    sources: list[str] | None = None,
    algorithm: Algorithm | None = None,
) -> TrainingStatus:
    """Start or resume the run in `config.run_dir`, and return its final status.

    `warn` gets notes and `report_status` the progress. `sources` replaces `config.cases`, and `algorithm` the one
    that `config` names. Ctrl-C and SIGTERM save the run and return.
    """
    if config.extra_steps and (algorithm or create_algorithm(config)).plays and not config.episodes:
        raise InputError("extra_steps are taken once the run has played its episodes, so set episodes= too")
    directory = RunDirectory(Path(config.run_dir).expanduser())
    with ExitStack() as stack:
        # A new run's directory is created only once its patients and any log have loaded.
        exists = directory.path.exists()
        state = stack.enter_context(directory.acquire_lock()).load_state(warn) if exists else None
        start = Checkpoint.load(config.start_from) if config.start_from and not state else None
        if start and (config.log or start.provenance.algorithm == "fitted_q"):
            raise InputError("start_from= is for self_play alone, as fitted_q puts the network's heads to other uses")
        is_legacy = any(origin.is_legacy for origin in (state, start) if origin)
        config = _resolve_learner(_inherit_network_config(config, state, start), state).resolve_device_defaults()
        cohorts = load_cohorts(config, warn, sources, is_legacy)
        offline_state = _create_offline_state(cohorts, warn) if config.log and not state else None
        if not exists:
            stack.enter_context(directory.acquire_lock())
        if state:
            directory.prepare_resume(state, cohorts, warn)
        if state and config.log:
            warn("this run goes on with the games that it read at its start; use a new run_dir for others")
        for note in cohorts.sampler.notes:
            warn(note)
        state = state or offline_state or _create_state(cohorts, start)
        algorithm = algorithm or create_algorithm(config, is_legacy)
        algorithm.config = config  # with the resolved defaults
        runtime = stack.enter_context(open_runtime(config.runtime, get_worker_resources(config), warn))
        signals = stack.enter_context(collect_signals(signal.SIGINT, signal.SIGTERM))
        directory.write_config(asdict(config), warn)
        recorder = stack.enter_context(closing(Recorder(directory, cohorts, state, algorithm.checkpoint_type)))
        driver = TrainingDriver(cohorts, algorithm, state, JobTracker(runtime, config.runtime, warn), recorder)
        status = driver.run_training(signals, report_status)
        best, episodes = recorder.create_checkpoint(state.best_weights, 0).network, driver.learners.replay.reservoir
        findings = () if status.signal else (*algorithm.findings(best, episodes), *status.findings)
        return replace(status, findings=findings)


def create_algorithm(config: TrainConfig, is_legacy: bool = False) -> Algorithm:
    """Return the algorithm that `config` names. `is_legacy` is the argument of `select_class`."""
    if config.algorithm == "fitted_q":
        return FittedQ(config)
    return select_class(SelfPlay if config.teacher == "self_play" else Imitation, is_legacy)(config)


def _inherit_network_config(config: TrainConfig, state: RunState | None, start: Checkpoint | None) -> TrainConfig:
    """Return `config` with the network size of the checkpoint `start`, or of the one that `state` started from."""
    if state and config.start_from:
        saved = {key.removeprefix("network."): value for key, value in state.identity.items() if "network." in key}
        return replace(config, network=NetworkConfig(**saved))
    return replace(config, network=start.network.config) if start else config


def _resolve_learner(config: TrainConfig, state: RunState | None) -> TrainConfig:
    """Return `config` with a learning rate and a batch factor: its own, or else the resumed `state`'s, or defaults."""
    default = FINE_TUNING_RATE if config.start_from else LEARNING_RATE
    rate = config.learner.learning_rate or (state.identity["learner.learning_rate"] if state else default)
    factor = config.learner.batch_factor or (state.identity.get("learner.batch_factor", 1) if state else 0)
    return replace(config, learner=replace(config.learner, learning_rate=rate, batch_factor=factor))


def _create_state(cohorts: Cohorts, start: Checkpoint | None) -> RunState:
    """Return the state of a new run on `cohorts`, with the weights of `start` or else random ones."""
    if start:
        network, inherited = start.network, list(start.provenance.trained_on)
    else:
        network, inherited = _create_network(cohorts.sampler.config, _sample_inputs(cohorts)), []
    learner = create_initial_state(network)
    return RunState(compute_identity(cohorts), learner, learner["averaged"], inherited, None, cohorts.sampler.is_legacy)


def _create_offline_state(cohorts: Cohorts, warn: Callable[[str], None]) -> RunState:
    """Return the state of a new run on `cohorts` with the game log in its replay buffer, which a resume reads."""
    config = cohorts.sampler.config
    episodes, patients = load_offline_episodes(str(config.log), cohorts, warn)
    replay = ReplayBuffer(config.learner, config.seed, FittedQ.episode_type)
    for episode in episodes:
        replay.add_episode(episode)
    learner = create_initial_state(_create_network(config, [each.get_state_arrays(each.cover) for each in episodes]))
    return RunState(compute_identity(cohorts), learner, learner["averaged"], patients, replay.export_state())


def _sample_inputs(cohorts: Cohorts) -> list[dict[str, np.ndarray]]:
    """Return the observations, by field name, of the equispaced sets of random tasks from `cohorts`."""
    sampler, cases, observations = cohorts.sampler.to_device("cpu"), cohorts.train, []
    for number in range(min(CALIBRATION_TASK_COUNT, 2 * len(cases))):
        case = cases[RandomStream.CASE_ORDER.create_generator(sampler.config.seed, number).integers(len(cases))]
        task = sampler.sample_family(case.load_case(), number).first
        observations.append(
            create_observer(task).observe_states(SINGLE_TASK, np.array([task.rules.equispaced()])).observation
        )
    return [{name: array[0] for name, array in vars(each).items()} for each in observations]


def _create_network(config: TrainConfig, inputs: list[dict[str, np.ndarray]]) -> StoredNetwork:
    """Return the network of `config` with random weights, and its input normalisation fitted to `inputs`."""
    network: Any = Checkpoint.create_network(config.network, config.seed)
    features = torch.from_numpy(np.concatenate([each["features"] for each in inputs])).float()
    network.calibrate_inputs(features, torch.from_numpy(np.stack([each["global_features"] for each in inputs])))
    return network
