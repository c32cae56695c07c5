"""The Gumbel search against answers recorded from mctx 0.0.71 by `benchmarks/peers/mctx_peer.py record`."""

import json
from pathlib import Path

import numpy as np
import pytest

from beamzero.mcts.config import TreeConfig
from beamzero.mcts.interface import EvaluatorOutput
from beamzero.mcts.simulate import run_search

with np.load(Path(__file__).parent / "data" / "mctx_gumbel.npz") as archive:
    RECORDED = dict(archive)
CASES = sorted({key.split(".")[0] for key in RECORDED})


class TableGame:
    def __init__(self, tables):
        self.tables = tables

    def step(self, states, actions):
        return self.tables["successor"][states[:, 0], actions][:, None]

    def __call__(self, states, games):
        return EvaluatorOutput(*(self.tables[name][states[:, 0]] for name in ("logits", "value", "terminal")))


@pytest.mark.parametrize("name", CASES)
def test_gumbel_search_matches_mctx(name):
    case = {key.split(".")[1]: array for key, array in RECORDED.items() if key.startswith(f"{name}.")}
    game, config = TableGame(case), TreeConfig(**json.loads(case["settings"].item()))
    roots = np.arange(len(case["actions"]))[:, None]

    result = run_search(game, game, roots, config, np.random.default_rng(0), noise=case["noise"])

    np.testing.assert_array_equal(result.actions, case["actions"])
    np.testing.assert_array_equal(result.visits, case["visits"])
    np.testing.assert_allclose(result.policy, case["policy"], atol=2e-5)
    np.testing.assert_allclose(result.q, case["q"], atol=1e-5)
    np.testing.assert_allclose(result.value, case["root_value"], atol=1e-5)
