"""The actions that the policy offers in some states, given what has been evaluated."""

from typing import NamedTuple, Self

import numpy as np

from beamzero.agent.evaluator import ActionEvaluator, ActionPredictions, SampledActions, sample_actions
from beamzero.agent.gaussian_process.evidence import Evidence, ObservationKind
from beamzero.agent.solves.solve_table import ABSENT, SolveTable
from beamzero.game.set_batch import SetBatch


class PolicyOffer(NamedTuple):
    """An evaluator's predictions for `states`, and the actions sampled from them."""

    states: SetBatch
    predictions: ActionPredictions
    is_evaluated: np.ndarray  # a table of the legal actions whose next state is in the solve table
    actions: SampledActions

    @classmethod
    def from_evaluator(
        cls,
        evaluator: ActionEvaluator,
        table: SolveTable,
        states: SetBatch,
        count: int,
        noise_scale: float,
        rng: np.random.Generator,
    ) -> Self:
        """Sample `count` actions in each of `states`, with Gumbel noise of `noise_scale` from `rng` on their logits.

        No exchange leads to a set that is in `table`.
        """
        tasks, sets, _ = states
        predictions = evaluator.predict_actions(tasks, sets)
        candidates, logits = predictions.candidates, predictions.policy
        is_evaluated = (table.find_action_entries(tasks, sets, candidates) != ABSENT) & (logits > -np.inf)
        if noise_scale:
            logits = logits - noise_scale * np.log(rng.standard_exponential(logits.shape, np.float32) + 1e-30)
        logits = np.where(is_evaluated & table.game.is_full(tasks, sets)[:, None, None], -np.inf, logits)
        return cls(
            states, predictions, is_evaluated, sample_actions(table.game, tasks, sets, candidates, logits, count)
        )

    def build_evidence(self, table: SolveTable) -> Evidence:
        """Return the score head's predictions for the sampled actions, and for those that `table` has evaluated.

        The latter reveal the errors of the others.
        """
        is_listed, predictions = self.is_evaluated.copy(), self.predictions
        is_listed[self.actions[:3]] = True
        owners, rows, columns = indices = np.nonzero(is_listed)
        tasks, before, _ = self.states.select_sets(owners)
        after = table.game.apply_actions(tasks, before, rows, predictions.candidates[owners, columns])
        changes = predictions.score[indices], predictions.sd[indices]
        return Evidence.from_values(ObservationKind.PREDICTION, tasks, after, before, *changes)
