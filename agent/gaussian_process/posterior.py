"""Gaussian-process regression of log J on sets of beams, for a batch of tasks.

With prior mean μ, kernel k (see `kernel`) and observations y whose errors have the covariance Σ, let
K = k(X, X) + Σ and α = K⁻¹(y − μ(X)). Then

    mean(S) = μ(S) + k(S, X)·α
    variance(S) = k(S, S) − k(S, X)·K⁻¹·k(X, S).

This is Algorithm 2.1 of Rasmussen and Williams, Gaussian Processes for Machine Learning (MIT Press, 2006). A difference
of two sets' scores is linear in them, so its mean and its covariances are the same differences.

Tasks differ tenfold in how much J varies, and the score head can tell which do. So k and the noise of the solves are
scaled by a power of the geometric mean of the predicted differences' `sd`.
"""

import numpy as np
import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from beamzero.agent.gaussian_process.evidence import Evidence, ObservationKind
from beamzero.agent.gaussian_process.kernel import Covariance, KernelTables, compute_similarities
from beamzero.agent.pairwise import score_pairwise_exchanges, sum_pairs, sum_rows
from beamzero.dose.geometry.beams import hash_sets
from beamzero.game.set_batch import find_exchanged_beams, pad_by_task, rank_in_groups
from beamzero.networks.process_head import ERROR_TERMS

REFERENCE_SD = 0.005  # of log J: the mean `sd` at which the kernel is not scaled
LEVEL_SD = 3.0  # of a constant added to every score; wide, as the prior mean says nothing about that
MIN_NOISE = 1e-4  # of log J, which keeps K positive definite in floating point


class Regression:
    """Factorises K for `evidence` under `tables`. It is differentiable in their parameters.

    Tensors are [tasks, observations], in the order of `evidence` and padded with independent observations of 0.
    """

    def __init__(self, tables: KernelTables, evidence: Evidence) -> None:
        self.tables, self._tasks, self._ranks = tables, evidence.tasks, rank_in_groups(evidence.tasks)
        self.kinds, errors = self._pad_rows(evidence.kinds), self._pad_rows(evidence.errors).double()
        # Each observation is a signed sum over two of the distinct `known` sets.
        owners, sets = evidence.tasks.repeat(2), np.stack([evidence.after, evidence.before], axis=1)
        sets = sets.reshape(len(owners), -1)
        _, rows, inverse = np.unique(hash_sets(owners, sets), return_index=True, return_inverse=True)
        ranks = rank_in_groups(owners[rows])
        known = self.to_tensor(pad_by_task(owners[rows], ranks, sets[rows], len(self.kinds)))
        self._operands = self._pad_rows(ranks[inverse].reshape(-1, 2))
        self._signs = self._pad_rows((sets[:, 0] >= 0).reshape(-1, 2) * np.array([1.0, -1.0]))
        self.covariance, parameters = Covariance(tables, known), tables.parameters

        is_predicted, self.is_score = (self.kinds == k for k in (ObservationKind.PREDICTION, ObservationKind.SCORE))
        sd = errors * is_predicted
        mean_log_sd = torch.where(is_predicted, sd / REFERENCE_SD, 1).log().sum(1) / is_predicted.sum(1).clamp(min=1)
        self.scale = (parameters.scale_exponent * mean_log_sd).exp()[:, None]
        noise = torch.where(self.is_score, parameters.score_noise[:, None], parameters.difference_noise[:, None])
        factors = torch.where(
            is_predicted, parameters.independent_error[:, None], parameters.extrapolation_factor[:, None]
        )
        variances = (self.scale * noise).square() * ~is_predicted + (factors * errors).square() + MIN_NOISE**2
        kernel = self.project_rows(self.project_rows(self.covariance.compute_covariances(known)[0]).mT)
        matrix = self.scale[..., None].square() * kernel + torch.where(self.kinds > 0, variances, 1).diag_embed()
        matrix = matrix + LEVEL_SD**2 * (self.is_score[..., None] & self.is_score[:, None])
        self.cholesky = torch.linalg.cholesky_ex(matrix + self._compute_shared_errors(evidence, sd)).L
        prior_mean = self.project_rows(sum_pairs(tables.proximity, known).mT)[..., 0]
        prior_mean = prior_mean + parameters.network_weight[:, None] * self._pad_rows(evidence.pairwise_values)
        residuals = self._pad_rows(evidence.values) - prior_mean
        # Each observation's error given all before it, in units of its standard deviation, the diagonal of `cholesky`.
        self.whitened = solve_triangular(self.cholesky, residuals[..., None], upper=False)[..., 0]
        self._known_count = known.shape[1]

    def project_rows(self, by_set: Tensor) -> Tensor:
        """Map `by_set` [tasks, known sets, columns] to [tasks, observations, columns]."""
        return sum_rows(by_set[:, None].contiguous(), self._operands, self._signs)[:, 0]

    def distribute_weights(self, weights: Tensor) -> Tensor:
        """Apply the transpose of `project_rows` to `weights` [tasks, observations], giving [tasks, known sets]."""
        by_set, signed = weights.new_zeros(len(weights), self._known_count), weights[..., None] * self._signs
        return by_set.scatter_add_(1, self._operands.flatten(1), signed.flatten(1))

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self.tables.pairs.device)

    def _compute_shared_errors(self, evidence: Evidence, sd: Tensor) -> Tensor:
        """Return the error covariance of predictions that remove or add similar beams. They come first in a task."""
        count = self._ranks[evidence.kinds == ObservationKind.PREDICTION].max(initial=-1) + 1
        if not count:
            return sd.new_zeros(())
        parameters, tasks = self.tables.parameters, self.to_tensor(np.arange(len(sd))[:, None])
        shared = sd.new_zeros(())
        for term, beams in enumerate(find_exchanged_beams(evidence.before, evidence.after), ERROR_TERMS.start):
            directions = self.tables.directions[tasks, self._pad_rows(beams)[:, :count]]
            similarities = compute_similarities(parameters, slice(term, term + 1), directions)[:, 0]
            shared = shared + parameters.amplitudes[:, term, None, None].square() * similarities
        return pad(shared * sd[:, :count, None] * sd[:, None, :count], (0, sd.shape[1] - count) * 2)

    def _pad_rows(self, values: np.ndarray) -> Tensor:
        return self.to_tensor(pad_by_task(self._tasks, self._ranks, values, len(self.tables.pairs), 0))


