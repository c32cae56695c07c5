"""fluence.npz: each beam's fluence map, delivered and ideal."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from beamzero.planning.plan import PlanResult


def write_fluence(plan: PlanResult, path: Path) -> None:
    """Write the angles and fluence maps of `plan` to `path`, or the beamlet weights if its matrices are supplied."""
    arrays: dict[str, Any] = {"gantry_deg": plan.angles_deg, "couch_deg": plan.couch_deg}
    if collimator_deg := plan.config.static_collimator_deg:
        arrays["collimator_deg"] = collimator_deg
    if not plan.task.setup.engine.has_beamlet_grid:  # its beamlets have no known layout, only an order
        in_aperture = (plan.scorer.influence.build_operator(np.array([plan.beams])).aperture[0] > 0).cpu().numpy()
        arrays |= {
            "weights": plan.normalisation * plan.fluence[0].cpu().numpy()[in_aperture],
            "beam": in_aperture.nonzero()[0],
        }
    for prefix, is_available in (("", plan.final.delivery is not None), ("ideal_", True)):
        if is_available and (maps := plan.fluence_maps(delivered=not prefix)):
            arrays[f"{prefix}mu"] = np.array([fluence_map.mu for fluence_map in maps], dtype=np.float32)
            arrays |= {f"{prefix}x_mm": maps[0].x_mm, f"{prefix}y_mm": maps[0].y_mm}
    np.savez_compressed(path, **arrays)
