"""matrad.mat: the patient on the dose grid, the beams and the dose, as a matRad workspace."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import savemat

from beamzero.cases.case import HFS_ANGLE_TRANSFORMS
from beamzero.cases.patient import Patient
from beamzero.cases.protocols.structure_roles import get_role
from beamzero.planning.plan import PlanResult

ALPHA_PER_GY, BETA_PER_GY2 = 0.1, 0.05  # matRad requires them for every structure, and physical dose ignores them
TARGET_PENALTY = 1000.0


def write_matrad(plan: PlanResult, path: Path) -> None:
    """Write `plan` to `path` as the matRad variables ct, cst, pln and resultGUI."""
    patient = plan.patient
    result = {"physicalDose": _to_cube(plan.dose_gy) / patient.protocol.fractions}  # matRad's doses are of one fraction
    workspace = {"ct": _build_ct(patient), "cst": _build_cst(patient), "pln": _build_pln(plan), "resultGUI": result}
    savemat(path, workspace, do_compression=True, oned_as="row")


def _to_cube(volume: np.ndarray) -> np.ndarray:
    """Return `volume` [x, y, z] in matRad's axis order, [y, x, z]."""
    return volume.swapaxes(0, 1).astype(float)


def _build_cell(*values: object) -> np.ndarray:
    """Return `values` as an array that SciPy saves as a MATLAB cell array."""
    cell = np.empty(len(values), dtype=object)
    for index, value in enumerate(values):
        cell[index] = value
    return cell


def _build_ct(patient: Patient) -> dict[str, Any]:
    """Return matRad's ct struct for `patient`. Voxels outside the body are air, as in the dose calculation."""
    case, grid = patient.case, patient.grid
    hu = np.where(case.body, _compute_hu(patient), -1000)
    return {axis: grid.compute_centres_mm(index) for index, axis in enumerate("xyz")} | {
        "cube": _build_cell(_to_cube(patient.density)),
        "cubeHU": _build_cell(_to_cube(hu)),
        "cubeDim": np.array(_to_cube(hu).shape, dtype=float),
        "resolution": dict(zip("xyz", map(float, grid.spacing_mm), strict=True)),
        "numOfCtScen": 1.0,
        "dicomInfo": {"PatientPosition": case.position},
    }


def _compute_hu(patient: Patient) -> np.ndarray:
    """Return CT numbers [x, y, z] for the densities of `patient`, because matRad derives `cube` from `cubeHU`.

    Overrides, and cases without a CT, invert the protocol's `hu_to_density`. Above that table, each further 1000 HU
    stands for the density of water, so that metal stays distinct from bone.
    """
    case, density = patient.case, patient.density
    table_hu, table_density = np.array(patient.protocol.hu_to_density).T
    table_density = np.maximum.accumulate(table_density)
    hu = np.interp(density, table_density, table_hu) + 1000 * (density - table_density[-1]).clip(0)
    if case.hu is None:
        return hu
    return case.hu if case.density_override is None else np.where(np.isnan(case.density_override), case.hu, hu)


def _build_cst(patient: Patient) -> np.ndarray:
    """Return matRad's structure table for `patient`: targets first, with their prescriptions, and the body last."""
    case, (columns, rows, _) = patient.case, patient.grid.shape
    doses_gy = {patient.matched[name]: dose_gy for name, dose_gy in patient.targets.items()}
    nonempty = {name: s.voxels for name, s in case.structures.items() if len(s.voxels)}
    bodies = {name: nonempty[name] for name in nonempty if get_role(case, name) == "body"}
    voxels = {name: nonempty[name] for name in [*doses_gy, *nonempty] if name not in bodies}
    voxels |= bodies or {"External" if "BODY" in nonempty else "BODY": patient.voxels}
    table = []
    for number, (name, structure_voxels) in enumerate(voxels.items()):
        x, y, z = patient.grid.unravel_indices(structure_voxels)
        indices = np.sort(y + rows * (x + columns * z) + 1).astype(float)[:, None]
        properties = {"TissueClass": 1.0, "alphaX": ALPHA_PER_GY, "betaX": BETA_PER_GY2, "Priority": number + 1.0}
        properties |= {"Visible": 1.0}
        objectives = [_build_objective(doses_gy[name])] if name in doses_gy else []
        valid_name = name.encode(errors="replace").decode()  # names from files need not be valid Unicode
        kind = "TARGET" if objectives else "OAR"
        table.append(
            _build_cell(float(number), valid_name, kind, _build_cell(indices), properties, _build_cell(*objectives))
        )
    return np.stack(table)


def _build_objective(dose_gy: float) -> dict[str, Any]:
    """Return matRad's objective for a uniform dose of `dose_gy`."""
    objective = "DoseObjectives.matRad_SquaredDeviation"
    return {"className": objective, "parameters": _build_cell(float(dose_gy)), "penalty": TARGET_PENALTY}


def _build_pln(plan: PlanResult) -> dict[str, Any]:
    """Return matRad's pln struct for `plan`, with angles converted to head first supine, which matRad assumes."""
    patient, (turn_deg, sign, couch_sign) = plan.patient, HFS_ANGLE_TRANSFORMS[plan.patient.case.position]
    beams = {
        "gantryAngles": (turn_deg + sign * np.array(plan.angles_deg)) % 360,
        "couchAngles": couch_sign * np.array(plan.couch_deg) % 360,
        "numOfBeams": float(len(plan.beams)),
        "bixelWidth": float(plan.task.setup.config.full.beamlet_mm),
        "isoCenter": np.tile(patient.isocentre_mm, (len(plan.beams), 1)),
    }
    fractions = float(patient.protocol.fractions)
    return {"radiationMode": "photons", "machine": "Generic", "numOfFractions": fractions, "propStf": beams}
