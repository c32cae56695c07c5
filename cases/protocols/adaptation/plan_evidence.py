"""Decides which targets the case's RTPLAN can have treated, where it does not name them."""

from __future__ import annotations

import re

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.protocols.matching import list_drawn_names
from beamzero.cases.protocols.name_words import split_words
from beamzero.cases.protocols.structure_roles import get_role, get_target_type

MIN_RELATIVE_DOSE, MIN_COVERED_FRACTION = 0.8, 0.7  # a treated target has 80% of its dose in 70% of its volume
MAX_MEDIAN_DEVIATION = 0.07  # of a target's median dose from its prescription, relative
MAX_UNEXPOSED_FRACTION = 0.15  # of a treated target, beyond the z range of the jaws
MAX_BOOST_GY, MAX_BOOST_FRACTION_GY = 25.0, 3.5  # a course within both is rarely a complete treatment
BOOST_VOLUME = re.compile(r"\b(?:boost|bst|tumou?r ?bed|surgical bed|tumorbett|lumpectomy|seroma|lit tumoral|lecho)\b")


def is_boost_volume(name: str) -> bool:
    """Return whether `name` denotes a boost volume or a tumour bed."""
    return bool(BOOST_VOLUME.search(" ".join(split_words(name))))


def find_exclusion(case: Case, name: str, dose_gy: float) -> str | None:
    """Return a clause that states why the case's plan cannot have given `dose_gy` to structure `name`, or None."""
    voxels = case.structures[name].voxels
    voxels = voxels[case.body.reshape(-1)[voxels]]
    if not len(voxels):
        return None
    if case.clinic_dose_gy is not None:
        doses_gy = case.clinic_dose_gy.reshape(-1)[voxels]
        if (cold_fraction := np.mean(doses_gy < MIN_RELATIVE_DOSE * dose_gy)) > 1 - MIN_COVERED_FRACTION:
            return f"the RTDOSE gives {cold_fraction:.0%} of {name!r} less than {MIN_RELATIVE_DOSE * dose_gy:.3g} Gy"
    elif case.plan_z_range_mm:
        z_mm, (low_mm, high_mm) = case.grid.compute_points_mm(voxels)[:, 2], case.plan_z_range_mm
        if (unexposed_fraction := np.mean((z_mm < low_mm) | (z_mm > high_mm))) > MAX_UNEXPOSED_FRACTION:
            return f"{unexposed_fraction:.0%} of {name!r} lies outside the RTPLAN's fields"
    return None


def has_median_dose(case: Case, name: str, dose_gy: float) -> bool:
    """Return whether the case has an RTDOSE whose median in structure `name` is close to `dose_gy`."""
    if case.clinic_dose_gy is None:
        return False
    median_gy = float(np.median(case.clinic_dose_gy.reshape(-1)[case.structures[name].voxels]))
    return abs(median_gy / dose_gy - 1) <= MAX_MEDIAN_DEVIATION


def find_alternative_targets(case: Case, name: str, dose_gy: float, planned: list[str]) -> list[str]:
    """Return the structures, other than the `planned` targets, for which `dose_gy` can be meant instead of `name`.

    These are the other declared targets if no name states a target type, and the boost volumes if the course is as
    short as a boost. There are none if the case has an RTDOSE, which `find_exclusion` evaluates.
    """
    if case.clinic_dose_gy is not None:
        return []
    is_boost = dose_gy <= MAX_BOOST_GY and dose_gy / (case.plan_fractions or np.inf) <= MAX_BOOST_FRACTION_GY
    is_untyped = not get_target_type(case, name) and case.structures[name].kind != "ptv"
    return [
        other
        for other in list_drawn_names(case)
        if other not in planned
        and (
            (is_untyped and get_role(case, other) == "target" and not get_target_type(case, other))
            or (is_boost and is_boost_volume(other) and not is_boost_volume(name))
        )
    ]
