"""Simulates Monte Carlo dose in slabs of low density, and fits `Transport` to some of them.

    python -m beamzero.benchmarks.slabs .peers/ompmc/bin/python WORK_DIR tests/dose/monte_carlo

It writes the table of doses and a machine fitted to the Monte Carlo beam in water, and prints the `Transport`
that best suits that machine, the shipped one, and flat_6mv.yaml in the same directory.

One thin pencil is simulated for each phantom. As the slabs have no lateral structure, a field's dose at a point is the
pencil's dose summed over the field's extent at that depth, times the inverse square.
"""

from __future__ import annotations

import csv
import sys
from collections.abc import Callable
from dataclasses import asdict, astuple
from functools import partial
from pathlib import Path

import numpy as np
import yaml
from scipy.interpolate import CubicSpline
from scipy.optimize import least_squares

from beamzero.benchmarks.monte_carlo import SAD_MM, MonteCarlo
from beamzero.dose.low_density import (
    DENSITY_STEP,
    Transport,
    compute_divergence,
    compute_patient_scatter,
    compute_step_matrices,
)
from beamzero.dose.machine.fit import REFERENCE_DEPTH_MM, REFERENCE_FIELD_MM, fit_machine
from beamzero.dose.machine.model import Machine, load_machine
from beamzero.dose.machine.scans import Scan

Slabs = tuple[tuple[float, float, float], ...]  # (start depth in mm, end depth in mm, density); the rest is water
# Maps a field's side and an off-axis offset, both in mm at the isocentre, to the dose at DEPTHS_MM.
FieldDose = Callable[[float, float], np.ndarray]

WATER: Slabs = ()
FITTED: tuple[Slabs, ...] = (
    ((50, 150, 0.25),), ((30, 110, 0.15),), ((60, 180, 0.4),), ((30, 60, 0.2), (90, 160, 0.3)),
    ((40, 140, 0.6),), ((40, 60, 0),), ((20, 100, 0.2),), ((70, 130, 0.3),), ((40, 190, 0.35),),
    ((80, 200, 0.15),), ((35, 75, 0.4),), ((40, 90, 0.25), (120, 170, 0.25)),
)  # fmt: skip
HELD_OUT: tuple[Slabs, ...] = (
    ((25, 85, 0.18),), ((60, 160, 0.15),), ((45, 175, 0.28),), ((90, 140, 0.4),), ((30, 80, 0.22), (105, 185, 0.33)),
)  # fmt: skip
SSD_MM = 900.0
RINGS_MM = np.array([0, 1, 2, 3, 4.5, 6, 8, 10, 12.5, 15, 20, 25, 30, 40, 50, 65, 80, 110, 150, 200])
DEPTH_EDGES_MM = np.r_[0:20:2.5, 20:261:5]
DEPTHS_MM = (DEPTH_EDGES_MM[1:] + DEPTH_EDGES_MM[:-1]) / 2
TABULATED = (DEPTHS_MM > 20) & (DEPTHS_MM < 240)  # past build-up, and with water behind
# A field's side, the offset from its axis, and the weight in the fit.
LINES = np.array([
    (20, 0, 1), (30, 0, 1), (50, 0, 1), (100, 0, 1), (200, 0, 0.3), (50, 17.5, 0.4), (50, 32.5, 0.4), (50, 45, 0.4),
])  # fmt: skip
ON_AXIS = [0, 1, 2, 3, 4, 2, 2, 2]  # for each line, the index of the line on its field's axis
STEP_MM = 2.5
INITIAL_TRANSPORT = Transport(0.05, 1.5, 0.02, 3, 0.02, 0.6, 4, 40, 7, 14, 0.4)


def format_slabs(slabs: Slabs) -> str:
    """Return the name of the phantom `slabs` in slabs.csv."""
    return "+".join(f"{start:g}-{end:g}at{density:g}" for start, end, density in slabs) or "water"


def get_slab_density(slabs: Slabs, depth_mm: np.ndarray) -> np.ndarray:
    """Return the relative density of the phantom `slabs` at each of `depth_mm`."""
    density = np.ones(len(depth_mm))
    for start, end, value in slabs:
        density[(depth_mm > start) & (depth_mm < end)] = value
    return density


