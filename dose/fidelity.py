"""The resolution of dose calculation and fluence optimisation."""

from dataclasses import dataclass


@dataclass
class Fidelity:
    """The resolution of one solve. Search uses a coarse one, and every reported plan a fine one."""

    beamlet_mm: float  # in the plane of the isocentre
    voxels: int | None  # how many to sample; None takes every voxel
    ray_mm: float  # spacing of the rays, and of the steps along them, that measure radiological depth
    tolerance: float  # relative distance from the optimal objective at which a solve stops
    leaf_mm: float | None = None  # beamlet size along the patient, if it is not `beamlet_mm`
