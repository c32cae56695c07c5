"""Finds the lung tissue of a case that has contours and no image."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.protocols.matching import list_drawn_names
from beamzero.cases.protocols.names import NO_LIMIT, list_substituted_organs, unsided
from beamzero.cases.protocols.structure_roles import get_base_name, get_role, get_target_type

LUNG_DENSITY = 0.26  # of inflated lung, relative to water; about −740 HU
MARGIN_RANKS = {"gtv": 0, "igtv": 0, "ptv": 2}  # by target type; every other target has rank 1
TUMOUR_NAME = re.compile(r"(?i)tumou?r|tumeur|lesion|nodule")
MIN_CONTAINED_FRACTION = 0.5  # of a narrower target, for a wider one to count as its margin


def _is_lung(case: Case, name: str) -> bool:
    """Return whether structure `name` is a lung, a lobe, or a lung less a target. A lung with a margin is not."""
    role, base_name = get_role(case, name), get_base_name(case, name)
    if role == "helper" and re.search("(?i)[pcgi]tv", base_name):
        role = next(iter(list_substituted_organs(base_name)), None)
    return unsided(role) == "lung"


def _get_margin_rank(case: Case, name: str) -> int | None:
    """Return 0 for a gross tumour, 2 for a PTV, 1 for another target, and None if `name` is not a target."""
    role = get_role(case, name)
    if role == "target":
        return MARGIN_RANKS.get(get_target_type(case, name) or case.structures[name].kind or "", 1)
    return 0 if role in (None, NO_LIMIT) and TUMOUR_NAME.search(get_base_name(case, name)) else None


def _list_tumours(case: Case, is_lung: np.ndarray) -> list[str]:
    """Return the targets in the flat mask `is_lung` that contain no narrower target, whose margin they would be."""
    ranks = {name: rank for name in list_drawn_names(case) if (rank := _get_margin_rank(case, name)) is not None}
    names = []
    for name, rank in ranks.items():
        if is_lung[case.structures[name].voxels].any():
            is_inside = case.grid.build_mask(case.structures[name].voxels).reshape(-1)
            narrower = (case.structures[other].voxels for other in ranks if ranks[other] < rank)
            if not any(is_inside[voxels].mean() >= MIN_CONTAINED_FRACTION for voxels in narrower):
                names.append(name)
    return names


def find_unimaged_lung(case: Case, declared_names: Collection[str]) -> tuple[np.ndarray, list[str]]:
    """Return the flat indices of the drawn lungs less any tumour, and a note; none if `case` has an image.

    Structures in `declared_names` have a declared density, and are skipped.
    """
    drawn = {name: structure for name, structure in case.structures.items() if len(structure.voxels)}
    has_image = case.hu is not None or case.density is not None
    lung_names = [name for name in drawn if not has_image and name not in declared_names and _is_lung(case, name)]
    if not lung_names:
        return np.zeros(0, dtype=np.int64), []
    is_lung = (case.grid.build_mask(np.concatenate([drawn[name].voxels for name in lung_names])) & case.body).reshape(
        -1
    )
    tumour_names = _list_tumours(case, is_lung)
    for name in tumour_names:
        is_lung[drawn[name].voxels] = False
    exception = f", except in {', '.join(tumour_names)}" if tumour_names else ""
    note = (
        f"Without a CT, lung is given {LUNG_DENSITY:g} times the density of water: {', '.join(lung_names)}{exception}."
    )
    return np.flatnonzero(is_lung), [note]
