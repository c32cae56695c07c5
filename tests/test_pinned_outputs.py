"""Compares today's results with those that earlier releases computed.

`stored/VERSION.npz` holds the features and network outputs, and `stored/0.3.0-plans.json` the plans, that the code of
that release computed for the inputs below. They cannot be regenerated from today's code.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from small import load_small_inputs, make_plan_config, plan_by_method

from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.cases.cohort import load_case
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.beams import pad_rows
from beamzero.fmo.config import FmoConfig
from beamzero.legacy.ring_features import encode_anatomy
from beamzero.planning.attempt import Attempt
from beamzero.planning.selectors.learned import create_evaluator

STORED = Path(__file__).parent / "stored"
MACHINE_0_2_0 = Path(__file__).parent / "dose" / "monte_carlo" / "flat_6mv.yaml"


def create_fmo_config(search_tolerance):
    """Return coarse fidelities whose solves converge far enough that the CPU's rounding changes no decision."""
    return FmoConfig(Fidelity(15, 1500, 10, search_tolerance), Fidelity(15, 3000, 10, 1e-5))


def load_inputs(version, checkpoint, **settings):
    """`checkpoint` is the name of a network that `version` shipped, or `stored` for the best one of its stored run."""
    paths = {"stored": STORED / version / "checkpoints" / "best.pt", "general": STORED / version / "general.pt"}
    return load_small_inputs(checkpoint=str(paths.get(checkpoint, checkpoint)), **settings)


def assert_close(actual, expected, tolerance):
    """Assert equality to within the fraction `tolerance` of the largest finite magnitude in `expected`."""
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected[np.isfinite(expected)]).max())


@pytest.mark.parametrize("checkpoint", ["stored", "prostate"])
@torch.no_grad()
def test_features_and_outputs_equal_those_of_release_0_2_0(checkpoint):
    expected = np.load(STORED / "0.2.0.npz")
    inputs = load_inputs("0.2.0", checkpoint, machine=str(MACHINE_0_2_0))
    features = encode_anatomy(inputs.build_task(make_plan_config(beams=5, candidates=60)).setup)
    np.testing.assert_allclose(features, expected["features"], atol=5e-3)
    network, selected_deg = inputs.checkpoint.network, torch.tensor([[18, 96, 204, torch.nan]])
    output = network(network.embed_anatomy(torch.tensor(features)[None]), selected_deg, torch.tensor([5.0]))
    for name in ("policy", "average", "score", "value"):
        assert_close(getattr(output, name)[0], expected[f"{checkpoint}_{name}"], 5e-3)


@pytest.mark.parametrize("checkpoint", ["stored", "general"])
def test_features_and_outputs_equal_those_of_release_0_3_0(checkpoint):
    expected, inputs = np.load(STORED / "0.3.0.npz"), load_inputs("0.3.0", checkpoint)
    config = make_plan_config(candidates=24, fmo=create_fmo_config(1e-6))
    attempt = Attempt(inputs.build_task(config), config, inputs.checkpoint)
    evaluator = create_evaluator(attempt)
    for kind, beams in (("partial", (1, 9)), ("full", (1, 9, 17))):
        observation = attempt.observer.observe_states(SINGLE_TASK, pad_rows([beams], 3)).observation
        predictions = evaluator.predict_actions(SINGLE_TASK, pad_rows([beams], 3))
        for name in ("features", "global_features", "exchange_features"):
            stored = expected[f"{kind}_{name}"]
            np.testing.assert_allclose(getattr(observation, name)[0, : len(stored)], stored, atol=0.03)
        for name in ("policy", "average", "score", "sd"):
            stored = expected[f"{checkpoint}_{kind}_{name}"]
            assert_close(getattr(predictions, name)[0, : len(stored)], stored, 0.01)
        assert_close(predictions.value[0], expected[f"{checkpoint}_{kind}_value"], 0.01)
    assert_close(evaluator.task_predictions.pairwise_table[0, :-1, :-1], expected[f"{checkpoint}_pairwise_table"], 1e-3)
    assert_close(evaluator.task_predictions.embedding[0, :-1], expected[f"{checkpoint}_embedding"], 1e-3)


@pytest.mark.parametrize(
    "expected",
    json.loads((STORED / "0.3.0-plans.json").read_text()),
    ids=lambda plan: f"{plan['protocol']}-{plan['method']}",
)
def test_plans_equal_or_beat_those_of_release_0_3_0_with_its_network(expected):
    """The policies are the same functions as in that release. The searches differ, and must be as good."""
    settings = {"protocol": expected["protocol"], "beams": 4, "candidates": 36, "budget": 20, "finalists": 2}
    config = make_plan_config(fmo=create_fmo_config(1e-5), **settings)
    case = load_case(expected["case"])  # with organs that it does not list, a protocol is not used as written
    case = replace(case, structures={n: s for n, s in case.structures.items() if not n.startswith(("Glnd", "Cavity"))})
    plan = plan_by_method(replace(load_inputs("0.3.0", "general", **settings), case=case), config, expected["method"])
    assert plan.fmo_calls == expected["fmo_calls"] and plan.objective < 1.01 * expected["objective"]
    if expected["method"].endswith("policy"):
        assert plan.angles_deg == expected["angles_deg"]
        assert plan.objective == pytest.approx(expected["objective"], rel=2e-4)
