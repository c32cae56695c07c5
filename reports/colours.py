"""Assigns each structure a colour of its own, however many structures there are."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib.colors import to_hex, to_rgb

CHANNEL_LEVEL_COUNT = 16
GAMMA, LUMINANCE_WEIGHTS = 2.2, (0.2126, 0.7152, 0.0722)  # of sRGB
LUMINANCE_RANGE = (0.1, 0.45)  # visible on both a white background and a dark CT image
DISTANCE_WEIGHTS = (3, 4, 2)  # of the squared differences in red, green and blue; approximates perceived difference


def extend_colours(colours: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Return `colours`, and for each further one of `names` the colour that is farthest from all before it."""
    candidates = np.indices((CHANNEL_LEVEL_COUNT,) * 3).reshape(3, -1).T / (CHANNEL_LEVEL_COUNT - 1)
    luminance = candidates**GAMMA @ LUMINANCE_WEIGHTS
    candidates = candidates[(LUMINANCE_RANGE[0] <= luminance) & (luminance <= LUMINANCE_RANGE[1])]
    extended, distances = {}, np.full(len(candidates), np.inf)
    for name in dict.fromkeys([*colours, *names]):
        extended[name] = colours.get(name) or to_hex(candidates[distances.argmax()])
        distances = np.minimum(distances, np.square(candidates - to_rgb(extended[name])) @ DISTANCE_WEIGHTS)
    return extended
