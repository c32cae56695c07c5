"""PcLast in a walled maze, with a planner that looks two steps ahead."""

import numpy as np
import pytest
import torch
from mazes import Maze
from scipy.sparse import csgraph
from scipy.spatial.distance import cdist
from scipy.stats import spearmanr

from beamzero.mcts.hierarchy import ClusterLevel, find_waypoint
from beamzero.networks.direction_embedding import ContrastiveLoss

MAZE = Maze(
    "...#.......",
    "...#.......",
    "...#...#...",
    "...#...#...",
    "...#...#...",
    ".......#...",
    ".......#...",
    "########...",
    "...........",
    "...........",
)
COUNT = len(MAZE.cells)


@pytest.fixture(scope="module")
def learnt():
    """The map of each cell, and the transitions of the random walk that it was learnt from."""
    torch.manual_seed(0)
    states, _ = MAZE.sample_walk(40_000, np.random.default_rng(0))
    walk, embedding, contrast = torch.tensor(states), (0.1 * torch.randn(COUNT, 16)).requires_grad_(), ContrastiveLoss()
    optimiser = torch.optim.Adam([embedding, *contrast.parameters()], 0.02)
    for _ in range(300):
        times, others = torch.randint(len(walk) - 6, (2, 1024))
        optimiser.zero_grad()
        close = walk[times + torch.randint(1, 6, (1024,))]
        contrast(embedding[walk[times]], embedding[close], embedding[walk[others]]).mean().backward()
        optimiser.step()
    return embedding.detach().numpy(), np.column_stack([states[:-1], states[1:]])


def can_reach_goal(levels, embedding, state, goal):
    for _ in range(60):
        ahead = MAZE.after[MAZE.after[state]]
        aim = embedding[[find_waypoint(levels, embedding, state, goal)]]
        ahead = np.column_stack([MAZE.after[state], ahead])
        if (state := ahead.flat[cdist(embedding[ahead.ravel()], aim).argmin()]) == goal:
            return True
    return False


def test_the_map_follows_the_walls(learnt):
    embedding, _ = learnt
    adjacent = np.zeros((COUNT, COUNT))
    adjacent[np.arange(COUNT)[:, None], MAZE.after] = 1
    steps, close = csgraph.shortest_path(adjacent), cdist(MAZE.cells, MAZE.cells) <= 3
    by_map, by_position = (spearmanr(cdist(at, at)[close], steps[close]).statistic for at in (embedding, MAZE.cells))
    assert by_map > 0.9 and by_map > by_position


def test_the_levels_reach_goals_that_a_flat_planner_misses(learnt):
    embedding, transitions = learnt
    rng = np.random.default_rng(0)
    levels = [ClusterLevel.from_embedding(embedding, transitions, clusters, rng) for clusters in (6, 20)]
    pairs = rng.permutation(COUNT)[:60].reshape(-1, 2)
    flat, layered = (
        np.mean([can_reach_goal(hierarchy, embedding, *pair) for pair in pairs]) for hierarchy in ([], levels)
    )
    assert flat < 0.9 and layered == 1


def test_a_path_keeps_to_the_transitions_that_were_seen():
    positions = np.array([[0.0], [1], [2], [1.1], [9]])
    level = ClusterLevel.from_embedding(positions, np.array([[0, 2], [2, 1], [3, 1]]), 5, np.random.default_rng(0))
    assert level.find_path(0, 3) == [0, 2, 1, 3] and level.find_path(0, 4) == [0]
    assert level.is_adjacent(np.array([1]), np.arange(5)).tolist() == [[False, True, True, True, False]]
