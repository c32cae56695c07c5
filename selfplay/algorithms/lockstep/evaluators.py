"""The evaluators of training, which retain their observations for the examples."""

from typing import Any

import numpy as np

from beamzero.agent.evaluator import ActionEvaluator, ActionPredictions
from beamzero.agent.inference import ObservedStates
from beamzero.agent.network_evaluator import NetworkEvaluator
from beamzero.agent.observations import Observer
from beamzero.game.set_batch import SetBatch
from beamzero.networks.features import FEATURE_NAMES, Observation

PRICE_INDEX, LOGITS_PER_PRICE_SD = FEATURE_NAMES.index("raising_price"), 2.0


class RecordingEvaluator(NetworkEvaluator):
    """Appends the tasks, the states and the observation of each batch that it evaluates to `observed`."""

    descent_count = 8

    def __init__(self, observer: Observer, network: Any) -> None:
        super().__init__(observer, network)
        self.observed: list[tuple[np.ndarray, np.ndarray, Observation]] = []

    def compute_predictions(self, tasks: np.ndarray, states: np.ndarray) -> ActionPredictions:
        observed = self.observer.observe_states(tasks, states)
        self.observed.append((tasks, states, observed.observation))
        return self.run_network(tasks, states, observed)


class PriceEvaluator(RecordingEvaluator):
    """Favours the actions that add what column generation would. The network only extrapolates unfinished solves."""

    predicts_scores = False

    def propose_sets(self, count: int, rng: np.random.Generator) -> SetBatch:
        return ActionEvaluator.propose_sets(self, count, rng)

    def run_network(self, tasks: np.ndarray, states: np.ndarray, observed: ObservedStates) -> ActionPredictions:
        candidates, prices = (
            observed.observation.candidate_indices,
            np.exp(observed.observation.features[..., PRICE_INDEX] / 2),
        )
        logits = LOGITS_PER_PRICE_SD * prices / (prices.std(axis=1, keepdims=True, where=candidates >= 0) + 1e-9)
        return ActionPredictions.from_logits(
            logits[:, None], self.game.get_legal_actions(tasks, states, candidates), candidates
        )
