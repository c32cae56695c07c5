"""The engine in and behind low density, against the Monte Carlo tables that benchmarks/slabs.py wrote."""

import csv
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from phantoms import (
    compute_open_field_dose,
    get_grid_axes_mm,
    get_voxel_coordinates_mm,
    load_generic_machine,
    make_centred_grid,
    make_phantom_patient,
)

from beamzero.benchmarks import slabs
from beamzero.benchmarks.slabs import FITTED, HELD_OUT, WATER, format_slabs, get_slab_density, is_near_interface
from beamzero.cases.geometry.structure import Grid
from beamzero.dose.geometry.frame import BeamFrame
from beamzero.dose.low_density import Transport
from beamzero.dose.machine.model import load_machine

TABLES = Path(__file__).parent / "monte_carlo"
FIELDS_MM = (20.0, 30.0, 50.0, 100.0)
DEPTHS_MM = slabs.DEPTHS_MM[slabs.TABULATED]
MACHINES = {
    "ompmc": load_machine(str(TABLES / "ompmc_6mv.yaml")),
    "generic": load_generic_machine(),
    "flat": load_machine(str(TABLES / "flat_6mv.yaml")),
}


@cache
def load_monte_carlo(phantom):
    """Return the Monte Carlo dose in `phantom`, [slabs.LINES, DEPTHS_MM]."""
    with (TABLES / "slabs.csv").open() as file:
        return np.array([row[2:] for row in csv.reader(file) if row[0] == format_slabs(phantom)], dtype=float).T


@cache
def compute_dose(machine, phantom, field_mm):
    """Return the engine's dose in `phantom`, [offsets 2.5 mm apart from the axis, DEPTHS_MM]."""
    grid = Grid((49, 100, 5), (2.5, 2.5, 2.5), (-60.0, 1.25, -5.0))
    depth_mm = get_grid_axes_mm(grid)[1]
    density = np.tile(get_slab_density(phantom, depth_mm)[:, None], (49, 1, 5)).astype(np.float32)
    body, isocentre_mm = np.ones(grid.shape, dtype=bool), (0.0, 1000 - slabs.SSD_MM, 0.0)
    tank = make_phantom_patient(grid, body, {"PTV": body}, density=density, isocentre_mm=isocentre_mm)
    dose = compute_open_field_dose(tank, MACHINES[machine], BeamFrame(0), field_mm)[24:, :, 2]
    return np.array([np.interp(DEPTHS_MM, depth_mm, line) for line in dose])


def compute_axis_errors(machine, phantom):
    """Return the dose errors on the axis, [FIELDS_MM, depths from 1 cm past each interface].

    A different beam is compared by its ratio to the dose in water.
    """
    ours, water = (np.array([compute_dose(machine, p, field)[0] for field in FIELDS_MM]) for p in (phantom, WATER))
    if machine != "ompmc":
        ours *= load_monte_carlo(WATER)[:4] / water
    return (ours / load_monte_carlo(phantom)[:4] - 1)[
        :, (phantom[0][0] < DEPTHS_MM) & ~is_near_interface(phantom, DEPTHS_MM)
    ]


@pytest.mark.parametrize("phantom", HELD_OUT, ids=format_slabs)
@pytest.mark.parametrize("machine", MACHINES)
def test_axis_dose_in_slabs_that_were_not_fitted_is_within_four_percent(machine, phantom):
    errors = compute_axis_errors(machine, phantom)
    assert np.abs(errors).max() < 0.04
    assert np.sqrt(np.mean(errors**2)) < 0.02


@pytest.mark.parametrize("phantom", HELD_OUT, ids=format_slabs)
def test_the_penumbra_widens_as_in_monte_carlo(phantom):
    """At 7.5 mm either side of the edge of a 5 cm field and 20 mm outside it, in points of the axis dose."""
    offsets_mm = np.outer(slabs.LINES[5:, 1], slabs.SSD_MM + DEPTHS_MM) / 1000
    profiles, reference = compute_dose("ompmc", phantom, 50.0).T, load_monte_carlo(phantom)
    ours = np.array([np.interp(x, 2.5 * np.arange(len(p)), p) for x, p in zip(offsets_mm.T, profiles, strict=True)]).T
    inside = (get_slab_density(phantom, DEPTHS_MM) < 1) & ~is_near_interface(phantom, DEPTHS_MM)
    assert np.abs((ours - reference[5:]) / reference[2])[:, inside].max() < 0.04


def test_dose_builds_up_again_behind_lung():
    phantom = HELD_OUT[0]
    behind = slice(first := np.searchsorted(DEPTHS_MM, phantom[0][1]) - 1, first + 4)
    assert load_monte_carlo(phantom)[0, behind][-1] > 1.15 * load_monte_carlo(phantom)[0, behind][0]
    assert compute_dose("ompmc", phantom, 20.0)[0, behind] == pytest.approx(
        load_monte_carlo(phantom)[0, behind], rel=0.05
    )


def test_a_refit_gives_the_shipped_transport():
    doses = {phantom: load_monte_carlo(phantom) for phantom in (WATER, *FITTED)}
    refit = slabs.fit_transport(doses, list(MACHINES.values()))
    for phantom in FITTED:
        ours, refitted = (slabs.predict_dose(load_generic_machine(), t, phantom) for t in (Transport(), refit))
        assert refitted == pytest.approx(ours, abs=0.005)


@pytest.mark.parametrize("frame", [BeamFrame(130), BeamFrame(60, 40), BeamFrame(90, 270)], ids=str)
def test_a_shell_of_lung_has_the_same_effect_from_any_direction(frame):
    grid = make_centred_grid((65, 65, 65), 3.0)
    radius_mm = np.linalg.norm(get_voxel_coordinates_mm(grid), axis=0)
    density = np.interp(radius_mm, [64, 68, 88, 92], [0.2, 1, 1, 0]).astype(np.float32)
    ball = make_phantom_patient(grid, density > 0, {"PTV": radius_mm < 5}, density=density)
    straight, turned = (
        compute_open_field_dose(ball, load_generic_machine(), f, 20.0, radius_mm < 1).max()
        for f in (BeamFrame(0), frame)
    )
    depth_scaled = load_generic_machine().compute_water_dose(*np.array([1000 - 37.2, 20, 37.2, 0]))
    assert turned == pytest.approx(straight, rel=0.005)
    assert straight < 0.75 * depth_scaled
