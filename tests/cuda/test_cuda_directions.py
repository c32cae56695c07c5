"""The features of directions and the network on the GPU, against the CPU's."""

import numpy as np
import pytest
from emulated_gpu import SETTINGS
from phantoms import PENALTIES, make_cylinder_patient, make_phantom_scorer, make_supplied_cylinder

from beamzero.agent.network_evaluator import NetworkEvaluator
from beamzero.agent.observations import Observer
from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.dose.geometry.beams import BeamRules
from beamzero.dose.geometry.constraints import Constraints
from beamzero.networks.checkpoint import DEFAULT_CHECKPOINT, Checkpoint


@pytest.mark.parametrize("patient", [make_cylinder_patient, make_supplied_cylinder])
def test_features_and_scores_agree(patient):
    network, beams, found = Checkpoint.load(DEFAULT_CHECKPOINT).network, np.array([[0, 4]]), []
    for device, settings in SETTINGS.items():
        scorer = make_phantom_scorer(patient(PENALTIES), "least_squares", **settings)
        observer = Observer.from_scorer(scorer, BeamRules(scorer.setup.candidates, 2, Constraints()))
        observation = observer.observe_states(SINGLE_TASK, beams).observation
        predictions = NetworkEvaluator(observer, network.to(device)).predict_actions(SINGLE_TASK, beams)
        found.append((observation.features[0, 2:], predictions.score[0, :, 2:]))
    for on_cpu, on_gpu in zip(*found, strict=True):
        np.testing.assert_allclose(on_gpu, on_cpu, atol=0.05)
