"""Exchange: remove a beam, price all the others against what is left, and solve with the best of them in its place."""

from collections.abc import Iterator
from itertools import islice

import numpy as np

from beamzero.dose.geometry.beams import BeamSet, to_beam_set
from beamzero.planning.attempt import Attempt
from beamzero.planning.selectors.classical import select_start_sets

MIN_TRIAL_COUNT = 3  # of the replacements that are solved each time that a beam is removed
TRIAL_SEPARATION_DEG = 15.0  # between those, as the price changes little between neighbours


def run_exchange(attempt: Attempt) -> BeamSet:
    """Cycle through the best set's beams until the budget of `attempt` is spent or every exchange is solved.

    A repeated removal continues its list of replacements, so a local minimum is searched ever more deeply.
    """
    attempt.score(select_start_sets(attempt))
    generators: dict[BeamSet, Iterator[BeamSet]] = {}
    calls, group_size = 0, max(1, attempt.get_batch_size() // MIN_TRIAL_COUNT)  # beams whose exchanges share a batch
    while attempt.calls > calls:
        calls = attempt.calls
        movable = attempt.rng.permutation([beam for beam in attempt.best() if beam not in attempt.rules.fixed])
        for first in range(0, len(movable), group_size):
            best = attempt.best()
            partial_sets = [to_beam_set({*best} - {beam}) for beam in movable[first : first + group_size]]
            # Each takes one solve for the prices, and one to use them.
            new = [beams for beams in partial_sets if beams not in generators][: attempt.calls_left // 2]
            attempt.score([partial_set for partial_set in new if partial_set])
            generators |= {partial_set: _iterate_replacements(attempt, partial_set) for partial_set in new}
            trial_count = max(MIN_TRIAL_COUNT, attempt.get_batch_size() // len(partial_sets))
            trials = [trial for beams in partial_sets for trial in islice(generators.get(beams, ()), trial_count)]
            attempt.score_within_budget(trials)
    return attempt.best()


def _iterate_replacements(attempt: Attempt, partial_set: BeamSet) -> Iterator[BeamSet]:
    """Yield the unsolved completions of the solved `partial_set` by falling price, the well separated ones first."""
    legal = attempt.rules.next_beams(partial_set)
    ranked = legal[
        np.argsort(-attempt.scorer.compute_prices(partial_set, legal, attempt.config.scaled_prices), kind="stable")
    ]
    yielded = set()
    for separation_deg in (TRIAL_SEPARATION_DEG, 0.0):
        is_available = np.ones(len(attempt.rules.candidates), dtype=bool)
        for beam in ranked:
            beams = to_beam_set((*partial_set, beam))
            if is_available[beam] and beam not in yielded and beams not in attempt.objectives:
                is_available &= attempt.rules.separation_deg[beam] >= separation_deg
                yielded.add(beam)
                yield beams
