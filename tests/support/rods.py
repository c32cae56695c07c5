"""Cases made of rods in a water cylinder, for tests of prescriptions, sites and goals."""

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.geometry.structure import Grid, Structure
from beamzero.cases.options import Options
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.adaptation.adapt import AdaptationRequest, load_site_protocol
from beamzero.cases.protocols.protocol_file import load_protocol

GRID = Grid((57, 57, 15), (4.0, 4.0, 4.0), (-112.0, -112.0, -28.0))
X, Y, Z = np.meshgrid(*(o + 4.0 * np.arange(n) for o, n in zip(GRID.origin_mm, GRID.shape, strict=True)), indexing="ij")
# Each rod is x, y and radius in mm.
CENTRE, LEFT, RIGHT = (0, 0, 20), (44, 20, 14), (-44, 20, 14)
PELVIS = {"Rectum": (0, 36, 14), "Bladder": (0, -42, 20)}
NECK = {"Parotid_L": (70, -20, 14), "Parotid_R": (-70, -20, 14), "SpinalCord": (0, 60, 7)}
CHEST = {"Lung_L": (58, 0, 34), "Lung_R": (-58, 0, 34), "Heart": (0, -40, 22), "SpinalCord": (0, 70, 7)}


def make_rod(x, y, radius_mm):
    return (np.hypot(X - x, Y - y) < radius_mm) & (np.abs(Z) < 18)


def make_rod_case(rods, kinds=None, **fields):
    """Return a case with the structures `rods`. Each is a rod, a list of rods, or None for an empty structure."""
    structures = {}
    for name, shape in rods.items():
        masks = [make_rod(*part) for part in (shape if isinstance(shape, list) else [shape]) if part]
        voxels = np.flatnonzero(np.any(masks, axis=0)) if masks else np.zeros(0, dtype=int)
        structures[name] = Structure.from_voxels(GRID, voxels, (kinds or {}).get(name))
    return Case("pt", GRID, structures, np.hypot(X, Y) < 100, **fields)


def prepare_rod_patient(case, family="penalty", **settings):
    options = Options(**settings)
    protocol = load_protocol(options.protocol) if options.protocol else load_site_protocol(case, options)
    return Patient.from_request(case, protocol, AdaptationRequest.from_options(protocol, options, family))


def write_protocol_file(directory, text):
    (directory / "mine.yaml").write_text(text, encoding="utf-8")
    return str(directory / "mine.yaml")


def list_goal_labels(patient):
    return [goal.format_label(name) for name, rule in patient.protocol.structures.items() for goal in rule.goals]
