"""The geometry of a case's targets relative to each other."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from beamzero.cases.case import Case
from beamzero.cases.geometry.body import find_bounding_box
from beamzero.cases.geometry.distances import compute_distance_map_mm
from beamzero.cases.geometry.region import merge_regions
from beamzero.cases.protocols.adaptation.prescription import is_same_dose

ADJACENT_MM = 5.0  # targets within this distance of each other share their isodoses
MIN_LESION_CC = 0.01
PENUMBRA_MM = 10.0  # a target within this distance of another can receive most of that one's dose


def find_neighbours(
    case: Case, matched: dict[str, str], doses_gy: dict[str, float], max_distance_mm: float = PENUMBRA_MM
) -> dict[str, list[str]]:
    """Return, for each target of `doses_gy`, those with a higher dose within `max_distance_mm` of it.

    `matched` maps the keys of `doses_gy` to the names of the case's structures.
    """

    spacing_mm = np.array(case.grid.spacing_mm)
    indices = {name: np.array(case.grid.unravel_indices(case.structures[matched[name]].voxels)).T for name in doses_gy}

    def is_near(name: str, other: str) -> bool:
        margin = np.ceil(max_distance_mm / spacing_mm).astype(int)
        start, stop = indices[name].min(axis=0) - margin, indices[name].max(axis=0) + margin + 1
        in_box = indices[other][((indices[other] >= start) & (indices[other] < stop)).all(axis=1)]
        if not len(in_box):
            return False
        mask = np.zeros(stop - start, dtype=bool)
        mask[tuple((in_box - start).T)] = True
        distances_mm = compute_distance_map_mm(mask, case.grid.spacing_mm)[tuple((indices[name] - start).T)]
        return bool(distances_mm.min() <= max_distance_mm)

    return {
        name: [
            other
            for other, other_gy in doses_gy.items()
            if other_gy > dose_gy and not is_same_dose(other_gy, dose_gy) and is_near(name, other)
        ]
        for name, dose_gy in doses_gy.items()
    }


def measure_lesions_cc(case: Case, names: list[str]) -> np.ndarray:
    """Return the volume of each connected component of the union of the case's structures `names`.

    Components under `MIN_LESION_CC` are contouring artefacts and are omitted, unless all are that small.
    """
    region = merge_regions([case.structures[name].region for name in names])
    mask = case.grid.build_mask(region.voxels)
    mask = mask[find_bounding_box(mask)]
    labels, _ = ndimage.label(mask, np.ones((3, 3, 3)))
    volumes_cc = np.bincount(labels[mask], region.fractions)[1:] * case.grid.voxel_cc
    return np.asarray(volumes_cc[volumes_cc >= min(MIN_LESION_CC, volumes_cc.max())])
