"""The interface between the agent and its source of priors and values, and an evaluator without a network."""

from typing import NamedTuple, Self

import numpy as np

from beamzero.dose.geometry.beams import hash_sets
from beamzero.game.beam_game import BeamGame
from beamzero.game.set_batch import SetBatch

# Two actions are similar if they remove the same beam and add directions closer than this, or than half the move.
SIMILAR_DEG = 14.0
SIMILAR_PENALTY, SAME_ROW_PENALTY = 4.0, 0.2  # in logits, for each such action that has been selected


class ActionPredictions(NamedTuple):
    """Predictions for the actions in some states, as the tables [states, beams, directions] of `BeamGame`.

    `NetworkOutput` defines the predictions. The logits of illegal actions are -inf.
    """

    candidates: np.ndarray  # [states, directions], padded with -1
    policy: np.ndarray
    average: np.ndarray
    score: np.ndarray
    sd: np.ndarray
    value: np.ndarray  # [states]

    @classmethod
    def allocate_states(cls, state_count: int, beam_count: int, direction_count: int) -> Self:
        """Return `state_count` rows without a legal action."""
        shape = state_count, beam_count, direction_count
        tables = (np.full(shape, fill_value, np.float32) for fill_value in (-np.inf, -np.inf, np.inf, 1))
        return cls._make([np.full((state_count, direction_count), -1), *tables, np.zeros(state_count, np.float32)])

    @classmethod
    def from_logits(cls, logits: np.ndarray | float, legal: np.ndarray, candidates: np.ndarray | None = None) -> Self:
        """Return predictions that have only `logits`, for the mask `legal` over `candidates` or else all."""
        policy = np.where(legal, logits, -np.inf).astype(np.float32)
        candidates = np.tile(np.arange(legal.shape[2]), (len(legal), 1)) if candidates is None else candidates
        return cls(candidates, policy, policy, np.zeros_like(policy), np.ones_like(policy), np.zeros(len(legal)))


class SampledActions(NamedTuple):
    """Actions, one a row, by state and then in the order sampled."""

    states: np.ndarray  # indices of the states that were sampled from
    rows: np.ndarray  # in their tables
    columns: np.ndarray
    children: SetBatch


class ActionEvaluator:
    """Evaluates and caches the actions in states of `game`. This base class gives every legal action equal logits."""

    predicts_scores = False  # whether the `score` and `sd` of its predictions estimate changes of log J

    def __init__(self, game: BeamGame) -> None:
        self.game = game
        self._batches: list[ActionPredictions] = []
        self._locations: dict[int, tuple[int, int]] = {}  # the batch and the row, by a state's key

    def predict_actions(self, tasks: np.ndarray, states: np.ndarray) -> ActionPredictions:
        """Return the predictions for `states` [states, beams] of `tasks`, each of which is finished or empty.

        Those that are not in the cache are computed in one batch.
        """
        keys = hash_sets(tasks, states).tolist()
        if missing := {key: row for row, key in enumerate(keys) if key not in self._locations}:
            self._locations |= {key: (len(self._batches), row) for row, key in enumerate(missing)}
            self._batches.append(self.compute_predictions(*(array[[*missing.values()]] for array in (tasks, states))))
        batch_indices, rows = np.array([*map(self._locations.get, keys)]).T
        batches = {index: self._batches[index] for index in np.unique(batch_indices)}
        direction_count = max(batch.candidates.shape[1] for batch in batches.values())
        predictions = ActionPredictions.allocate_states(len(states), states.shape[1], direction_count)
        for index, batch in batches.items():
            is_member = batch_indices == index
            for target, source in zip(predictions, batch, strict=True):
                target[is_member, *map(slice, source.shape[1:])] = source[rows[is_member]]
        return predictions

    def compute_predictions(self, tasks: np.ndarray, states: np.ndarray) -> ActionPredictions:
        """Return the result of `predict_actions` without the cache."""
        return ActionPredictions.from_logits(0.0, self.game.get_legal_actions(tasks, states))

    def propose_sets(self, count: int, rng: np.random.Generator) -> SetBatch:
        """Return up to `count` full sets of each task, best first. This base class draws them uniformly with `rng`."""
        return self.game.sample_full_sets(count, rng)


def sample_actions(
    game: BeamGame, tasks: np.ndarray, states: np.ndarray, candidates: np.ndarray, logits: np.ndarray, count: int
) -> SampledActions:
    """Return up to `count` dissimilar actions with high `logits` in each of `states` of `tasks`.

    `logits` is a table over `candidates` [states, directions].
    """
    logits, indices, is_full = logits.copy(), np.arange(len(tasks)), game.is_full(tasks, states)
    directions, selected = game.directions[tasks[:, None], candidates], np.full((len(tasks), count), -1)
    beam_directions = game.directions[tasks[:, None], states]
    for slot in range(count):
        rows, columns = np.divmod(actions := logits.reshape(len(tasks), -1).argmax(axis=1), logits.shape[2])
        selected[:, slot] = np.where(logits[indices, rows, columns] > -np.inf, actions, -1)
        added = directions[indices, columns]
        half_move_cosines = np.sqrt(np.abs(1 + np.vecdot(added, beam_directions[indices, rows])) / 2) * is_full
        limits = np.maximum(np.cos(np.radians(SIMILAR_DEG)), half_move_cosines)[:, None] + 1e-9
        is_similar = (directions @ added[..., None])[..., 0] > limits
        logits[indices, rows] -= np.where(is_similar, SIMILAR_PENALTY, SAME_ROW_PENALTY)
        logits[indices, rows, columns] = -np.inf
    owners = np.nonzero(selected >= 0)[0]
    rows, columns = np.divmod(selected[selected >= 0], logits.shape[2])
    sets = game.apply_actions(tasks[owners], states[owners], rows, candidates[owners, columns])
    return SampledActions(owners, rows, columns, SetBatch(tasks[owners], sets, states[owners]))
