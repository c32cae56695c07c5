"""Draws the sphere of beam directions: the candidates, the excluded directions by reason, and the selected beams."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from beamzero.dose.geometry.constraints import Constraints
from beamzero.planning.directions import ExclusionReason
from beamzero.planning.plan import PlanResult
from beamzero.reports.figures import ACCENT, INK, MUTED, RULE

# The sign of y towards the viewer, and the patient's sides at the image's left and right.
HEMISPHERES = (("Sources in front of the patient", -1, "RL"), ("Sources behind the patient", 1, "LR"))
STYLES = {
    ExclusionReason.TRAVEL: ("beyond the couch's travel", "#1c2430", "v"),
    ExclusionReason.PATIENT: ("collides with the patient", "#e9a19b", "x"),
    ExclusionReason.COUCH: ("collides with the couch", "#a98467", "+"),
    ExclusionReason.UNSCANNED: ("enters through a cut end", "#d9a400", "^"),
    ExclusionReason.FIELD: ("exceeds the collimator", "#7a5195", "s"),
}


def draw_sphere(plan: PlanResult, coplanar: PlanResult | None, constraints: Constraints) -> Figure:
    """Draw the candidates of `plan` on two equal-area hemisphere maps, with the patient's head at the top.

    The beams of `plan` are numbered. The beams of `coplanar` and the directions that `constraints` forbid are marked.
    """
    figure, candidates = Figure((10, 5.9)), plan.task.rules.candidates
    groups = [group for group in _group_directions(plan, constraints) if len(group[3])]
    for index, (title, facing, sides) in enumerate(HEMISPHERES):
        axes = figure.add_axes((0.01 + index / 2, 0.14, 0.48, 0.81), xlim=(-1.14, 1.14), ylim=(-1.14, 1.14), aspect=1)
        axes.set_axis_off()
        axes.set_title(title, pad=2)
        axes.add_patch(Circle((0, 0), 1, fill=False, color=RULE))
        for side, position in zip(f"{sides}SI", ((-1.1, 0), (1.1, 0), (0, 1.08), (0, -1.09)), strict=True):
            axes.text(*position, side, color=MUTED, ha="center", va="center")
        for label, colour, marker, directions in groups:
            points = _project_lambert(directions, facing).T
            axes.plot(*points, marker, color=colour, markersize=3.2, mew=0.8, label=f"{label} ({len(directions)})")
        if coplanar:
            points = _project_lambert(coplanar.task.rules.candidates.directions[list(coplanar.beams)], facing).T
            axes.plot(*points, "D", color=INK, markerfacecolor="white", markersize=6, label="best coplanar plan")
        chosen = _project_lambert(candidates.directions[list(plan.beams)], facing)
        axes.plot(*chosen.T, "o", color=INK, markersize=13, label="this plan")
        for number, (x, y) in enumerate(chosen, start=1):
            if np.isfinite(x):
                axes.text(x, y, str(number), color="white", weight="bold", size=8, ha="center", va="center_baseline")
    figure.legend(*axes.get_legend_handles_labels(), loc="lower center", ncols=3)
    return figure


def _group_directions(plan: PlanResult, constraints: Constraints) -> list[tuple[str, str, str, np.ndarray]]:
    """Return the label, colour, marker and unit vectors [n, 3] of each category of direction."""
    rules, screening, candidates = plan.task.rules, plan.task.screening, plan.task.rules.candidates
    forbidden = constraints.mask_forbidden(candidates.gantry_deg, candidates.couch_deg) & ~rules.allowed
    shadowed = ~rules.allowed & ~forbidden
    groups = [("offered", ACCENT, ".", candidates.directions[rules.allowed])]
    if screening:
        groups += [
            (*STYLES[reason], screening.considered.directions[mask]) for reason, mask in screening.excluded.items()
        ]
    if plan.method != "given":  # with given angles, the rules bar only beams already drawn as excluded
        groups.append(("forbidden", "#aab2bd", "s", candidates.directions[forbidden]))
        groups.append(("metal or truncation", "#9b6bf2", "d", candidates.directions[shadowed]))
    return groups


def _project_lambert(directions: np.ndarray, facing: int) -> np.ndarray:
    """Return Lambert's azimuthal projection [n, 2] of `directions` [n, 3] onto the unit disc.

    `facing` is the sign of y towards the viewer. Directions on the far side give NaN.
    """
    height = facing * directions[:, 1:2]
    return np.where(height > -1e-9, directions[:, [0, 2]] * [-facing, 1] / np.sqrt(1 + np.abs(height)), np.nan)
