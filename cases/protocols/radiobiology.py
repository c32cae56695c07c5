"""Equivalent dose in 2 Gy fractions (EQD2), generalised equivalent uniform dose (gEUD) and complication probability."""

from __future__ import annotations

from math import sqrt
from statistics import NormalDist
from typing import Annotated

import numpy as np
from pydantic import Field

from beamzero.cases.protocols.field_types import Gy, Number, Positive, Section

REFERENCE_FRACTION_GY = 2.0
MIN_DOSE_GY = 1e-6  # keeps negative powers and logarithms finite
MIN_PROBABILITY = 1e-9
PositiveGy = Annotated[Gy, Field(gt=0)]


def compute_eqd2_gy(dose_gy: np.ndarray, fraction_count: int, alpha_beta_gy: float | None) -> np.ndarray:
    """Return the EQD2 of each total `dose_gy` in `fraction_count` fractions; without `alpha_beta_gy`, the dose."""
    if alpha_beta_gy is None:
        return dose_gy
    return dose_gy * (dose_gy / fraction_count + alpha_beta_gy) / (REFERENCE_FRACTION_GY + alpha_beta_gy)


def invert_eqd2_gy(eqd2_gy: float, fraction_count: int, alpha_beta_gy: float | None) -> float:
    """Return the total dose in `fraction_count` fractions for which `compute_eqd2_gy` gives `eqd2_gy`."""
    if alpha_beta_gy is None:
        return eqd2_gy
    effect = eqd2_gy * (REFERENCE_FRACTION_GY + alpha_beta_gy)
    return 2 * effect / (alpha_beta_gy + sqrt(alpha_beta_gy**2 + 4 * effect / fraction_count))


def compute_geud_gy(dose_gy: np.ndarray, volumes: np.ndarray | None, exponent: float) -> float:
    """Return the power mean with `exponent` of `dose_gy` [n], weighted by `volumes` [n], or equally if that is None."""
    dose_gy = np.maximum(dose_gy.astype(float), MIN_DOSE_GY)
    extreme_gy = dose_gy.max() if exponent > 0 else dose_gy.min()
    return float(extreme_gy * np.average((dose_gy / extreme_gy) ** exponent, weights=volumes) ** (1 / exponent))


class NtcpModel(Section):
    """A Lyman-Kutcher-Burman model: NTCP = Φ((gEUD − TD50) / (m·TD50)), where gEUD has the exponent 1/n."""

    td50_gy: PositiveGy
    m: Positive
    n: Annotated[Number, Field(ge=0.01, le=100)]
    alpha_beta_gy: PositiveGy | None = None  # gEUD is of EQD2 with this ratio; without it, of physical dose
    endpoint: str = ""  # the complication, and the source of the parameters

    def compute_percent(self, geud_gy: float) -> float:
        """Return the complication probability, in percent, at `geud_gy`."""
        return 100 * NormalDist(self.td50_gy, self.m * self.td50_gy).cdf(geud_gy)

    def compute_tolerance_gy(self, percent: float) -> float:
        """Return the gEUD at which the probability is `percent`, or 0 if it is higher even without dose."""
        probability = min(max(percent / 100, MIN_PROBABILITY), 1 - MIN_PROBABILITY)
        return max(NormalDist(self.td50_gy, self.m * self.td50_gy).inv_cdf(probability), 0.0)
