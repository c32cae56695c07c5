"""Tree search on the Gaussian process's posterior. A simulation costs no solve."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from beamzero.agent.descent import MIN_GAIN, ExchangeModel
from beamzero.agent.evaluator import SampledActions
from beamzero.agent.gaussian_process.posterior import Posterior
from beamzero.agent.solves.solve_table import ABSENT, SolveTable
from beamzero.game.set_batch import SetBatch, find_exchanged_beams, rank_in_groups, select_diverse_rows
from beamzero.mcts.config import TreeConfig
from beamzero.mcts.interface import EvaluatorOutput
from beamzero.mcts.simulate import run_search

POOL_COUNT = 16  # of a root's exchanges with the lowest mean, whose bounds are computed
NON_MINIMUM_COST = 0.1  # of log J, in the choice of that pool
TEMPERATURE = 0.002  # of log J for each logit


@dataclass(frozen=True)
class PosteriorSearch:
    """Searches the sets that `table` lacks on `posterior`, whose mean `model` gives for all exchanges.

    A set's bound is its mean less `exploration_weights` [tasks] times its standard deviation.
    """

    table: SolveTable
    posterior: Posterior
    model: ExchangeModel
    exploration_weights: np.ndarray

    def compute_bounds(self, batch: SetBatch) -> np.ndarray:
        """Return the bound [sets] of each set in `batch`, or infinity if it has been evaluated."""
        mean, sd = self.posterior.predict_scores(batch.tasks, batch.sets)
        is_new = self.table.find_entries(batch.tasks, batch.sets) == ABSENT
        return np.where(is_new, mean - self.exploration_weights[batch.tasks] * sd, np.inf)

    def select_nodes(self, nodes: SetBatch, count: int, apart_deg: float) -> SetBatch:
        """Return up to `count` new sets of each task's `nodes` that lie `apart_deg` apart, by ascending bound."""
        nodes = nodes.select_sets(nodes.find_distinct_rows())
        is_new = (bounds := self.compute_bounds(nodes)) < np.inf
        nodes, directions = nodes.select_sets(is_new), self.table.game.directions
        return nodes.select_sets(select_diverse_rows(directions, *nodes[:2], bounds[is_new], count, apart_deg))

    def search_trees(
        self, roots: SetBatch, offered: SampledActions | None, config: TreeConfig, rng: np.random.Generator
    ) -> SetBatch:
        """Return the nodes of a tree from each of `roots`, with the parents of their roots.

        A root's actions are those with the lowest bounds among the policy's, `offered`, and the mean's best. Below the
        root, a node offers the best replacement of each beam that has not moved yet, so the other beams adapt to the
        first action. A node's value is the lowest mean within one action of it.
        """
        root_means, root_exchanges = self.model.score_exchanges(roots.tasks, roots.sets)
        logits, actions = self._select_root_actions(roots, root_exchanges, offered, config.considered)
        if not len(rows := np.flatnonzero(logits[:, 0] > -np.inf)):
            return roots
        game, searched = self.table.game, roots.select_sets(rows)

        def evaluate_nodes(nodes: np.ndarray, trees: np.ndarray) -> EvaluatorOutput:
            current, exchanges = self.model.score_exchanges(searched.tasks[trees], nodes)
            scores, added = (each.cpu().numpy() for each in exchanges.min(dim=2))
            means = current.cpu().numpy()
            gains = means[:, None] - scores
            is_open = (nodes[..., None] == searched.sets[trees, None]).any(axis=2) & (gains > MIN_GAIN)
            gains = np.where(is_open, gains, -np.inf)
            # Every node has as many columns as a root. The surplus ones repeat a slot, and are illegal.
            columns = np.arange(config.considered)
            slots = np.argsort(-gains)[:, columns % nodes.shape[1]]
            logits = np.where(columns < nodes.shape[1], np.take_along_axis(gains, slots, 1) / TEMPERATURE, -np.inf)
            actions = slots * game.candidate_count + np.take_along_axis(added, slots, 1)
            return EvaluatorOutput(logits, gains.max(axis=1, initial=0) - means, ~is_open.any(axis=1), actions)

        root_values = -root_means.cpu().numpy()[rows]
        root_output = EvaluatorOutput(logits[rows], root_values, np.zeros(len(rows), dtype=bool), actions[rows])
        result = run_search(game, evaluate_nodes, searched.sets, config, rng, root_output=root_output)
        owners = searched.select_sets(np.arange(len(rows)).repeat(result.states.shape[1]))
        return SetBatch.concatenate_batches(roots, owners._replace(sets=result.states.reshape(owners.sets.shape)))

    def _select_root_actions(
        self, roots: SetBatch, scores: Tensor, offered: SampledActions | None, count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the logits and the numbers, each [roots, `count`], of the actions of `roots` with the lowest bounds.

        `scores` [roots, beams, candidates] are the means of their exchanges.
        """
        game = self.table.game
        # Adjacent candidates have similar means, so the pool prefers the local minima over the added beam.
        adjacent = torch.as_tensor(game.adjacent[roots.tasks], device=scores.device).flatten(1)[:, None]
        nearby = scores.gather(2, adjacent.expand(-1, scores.shape[1], -1)).unflatten(2, (-1, scores.shape[2]))
        candidates = np.broadcast_to(np.arange(game.candidate_count), (len(scores), game.candidate_count))
        is_evaluated = self.table.find_action_entries(roots.tasks, roots.sets, candidates) != ABSENT
        keys = scores + NON_MINIMUM_COST * (scores > nearby.amin(dim=2))
        keys = keys.masked_fill_(torch.as_tensor(is_evaluated, device=keys.device), torch.inf).flatten(1)
        means, numbers = (each.cpu().numpy() for each in keys.topk(min(POOL_COUNT, keys.shape[1]), largest=False))
        owners, numbers = np.nonzero(means < np.inf)[0], numbers[means < np.inf]
        if offered:
            _, added = find_exchanged_beams(offered.children.parents, offered.children.sets)
            owners = np.concatenate([owners, offered.states])
            numbers = np.concatenate([numbers, offered.rows * game.candidate_count + added])
            owners, numbers = np.unique(np.stack([owners, numbers]), axis=1)
        children = roots.select_sets(owners)
        bounds = self.compute_bounds(children._replace(sets=game.step(children.sets, numbers)))
        ranks = rank_in_groups(owners, bounds)
        logits, actions = np.full((len(scores), count), -np.inf), np.zeros((len(scores), count), dtype=int)
        rows = ranks < count
        logits[owners[rows], ranks[rows]], actions[owners[rows], ranks[rows]] = (
            -bounds[rows] / TEMPERATURE,
            numbers[rows],
        )
        return logits, actions
