"""The losses of the pairwise head and of the direction embedding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from beamzero.networks.features import ANATOMY_NAMES, SCORE_UNIT
from beamzero.networks.policy_value import NO_REMOVAL, PolicyValueNetwork, StateBatch
from beamzero.selfplay.algorithms.batching import Arrays, pad_array, select_inputs, stack_arrays, to_tensors
from beamzero.selfplay.algorithms.loss_functions import average_weighted, compute_t_nll
from beamzero.selfplay.algorithms.task_examples import MAX_PAIR_COUNT, MAX_SET_COUNT, TaskExamples


def build_task_batch(tasks: Sequence[TaskExamples], rng: np.random.Generator) -> Arrays:
    """Pad and stack `tasks`. `rng` draws a negative example from the cover for each pair of equivalent beams."""
    cover_count, beam_count = max(len(task.cover) for task in tasks), max(len(task.set_beams) for task in tasks)
    return stack_arrays([_pad_task(task, cover_count, beam_count, rng) for task in tasks])


def _pad_task(task: TaskExamples, cover_count: int, beam_count: int, rng: np.random.Generator) -> Arrays:
    count, pairs = len(task.set_members), len(task.equivalent_pairs)
    beams = pad_array(task.set_beams, beam_count, np.int16, -1)
    membership = np.zeros((MAX_SET_COUNT, beam_count), dtype=bool)
    whitening = np.zeros((MAX_SET_COUNT, MAX_SET_COUNT), dtype=np.float32)
    membership[np.arange(count)[:, None], task.set_members], whitening[:count, :count] = True, task.whitening
    triples = np.column_stack([task.set_beams[task.equivalent_pairs], rng.choice(task.cover, pairs)])
    return task.get_state_arrays(pad_array(task.cover, cover_count, np.int16, -1)) | {
        "set_directions": task.directions[beams],
        "set_anatomy": task.anatomy[beams],
        "membership": membership,
        "scores": pad_array(task.set_scores, MAX_SET_COUNT, np.float32),
        "whitening": whitening,
        "triples": task.directions[pad_array(triples, MAX_PAIR_COUNT, np.int16, -1)],
        "pair_mask": np.arange(MAX_PAIR_COUNT) < pairs,
    }


class TaskLosses:
    """Encodes `tasks`, a result of `build_task_batch`, once with `network` for all of its losses."""

    def __init__(self, network: PolicyValueNetwork, tasks: Arrays) -> None:
        self._network, self._tensors = network, to_tensors(tasks, network.device)
        self._states = select_inputs(StateBatch, self._tensors)
        self._encoded = network.encode_states(self._states, 0)

    def compute_losses(self) -> dict[str, Tensor]:
        """Return the pairwise head's loss on the solved sets and the embedding's contrastive loss, by tag."""
        tensors, embedding = self._tensors, self._network.direction_embedding
        solved = self._tensors["membership"].any(dim=2)
        membership = tensors["membership"].float()
        scores, scale = self._predict_scores(tensors["set_directions"], tensors["set_anatomy"], membership)
        errors = scores - tensors["scores"]
        errors = errors - (errors * solved).sum(dim=1, keepdim=True) / solved.sum(dim=1, keepdim=True)
        # An episode's sets are strongly correlated. After whitening, each counts only for its independent information.
        whitened = (tensors["whitening"] * errors[:, None]).sum(dim=2)
        triples = embedding(self._encoded, self._states.directions, tensors["triples"].flatten(1, 2))
        contrasts = embedding.contrastive_loss(*triples.unflatten(1, (-1, 3)).unbind(dim=2))
        return {
            "landscape": average_weighted(compute_t_nll(whitened, scale[:, None]), solved),
            "replacement": average_weighted(contrasts, tensors["pair_mask"]),
        }

    def compute_distillation_loss(self, examples: dict[str, Tensor], change: Tensor, sd: Tensor) -> Tensor:
        """Return the pairwise head's loss on `examples` against the score head's `change` and `sd`.

        The score head has seen the duals. The solved sets alone are too few and too similar to train the pairwise head.
        `change` and `sd` are [examples, actions], and every task has the same number of examples.
        """
        indices = torch.arange(examples["directions"].shape[1], device=change.device)
        before = (indices < examples["selected_count"][:, None]).float()[:, None]
        removed, added = ((indices == examples[f"{side}_indices"][..., None]).float() for side in ("removed", "added"))
        membership = torch.cat([before, before - removed + added], dim=1)
        anatomy = examples["features"][..., : len(ANATOMY_NAMES)]
        scores, scale = self._predict_scores(examples["directions"], anatomy, membership)
        errors = (scores[:, 1:] - scores[:, :1] - change) / SCORE_UNIT
        exchanges = examples["action_mask"] & (examples["removed_indices"] != NO_REMOVAL)
        return average_weighted(compute_t_nll(errors, sd / SCORE_UNIT + scale.detach()[:, None]), exchanges)

    def _predict_scores(self, directions: Tensor, anatomy: Tensor, membership: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores [rows, sets] and error scales [rows] of the sets in `membership` [rows, sets, directions].

        `anatomy` holds the features of `directions` [rows, directions, 3]. Every task has the same number of rows.
        """
        count = len(directions) // len(self._encoded)
        states = StateBatch(*(field.repeat_interleave(count, dim=0) for field in vars(self._states).values()))
        residuals = self._network.compute_anatomy_residuals(states, directions, anatomy)
        encoded = self._encoded.repeat_interleave(count, dim=0)
        table, scale = self._network.pairwise_head(encoded, states.directions, directions, residuals)
        with torch.autocast(membership.device.type, enabled=False):
            return ((membership @ table) * membership).sum(dim=2), scale
