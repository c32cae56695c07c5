"""Draws the README's figure: the default non-coplanar plan of one patient.

python -m beamzero.benchmarks.figures.example_plan openkbp/validation/pt_201 docs/plan.jpg
"""

from __future__ import annotations

import sys

from beamzero.cases.cohort import load_case
from beamzero.exports.fields import build_fields
from beamzero.planning.config import PlanConfig
from beamzero.planning.plan import build_plan
from beamzero.planning.selection import select_beams
from beamzero.planning.task import PlanningInputs
from beamzero.reports import figures
from beamzero.reports.figures_dose import draw_planes
from beamzero.reports.figures_plan import assign_structure_colours


def main(source: str, out: str) -> None:
    config = PlanConfig(geometry="noncoplanar")
    plan = build_plan(select_beams(PlanningInputs.from_case(load_case(source), config), config))
    print("Beams:", *plan.labels)
    with figures.use_style():
        draw_planes(plan, build_fields(plan), assign_structure_colours(plan.patient)).savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
