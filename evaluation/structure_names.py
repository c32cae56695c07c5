"""Gives each structure one name across a cohort, however the patients' files spell it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from beamzero.cases.protocols.names import get_name_organ, strip_name_formatting
from beamzero.evaluation.doses import StructureDose


def find_common_names(plans: Sequence[Mapping[str, StructureDose]]) -> dict[str, str]:
    """Map each structure name in `plans` to the first spelling of the same structure.

    Organs are matched by their standard identity, and other structures by name, ignoring case and separators. Names
    that match but occur together in one plan denote different structures, and are not merged.
    """
    roles = {name: dose["role"] for doses in plans for name, dose in doses.items()}
    keys = {
        name: (role, (role == "organ" and get_name_organ(name)) or strip_name_formatting(name) or name)
        for name, role in roles.items()
    }
    ambiguous_keys = {key for doses in plans for key, count in Counter(map(keys.get, doses)).items() if count > 1}
    first_names = {key: name for name, key in reversed(keys.items()) if key not in ambiguous_keys}
    return {name: first_names.get(key, name) for name, key in keys.items()}


def rename_goal(label: str, common_names: Mapping[str, str]) -> str:
    """Return the goal `label`, which starts with a structure name, with that name mapped by `common_names`."""
    name = max((name for name in common_names if label.startswith(f"{name} ")), key=len, default="")
    return common_names.get(name, "") + label.removeprefix(name)
