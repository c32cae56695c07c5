"""Chooses, by their headers, the RTDOSE files whose sum is the dose of the case's plan."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from beamzero.cases.readers.dicom.headers import Header
from beamzero.cases.readers.dicom.plan import FractionGroup

# In order of preference. A *_SESSION dose is that of one fraction; the others are of all fractions (PS3.3 C.8.8.3).
SUMMATION_TYPES = ("PLAN", "FRACTION", "BEAM", "FRACTION_SESSION", "BEAM_SESSION")
STACK_KEYWORDS = ("DoseSummationType", "Rows", "Columns", "PixelSpacing", "ImageOrientationPatient")


@dataclass(frozen=True)
class DoseGrid:
    """One three-dimensional dose: a multi-frame file, or the single-frame files of one series."""

    files: tuple[Header, ...]
    scale: int = 1  # the fraction count, if the files hold the dose of one fraction

    @property
    def summation_type(self) -> str:
        return str(self.files[0].tags.get("DoseSummationType"))


GridSelection = tuple[list[DoseGrid], list[str]]  # the grids to add, and notes


def is_plan_sum(dose: Header) -> bool:
    """Return whether `dose` is an RTDOSE of several plans."""
    is_typed = dose.tags.get("DoseSummationType") == "MULTI_PLAN"
    return dose.modality == "RTDOSE" and (is_typed or len(dose.references) > 1)


def _list_referenced_beams(dose: Header) -> tuple[tuple[int, tuple[int, ...]], ...]:
    """Return each fraction group number that `dose` references, with its beam numbers. A missing number is 0."""
    plans = dose.tags.get("ReferencedRTPlanSequence", ())
    return tuple(
        (
            int(group.get("ReferencedFractionGroupNumber") or 0),
            tuple(int(beam.get("ReferencedBeamNumber") or 0) for beam in group.get("ReferencedBeamSequence", ())),
        )
        for plan in plans
        for group in plan.get("ReferencedFractionGroupSequence", ())
    )


def _stack_frames(doses: list[Header]) -> list[DoseGrid]:
    """Return the three-dimensional grids in `doses`. Files without pixels, and isolated planes, are in none."""
    grids, stacks = [], defaultdict(list)
    for dose in doses:
        if int(dose.tags.get("NumberOfFrames") or 1) > 1:
            grids.append(DoseGrid((dose,)))
        elif dose.tags.get("Rows"):
            layout = tuple(str(dose.tags.get(keyword)) for keyword in STACK_KEYWORDS)
            stacks[dose.series, tuple(dose.references), _list_referenced_beams(dose), layout].append(dose)
    return grids + [DoseGrid(tuple(files)) for files in stacks.values() if len(files) > 1]


def _list_covered_beams(grid: DoseGrid, groups: Sequence[FractionGroup]) -> list[tuple[FractionGroup, int]]:
    """Return the (fraction group, beam number) pairs whose dose is in `grid`. Number 0 stands for a beamless group."""
    references = _list_referenced_beams(grid.files[0]) or ((0, ()),)
    is_per_beam = grid.summation_type.startswith("BEAM")
    return [
        (group, beam_number)
        for group_number, beam_numbers in references
        for group in groups
        if len(groups) == 1 or group_number == group.number or (is_per_beam and not group_number)
        for beam_number in group.beam_numbers or (0,)
        if not is_per_beam or beam_number in beam_numbers
    ]


def _select_complete_grids(grids: list[DoseGrid], groups: Sequence[FractionGroup]) -> list[DoseGrid]:
    """Return those of `grids` that hold treatment beams, scaled to all fractions, if each beam is in exactly one."""
    chosen, counts = [], Counter[tuple[FractionGroup, int]]()
    for grid in grids:
        covered = _list_covered_beams(grid, groups)
        counts.update(covered)
        scales = {group.fraction_count if grid.summation_type.endswith("SESSION") else 1 for group, _ in covered}
        if len(scales) > 1 or None in scales:
            return []
        chosen += [DoseGrid(grid.files, scale) for scale in scales if scale]
    expected = Counter((group, number) for group in groups for number in group.beam_numbers or (0,))
    return chosen if counts == expected else []


def _choose_single(grids: list[DoseGrid]) -> GridSelection:
    """Return `grids` if there is at most one, and otherwise no grid and a note."""
    if len(grids) > 1:
        return [], [f"There are {len(grids)} plan doses, so none is shown; give the one you mean as the case."]
    return grids, []


def _choose_for_plan(
    grids: list[DoseGrid], groups: Sequence[FractionGroup], requested: DoseGrid | None
) -> GridSelection:
    """Return the whole plan's dose among `grids`. A `requested` grid is completed by others of its summation type."""
    for summation_type in [requested.summation_type] if requested else SUMMATION_TYPES:
        of_type = [grid for grid in grids if grid.summation_type == summation_type]
        if summation_type == "PLAN" and of_type:
            return _choose_single([requested] if requested else of_type)
        narrower = (
            [[requested], [grid for grid in of_type if grid.files[0].series == requested.files[0].series]]
            if requested
            else []
        )
        for subset in (*narrower, of_type):
            if chosen := _select_complete_grids(subset, groups):
                is_scaled = summation_type.endswith("SESSION")
                return chosen, ["The RTDOSE is of one fraction, so it is multiplied by their number."] * is_scaled
    part = "beam" if any(grid.summation_type.startswith("BEAM") for grid in grids) else "fraction group"
    return [], [
        f"The RTDOSE files are not shown: there is not one for each {part} of the plan, or they are of one fraction "
        "and the plan states no number of fractions."
    ]


