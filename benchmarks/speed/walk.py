"""Builds the tasks and the beam sets on which solves are timed."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from beamzero.cases.cohort import load_case
from beamzero.dose.geometry.beams import BeamRules, BeamSet, to_beam_set
from beamzero.fmo.scorer import Setup
from beamzero.planning.config import PlanConfig
from beamzero.planning.task import PlanningInputs, Task

SIBLINGS = 8


def load_default_task(case: str, geometry: str = "coplanar") -> Task:
    """Return the task of the case source `case` in `geometry`, with default options."""
    config = PlanConfig(geometry=geometry)
    return PlanningInputs.from_case(load_case(case), config).build_task(config)


def replace_tolerance(setup: Setup, tolerance: float) -> Setup:
    """Return a copy of `setup` with `tolerance` at both fidelities."""
    search, full = (replace(fidelity, tolerance=tolerance) for fidelity in (setup.config.search, setup.config.full))
    return replace(setup, config=replace(setup.config, search=search, full=full))


def sample_search_batches(rules: BeamRules, count: int) -> list[list[BeamSet]]:
    """Return `count` distinct beam sets that `rules` allow, in batches like those of a search.

    The sets of a batch differ in one beam, and successive batches follow a random walk.
    """
    rng, current = np.random.default_rng(0), rules.equispaced()
    batches: list[list[BeamSet]] = []
    seen: set[BeamSet] = set()
    while len(seen) < count:
        rest = list(current)
        moved = rest.pop(rng.integers(len(rest)))
        options = rules.next_beams(rest)
        near = options[np.argsort(rules.separation_deg[moved, options])[: 3 * SIBLINGS]]
        siblings = [beams for beam in rng.permutation(near) if (beams := to_beam_set((*rest, beam))) not in seen]
        if batch := siblings[: min(SIBLINGS, count - len(seen))]:
            batches.append(batch)
            seen.update(batch)
            current = batch[0]
    return batches
