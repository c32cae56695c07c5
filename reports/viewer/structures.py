"""The viewer's structures: their masks, the voxels to jump to, and their DVHs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import ndimage

from beamzero.cases.dose_sample import SamplePoints
from beamzero.cases.patient import NEAR_TARGET_MM, Patient
from beamzero.reports.colours import extend_colours
from beamzero.reports.viewer.encoding import encode_integers

DVH_STEP_GY, DVH_STEP_PERCENT, MAX_DVH_LEVEL_COUNT = 0.1, 0.01, 1000
MAX_BOUNDARY_COUNT = 1_500_000  # of all run-length encoded masks; each takes about 1.5 bytes of the page
MAX_COMPONENT_COUNT = 50  # of one target


def encode_structures(
    patient: Patient, doses_gy: Sequence[np.ndarray], colours: Mapping[str, str]
) -> dict[str, object]:
    """Return the JSON records of the case's non-empty structures, with their DVHs in each volume of `doses_gy`.

    The structures in `colours`, which is keyed by protocol name, come first and are visible at the start.
    """
    case, grid = patient.case, patient.grid
    protocol_names = {patient.matched[name]: name for name in colours}
    case_colours = extend_colours(
        {case_name: colours[name] for case_name, name in protocol_names.items()},
        [case_name for case_name, structure in case.structures.items() if len(structure.voxels)],
    )
    step_count = int(max(dose_gy.max() for dose_gy in doses_gy) / DVH_STEP_GY) + 1
    stride = step_count // MAX_DVH_LEVEL_COUNT + 1
    levels_gy = np.round(np.arange(0, step_count + stride, stride) * DVH_STEP_GY, 6)
    is_near_target = patient.nearest_target_mm <= NEAR_TARGET_MM
    records, masks, dvhs, boundary_count = [], [], [], 0
    for case_name, colour in case_colours.items():
        name, structure = protocol_names.get(case_name), case.structures[case_name]
        voxels = patient.drawn[name] if name else structure.voxels
        if not len(voxels):
            continue
        boundaries = find_run_boundaries(voxels)
        if boundary_count + len(boundaries) > MAX_BOUNDARY_COUNT:
            boundaries = boundaries[:0]
        masks.append(boundaries)
        boundary_count += len(boundaries)
        points = (
            patient.get_sample_points(name)
            if name
            else SamplePoints.from_region(grid, structure.region, is_near_target)
        )
        dvhs.append([points.sample_dose(dose_gy, case.body).compute_dvh(levels_gy) for dose_gy in doses_gy])
        indices = np.array(grid.unravel_indices(voxels))
        components = split_components(indices) if name in patient.targets else [indices]
        records.append(
            {
                "name": case_name,
                "colour": colour,
                "isVisible": name is not None,
                "boundaryRange": [boundary_count - len(boundaries), boundary_count],
                "box": [indices.min(axis=1).tolist(), indices.max(axis=1).tolist()],
                "centres": [find_central_voxel(component) for component in components],
            }
        )
    return {
        "structures": records,
        "boundaries": encode_integers(np.concatenate(masks)),
        "levelsGy": levels_gy.tolist(),
        "dvhs": encode_integers(np.array(dvhs) / DVH_STEP_PERCENT) | {"step": DVH_STEP_PERCENT},
    }


def find_run_boundaries(voxels: np.ndarray) -> np.ndarray:
    """Return the start and the exclusive end of each run of consecutive values in the sorted `voxels`, interleaved."""
    gaps = np.flatnonzero(np.diff(voxels) > 1)
    return np.column_stack([voxels[np.r_[0, gaps + 1]], voxels[np.r_[gaps, -1]] + 1]).reshape(-1)


def split_components(indices: np.ndarray) -> list[np.ndarray]:
    """Split the voxel `indices` [3, n] into connected components, and return the largest in descending size."""
    offsets = tuple(indices - indices.min(axis=1, keepdims=True))
    mask = np.zeros(np.ptp(indices, axis=1) + 1, dtype=bool)
    mask[offsets] = True
    labels = ndimage.label(mask, np.ones((3, 3, 3)))[0][offsets] - 1
    return [indices[:, labels == label] for label in np.argsort(-np.bincount(labels))[:MAX_COMPONENT_COUNT]]


def find_central_voxel(indices: np.ndarray) -> list[int]:
    """Return the voxel of `indices` [3, n] nearest to their centroid, which may itself lie outside them."""
    return indices[:, np.square(indices - indices.mean(axis=1, keepdims=True)).sum(axis=0).argmin()].tolist()
