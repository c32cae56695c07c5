"""Describe a plan's beams in the machine's coordinates (IEC 61217)."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from beamzero.delivery.sequencer import TreatmentField
from beamzero.delivery.traced import TracedBeams
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.pencil import MARGIN_MM
from beamzero.planning.plan import PlanResult


@dataclass(frozen=True)
class Field:
    """One beam of a plan: its angles, its jaws and the fluence between them."""

    gantry_deg: float
    couch_deg: float
    axes: np.ndarray  # see `BeamFrame.collimator_axes`
    jaws_mm: np.ndarray  # [[X1, X2], [Y1, Y2]] around the aperture, in the plane of the isocentre
    # [X, Y] from jaw to jaw: delivered, or else ideal and NaN outside the aperture. Supplied matrices have no layout.
    fluence: np.ndarray | None = None
    parts: Sequence[TreatmentField] = ()  # that deliver it
    edges_mm: Sequence[np.ndarray] = ()  # of the cells of `fluence`, along X and Y

    @property
    def label(self) -> str:
        return f"{self.gantry_deg:g}°/{self.couch_deg:g}°" if self.couch_deg else f"{self.gantry_deg:g}°"


def build_fields(plan: PlanResult) -> list[Field]:
    """Return a `Field` for each beam of `plan`, in the order of `plan.beams`."""
    frames = [plan.task.setup.candidates.frames[beam] for beam in plan.beams]
    if not (frames and plan.task.setup.engine.has_beamlet_grid):
        return [Field(f.gantry_deg, f.couch_deg, f.collimator_axes, _fit_jaws_to_target(plan, f)) for f in frames]
    traced, delivery, fields = TracedBeams(plan.scorer, plan.beams), plan.final.delivery, []
    maps = delivery.beamlet_fluence if delivery else np.where(traced.apertures, traced.to_maps(plan.fluence), np.nan)
    apertures = delivery.apertures if delivery else traced.apertures
    for beam, frame in enumerate(frames):
        x, y = ([indices.min(), indices.max() + 1] for indices in np.nonzero(apertures[beam]))
        jaws_mm = np.array([traced.grid.get_edges_mm(0)[x], traced.grid.get_edges_mm(1)[y]])
        fluence, parts = (
            plan.normalisation * maps[beam, slice(*x), slice(*y)],
            delivery.fields[beam] if delivery else (),
        )
        edges_mm = traced.grid.get_edges_mm(0)[x[0] : x[1] + 1], traced.grid.get_edges_mm(1)[y[0] : y[1] + 1]
        fields.append(
            Field(frame.gantry_deg, frame.couch_deg, frame.collimator_axes, jaws_mm, fluence, parts, edges_mm)
        )
    return fields


def _fit_jaws_to_target(plan: PlanResult, frame: BeamFrame) -> np.ndarray:
    """Return jaws [[X1, X2], [Y1, Y2]] in mm around the targets of `plan`, projected in `frame`, with a margin."""
    sad_mm = plan.task.setup.machine.sad_mm
    beam_view_mm = frame.collimator_axes @ (plan.patient.target_mm - plan.patient.isocentre_mm).T
    projection_mm = beam_view_mm[:2] * sad_mm / (sad_mm - beam_view_mm[2])
    return np.column_stack(
        [np.floor(projection_mm.min(axis=1) - MARGIN_MM), np.ceil(projection_mm.max(axis=1) + MARGIN_MM)]
    )
