"""Planning protocols: the structures, their prescriptions and penalties, and the goals that evaluate a plan."""

from __future__ import annotations

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from beamzero.cases.protocols.field_types import (
    Fraction,
    Gy,
    Listed,
    Mm,
    Names,
    NonNegative,
    Number,
    Pair,
    Percent,
    Positive,
    Section,
    make_choice_validator,
    make_unit_validator,
    validate_choice,
)
from beamzero.cases.protocols.goals import Goal
from beamzero.cases.protocols.radiobiology import NtcpModel
from beamzero.errors import InputError
from beamzero.serialisation import PicklableFunction

MAX_TERMS = 100  # of each kind, in one structure
PENALTY_TYPES = ("underdose", "overdose", "mean", "mean_overdose", "max_dose_volume", "min_dose_volume")
REGISTERED_PENALTIES: dict[str, PicklableFunction] = {}  # user-defined types
Terms = Field(max_length=MAX_TERMS)


def _validate_penalty_type(value: object, info: ValidationInfo) -> object:
    """Validate the penalty type `value`, except in JSON: a checkpoint must load with unregistered penalties."""
    return value if info.mode == "json" else validate_choice(value, "type", (*PENALTY_TYPES, *REGISTERED_PENALTIES))


class Penalty(Section):
    """One term of the `penalty` objective. Its weight multiplies the structure's."""

    type: Annotated[str, BeforeValidator(_validate_penalty_type)]
    dose_gy: Gy = 0.0
    weight: NonNegative = 1.0
    volume_percent: Percent | None = None
    # Overdose only: near a target the limit is its prescription, falling to `dose_gy` at this rate.
    falloff_gy_per_mm: Annotated[float, Field(gt=0), make_unit_validator({"Gy/mm": 1.0, "Gy/cm": 0.1})] | None = None
    # The function of a registered type, stored here so that it is pickled with the protocol for other processes.
    _function: PicklableFunction | None = PrivateAttr(None)

    @property
    def is_built_in(self) -> bool:
        return self.type in PENALTY_TYPES

    @property
    def function(self) -> PicklableFunction:
        if self._function is None:
            raise InputError(f"the protocol's penalty {self.type} needs beamzero.register_penalty, or use protocol=")
        return self._function

    @model_validator(mode="after")
    def _validate_fields(self) -> Penalty:
        self._function = REGISTERED_PENALTIES.get(self.type)
        if (self.is_built_in and self.type.endswith("dose_volume")) != (self.volume_percent is not None):
            raise ValueError("volume_percent goes with, and only with, the dose_volume types")
        if self.falloff_gy_per_mm is not None and self.type != "overdose":
            raise ValueError("falloff_gy_per_mm goes with type overdose only")
        lacks_dose = self.is_built_in and "dose_gy" not in self.model_fields_set
        if self.dose_gy if self.type == "mean" else lacks_dose:
            raise ValueError("every type but mean needs dose_gy, and mean takes none")
        return self


class LinearTerm(Section):
    """One term of the `linear` objective, or a bound on that term if `bound_gy` is set.

    max_mean: α·max + (1−α)·mean, at most the bound. min_mean: −(α·min + (1−α)·mean), the bracket at least
    the bound. ramp: the mean of max(over·(d − dose), under·(dose − d)), at most the bound.
    """

    type: Annotated[str, make_choice_validator("max_mean", "min_mean", "ramp")]
    alpha: Fraction = 0.5
    dose_gy: Gy = 0.0
    slope_over: NonNegative = 1.0
    slope_under: NonNegative = 0.0
    weight: NonNegative = 1.0
    bound_gy: Gy | None = None


class StructureRule(Section):
    """The protocol's settings for one structure. The roles `ring` and `body` are not matched by name."""

    role: Annotated[str, make_choice_validator("target", "organ", "ring", "body")] = "organ"
    aliases: Names = ()
    required: bool = False
    prescription_gy: Annotated[Gy, Field(gt=0)] | None = None  # a target without one takes the case's
    weight: NonNegative = 1.0
    weight_range: Annotated[tuple[Positive, Positive], Pair] | None = None  # training draws log-uniformly from it
    penalties: Annotated[tuple[Penalty, ...], Terms, Listed] = ()
    linear: Annotated[tuple[LinearTerm, ...], Terms, Listed] = ()
    min_dose_gy: Gy | None = None  # bounds on every voxel
    max_dose_gy: Gy | None = None
    goals: Annotated[tuple[Goal, ...], Terms, Listed] = ()
    ntcp: NtcpModel | None = None  # of an organ; some have a shipped one by default
    side: Annotated[str, make_choice_validator("same", "opposite")] | None = (
        None  # of a paired organ, relative to the targets
    )
    # A derived structure is the union (by default, what its own name matches), grown by the margin, less `minus`.
    union: Names = ()
    margin_mm: Mm = 0.0
    minus: Names = ()

    @model_validator(mode="after")
    def _validate_fields(self) -> StructureRule:
        if self.prescription_gy is not None and self.role != "target":
            raise ValueError("prescription_gy goes with role: target only")
        if self.weight_range and self.weight_range[0] > self.weight_range[1]:
            raise ValueError("weight_range must be [low, high]")
        if (self.is_derived or self.side) and not self.is_drawn:
            raise ValueError("side, union, margin_mm and minus go with targets and organs only")
        if self.role != "organ" and (self.ntcp or any(goal.is_biological for goal in self.goals)):
            raise ValueError("ntcp, and goals on NTCP or with alpha_beta_gy, go with organs only")
        return self

    def to_dose_goal(self, goal: Goal) -> Goal:
        """Return the limit on gEUD that is equivalent to `goal` if that is on NTCP, and otherwise `goal`."""
        if goal.parsed.kind != "ntcp":
            return goal
        assert self.ntcp, "adaptation gives a model to each drawn organ with a goal on NTCP"
        limit_gy = self.ntcp.compute_tolerance_gy(goal.limit)
        return goal.replace_limit(
            limit_gy, metric="gEUD", unit=None, a=1 / self.ntcp.n, alpha_beta_gy=self.ntcp.alpha_beta_gy
        )

    @property
    def is_drawn(self) -> bool:
        return self.role in ("target", "organ")

    @property
    def is_derived(self) -> bool:
        return bool(self.union or self.margin_mm or self.minus)

    @property
    def goal_driven(self) -> bool:
        """Whether all penalties of this rule are derived from its goals."""
        return not self.penalties and any(goal.weight is not None for goal in self.goals)


