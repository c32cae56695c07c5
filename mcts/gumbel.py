"""Gumbel search (Danihelka et al. 2022, "Policy improvement by planning with Gumbel").

Values enter as a bonus on the logits. Untried moves take the node's mixed value: its own evaluation blended
with the prior-weighted mean of its children. Ties go to the lowest action.
"""

import math

import numpy as np
from numba import njit

from beamzero.mcts.config import TreeConfig
from beamzero.mcts.halving import compute_visit_schedule
from beamzero.mcts.tree import MIN_SPREAD, NONE, ROOT


class GumbelRule:
    """Sequential halving at the root; below it, visits that track the improved policy."""

    def __init__(self, logits: np.ndarray, noise: np.ndarray, config: TreeConfig) -> None:
        """Select the root candidates from `logits` and standard Gumbel `noise`, both [batch, actions]."""
        self.root_logits = logits
        self._scores = np.ascontiguousarray(logits + config.gumbel_scale * noise, np.float64)
        self._candidates = np.ascontiguousarray(np.argsort(-self._scores, kind="stable")[:, : config.considered])
        counts = np.minimum(np.isfinite(logits).sum(axis=1), config.considered).tolist()
        self._schedule = np.array([compute_visit_schedule(count, config.simulations) for count in counts])
        self._transform = (logits.shape[1], float(config.value_scale), float(config.visit_offset))

    def select_leaves(self, nodes: np.ndarray, simulation: int, leaves: np.ndarray, actions: np.ndarray) -> None:
        """Fill `leaves` and `actions` [batch] with the node each descent ends on and its untried move."""
        root_arrays = self._scores, self._candidates, self._schedule
        _select_leaves(nodes, *root_arrays, simulation, self._transform, leaves, actions)

    def select_actions(self, nodes: np.ndarray, visits: np.ndarray, q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the best of the most visited actions [batch] and the improved policy, from the roots' `visits` and
        `q`.

        Those two and the policy are [batch, actions].
        """
        completion = np.empty((3, len(nodes), 1))
        _compute_root_completions(nodes, self._transform, completion)
        mixed, min_value, gain = completion
        bonus = gain * (np.where(visits > 0, q, mixed) - min_value)
        finalists = visits == visits.max(axis=1, keepdims=True)
        actions = np.where(finalists, self._scores + bonus, -np.inf).argmax(axis=1)
        improved = self.root_logits + bonus
        weights = np.exp(improved - improved.max(axis=1, keepdims=True))
        return actions, weights / weights.sum(axis=1, keepdims=True)


@njit(cache=True)
def _compute_completion(
    tree: np.ndarray, index: int, transform: tuple[int, float, float]
) -> tuple[float, float, float]:
    """Return (mixed value, min_value, gain) of the node `index`. A value q adds gain · (q − min_value) to a logit."""
    action_count, value_scale, visit_offset = transform
    node = tree[index]
    min_value, max_value, weighted, mass, max_visits, children = np.inf, -np.inf, 0.0, 0.0, 0, 0
    child_index = node.first_child
    while child_index != NONE:
        child = tree[child_index]
        min_value, max_value = min(min_value, child.value), max(max_value, child.value)
        weighted += child.prior * child.value
        mass += child.prior
        max_visits = child.visits if child.visits > max_visits else max_visits
        children += 1
        child_index = child.next_sibling
    mixed = (node.evaluation + (node.visits - 1) * weighted / mass) / node.visits
    if children < action_count:  # illegal moves count as untried here, as they do in mctx
        min_value, max_value = min(min_value, mixed), max(max_value, mixed)
    return mixed, min_value, value_scale * (visit_offset + max_visits) / max(max_value - min_value, MIN_SPREAD)


@njit(cache=True)
def _compute_root_completions(nodes: np.ndarray, transform: tuple[int, float, float], out: np.ndarray) -> None:
    for game in range(len(nodes)):
        out[0, game, 0], out[1, game, 0], out[2, game, 0] = _compute_completion(nodes[game], ROOT, transform)


@njit(cache=True)
def _select_root(tree: np.ndarray, scores: np.ndarray, visits: int, gain: float) -> int:
    """Return the best of the root's children that have exactly `visits` visits."""
    best, best_score = NONE, -np.inf
    child_index = tree[ROOT].first_child
    while child_index != NONE:
        child = tree[child_index]
        if child.visits == visits:
            score = scores[child.action] + gain * (child.value - tree[ROOT].value)
            if best == NONE or score > best_score or (score == best_score and child.action < tree[best].action):
                best, best_score = child_index, score
        child_index = child.next_sibling
    return best


@njit(cache=True)
def _select_interior(tree: np.ndarray, index: int, mixed: float, gain: float) -> int:
    """Return the child of node `index` whose visit fraction lags the improved policy most; NONE for an untried move."""
    node = tree[index]
    has_untried = node.next_action != NONE

    max_value = mixed if has_untried else -np.inf  # subtracted so that no exponential overflows
    child_index = node.first_child
    while child_index != NONE:
        max_value = max(max_value, tree[child_index].value)
        child_index = tree[child_index].next_sibling

    untried_weight = math.exp(gain * (mixed - max_value)) if has_untried else 0.0
    total = node.untried_prior * untried_weight
    child_index = node.first_child
    while child_index != NONE:
        total += tree[child_index].prior * math.exp(gain * (tree[child_index].value - max_value))
        child_index = tree[child_index].next_sibling

    best, best_action = NONE, node.next_action
    best_lag = node.next_prior * untried_weight / total if has_untried else -np.inf
    child_index = node.first_child
    while child_index != NONE:
        child = tree[child_index]
        lag = child.prior * math.exp(gain * (child.value - max_value)) / total - child.visits / node.visits
        if lag > best_lag or (lag == best_lag and child.action < best_action):
            best, best_action, best_lag = child_index, child.action, lag
        child_index = child.next_sibling
    return best


@njit(cache=True)
def _select_leaves(
    nodes: np.ndarray,
    scores: np.ndarray,
    candidates: np.ndarray,
    schedule: np.ndarray,
    simulation: int,
    transform: tuple[int, float, float],
    leaves: np.ndarray,
    actions: np.ndarray,
) -> None:
    for game in range(len(nodes)):
        tree, visits = nodes[game], schedule[game, simulation]
        if visits == 0:  # the first round tries the candidates in order
            leaves[game], actions[game] = ROOT, candidates[game, simulation]
            continue
        leaves[game] = ROOT
        while tree[leaves[game]].first_child != NONE:
            index = leaves[game]
            mixed, _, gain = _compute_completion(tree, index, transform)
            if index == ROOT:
                child = _select_root(tree, scores[game], visits, gain)
            else:
                child = _select_interior(tree, index, mixed, gain)
            if child == NONE:
                break
            leaves[game] = child
        actions[game] = tree[leaves[game]].next_action
