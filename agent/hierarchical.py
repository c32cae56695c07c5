"""Searches from clusters of directions down to single ones, after PcLast. The use for beams is ours."""

import numpy as np
from scipy.spatial import KDTree

from beamzero.agent.evaluator import ActionEvaluator, ActionPredictions
from beamzero.mcts.hierarchy import ClusterLevel

EXPONENTS = (0.5, 0.75, 1.0)  # each level has (number of candidates) ** exponent clusters
NEIGHBOUR_COUNT = 4  # of each direction in the embedding, which count as its observed transitions


def build_level_evaluators(
    evaluator: ActionEvaluator, embedding: np.ndarray, rng: np.random.Generator
) -> list[ActionEvaluator]:
    """Return `evaluator` restricted to each level of clusters of `embedding` [candidates, dimensions], coarsest first.

    `rng` seeds the clustering.
    """
    count = len(embedding)
    nearest = KDTree(embedding).query(embedding, k=range(1, min(NEIGHBOUR_COUNT + 1, count) + 1))[1]
    transitions = np.column_stack([np.arange(count).repeat(nearest.shape[1]), nearest.ravel()])
    levels = [ClusterLevel.from_embedding(embedding, transitions, round(count**each), rng) for each in EXPONENTS]
    return [_LevelEvaluator(evaluator, *pair) for pair in zip(levels, [None, *levels], strict=False)]


class _LevelEvaluator(ActionEvaluator):
    """Restricts `evaluator`, of one task, to the likeliest direction in each other cluster of `level`.

    On the coarser level `parent`, the added beam's cluster must be adjacent to the removed beam's.
    """

    def __init__(self, evaluator: ActionEvaluator, level: ClusterLevel, parent: ClusterLevel | None) -> None:
        super().__init__(evaluator.game)
        self._evaluator, self._level, self._parent = evaluator, level, parent

    def compute_predictions(self, tasks: np.ndarray, states: np.ndarray) -> ActionPredictions:
        predictions = self._evaluator.predict_actions(tasks, states)
        for beams, candidates, policy in zip(states, predictions.candidates, predictions.policy, strict=True):
            labels, max_logits = self._level.labels[candidates], np.full((len(beams), len(self._level.links)), -np.inf)
            np.maximum.at(max_logits, (np.arange(len(beams))[:, None], labels), policy)
            allowed = (policy == max_logits[:, labels]) & (labels != self._level.labels[beams, None])
            if self._parent:
                allowed &= self._parent.is_adjacent(beams, candidates)
            policy[~allowed] = -np.inf
        return predictions
