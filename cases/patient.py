"""A case combined with a protocol: densities, isocentre and the voxels assigned to each structure."""

from __future__ import annotations

from copy import copy
from functools import cached_property, reduce
from itertools import product

import numpy as np
from scipy import ndimage

from beamzero.cases.case import Case
from beamzero.cases.dose_sample import DoseSample, SamplePoints
from beamzero.cases.geometry.distances import compute_distance_map_mm
from beamzero.cases.geometry.region import Region, merge_regions, partition_regions
from beamzero.cases.geometry.structure import Point, sort_unique
from beamzero.cases.isodose_scope import IsodoseScope
from beamzero.cases.protocols.adaptation.adapt import AdaptationRequest, Intent, adapt_protocol
from beamzero.cases.protocols.matching import match_structures
from beamzero.cases.protocols.protocol import Protocol
from beamzero.cases.target_check import check_target
from beamzero.cases.voxel_blocks import count_represented_voxels
from beamzero.errors import InputError

MAX_EXACT_DISTANCE_MM = 60.0  # distances to a target are exact up to here and infinite well beyond
# A plan's isocentre suits targets whose bounding box is this near to it, and which fit the field around it.
ISOCENTRE_MARGIN_MM, MAX_HALF_FIELD_MM = 30.0, 155.0
# On a grid this fine, the optimiser merges voxels that are this far from the targets.
MAX_MERGED_SPACING_MM, MIN_MERGED_DISTANCE_MM = 2.3, 15.0
NEAR_TARGET_MM = 10.0  # dose is sampled more densely within this distance of a target
Box = tuple[slice, ...]


