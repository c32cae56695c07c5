"""Chooses the couch angles and the gantry ranges of non-coplanar arcs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from beamzero.delivery.arcs.model import ArcDoseModel
from beamzero.delivery.control_point_time import get_couch_sort_key
from beamzero.dose.geometry.frame import to_signed_deg
from beamzero.dose.machine.linac import Linac
from beamzero.fmo.scorer import Setup
from beamzero.fmo.voxels import choose_voxels
from beamzero.planning.arcs import multi_start
from beamzero.planning.arcs.clearance import MAX_GANTRY_DEG, ArcClearance
from beamzero.planning.arcs.geometry import Rotation, build_arcs
from beamzero.planning.config import PlanConfig

COUCH_ANGLES_DEG = (10, 20, 30, 45, 60, 75, 90, 270, 285, 300, 315, 330, 340, 350)
MIN_CANDIDATE_SPAN_DEG = 60.0
SEARCH_VOXELS = 10_000


@torch.inference_mode()
def search_rotations(setup: Setup, linac: Linac, config: PlanConfig, coplanar: Rotation) -> list[Rotation]:
    """Return the rotations of `config` in delivery order: `coplanar`, and then greedily those that lower J most.

    Each candidate is optimised together with the rotations that are already chosen, and `coplanar` is a candidate too.
    """
    candidates, chosen = [coplanar, *_list_candidates(setup, config)], [coplanar]
    max_couch_count = config.constraints.max_couch_angles or config.arc_count
    while len(chosen) < config.arc_count:
        used_deg = {rotation.couch_deg for rotation in chosen}
        legal = [each for each in candidates if len(used_deg | {each.couch_deg}) <= max_couch_count]
        plans = [sorted([*chosen, each], key=lambda rotation: get_couch_sort_key(rotation.couch_deg)) for each in legal]
        chosen = _find_best(setup, linac, config, plans)
    return chosen


def _list_candidates(setup: Setup, config: PlanConfig) -> list[Rotation]:
    """Return a rotation for each clear range at each of COUCH_ANGLES_DEG, within the `arc_range` of `config`."""
    clearance, candidates = ArcClearance(setup, config.constraints), []
    first_deg, last_deg = to_signed_deg(np.array(config.arc_range or (-MAX_GANTRY_DEG, MAX_GANTRY_DEG))).tolist()
    for couch_deg in map(float, COUCH_ANGLES_DEG):
        ranges_deg = clearance.find_ranges_deg((first_deg, last_deg), couch_deg)
        candidates += [Rotation([ends], couch_deg) for ends in ranges_deg if np.ptp(ends) >= MIN_CANDIDATE_SPAN_DEG]
    return candidates


def _find_best(setup: Setup, linac: Linac, config: PlanConfig, plans: Sequence[list[Rotation]]) -> list[Rotation]:
    """Return the one of `plans` whose arcs descend to the lowest J, on the coarse model."""
    voxels = choose_voxels(setup.patient, SEARCH_VOXELS, coplanar=False, importance=setup.importance)
    objective = multi_start.build_objective(setup, voxels)

    def build_model(index: int) -> ArcDoseModel:
        layout = multi_start.build_layout(setup, build_arcs(setup, linac.mlc, config, plans[index]), linac)
        return ArcDoseModel(layout, setup, voxels.voxels, multi_start.COARSENING)

    def build_start(_: int, model: ArcDoseModel) -> np.ndarray:
        return multi_start.list_starts(setup, model, objective, 1)[0]

    return plans[multi_start.find_best_candidate(objective, len(plans), build_model, build_start)[0]]
