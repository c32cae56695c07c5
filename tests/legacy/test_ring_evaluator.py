import numpy as np
import pytest
import torch

from beamzero.dose.geometry.beams import BeamRules
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.constraints import Constraints
from beamzero.legacy.ring_evaluator import fit_pairwise_model
from beamzero.legacy.ring_features import FEATURE_COUNT, NODE_ANGLES_DEG, NODE_COUNT
from beamzero.legacy.ring_game import RingGame
from beamzero.networks.checkpoint import Checkpoint

ANGLES_DEG = np.arange(180) * 2.0
RULES = BeamRules(Candidates.from_gantry_angles(ANGLES_DEG), 5, Constraints())


@torch.no_grad()
def test_predictions_interpolate_the_nodes_and_mirroring_makes_them_symmetric():
    network, rng = Checkpoint.load("prostate").network, np.random.default_rng(0)
    features = network.centre.numpy() + network.spread.numpy() * rng.normal(size=(NODE_COUNT, FEATURE_COUNT))
    states = np.array([[7, 100, 31, -1, -1]])
    embedded = network.embed_anatomy(torch.tensor(features[None]).float())
    output = network(embedded, torch.tensor([[14.0, 200, 62]]), torch.tensor([5.0]))
    actual = RingGame(RULES, network, features).predict_heads(states)
    for name in ("policy", "average", "score"):
        expected = np.interp(ANGLES_DEG, NODE_ANGLES_DEG, getattr(output, name)[0], period=360)
        assert actual[name][0] == pytest.approx(expected, abs=1e-3)
    left = RingGame(RULES, network, features, mirror=True).predict_heads(states)["policy"]
    mirrored_game = RingGame(RULES, network, features[-np.arange(NODE_COUNT)], mirror=True)
    right = mirrored_game.predict_heads(np.where(states < 0, -1, 180 - states))["policy"]
    assert left == pytest.approx(right[:, -np.arange(180)], abs=1e-3)


def test_the_pairwise_fit_averages_out_noise():
    rng, phases = np.random.default_rng(1), np.radians(ANGLES_DEG)
    unary = 0.004 * np.sin(3 * phases)
    truth = np.pad(unary[:, None] + unary + 0.005 * np.cos(2 * (phases[:, None] - phases)), (0, 1))
    training, unseen = np.split(np.array([RULES.random(rng) for _ in range(224)]), [24])

    def score_sets(table, sets):
        return table[sets[..., None], sets[..., None, :]].sum(axis=(-1, -2))

    def predict_scores(partial_sets):
        completed = np.where(partial_sets[:, None] < 0, np.arange(180)[:, None], partial_sets[:, None])
        return score_sets(truth, completed) + rng.normal(0, 0.01, (len(partial_sets), 180))

    fitted, expected = fit_pairwise_model(predict_scores, ANGLES_DEG, training)[0].numpy(), score_sets(truth, unseen)
    assert np.std(score_sets(fitted, unseen) - expected) < 0.005 < 0.2 * np.std(expected)
