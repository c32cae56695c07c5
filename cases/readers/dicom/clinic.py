"""Attaches the clinic's RTPLAN and RTDOSE to a case."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

import numpy as np

from beamzero.cases.case import Case
from beamzero.cases.readers.dicom.dose import read_dose
from beamzero.cases.readers.dicom.dose_references import format_doses
from beamzero.cases.readers.dicom.dose_selection import choose_doses, is_plan_sum
from beamzero.cases.readers.dicom.index import MAX_LISTED_COUNT, Selection
from beamzero.cases.readers.dicom.plan import ClinicPlan, read_plan
from beamzero.cases.readers.dicom.structure_set import Roi
from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.errors import InputError


def read_clinic_plan(selection: Selection, rois: dict[str, Roi]) -> ClinicPlan:
    """Return the RTPLAN of `selection`. Unless there is exactly one, only the result's `ambiguity` can be set."""
    if selection.requested_dose and is_plan_sum(selection.requested_dose):
        return ClinicPlan(ambiguity="the RTDOSE is a sum of plans")
    if len(selection.plans) == 1:
        return read_plan(selection.plans[0].path, rois, selection.structure_set.uid)
    plans = []
    for header in selection.plans[:MAX_LISTED_COUNT]:
        with suppress(InputError):  # a plan that is not in use may be damaged
            plans.append(read_plan(header.path, rois, selection.structure_set.uid))
    if not any(plan.doses or plan.ambiguity for plan in plans):
        return ClinicPlan()
    summaries = "; ".join(format_doses(plan.doses, plan.fractions) for plan in plans)
    return ClinicPlan(
        ambiguity=f"there are {len(selection.plans)} RTPLANs ({summaries}), and none is given as the case"
    )


def _read_clinic_dose(case: Case, plan: ClinicPlan, selection: Selection) -> tuple[np.ndarray | None, list[str]]:
    """Return the RTDOSE of `selection` in Gy on `case.grid`, or None if it is not that of `plan`, and notes."""
    frames = {selection.frame or "", *(selection.scan.frames if selection.scan else ())}
    try:
        with wrap_parse_errors(selection.structure_set.path.parent, "RTDOSE headers"):
            grids, notes = choose_doses(selection.doses, frames, selection.plans, plan.groups, selection.requested_dose)
    except InputError:  # its message names the directory
        return None, ["An RTDOSE is damaged, so none is shown."]
    dose_gy, read_notes = read_dose(grids, case, plan)
    return dose_gy, read_notes if grids and dose_gy is None else notes + read_notes


def _get_unsupported_reason(plan: ClinicPlan, selection: Selection) -> str | None:
    """Return why `plan` has no beams to compute, or None if it has some or `selection` has no RTPLAN."""
    if plan.beams or not selection.plans:
        return None
    return plan.unsupported_reason or plan.ambiguity or "there are several RTPLANs, and none is given as the case"


def attach_clinic_plan(
    case: Case, plan: ClinicPlan, selection: Selection, rois: dict[str, Roi]
) -> tuple[Case, list[str]]:
    """Return `case` with `plan`, the dose of `selection` and the ROI numbers, and the notes on that dose.

    The dose is sampled on `case.grid`, so `case` must be cropped already.
    """
    clinic_dose_gy, dose_notes = _read_clinic_dose(case, plan, selection)
    is_coplanar = not any(couch_deg for _, couch_deg in plan.angles_deg)
    case = replace(
        case,
        isocentre_mm=plan.isocentre_mm,
        clinic_angles_deg=tuple(gantry_deg for gantry_deg, _ in plan.angles_deg) if is_coplanar else (),
        clinic_noncoplanar_deg=() if is_coplanar else plan.angles_deg,
        clinic_machine_name=plan.machine_name,
        clinic_dose_gy=clinic_dose_gy,
        clinic_beams=plan.beams,
        clinic_unsupported_reason=_get_unsupported_reason(plan, selection),
        plan_doses=plan.doses,
        plan_fractions=plan.fractions,
        plan_group_fractions=tuple(group.fraction_count for group in plan.groups if group.fraction_count),
        plan_ambiguity=plan.ambiguity,
        plan_z_range_mm=plan.z_range_mm,
        dicom_source=selection.structure_set.path,
        roi_numbers=tuple((name, roi.number) for name, roi in rois.items()),
    )
    return case, dose_notes
