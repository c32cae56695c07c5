"""The sources of dose behind one interface that states their capabilities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from beamzero.cases.case import Case
from beamzero.cases.patient import Patient
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.influence import Influence
from beamzero.dose.machine.model import Machine
from beamzero.dose.pencil import PencilBeam
from beamzero.dose.supplied import SuppliedMatrices


@dataclass(frozen=True)
class DoseEngine:
    """A source of dose. Code outside this module asks for a capability, and never which engine it has."""

    build_influence: Callable[..., Influence]  # takes the arguments of `PencilBeam`
    candidates: Candidates | None  # the only beams that it has; None if it traces any direction through the patient
    has_beamlet_grid: bool  # whether beamlets have known positions, which sequencing, shifts and fluence maps need


def get_dose_engine(case: Case) -> DoseEngine:
    """Return the engine over the influence matrices that `case` supplies, or the pencil beam if it has none."""
    if not (supplied := case.influence):
        return DoseEngine(PencilBeam, candidates=None, has_beamlet_grid=True)
    candidates = Candidates(np.array(supplied.gantry_deg) % 360, np.array(supplied.couch_deg), case.position)
    return DoseEngine(_build_supplied_influence, candidates, has_beamlet_grid=False)


def _build_supplied_influence(
    patient: Patient, machine: Machine, frames: Sequence[BeamFrame], voxels: np.ndarray, fidelity: Fidelity,
    device: torch.device, cache_mb: int, **beamlet_layout: object,
) -> Influence:  # fmt: skip
    assert patient.case.influence
    return SuppliedMatrices(patient.case.influence, voxels, device, cache_mb)
