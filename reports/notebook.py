"""Renders a plan for display in a notebook."""

from __future__ import annotations

from beamzero.planning.plan import PlanResult
from beamzero.reports import figures, figures_plan
from beamzero.reports.render import render_template


def render_notebook_view(plan: PlanResult) -> str:
    """Return an HTML fragment with the angles, goals and DVHs of `plan`. No baseline is computed."""
    colours = figures_plan.assign_structure_colours(plan.patient)
    with figures.use_style():
        picture = figures_plan.render_dvhs(plan, None, colours)
    return render_template("notebook.html", plan=plan, colours=colours, picture=picture)
