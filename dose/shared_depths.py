"""A pencil beam that traces one fan of rays for all views whose sources nearly coincide.

A voxel's radiological depth does not depend on the collimator's angle. It hardly depends on a set-up shift either, as
3 mm turns the rays by under 0.2°. Tracing is most of a view's cost, so such views only project the voxels again.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from beamzero.dose.factored import Blurs, CompiledOperator
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.pencil import PencilBeam
from beamzero.dose.raytrace import BeamView, project_points


class SharedDepthBeam(PencilBeam):
    """The pencil beam on a CPU, for several collimator angles and set-up shifts of one direction at a time."""

    def compute_doses(
        self, frames: Sequence[BeamFrame], maps: np.ndarray, blurs: Blurs, shifts_mm: np.ndarray
    ) -> np.ndarray:
        """Return the summed dose [shifts, voxels] of `frames`, which all take the depths of the first.

        `maps` [frames, across, up] has the cells of `blurs`, which comes from `adapt_to_edges` of this engine's.
        `shifts_mm` [shifts, 3] move the patient, in LPS.
        """
        traced, sad_mm = self._trace_view(frames[0]), float(self._machine.sad_mm)
        fluence = torch.from_numpy(np.asarray(maps, dtype=np.float32).reshape(len(frames), 1, -1))
        cells, gains, _ = (part.numpy() for part in self._allocate_cache(len(frames), torch.device("cpu")))
        slots, aperture = np.arange(len(frames))[:, None], torch.ones_like(fluence)
        doses = np.empty((len(shifts_mm), self._points.shape[1]), dtype=np.float32)
        for dose, shift_mm in zip(doses, shifts_mm.astype(np.float32), strict=True):
            points_mm = self._points + shift_mm[:, None]
            for slot, frame in enumerate(frames):
                across_mm, up_mm, magnification = project_points(frame.view_axes, sad_mm, points_mm)
                view = BeamView(across_mm, up_mm, magnification, traced.depth_mm, traced.fractions)
                self._write_factors(view, cells[slot], gains[slot])
            CompiledOperator(blurs, cells, gains, slots, aperture).compute_dose(fluence).numpy().sum(axis=0, out=dose)
        return doses
