"""The covariance of log J between two sets of beams, for a batch of tasks.

Beams a and b that lie δ apart have the similarity

    c(a, b) = exp((cos δ − 1) / ℓ²) + ρ · exp((−cos δ − 1) / ℓ²),

where ℓ is a length scale and ρ says how well a beam replaces the opposed one. It is positive definite for any ℓ and for
ρ from 0 to 1. Summing over pairs of beams gives an inner product of sets, C(S, T) = Σ_{a∈S} Σ_{b∈T} c(a, b). The kernel
adds terms of two kinds, each with its own ℓ, ρ and amplitude σ:

    k(S, T) = Σ_beam terms σ² · C(S, T) + Σ_set terms σ² · exp(−(C(S, S) + C(T, T) − 2·C(S, T)) / 2m).

A beam term is an effect that each beam has whatever the others are. A set term is a squared exponential of the distance
that C defines, so it lets beams interact; it falls to 1/e when m beams move far away. Similar beams are redundant, so
the proximity term adds σ · C(S, S) to the prior mean.
"""

from functools import cached_property

import torch
from torch import Tensor

from beamzero.agent.pairwise import split_exchange_sums, sum_other_rows, sum_pairs, sum_rows
from beamzero.networks.process_head import BEAM_TERMS, PROXIMITY_TERM, SET_TERMS, ProcessParameters

MIN_EXPONENT = -40.0  # smaller results would be subnormal in single precision, which is slow


def compute_similarities(parameters: ProcessParameters, terms: slice, directions: Tensor) -> Tensor:
    """Return c(a, b) [tasks, `terms`, beams, beams] of `directions` [tasks, beams, 3]; 0 where one is a zero vector."""
    cosines, is_present = (directions @ directions.mT)[:, None], directions.any(dim=2)
    rates = parameters.lengths_deg[:, terms, None, None].deg2rad() ** -2
    near, opposed = (((side - 1) * rates).clamp(min=MIN_EXPONENT).exp() for side in (cosines, -cosines))
    similarities = near.addcmul(parameters.opposed_weights[:, terms, None, None], opposed)
    return similarities * (is_present[:, None, :, None] & is_present[:, None, None])


class KernelTables:
    """The terms of `parameters` for each pair of `directions` [tasks, candidates + 1, 3], whose last row is zero."""

    def __init__(self, parameters: ProcessParameters, directions: Tensor) -> None:
        self.parameters, self.directions = parameters, directions.double()
        amplitudes, moved_beams = parameters.amplitudes[..., None, None], parameters.moved_beams[..., None, None]
        beam_terms, set_terms, proximity = (
            compute_similarities(parameters, terms, self.directions)
            for terms in (BEAM_TERMS, SET_TERMS, PROXIMITY_TERM)
        )
        additive = (amplitudes[:, BEAM_TERMS].square() * beam_terms).sum(dim=1, keepdim=True)
        self.pairs = torch.cat([additive, set_terms / moved_beams], dim=1)  # all beam terms, and then each set term
        self.set_variances = amplitudes[:, SET_TERMS].square()  # [tasks, set terms, 1, 1]
        self.proximity = amplitudes[:, PROXIMITY_TERM] * proximity  # [tasks, 1, candidates + 1, candidates + 1]

    @cached_property
    def set_pairs(self) -> Tensor:
        return self.pairs[:, 1:].contiguous()


class Covariance:
    """k(·, T) under `tables` for the fixed sets T in `known` [tasks, known, beams]."""

    def __init__(self, tables: KernelTables, known: Tensor) -> None:
        self._tables = tables
        self._by_beam = sum_rows(
            tables.pairs, known
        ).mT.contiguous()  # C({b}, T), [tasks, tables, candidates + 1, known]
        self._half_norms = sum_pairs(tables.pairs, known)[:, 1:, None] / 2

    def compute_covariances(self, sets: Tensor) -> tuple[Tensor, Tensor]:
        """Return k(S, T) [tasks, sets, known] and k(S, S) [tasks, sets] for each S in `sets` [tasks, sets, beams]."""
        products, norms = sum_rows(self._by_beam, sets), sum_pairs(self._tables.pairs, sets)
        variances, exponents = (
            self._tables.set_variances,
            products[:, 1:] - self._half_norms - norms[:, 1:, :, None] / 2,
        )
        return products[:, 0] + (variances * exponents.exp()).sum(dim=1), norms[:, 0] + variances.sum(dim=1)[:, 0]

    def build_weighted_sum(self, weights: Tensor) -> "WeightedKernelSum":
        """Return the function Σ_T `weights`[T] · k(·, T), for `weights` [tasks, known]."""
        return WeightedKernelSum(self._tables, self._by_beam, self._half_norms, weights)


class WeightedKernelSum:
    """The result of `Covariance.build_weighted_sum`, which scores all exchanges of a set at once.

    A set term factors into the retained beams and the added one, so one matrix product serves every exchange. That
    product is in single precision, which halves its time and errs by far less than a solve does.
    """

    def __init__(self, tables: KernelTables, by_beam: Tensor, half_norms: Tensor, weights: Tensor) -> None:
        self._set_pairs, self._set_products = tables.set_pairs, by_beam[:, 1:].contiguous()
        self._by_added = self._set_products.exp().float().mT
        self._by_known = (tables.set_variances * weights[:, None, None] * (-half_norms).exp())[:, :, None]
        self.unary = (by_beam[:, 0] @ weights[..., None])[..., 0]  # the beam terms, [tasks, candidates + 1]

    def score_set_terms(self, sets: Tensor) -> Tensor:
        """Return the set terms [tasks, sets, beams, candidates + 1] of the exchanges in `sets` [tasks, sets, beams]."""
        norms, increments = split_exchange_sums(self._set_pairs, sets)
        by_retained = sum_other_rows(self._set_products, sets).sub_(norms, alpha=0.5).exp_().mul_(self._by_known)
        sums = (by_retained.float().flatten(2, 3) @ self._by_added).view(increments.shape)
        return sums.mul_(increments.float().mul_(-0.5).exp_()).sum(dim=1)
