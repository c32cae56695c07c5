"""Augments a training patient, so that a network does not overfit a small cohort."""

from dataclasses import replace

import numpy as np

from beamzero.cases.geometry.structure import Structure
from beamzero.cases.patient import Patient

MAX_STRETCH = 0.1  # the maximum relative change in the length of an axis
TRUNCATION_PROBABILITY, MIN_LENGTH_FRACTION = 0.5, 0.5  # for truncating the targets along z


def augment_anatomy(patient: Patient, rng: np.random.Generator) -> Patient:
    """Return `patient` scaled at random along each axis and, with some probability, with targets truncated along z."""
    case = patient.case
    if case.influence:  # the matrices are valid only for the original anatomy
        return patient
    x, y, z = np.array(case.grid.spacing_mm) * rng.uniform(1 - MAX_STRETCH, 1 + MAX_STRETCH, 3)
    grid = replace(case.grid, spacing_mm=(x, y, z))
    slices = patient.target_voxels % grid.shape[2]
    low, high = slices.min(), slices.max()
    if rng.random() < TRUNCATION_PROBABILITY:
        cut = (high - low) * rng.uniform(0, 1 - MIN_LENGTH_FRACTION)
        below = cut * rng.random()
        # The first target's middle slice always stays.
        middle = np.quantile(patient.drawn[next(iter(patient.targets))] % grid.shape[2], 0.5, method="nearest")
        low, high = min(low + below, middle), max(high - cut + below, middle)
    structures, matched = {}, {}
    for name, voxels in patient.drawn.items():
        if name in patient.targets:
            voxels = voxels[(voxels % grid.shape[2] >= low) & (voxels % grid.shape[2] <= high)]
        if len(voxels):
            structures[name], matched[name] = Structure.from_voxels(grid, voxels), name
    varied = replace(case, grid=grid, structures=structures, isocentre_mm=None)
    # The targets are already cropped from the skin.
    return Patient(varied, patient.protocol.model_copy(update={"skin_crop_mm": 0.0}), matched)
