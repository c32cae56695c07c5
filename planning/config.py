"""Settings of a planning problem and of the methods that solve it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from beamzero.cases.options import Options, check_dose_grid_mm
from beamzero.dose.geometry.candidates import MAX_CANDIDATES
from beamzero.dose.geometry.constraints import Constraints
from beamzero.dose.geometry.frame import to_signed_deg
from beamzero.errors import InputError
from beamzero.fmo.config import FAMILIES, FmoConfig
from beamzero.mcts.config import TreeConfig

MAX_FINALISTS = 8
SHIFT_MM, MAX_SHIFT_MM = 3.0, 30.0  # the default and the maximum set-up shift
GEOMETRIES = ("coplanar", "noncoplanar")
DEFAULT_ARC_COUNTS = {"imrt": 0, "vmat": 2, "hybrid": 1}  # by technique
MAX_ARC_COUNT, HYBRID_BEAM_COUNT = 6, 4


def get_field_values(config: object, schema: type) -> dict[str, Any]:
    """Return the values that `config` has for the fields of the dataclass `schema`, by name."""
    return {setting.name: getattr(config, setting.name) for setting in fields(schema)}


@dataclass
class ProblemConfig(Options):
    """The settings that define the optimisation problem, in planning and in training."""

    machine: str = "generic_6mv"
    objective: str = "penalty"
    geometry: str = "coplanar"  # noncoplanar also offers the directions that the couch can turn to
    candidates: int = 180  # evenly spaced gantry angles
    constraints: Constraints = field(default_factory=Constraints)
    fmo: FmoConfig = field(default_factory=FmoConfig)
    search: TreeConfig = field(default_factory=lambda: TreeConfig(simulations=12, considered=4, value_scale=0.5))
    seed: int = 0

    def __post_init__(self) -> None:
        if self.objective not in FAMILIES:
            raise InputError(f"objective must be one of {', '.join(FAMILIES)}, not {self.objective!r}")
        if self.geometry not in GEOMETRIES:
            raise InputError(f"geometry must be {' or '.join(GEOMETRIES)}, not {self.geometry!r}")
        if not 1 <= self.candidates <= MAX_CANDIDATES:
            raise InputError(f"candidates must be 1 to {MAX_CANDIDATES}, not {self.candidates}")
        if self.seed < 0:
            raise InputError(f"seed must not be negative, but is {self.seed}")


@dataclass
class AnnealingConfig:
    """The settings of simulated annealing."""

    # Also for local and gradient search: column_generation, equispaced, or the best of those and the class solution.
    start: str = "best"
    temperature: float = 0.003  # in log J, at the start of 128 calls; longer runs start hotter, and all cool tenfold
    step_deg: float = 12.0  # of a local move, at the start; it falls to `final_step_deg`
    final_step_deg: float = 4.0
    jump_chance: float = 0.1  # probability of a move to the opposed or a random direction

    def __post_init__(self) -> None:
        if self.start not in ("best", "equispaced", "column_generation"):
            raise InputError("annealing.start must be best, equispaced or column_generation")
        if min(self.temperature, self.step_deg, self.final_step_deg) <= 0:
            raise InputError("annealing: the temperature and the steps must be positive")


@dataclass
class PlanConfig(ProblemConfig):
    """The settings of one plan: the problem, the search budget and the final dose."""

    beams: int | None = None  # by default the protocol's, or HYBRID_BEAM_COUNT for a hybrid
    weights: dict[str, float] = field(default_factory=dict)  # in place of the protocol's
    checkpoint: str | None = None  # by default the shipped one
    budget: int = 128  # search-fidelity solves
    finalists: int = MAX_FINALISTS  # re-scored at full fidelity
    scaled_prices: bool = False  # whether column generation divides prices by the weighted column norms
    sequence: bool = True  # false shows the dose of ideal fluence in place of the dose that the leaves deliver
    dose_grid_mm: float | None = None  # by default a spacing that suits the smallest planned target
    allow_beam_mismatch: bool = False  # whether clinic_plan computes beams of another energy or fluence mode
    annealing: AnnealingConfig = field(default_factory=AnnealingConfig)
    technique: str = "imrt"  # static beams with sliding windows; vmat is modulated arcs, and hybrid is both
    arcs: int | None = None  # rotations of the gantry; by default from DEFAULT_ARC_COUNTS
    arc_range: list[float] | None = None  # the first and the last gantry angle, clockwise; by default from the target
    collimator: Any = None  # in degrees: one angle for all beams, or a list with one for each arc

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dose_grid_mm(self.dose_grid_mm)
        if self.budget < 1:
            raise InputError("budget must be at least 1")
        if not 1 <= self.finalists <= MAX_FINALISTS:
            raise InputError(f"finalists must be 1 to {MAX_FINALISTS}")
        self._check_technique()

    @property
    def arc_count(self) -> int:
        """The number of rotations of the gantry."""
        return DEFAULT_ARC_COUNTS[self.technique] and (self.arcs or DEFAULT_ARC_COUNTS[self.technique])

    @property
    def static_collimator_deg(self) -> float:
        """The collimator angle of all static beams."""
        return float(self.collimator) % 360 if _is_angle(self.collimator) else 0.0

    def _check_technique(self) -> None:
        if self.technique not in DEFAULT_ARC_COUNTS:
            raise InputError(f"technique must be one of {', '.join(DEFAULT_ARC_COUNTS)}, not {self.technique!r}")
        if self.arcs is not None and not (isinstance(self.arcs, Integral) and 1 <= self.arcs <= MAX_ARC_COUNT):
            raise InputError(f"arcs must be a whole number from 1 to {MAX_ARC_COUNT}, not {self.arcs}")
        if not (self.collimator is None or _is_angle(self.collimator) or _has_angles(self.collimator, self.arc_count)):
            per_arc = f"or a list of {self.arc_count}, one for each arc" if self.arc_count else "for all static beams"
            raise InputError(f"collimator must be one finite angle in degrees, {per_arc}, not {self.collimator!r}")
        if self.arc_range is not None and not (
            _has_angles(self.arc_range, 2) and np.diff(to_signed_deg(np.array(self.arc_range))) > 0
        ):
            raise InputError(
                f"arc_range must be the first and the last gantry angle of a clockwise rotation that does not reach "
                f"180°, as in [181,179] or [300,170], not {self.arc_range!r}"
            )
        if not self.arc_count:
            return
        unsupported = {
            "objective=linear": self.objective == "linear",
            "sequence=false": not self.sequence,
            "constraints.fixed": self.technique == "vmat" and len(self.constraints.fixed) > 0,
            "fmo=cuda": self.technique == "hybrid" and self.fmo.device == "cuda",
            f"fmo.solver={self.fmo.solver}": self.technique == "hybrid" and self.fmo.solver != "auto",
        }
        if option := next((option for option, is_set in unsupported.items() if is_set), None):
            raise InputError(f"technique={self.technique} does not support {option}; omit one of the two options")


def _is_angle(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _has_angles(values: Any, count: int) -> bool:
    """Return whether `values` is a non-empty sequence of `count` finite numbers."""
    return isinstance(values, Sequence | np.ndarray) and 0 < len(values) == count and all(map(_is_angle, values))


def check_shift(shift_mm: float) -> None:
    """Raise `InputError` unless `shift_mm` is between 0 and MAX_SHIFT_MM."""
    if not 0 <= shift_mm <= MAX_SHIFT_MM:
        raise InputError(f"shift_mm must be 0 to {MAX_SHIFT_MM:g}, not {shift_mm:g}")
