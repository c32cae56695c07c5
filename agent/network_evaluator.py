"""Binds a network to a batch of tasks."""

from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from beamzero.agent.descent import ExchangeModel
from beamzero.agent.evaluator import ActionEvaluator, ActionPredictions
from beamzero.agent.gaussian_process.process import GaussianProcess
from beamzero.agent.inference import ObservedStates, TaskPredictions, predict_action_tables, predict_tasks
from beamzero.agent.observations import Observer
from beamzero.agent.pairwise import score_pairwise_exchanges
from beamzero.agent.search_state import SearchState
from beamzero.agent.solves.solve_table import SolveTable
from beamzero.agent.solves.solvers import SINGLE_TASK
from beamzero.dose.geometry.beams import BeamSet, unpad_sets
from beamzero.game.set_batch import SetBatch, select_diverse_rows
from beamzero.networks.checkpoint import Checkpoint
from beamzero.networks.extrapolation import ExtrapolationHead
from beamzero.networks.storage import select_class

MAX_TRACED_COUNT = 180  # up to so many candidates, the pairwise head uses the anatomy of all, as a search traces most
DESCENT_COUNT, PROPOSAL_SEPARATION_DEG = 24, 60.0  # for `propose_sets`
SCORE_PER_LOGIT = 0.005  # of log J, where logits are derived from scores
MIN_SUPPORT = 0.3  # the probability that a game log must give an action, as a fraction of its likeliest action's


class NetworkEvaluator(ActionEvaluator):
    """Runs `network` on the observations of `observer`.

    The pairwise head reads the anatomy of the cover, and is corrected by that of `traced` [tasks, candidates].
    """

    predicts_scores, descent_count = True, DESCENT_COUNT

    def __init__(self, observer: Observer, network: Any, traced: np.ndarray | None = None) -> None:
        super().__init__(observer.game)
        self.network, self.observer, self._traced = network, observer, traced

    @classmethod
    def from_search(cls, search: SearchState, network: Any) -> Self:
        """Return the evaluator of `network` that observes the solves of `search`."""
        allowed = np.flatnonzero(search.rules.allowed)
        return cls(search.observer, network, allowed[None] if len(allowed) <= MAX_TRACED_COUNT else None)

    @property
    def extrapolation_head(self) -> ExtrapolationHead | None:
        head: ExtrapolationHead = self.network.extrapolation_head
        return head

    @cached_property
    def observed_cover(self) -> ObservedStates:
        return self.observer.observe_anatomy()

    @cached_property
    def task_predictions(self) -> TaskPredictions:
        traced = self.observed_cover if self._traced is None else self.observer.observe_anatomy(self._traced)
        with self.observer.timer.measure_stage("network"):
            return predict_tasks(self.network, self.game, self.observed_cover, traced)

    def create_process(self, table: SolveTable) -> GaussianProcess:
        """Return the Gaussian process of `table` with the prior mean and the hyperparameters of the network."""
        return GaussianProcess(table, self.task_predictions.process_parameters, self.task_predictions.pairwise_table)

    def propose_sets(self, count: int, rng: np.random.Generator) -> SetBatch:
        """Return up to `count` dissimilar local minima of the pairwise head for each task, best first.

        `rng` draws the starts of the descents.
        """
        game, table, starts = self.game, self.task_predictions.pairwise_table, self._sample_starts(rng)
        model = ExchangeModel(game, partial(score_pairwise_exchanges, table), table.device)
        minima, scores = model.find_local_minima(starts.tasks, starts.sets)
        rows = select_diverse_rows(game.directions, starts.tasks, minima, scores, count, PROPOSAL_SEPARATION_DEG)
        return starts._replace(sets=minima).select_sets(rows)

    def select_policy_set(self, rng: np.random.Generator) -> BeamSet:
        """Return the network's own choice for the first task, without a solve. `rng` is passed to `propose_sets`."""
        return unpad_sets(self.propose_sets(1, rng).sets)[0]

    def compute_predictions(self, tasks: np.ndarray, states: np.ndarray) -> ActionPredictions:
        return self.run_network(tasks, states, self.observer.observe_states(tasks, states))

    def run_network(self, tasks: np.ndarray, states: np.ndarray, observed: ObservedStates) -> ActionPredictions:
        """Evaluate every legal action in `states` of `tasks` that adds one of the candidates in `observed`."""
        legal = self.game.get_legal_actions(tasks, states, observed.observation.candidate_indices)
        with self.observer.timer.measure_stage("network"):
            return predict_action_tables(self.network, observed, legal)

    def _sample_starts(self, rng: np.random.Generator) -> SetBatch:
        return self.game.sample_full_sets(self.descent_count, rng)


class FittedQEvaluator(NetworkEvaluator):
    """For a network from fitted Q-learning, which has seen no solve. Priors come from its pairwise head."""

    predicts_scores = False

    def select_policy_set(self, rng: np.random.Generator) -> BeamSet:
        """Add the supported beam with the lowest Q until the set is full. `rng` is unused."""
        tasks, states = SINGLE_TASK, self.game.initial_states[:1]
        while not self.game.is_full(tasks, states):
            predictions = self.run_network(tasks, states, self.observer.observe_states(tasks, states, solved=False))
            columns = mask_unsupported(predictions.score[:, 0], predictions.average[:, 0]).argmin(axis=1)
            states = self.game.apply_actions(tasks, states, np.zeros_like(tasks), predictions.candidates[0, columns])
        return unpad_sets(states)[0]

    def compute_predictions(self, tasks: np.ndarray, states: np.ndarray) -> ActionPredictions:
        table = self.task_predictions.pairwise_table
        # With the padding first, row 0 of a partial set adds a beam.
        scores = score_pairwise_exchanges(table, table.new_tensor(np.sort(states)[None]).long())[0, ..., :-1]
        logits = -scores.cpu().numpy() / SCORE_PER_LOGIT
        return ActionPredictions.from_logits(logits, self.game.get_legal_actions(tasks, states))


def mask_unsupported(q: np.ndarray, behaviour_logits: np.ndarray) -> np.ndarray:
    """Return `q` [states, actions], with infinity for the actions that are unlikely under `behaviour_logits`."""
    return np.where(behaviour_logits >= behaviour_logits.max(axis=1, keepdims=True) + np.log(MIN_SUPPORT), q, np.inf)


def load_evaluator(checkpoint: Checkpoint, search: SearchState) -> NetworkEvaluator:
    """Return the evaluator for the kind of network in `checkpoint`, bound to `search`."""
    evaluator_type = FittedQEvaluator if checkpoint.provenance.algorithm == "fitted_q" else NetworkEvaluator
    return select_class(evaluator_type, checkpoint.is_legacy).from_search(search, checkpoint.network)
