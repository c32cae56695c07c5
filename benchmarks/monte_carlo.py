"""Runs the Monte Carlo peer, ompMC, and compares a dose with its result."""

from __future__ import annotations

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.ndimage import map_coordinates

from beamzero.cases.geometry.structure import Grid

PEER_SCRIPT = Path(__file__).parent / "peers" / "ompmc_peer.py"
SAD_MM = 1000.0


@dataclass(frozen=True)
class MonteCarlo:
    """Runs ompMC with the interpreter `peer_python`, and caches its results in `directory`."""

    peer_python: Path
    directory: Path

    def simulate_dose(
        self,
        name: str,
        edges_mm: Sequence[np.ndarray],
        density: np.ndarray,
        ssd_mm: float,
        side_mm: float,
        histories: int,
    ) -> np.ndarray:
        """Return the dose [x, y, z] per photon of a square field along z, cached under `name`.

        The phantom has voxel edges `edges_mm` and `density` [x, y, z]. Its front is `ssd_mm` from the source, and there
        the field's side is `side_mm`. `histories` is the number of photons simulated.
        """
        phantom, result = self.directory / f"{name}.npz", self.directory / f"{name}.npy"
        if not result.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            x_mm, y_mm, z_mm = edges_mm
            np.savez(
                phantom, x_mm=x_mm, y_mm=y_mm, z_mm=z_mm, density=density,
                ssd_mm=ssd_mm, side_mm=side_mm, histories=histories,
            )  # fmt: skip
            subprocess.run([self.peer_python, PEER_SCRIPT, phantom, result], check=True, capture_output=True)
        return np.load(result)


def compute_gamma_pass_rate(grid: Grid, reference: np.ndarray, dose: np.ndarray) -> float:
    """Return the fraction of the voxels of `reference` above 10% of its maximum where `dose` passes gamma.

    The criteria are 3% (global) and 3 mm. Both doses are on `grid`.
    """
    highest = reference.max()
    failing = np.argwhere(reference > 0.1 * highest)
    count = len(failing)
    shifts_mm = np.mgrid[-9:10, -9:10, -9:10].reshape(3, -1).T / 3  # a penumbra changes by over 10% a millimetre
    for shift in sorted(shifts_mm[np.linalg.norm(shifts_mm, axis=1) < 3], key=np.linalg.norm):
        evaluated = map_coordinates(dose, (failing + shift / grid.spacing_mm).T, order=1, cval=np.inf)
        difference = evaluated - reference[tuple(failing.T)]
        failing = failing[np.hypot(difference / (0.03 * highest), np.linalg.norm(shift) / 3) > 1]
    return 1 - len(failing) / count
