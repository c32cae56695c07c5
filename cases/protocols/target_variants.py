"""Distinguishes a target's evaluation, cropped and expanded copies from independent targets."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import dist

import numpy as np

from beamzero.cases.geometry.structure import Structure
from beamzero.cases.protocols.name_dose import MIN_UNITLESS_GY, SAME_DOSE_GY, parse_name_dose_gy, remove_skin_crop
from beamzero.cases.protocols.name_words import normalise_name, split_words
from beamzero.cases.protocols.names import VARIANT_WORD, find_target_type, get_name_role

MARGIN = re.compile(r"\d+(?:[.,]\d+)?[ _]?[mc]m|\+ ?\d\d?(?:[.,]\d)?(?![\d.,]| ?c?gy|[ _]?[mc]m)")
MIN_COVERED_FRACTION = 0.9
MIN_COPY_FRACTION = 0.5
MAX_CENTROID_DISTANCE_MM = 10.0  # between a target and a shell around it


def find_parent_name(name: str) -> str | None:
    """Return the normalised name of the target of which `name` can be a variant, or None if it cannot be one.

    The variants are PTV_Eval, PTV_crop, a margin such as PTV_70_3mm, and TG-263's skin crop PTV-05 and segmented PTV!.
    """
    text = normalise_name(name)
    parent = MARGIN.sub(" ", VARIANT_WORD.sub(" ", remove_skin_crop(text))).replace("!", "")
    return parent if parent != text and get_name_role(parent) == "target" else None


def _get_identifying_words(name: str) -> list[str]:
    """Return the sorted words of `name` without its dose."""
    words = (word for word in split_words(name) if word not in ("c", "gy", "cgy"))
    return sorted(word for word in words if not (word.isdigit() and int(word) >= MIN_UNITLESS_GY))


def _compute_fraction_within(structure: Structure, others: list[Structure]) -> float:
    return float(np.isin(structure.voxels, np.concatenate([other.voxels for other in others])).mean())


def is_redundant_variant(name: str, structures: Mapping[str, Structure], base_names: Mapping[str, str]) -> bool:
    """Return whether the variant `name` is empty, or only repeats targets of its type in `structures`."""
    variant, parent_name = structures[name], find_parent_name(base_names[name]) or ""
    if variant.centroid_mm is None:
        return True
    dose_gy, covering = parse_name_dose_gy(parent_name) or 0.0, []
    for other_name, other in structures.items():
        base_name = base_names[other_name]
        if other.centroid_mm is None or get_name_role(base_name, other) != "target" or find_parent_name(base_name):
            continue
        if (find_target_type(base_name) or other.kind) != find_target_type(parent_name):
            continue
        other_dose_gy = parse_name_dose_gy(base_name) or 0.0
        has_same_dose = bool(dose_gy) and abs(dose_gy - other_dose_gy) < SAME_DOSE_GY
        has_same_words = _get_identifying_words(base_name) == _get_identifying_words(parent_name)
        overlap = _compute_fraction_within(other, [variant])
        is_nested = max(overlap, _compute_fraction_within(variant, [other])) >= MIN_COVERED_FRACTION
        is_concentric = is_nested or dist(variant.centroid_mm, other.centroid_mm) < MAX_CENTROID_DISTANCE_MM
        if (has_same_dose and is_nested) or (has_same_words and is_concentric and (has_same_dose or not dose_gy)):
            return True
        if overlap >= MIN_COPY_FRACTION and dose_gy < other_dose_gy + SAME_DOSE_GY:
            covering.append(other)
    return bool(covering) and _compute_fraction_within(variant, covering) >= MIN_COVERED_FRACTION
