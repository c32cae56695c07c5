"""Applies bolus and density overrides, which replace the densities of the image."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.geometry.body import SKIN_HU, close_gaps, dilate_mask, fill_slices
from beamzero.cases.geometry.structure import Structure
from beamzero.cases.protocols.name_words import split_words
from beamzero.cases.protocols.organ_names import remove_filler
from beamzero.cases.protocols.shared_affixes import get_base_names
from beamzero.cases.readers.lungs import LUNG_DENSITY, find_unimaged_lung
from beamzero.errors import InputError

AIR_DENSITY = 0.01
MAX_DENSITY = 25.0  # gold is 19 times as dense as water
# Bolus_5mm and "1cm bolus" are bolus; PTV_bolus, Body+Bolus and "no bolus" only mention one.
BOLUS_NAME = re.compile(r"(?i)[\W\d_z]*([cm]m[\W_]*)?bolus(?!.*([pcg]tv|body|external|ring|opt))")
SUPPORT_NAME = re.compile(r"(?i)couch|table_?top|(?<![a-z])(table|rails?|tisch|head[ _]?rest|base[ _]?plate)(?![a-z])")
ANATOMY_NAME = re.compile(r"(?i)body|external|patient|outline|[pcg]tv|without|minus|(?<![a-z])(no|wo)[ _]?couch")


@dataclass(frozen=True)
class Override:
    """A structure's material, as a density relative to water.

    A `material` has that density throughout, inside the body or outside it. A `bolus` has it only where it does
    not overlap the patient. A `support` (couch, rails, restraints) never attenuates, whatever its density.
    """

    density: float = 1.0
    kind: Literal["material", "bolus", "support"] = "material"


def is_bolus_name(name: str, base_names: Mapping[str, str]) -> bool:
    """Return whether `name` denotes a bolus, ignoring filler words and the shared affix that `base_names` removes."""
    return bool(BOLUS_NAME.match(name) or BOLUS_NAME.match(" ".join(remove_filler(split_words(base_names[name])))))


def resolve_overrides(structures: dict[str, Structure], declared: Mapping[str, Override]) -> dict[str, Override]:
    """Return the `declared` overrides of the non-empty `structures`, and the bolus and supports that names imply."""
    overrides, base_names = {}, get_base_names(structures)
    for name, structure in structures.items():
        override = declared.get(name)
        if structure.kind is None and (override is None or override.kind == "material"):
            if is_bolus_name(name, base_names):
                override = replace(override or Override(), kind="bolus")
            elif SUPPORT_NAME.search(base_names[name]) and not ANATOMY_NAME.search(base_names[name]):
                override = Override(kind="support")
        if override and len(structure.voxels):
            if override.kind != "support" and not 0 <= override.density <= MAX_DENSITY:
                raise InputError(f"{name} has a density of {override.density:g} times water's; correct or remove it")
            overrides[name] = override
    return overrides


def _compute_patient_mask(case: Case) -> np.ndarray:
    """Return `case.body` without external air: some planning systems draw the body contour around the bolus."""
    hu = case.hu if case.density is None else (case.density - 1) * 1000
    return case.body if hu is None else fill_slices(case.body & (hu > SKIN_HU))


def _attach_bolus(bolus: np.ndarray, patient: np.ndarray) -> np.ndarray:
    """Return the mask `bolus` outside the mask `patient`, plus the partial-volume voxels in the gap between the two."""
    gap = close_gaps(bolus | patient, (1, 1)) & dilate_mask(bolus, (1, 1)) & dilate_mask(patient, (1, 1))
    return (bolus | gap) & ~patient


def apply_overrides(case: Case, overrides: Mapping[str, Override]) -> Case:
    """Return `case` with the densities of `overrides`, and its body extended to include those structures.

    Where two structures overlap, the smaller one takes precedence.

    A case without an image also gets LUNG_DENSITY in its drawn lungs, wherever `overrides` state no density.
    """
    lung, lung_notes = find_unimaged_lung(case, declared_names=overrides)
    if not overrides and not len(lung):
        return case
    density = np.full(case.grid.shape, np.nan, dtype=np.float32)
    density.reshape(-1)[lung] = LUNG_DENSITY
    bolus = np.zeros(case.grid.shape, dtype=bool)
    names_by_kind: dict[str, list[str]] = {"material": [], "bolus": [], "support": []}
    for name in sorted(overrides, key=lambda name: -case.structures[name].volume_cc):
        override = overrides[name]
        if override.kind == "support":
            names_by_kind["support"].append(name)
            continue
        region = case.grid.build_mask(case.structures[name].voxels)
        if override.kind == "bolus":
            region = _attach_bolus(region, _compute_patient_mask(case))
            bolus |= region
        density[region] = override.density
        names_by_kind[override.kind].append(f"{name} ({override.density:.3g})")
    note_prefixes = {
        "material": "Density overrides are applied, relative to water",
        "bolus": "Bolus lies in every beam, with a density relative to water",
        "support": "Couch and restraints do not attenuate",
    }
    notes = [f"{note_prefixes[kind]}: {', '.join(names)}." for kind, names in names_by_kind.items() if names]
    case = replace(case, notes=(*case.notes, *lung_notes, *notes))
    if np.isnan(density).all():
        return case
    body = case.body | (density > AIR_DENSITY)
    density[~body] = np.nan
    bolus &= density > AIR_DENSITY
    case = replace(case, body=body, density_override=density)
    if not bolus.any():
        return case
    names = [name for name, override in overrides.items() if override.kind == "bolus"]
    return replace(case, bolus=bolus, bolus_structures=tuple(names))