class Protocol(Section):
    """A planning protocol. In explicit penalties, a voxel of overlapping structures belongs to the first listed."""

    name: str
    structures: dict[str, StructureRule]
    source: str = ""  # where its limits come from, for the report
    beams: Annotated[int, Field(ge=1), make_unit_validator({})] = 7
    fractions: Annotated[int, Field(ge=1), make_unit_validator({"fx": 1.0})] = 35
    skin_crop_mm: Annotated[Mm, Field(ge=0)] = 3.0  # targets stop this far under the skin
    # How far fields extend into the air where a target reaches the skin. None is 20 mm for a breast, and otherwise 0.
    skin_flash_mm: Annotated[Mm, Field(ge=0, le=50)] | None = None
    ring_mm: Annotated[Mm, Field(gt=0)] = 20.0
    # With goals alone: the rate at which the dose that normal tissue may get falls with its distance from the targets.
    falloff_percent_per_mm: Annotated[float, Field(gt=0, le=100), make_unit_validator({"%/mm": 1.0})] = 3.0
    smoothing: NonNegative = 0.0  # weight of the squared fluence gradient
    isocentre: Annotated[str, make_choice_validator("plan_or_centroid", "centroid")] = "plan_or_centroid"
    normalise_percent: Percent = 95.0  # the volume of the first target that receives its prescription
    limit_maximum: bool = True  # whether a goal-driven plan gets default limits on its maximum dose
    # Fixed sets of angles, one per number of beams.
    class_solutions_deg: Annotated[tuple[Annotated[tuple[Number, ...], Listed], ...], Listed] = ()
    metal_hu: Annotated[float, make_unit_validator({"HU": 1.0})] = 2800.0
    hu_to_density: tuple[Annotated[tuple[Number, NonNegative], Pair], ...] = (
        (-1000.0, 0.0), (-100.0, 0.93), (0.0, 1.0), (100.0, 1.07), (1000.0, 1.55), (3000.0, 2.6),
    )  # fmt: skip

    @model_validator(mode="after")
    def _validate_fields(self) -> Protocol:
        if not self.get_rules("target"):
            raise ValueError("no structure has role: target")
        if len(self.hu_to_density) < 2 or np.any(np.diff([hu for hu, _ in self.hu_to_density]) <= 0):
            raise ValueError("hu_to_density needs two or more rows with rising CT numbers")
        return self

    def get_rules(self, *roles: str) -> dict[str, StructureRule]:
        """Return the rules that have one of `roles`, by structure name."""
        return {name: rule for name, rule in self.structures.items() if rule.role in roles}

    @property
    def targets(self) -> dict[str, float]:
        """Prescription in Gy by target name."""
        return {n: rule.prescription_gy for n, rule in self.structures.items() if rule.prescription_gy}

    @property
    def has_weighted_goals(self) -> bool:
        """Whether any penalty is derived from a goal, and so tuned."""
        return any(goal.weight for rule in self.structures.values() for goal in rule.goals)

    @property
    def has_registered_penalties(self) -> bool:
        return not all(penalty.is_built_in for rule in self.structures.values() for penalty in rule.penalties)

    def dump_terms(self) -> str:
        """Return, as JSON, all settings that affect a plan with fixed beams."""
        return self.model_dump_json(exclude={"class_solutions_deg"})

    def get_weights(self, overrides: dict[str, float] | None = None) -> dict[str, float]:
        """Return the weight of each structure, with `overrides` validated and applied."""
        for name, weight in (overrides or {}).items():
            if name not in self.structures:
                raise InputError(f"weights: no structure {name!r}; choose from {', '.join(self.structures)}")
            if not 0 <= weight < np.inf:
                raise InputError(f"weights: {name} must be zero or more, not {weight}")
        return {name: rule.weight for name, rule in self.structures.items()} | (overrides or {})

    def draw_weights(self, rng: np.random.Generator) -> dict[str, float]:
        """Sample the structure weights for one training episode, log-uniformly from each `weight_range`."""
        return {
            name: float(np.exp(rng.uniform(*np.log(rule.weight_range)))) if rule.weight_range else rule.weight
            for name, rule in self.structures.items()
        }
