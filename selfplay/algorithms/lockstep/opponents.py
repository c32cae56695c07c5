"""The opponents of a group's games, who sample their actions from the network's average strategy."""

from typing import NamedTuple

import numpy as np

from beamzero.agent.evaluator import ActionEvaluator
from beamzero.agent.solves.halving import run_halving
from beamzero.agent.solves.solve_table import SolveTable
from beamzero.game.beam_game import count_beams
from beamzero.game.set_batch import SetBatch
from beamzero.selfplay.config import GameConfig

EXPLORATION = 0.25  # the fraction of the actions that are uniform, so that the network also sees bad ones


class Actions(NamedTuple):
    """Actions that `players` took, or tried and undid. Each field is [actions]."""

    players: np.ndarray
    removed: np.ndarray  # -1 where a beam was only added
    added: np.ndarray
    probabilities: np.ndarray  # NaN for the beams of an opening
    is_kept: np.ndarray
    is_explored: np.ndarray
    before: np.ndarray  # the entries in the solve table of the state, and of the set that the action made
    after: np.ndarray


class Opponents:
    """Players of `tasks` [players] from the evaluated or empty `states`, who add their solves to `table`.

    They play by the logits of `evaluator` that `config` names, with the randomness of `rng`.
    """

    def __init__(
        self,
        table: SolveTable,
        evaluator: ActionEvaluator,
        config: GameConfig,
        rng: np.random.Generator,
        tasks: np.ndarray,
        states: np.ndarray,
    ) -> None:
        self._table, self._evaluator, self._config, self._rng = table, evaluator, config, rng
        self.tasks, self.states, game = tasks, states, table.game
        self.turn_counts = game.beam_counts[tasks] - count_beams(states) + config.exchanges
        players, slots = np.nonzero((states >= 0) & (states[..., None] != game.initial_states[tasks, None]).all(axis=2))
        unset, is_kept = np.full(len(players), -1), np.ones(len(players), dtype=bool)
        opening = players, unset, states[players, slots], np.full(len(players), np.nan), is_kept, ~is_kept, unset, unset
        self._actions = [Actions(*opening)]

    def list_actions(self) -> Actions:
        """Return all actions so far, in the order played."""
        return Actions(*map(np.concatenate, zip(*self._actions, strict=True)))

    def play_turn(self, turn: int) -> None:
        """Let every player who has the turn numbered `turn` try an action. An exchange that raises J is undone."""
        table, game, players = self._table, self._table.game, np.flatnonzero(turn < self.turn_counts)
        predictions = self._evaluator.predict_actions(self.tasks[players], self.states[players])
        logits = predictions.average if self._config.opponent == "average" else predictions.policy
        actions, probabilities, is_explored = _sample_mixture(logits.reshape(len(players), -1), self._rng)
        indices = np.flatnonzero(probabilities)  # of the players who have a legal action
        players, (rows, columns) = players[indices], np.divmod(actions[indices], logits.shape[2])
        tasks, states, added = self.tasks[players], self.states[players], predictions.candidates[indices, columns]
        tried, is_full = (
            SetBatch(tasks, game.apply_actions(tasks, states, rows, added), states),
            game.is_full(tasks, states),
        )
        limits = np.where(is_full, table.get_scores(tasks, states), np.inf)
        run_halving(table, tried, limits, self._config.iterations, ~is_full, min_survivor_count=len(players))
        before, after = table.find_entries(tasks, states), table.find_entries(tasks, tried.sets)
        is_kept = table.is_finished[tasks, after] & (table.scores[tasks, after] < limits)
        removed = np.where(is_full, states[np.arange(len(players)), rows], -1)
        sampled = probabilities[indices], is_kept, is_explored[indices]
        self._actions.append(Actions(players, removed, added, *sampled, before, after))
        self.states[players[is_kept]] = tried.sets[is_kept]


def _sample_mixture(logits: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Sample a column of each row of `logits`, uniformly among the finite ones with the probability EXPLORATION.

    Returns the columns, their probabilities, and whether each was drawn uniformly. A row of -inf has probability 0.
    """
    weights = np.exp(logits - logits.max(axis=1, keepdims=True, initial=-1e30), dtype=float)
    policy, uniform = (each / np.maximum(each.sum(axis=1, keepdims=True), 1) for each in (weights, logits > -np.inf))
    is_explored, indices = rng.random(len(logits)) < EXPLORATION, np.arange(len(logits))
    cumulative = np.where(is_explored[:, None], uniform, policy).cumsum(axis=1)
    columns = (cumulative > rng.random((len(logits), 1)) * cumulative[:, -1:]).argmax(axis=1)
    return columns, (1 - EXPLORATION) * policy[indices, columns] + EXPLORATION * uniform[indices, columns], is_explored
