"""How a machine delivers fluence: its multileaf collimator, its monitor units and its speeds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from beamzero.cases.protocols.field_types import Pair, make_choice_validator, make_unit_validator
from beamzero.dose.machine.machine_file import IN_MM, TOP_LEVEL_KEYS, UNITLESS, MachineSection, read_machine_file
from beamzero.dose.machine.model import Machine

CALIBRATION_FIELD_MM = 100.0
Overtravel = Annotated[float, Field(ge=0, le=300), IN_MM]
PairCount = Annotated[int, Field(ge=1, le=200), UNITLESS]
LeafWidth = Annotated[float, Field(ge=1, le=50), IN_MM]
Leaves = Annotated[tuple[PairCount, LeafWidth], Pair]


@dataclass(frozen=True)
class Mlc(MachineSection):
    """A multileaf collimator whose leaves travel along X. Sizes are in the plane of the isocentre."""

    name: str
    leaves: Annotated[tuple[Leaves, ...], Field(min_length=1, max_length=9)]  # runs of pairs: count and width in mm
    speed_mm_per_s: Annotated[float, Field(ge=5, le=200), make_unit_validator({"mm/s": 1.0, "cm/s": 10.0})]
    least_gap_mm: Annotated[float, Field(ge=0, le=10), IN_MM]  # between the leaves of a pair that moves
    span_mm: Annotated[float, Field(ge=100, le=600), IN_MM]  # between any two leaves of one bank
    transmission: Annotated[float, Field(ge=0, le=0.05), make_unit_validator({"%": 0.01})]
    reach_mm: Annotated[float, Field(ge=50, le=300), IN_MM] = 200.0  # of a leaf's end, to either side of the axis
    # Tracking jaws follow the leaves; y_only ones are fixed.
    jaws: Annotated[Literal["tracking", "fixed", "y_only"], make_choice_validator("tracking", "fixed", "y_only")] = (
        "fixed"
    )
    jaw_overtravel_mm: Annotated[tuple[Overtravel, Overtravel], Pair] = (20.0, 100.0)  # past the axis, X and Y
    most_control_points: Annotated[int, Field(ge=20, le=2000), UNITLESS] = 250  # of one field
    # A rounded leaf end transmits as if it lay half of this further back, so every opening is this much wider.
    dosimetric_gap_mm: Annotated[float, Field(ge=0, le=5), IN_MM] = 1.2

    def __post_init__(self) -> None:
        if not np.allclose(self.boundaries_mm, -self.boundaries_mm[::-1]):
            raise ValueError("the leaves must be symmetric about the axis")

    @property
    def boundaries_mm(self) -> np.ndarray:
        """The boundaries of the leaf pairs along Y, [pairs + 1]."""
        edges_mm = np.cumsum([0.0, *(width_mm for count, width_mm in self.leaves for _ in range(count))])
        return edges_mm - edges_mm[-1] / 2

    @property
    def min_opening_mm(self) -> float:
        """The width that a closed pair still irradiates."""
        return self.least_gap_mm + self.dosimetric_gap_mm

    @property
    def field_limits_mm(self) -> tuple[float, float]:
        """The maximum distance of a sliding window from the axis along X and Y.

        A sweep takes each leaf to the far edge of its field, where it must still be within the span of its X jaw.
        """
        jaw_limit_mm = np.inf if self.jaws == "y_only" else self.jaw_overtravel_mm[0] + self.span_mm
        return min(self.reach_mm, jaw_limit_mm), float(self.boundaries_mm[-1])


MILLENNIUM_120 = Mlc("Millennium 120", ((10, 10.0), (40, 5.0), (10, 10.0)), 25.0, 0.5, 150.0, 0.015, jaws="tracking")


@dataclass(frozen=True)
class Output(MachineSection):
    """The beam's energy and dose rate, and its calibration on the axis of a 10×10 cm field in water."""

    energy_mv: Annotated[float, Field(ge=1, le=50), make_unit_validator({"MV": 1.0})] = 6.0
    mu_per_min: Annotated[float, Field(ge=50, le=3000), make_unit_validator({"MU/min": 1.0})] = 400.0
    gy_per_mu: Annotated[float, Field(ge=0.002, le=0.05), make_unit_validator({"Gy/MU": 1.0, "cGy/MU": 0.01})] = 0.01
    ssd_mm: Annotated[float, Field(ge=400, le=2000), IN_MM] = 1000.0
    depth_mm: Annotated[float, Field(ge=10, le=200), IN_MM] = 15.0
    # An fff beam has no flattening filter. Like the energy, this only says which RTPLANs the beam model suits.
    fluence_mode: Annotated[Literal["standard", "fff"], make_choice_validator("standard", "fff")] = "standard"

    def compute_mu_per_fluence(self, machine: Machine) -> float:
        """Return the monitor units that deliver the dose engine's unit fluence on `machine`."""
        point = (np.array(value) for value in (self.ssd_mm, CALIBRATION_FIELD_MM, self.depth_mm, 0.0))
        return float(machine.compute_water_dose(*point)) / self.gy_per_mu


@dataclass(frozen=True)
class Motion(MachineSection):
    """The speeds of the gantry and the couch. The defaults are typical of a C-arm linac."""

    gantry_deg_per_s: Annotated[float, Field(ge=0.5, le=60), make_unit_validator({"deg/s": 1.0, "rpm": 6.0})] = 6.0
    couch_move_s: Annotated[float, Field(ge=0, le=600), make_unit_validator({"s": 1.0, "min": 60.0})] = 30.0


@dataclass(frozen=True)
class Linac(MachineSection):
    """The sections `mlc`, `output` and `motion` of a machine file, any of which may be left out."""

    allowed_keys = TOP_LEVEL_KEYS

    mlc: Mlc = MILLENNIUM_120
    output: Output = field(default_factory=Output)
    motion: Motion = field(default_factory=Motion)


def load_linac(name_or_path: str) -> Linac:
    """Return the delivery settings of the shipped machine or machine file `name_or_path`."""
    return read_machine_file(name_or_path, Linac)
