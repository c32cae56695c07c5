"""Checks of a dose that do not depend on the protocol's goals: maxima, conformity, and unrecognised structures."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from beamzero.cases.patient import Patient
from beamzero.cases.protocols.matching import is_recognised
from beamzero.planning.goals.metrics import GoalResult

UNRECOGNISED_DOSE_FRACTION = 0.5  # of the highest prescription
MAX_LISTED_NAMES = 5


@dataclass(frozen=True)
class DoseMaximum:
    """The hottest voxel of a region."""

    dose_gy: float
    percent: float  # of the highest prescription
    position_mm: list[float]  # LPS
    structures: list[str]  # the case's structures that contain it, smallest first

    def describe(self) -> str:
        position = ", ".join(f"{coordinate:z.0f}" for coordinate in self.position_mm)
        inside = f", in {', '.join(self.structures[:MAX_LISTED_NAMES])}" if self.structures else ""
        return f"{self.dose_gy:.1f} Gy ({self.percent:.0f}%) at ({position}) mm{inside}"


@dataclass(frozen=True)
class TargetIndices:
    paddick_conformity: float  # (target volume in the prescription isodose)² / (target volume · isodose volume)
    gradient_index: float | None  # volume of the half-prescription isodose over that of the prescription isodose


@dataclass(frozen=True)
class DoseChecks:
    """The field names are the keys of `checks` in plan.json."""

    maximum: DoseMaximum
    maximum_outside_targets: DoseMaximum | None  # None if the targets fill the body
    integral_dose_gy_l: float  # mean dose times volume of the patient
    targets: dict[str, TargetIndices]  # by the case's names
    unrecognised_gy: dict[str, float]  # D0.03cc of each unrecognised structure that gets over half the prescription

    def describe(self) -> list[str]:
        """Return one line for each maximum, and one for the integral dose."""
        maxima = {"Maximum dose": self.maximum, "Maximum outside the targets": self.maximum_outside_targets}
        lines = [f"{label}: {maximum.describe()}" for label, maximum in maxima.items() if maximum]
        return [*lines, f"Integral dose: {self.integral_dose_gy_l:.3g} Gy·L"]


def check_dose(patient: Patient, dose_gy: np.ndarray) -> DoseChecks:
    """Return the checks of `dose_gy`, a volume on the grid of `patient`."""
    case = patient.case
    tissue = np.flatnonzero(case.body if case.bolus is None else case.body & ~case.bolus)
    outside = tissue[patient.nearest_target_mm[tissue] > 0]
    unrecognised_gy = {
        name: patient.sample_structure_dose(dose_gy, name).compute_metric("D0.03cc")
        for name, structure in case.structures.items()
        if len(structure.voxels) and name not in patient.used and not is_recognised(case, name)
    }
    threshold_gy = UNRECOGNISED_DOSE_FRACTION * max(patient.targets.values())
    return DoseChecks(
        _find_maximum(patient, dose_gy, tissue),
        _find_maximum(patient, dose_gy, outside) if len(outside) else None,
        float(dose_gy.reshape(-1)[tissue].sum(dtype=np.float64)) * patient.grid.voxel_cc / 1000,
        _compute_target_indices(patient, dose_gy),
        {name: gy for name, gy in sorted(unrecognised_gy.items(), key=lambda item: -item[1]) if gy > threshold_gy},
    )


def format_verdict(goals: list[GoalResult], unrecognised_gy: dict[str, float]) -> str:
    """Return a line such as `7 of 10 met, 1 missed, 2 not assessed`.

    Each structure of `unrecognised_gy` counts as one goal that is not assessed, and is named with its dose.
    """
    outcomes = [goal.met for goal in goals] + [None] * len(unrecognised_gy)
    counts = {"missed": outcomes.count(False), "not assessed": outcomes.count(None)}
    parts = [f"{outcomes.count(True)} of {len(outcomes)} met", *(f"{n} {label}" for label, n in counts.items() if n)]
    names = [f"{name} ({dose_gy:.1f} Gy)" for name, dose_gy in unrecognised_gy.items()]
    if len(names) > MAX_LISTED_NAMES:
        names[MAX_LISTED_NAMES:] = [f"{len(names) - MAX_LISTED_NAMES} more"]
    return ", ".join(parts) + (f"; NOT RECOGNISED, so without a limit: {', '.join(names)}" if names else "")


def _find_maximum(patient: Patient, dose_gy: np.ndarray, voxels: np.ndarray) -> DoseMaximum:
    """Return the maximum of the volume `dose_gy` over the flat indices `voxels`."""
    voxel = voxels[dose_gy.reshape(-1)[voxels].argmax()]
    structures = sorted(patient.case.structures.items(), key=lambda item: item[1].volume_cc)
    names = [name for name, structure in structures if voxel in structure.voxels]
    maximum_gy, position_mm = float(dose_gy.flat[voxel]), patient.grid.compute_points_mm(voxel).tolist()
    return DoseMaximum(maximum_gy, 100 * maximum_gy / max(patient.targets.values()), position_mm, names)


def _compute_target_indices(patient: Patient, dose_gy: np.ndarray) -> dict[str, TargetIndices]:
    """Return each target's indices, for its union with the adjacent targets that have at least its prescription.

    Isodose volume that is nearer to a target that is not adjacent belongs to that target, so that each lesion of a
    multi-lesion plan has indices of its own.
    """
    body = patient.sample_dose(dose_gy)
    body = body.select_points(body.dose_gy >= min(patient.targets.values()) / 2)
    indices = {}
    for name, prescription_gy in patient.targets.items():
        scope = patient.get_isodose_scope(name)
        isodose_cc, half_cc = (scope.select_points(body).compute_volume_cc(prescription_gy / n) for n in (1, 2))
        target = patient.sample_region_dose(dose_gy, scope.target)
        covered_cc = target.compute_volume_cc(prescription_gy)
        isodose_cc = max(isodose_cc, covered_cc)  # the two are sampled at different points
        indices[patient.matched[name]] = (
            TargetIndices(covered_cc**2 / (target.volume_cc * isodose_cc), half_cc / isodose_cc)
            if isodose_cc
            else TargetIndices(0.0, None)
        )
    return indices
