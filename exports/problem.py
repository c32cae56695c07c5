"""problem.npz: a plan's least-squares problem, ½ Σ weights·(D·fluence − target_gy)², for other solvers."""

from __future__ import annotations

import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO
from zipfile import ZipFile

import numpy as np
import torch

from beamzero.errors import InputError
from beamzero.fmo.objectives.smooth import build_least_squares_objective
from beamzero.fmo.scorer import Scorer
from beamzero.output import find_nearest_existing
from beamzero.planning.attempt import ProgressCallback, ignore_progress
from beamzero.planning.plan import PlanResult
from beamzero.planning.selection import BeamSelection

MAX_BYTES = 8 * 10**9
ENTRY_BYTES = 8  # a float32 value and an int32 column
DISK_FACTOR = 1.6  # half of D is on disk twice while the archive is assembled
SAMPLED_ROW_COUNT = 2000


def estimate_bytes(plan: BeamSelection) -> float:
    """Estimate the size of the influence matrix D of `plan` from a sample of its rows, without a solve."""
    setup = plan.task.setup
    config = replace(setup.config, full=replace(setup.config.full, voxels=SAMPLED_ROW_COUNT))
    sample = Scorer(replace(setup, config=config), full=True)
    entries = np.concatenate([np.diff(rows.indptr) for rows in sample.influence.iter_matrix_rows(plan.beams)])
    per_row = {name: entries[part] @ sample.voxels.volume_fractions[part] for name, part in sample.voxels.parts.items()}
    return ENTRY_BYTES * sum(
        per_row[name] * (part.stop - part.start) for name, part in plan.scorer.voxels.parts.items()
    )


def check_problem_size(plan: BeamSelection, out: Path) -> None:
    """Raise `InputError` if the problem of `plan` exceeds MAX_BYTES or the free space of the directory `out`.

    The size depends little on the angles, so `plan` may be any plan with the same beam count.
    """
    size, free = estimate_bytes(plan), shutil.disk_usage(find_nearest_existing(out)).free
    if size > MAX_BYTES:
        cause = f"over the limit of {MAX_BYTES / 1e9:g} GB"
    elif DISK_FACTOR * size > free:
        cause = f"and need {DISK_FACTOR * size / 1e9:.1f} GB of disk where {free / 1e9:.1f} GB are free"
    else:
        return
    raise InputError(
        f"problem.npz would take about {size / 1e9:.1f} GB, {cause}; shrink it with fewer beams=, "
        "wider beamlets (fmo.full.beamlet_mm=10) or sampled voxels (fmo.full.voxels=50000)"
    )


def write_problem(plan: PlanResult, path: Path, progress: ProgressCallback = ignore_progress) -> None:
    """Write the problem of `plan` to `path`, holding only one block of rows of D in memory at a time."""
    scorer, patient = plan.scorer, plan.patient
    objective = build_least_squares_objective(patient, scorer.voxels, plan.task.setup.weights, torch.device("cpu"))
    in_aperture = scorer.influence.build_operator(np.array([plan.beams])).aperture > 0
    fluence = scorer.get_solution(plan.beams).fluence[in_aperture].cpu().numpy()
    # An array's header states its length, so the entries are buffered in files until they are counted.
    with TemporaryFile(dir=path.parent) as data, TemporaryFile(dir=path.parent) as indices:
        counts = [0]
        for rows in scorer.influence.iter_matrix_rows(plan.beams):
            data.write(rows.data.astype("<f4", copy=False).data)
            indices.write(rows.indices.astype("<i4", copy=False).data)
            counts += np.diff(rows.indptr).tolist()
            progress(f"writing {path.name}", len(counts) - 1, len(scorer.voxels))
        np.savez(
            path,
            # With a wider type here, SciPy would widen the indices too.
            indptr=np.cumsum(counts).astype(np.int32 if sum(counts) < 2**31 else np.int64),
            shape=np.array([len(scorer.voxels), len(fluence)]),
            weights=objective.over[0].double().numpy(),
            target_gy=objective.prescription_gy.double().numpy(),
            fluence=fluence,
            voxel_mm=patient.grid.compute_points_mm(scorer.voxels.voxels) - patient.isocentre_mm,
        )
        with ZipFile(path, "a") as archive:
            _append_array(archive, "data", data, "<f4", sum(counts))
            _append_array(archive, "indices", indices, "<i4", sum(counts))


def _append_array(archive: ZipFile, name: str, values: IO[bytes], dtype: str, length: int) -> None:
    """Append the raw `values`, `length` items of `dtype`, to `archive` as the array `name`, and close `values`."""
    with values, archive.open(f"{name}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, {"descr": dtype, "fortran_order": False, "shape": (length,)})
        values.seek(0)
        shutil.copyfileobj(values, member, 2**22)
