"""Small patients with known geometry, and the comparisons that dose and solver tests share."""

from functools import cache

import numpy as np
import torch
from scipy import sparse

from beamzero.cases.case import Case, SuppliedInfluence
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.protocol import Protocol
from beamzero.dose.fidelity import Fidelity
from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.machine.model import load_machine
from beamzero.dose.pencil import PencilBeam
from beamzero.fmo.config import FmoConfig
from beamzero.fmo.scorer import Scorer, Setup

CPU = torch.device("cpu")
CANDIDATES = Candidates.from_gantry_angles(np.arange(12) * 30.0)
SETS = [(0, 4, 8), (1, 4, 8), (2, 5, 9)]
PRESCRIPTION_GY = 60.0
PENALTIES = {
    "PTV": {"penalties": [{"type": "underdose", "dose_gy": 60}, {"type": "overdose", "dose_gy": 62}]},
    "Organ": {
        "penalties": [
            {"type": "overdose", "dose_gy": 20, "weight": 0.5},
            {"type": "overdose", "dose_gy": 30},
            {"type": "mean_overdose", "dose_gy": 10},
        ]
    },
    "Tissue": {"penalties": [{"type": "overdose", "dose_gy": 35}, {"type": "mean", "weight": 0.5}]},
}
LINEAR = {
    "PTV": {"linear": [{"type": "ramp", "dose_gy": 60, "slope_under": 1, "slope_over": 0.5}]},
    "Organ": {"linear": [{"type": "max_mean", "alpha": 0.3, "weight": 0.5}]},
    "Tissue": {"linear": [{"type": "ramp", "dose_gy": 20}]},
}


@cache
def load_generic_machine():
    return load_machine("generic_6mv")


def make_centred_grid(shape, spacing_mm):
    """Return an isotropic grid of `shape` and `spacing_mm`, centred on the origin."""
    return Grid(shape, (spacing_mm,) * 3, tuple(-spacing_mm * (n - 1) / 2 for n in shape))


def get_grid_axes_mm(grid):
    """Return the voxel centres along each axis of `grid`."""
    return [o + s * np.arange(n) for o, s, n in zip(grid.origin_mm, grid.spacing_mm, grid.shape, strict=True)]


def get_voxel_coordinates_mm(grid):
    """Return x, y and z of every voxel of `grid`, each in its shape."""
    return np.meshgrid(*get_grid_axes_mm(grid), indexing="ij")


def make_phantom_patient(grid, body, masks, rules=None, smoothing=0.0, **case_fields):
    """Return a patient with `masks` for a PTV and optionally an Organ. `rules` extends their protocol entries."""
    entries = {
        "PTV": {"role": "target", "prescription_gy": PRESCRIPTION_GY, "weight": 10},
        "Organ": {"weight": 2},
        "Tissue": {"role": "body", "weight": 1},
    }
    entries = {name: entry | (rules or {}).get(name, {}) for name, entry in entries.items()}
    protocol = Protocol(name="phantom", structures=entries, skin_crop_mm=0, smoothing=smoothing)
    structures = {name: Structure.from_voxels(grid, np.flatnonzero(mask)) for name, mask in masks.items()}
    return Patient(Case("phantom", grid, structures, body, **case_fields), protocol)


def make_cylinder_patient(rules=None, smoothing=0.0, **case_fields):
    """Return about 1,000 voxels of water, with an organ behind the target and to the patient's left of it."""
    grid = make_centred_grid((18, 16, 6), 10.0)
    x, y, z = get_voxel_coordinates_mm(grid)
    masks = {"PTV": (np.hypot(x, y) < 27) & (abs(z) < 20), "Organ": np.hypot(x - 20, y - 38) < 17}
    return make_phantom_patient(grid, np.hypot(x / 80, y / 70) < 1, masks, rules, smoothing, **case_fields)


def make_supplied_cylinder(rules=None):
    """Return the cylinder patient with random sparse matrices of different widths instead of the dose engine."""
    influence = SuppliedInfluence(tuple(CANDIDATES.gantry_deg), tuple(CANDIDATES.couch_deg), _sample_matrix)
    return make_cylinder_patient(rules, influence=influence)


def _sample_matrix(beam):
    patient, rng = make_cylinder_patient(), np.random.default_rng(beam)
    shape = (patient.case.body.size, 8 + beam)
    matrix = rng.random(shape) * (rng.random(shape) < 0.3)
    matrix[patient.target_voxels] *= 3
    return sparse.csr_array(matrix)


def make_phantom_scorer(patient, family, solver="auto", tolerance=1e-5, full=True, **settings):
    """Return a scorer for `patient` whose fidelities share voxels and beamlets, and differ in starts and bounds."""
    search, whole = (Fidelity(15.0, None, 5.0, tolerance, leaf_mm=20.0) for _ in range(2))
    config = FmoConfig(search, whole, solver, **settings)
    setup = Setup(patient, load_generic_machine(), CANDIDATES, patient.protocol.get_weights(), family, config)
    return Scorer(setup, full)


def get_dense_matrix(scorer, beams):
    """Return the dense influence matrix of `beams`, [voxels, beamlets]."""
    return sparse.vstack(list(scorer.influence.iter_matrix_rows(beams))).toarray().astype(float)


def get_beamlet_weights(scorer, beams):
    """Return the optimal fluence of `beams`, in the order of the influence matrix's columns."""
    exists = scorer.influence.build_operator(np.array([beams])).aperture > 0
    return scorer.get_solution(beams).fluence[exists].cpu().numpy().astype(float)


def compute_open_field_dose(patient, machine, frame, field_mm, where=None):
    """Return the dose [x, y, z] of unit fluence in a square field of `field_mm`, in the body or the mask `where`."""
    voxels = patient.voxels if where is None else np.flatnonzero(where)
    fidelity = FmoConfig().full
    engine = PencilBeam(patient, machine, [frame], voxels, fidelity, CPU, 1, (field_mm,) * 2)
    operator = engine.build_operator(np.array([[0]]))
    dose = np.zeros(patient.grid.shape)
    dose.reshape(-1)[voxels] = operator.compute_dose(operator.aperture)[0].numpy()
    return dose


def make_water_tank(ssd_mm, slab=None):
    """Return a water tank with its surface at y = 0, at `ssd_mm`. `slab` is (start depth, end depth, density)."""
    grid = Grid((129, 148, 129), (2.5, 2.5, 2.5), (-160.0, 1.25, -160.0))
    density, target = np.ones(grid.shape, dtype=np.float32), np.zeros(grid.shape, dtype=bool)
    target[tuple(n // 2 for n in grid.shape)] = True
    if slab:
        depth_mm = get_grid_axes_mm(grid)[1]
        density[:, (depth_mm > slab[0]) & (depth_mm < slab[1])] = slab[2]
    tank = make_phantom_patient(grid, density > 0, {"PTV": target}, density=density)
    tank.isocentre_mm = np.array([0.0, 1000.0 - ssd_mm, 0.0])
    return tank


def compute_profile_gamma(off_axis_mm, measured, model):
    """Return the gamma index (3% of the centre, 3 mm) of each `measured` point against `model(off_axis_mm)`."""
    shifts_mm = np.linspace(-3, 3, 61)
    differences = model(off_axis_mm[:, None] + shifts_mm) - measured[:, None]
    return np.hypot(differences / 3, shifts_mm / 3).min(axis=1)
