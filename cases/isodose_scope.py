"""Divides a plan's isodose volumes between separate targets, so that each has its own conformity and gradient."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np

from beamzero.cases.dose_sample import DoseSample
from beamzero.cases.geometry.region import Region, merge_regions
from beamzero.cases.protocols.adaptation.lesions import ADJACENT_MM


class TargetGeometry(Protocol):
    """The attributes of `Patient` that a scope is computed from."""

    targets: dict[str, float]
    drawn: dict[str, np.ndarray]

    @property
    def volumes(self) -> dict[str, Region]: ...

    @property
    def target_distance_mm(self) -> dict[str, np.ndarray]: ...

    @property
    def nearest_target_mm(self) -> np.ndarray: ...


@dataclass(frozen=True)
class IsodoseScope:
    """The volume that one target's isodoses should conform to, and the voxels in which they are measured."""

    target: Region  # its union with the adjacent targets that have at least its prescription
    is_in_scope: (
        np.ndarray | None
    )  # flat boolean volume: not nearer to a separate target; None if there is no such target

    @classmethod
    def from_patient(cls, patient: TargetGeometry, name: str) -> IsodoseScope:
        """Build the scope of the protocol's structure `name`. The scope of a non-target is the whole body."""
        targets, distances_mm = patient.targets, patient.target_distance_mm
        if name not in targets:
            return cls(patient.volumes[name], None)
        adjacent = [other for other in targets if distances_mm[other][patient.drawn[name]].min() <= ADJACENT_MM]
        target = merge_regions([patient.volumes[other] for other in adjacent if targets[other] >= targets[name]])
        if len(adjacent) == len(targets):
            return cls(target, None)
        return cls(target, reduce(np.minimum, map(distances_mm.__getitem__, adjacent)) <= patient.nearest_target_mm)

    def select_points(self, body: DoseSample) -> DoseSample:
        """Return the points of the whole body's sample that belong to this target."""
        return body if self.is_in_scope is None else body.select_points(self.is_in_scope[body.voxels])