class Patient:
    """A case matched to a protocol. Voxel lists are flat indices on `case.grid`. Costly properties are lazy."""

    def __init__(
        self, case: Case, protocol: Protocol, matched: dict[str, str] | None = None, intent: Intent | None = None
    ) -> None:
        """`matched` maps the protocol's structure names to the case's; by default they are matched by name.

        `protocol` is used unchanged. `from_request` first adapts it to the case, and records that as `intent`.
        """
        self.case, self.protocol, self.grid, self.intent = case, protocol, case.grid, intent
        self.matched = matched or match_structures(case, protocol)
        self.used = set(self.matched.values())  # with the structures that derived ones are made of
        self.drawn = {name: case.structures[case_name].voxels for name, case_name in self.matched.items()}
        self.targets = {name: dose for name, dose in protocol.targets.items() if name in self.drawn}
        self.notes = [note for name in self.targets for note in check_target(case, self.matched[name])]
        self._drawn_regions = {name: case.structures[case_name].region for name, case_name in self.matched.items()}
        self._sample_points: dict[str | None, SamplePoints] = {}
        self._isodose_scopes: dict[str, IsodoseScope] = {}
        for name in self.targets:
            region = self._drawn_regions[name]
            is_deep = self._find_deep_voxels(np.concatenate([self.drawn[name], region.voxels]))
            self.drawn[name] = self.drawn[name][is_deep[self.drawn[name]]]
            self._drawn_regions[name] = region.select_entries(is_deep[region.voxels])
            if not len(self.drawn[name]) or not self._drawn_regions[name].size:
                raise InputError(
                    f"{case.name}: target {self.matched[name]} has no voxel more than "
                    f"{protocol.skin_crop_mm:g} mm inside the body"
                )
        self.target_voxels = sort_unique(np.concatenate([self.drawn[name] for name in self.targets]))
        self.target_region = merge_regions([self._drawn_regions[name] for name in self.targets])
        self.target_mm = self.grid.compute_points_mm(self.target_voxels)
        self.isocentre_mm = self.target_mm.mean(axis=0)
        if case.isocentre_mm and protocol.isocentre == "plan_or_centroid":
            self._apply_plan_isocentre(np.array(case.isocentre_mm))

    @classmethod
    def from_request(cls, case: Case, protocol: Protocol, request: AdaptationRequest) -> Patient:
        """Adapt `protocol` to `case` and to the user's `request`, and return the resulting patient."""
        adapted = adapt_protocol(case, protocol, request)
        patient = cls(adapted.case, adapted.protocol, adapted.matched, adapted.intent)
        patient.notes += adapted.notes
        patient.used.update(*adapted.sources.values())
        return patient

    def replace_protocol(self, protocol: Protocol) -> Patient:
        """Return a copy that shares cached values and uses `protocol`, which may differ only in weights."""
        patient = copy(self)
        patient.protocol = protocol
        return patient

    def get_isodose_scope(self, name: str) -> IsodoseScope:
        """Return the cached scope of the conformity and gradient of the protocol's structure `name`."""
        if name not in self._isodose_scopes:
            self._isodose_scopes[name] = IsodoseScope.from_patient(self, name)
        return self._isodose_scopes[name]

    def sample_dose(self, dose_gy: np.ndarray, name: str | None = None) -> DoseSample:
        """Sample the volume `dose_gy` in the protocol's region `name`, or in the whole body if `name` is None."""
        return self.get_sample_points(name).sample_dose(dose_gy, self.case.body)

    def sample_structure_dose(self, dose_gy: np.ndarray, structure_name: str) -> DoseSample:
        """Sample the volume `dose_gy` in a non-empty structure of the case; planned targets are skin-cropped."""
        for name, matched_name in self.matched.items():
            if matched_name == structure_name and name in self.volumes:
                return self.sample_dose(dose_gy, name)
        return self.sample_region_dose(dose_gy, self.case.structures[structure_name].region)

    def sample_region_dose(self, dose_gy: np.ndarray, region: Region) -> DoseSample:
        """Sample the volume `dose_gy` in any non-empty `region` of the case's grid."""
        return SamplePoints.from_region(self.grid, region, self._is_near_target).sample_dose(dose_gy, self.case.body)

    def get_sample_points(self, name: str | None) -> SamplePoints:
        """Return the cached points of the protocol's region `name`, or of the whole body if `name` is None."""
        if name not in self._sample_points:
            region = Region(self.voxels) if name is None else self.volumes[name]
            if name is None and self.target_region.bits is not None:  # isodoses get the targets' resolution
                region = Region(region.voxels, region.point_bits)
            self._sample_points[name] = SamplePoints.from_region(self.grid, region, self._is_near_target)
        return self._sample_points[name]

    @cached_property
    def _is_near_target(self) -> np.ndarray:
        return self.nearest_target_mm <= NEAR_TARGET_MM

    @cached_property
    def voxels(self) -> np.ndarray:
        """The body's voxels, which are those that get a dose."""
        return np.flatnonzero(self.case.body)

    @cached_property
    def density(self) -> np.ndarray:
        """Density relative to water, zero outside the body."""
        density = np.zeros(self.grid.shape, dtype=np.float32)
        inside: np.ndarray | float = 1.0
        if self.case.hu is not None:
            inside = np.interp(self.case.hu.reshape(-1)[self.voxels], *np.array(self.protocol.hu_to_density).T)
        elif self.case.density is not None:
            inside = self.case.density.reshape(-1)[self.voxels]
        density.reshape(-1)[self.voxels] = inside
        if (override := self.case.density_override) is not None:
            np.copyto(density, override, where=~np.isnan(override))
        return density

    @cached_property
    def target_surface(self) -> np.ndarray:
        """The target voxels with a neighbour outside the targets. They cast the same shadow as all of them."""
        box = self.find_bounding_box(self.target_voxels, 0)
        surface = self.grid.build_mask(self.target_voxels)
        surface[box] &= ~ndimage.binary_erosion(surface[box])
        return np.flatnonzero(surface)

    @cached_property
    def target_distance_mm(self) -> dict[str, np.ndarray]:
        """Each target's distance from every voxel of the grid, flat."""
        distances = {}
        for name in self.targets:
            box = self.find_bounding_box(self.drawn[name], MAX_EXACT_DISTANCE_MM)
            distance = np.full(self.grid.shape, np.inf, dtype=np.float32)
            distance[box] = compute_distance_map_mm(self.grid.build_mask(self.drawn[name])[box], self.grid.spacing_mm)
            distances[name] = distance.reshape(-1)
        return distances

    @cached_property
    def nearest_target_mm(self) -> np.ndarray:
        """The minimum of `target_distance_mm` over the targets, flat."""
        return reduce(np.minimum, self.target_distance_mm.values())

    @cached_property
    def regions(self) -> dict[str, np.ndarray]:
        """`volumes` rounded to whole voxels, for geometry and drawing."""
        regions = dict(self.drawn)
        for name, rule in self.protocol.get_rules("ring", "body").items():
            tissue = self._select_tissue(rule.role)
            regions[name] = tissue[self.nearest_target_mm[tissue] > 0]
        return {name: regions[name] for name in self.protocol.structures if len(regions.get(name, ()))}

    @cached_property
    def volumes(self) -> dict[str, Region]:
        """Each structure present, with partial volumes: drawn ones, the ring, and all tissue outside the targets."""
        rules = self.protocol.structures
        volumes = {}
        for name in self.regions:
            if rules[name].is_drawn:
                volumes[name] = self._drawn_regions[name]
            elif self.target_region.bits is None:
                volumes[name] = Region(self.regions[name])
            else:
                volumes[name] = Region(self._select_tissue(rules[name].role)).subtract(self.target_region)
        return volumes

    @cached_property
    def elements(self) -> dict[str, Region]:
        """`volumes` within the body, with each overlap given to the structure listed first.

        The entries are the optimiser's rows; see `partition_regions`. The ring precedes the body in any order.
        """
        volumes, rules = dict(self.volumes), self.protocol.structures
        for ring, body in product(*([name for name in volumes if rules[name].role == r] for r in ("ring", "body"))):
            if list(volumes).index(body) < list(volumes).index(ring):
                volumes[body] = volumes[body].subtract(volumes[ring])
        counts = self.represented_counts
        elements = partition_regions(volumes, self.case.body if counts is None else self.case.body & (counts > 0))
        if not elements.keys() & self.targets.keys():
            raise InputError(f"{self.case.name}: structures listed before the targets cover them entirely")
        return elements

    @cached_property
    def represented_counts(self) -> np.ndarray | None:
        """The volume from `count_represented_voxels` on a fine grid, whose far voxels are merged; else None."""
        if self.target_region.bits is None or max(self.grid.spacing_mm) > MAX_MERGED_SPACING_MM or self.case.influence:
            return None
        is_far = (self.nearest_target_mm > MIN_MERGED_DISTANCE_MM).reshape(self.grid.shape)
        return count_represented_voxels(self.volumes.values(), self.case.body & is_far)

    def compute_element_sizes(self, name: str, selection: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the volume in voxels that each selected entry of `elements[name]` represents."""
        elements, counts = self.elements[name].select_entries(selection), self.represented_counts
        return elements.fractions if counts is None else elements.fractions * counts.reshape(-1)[elements.voxels]

    @cached_property
    def element_total_sizes(self) -> dict[str, float]:
        """The volume in voxels that each of `elements` represents."""
        return {name: float(self.compute_element_sizes(name).sum()) for name in self.elements}

    @cached_property
    def element_voxels(self) -> dict[str, np.ndarray]:
        """The voxel of each of `elements`."""
        return {name: region.voxels for name, region in self.elements.items()}

    def _apply_plan_isocentre(self, plan_mm: np.ndarray) -> None:
        """Replace the centroid by the isocentre `plan_mm` [3] if that suits the targets, or else add a note."""
        bounds_mm = np.array([self.target_mm.min(axis=0), self.target_mm.max(axis=0)])
        outside_mm = float(np.linalg.norm(plan_mm - plan_mm.clip(*bounds_mm)))
        plan_reach_mm, centroid_reach_mm = (np.abs(bounds_mm - point).max() for point in (plan_mm, self.isocentre_mm))
        if self.case.influence or (
            outside_mm <= ISOCENTRE_MARGIN_MM and plan_reach_mm <= max(MAX_HALF_FIELD_MM, centroid_reach_mm)
        ):
            self.isocentre_mm = plan_mm
            return
        self.notes.append(
            f"The isocentre of the case's plan lies {np.linalg.norm(plan_mm - self.isocentre_mm):.0f} mm from the "
            "centroid of the planned targets and does not suit them, so the centroid is used."
        )

    def _select_tissue(self, role: str) -> np.ndarray:
        """Return the patient's voxels, targets included: within `ring_mm` of a target if `role` is ring, else all."""
        tissue = self.voxels if self.case.bolus is None else np.flatnonzero(self.case.body & ~self.case.bolus)
        return tissue[self.nearest_target_mm[tissue] <= self.protocol.ring_mm] if role == "ring" else tissue

    def compute_offsets_mm(self, voxels: np.ndarray) -> np.ndarray:
        """Return the centres of `voxels` [n] relative to the isocentre, as float32 [3, n] for the ray tracer."""
        offsets_mm = np.empty((3, len(voxels)), dtype=np.float32)
        for axis, index in enumerate(self.grid.unravel_indices(voxels)):
            offsets_mm[axis] = (self.grid.compute_centres_mm(axis) - self.isocentre_mm[axis]).astype(np.float32)[index]
        return offsets_mm

    def find_bounding_box(self, voxels: np.ndarray, margin_mm: float | Point) -> Box:
        """Return the slices of the grid that enclose the flat indices `voxels`, extended by `margin_mm`."""
        margins = np.ceil(np.array(margin_mm) / np.array(self.grid.spacing_mm)).astype(int)
        index = self.grid.unravel_indices(voxels)
        return tuple(slice(max(i.min() - m, 0), i.max() + m + 1) for i, m in zip(index, margins, strict=True))

    def _find_deep_voxels(self, voxels: np.ndarray) -> np.ndarray:
        """Return a flat mask, valid at `voxels`, of centres `skin_crop_mm` under the skin. Image edges are not skin."""
        spacing = np.array(self.grid.spacing_mm)
        radii = self.protocol.skin_crop_mm / spacing + 0.5
        offsets = np.meshgrid(*(np.arange(-int(r), int(r) + 1) / r for r in radii), indexing="ij")
        ball = np.sum(np.square(offsets), axis=0) < 1
        box = self.find_bounding_box(voxels, self.protocol.skin_crop_mm + spacing.max())
        deep = np.zeros(self.grid.shape, dtype=bool)
        covered = self.case.body[box]
        if self.case.bolus is not None:  # however thin it is, the skin under it is meant to get the full dose
            covered = covered | ndimage.binary_dilation(self.case.bolus[box], ball)
        deep[box] = ndimage.binary_erosion(covered, ball, border_value=1) & self.case.body[box]
        return deep.reshape(-1)