def _choose_without_plan(grids: list[DoseGrid], has_several_plans: bool) -> GridSelection:
    """Return the one of `grids` that is evidently the dose of a whole course, when no RTPLAN is in use."""
    whole = [grid for grid in grids if grid.summation_type == "PLAN"]
    whole = whole or [grid for grid in grids if grid.summation_type == "FRACTION"]
    if not whole:
        return [], ["The RTDOSE files are of single beams or fractions, and no plan is in use, so they are not shown."]
    if has_several_plans and len(whole) == 1:
        return [], ["The RTDOSE is that of one of several plans, so it is not shown; give it as the case to use both."]
    if len(whole) == 1 and whole[0].summation_type == "FRACTION":
        return whole, ["The RTDOSE is of one fraction group. Without its RTPLAN, that is taken as the whole course."]
    return _choose_single(whole)


def choose_doses(
    doses: list[Header],
    frames: set[str],
    plans: list[Header],
    groups: Sequence[FractionGroup],
    requested: Header | None,
) -> GridSelection:
    """Return the grids whose sum is the dose of the whole plan, with a note if there are `doses` but none fits.

    `frames` are the case's frames of reference. `plans` holds the plan in use, whose fraction groups are `groups`;
    it has several entries if none was chosen. `requested` is the one of `doses` that the user passed as the case.
    """
    if not doses:
        return [], []
    plan = plans[0] if len(plans) == 1 else None
    physical = [
        dose
        for dose in doses
        if frames.intersection(dose.frames)
        and (dose.tags.get("DoseUnits"), dose.tags.get("DoseType") or "PHYSICAL") == ("GY", "PHYSICAL")
        and (dose.tags.get("DoseSummationType") in SUMMATION_TYPES or is_plan_sum(dose))
    ]
    if plan:
        referencing = [dose for dose in physical if dose.has_reference_to(plan)]
        has_plan_dose = not requested and not all(map(is_plan_sum, referencing))
        physical = (
            referencing
            if has_plan_dose
            else [dose for dose in physical if dose.has_reference_to(plan) or not dose.references]
        )
    if not physical or (requested and requested not in physical):
        count = 1 if requested else len(doses)
        return [], [f"{count} RTDOSE file(s) are not shown: none is the physical dose of this case's whole plan in Gy."]
    grids = _stack_frames(physical)
    requested_grid = next((grid for grid in grids if requested in grid.files), None)
    if not grids or (requested and not requested_grid):
        return [], ["The RTDOSE holds a single plane or no dose grid, so it is not shown."]
    single_plan = [grid for grid in grids if not is_plan_sum(grid.files[0])]
    if not single_plan or (requested and is_plan_sum(requested)):
        plan_count = len((requested or grids[0].files[0]).references)
        summary = f"The RTDOSE is the sum of {plan_count if plan_count > 1 else 'several'} plans"
        if requested_grid:
            return [requested_grid], [f"{summary}, and is judged against the prescription of the whole course."]
        cause = "while the prescription is that of 1 plan" if plan else "not the dose of one"
        return [], [f"{summary}, {cause}, so it is not shown; give it as the case to plan the whole course."]
    if plan:
        return _choose_for_plan(single_plan, groups, requested_grid)
    return _choose_without_plan([requested_grid] if requested_grid else single_plan, len(plans) > 1)
