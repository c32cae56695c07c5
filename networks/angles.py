"""Functions of the angle between two directions, which is the network's only geometric input."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

PROXIMITY_RADII_DEG = (7.0, 16.0, 32.0, 60.0, 110.0)  # each is used about a direction and about its opposite
PROXIMITY_COUNT = 2 * len(PROXIMITY_RADII_DEG)
COSINE_EPSILON = 1e-4  # bounds the inverse-distance weights; it corresponds to less than a degree


def compute_cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return the cosines [states, m, n] between the unit vectors `first` [states, m, 3] and `second` [states, n, 3]."""
    with torch.autocast(first.device.type, enabled=False):  # half precision cannot tell 2° from 4°
        return first @ second.mT


def compute_bump(cosines: Tensor, radius_deg: float) -> Tensor:
    """Return a bump function of `cosines` that falls smoothly from 1 at an angle of 0 to 0 at `radius_deg`."""
    edge = math.cos(math.radians(radius_deg))
    return ((cosines - edge) / (1 - edge)).relu().square()


def compute_proximities(cosines: Tensor) -> Iterator[Tensor]:
    """Yield PROXIMITY_COUNT bump functions of `cosines`: those about a direction, then those about its opposite."""
    return (compute_bump(side, radius) for side in (cosines, -cosines) for radius in PROXIMITY_RADII_DEG)


def interpolate_values(values: Tensor, directions: Tensor, query_directions: Tensor) -> Tensor:
    """Interpolate `values` [states, known, n] by inverse distance, and return [states, queries, n].

    `directions` [states, known, 3] is padded with zero vectors, which get no weight. `query_directions` is [states,
    queries, 3].
    """
    distances = 1 + COSINE_EPSILON - compute_cosines(query_directions, directions)
    weights = directions.any(dim=2)[:, None] / distances.square()
    return (weights / weights.sum(dim=2, keepdim=True)) @ values


def average_over_directions(values: Tensor, directions: Tensor) -> Tensor:
    """Average `values` [states, directions, n] to [states, n], ignoring the zero vectors that pad `directions`."""
    is_present = directions.any(dim=2, keepdim=True)
    return (values * is_present).sum(dim=1) / is_present.sum(dim=1)
