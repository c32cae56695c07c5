"""AC-State in a maze, beside three others whose agents move at random."""

import numpy as np
import torch
from mazes import Maze
from torch import nn
from torch.nn.functional import cross_entropy, one_hot

from beamzero.networks.inverse import InverseModel

MAZE, LENGTH, MAX_STEP_COUNT = Maze("....", ".##.", "...."), 6000, 3


def compute_code_accuracy(codes, cells):
    """How often a code's commonest cell is the true one."""
    counts = np.zeros((codes.max() + 1, cells.max() + 1))
    np.add.at(counts, (codes, cells), 1)
    return counts.max(axis=1).sum() / len(codes)


def test_the_codes_recover_the_agents_position_and_not_the_distractors():
    rng = np.random.default_rng(0)
    torch.manual_seed(0)
    walks = [MAZE.sample_walk(LENGTH, rng) for _ in range(4)]
    cells, actions = np.stack([states for states, _ in walks], axis=1), torch.tensor(walks[0][1])
    seen = one_hot(torch.tensor(cells)).flatten(1).float()
    seen = seen @ torch.linalg.qr(torch.randn(40, 40)).Q  # so that no input is one agent's alone
    encoder, model = nn.Linear(40, 32), InverseModel(32, 4, MAX_STEP_COUNT)
    optimiser = torch.optim.AdamW([*encoder.parameters(), *model.parameters()], 0.01, weight_decay=0.1)

    def compute_accuracies():
        codes = model.bottleneck(encoder(seen))[1].numpy()
        return [compute_code_accuracy(codes, agent) for agent in cells.T]

    assert compute_accuracies()[0] < 0.5
    for _ in range(500):
        times, steps = torch.randint(LENGTH - MAX_STEP_COUNT, (256,)), torch.randint(1, MAX_STEP_COUNT + 1, (256,))
        logits, quantising = model(encoder(seen[times]), encoder(seen[times + steps]), steps)
        optimiser.zero_grad()
        (cross_entropy(logits, actions[times]) + quantising).backward()
        optimiser.step()
    agent, *others = compute_accuracies()
    assert agent > 0.98 and max(others) < 0.25  # a guess is right one time in ten
