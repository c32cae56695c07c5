"""The interfaces that the search requires of a game and an evaluator, and its result."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True)
class EvaluatorOutput:
    """Priors and values of a batch of states. The value of a terminal state is its payoff.

    In a game with too many actions to search, the evaluator can sample a few for each state and name them in `actions`.
    Column c of `logits`, and of the arrays in `SearchResult`, then stands for the game's action `actions[row, c]`.
    """

    logits: np.ndarray  # [batch, actions] float32; -inf marks illegal actions
    value: np.ndarray  # [batch]
    terminal: np.ndarray  # [batch] bool; the logits of terminal rows are ignored
    actions: np.ndarray | None = None  # [batch, actions] integers; by default the column indices


class Game(Protocol):
    """Deterministic rules. The search only asks for legal moves from non-terminal states."""

    def step(self, states: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Return the states [batch, width] that `actions` [batch] lead to from `states` [batch, width]."""
        ...


class Evaluator(Protocol):
    """The source of priors, values, legality and payoffs."""

    def __call__(self, states: np.ndarray, games: np.ndarray, /) -> EvaluatorOutput:
        """Evaluate `states` [batch, width]; `games` [batch] is each row's index among the roots."""
        ...


@dataclass(frozen=True)
class SearchResult:
    """The statistics of each root, and the states in its tree."""

    actions: np.ndarray  # [batch] the game's action to play
    policy: np.ndarray  # [batch, actions] training target; rows sum to 1
    visits: np.ndarray  # [batch, actions]; rows sum to the number of simulations
    q: np.ndarray  # [batch, actions] mean value below each move; 0 where unvisited
    value: np.ndarray  # [batch] mean of the root's own value and of every simulation's
    states: np.ndarray  # [batch, simulations + 1, width] of the nodes, the root first; unused nodes repeat the root
    parents: np.ndarray  # [batch, simulations + 1] the index of each node's parent; -1 at the root
