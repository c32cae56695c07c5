"""Sequential halving at the root: how the simulations are shared among the candidate moves."""

from functools import lru_cache

import numpy as np


@lru_cache(maxsize=256)
def compute_visit_schedule(candidates: int, simulations: int) -> tuple[int, ...]:
    """Return, for each simulation, how many visits the root move that it takes must already have.

    The budget is split evenly over ⌈log₂ candidates⌉ phases. A phase visits its survivors in whole rounds,
    one at least, and passes on the better half, two at least. Moves that miss a round never qualify again.
    """
    if candidates == 1:
        return tuple(range(simulations))
    phases = (candidates - 1).bit_length()
    round_sizes: list[int] = []
    survivors = candidates
    while sum(round_sizes) < simulations:
        round_sizes += [survivors] * max(simulations // (phases * survivors), 1)
        survivors = max(survivors // 2, 2)
    return tuple(np.repeat(np.arange(len(round_sizes)), round_sizes)[:simulations].tolist())
