"""A patient as read from disk, before any protocol is applied."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from beamzero.cases.control_points import ClinicBeam
from beamzero.cases.geometry.structure import Grid, Point, Structure

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Position = Literal["HFS", "HFP", "FFS", "FFP"]

# Each position's (offset in degrees, gantry sign, couch sign). On a head-first supine patient, the same beam has
# gantry = offset + gantry sign · gantry and couch = couch sign · couch.
HFS_ANGLE_TRANSFORMS = {"HFS": (0, 1, 1), "HFP": (180, 1, -1), "FFS": (0, -1, 1), "FFP": (180, -1, -1)}


@dataclass(frozen=True)
class SuppliedInfluence:
    """User-supplied influence matrices, which replace the dose engine. Their beams are the candidate beams."""

    gantry_deg: tuple[float, ...]
    couch_deg: tuple[float, ...]
    load: Callable[[int], csr_array]  # beam -> [voxels of the case's grid, beamlets]; must pickle
    beamlets: tuple[int, ...] = ()  # the beamlet count of each beam; if empty, every matrix is loaded to count them


@dataclass(frozen=True)
class PlanDose:
    """A dose for the whole course that the case's RTPLAN prescribes to a target."""

    dose_gy: float
    structure: str | None = None  # the case's name for the target, if the plan says which it is


@dataclass(frozen=True)
class Case:
    """A patient's image and structures on the dose grid. It holds no patient name or ID tag."""

    name: str  # from the file or directory name
    grid: Grid
    structures: dict[str, Structure]  # keyed by the names in the source
    body: np.ndarray  # boolean volume: all that attenuates, so the patient and any bolus, without couch or restraints
    hu: np.ndarray | None = None  # without `hu` or `density` the body is water, but for `density_override`
    density: np.ndarray | None = None  # relative to water, where the source has no CT numbers
    position: Position = "HFS"
    isocentre_mm: Point | None = None  # of the case's RTPLAN
    clinic_angles_deg: tuple[float, ...] = ()  # gantry angles of that plan's static photon beams, if they are coplanar
    plan_doses: tuple[PlanDose, ...] = ()  # the prescriptions of that plan
    plan_fractions: int | None = None  # the fraction count of that plan
    influence: SuppliedInfluence | None = None
    dicom_source: Path | None = None  # the structure set, which DICOM exports take their tags from
    synthetic: bool = False
    anatomy_digest: str | None = None  # of the image, or else the body, as read and before cropping; see `fingerprint`
    notes: tuple[str, ...] = ()  # assumptions to tell the user; they reach reports, so they name no file
    density_override: np.ndarray | None = None  # relative to water, in place of the image's; NaN where there is none
    bolus: np.ndarray | None = None  # boolean volume: the part of `body` that is not the patient
    clinic_dose_gy: np.ndarray | None = None  # of the whole course, from an RTDOSE that came with the case
    clinic_noncoplanar_deg: tuple[tuple[float, float], ...] = ()  # (gantry, couch), if the plan turns the couch
    clinic_machine_name: str | None = None  # TreatmentMachineName, if the plan's photon beams agree on one
    bolus_structures: tuple[str, ...] = ()  # the keys of `structures` that make up `bolus`
    roi_numbers: tuple[tuple[str, int], ...] = ()  # (key of `structures`, its ROINumber in `dicom_source`)
    # Why `plan_doses` is empty although RTPLANs prescribe a dose, such as a sequential boost. No default may fill in.
    plan_ambiguity: str | None = None
    plan_z_range_mm: tuple[float, float] | None = None  # exposed by the plan's jaws at the isocentre, if known
    plan_group_fractions: tuple[int, ...] = ()  # the fraction count of each fraction group that states one
    clinic_beams: tuple[ClinicBeam, ...] = ()  # every treatment beam of the RTPLAN, if the dose of all can be computed
    clinic_unsupported_reason: str | None = None  # why `clinic_beams` is empty although there is an RTPLAN

    @property
    def clinic_beams_deg(self) -> list[tuple[float, float]]:
        """Return the (gantry, couch) angles of the clinic's static photon beams, in IEC 61217 coordinates."""
        return list(self.clinic_noncoplanar_deg) or [(gantry_deg, 0.0) for gantry_deg in self.clinic_angles_deg]

    @property
    def bolus_roi_numbers(self) -> tuple[int, ...]:
        """Return the ROINumber in `dicom_source` of each of `bolus_structures`, or () without a `dicom_source`."""
        numbered = self.roi_numbers if self.dicom_source else ()
        return tuple(number for name, number in numbered if name in self.bolus_structures)
