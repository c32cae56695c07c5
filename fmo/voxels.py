"""The voxels on which an objective is evaluated: all of them, or a weighted sample."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from beamzero.cases.geometry.region import Region, match_sorted
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.patient import Patient

# Penalties concentrate at the targets' edges, so the sample is densest there. Densities are relative.
TARGET_SURFACE, TARGET_CORE, ORGAN, BESIDE_TARGET, FAR_TISSUE, HALVING_MM = 2.0, 0.6, 0.6, 0.7, 0.04, 12.0
MIN_ROWS_PER_STRUCTURE, LARGE_ORGAN_CC = 60, 150.0
IMPORTANCE_FRACTION = 0.6
_AXIS_BITS, _INDEX_BITS = 12, 27
# Each index with two zeros between its bits.
_SPREAD = np.sum([((np.arange(2**_AXIS_BITS) >> bit) & 1) << 3 * bit for bit in range(_AXIS_BITS)], axis=0)

Curves = dict[str, tuple[np.ndarray, np.ndarray]]
_CURVES: WeakKeyDictionary[Patient, dict[bool, Curves]] = WeakKeyDictionary()


@dataclass(frozen=True)
class VoxelSet:
    """Rows of `Patient.elements`, grouped by the structure that owns them.

    A row is a voxel, the part of one on one side of a contour, or a merged block. It has the voxel centre's dose.
    """

    voxels: np.ndarray  # flat indices on the case's grid; a voxel that a contour crosses can repeat
    volume_fractions: np.ndarray  # the fraction of its structure's volume that each row represents
    parts: dict[str, slice]
    bits: np.ndarray | None = None  # each row's sub-voxel points; None if all rows are whole voxels

    @classmethod
    def from_elements(cls, patient: Patient, structures: dict[str, tuple[np.ndarray | slice, np.ndarray]]) -> VoxelSet:
        """Build the set from `structures`: each structure's indices into `patient.elements`, and their relative
        volumes.
        """
        rows = [patient.elements[name].select_entries(indices) for name, (indices, _) in structures.items()]
        ends = np.cumsum([0, *(len(part.voxels) for part in rows)]).tolist()
        return cls(
            np.concatenate([part.voxels for part in rows]),
            np.concatenate([volumes / volumes.sum() for _, volumes in structures.values()]),
            {name: slice(*ends[i : i + 2]) for i, name in enumerate(structures)},
            None if rows[0].bits is None else np.concatenate([part.point_bits for part in rows]),
        )

    def __len__(self) -> int:
        return len(self.voxels)

    def is_whole_body(self, patient: Patient) -> bool:
        """Return whether the rows are the body voxels of `patient`, each exactly once."""
        return len(self) == len(patient.voxels) and (self.bits is None or bool(np.diff(self._sorted[1]).all()))

    def compute_volumes_cc(self, patient: Patient) -> np.ndarray:
        """Return the volume [rows] that each row represents."""
        counts = [self.volume_fractions[part] * patient.element_total_sizes[name] for name, part in self.parts.items()]
        return np.concatenate(counts) * patient.grid.voxel_cc

    def find_rows(self, region: Region) -> np.ndarray:
        """Return the ascending indices of the rows inside `region`, one of `Patient.volumes`."""
        order, voxels = self._sorted
        indices, region_indices = match_sorted(voxels, region.voxels)
        rows = order[indices]
        return np.sort(rows if self.bits is None else rows[self.bits[rows] & region.point_bits[region_indices] != 0])

    def find_subset_rows(self, subset: VoxelSet) -> np.ndarray:
        """Return the index in this set of each row of `subset`."""
        order, voxels = self._sorted
        indices = np.minimum(np.searchsorted(voxels, subset.voxels), len(self) - 1)
        if self.bits is not None and subset.bits is not None:
            last_indices = np.searchsorted(voxels, subset.voxels, side="right") - 1
            while (is_other := (self.bits[order[indices]] != subset.bits) & (indices < last_indices)).any():
                indices += is_other
        return order[indices]

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        """The row indices in ascending order of voxel, and their voxels."""
        order = np.argsort(self.voxels, kind="stable")
        return order, self.voxels[order]


def choose_voxels(
    patient: Patient,
    count: int | None,
    seed: int = 0,
    coplanar: bool = True,
    importance: dict[str, np.ndarray] | None = None,
) -> VoxelSet:
    """Sample about `count` voxels evenly along a space-filling curve, or every voxel if `count` is None.

    For `coplanar` beams, the tissue above and below the targets is sampled thinly. `importance` has a value for each
    element of each structure, with a sum of 1; `IMPORTANCE_FRACTION` of the sample is drawn in proportion to it.
    """
    element_voxels = patient.element_voxels
    if count is None or count >= sum(map(len, element_voxels.values())):
        return VoxelSet.from_elements(
            patient, {name: (slice(None), patient.compute_element_sizes(name)) for name in element_voxels}
        )
    rng = np.random.default_rng(seed)
    curves = _get_curves(patient, coplanar)
    scale = count / sum(density.sum() for _, density in curves.values())
    if importance:
        curves, scale = _add_importance(curves, importance, count), 1
    structures: dict[str, tuple[np.ndarray | slice, np.ndarray]] = {}
    for name, (order, density) in curves.items():
        probability = np.minimum(density * max(scale, MIN_ROWS_PER_STRUCTURE / density.sum()), 1)
        # One draw per unit of cumulative probability. A fixed stride would alias with the curve's period,
        # unless `importance` makes the density irregular; it then ensures that no voxel of probability 1 is skipped.
        cumulative = np.cumsum(probability)
        draw_count = int(np.ceil(cumulative[-1]))
        positions = (np.arange(draw_count) + rng.random(1 if importance else draw_count)) * cumulative[-1] / draw_count
        picked, pick_counts = np.unique(np.searchsorted(cumulative, positions), return_counts=True)
        structures[name] = (
            order[picked],
            pick_counts / probability[picked] * patient.compute_element_sizes(name, order[picked]),
        )
    return VoxelSet.from_elements(patient, structures)


def _add_importance(curves: Curves, importance: dict[str, np.ndarray], count: int) -> Curves:
    """Return `curves` with densities that follow `importance` too, and that sum to `count` when capped at 1."""
    geometric_weight = (1 - IMPORTANCE_FRACTION) / sum(density.sum() for _, density in curves.values())
    mixed = {
        name: geometric_weight * density + IMPORTANCE_FRACTION * importance[name][order]
        for name, (order, density) in curves.items()
    }
    densities, scale = np.concatenate(list(mixed.values())), float(count)
    for _ in range(4):
        scale *= count / np.minimum(scale * densities, 1).sum()
    return {name: (order, scale * mixed[name]) for name, (order, _) in curves.items()}


def _get_curves(patient: Patient, coplanar: bool) -> Curves:
    """Return each structure's element indices in Morton order and their sampling densities, cached by `patient`."""
    cached = _CURVES.setdefault(patient, {})
    if coplanar not in cached:
        orders = {name: _compute_morton_order(patient.grid, voxels) for name, voxels in patient.element_voxels.items()}
        cached[coplanar] = {
            name: (
                order,
                (_compute_sampling_density(patient, name, coplanar) * patient.compute_element_sizes(name))[order],
            )
            for name, order in orders.items()
        }
    return cached[coplanar]


