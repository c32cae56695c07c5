"""The steps that readers share once image and structures are on one grid: body, notes, cropping."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.digest import compute_digest
from beamzero.cases.geometry.body import fill_slices, find_bounding_box, find_tissue_outside, segment_body
from beamzero.cases.geometry.resample import AIR_HU, Edges, RasterisedStructure, is_evenly_spaced, to_point
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.cases.protocols.names import get_name_role
from beamzero.cases.protocols.shared_affixes import get_base_names
from beamzero.cases.readers.overrides import Override, apply_overrides, resolve_overrides
from beamzero.errors import InputError

AIR_MARGIN_VOXELS = 3
MIN_NOTED_FRACTION = 0.01


def deduplicate_names(names: list[str], numbers: list[int]) -> list[str]:
    """Return `names`, with the entry of `numbers` appended to each empty or repeated name."""
    counts = Counter(names)
    pairs = zip(names, numbers, strict=True)
    return [name if name and counts[name] == 1 else f"{name or 'unnamed'} (#{n})" for name, n in pairs]


def find_body_contour(structures: dict[str, Structure]) -> str | None:
    """Return the name of the largest of `structures` that is declared or named as the body, or None."""
    base_names = get_base_names(structures)
    names = [name for name, s in structures.items() if len(s.voxels) and get_name_role(base_names[name], s) == "body"]
    return max(names, key=lambda name: structures[name].volume_cc, default=None)


def _build_body(grid: Grid, structures: dict[str, Structure], hu: np.ndarray | None) -> tuple[np.ndarray, list[str]]:
    """Return the boolean body volume from the body contour and the CT `hu`, and notes on how it was derived."""
    name = find_body_contour(structures)
    if name is None and hu is not None:
        body = segment_body(hu, grid.spacing_mm)
        if not body.any():
            raise InputError("there is no body contour, and the CT shows no patient")
        return body, ["There is no body contour: the body was outlined on the CT, without the couch."]
    skins = (key for key, base_name in get_base_names(structures).items() if get_name_role(base_name) == "skin")
    name = name or next((key for key in skins if len(structures[key].voxels)), None)
    if name is None:
        raise InputError("there is neither a CT nor a body contour (BODY or External); add one of them")
    body = fill_slices(grid.build_mask(structures[name].voxels))
    if hu is None:
        return body, [f"There is no CT: tissue inside {name} is taken as water unless a note gives its density."]
    outside = find_tissue_outside(body, hu, grid.spacing_mm)
    if not outside.any():
        return body, []
    outside_cc = np.count_nonzero(outside) * grid.voxel_cc
    return body | outside, [f"The CT shows {outside_cc:.0f} cc of tissue outside {name}: it attenuates and gets dose."]


def _remove_supports(
    grid: Grid, structures: dict[str, Structure], hu: np.ndarray, overrides: Mapping[str, Override]
) -> np.ndarray:
    """Return `hu` with air inside the couch and restraints, which may be as dense as tissue."""
    supports = [structures[name].voxels for name, override in overrides.items() if override.kind == "support"]
    return np.where(grid.build_mask(np.concatenate(supports)), AIR_HU, hu) if supports else hu


def assemble_case(
    name: str,
    grid: Grid,
    rasterised: dict[str, RasterisedStructure],
    hu: np.ndarray | None = None,
    density: np.ndarray | None = None,
    overrides: Mapping[str, Override] | None = None,
) -> Case:
    """Build a case from `rasterised` structures and `hu`, `density` or neither on `grid`, noting each assumption.

    `overrides` says, by the keys of `rasterised`, which structures the source declares to be bolus, to have a density
    of their own, or to be couch or restraints. Bolus and couch are also recognised by name.
    """
    structures = {key: entry.structure for key, entry in rasterised.items()}
    overrides = resolve_overrides(structures, overrides or {})
    image = hu if density is None else (density - 1) * 1000
    body, notes = _build_body(
        grid, structures, None if image is None else _remove_supports(grid, structures, image, overrides)
    )
    beyond = [
        f"{key} ({entry.outside_grid_cc:.1f} of {drawn_cc:.1f} cc)"
        for key, entry in rasterised.items()
        if entry.outside_grid_cc > MIN_NOTED_FRACTION * (drawn_cc := entry.outside_grid_cc + entry.structure.volume_cc)
    ]
    if beyond:
        notes.append(f"What is drawn beyond the image is left out: {', '.join(beyond)}.")
    case = Case(name, grid, structures, body, hu, density, notes=tuple(notes))
    return apply_overrides(replace(case, anatomy_digest=compute_anatomy_digest(case)), overrides)


def compute_anatomy_digest(case: Case) -> str:
    """Return the digest of the image of `case`, or of its body if it has no image."""
    volume = next(volume for volume in (case.hu, case.density, case.body) if volume is not None)
    return compute_digest(np.round(case.grid.spacing_mm, 3), volume)


def append_notes(case: Case, notes: list[str]) -> Case:
    return replace(case, notes=(*case.notes, *notes))


def crop_if_resampled(case: Case, source: Edges) -> Case:
    """Crop the air around `case` if its grid differs from the `source` cells.

    A margin remains, so that skin at the grid's edge still indicates a truncated scan.
    """
    if case.grid.shape == tuple(len(axis) - 1 for axis in source) and all(map(is_evenly_spaced, source)):
        return case
    occupied = case.body.copy()
    for structure in case.structures.values():
        occupied.reshape(-1)[structure.voxels] = True
    box = find_bounding_box(occupied, AIR_MARGIN_VOXELS)
    corner = np.array([axis_slice.start for axis_slice in box])
    origin_mm = to_point(case.grid.origin_mm + corner * case.grid.spacing_mm)
    grid = Grid(occupied[box].shape, case.grid.spacing_mm, origin_mm)
    is_in_box = np.zeros(occupied.size, dtype=bool)
    is_in_box.reshape(occupied.shape)[box] = True

    def convert_indices(voxels: np.ndarray) -> np.ndarray:
        index = tuple(axis - start for axis, start in zip(case.grid.unravel_indices(voxels), corner, strict=True))
        return np.ravel_multi_index(index, grid.shape)

    def crop_structure(structure: Structure) -> Structure:
        region = structure.partial_volumes
        if region:  # a sliver can reach beyond the box of the whole voxels
            region = region.select_entries(is_in_box[region.voxels])
            region = replace(region, voxels=convert_indices(region.voxels))
        return replace(structure, voxels=convert_indices(structure.voxels), partial_volumes=region)

    volumes: dict[str, Any] = {
        name: value[box].copy() for name, value in vars(case).items() if isinstance(value, np.ndarray)
    }
    structures = {name: crop_structure(structure) for name, structure in case.structures.items()}
    return replace(case, grid=grid, structures=structures, **volumes)
