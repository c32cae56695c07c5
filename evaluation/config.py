"""Settings of an evaluation."""

from __future__ import annotations

import re
from dataclasses import dataclass, field, replace
from typing import Any

from beamzero.errors import InputError
from beamzero.evaluation.arms import Arm
from beamzero.planning.config import PlanConfig, get_field_values
from beamzero.planning.methods import LEARNED, get_method

SPHERE_METHODS = ("search", "bayesian", "exchange", "annealing", "column_generation", "equispaced")
DEFAULT_METHODS = ("search", "policy", "annealing", "column_generation", "equispaced")


@dataclass
class EvaluateConfig(PlanConfig):
    cases: str = "synthetic"
    count: int | None = None  # use only the first `count` cases
    out: str = "runs/evaluation"  # empty where nothing is to be written
    # A method may carry a budget of its own, as in annealing@3000. By default: `default_methods`, and
    # the clinic's angles for the cases that have them.
    methods: list[str] = field(default_factory=list)
    # Named arms, each with a `method` and any planning options that leave the objective unchanged.
    arms: dict[str, dict[str, Any]] = field(default_factory=dict)
    reference: str | None = None  # the arm or method that the others are paired with
    # Further checkpoints, by name. Each learned method runs with each of them too, as in policy:NAME.
    compare: dict[str, str] = field(default_factory=dict)
    seeds: int = 1  # runs of each stochastic method
    cache: str | None = None  # by default the directory `cache` in `out`
    allow_seen: bool = False  # evaluate a checkpoint on its own training patients, marked as such
    workers: int | None = None  # processes of one thread each; by default the cores are shared out
    address: str | None = None  # of a Ray cluster to run on

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seeds < 1 or (self.workers is not None and self.workers < 1):
            raise InputError("seeds and workers must be at least 1")
        for label in self.methods:
            method, at, budget = label.partition("@")
            get_method(method)
            if at and not (budget.isdecimal() and int(budget)):
                raise InputError(f"{label}: write a method's own budget as in annealing@3000")
        for name in self.compare:
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise InputError(f"compare.{name}: name a checkpoint with the letters A to Z, digits and . - _")
        arms = self.build_arms(has_clinic_angles=True)
        names = [arm.name for arm in arms]
        if repeated := [name for name in self.arms if names.count(name) > 1]:
            raise InputError(f"{repeated[0]} is in both methods and arms; rename the arm")
        if self.reference is not None and self.reference not in names:
            raise InputError(f"reference must be one of {', '.join(names)}, not {self.reference!r}")
        if self.compare and not any(arm.method in LEARNED for arm in arms):
            raise InputError(f"compare needs a method that uses a checkpoint: {', '.join(LEARNED)}")

    def build_arms(self, has_clinic_angles: bool = False) -> list[Arm]:
        """Return an arm for each entry of `methods` and of `arms`, or for each default method if both are empty."""
        shared, labels, arms = PlanConfig(**get_field_values(self, PlanConfig)), self.methods, []
        if not (labels or self.arms):
            labels = [*self.default_methods, *(["clinic"] if has_clinic_angles else [])]
        for label in dict.fromkeys(labels):
            method, _, budget = label.partition("@")
            arms.append(Arm(label, method, replace(shared, budget=int(budget or self.budget))))
        return arms + [Arm.from_options(name, options, shared) for name, options in self.arms.items()]

    @property
    def uses_cache(self) -> bool:
        return bool(self.cache or self.out)

    @property
    def default_methods(self) -> tuple[str, ...]:
        return DEFAULT_METHODS if self.geometry == "coplanar" else SPHERE_METHODS