def is_near_interface(slabs: Slabs, depth_mm: np.ndarray) -> np.ndarray:
    """Return whether each of `depth_mm` lies in the first centimetre past an interface of `slabs`."""
    past_mm = depth_mm[:, None] - np.array(slabs)[:, :2].ravel()
    return ((past_mm > 0) & (past_mm < 10)).any(axis=1)


def simulate_slabs(peer: MonteCarlo, slabs: Slabs) -> FieldDose:
    """Simulate a pencil in `slabs` with `peer`, and return the function that integrates it over a field."""
    # Narrow voxels around the pencil are five times slower, and only the profiles in water need them.
    half_mm = RINGS_MM[5:] if slabs else RINGS_MM
    edges_mm = np.unique([-half_mm, half_mm])
    density = np.tile(get_slab_density(slabs, DEPTHS_MM), (len(edges_mm) - 1, len(edges_mm) - 1, 1))
    histories = 70_000 if slabs in FITTED[:6] else 140_000 if slabs else 160_000
    dose = peer.simulate_dose(
        format_slabs(slabs), (edges_mm, edges_mm, DEPTH_EDGES_MM), density, SSD_MM, 0.01, histories
    )
    for mirrored in (partial(np.flip, axis=0), partial(np.flip, axis=1), partial(np.transpose, axes=(1, 0, 2))):
        dose = (dose + mirrored(dose)) / 2
    rings_mm, middle = np.union1d(0, half_mm), len(dose) // 2
    quadrant = dose[middle:, middle:] * np.outer(np.diff(rings_mm), np.diff(rings_mm))[..., None]
    summed = np.pad(quadrant.cumsum(0).cumsum(1), ((1, 0), (1, 0), (0, 0)))
    spline, scale = CubicSpline(np.arcsinh(rings_mm / 2), np.eye(len(rings_mm))), (SSD_MM + DEPTHS_MM) / SAD_MM

    def get_weights(offset_mm: float) -> np.ndarray:
        return np.sign(offset_mm) * spline(np.arcsinh(abs(offset_mm) * scale / 2))

    def compute_dose(side_mm: float, offset_mm: float) -> np.ndarray:
        across = get_weights(offset_mm + side_mm / 2) - get_weights(offset_mm - side_mm / 2)
        return np.einsum("zi,zj,ijz->z", across, 2 * get_weights(side_mm / 2), summed) / scale**2

    return compute_dose


def get_axis_dose(water: FieldDose, side_mm: float) -> float:
    """Return the on-axis dose in `water` at the reference depth, for a field of side `side_mm`."""
    return float(np.interp(REFERENCE_DEPTH_MM, DEPTHS_MM, water(side_mm, 0)))


def fit_water_machine(water: FieldDose) -> Machine:
    """Return the machine that `fit-machine` fits to scans of the Monte Carlo dose `water`."""
    scans, sides_mm = [], (20.0, 30.0, 50.0, 100.0)
    for side_mm in sides_mm:
        offsets_mm = np.arange(0, side_mm / 2 + 41, 2.0)
        dose = np.array([water(side_mm, offset_mm) for offset_mm in offsets_mm])
        scans.append(Scan(SSD_MM, side_mm, DEPTHS_MM, 0 * DEPTHS_MM, 100 * dose[0] / dose[0].max()))
        for k in np.searchsorted(DEPTHS_MM, [15, 50, 100, 200]):
            true_mm = offsets_mm * (SSD_MM + DEPTHS_MM[k]) / SAD_MM
            scans.append(Scan(SSD_MM, side_mm, 0 * true_mm + DEPTHS_MM[k], true_mm, 100 * dose[:, k] / dose[0, k]))
    factors = {side: get_axis_dose(water, side) / get_axis_dose(water, REFERENCE_FIELD_MM) for side in sides_mm[:-1]}
    return fit_machine(scans, factors, "ompmc_6mv", SAD_MM)


