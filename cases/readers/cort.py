"""CORT directories (Craft et al. 2014): voxel lists, and optionally one influence matrix for each beam."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.sparse import csr_array

from beamzero.cases.case import Case, SuppliedInfluence
from beamzero.cases.geometry import resample
from beamzero.cases.geometry.structure import Point
from beamzero.cases.readers.assemble import assemble_case
from beamzero.cases.readers.matfile import decode_matlab_indices, load_mat, read_column_count, validate_influence_matrix
from beamzero.cases.readers.orientation import Orientation
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError

MATRIX_FILE = re.compile(r"Gantry(-?\d+(?:\.\d+)?)_Couch(-?\d+(?:\.\d+)?)_D\.mat")
CERR_CM_TO_LPS_MM = np.array([10.0, -10.0, -10.0])  # CERR's y grows to anterior and its z to inferior


@dataclass(frozen=True)
class _BeamFiles:
    """Reads one beam's matrix when it is needed: a whole set takes gigabytes."""

    paths: tuple[Path, ...]
    orientation: Orientation

    def __call__(self, beam: int) -> csr_array:
        path, rows = self.paths[beam], self.orientation.compute_stored_indices()
        with wrap_parse_errors(path, "a CORT influence matrix"):
            return validate_influence_matrix(str(path), load_mat(path, ["D"])["D"], len(rows)).tocsr()[rows]


def _count_beamlets(path: Path) -> int:
    with wrap_parse_errors(path, "a CORT influence matrix"):
        return read_column_count(path, "D")


def _read_geometry(path: Path) -> tuple[tuple[int, ...], Orientation, Point | None]:
    """Return the stored shape [y, x, z], its orientation and the isocentre from the file `path`."""
    with wrap_parse_errors(path, "three voxel counts, positions and sizes, one 'label = number' a line"):
        lines = path.read_text(encoding="utf-8-sig").splitlines()
        values = [line.rpartition("=")[2] for line in lines if "=" in line]
        (nx, ny, nz), first_cm, size_cm = np.array(values[:9], dtype=float).reshape(3, 3)
        shape = (int(ny), int(nx), int(nz))
        if min(shape) < 1:
            raise ValueError("a voxel count is below one")
        resample.check_size("the dose grid", shape, resample.MAX_DOSE_VOXELS)
        # The axes always run to posterior, left and inferior, whichever sign the sizes are given.
        steps_mm = np.diag(np.abs(size_cm) * (10, 10, -10))[[1, 0, 2]]
        orientation = Orientation.from_steps(path.name, shape, first_cm * CERR_CM_TO_LPS_MM, steps_mm)
        if len(values) == 9:
            return shape, orientation, None
        isocentre_cm = np.array(values[9].split(","), dtype=float)
        return shape, orientation, resample.to_point(isocentre_cm * CERR_CM_TO_LPS_MM)


def _build_influence(directory: Path, orientation: Orientation) -> SuppliedInfluence | None:
    """Return a lazy reader of the influence matrices in `directory`, or None if there are none."""
    beams = sorted(
        (float(angles[2]) % 360, float(angles[1]) % 360, path.resolve())
        for path in directory.iterdir()
        if (angles := MATRIX_FILE.fullmatch(path.name))
    )
    if not beams:
        return None
    couch_deg, gantry_deg, paths = zip(*beams, strict=True)
    return SuppliedInfluence(gantry_deg, couch_deg, _BeamFiles(paths, orientation), tuple(map(_count_beamlets, paths)))


def read_cort(directory: Path) -> Case:
    list_paths = sorted(directory.glob("[!.]*_VOILIST.mat"))
    if not list_paths or not (directory / "CTVOXEL_INFO.txt").is_file():
        missing = "CTVOXEL_INFO.txt" if list_paths else "*_VOILIST.mat"
        raise InputError(f"{directory} looks like a CORT patient but has no {missing}")
    shape, orientation, isocentre_mm = _read_geometry(directory / "CTVOXEL_INFO.txt")
    grid = resample.build_covering_grid(orientation.edges)
    resample.check_structure_count(len(list_paths))
    rasterised = {}
    for path in list_paths:
        with wrap_parse_errors(path, "a CORT voxel list"):
            mask = orientation.convert_to_lps(decode_matlab_indices(path.name, load_mat(path, ["v"])["v"], shape))
        rasterised[path.name.removesuffix("_VOILIST.mat")] = resample.rasterise_mask(mask, orientation.edges, grid)
    case = assemble_case(directory.name, grid, rasterised)
    return replace(case, isocentre_mm=isocentre_mm, influence=_build_influence(directory, orientation))
