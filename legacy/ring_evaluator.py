"""The agent's evaluator for a ring network.

That network's scores are noisy from one angle to the next, so its pairwise model is a smooth fit to them, in Fourier
terms of the gantry angle.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch

from beamzero.agent.descent import ExchangeModel
from beamzero.agent.evaluator import ActionEvaluator, ActionPredictions
from beamzero.agent.inference import TaskPredictions
from beamzero.agent.network_evaluator import SCORE_PER_LOGIT, NetworkEvaluator
from beamzero.agent.pairwise import score_pairwise_exchanges
from beamzero.agent.search_state import MethodNotApplicableError, SearchState
from beamzero.game.beam_game import remove_each_beam
from beamzero.game.set_batch import SetBatch, select_diverse_sets
from beamzero.legacy.ring_features import encode_anatomy
from beamzero.legacy.ring_game import RingGame
from beamzero.legacy.ring_network import RingNetwork
from beamzero.networks.process_head import encode_baseline_parameters

HARMONIC_COUNT, COUPLED_COUNT = 16, 6  # of the angle that are used at all, and that may interact with one another
SCORE_SCALE = 0.05  # of log J above the best; worse sets weigh less in the fit
LABEL_COUNT = 60  # completions used of each partial set
POLICY_GAME_COUNT = 8
FIT_SET_COUNT, FIT_SEPARATION_DEG = 12, 25.0  # of the good sets, and as many evenly spaced ones, that each fit uses


class RingEvaluator(NetworkEvaluator):
    """Binds the ring network `network` to `search`. It reads no solve."""

    predicts_scores, extrapolation_head = False, None

    def __init__(self, search: SearchState, network: RingNetwork) -> None:
        if not search.rules.candidates.coplanar:
            raise MethodNotApplicableError("works on coplanar beams only with a checkpoint of release 0.2.0")
        ActionEvaluator.__init__(self, search.observer.game)
        self._ring_game, self._rng = RingGame(search.rules, network, encode_anatomy(search.setup), True), search.rng

    @classmethod
    def from_search(cls, search: SearchState, network: RingNetwork) -> Self:
        return cls(search, network)

    @cached_property
    def task_predictions(self) -> TaskPredictions:
        return TaskPredictions(self._fit[0], torch.tensor(self.game.directions), encode_baseline_parameters()[1:])

    def _sample_starts(self, rng: np.random.Generator) -> SetBatch:
        minima = self._fit[1]
        return SetBatch(np.zeros(len(minima), dtype=int), minima, np.full_like(minima, -1))

    @cached_property
    def _fit(self) -> tuple[torch.Tensor, np.ndarray]:
        """The pairwise table, and its local minima [sets, beams] by ascending score."""
        game, rules, rng = self._ring_game, self._ring_game.rules, self._rng
        starts = game.sample_games("policy", np.sign(np.arange(POLICY_GAME_COUNT)), rng)
        angles_deg = np.arange(rules.beams) * 360 / rules.beams + rng.uniform(0, 360, (2 * FIT_SET_COUNT, 1))
        spaced = np.array([rules.nearest(row) for row in rng.normal(angles_deg, 50 / rules.beams)])
        sets, starts = np.concatenate([starts, spaced[:FIT_SET_COUNT]]), np.concatenate([np.sort(starts), spaced])
        for _ in range(2):  # the second fit is most accurate near the first one's minima
            table = fit_pairwise_model(lambda s: game.predict_heads(s)["score"], rules.candidates.gantry_deg, sets)
            model = ExchangeModel(self.game, partial(score_pairwise_exchanges, table), table.device)
            minima, scores = model.find_local_minima(np.zeros(len(starts), dtype=int), starts)
            minima = minima[scores.argsort()]
            sets = np.concatenate(
                [select_diverse_sets(rules, minima, FIT_SET_COUNT, FIT_SEPARATION_DEG), spaced[FIT_SET_COUNT:]]
            )
        return table, minima

    def compute_predictions(self, tasks: np.ndarray, states: np.ndarray) -> ActionPredictions:
        legal, is_full = self.game.get_legal_actions(tasks, states), self.game.is_full(tasks, states)
        logits = np.zeros(legal.shape)
        for row, beams in enumerate(states[:, None]):
            heads = self._ring_game.predict_heads(remove_each_beam(beams) if is_full[row] else beams)
            logits[row] = -heads["score"] / SCORE_PER_LOGIT if is_full[row] else heads["policy"]
        return ActionPredictions.from_logits(logits, legal)


def fit_pairwise_model(
    predict_scores: Callable[[np.ndarray], np.ndarray], angles_deg: np.ndarray, sets: np.ndarray
) -> torch.Tensor:
    """Return a `TaskPredictions.pairwise_table`, fitted by ridge regression to `predict_scores`.

    That is called with `sets` [sets, beams] less each beam. `angles_deg` [candidates] are the gantry angles.
    """
    phases = np.radians(angles_deg)[:, None] * np.arange(1, HARMONIC_COUNT + 1)
    harmonics = np.stack([np.cos(phases), np.sin(phases)], axis=2).reshape(len(phases), -1).astype(np.float32)
    partial_sets, used = remove_each_beam(sets), slice(None, None, max(1, len(angles_deg) // LABEL_COUNT))
    scores = predict_scores(partial_sets)[:, used].ravel()
    sums = ((harmonics[partial_sets] * (partial_sets >= 0)[..., None]).sum(axis=1)[:, None] + harmonics[used]).reshape(
        len(scores), -1
    )
    rows, columns = np.triu_indices(2 * COUPLED_COUNT)
    # Terms for the level, for single beams, for their spacing, and for pairs of particular angles.
    terms = [np.full_like(sums[:, :1], 10), sums, sums[:, ::2] ** 2 + sums[:, 1::2] ** 2]
    terms.append(0.2 * sums[:, rows] * sums[:, columns])
    root_weights = (1 + ((scores - scores.min()) / SCORE_SCALE) ** 2) ** -0.5
    design = np.concatenate(terms, axis=1) * root_weights[:, None]
    solved = np.linalg.solve(design.T @ design + np.eye(design.shape[1]), design.T @ (scores * root_weights))
    level, single, spacing, coupled = np.split(solved, np.cumsum([term.shape[1] for term in terms[:-1]]))
    form, beams = np.diag(spacing.repeat(2)), sets.shape[1]
    form[rows, columns] += 0.2 * coupled
    table = harmonics @ form @ harmonics.T + harmonics @ single / beams + 10 * level / beams**2
    return torch.tensor(np.pad(table + table.T, (0, 1))[None] / 2)
