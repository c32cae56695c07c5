"""The measurements of a validation. Each runs on an actor, which supplies `network`, `sampler` and `algorithm`."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from beamzero.dose.geometry.beams import BeamSet
from beamzero.fmo.scorer import Scorer
from beamzero.networks.checkpoint import Provenance
from beamzero.planning.attempt import Attempt
from beamzero.planning.config import PlanConfig
from beamzero.planning.methods import METHODS
from beamzero.planning.selectors.classical import run_column_generation
from beamzero.planning.selectors.learned import compute_initial_policy
from beamzero.selfplay.algorithms.interface import Algorithm
from beamzero.selfplay.episode import Episode
from beamzero.selfplay.records.metrics_writer import VALIDATION_TAGS
from beamzero.selfplay.replay import ReplayBuffer
from beamzero.selfplay.streams import RandomStream
from beamzero.selfplay.tasks import PackedCase, TaskSampler

FIRST_TASK_NUMBER = 10**9  # of the held-out tasks; no run plays so many
TASK_NUMBER_STRIDE = 1000  # between held-out tasks, so that each has an anatomy of its own
GAP_TASK_COUNT = 4  # the first so many tasks also measure the gap against solves
REFERENCE_BUDGET_FACTOR = 4  # of `val_budget`, for the network-free search that gaps refer to
LOSS_BATCH_COUNT = 8


@dataclass(frozen=True)
class TaskRequest:
    """One validation task. It is the same in every validation of a run."""

    index: int
    case: PackedCase
    is_nominal: bool  # otherwise the task is a random variation of the case
    with_images: bool
    reference_objective: float | None  # from an earlier `TaskResult`


@dataclass
class TaskResult:
    score: float  # log J at search fidelity, relative to equispaced beams
    log_ratios: dict[str, float] = field(default_factory=dict)  # by TensorBoard tag
    gaps: dict[int, float] = field(default_factory=dict)  # log J relative to `reference_objective`, by solve count
    reference_objective: float | None = None
    images: dict[str, np.ndarray] = field(default_factory=dict)  # by TensorBoard tag


def get_task_number(index: int) -> int:
    """Return the sampler's number for the held-out task `index`."""
    return FIRST_TASK_NUMBER + TASK_NUMBER_STRIDE * index


def validate_task(request: TaskRequest, network: Any, sampler: TaskSampler, algorithm: Algorithm) -> TaskResult:
    """Compare the method that `algorithm` is validated by, using `network`, with the baselines on `request`'s task."""
    config, case = sampler.config, request.case.load_case()
    if request.is_nominal:
        task = sampler.create_nominal_task(case)
    else:  # the anatomy always varies, as identical tasks would narrow the intervals
        varying = replace(
            sampler, config=replace(config, game=replace(config.game, vary_anatomy=True, tasks_per_anatomy=1))
        )
        task = varying.sample_task(case, get_task_number(request.index))
    provenance = Provenance(task.setup.patient.protocol, config.objective, algorithm=config.algorithm)
    checkpoint = algorithm.checkpoint_type(network, provenance)
    attempt = Attempt(task, PlanConfig(), checkpoint)
    # The baselines go first, so that their warm starts, and so their scores, never change.
    sets = {"column generation": run_column_generation(attempt)} if request.is_nominal else {}
    sets["equispaced"], scorer = task.rules.equispaced(), attempt.scorer
    baselines = scorer.score(list(sets.values()))[::-1]
    method = "dual_policy" if algorithm.validated_by == "search" and not config.val_budget else algorithm.validated_by
    sets["policy"], search = _run_method(method, attempt, config.val_budget or attempt.budget)
    scores = scorer.compute_relative_objective(scorer.score([sets["policy"]])[0], baselines).tolist()
    result = TaskResult(scores[0], dict(zip(VALIDATION_TAGS, scores, strict=True)) if request.is_nominal else {})
    if request.with_images:
        from beamzero.selfplay.records.images import render_validation_images  # Matplotlib is slow to load

        result.images = render_validation_images(scorer, sets, compute_initial_policy(attempt))
    if method == "search" and request.index < GAP_TASK_COUNT:
        result.reference_objective = request.reference_objective
        if result.reference_objective is None:
            beams, reference = _run_method("bayesian", attempt, REFERENCE_BUDGET_FACTOR * config.val_budget)
            result.reference_objective = reference.objectives[beams]
        for solve_count in (config.val_budget // 4, config.val_budget // 2, config.val_budget):
            objective = min((each for calls, _, each in search.trace if calls <= solve_count), default=np.inf)
            result.gaps[solve_count] = float(scorer.compute_relative_objective(objective, result.reference_objective))
    return result


def _run_method(name: str, traced: Attempt, budget: int) -> tuple[BeamSet, Attempt]:
    """Run the method `name` with `budget` solves on the task, checkpoint and beams of `traced`, but not its solves."""
    attempt = Attempt(traced.task, PlanConfig(budget=budget), traced.checkpoint)
    attempt.scorer = Scorer(traced.setup, traced=traced.scorer)
    return METHODS[name].load_selector()(attempt), attempt


@torch.no_grad()
def compute_held_out_losses(
    episodes: list[Episode], network: Any, sampler: TaskSampler, algorithm: Algorithm
) -> dict[str, float]:
    """Return the losses of `network` by tag, on batches of `episodes` that are the same in every validation."""
    config, history = sampler.config, defaultdict[str, list[float]](list)
    replay = ReplayBuffer(config.learner, config.seed, algorithm.episode_type)
    for episode in episodes:
        replay.add_episode(episode)
    rng = RandomStream.BATCHES.create_generator(config.seed, FIRST_TASK_NUMBER)
    for _ in range(LOSS_BATCH_COUNT if replay.reservoir else 0):
        for tag, value in algorithm.losses(network, algorithm.sample(replay, rng))[1].items():
            history[tag].append(value)
    return {f"held_out_{tag}": float(np.mean(values)) for tag, values in history.items() if tag.startswith("loss/")}
