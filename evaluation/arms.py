"""The arms of a study: named combinations of a method and planning options."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, is_dataclass
from operator import attrgetter
from typing import Any

from beamzero.configs.loader import build_config, get_option_types
from beamzero.errors import InputError
from beamzero.planning.config import PlanConfig
from beamzero.planning.methods import METHODS, get_method

# These options define J, or the grid and the fidelity at which its weights are tuned.
OBJECTIVE_OPTIONS = (
    "protocol", "prescription", "fractions", "structures", "objective", "weights", "dose_grid_mm", "fmo",
)  # fmt: skip


@dataclass(frozen=True)
class Arm:
    name: str
    method: str
    config: PlanConfig
    description: str = ""  # the method and the options that the user set; empty for an entry of `methods`

    @classmethod
    def from_options(cls, name: str, options: Mapping[str, Any], shared: PlanConfig) -> Arm:
        """Return the arm `name`, whose `options` override those in `shared`.

        Without the option `method`, the method is `name` if there is such a method, and otherwise `auto`.
        """
        if not re.fullmatch(r"[\w-]+", name, re.ASCII):
            raise InputError(f"arms.{name}: name an arm with the letters A to Z, digits, - and _")
        overrides = {key: value for key, value in options.items() if value is not None}
        method = str(overrides.pop("method", name if name in METHODS else "auto"))
        for key in overrides:
            if (option := key.partition(".")[0]) in OBJECTIVE_OPTIONS:
                raise InputError(
                    f"arms.{name}.{key}: {option} changes the objective, which all arms share; "
                    f"set {key}= for the whole study"
                )
        groups = [key for key, value in overrides.items() if isinstance(value, str)]  # `search=puct` sets a section
        inherited = {
            key: attrgetter(key)(shared)
            for key, kind in get_option_types(PlanConfig).items()
            if not is_dataclass(kind) and key.partition(".")[0] not in groups
        }
        try:
            get_method(method)
            config = build_config(PlanConfig, inherited | overrides)
        except InputError as error:
            raise InputError(f"arms.{name}: {error}") from None
        settings = {"method": method} | overrides
        return cls(name, method, config, ", ".join(f"{key}={value}" for key, value in settings.items()))
