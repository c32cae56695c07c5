"""matRad and pyRadPlan workspaces: `ct` and `cst`, and optionally `dij` with `stf` or `pln`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast, get_args

import numpy as np
from scipy.sparse import csc_array, csr_array

from beamzero.cases.case import HFS_ANGLE_TRANSFORMS, Case, Position, SuppliedInfluence
from beamzero.cases.geometry import resample
from beamzero.cases.geometry.structure import Grid, Kind, Point
from beamzero.cases.readers.assemble import append_notes, assemble_case, crop_if_resampled, deduplicate_names
from beamzero.cases.readers.matfile import decode_matlab_indices, load_mat, unwrap_cell, validate_influence_matrix
from beamzero.cases.readers.orientation import Orientation
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError

VARIABLES = ("ct", "cst", "dij", "stf", "pln")
FIELDS = frozenset({
    "cube", "cubeHU", "cubeDim", "resolution", "x", "y", "z", "dicomInfo", "PatientPosition",
    "ImagePositionPatient", "radiationMode", "radiation_mode",
    "ctGrid", "doseGrid", "dimensions", "physicalDose", "beamNum",
    "gantryAngle", "couchAngle", "isoCenter",
    "propStf", "gantryAngles", "couchAngles", "gantry_angles", "couch_angles",
})  # fmt: skip
KINDS: dict[str, Kind] = {"TARGET": "target", "EXTERNAL": "body"}
ISOCENTRE_MARGIN_MM = 10.0


@dataclass(frozen=True)
class _BeamColumns:
    """Extracts one beam's matrix from `dij`."""

    matrix: csc_array
    columns: tuple[np.ndarray, ...]  # by beam
    rows: np.ndarray  # matRad's row for each of our voxels

    def __call__(self, beam: int) -> csr_array:
        return self.matrix[:, self.columns[beam]].tocsr()[self.rows]


def _parse_orientation(label: str, axes: dict[str, Any], shape: tuple[int, ...], first_mm: Point | None) -> Orientation:
    """Return the orientation of a cube of `shape` [y, x, z].

    As in matRad, a cube without coordinates in `axes` starts at `first_mm`, or else is centred on zero.
    """
    resample.check_size(label, shape)
    origin_mm, steps_mm = [], []
    for index, (axis, count) in enumerate(zip("xyz", (shape[1], shape[0], shape[2]), strict=True)):
        step_mm = float(axes["resolution"][axis].item())
        centres_mm = np.ravel(axes.get(axis, [])).astype(float)
        if len(centres_mm) > 1:
            if len(centres_mm) != count or not resample.is_evenly_spaced(centres_mm):
                raise InputError(f"{label}.{axis} is not {count} evenly spaced coordinates")
            step_mm = (centres_mm[-1] - centres_mm[0]) / (count - 1)
        unstated_mm = first_mm[index] if first_mm else -count / 2 * step_mm
        origin_mm.append(centres_mm[0] if len(centres_mm) else unstated_mm)
        steps_mm.append(step_mm)
    return Orientation.from_steps(label, shape, origin_mm, np.diag(steps_mm)[[1, 0, 2]])


def _list_structs(workspace: dict[str, Any], variable: str) -> list[dict[str, Any]]:
    """Return the elements of `variable`, which is a struct, a struct array or a cell of structs."""
    value = workspace.get(variable, [])
    return [value] if isinstance(value, dict) else list(np.ravel(value))


def _check_photons(workspace: dict[str, Any]) -> None:
    structs = [*_list_structs(workspace, "pln"), *_list_structs(workspace, "stf")]
    modes = {
        str(unwrap_cell(struct.get("radiationMode", struct.get("radiation_mode", "")))).lower() for struct in structs
    }
    if others := modes - {"photons", "photon", "", "[]"}:
        raise InputError(
            f"its radiation mode is {min(others)}, and only photons can be planned; "
            "to plan this patient with photons, save ct and cst alone"
        )


def _parse_position(dicom_info: dict[str, Any]) -> tuple[Position, list[str]]:
    position = str(dicom_info.get("PatientPosition", "HFS")).strip()
    if position not in get_args(Position):
        return "HFS", ["The patient position is not one of HFS, HFP, FFS and FFP: HFS is assumed."]
    if position == "HFS":
        return "HFS", []
    offset_deg, sign, couch_sign = HFS_ANGLE_TRANSFORMS[position]
    gantry, couch = f"{offset_deg or 360}° {'+' if sign > 0 else '-'} g", "c" if couch_sign > 0 else "-c"
    return cast(Position, position), [
        f"The patient lies {position}, but matRad counts angles as if for HFS. Angles here are the machine's: "
        f"matRad's gantry g and couch c are gantry {gantry} and couch {couch}."
    ]


def _parse_angles_deg(workspace: dict[str, Any], part: str) -> np.ndarray:
    """Return each beam's angle for `part`, which is `gantry` or `couch`.

    `stf` takes precedence over `pln`, as `dij` is computed from it.
    """
    if beams := [beam for beam in _list_structs(workspace, "stf") if f"{part}Angle" in beam]:
        return np.array([beam[f"{part}Angle"].item() for beam in beams], dtype=float)
    plan = workspace.get("pln", {})
    plan = plan.get("propStf", plan)
    return np.ravel(plan.get(f"{part}Angles", plan.get(f"{part}_angles", []))).astype(float)