class Posterior:
    """The process of `tables` given `evidence`. `prior_table` is the pairwise table of its whole prior mean."""

    def __init__(self, tables: KernelTables, prior_table: Tensor, evidence: Evidence) -> None:
        self._prior_table, self._regression = prior_table, (regression := Regression(tables, evidence))
        self._alpha = solve_triangular(regression.cholesky.mT, regression.whitened[..., None], upper=True)
        weights = regression.scale.square() * regression.distribute_weights(self._alpha[..., 0])
        self._weighted_sum = regression.covariance.build_weighted_sum(weights)
        self._exchange_table = prior_table.to(torch.float32, copy=True)
        self._exchange_table.diagonal(dim1=1, dim2=2).add_(self._weighted_sum.unary)

    def predict_scores(self, tasks: np.ndarray, sets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean and the standard deviation, each [sets], of the scores of `sets` [sets, beams] of `tasks`."""
        regression, ranks = self._regression, rank_in_groups(tasks)
        padded = regression.to_tensor(pad_by_task(tasks, ranks, sets, len(self._alpha)))
        cross, variances = regression.covariance.compute_covariances(padded)
        factor = regression.scale.square()
        cross = factor[..., None] * regression.project_rows(cross.mT) + LEVEL_SD**2 * regression.is_score[..., None]
        explained = solve_triangular(regression.cholesky, cross, upper=False).square().sum(dim=1)
        mean = sum_pairs(self._prior_table[:, None], padded)[:, 0] + (self._alpha.mT @ cross)[:, 0]
        both = torch.stack([mean, (factor * variances + LEVEL_SD**2 - explained).relu().sqrt()]).cpu().numpy()
        return both[0, tasks, ranks], both[1, tasks, ranks]

    def score_exchanges(self, sets: Tensor) -> Tensor:
        """Return the mean, less a constant for each task, as `ExchangeModel.score_all` of `sets`."""
        return score_pairwise_exchanges(self._exchange_table, sets).add_(self._weighted_sum.score_set_terms(sets))
