"""A plan's fluence as a treatment machine sees it, in the collimator's frame (IEC 61217)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from beamzero.delivery.traced import TracedBeams
from beamzero.dose.geometry.beams import BeamSet
from beamzero.dose.machine.linac import Output
from beamzero.fmo.scorer import Scorer
from beamzero.planning.final_dose import FinalDose


@dataclass(frozen=True)
class FluenceMap:
    """One beam's normalised fluence, as the monitor units of an open field that would give it in one fraction."""

    mu: np.ndarray  # [X, Y]
    x_mm: np.ndarray  # the edges of its cells in the plane of the isocentre, [X + 1]
    y_mm: np.ndarray


def compute_fluence_maps(
    scorer: Scorer, beams: BeamSet, final: FinalDose, output: Output, delivered: bool
) -> list[FluenceMap]:
    """Return the fluence map of each of `beams`: the sequenced one if `delivered` and available, else the ideal one.

    The list is empty for supplied matrices, which have no beamlet grid.
    """
    setup = scorer.setup
    if not (beams and setup.engine.has_beamlet_grid):
        return []
    mu_per_fluence = output.compute_mu_per_fluence(setup.machine) / setup.patient.protocol.fractions
    if delivered and final.delivery:
        maps, cells = final.normalisation * final.delivery.fluence, final.delivery.sequencer
        return [FluenceMap(mu_per_fluence * fluence, cells.x_mm, cells.y_mm) for fluence in maps]
    traced = TracedBeams(scorer, beams)
    maps = final.ideal_normalisation * traced.to_maps(final.ideal.fluence)
    return [
        FluenceMap(mu_per_fluence * fluence, traced.grid.get_edges_mm(0), traced.grid.get_edges_mm(1))
        for fluence in maps
    ]
