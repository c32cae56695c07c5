"""Runs the network on batches of observations. All inference in planning and in self-play goes through this module."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from beamzero.agent.evaluator import ActionPredictions
from beamzero.game.beam_game import BeamGame
from beamzero.networks.extrapolation import BASELINE_COEFFICIENTS, ExtrapolationHead, extrapolate_linearly
from beamzero.networks.features import ANATOMY_NAMES, Observation
from beamzero.networks.policy_value import NO_REMOVAL, StateActionBatch, StateBatch


class ObservedStates(NamedTuple):
    """An observation, with what else the network reads of its states."""

    observation: Observation
    directions: np.ndarray  # [states, directions, 3] of its candidates, padded with zero vectors
    selected_counts: np.ndarray  # [states]
    beam_counts: np.ndarray  # [states] of the full sets

    def to_tensors(self, device: torch.device) -> list[Tensor]:
        """Return the fields of `StateBatch` on `device`."""
        arrays = self.directions.astype(np.float32), self.observation.features, self.observation.global_features
        return [torch.tensor(array, device=device) for array in (*arrays, self.selected_counts, self.beam_counts)]


class TaskPredictions(NamedTuple):
    """The outputs of the heads that read only the anatomy, for every candidate."""

    # [tasks, candidates + 1, candidates + 1]: its sum over a full set's pairs is log J plus a constant.
    pairwise_table: Tensor
    embedding: Tensor  # [tasks, candidates + 1, dimensions], in which beams that can replace one another lie close
    process_parameters: Tensor  # [tasks, parameters]


@torch.inference_mode()
def predict_action_tables(network: Any, states: ObservedStates, legal: np.ndarray) -> ActionPredictions:
    """Evaluate the actions in the mask `legal` [states, rows, directions] of `states`, in one forward pass."""
    flat, rows = legal.reshape(len(legal), -1), np.arange(len(legal))[:, None]
    counts = flat.sum(axis=1, keepdims=True)
    is_listed = np.arange(max(1, counts.max())) < counts
    actions = flat.argmax(axis=1)[:, None].repeat(is_listed.shape[1], axis=1)  # the padding repeats the first action
    actions[is_listed] = np.nonzero(flat)[1]
    removed, added = np.divmod(actions, legal.shape[2])
    is_full = (states.selected_counts == states.beam_counts)[:, None]
    exchanges = states.observation.exchange_features[rows, removed, added] * is_full[..., None]
    arrays, device = (np.where(is_full, removed, NO_REMOVAL), added, exchanges), network.device
    batch = StateActionBatch(*states.to_tensors(device), *(torch.as_tensor(array, device=device) for array in arrays))
    output = network(batch, int(states.selected_counts.max()))
    heads = torch.stack([output.policy, output.average, output.score, output.sd]).cpu().numpy()
    tables = np.empty((4, *legal.shape), np.float32)
    for table, head, fill_value in zip(tables, heads, (-np.inf, -np.inf, np.inf, 1), strict=True):
        table.fill(fill_value)
        table[legal] = head[is_listed]
    return ActionPredictions._make([states.observation.candidate_indices, *tables, output.value.cpu().numpy()])


@torch.inference_mode()
def predict_tasks(network: Any, game: BeamGame, cover: ObservedStates, traced: ObservedStates) -> TaskPredictions:
    """Return the predictions for the tasks of `game`, from `cover`, each task's unsolved empty set.

    The pairwise head interpolates between the directions of `cover`, and corrects those in `traced` by their anatomy.
    """
    device, anatomy = network.device, traced.observation.features[..., : len(ANATOMY_NAMES)]
    states, is_coplanar = StateBatch(*cover.to_tensors(device)), torch.as_tensor(game.is_coplanar, device=device)
    queries, traced_directions, features = (
        torch.tensor(array, dtype=torch.float32, device=device)
        for array in (game.directions, traced.directions, anatomy)
    )
    indices = np.arange(len(queries))[:, None], traced.observation.candidate_indices
    residuals = queries.new_zeros(*queries.shape[:2], len(ANATOMY_NAMES))
    residuals[tuple(torch.as_tensor(each, device=device) for each in indices)] = network.compute_anatomy_residuals(
        states, traced_directions, features
    )
    encoded = network.encode_states(states, 0)
    table, _ = network.pairwise_head(encoded, states.directions, queries, residuals)
    table[:, -1], table[:, :, -1] = 0, 0
    embedding = network.direction_embedding(encoded, states.directions, queries)
    return TaskPredictions(table, embedding, network.process_head(encoded, states.directions, is_coplanar))


@torch.inference_mode()
def extrapolate_solves(head: ExtrapolationHead | None, features: np.ndarray) -> np.ndarray:
    """Return [2, solves]: the results of `head`, or else of the baseline, for `features` of `build_trace_features`."""
    inputs = torch.as_tensor(features, device=head.coefficients.device if head else None)
    outputs = head(inputs) if head else extrapolate_linearly(inputs, torch.tensor(BASELINE_COEFFICIENTS))
    return np.asarray(torch.stack(outputs).cpu())
