"""Sampling and losses for all heads of the network, from `SelfPlayEpisode`s."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from beamzero.networks.features import ANATOMY_NAMES, GLOBAL_FEATURE_NAMES, SCORE_UNIT
from beamzero.networks.policy_value import GLOBAL_FEATURE_WEIGHT, PolicyValueNetwork, StateActionBatch
from beamzero.selfplay.algorithms import loss_functions
from beamzero.selfplay.algorithms.action_examples import SelfPlayEpisode
from beamzero.selfplay.algorithms.batching import Arrays, concatenate_arrays, select_inputs, to_tensors
from beamzero.selfplay.algorithms.interface import Algorithm
from beamzero.selfplay.algorithms.inverse_loss import InverseBatch
from beamzero.selfplay.algorithms.loss_functions import (
    average_weighted,
    compute_log_policy,
    compute_t_nll,
    compute_value_loss,
)
from beamzero.selfplay.algorithms.process_loss import ProcessBatch
from beamzero.selfplay.algorithms.task_losses import TaskLosses, build_task_batch
from beamzero.selfplay.replay import ReplayBuffer

EXAMPLE_COUNT = 2  # drawn from each episode of a batch
ANATOMY_JITTER, GLOBAL_JITTER = 0.4, 0.7  # in standard deviations
POLICY_TEMPERATURE = 0.005  # the gain in log J that raises an action's logit by 1 in the improved policy
LOSS_WEIGHTS = {
    "score": 1.0,
    "policy": 0.25,
    "average_policy": 0.05,
    "value": 0.1,
    "extrapolation": 0.3,
    "process": 0.1,
}
LOSS_WEIGHTS |= {"landscape": 0.2, "distillation": 0.6, "replacement": 0.1}  # of `TaskLosses`


@dataclass(frozen=True)
class ExampleBatch:
    examples: Arrays
    tasks: Arrays  # of the last third of the episodes
    pauses: Arrays  # of the extrapolation head
    inverse_batch: InverseBatch | None
    process_batch: ProcessBatch | None
    seed: int  # of the jitter
    recent_count: int  # the first so many examples come from the window, and the others from the reservoir
    age: float  # of the recent ones, in episodes


class ExampleReplayAlgorithm(Algorithm):
    """A solved score never goes stale, so every head trains on the whole batch, except the average policy's."""

    episode_type = SelfPlayEpisode

    def sample(self, replay: ReplayBuffer, rng: np.random.Generator) -> ExampleBatch:
        size = self.config.learner.batch_size
        recent, age = replay.sample_window((size + 1) // 2, rng)
        episodes, parts = recent + replay.sample_reservoir(size, rng), []
        for episode in episodes:
            cumulative_weights = np.maximum(episode.solved_mask.sum(axis=1), 2).cumsum()
            draws = rng.integers(cumulative_weights[-1], size=EXAMPLE_COUNT)
            parts.append(episode.get_examples(cumulative_weights.searchsorted(draws, side="right")))
        tasks = build_task_batch(episodes[-len(recent) :], rng)
        inverse_batch = InverseBatch.from_episodes(episodes[::2], rng) if self.config.learner.inverse_weight else None
        seed = int(rng.integers(2**31))
        pauses = concatenate_arrays([{"traces": each.traces, "remainders": each.remainders} for each in recent])
        examples = concatenate_arrays(parts)
        process_batch = ProcessBatch.from_episodes(recent[: self.config.learner.batch_factor or 1])
        return ExampleBatch(
            examples, tasks, pauses, inverse_batch, process_batch, seed, EXAMPLE_COUNT * len(recent), age
        )

    def losses(self, network: PolicyValueNetwork, batch: ExampleBatch) -> tuple[Tensor, dict[str, float]]:
        tensors = to_tensors(batch.examples, network.device)
        solved, played, changes = tensors["solved_mask"], tensors["played_mask"].float(), tensors["score_changes"]
        played[: batch.recent_count] = 0
        inputs = _add_input_noise(select_inputs(StateActionBatch, tensors), network, batch.seed)
        output = network(inputs, int(batch.examples["selected_count"].max()))
        targets = compute_improved_policy(output.policy.detach(), changes, solved, tensors["action_mask"])
        # The label of an unfinished solve has an error of its own, which lowers its weight.
        scales = torch.hypot(output.sd, tensors["score_errors"])
        score_nll = compute_t_nll((output.score - changes) / SCORE_UNIT, scales / SCORE_UNIT)
        pauses = to_tensors(batch.pauses, network.device)
        remainders, errors = network.extrapolation_head(pauses["traces"])
        extrapolation_nll = compute_t_nll((remainders - pauses["remainders"]) / SCORE_UNIT, errors / SCORE_UNIT)
        losses = {
            "score": average_weighted(score_nll, solved),
            "policy": average_weighted(-compute_log_policy(output.policy, tensors["action_mask"]), targets),
            "average_policy": average_weighted(-compute_log_policy(output.average, tensors["action_mask"]), played),
            "value": average_weighted(compute_value_loss(output.value, tensors["value"]), tensors["has_value"]),
            "extrapolation": extrapolation_nll.sum() / max(1, len(extrapolation_nll)),
        }
        task_losses, last = TaskLosses(network, batch.tasks), slice(-EXAMPLE_COUNT * len(batch.tasks["scores"]), None)
        losses |= task_losses.compute_losses()
        examples, teacher = {name: x[last] for name, x in tensors.items()}, (output.score[last], output.sd[last])
        losses["distillation"] = task_losses.compute_distillation_loss(examples, *(x.detach() for x in teacher))
        if batch.process_batch:
            losses["process"] = batch.process_batch.compute_loss(network)
        if batch.inverse_batch:
            losses["inverse"] = batch.inverse_batch.compute_loss(network)
        weights = LOSS_WEIGHTS | {"inverse": self.config.learner.inverse_weight}
        total, metrics = loss_functions.sum_weighted_losses(network, losses, weights)
        log_probabilities = compute_log_policy(output.policy.detach(), tensors["action_mask"])
        entropy = float(-(log_probabilities.exp() * log_probabilities).sum(dim=1).mean())
        return total, metrics | {"policy/entropy": entropy, "replay/age_episodes": batch.age}


def compute_improved_policy(logits: Tensor, changes: Tensor, solved: Tensor, mask: Tensor) -> Tensor:
    """Return the search's improvement [states, actions] of the policy `logits` over the actions in `mask`.

    This is equation 11 of Danihelka et al. (2022). The value of an action in the mask `solved` is its fall in log J,
    −`changes`, and that of any other is the policy's mean of those. Rows with under two solved actions are zero.
    """
    mixed = (compute_log_policy(logits, solved).exp() * changes * solved).sum(dim=1, keepdim=True)
    improved = compute_log_policy(logits - torch.where(solved, changes, mixed) / POLICY_TEMPERATURE, mask)
    return improved.exp() * (solved.sum(dim=1, keepdim=True) > 1)


def _add_input_noise(inputs: StateActionBatch, network: PolicyValueNetwork, seed: int) -> StateActionBatch:
    """Return `inputs` with noise from `seed` on the features that are constant in a task, in the scales of `network`.

    Without it, the network would recognise a task by those features and memorise its scores.
    """
    generator = torch.Generator().manual_seed(seed)
    features, global_features = inputs.features.clone(), inputs.global_features.clone()

    def draw_noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(global_features.device)

    (states, directions, _), count = features.shape, len(ANATOMY_NAMES)
    noise = draw_noise(states, 1, count) + 0.3 * draw_noise(states, directions, count)
    features[..., :count] += ANATOMY_JITTER * (network.feature_scale[:count] * noise)
    features[..., :count] *= 1 + ANATOMY_JITTER * draw_noise(states, 1, count)
    scale = GLOBAL_JITTER * GLOBAL_FEATURE_WEIGHT * network.global_scale[: GLOBAL_FEATURE_NAMES.index("solved")]
    global_features[:, : len(scale)] += scale * draw_noise(states, len(scale))
    return replace(inputs, features=features, global_features=global_features)
