"""A plan's dose-volume histograms, gantry circle and fluence maps."""

from __future__ import annotations

import numpy as np
from matplotlib.figure import Figure
from matplotlib.projections.polar import PolarAxes

from beamzero.cases.patient import Patient
from beamzero.dose.geometry.constraints import Constraints
from beamzero.dose.geometry.frame import measure_arc_deg
from beamzero.exports.fields import Field
from beamzero.planning.goals.metrics import compute_dvh_levels_gy
from beamzero.planning.plan import PlanResult
from beamzero.planning.robustness import Robustness
from beamzero.reports.colours import extend_colours
from beamzero.reports.figures import ACCENT, INK, MUTED, ORGAN_COLOURS, TARGET_COLOURS, to_data_uri

INNER, OUTER = 0.35, 1.0  # radii of the gantry circle at zero probability and at the maximum probability
MAPS_PER_ROW = 5


def assign_structure_colours(patient: Patient) -> dict[str, str]:
    """Return a distinct colour for each target and matched organ of `patient`, by protocol name."""
    organs = [name for name in patient.matched if name not in patient.targets]
    colours = dict(zip(patient.targets, TARGET_COLOURS, strict=False)) | dict(zip(organs, ORGAN_COLOURS, strict=False))
    colours = extend_colours(colours, patient.matched)
    return {name: colours[name] for name in (*patient.targets, *organs)}


def render_dvhs(
    plan: PlanResult, other_gy: np.ndarray | None, colours: dict[str, str], shifted: Robustness | None = None
) -> str:
    """Return a data URI of the dose-volume histograms of the structures in `colours`.

    The curves of `plan` are solid, those of the dose grid `other_gy` dashed, and the range in `shifted` is a band.
    """
    figure = Figure((6, 3.9))
    axes = figure.add_axes((0.1, 0.12, 0.88, 0.86))
    levels_gy = compute_dvh_levels_gy(plan.patient, plan.dose_gy, plan.dose_gy if other_gy is None else other_gy)
    for name, colour in colours.items():
        for dose_gy, line, width in ((plan.dose_gy, "-", 1.0 if shifted else 1.6), (other_gy, "--", 1.0)):
            if dose_gy is not None:
                percent = plan.patient.sample_dose(dose_gy, name).compute_dvh(levels_gy)
                axes.plot(levels_gy, percent, line, color=colour, linewidth=width)
        if shifted:
            axes.fill_between(shifted.levels_gy, *shifted.bands[name], color=colour, alpha=0.25, linewidth=0)
    axes.set(xlabel="Dose (Gy)", ylabel="Volume (%)", xlim=(0, levels_gy[-1]), ylim=(0, 102))
    axes.grid()
    return to_data_uri(figure)


def render_gantry(plan: PlanResult, policy: np.ndarray | None, constraints: Constraints) -> str:
    """Return the figure of `draw_gantry_circle` as a data URI."""
    return to_data_uri(draw_gantry_circle(plan, policy, constraints))


def draw_gantry_circle(plan: PlanResult, policy: np.ndarray | None, constraints: Constraints) -> Figure:
    """Draw the beams of `plan`, the probabilities `policy` [candidates] and the sectors that `constraints` forbid.

    The view is from the foot of the couch: 0° is at the top, and angles increase clockwise.
    """
    figure = Figure((5, 5.3))
    axes = PolarAxes(figure, (0.12, 0.17, 0.76, 0.76 * 5 / 5.3), theta_offset=np.pi / 2, theta_direction=-1)
    figure.add_axes(axes)
    rules, around_deg = plan.task.rules, np.linspace(0, 360, 721)
    gantry_deg = rules.candidates.gantry_deg
    by_user = constraints.mask_forbidden(gantry_deg) & ~rules.allowed
    forbidden = constraints.mask_forbidden(around_deg) & by_user.any()
    excluded = (~rules.allowed & ~by_user)[measure_arc_deg(around_deg[:, None], gantry_deg).argmin(axis=1)]
    for where, colour, label in ((forbidden, "#c9ced6", "forbidden"), (excluded, "#f5c6a5", "metal or truncation")):
        if where.any():
            axes.fill_between(np.radians(around_deg), INNER, OUTER, where.tolist(), color=colour, lw=0, label=label)
    if policy is not None:
        heights = 0.95 * (OUTER - INNER) * policy / policy.max()
        label = f"policy (peak {policy.max():.1%})"
        # One NaN-separated line is drawn many times faster than a line for each candidate.
        bars = np.column_stack([np.full_like(heights, INNER), INNER + heights, np.full_like(heights, np.nan)]).ravel()
        angles, width = np.radians(gantry_deg).repeat(3), min(300 / len(policy), 5)
        axes.plot(angles, bars, color=ACCENT, lw=width, alpha=0.7, solid_capstyle="butt", label=label)
    chosen = np.radians(plan.angles_deg)
    axes.vlines(chosen, INNER, OUTER, INK, linewidth=1.3, label="beams")
    axes.plot(chosen, np.full_like(chosen, OUTER), "o", color=INK, markersize=6, clip_on=False)
    axes.set(ylim=(0, OUTER), yticks=[INNER], yticklabels=[])
    axes.set_thetagrids(range(0, 360, 30))
    for side, angle_deg in zip("ALPR", rules.candidates.to_gantry_deg(np.arange(0, 360, 90)), strict=True):
        axes.text(np.radians(angle_deg), 0.7 * INNER, side, color=MUTED, ha="center", va="center")
    figure.legend(loc="lower center", ncols=2)
    return figure


def render_fluence_maps(fields: list[Field]) -> str:
    """Return a data URI of the beam's-eye-view fluence of `fields`, on a common colour scale."""
    maps = [(field, field.fluence) for field in fields if field.fluence is not None]
    rows = -(-len(maps) // MAPS_PER_ROW)
    columns = max(-(-len(maps) // rows), 4)
    half_mm = 1.05 * np.abs([field.jaws_mm for field in fields]).max(axis=(0, 2))
    height = rows * (float(np.clip(half_mm[1] / half_mm[0], 0.5, 2)) * 9 / columns + 0.5) + 0.4
    figure = Figure((12, height))
    spacing = {"left": 0.055, "right": 0.92, "bottom": 0.45 / height, "top": 1 - 0.3 / height, "wspace": 0.22}
    cells = figure.add_gridspec(rows, columns, hspace=0.3, **spacing)
    peak = max(max(float(np.nanmax(fluence)) for _, fluence in maps), 1e-12)
    for index, (field, fluence) in enumerate(maps):
        axes = figure.add_subplot(cells[index], facecolor="#eef0f3")
        image = axes.pcolormesh(*field.edges_mm, 100 * fluence.T / peak, cmap="magma", vmin=0, vmax=100)
        axes.set_aspect("equal")
        axes.set(xlim=(-half_mm[0], half_mm[0]), ylim=(-half_mm[1], half_mm[1]), title=field.label)
        axes.set(xlabel="X (mm)" * (index + columns >= len(maps)), ylabel="Y (mm)" * (index % columns == 0))
        axes.locator_params(nbins=4)
    scale = figure.add_axes((0.935, spacing["bottom"], 0.012, spacing["top"] - spacing["bottom"]))
    figure.colorbar(image, scale, label="% of the peak")
    return to_data_uri(figure, raster=True)