def predict_dose(machine: Machine, transport: Transport, slabs: Slabs) -> np.ndarray:
    """Return the analytical dose [LINES, tabulated depths] of `machine` with `transport` in `slabs`.

    The inverse-square factor is omitted.
    """
    ends_mm = np.arange(STEP_MM, DEPTH_EDGES_MM[-1], STEP_MM)
    density, fractions = get_slab_density(slabs, ends_mm - STEP_MM / 2), [np.zeros(3)]
    for step in compute_step_matrices(transport, STEP_MM)[np.rint(density / DENSITY_STEP).astype(int)]:
        fractions.append(step @ np.append(fractions[-1], 1))
    rows = np.searchsorted(ends_mm, DEPTHS_MM[TABULATED])
    tabulated = np.array(fractions[1:])[rows].T
    halo, far = tabulated[:2] * compute_divergence(SAD_MM / (SSD_MM + ends_mm[rows]))
    lost, depth_mm = tabulated[2], STEP_MM * density.cumsum()[rows]
    side_mm, offset_mm = LINES[:, :1], LINES[:, 1:2]
    narrow, wider, widest = (
        kernel.compute_profile(offset_mm, side_mm) * kernel.compute_profile(0 * side_mm, side_mm)
        for kernel in (machine.primary, transport.make_halo_kernel(machine.primary), machine.scatter)
    )
    primary = machine.primary.compute_depth_dose(depth_mm) * machine.off_axis.compute_factor(offset_mm, depth_mm)
    scatter = machine.scatter.compute_depth_dose(depth_mm) - lost * compute_patient_scatter(machine.scatter, depth_mm)
    return primary * ((1 - halo - far) * narrow + halo * wider + far * widest) + scatter * widest


def fit_transport(doses: dict[Slabs, np.ndarray], machines: list[Machine]) -> Transport:
    """Fit the `Transport` with which the `FITTED` slabs change the water dose of `machines` as in `doses`.

    `doses` holds the Monte Carlo dose [LINES, tabulated depths] of each phantom.
    """
    depth_mm, water = DEPTHS_MM[TABULATED], doses[WATER]

    def compute_residuals(logs: np.ndarray) -> np.ndarray:
        transport, errors = Transport(*np.exp(logs)), []
        for machine in machines:
            ours = predict_dose(machine, transport, WATER)
            for slabs in FITTED:
                scored = (doses[slabs][0] > 0) & (depth_mm > slabs[0][0])  # the peer scores no dose in air
                change = (predict_dose(machine, transport, slabs) - ours) / ours[ON_AXIS]
                error = (change * water[ON_AXIS] + water - doses[slabs])[:, scored] / doses[slabs][ON_AXIS][:, scored]
                weights = LINES[:, 2:] * np.where(is_near_interface(slabs, depth_mm[scored]), 0.4, 1)
                errors.append(100 * (error * weights).ravel())
        weighted = np.concatenate(errors)
        return weighted * np.abs(weighted)  # the worst points matter most

    fit = least_squares(compute_residuals, np.log(astuple(INITIAL_TRANSPORT)), diff_step=1e-3, ftol=1e-4)
    return Transport(*(float(f"{value:.3g}") for value in np.exp(fit.x)))


def main(peer_python: Path, work: Path, out: Path) -> None:
    fields = {slabs: simulate_slabs(MonteCarlo(peer_python, work), slabs) for slabs in (WATER, *FITTED, *HELD_OUT)}
    reference = get_axis_dose(fields[WATER], REFERENCE_FIELD_MM)
    doses = {
        slabs: np.array([field(side, offset) for side, offset, _ in LINES])[:, TABULATED] / reference
        for slabs, field in fields.items()
    }
    out.mkdir(parents=True, exist_ok=True)
    with (out / "slabs.csv").open("w", newline="") as file:
        table = csv.writer(file, lineterminator="\n")
        table.writerow(["phantom", "depth_mm", *(f"field{side:g}_off{offset:g}" for side, offset, _ in LINES)])
        for slabs, dose in doses.items():
            table.writerows(
                [format_slabs(slabs), *row] for row in np.column_stack([DEPTHS_MM[TABULATED], dose.T]).round(4).tolist()
            )
    machine = fit_water_machine(fields[WATER])
    (out / "ompmc_6mv.yaml").write_text(yaml.safe_dump(asdict(machine), sort_keys=False))
    print(fit_transport(doses, [machine, load_machine("generic_6mv"), load_machine(str(out / "flat_6mv.yaml"))]))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
