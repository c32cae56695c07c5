"""Models the lateral transport of a pencil beam in low density, beyond the shorter radiological depth.

Electrons travel further in lung than in water, and fewer photons scatter. Along each ray, three fractions follow this:

- `halo`: of the primary dose, the part whose electrons have left the narrow kernel for a wider one;
- `far`: the part that has gone on from there, and is spread as widely as scatter;
- `lost`: of the scatter that arises in the patient, the part that does not arrive.

Each grows with the path through missing density, and decays with the mass crossed, which sets new electrons and
photons in motion. That decay is the re-build-up behind lung. In water and anything denser the fractions stay zero.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy.linalg import expm

from beamzero.dose.machine.model import Kernel

DENSITY_STEP = 1 / 200
DENSITIES = np.arange(401) * DENSITY_STEP  # at which a step along a ray is tabulated


@dataclass(frozen=True)
class Transport:
    """The three fractions' rates and the halo's width. `benchmarks/slabs.py` fits them to Monte Carlo at 6 MV."""

    # A fraction grows at its rate times a power of the density that is missing.
    to_halo_per_mm: float = 0.109
    halo_power: float = 1.96
    to_far_per_mm: float = 0.0735
    far_power: float = 8.03
    to_lost_per_mm: float = 0.0442  # with a power of 1
    most_lost: float = 0.579
    # It decays by 1/e in this much water.
    electron_renewal_mm: float = 2.73
    scatter_renewal_mm: float = 36.2
    # As in `Kernel`.
    narrow_sigma_mm: float = 8.53
    wide_sigma_mm: float = 19.1
    wide_share: float = 0.345

    def make_halo_kernel(self, primary: Kernel) -> Kernel:
        """Return the kernel `primary` with the halo's lateral spread."""
        return replace(
            primary, narrow_sigma_mm=self.narrow_sigma_mm, wide_sigma_mm=self.wide_sigma_mm, wide_share=self.wide_share
        )


def compute_divergence(magnification: np.ndarray) -> np.ndarray:
    """Return the factor on the halo and far fractions at `magnification`.

    Kernels diverge with the beam, but an electron's range does not.
    """
    return np.sqrt(magnification)


def compute_patient_scatter(scatter: Kernel, depth_mm: np.ndarray) -> np.ndarray:
    """Return the part of the depth dose of `scatter` at `depth_mm` that arises in the patient and can be lost.

    This is the part that grows with depth. The remainder is head scatter.
    """
    grown = max(scatter.growth_per_mm, 0) * depth_mm
    return scatter.compute_depth_dose(depth_mm) * grown / (1 + grown)


@lru_cache(maxsize=8)
def compute_step_matrices(transport: Transport, step_mm: float) -> np.ndarray:
    """Return, for each of DENSITIES, the matrix [3, 4] that advances (halo, far, lost, 1) by `step_mm`."""
    missing = np.maximum(1 - DENSITIES, 0)
    to_halo = transport.to_halo_per_mm * missing**transport.halo_power
    to_far = transport.to_far_per_mm * missing**transport.far_power
    to_lost, renewal = transport.to_lost_per_mm * missing, DENSITIES / transport.electron_renewal_mm
    zero = np.zeros_like(DENSITIES)
    rates = [
        [-to_halo - to_far - renewal, -to_halo, zero, to_halo],
        [to_far, -renewal, zero, zero],
        [zero, zero, -to_lost - DENSITIES / transport.scatter_renewal_mm, to_lost * transport.most_lost],
        [zero, zero, zero, zero],
    ]
    return np.ascontiguousarray(expm(np.moveaxis(np.array(rates), 2, 0) * step_mm)[:, :3], dtype=np.float32)
