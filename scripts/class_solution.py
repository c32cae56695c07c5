"""`beamzero class-solution`."""

from __future__ import annotations

from dataclasses import replace

from beamzero.cases.cohort import list_cases
from beamzero.cases.planned_case import load_planned_case
from beamzero.errors import InputError
from beamzero.planning.studies.class_solution import fit_class_solution
from beamzero.planning.task import PlanningInputs
from beamzero.scripts.cli.options import parse_options
from beamzero.scripts.cli.schemas import ClassSolutionCommand
from beamzero.scripts.cli.terminal import show_progress


def run(options: list[str]) -> None:
    """Fit a class solution to the cohort in the command-line `options`, and print it as protocol YAML."""
    config = parse_options(ClassSolutionCommand, options)
    if config.geometry != "coplanar":
        raise InputError("a class solution is coplanar; geometry=noncoplanar is for plan and evaluate")
    # One patient's metal must not constrain the shared set. Planning moves a beam that is excluded for a patient.
    config = replace(config, constraints=replace(config.constraints, avoid_artefacts=False))
    sources = list_cases(config.cases, config.count, "train")
    cases = (load_planned_case(source, config, config.dose_grid_mm) for source in sources)
    tasks = [PlanningInputs.from_case(case, config).build_task(config) for case in cases]
    with show_progress() as progress:
        angles_deg, ratio = fit_class_solution(tasks, config, progress)
    print(f"# Mean J is {ratio:.3f} of equispaced beams' on {len(tasks)} patients. For the protocol:")
    print(f"class_solutions_deg: [[{', '.join(f'{angle:g}' for angle in angles_deg)}]]")
