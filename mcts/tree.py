"""Storage for a batch of search trees, with expansion and backup.

A node has hundreds of moves but few children, so children form a linked list. Both selection rules give
all untried moves of a node the same value, so only the likeliest of them can be chosen: each node keeps
that move and the untried moves' total prior, and a descent costs O(children) a level, not O(actions).

Numba's cache does not notice edits to other files, so no kernel in this package calls another module's.
"""

import math

import numpy as np
from numba import njit

from beamzero.mcts.interface import EvaluatorOutput

ROOT = 0
NONE = -1  # no node, or no action
MIN_SPREAD = 1e-8  # floor on the range by which values are normalised
_MIN_PRIOR = float(np.finfo(np.float32).tiny)  # keeps unlikely moves apart from illegal ones

NODE = np.dtype(
    [
        ("parent", np.int32),
        ("first_child", np.int32),
        ("next_sibling", np.int32),
        ("action", np.int32),  # the move that leads here
        ("next_action", np.int32),  # the likeliest untried move, or NONE
        ("visits", np.int32),  # counts the node's own evaluation
        ("prior", np.float64),  # of `action`
        ("next_prior", np.float64),  # of `next_action`
        ("untried_prior", np.float64),  # summed over the untried moves
        ("evaluation", np.float64),  # the evaluator's value
        ("value", np.float64),  # mean of the values backed up through here
        ("min_value", np.float64),  # and their range
        ("max_value", np.float64),
        ("terminal", np.bool_),
    ],
    align=True,
)


