"""DICOM exports: a structure set, with its CT series, its plan and its dose if they are there."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import cast, get_args

import numpy as np

from beamzero.cases.case import Case, Position
from beamzero.cases.digest import compute_digest
from beamzero.cases.geometry import resample
from beamzero.cases.geometry.structure import Grid
from beamzero.cases.readers.assemble import append_notes, assemble_case, crop_if_resampled, find_body_contour
from beamzero.cases.readers.dicom.clinic import attach_clinic_plan, read_clinic_plan
from beamzero.cases.readers.dicom.contours import compute_slab_bounds_mm, rasterise_outline
from beamzero.cases.readers.dicom.index import select_case_files
from beamzero.cases.readers.dicom.series import sort_series
from beamzero.cases.readers.dicom.structure_set import (
    Roi,
    drop_unused_bolus,
    get_declared_overrides,
    read_structure_set,
)
from beamzero.errors import InputError

AIR_MARGIN_MM = 9.0


def _infer_geometry(rois: dict[str, Roi]) -> tuple[np.ndarray, resample.Edges]:
    """Return slice positions, from the longest of `rois`, and cell edges for a structure set without images."""
    outlines = [roi.outline for roi in rois.values() if roi.outline.polygons]
    slices_mm = max((outline.planes_mm for outline in outlines), key=len, default=np.zeros(0))
    if len(slices_mm) < 2:
        raise InputError("there is no CT, and no structure is drawn on more than one slice")
    corners_mm = np.concatenate([outline.compute_bounds_mm() for outline in outlines])
    lows_mm, highs_mm = corners_mm.min(axis=0) - AIR_MARGIN_MM, corners_mm.max(axis=0) + AIR_MARGIN_MM
    step_mm = resample.DOSE_SPACING_MM
    x, y = (np.arange(low, high + step_mm, step_mm) for low, high in zip(lows_mm, highs_mm, strict=True))
    slabs = np.concatenate([compute_slab_bounds_mm(outline.planes_mm, slices_mm) for outline in outlines], axis=None)
    count = max(1, round(np.ptp(slabs) / np.median(np.diff(slices_mm))))
    if np.ptp(slabs) / count < resample.NATIVE_SPACING_RANGE_MM[0]:
        count = max(1, round(np.ptp(slabs) / step_mm))
    return slices_mm, (x, y, np.linspace(slabs.min(), slabs.max(), count + 1))


def _choose_position(scan_position: str | None, plan_position: str | None) -> tuple[Position, list[str]]:
    """Return the patient position and notes. `plan_position` takes precedence over `scan_position`.

    A patient can be scanned head first and treated feet first.
    """
    position = str(plan_position or scan_position or "")
    if not position:
        return "HFS", ["No patient position is recorded: head first supine is assumed."]
    if position not in get_args(Position):
        raise InputError(f"the patient position is {position}; only HFS, HFP, FFS and FFP can be planned")
    differs = scan_position and scan_position != position
    notes = [f"The scan is {scan_position} but the plan is {position}: the plan's position is used."] if differs else []
    return cast(Position, position), notes


def read_dicom(path: Path, grid: Grid | None = None) -> Case:
    """Read the export at `path`: a directory, or the structure set, plan or CT slice to use among its files."""
    selection = select_case_files(path)
    series = sort_series(selection.slices) if selection.slices else None
    rois, notes = read_structure_set(selection.structure_set.path, selection.frame)
    plan = read_clinic_plan(selection, rois)
    position, position_notes = _choose_position(
        selection.scan.tags.get("PatientPosition") if selection.scan else None, plan.position
    )
    rois, bolus_notes = drop_unused_bolus(rois, plan.bolus)
    overrides, override_notes = get_declared_overrides(rois, plan.bolus)

    slices_mm, edges = (series.slices_mm, series.edges) if series else _infer_geometry(rois)
    grid = grid or resample.choose_dose_grid(edges)
    hu = series.read_hu(grid) if series else None
    rasterised, filled = {}, []
    for key, roi in rois.items():
        rasterised[key], is_filled = rasterise_outline(roi.outline, slices_mm, grid, roi.kind)
        if is_filled:
            filled.append(key)
    name = path.stem if path.suffix.lower() == ".dcm" and path.is_file() else path.name
    try:
        case = assemble_case(name, grid, rasterised, hu, overrides=overrides)
    except InputError as error:  # a structure that was left out may be the cause
        raise InputError(" ".join([f"{error}.", *notes]) if notes else str(error)) from error
    case, dose_notes = attach_clinic_plan(
        replace(crop_if_resampled(case, edges), position=position), plan, selection, rois
    )
    if not series and (body := find_body_contour(case.structures)):  # the grid then moves with the other structures
        case = replace(case, anatomy_digest=compute_digest(rois[body].outline.polygons))
    if series:
        notes += series.build_notes()
    elif selection.scan:
        notes.append(f"The scan is {selection.scan.modality}, which is not in HU: only its patient position is used.")
    if filled:
        notes.append(f"Drawn on some slices only, and filled in between: {', '.join(filled)}.")
    notes += [*bolus_notes, *override_notes, *position_notes, *plan.notes, *dose_notes]
    return append_notes(case, [*selection.notes, *notes])
