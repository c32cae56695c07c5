"""PcLast's levels (Koul et al. 2024): clusters of embedded states, linked where transitions were seen between them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.cluster.vq import kmeans, vq
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist


@dataclass(frozen=True)
class ClusterLevel:
    """A clustering of states, with the graph of the clusters between which transitions were observed."""

    labels: np.ndarray  # [states]: the cluster of each
    links: np.ndarray  # [clusters, clusters]: the distance between the centres of linked clusters, or else infinity

    @classmethod
    def from_embedding(
        cls, embedding: np.ndarray, transitions: np.ndarray, count: int, rng: np.random.Generator
    ) -> Self:
        """Group `embedding` [states, dimensions] into at most `count` clusters, linked by `transitions` [pairs, 2]."""
        centres, labels = embedding, np.arange(len(embedding))
        if count < len(embedding):
            centres = kmeans(embedding, count, iter=3, seed=rng)[0]
            labels = vq(embedding, centres)[0]
        linked = np.eye(len(centres), dtype=bool)
        linked[*labels[transitions].T] = True
        return cls(labels, np.where(linked | linked.T, cdist(centres, centres), np.inf))

    def is_adjacent(self, states: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return [states, others]: whether the clusters of `states` and `others` are equal or linked."""
        return np.asarray(np.isfinite(self.links[np.ix_(self.labels[states], self.labels[others])]))

    def find_path(self, start: int, goal: int) -> list[int]:
        """Return the clusters on the shortest path from state `start` to `goal`; only the first if there is no path."""
        graph = csgraph.csgraph_from_dense(self.links, np.inf)
        predecessors = csgraph.dijkstra(graph, indices=self.labels[goal], return_predecessors=True)[1]
        clusters = [int(self.labels[start])]
        while predecessors[clusters[-1]] >= 0:
            clusters.append(int(predecessors[clusters[-1]]))
        return clusters


def find_waypoint(levels: Sequence[ClusterLevel], embedding: np.ndarray, start: int, goal: int) -> int:
    """Return the next subgoal between the states `start` and `goal`.

    Each of `levels`, from the coarsest, replaces the goal with the medoid in `embedding` of the next cluster on its
    path.
    """
    for level in levels:
        if len(clusters := level.find_path(start, goal)) > 2:
            members = np.flatnonzero(level.labels == clusters[1])
            goal = int(members[cdist(embedding[members], embedding[members]).sum(axis=1).argmin()])
    return goal
