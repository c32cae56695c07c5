"""Estimate how J changes as each beam of a solved set rotates, without another solve.

By the envelope theorem, that change is to first order the dual (dJ/d dose) times the dose change at fixed fluence.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from beamzero.dose.influence import DoseOperator


class AngleDifferences(NamedTuple):
    """Central differences of J. Each field is [differences].

    A non-coplanar beam has two, along and across the plane of the gantry. A beam without close neighbours has none.
    """

    beam_indices: np.ndarray  # of the beams in the set
    ahead: np.ndarray  # the neighbouring candidate of each of those beams in the positive direction
    behind: np.ndarray  # and in the negative direction
    change: np.ndarray  # J with the beam at `ahead` minus J with it at `behind`


@torch.inference_mode()
def compute_angle_differences(
    build_operator: Callable[[np.ndarray], DoseOperator], sides: np.ndarray, fluence: Tensor, dual: Tensor
) -> tuple[np.ndarray, AngleDifferences]:
    """Return the index [differences] of each difference's set, and the differences of some solved sets.

    `sides` [sets, beams, headings, 2] holds `Candidates.sides` of their beams, and `build_operator` returns the dose
    operator of an array [sets, beams]. `fluence` and `dual` are those of their `Solution`.
    """
    rotated = sides.transpose(2, 3, 0, 1)
    is_valid = (rotated[:, 0] != rotated[:, 1]).swapaxes(0, 1)  # [sets, headings, beams]
    change = np.zeros(is_valid.shape, dtype=np.float32)
    for heading in np.flatnonzero(is_valid.any(axis=(0, 2))):
        ahead, behind = (build_operator(side).apply_adjoint(dual) for side in rotated[heading])
        change[:, heading] = ((ahead - behind) * fluence).sum(dim=2).cpu().numpy()
    rows, headings, beam_indices = np.nonzero(is_valid)
    return rows, AngleDifferences._make([beam_indices, *sides[rows, beam_indices, headings].T, change[is_valid]])
