"""The treatment machine: a two-part pencil-beam kernel in water."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import ndtr

from beamzero.cases.protocols.field_types import Fraction, NonNegative
from beamzero.dose.machine.machine_file import (
    IN_MM,
    PER_MM,
    TOP_LEVEL_KEYS,
    UNITLESS,
    MachineSection,
    read_machine_file,
)

REACH_SIGMAS = 2.5  # each Gaussian is cut here and rescaled, so no dose is lost
MIN_SAD_MM, MAX_SAD_MM = 500, 2000
Length = Annotated[float, Field(gt=0), IN_MM]


@dataclass
class Kernel(MachineSection):
    """Depth dose times a separable lateral spread, which is a sum of two Gaussians along each axis."""

    amplitude: NonNegative
    growth_per_mm: Annotated[float, PER_MM]
    attenuation_per_mm: Annotated[float, Field(gt=0), PER_MM]
    hardening_per_mm2: NonNegative
    surface_deficit: Annotated[float, Field(le=1), UNITLESS]
    buildup_mm: Length
    narrow_sigma_mm: Length
    wide_sigma_mm: Length
    wide_share: Fraction

    @property
    def reach_mm(self) -> float:
        return REACH_SIGMAS * max(self.narrow_sigma_mm, self.wide_sigma_mm)

    def compute_depth_dose(self, depth_mm: np.ndarray) -> np.ndarray:
        """Return the dose per unit fluence of a broad field at `depth_mm`, at the isocentre's distance."""
        buildup = 1 - self.surface_deficit * np.exp(-depth_mm / self.buildup_mm)
        # Hardening lowers the attenuation with depth but never turns it into a gain.
        decay = self.attenuation_per_mm * depth_mm / (1 + self.hardening_per_mm2 / self.attenuation_per_mm * depth_mm)
        return self.amplitude * (1 + self.growth_per_mm * depth_mm) * buildup * np.exp(-decay)

    def compute_profile(self, offset_mm: np.ndarray, width_mm: float | np.ndarray) -> np.ndarray:
        """Return the profile of an open strip of `width_mm` at `offset_mm` from its centre, in the isocentre plane."""

        def sum_cdfs(distance_mm: np.ndarray) -> np.ndarray:
            narrow, wide = (
                ndtr(np.clip(distance_mm / sigma, -REACH_SIGMAS, REACH_SIGMAS))
                for sigma in (self.narrow_sigma_mm, self.wide_sigma_mm)
            )
            return (1 - self.wide_share) * narrow + self.wide_share * wide

        return (sum_cdfs(offset_mm + width_mm / 2) - sum_cdfs(offset_mm - width_mm / 2)) / (2 * ndtr(REACH_SIGMAS) - 1)

    def compute_overlap(self, other: Kernel, beamlet_mm: tuple[float, float]) -> float:
        """Return the least-squares factor from the profile of `other` to this kernel's, at `beamlet_mm`."""
        offsets_mm = np.linspace(0, other.reach_mm + max(beamlet_mm), 200)
        pairs = [
            (self.compute_profile(offsets_mm, side), other.compute_profile(offsets_mm, side)) for side in beamlet_mm
        ]
        return float(np.prod([a @ b / (b @ b) for a, b in pairs]))


@dataclass
class OffAxis(MachineSection):
    """How the primary dose changes away from the axis: a flattening filter's horns, and its softer beam there.

    With u the distance from the axis over `radius_mm`, the factor is exp(slope·u + (bend − softening·depth)·u²).
    It stays level beyond that radius, where nothing was measured. The defaults are a flat beam.
    """

    radius_mm: Annotated[float, Field(ge=1), IN_MM] = 50.0  # in the isocentre plane
    slope: Annotated[float, Field(ge=-2, le=2), UNITLESS] = 0.0
    bend: Annotated[float, Field(ge=-2, le=2), UNITLESS] = 0.0
    softening_per_mm: Annotated[float, Field(ge=-0.002, le=0.002), PER_MM] = 0.0

    def compute_factor(self, radius_mm: np.ndarray, depth_mm: np.ndarray) -> np.ndarray:
        """Return the factor on the primary dose at `radius_mm` from the axis and at `depth_mm`."""
        u = np.minimum(radius_mm / self.radius_mm, 1)
        return np.exp(u * (self.slope + u * (self.bend - self.softening_per_mm * depth_mm)))


@dataclass
class Clearance(MachineSection):
    """The parts that can collide: the head is a cylinder round the beam's axis, and the couch top a long slab.

    The defaults are typical of a C-arm linac. The lower limits catch sizes given in centimetres.
    """

    head_face_mm: Annotated[float, Field(ge=150, le=MAX_SAD_MM), IN_MM] = 415.0  # from the isocentre
    head_radius_mm: Annotated[float, Field(ge=100, le=1000), IN_MM] = 380.0
    couch_width_mm: Annotated[float, Field(ge=100, le=1000), IN_MM] = 530.0
    couch_thickness_mm: Annotated[float, Field(ge=0, le=500), IN_MM] = 50.0  # from the patient's lowest point down
    margin_mm: Annotated[float, Field(ge=0, le=150), IN_MM] = 30.0  # to keep free round the head


@dataclass
class Machine(MachineSection):
    """A linac: two kernels whose doses in water add up to a beamlet's, its off-axis factor and its geometry."""

    allowed_keys = TOP_LEVEL_KEYS

    name: str
    sad_mm: Annotated[float, Field(ge=MIN_SAD_MM, le=MAX_SAD_MM), IN_MM]
    primary: Kernel
    scatter: Kernel
    off_axis: OffAxis = field(default_factory=OffAxis)
    clearance: Clearance = field(default_factory=Clearance, kw_only=True)

    @property
    def kernels(self) -> tuple[Kernel, Kernel]:
        return self.primary, self.scatter

    def compute_water_dose(
        self, ssd_mm: np.ndarray, field_mm: np.ndarray, depth_mm: np.ndarray, off_axis_mm: np.ndarray
    ) -> np.ndarray:
        """Return the dose per unit fluence of square fields in a water tank, along a principal axis.

        The arguments broadcast together. `field_mm` is the side at the isocentre; the other distances are physical.
        """
        along_mm = ssd_mm + depth_mm
        slant = np.hypot(along_mm, off_axis_mm) / along_mm
        scale = self.sad_mm / along_mm
        primary, scatter = (
            k.compute_depth_dose(depth_mm * slant)
            * k.compute_profile(off_axis_mm * scale, field_mm)
            * k.compute_profile(0 * field_mm, field_mm)
            for k in self.kernels
        )
        factor = self.off_axis.compute_factor(np.abs(off_axis_mm) * scale, depth_mm * slant)
        return (scale / slant) ** 2 * (factor * primary + scatter)


def load_machine(name_or_path: str) -> Machine:
    """Return the shipped machine or the YAML file `name_or_path`, as `beamzero fit-machine` writes it."""
    return read_machine_file(name_or_path, Machine)
