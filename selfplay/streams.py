"""A run's random numbers. Every draw is seeded by a count, so a resumed run needs no generator's state."""

from enum import IntEnum

import numpy as np


class RandomStream(IntEnum):
    """Independent sources of randomness. Renumbering one would change every run, stored ones included."""

    RESERVOIR = 1  # which episode a new one replaces, by how many have been added
    BATCHES = 2  # by step and rank
    TASKS = 3  # the anatomy, weights and number of beams, by task number
    GAMES = 4  # the players' noise, by episode number
    CASE_ORDER = 5  # by epoch
    VARIATIONS = 6  # the objective and number of beams of an anatomy's later tasks, by task number

    def create_generator(self, seed: int, *counts: int) -> np.random.Generator:
        """Return this stream's generator for the run's `seed` and the position `counts`."""
        return np.random.default_rng([seed, self.value, *counts])
