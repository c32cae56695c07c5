"""Steepest descent over single-beam exchanges, on any model that can score all of a set's exchanges at once."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from beamzero.game.beam_game import BeamGame
from beamzero.game.set_batch import pad_by_task, rank_in_groups

MAX_STEP_COUNT = 30
MIN_GAIN = 1e-5  # of an exchange, in log J; it exceeds the rounding error, so that descent cannot cycle


@dataclass(frozen=True)
class ExchangeModel:
    """Scores the exchanges that `game` allows, on `device`.

    `score_all` maps sets [tasks, sets, beams] to the scores [tasks, sets, beams, candidates + 1] of each with each beam
    replaced by each candidate.
    """

    game: BeamGame
    score_all: Callable[[Tensor], Tensor]
    device: torch.device

    def score_exchanges(self, tasks: np.ndarray, sets: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return the scores [sets] of the full `sets` of `tasks`, and those [sets, beams, candidates] of their actions.

        An illegal action scores infinity.
        """
        ranks = rank_in_groups(tasks)
        padded = pad_by_task(tasks, ranks, sets, len(self.game.rules))
        arrays = padded, tasks * padded.shape[1] + ranks, sets[:, :1], ~self.game.get_legal_actions(tasks, sets)
        all_sets, rows, first_beams, is_illegal = (torch.as_tensor(array, device=self.device) for array in arrays)
        scores = self.score_all(all_sets).flatten(0, 1).index_select(0, rows)
        return scores[:, 0].gather(1, first_beams)[:, 0], scores[..., :-1].masked_fill(is_illegal, torch.inf)

    def find_local_minima(self, tasks: np.ndarray, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the sets [sets, beams] in which descent from the full `starts` of `tasks` ends, and their scores."""
        sets, scores, rows = starts.copy(), np.zeros(len(starts)), np.arange(len(starts))
        for _ in range(MAX_STEP_COUNT):
            current, exchanges = self.score_exchanges(tasks[rows], sets[rows])
            best, actions = (each.cpu().numpy() for each in exchanges.flatten(1).min(dim=1))
            scores[rows] = current.cpu().numpy()
            is_lower = best < scores[rows] - MIN_GAIN
            if not len(rows := rows[is_lower]):
                break
            sets[rows], scores[rows] = self.game.step(sets[rows], actions[is_lower]), best[is_lower]
        return sets, scores