def _build_influence(workspace: dict[str, Any], dose: Orientation, position: Position) -> SuppliedInfluence:
    dij, rows = workspace["dij"], dose.compute_stored_indices()
    matrix = validate_influence_matrix("dij.physicalDose", unwrap_cell(dij["physicalDose"]), len(rows))
    gantry_deg, couch_deg = _parse_angles_deg(workspace, "gantry"), _parse_angles_deg(workspace, "couch")
    couch_deg = np.broadcast_to(couch_deg if len(couch_deg) else 0.0, gantry_deg.shape)
    beam_of_column = dij["beamNum"].ravel().astype(np.int64)
    if len(beam_of_column) != matrix.shape[1]:
        raise InputError(f"dij.beamNum has {len(beam_of_column)} entries for {matrix.shape[1]} beamlets")
    beam_of_column -= min(beam_of_column.min(), 1)  # matRad counts from 1, pyRadPlan from 0
    beams = np.unique(beam_of_column)
    if beams[-1] >= len(gantry_deg):
        raise InputError(f"dij has {beams[-1] + 1} beams but there are {len(gantry_deg)} angles; save stf too")
    columns = tuple(np.flatnonzero(beam_of_column == beam) for beam in beams)
    # matRad aims its beams as if every patient lay head first supine. The mapping is its own inverse.
    offset_deg, sign, couch_sign = HFS_ANGLE_TRANSFORMS[position]
    gantry, couch = (tuple((a[beams] % 360).tolist()) for a in (offset_deg + sign * gantry_deg, couch_sign * couch_deg))
    return SuppliedInfluence(gantry, couch, _BeamColumns(matrix, columns, rows), tuple(map(len, columns)))


def _find_isocentre_mm(workspace: dict[str, Any], case: Case) -> Point | None:
    """Return the beams' common isocentre if it is at the targets. Older matRad measures it from the cube's corner."""
    points_mm = np.array([beam["isoCenter"].ravel() for beam in _list_structs(workspace, "stf") if "isoCenter" in beam])
    targets = [s.voxels for s in case.structures.values() if s.kind == "target" and len(s.voxels)]
    if not len(points_mm) or not targets or not np.allclose(points_mm, points_mm[0]):
        return None
    target_mm = case.grid.compute_points_mm(np.concatenate(targets))
    outside_mm = np.maximum(target_mm.min(axis=0) - points_mm[0], points_mm[0] - target_mm.max(axis=0))
    return resample.to_point(points_mm[0]) if outside_mm.max() <= ISOCENTRE_MARGIN_MM else None


def _build_case(name: str, workspace: dict[str, Any], grid: Grid | None) -> Case:
    ct, cst, dij = workspace["ct"], workspace["cst"], workspace.get("dij")
    cube = np.atleast_3d(unwrap_cell(ct["cubeHU"] if "cubeHU" in ct else ct["cube"]))
    dicom_info = next(iter(_list_structs(ct, "dicomInfo")), {})
    corner = np.ravel(dicom_info.get("ImagePositionPatient", []))
    first_mm = resample.to_point(corner) if len(corner) else None
    stated = {key: ct[key] for key in ("resolution", "x", "y", "z") if np.size(ct.get(key, []))}
    scan = _parse_orientation("ct", (dij or {}).get("ctGrid", {}) | stated, cube.shape, first_mm)
    dose = scan
    if dij and "doseGrid" in dij:
        shape = tuple(dij["doseGrid"]["dimensions"].ravel().astype(int).tolist())
        dose = _parse_orientation("dij.doseGrid", dij["doseGrid"], shape, first_mm)
    grid = resample.build_covering_grid(dose.edges) if dij else grid or resample.choose_dose_grid(scan.edges)

    resample.check_structure_count(len(cst))
    names = deduplicate_names([str(row[1]).strip() for row in cst], list(range(1, len(cst) + 1)))
    rasterised = {}
    for key, row in zip(names, cst, strict=True):
        mask = scan.convert_to_lps(decode_matlab_indices(key, unwrap_cell(row[3]), cube.shape))
        rasterised[key] = resample.rasterise_mask(mask, scan.edges, grid, KINDS.get(str(row[2]).upper()))

    slices = np.moveaxis(scan.convert_to_lps(cube), 2, 0)
    if "cubeHU" in ct:
        case = assemble_case(name, grid, rasterised, hu=resample.average_ct(slices, scan.edges, grid))
    else:
        case = assemble_case(name, grid, rasterised, density=resample.average_slices(slices, scan.edges, grid))
    position, notes = _parse_position(dicom_info)
    case = append_notes(replace(case, isocentre_mm=_find_isocentre_mm(workspace, case), position=position), notes)
    if dij:
        return replace(case, influence=_build_influence(workspace, dose, position))
    return crop_if_resampled(case, scan.edges)


def read_matrad(path: Path, grid: Grid | None = None) -> Case:
    with wrap_parse_errors(path, "a matRad workspace"):
        workspace = load_mat(path, VARIABLES, FIELDS)
        if missing := [name for name in ("ct", "cst") if name not in workspace]:
            raise InputError(f"{path} has no variable {' or '.join(missing)}, so it is not a matRad patient")
        _check_photons(workspace)
        return _build_case(path.stem, workspace, grid)
