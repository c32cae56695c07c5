"""PUCT search: at every node, take the move with the highest Q + c · prior · √(node visits) / (1 + visits).

Q is normalised by the range of the values met in the tree, so `c_puct` does not depend on the payoff's
scale. An untried move takes its node's mean value.
"""

import math

import numpy as np
from numba import njit

from beamzero.mcts.config import TreeConfig
from beamzero.mcts.tree import MIN_SPREAD, NONE, ROOT


class PuctRule:
    """PUCT selection with Dirichlet noise on the root's prior."""

    def __init__(self, logits: np.ndarray, rng: np.random.Generator, config: TreeConfig) -> None:
        """Add Dirichlet noise from `rng` to the roots' `logits` [batch, actions]."""
        self.root_logits = _add_dirichlet_noise(logits, rng, config) if config.dirichlet_fraction else logits
        self._c_puct = float(config.c_puct)

    def select_leaves(self, nodes: np.ndarray, simulation: int, leaves: np.ndarray, actions: np.ndarray) -> None:
        """Fill `leaves` and `actions` [batch] with the node each descent ends on and its untried move."""
        _select_leaves(nodes, self._c_puct, leaves, actions)

    def select_actions(self, nodes: np.ndarray, visits: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the most visited move [batch], ties going by Q, and the visit shares [batch, actions]."""
        has_max_visits = visits == visits.max(axis=1, keepdims=True)
        return np.where(has_max_visits, q, -np.inf).argmax(axis=1), visits / visits.sum(axis=1, keepdims=True)


def _add_dirichlet_noise(logits: np.ndarray, rng: np.random.Generator, config: TreeConfig) -> np.ndarray:
    """Return the logits of the prior mixed with a Dirichlet draw over the legal moves."""
    legal = logits > -np.inf
    tiny = np.finfo(np.float64).tiny  # a small alpha can round every draw to zero
    prior = np.exp(logits - logits.max(axis=1, keepdims=True), dtype=np.float64)
    noise = legal * (rng.standard_gamma(config.dirichlet_alpha, logits.shape) + tiny)
    prior /= prior.sum(axis=1, keepdims=True)
    noise /= noise.sum(axis=1, keepdims=True)
    mixture = (1 - config.dirichlet_fraction) * prior + config.dirichlet_fraction * noise
    return np.where(legal, np.log(mixture + tiny), -np.inf).astype(np.float32)


@njit(cache=True)
def _select_leaves(nodes: np.ndarray, c_puct: float, leaves: np.ndarray, actions: np.ndarray) -> None:
    for game in range(len(nodes)):
        tree = nodes[game]
        # Scaling exploration by the range picks the same move as dividing Q by it.
        weight = c_puct * max(tree[ROOT].max_value - tree[ROOT].min_value, MIN_SPREAD)
        best = ROOT
        while best != NONE:
            leaves[game] = best
            node = tree[best]
            exploration = weight * math.sqrt(node.visits)
            best = NONE
            best_score = node.value + exploration * node.next_prior if node.next_action != NONE else -np.inf
            child_index = node.first_child
            while child_index != NONE:
                child = tree[child_index]
                score = child.value + exploration * child.prior / (1 + child.visits)
                if score > best_score:
                    best, best_score = child_index, score
                child_index = child.next_sibling
        actions[game] = tree[leaves[game]].next_action