def _compute_sampling_density(patient: Patient, name: str, coplanar: bool) -> np.ndarray:
    """Return the relative sampling density of each element of the structure `name`."""
    voxels = patient.element_voxels[name]
    if name in patient.targets:
        is_surface = patient.grid.build_mask(patient.target_surface).reshape(-1)[voxels]
        return np.where(is_surface | (patient.nearest_target_mm[voxels] > 0), TARGET_SURFACE, TARGET_CORE)
    distance_mm = patient.nearest_target_mm[voxels]
    near = BESIDE_TARGET * np.exp2(distance_mm.astype(float) / -HALVING_MM)
    if name in patient.drawn:
        if patient.protocol.structures[name].goal_driven:  # or two lungs would take most of the sample
            return near + ORGAN * min(1, LARGE_ORGAN_CC / (patient.element_total_sizes[name] * patient.grid.voxel_cc))
        return near + ORGAN
    if not coplanar:
        return near + FAR_TISSUE
    # Coplanar beams give little dose above and below the targets.
    heights = patient.grid.compute_centres_mm(2)
    beyond_mm = np.abs(heights - np.clip(heights, patient.target_mm[:, 2].min(), patient.target_mm[:, 2].max()))
    return near + (FAR_TISSUE * np.where(beyond_mm < HALVING_MM, 1, 0.1))[voxels % len(heights)]


def _compute_morton_order(grid: Grid, voxels: np.ndarray) -> np.ndarray:
    """Return the indices that sort `voxels` along the Morton (Z-order) curve."""
    x, y, z = grid.unravel_indices(voxels)
    codes = _SPREAD[x] | (_SPREAD << 1)[y] | (_SPREAD << 2)[z]
    # Sorting with the indices in the codes' low bits is several times faster than `argsort`.
    return np.sort(codes << _INDEX_BITS | np.arange(len(voxels))) & (2**_INDEX_BITS - 1)
