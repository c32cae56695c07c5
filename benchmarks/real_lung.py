"""Compares the dose of open fields on a real patient with Monte Carlo. No parameter is fitted to this patient.

    python -m beamzero.benchmarks.real_lung .peers/ompmc/bin/python WORK_DIR CASE TARGET

The beams come from the front and are aimed at the target's centre. The engine uses the machine fitted to the Monte
Carlo beam in water, and both doses are absolute: each is 1 Gy at the reference point in water.
"""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import uniform_filter

from beamzero.benchmarks import slabs
from beamzero.benchmarks.monte_carlo import SAD_MM, MonteCarlo, compute_gamma_pass_rate
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol import Protocol, StructureRule
from beamzero.cases.readers import read_case
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.machine.fit import REFERENCE_FIELD_MM
from beamzero.dose.machine.model import Machine
from beamzero.dose.pencil import PencilBeam
from beamzero.fmo.config import FmoConfig

HISTORIES = {30.0: 300_000, 100.0: 2_000_000}  # by the field's side in mm


def simulate_field(peer: MonteCarlo, patient: Patient, field_mm: float) -> np.ndarray:
    """Return the Monte Carlo dose on the grid of `patient` of a square field of side `field_mm`.

    The dose is for one photon per mm² at the isocentre, and is zero in air.
    """
    grid, box = patient.grid, patient.find_bounding_box(patient.voxels, 0)
    x_mm, y_mm, z_mm = (
        start + spacing * (np.arange(count + 1)[part.start : part.stop + 1] - 0.5)
        for start, spacing, count, part in zip(
            grid.origin_mm - patient.isocentre_mm, grid.spacing_mm, grid.shape, box, strict=True
        )
    )
    ssd_mm, density, dose = SAD_MM + y_mm[0], patient.density[box].swapaxes(1, 2), np.zeros(grid.shape)
    name, edges_mm = f"{patient.case.name}-{field_mm:g}", (x_mm, z_mm, y_mm - y_mm[0])
    box_dose = peer.simulate_dose(name, edges_mm, density, ssd_mm, field_mm * ssd_mm / SAD_MM, HISTORIES[field_mm])
    dose[box] = box_dose.swapaxes(1, 2)
    return dose * field_mm**2


def compute_field(machine: Machine, patient: Patient, field_mm: float) -> np.ndarray:
    """Return the pencil-beam dose of `machine` on the grid of `patient`, for a square field of side `field_mm`."""
    fidelity, cpu, dose = FmoConfig().full, torch.device("cpu"), np.zeros(patient.grid.shape)
    engine = PencilBeam(patient, machine, [BeamFrame(0)], patient.voxels, fidelity, cpu, 1, (field_mm, field_mm))
    operator = engine.build_operator(np.array([[0]]))
    dose.reshape(-1)[patient.voxels] = operator.compute_dose(operator.aperture)[0].numpy()
    return dose


def smooth_dose(dose: np.ndarray, scored: np.ndarray) -> np.ndarray:
    """Return the moving 2×2×2 mean of `dose` over the voxels in the mask `scored`, to lower Monte Carlo noise."""
    return scored * uniform_filter(dose * scored, 2) / np.maximum(uniform_filter(scored.astype(float), 2), 0.1)


def main(peer_python: str, work: str, case: str, target: str) -> None:
    peer = MonteCarlo(Path(peer_python), Path(work))
    protocol = Protocol(name="open field", structures={target: StructureRule(role="target", prescription_gy=60)})
    patient, water = Patient(read_case(Path(case)), protocol), slabs.simulate_slabs(peer, slabs.WATER)
    machine, calibration = slabs.fit_water_machine(water), slabs.get_axis_dose(water, REFERENCE_FIELD_MM)
    for field_mm in HISTORIES:
        reference = simulate_field(peer, patient, field_mm) / calibration
        dose = compute_field(machine, patient, field_mm)
        print(f"{field_mm:g} mm field: {compute_gamma_pass_rate(patient.grid, reference, dose):.1%} pass gamma 3%/3 mm")
        smooth = (smooth_dose(volume, reference > 0) for volume in (reference, dose))
        print(f"  with both averaged over 2×2×2 voxels: {compute_gamma_pass_rate(patient.grid, *smooth):.1%}")
        irradiated = reference > 0.1 * reference.max()
        for name, part in (("under", patient.density < 0.5), ("over", patient.density >= 0.5)):
            error = dose[irradiated & part].sum() / reference[irradiated & part].sum() - 1
            print(f"  mean dose at densities {name} 0.5: {error:+.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
