"""The Gaussian process of a batch of tasks, which selects its evidence from their solves."""

import numpy as np
import torch
from torch import Tensor

from beamzero.agent.gaussian_process.evidence import Evidence, ObservationKind
from beamzero.agent.gaussian_process.kernel import KernelTables
from beamzero.agent.gaussian_process.posterior import Posterior
from beamzero.agent.pairwise import sum_pairs
from beamzero.agent.solves.solve_table import SolveTable
from beamzero.dose.geometry.beams import hash_sets
from beamzero.game.beam_game import replace_beams
from beamzero.game.set_batch import SetBatch, pad_by_task, rank_in_groups
from beamzero.networks.process_head import ProcessParameters

SCORE_COUNT, GRADIENT_COUNT = 160, 16  # of a task's best sets, whose scores and whose derivatives are observed


class GaussianProcess:
    """Models the scores in `table`, with the parameter vectors `parameters` [tasks, parameters] and on their device.

    `pairwise_table` [tasks, candidates + 1, candidates + 1] is a network's part of the prior mean.
    """

    def __init__(self, table: SolveTable, parameters: Tensor, pairwise_table: Tensor | None = None) -> None:
        self.device, self._table, self._pairwise_table = parameters.device, table, pairwise_table
        directions = torch.as_tensor(table.game.directions, device=self.device)
        self._tables = KernelTables(ProcessParameters.from_vectors(parameters), directions)
        self._prior_table = self._tables.proximity[:, 0]
        if pairwise_table is not None:
            weights = self._tables.parameters.network_weight[:, None, None]
            self._prior_table = self._prior_table + weights * pairwise_table
        self._differentiated = np.zeros(0, np.uint64)  # the keys of the sets whose derivatives have been computed
        self._derivatives: list[tuple[np.ndarray, Evidence]] = []  # each row with the key of its set

    def compute_posterior(self, roots: SetBatch, *predictions: Evidence) -> Posterior:
        """Return the posterior given `select_evidence` of the same arguments."""
        return Posterior(self._tables, self._prior_table, self.select_evidence(roots, *predictions))

    def select_evidence(self, roots: SetBatch, *predictions: Evidence) -> Evidence:
        """Return `predictions`, and the scores and derivatives of the finished `roots` and of the best other sets."""
        table = self._table
        tasks, entries = np.nonzero(table.is_full)
        sets, scores, errors = (array[tasks, entries] for array in (table.sets, table.scores, table.errors))
        keys, is_finished = hash_sets(tasks, sets), table.is_finished[tasks, entries]
        priorities = np.where(np.isin(keys, hash_sets(roots.tasks, roots.sets)), -np.inf, scores)
        observed = Evidence.from_values(ObservationKind.SCORE, tasks, sets, np.full_like(sets, -1), scores, errors)
        observed = observed.select_rows(rank_in_groups(tasks, priorities) < SCORE_COUNT)
        rows = is_finished & (rank_in_groups(tasks, np.where(is_finished, priorities, np.inf)) < GRADIENT_COUNT)
        evidence = Evidence.concatenate_rows(*predictions, observed, self._get_derivatives(tasks[rows], sets[rows]))
        if self._pairwise_table is None:
            return evidence
        ranks = rank_in_groups(evidence.tasks)
        pairs = pad_by_task(evidence.tasks, ranks, np.stack([evidence.after, evidence.before], 1), len(table.counts))
        sums = sum_pairs(self._pairwise_table[:, None], torch.as_tensor(pairs, device=self.device).flatten(1, 2))
        after, before = sums.cpu().numpy().reshape(len(pairs), -1, 2)[evidence.tasks, ranks].T
        return evidence._replace(pairwise_values=after - before)

    def _get_derivatives(self, tasks: np.ndarray, sets: np.ndarray) -> Evidence:
        """Return the derivatives of the finished `sets` of `tasks`, and compute those that are new."""
        keys = hash_sets(tasks, sets)
        if len(new := np.flatnonzero(~np.isin(keys, self._differentiated))):
            rows, (indices, ahead, behind, changes) = self._table.estimate_differences(tasks[new], sets[new])
            rows = new[rows]
            is_free = ((ahead[:, None] != sets[rows]) & (behind[:, None] != sets[rows])).all(axis=1)
            after, before = (replace_beams(sets[rows], indices, side) for side in (ahead, behind))
            added = Evidence.from_values(ObservationKind.DERIVATIVE, tasks[rows], after, before, np.nan_to_num(changes))
            self._differentiated = np.concatenate([self._differentiated, keys[new]])
            self._derivatives.append((keys[rows][is_free], added.select_rows(is_free)))
        owners, parts = zip(*self._derivatives, strict=True)
        self._derivatives = [(np.concatenate(owners), Evidence.concatenate_rows(*parts))]
        return self._derivatives[0][1].select_rows(np.isin(self._derivatives[0][0], keys))
