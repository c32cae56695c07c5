"""Compares a case's RTPLAN, recomputed on the pencil beam, with its RTDOSE. No parameter is fitted to the case.

    python -m beamzero.benchmarks.clinic_plan CASE TARGET [STRUCTURE ...]

The first row uses `generic_6mv`. A plan without a flattening filter gets a second row with an estimate of that beam.
Each further row changes one input of the last of these, to show how much the comparison depends on it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from beamzero.benchmarks.monte_carlo import compute_gamma_pass_rate
from beamzero.cases.control_points import ControlPoints
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.readers import read_case
from beamzero.delivery.control_point_dose import compute_fraction_dose_gy
from beamzero.dose.machine.linac import Linac
from beamzero.dose.machine.model import Machine, OffAxis, load_machine
from beamzero.errors import InputError
from beamzero.fmo.config import FmoConfig

GAMMA_SAMPLE_COUNT = 3000  # voxels, which gives a standard error of under one percentage point
# The off-axis ratio by distance in mm of a TrueBeam's 10 MV FFF beam: 30×30 cm, SSD 900 mm, depth 100 mm. It is from
# the scan 30x30FFFxy.mcc that is published with pymcc (MIT).
FFF_10MV_PROFILE = {20: 0.955, 44: 0.845, 68: 0.738, 92: 0.644, 116: 0.561}


def estimate_fff_machine(machine: Machine, energy_mv: float) -> Machine:
    """Return `machine` with the lateral profile of an unflattened beam of `energy_mv`. Its depth dose is unchanged.

    The angular width of bremsstrahlung is inversely proportional to the energy, so FFF_10MV_PROFILE is stretched.
    """
    stretch = 10 / energy_mv
    radii_mm, ratios = stretch * np.array([0, *FFF_10MV_PROFILE]), np.array([1, *FFF_10MV_PROFILE.values()])

    def build_machine(values: np.ndarray) -> Machine:
        return replace(machine, off_axis=OffAxis(200.0, *values.tolist()))

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        setting = np.array(900.0), np.array(300 * stretch), np.array(100.0)
        profile = build_machine(values).compute_water_dose(*setting, radii_mm)
        return profile / profile[0] - ratios

    return build_machine(least_squares(compute_residuals, np.zeros(2)).x)


def iter_variants(patient: Patient) -> Iterator[tuple[str, Patient, Machine, Linac, list[ControlPoints]]]:
    """Yield the label of each row, and the inputs of its dose. The beams have the monitor units of the whole course."""
    machine, linac, clinic_beams = load_machine("generic_6mv"), Linac(), patient.case.clinic_beams
    beams = [beam.course_control_points for beam in clinic_beams]
    yield machine.name, patient, machine, linac, beams
    if all(beam.is_flattened is False for beam in clinic_beams):
        machine = estimate_fff_machine(machine, clinic_beams[0].energy_mv or linac.output.energy_mv)
        yield "estimated FFF profile", patient, machine, linac, beams
    ideal_mlc = replace(linac.mlc, transmission=0.0, dosimetric_gap_mm=0.0)
    yield "no transmission or leaf gap", patient, machine, replace(linac, mlc=ideal_mlc), beams
    if any(beam.collimator_deg for beam in beams):
        reversed_beams = [replace(beam, collimator_deg=-beam.collimator_deg) for beam in beams]
        yield "collimator reversed", patient, machine, linac, reversed_beams
    water = copy(patient)
    water.density = patient.case.body.astype(np.float32)
    yield "all water", water, machine, linac, beams


def sample_reference(reference_gy: np.ndarray) -> np.ndarray:
    """Return `reference_gy` with zeros but for its maximum and a random sample of the voxels above 10% of that."""
    voxels = np.flatnonzero(reference_gy > 0.1 * reference_gy.max())
    voxels = np.append(np.random.default_rng(0).permutation(voxels)[:GAMMA_SAMPLE_COUNT], reference_gy.argmax())
    sampled_gy = np.zeros_like(reference_gy)
    sampled_gy.flat[voxels] = reference_gy.flat[voxels]
    return sampled_gy


def main(case_path: str, target: str, *structures: str) -> None:
    case, names = read_case(Path(case_path)), (target, *structures)
    if not case.clinic_beams or case.clinic_dose_gy is None:
        raise InputError(case.clinic_unsupported_reason or "the case needs an RTPLAN and its RTDOSE")
    protocol = Protocol(name="comparison", structures={target: StructureRule(role="target", prescription_gy=60)})
    patient, sampled_gy = Patient(case, protocol), sample_reference(case.clinic_dose_gy)

    def compute_means_gy(dose_gy: np.ndarray) -> list[float]:
        return [patient.sample_structure_dose(dose_gy, name).compute_metric("mean") for name in names]

    reference_means_gy = compute_means_gy(case.clinic_dose_gy)
    print("dose", "gamma 3%/3 mm", "at equal target mean", *(f"{name} mean (Gy)" for name in names), sep=" | ")
    print("RTDOSE", "", "", *(f"{gy:.2f}" for gy in reference_means_gy), sep=" | ")
    for label, variant, machine, linac, beams in iter_variants(patient):
        dose_gy = compute_fraction_dose_gy(variant, machine, linac, beams, FmoConfig().full)
        means_gy = compute_means_gy(dose_gy)
        scales = 1, reference_means_gy[0] / means_gy[0]
        rates = (f"{compute_gamma_pass_rate(case.grid, sampled_gy, scale * dose_gy):.1%}" for scale in scales)
        print(label, *rates, *(f"{gy:.2f}" for gy in means_gy), sep=" | ", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