class TreeBatch:
    """One tree per game. Simulation s fills slot s + 1, unless it ends on a known terminal node."""

    def __init__(self, roots: np.ndarray, evaluation: EvaluatorOutput, simulations: int) -> None:
        batch, actions = evaluation.logits.shape
        self.nodes = np.zeros((batch, simulations + 1), NODE)
        self.states = np.repeat(roots[:, None], simulations + 1, axis=1)
        # The game's action for each column of each node's logits, if the evaluator samples them.
        self._actions = None if evaluation.actions is None else np.empty((batch, simulations + 1, actions), np.int64)
        # Priors of the untried moves; 0 for tried and illegal ones.
        self._untried = np.empty((batch, simulations + 1, actions), np.float32)
        no_parents = np.full(batch, NONE, np.int64)
        self.expand_nodes(ROOT, np.arange(batch), no_parents, no_parents, evaluation)

    def get_actions(self, games: np.ndarray, nodes: np.ndarray | int, columns: np.ndarray) -> np.ndarray:
        """Return the game's actions for `columns` of the logits at `nodes` in the trees of `games`, all [rows]."""
        return columns.copy() if self._actions is None else self._actions[games, nodes, columns]

    def update_terminal_leaves(self, leaves: np.ndarray) -> np.ndarray:
        """Back up the stored payoff of each terminal node in `leaves` [batch]; return the other games."""
        games = np.empty(len(leaves), np.int64)
        return games[: _update_terminal_leaves(self.nodes, leaves, games)]

    def expand_nodes(
        self, slot: int, games: np.ndarray, parents: np.ndarray, actions: np.ndarray, evaluation: EvaluatorOutput
    ) -> None:
        """Add a child to `parents` by `actions` in the trees of `games` (all [rows]); back up its value."""
        logits, value, terminal = evaluation.logits, evaluation.value, evaluation.terminal
        if self._actions is not None and evaluation.actions is not None:
            self._actions[games, slot] = evaluation.actions
        row = _expand_nodes(self.nodes, self._untried, slot, games, parents, actions, logits, value, terminal)
        if row != NONE:
            raise ValueError(
                f"unusable evaluation of state {self.states[games[row], slot].tolist()} in game {games[row]} "
                f"(value {value[row]}): the value must be finite, and a state that is not terminal needs "
                "a legal action and no NaN or +inf logit"
            )

    def get_root_statistics(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the visit counts and mean values of the roots' moves, both [batch, actions]."""
        batch, _, actions = self._untried.shape
        games, slots = np.nonzero((self.nodes["parent"] == ROOT) & (self.nodes["visits"] > 0))
        children = self.nodes[games, slots]
        visits, q = np.zeros((batch, actions), np.int64), np.zeros((batch, actions))
        visits[games, children["action"]] = children["visits"]
        q[games, children["action"]] = children["value"]
        return visits, q


@njit(cache=True)
def _update_ancestors(tree: np.ndarray, index: int, value: float) -> None:
    """Back up `value` from the node `index` to the root of `tree`."""
    while index != NONE:
        node = tree[index]
        node.visits += 1
        node.value += (value - node.value) / node.visits
        node.min_value = value if value < node.min_value else node.min_value
        node.max_value = value if value > node.max_value else node.max_value
        index = node.parent


@njit(cache=True)
def _update_terminal_leaves(nodes: np.ndarray, leaves: np.ndarray, games: np.ndarray) -> int:
    count = 0
    for game in range(len(leaves)):
        leaf = nodes[game, leaves[game]]
        if leaf.terminal:
            _update_ancestors(nodes[game], leaves[game], leaf.evaluation)
        else:
            games[count] = game
            count += 1
    return count


@njit(cache=True)
def _compute_priors(logits: np.ndarray, priors: np.ndarray) -> bool:
    """Fill `priors`, positive exactly on the legal moves. Return False if the logits define none."""
    max_logit = np.float32(-np.inf)
    for action in range(len(logits)):
        if logits[action] > max_logit:
            max_logit = logits[action]
    total = 0.0
    for action in range(len(logits)):
        priors[action] = math.exp(logits[action] - max_logit)
        total += priors[action]
    scale = 1.0 / total
    for action in range(len(logits)):
        floor = _MIN_PRIOR if logits[action] > -np.inf else 0.0
        prior = priors[action] * scale
        priors[action] = prior if prior > floor else floor
    return math.isfinite(total)


@njit(cache=True)
def _summarise_untried(tree: np.ndarray, index: int, untried: np.ndarray) -> None:
    """Store the likeliest action and the total of the priors `untried` [actions] in the node `index`."""
    # Summed afresh: subtracting a dominant prior from the total would leave only rounding error.
    best_action, best_prior, total = NONE, np.float32(0.0), 0.0
    for action in range(len(untried)):
        total += untried[action]
        if untried[action] > best_prior:
            best_action, best_prior = action, untried[action]
    node = tree[index]
    node.next_action = best_action
    node.next_prior = best_prior
    node.untried_prior = total


@njit(cache=True)
def _expand_nodes(
    nodes: np.ndarray,
    untried: np.ndarray,
    slot: int,
    games: np.ndarray,
    parents: np.ndarray,
    actions: np.ndarray,
    logits: np.ndarray,
    values: np.ndarray,
    terminal: np.ndarray,
) -> int:
    """Return the first row whose evaluation is unusable, or NONE."""
    for row in range(len(games)):
        game, parent, action, value = games[row], parents[row], actions[row], values[row]
        if not math.isfinite(value):
            return row
        tree = nodes[game]
        node = tree[slot]
        node.parent = parent
        node.action = action
        node.first_child = NONE
        node.terminal = terminal[row]
        node.evaluation = node.min_value = node.max_value = value
        if not node.terminal:
            if not _compute_priors(logits[row], untried[game, slot]):
                return row
            _summarise_untried(tree, slot, untried[game, slot])
        if parent != NONE:
            node.next_sibling = tree[parent].first_child
            tree[parent].first_child = slot
            node.prior = untried[game, parent, action]
            untried[game, parent, action] = 0.0
            _summarise_untried(tree, parent, untried[game, parent])
        _update_ancestors(tree, slot, value)
    return NONE
