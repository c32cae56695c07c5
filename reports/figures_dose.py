"""Dose wash with contours and beams in three planes, in radiological orientation."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.patheffects import withStroke

from beamzero.cases.patient import Patient
from beamzero.exports.fields import Field
from beamzero.planning.plan import PlanResult
from beamzero.reports.figures import to_data_uri

WINDOW_HU, AIR_HU = (-300, 500), -1000
WASH_COLOUR_MAP = "turbo"
WASH_MIN, WASH_MAX = 0.1, 1.1  # fractions of the highest prescription; the scale extends to a higher maximum
MAX_TARGET_DISTANCE_MM = 15.0  # planes through an isocentre that is further from every target could miss them all
VIEW_MARGIN = 1.36  # view width over the width of the region shown, which leaves room for the beams' labels
MIN_VIEW_MM = 150.0  # minimum width of the region shown
MIN_PROJECTED_LENGTH = 0.2  # a beam whose unit axis projects to a shorter length is not drawn
BEAM_COLOUR = "#ffe9a8"
LABEL_STYLE: dict[str, Any] = {"ha": "center", "va": "center", "bbox": {"color": "black", "pad": 1}}


@dataclass(frozen=True)
class Plane:
    """An anatomical viewing plane."""

    name: str
    axes: tuple[int, int]  # the LPS axes along the image's horizontal and vertical directions
    sides: str  # the patient's sides at the image's left, right, top and bottom

    @property
    def normal(self) -> int:
        return 3 - sum(self.axes)


# Grids are in LPS for every patient position, so the position changes the beams and not the images.
PLANES = (Plane("Axial", (0, 1), "RLAP"), Plane("Coronal", (0, 2), "RLSI"), Plane("Sagittal", (1, 2), "APSI"))


def get_displayed_hu(patient: Patient) -> np.ndarray:
    """Return the CT numbers [x, y, z] of `patient`, or an equivalent of its density if the case has none."""
    return 1000 * (patient.density - 1) if patient.case.hu is None else patient.case.hu


def render_dose_planes(plan: PlanResult, fields: list[Field], colours: dict[str, str]) -> str:
    """Return the figure of `draw_planes` as a data URI."""
    return to_data_uri(draw_planes(plan, fields, colours), raster=True)


def draw_planes(plan: PlanResult, fields: list[Field], colours: dict[str, str]) -> Figure:
    """Draw the dose of `plan` in `PLANES`, with the beams of `fields` and the contours named in `colours`."""
    highest_gy = max(plan.patient.targets.values())
    wash = ScalarMappable(
        Normalize(WASH_MIN * highest_gy, max(WASH_MAX * highest_gy, plan.checks.maximum.dose_gy)), WASH_COLOUR_MAP
    )
    figure, voxel = Figure((12, 4.8), facecolor="white"), _choose_shown_voxel(plan)
    for index, plane in enumerate(PLANES):
        axes = figure.add_axes((index * 0.335, 0.12, 0.33, 0.33 * 12 / 4.8), facecolor="black")
        _draw_anatomy(axes, plan, plane, voxel[plane.normal], wash, colours)
        _draw_beams(axes, plan, plane, fields)
    bar = figure.colorbar(wash, figure.add_axes((0.3, 0.065, 0.4, 0.03)), orientation="horizontal")
    bar.ax.text(-0.02, 0.5, "Dose (Gy)", ha="right", va="center", transform=bar.ax.transAxes)
    return figure


def _choose_shown_voxel(plan: PlanResult) -> np.ndarray:
    """Return the index [3] of the isocentre's voxel, or of the hottest target voxel if no target is near it."""
    patient = plan.patient
    point_mm = patient.isocentre_mm
    if np.linalg.norm(patient.target_mm - point_mm, axis=1).min() > MAX_TARGET_DISTANCE_MM:
        point_mm = patient.target_mm[plan.dose_gy.reshape(-1)[patient.target_voxels].argmax()]
    return np.rint((point_mm - patient.grid.origin_mm) / patient.grid.spacing_mm).astype(int)


def _draw_anatomy(
    axes: Axes, plan: PlanResult, plane: Plane, index: int, wash: ScalarMappable, colours: dict[str, str]
) -> None:
    """Draw slice `index` of `plane` on `axes`: the CT, the dose coloured by `wash`, and the contours in `colours`."""
    patient, grid = plan.patient, plan.patient.grid

    def get_slice(volume: np.ndarray) -> np.ndarray:
        return np.pad(volume.take(index, axis=plane.normal).T, 1)  # the padding closes contours at the edge

    u, v = (grid.origin_mm[a] + grid.spacing_mm[a] * np.arange(-1, grid.shape[a] + 1) for a in plane.axes)
    du, dv = (grid.spacing_mm[a] / 2 for a in plane.axes)
    extent = (u[0] - du, u[-1] + du, v[0] - dv, v[-1] + dv)
    body, dose_gy = get_slice(patient.case.body), get_slice(plan.dose_gy)
    grey = np.interp(np.where(body, get_slice(get_displayed_hu(patient)), AIR_HU), WINDOW_HU, (0, 1))[..., None]
    opacity = 0.42 * (dose_gy >= wash.norm.vmin)[..., None]
    image = grey * (1 - opacity) + wash.to_rgba(dose_gy)[..., :3] * opacity
    axes.imshow(image, origin="lower", extent=extent, interpolation="bilinear")
    framed = body if plane.normal == 2 else dose_gy >= wash.norm.vmin
    for name, colour in reversed(colours.items()):
        if (mask := get_slice(grid.build_mask(patient.drawn[name]))).any():
            framed |= mask
            outline = axes.contour(u, v, mask, [0.5], colors=colour, linewidths=1.3)
            outline.set_path_effects([withStroke(linewidth=2.3, foreground="black", alpha=0.7)])

    rows, columns = np.nonzero(framed if framed.any() else ~framed)
    ends_mm = np.array([(u[columns.min()], v[rows.min()]), (u[columns.max()], v[rows.max()])])
    (x, y), half_mm = ends_mm.mean(axis=0), VIEW_MARGIN * max(np.ptp(ends_mm, axis=0).max(), MIN_VIEW_MM) / 2
    flip = -1 if plane.sides[2] == "A" else 1  # y grows to posterior
    axes.set(xlim=(x - half_mm, x + half_mm), ylim=(y - flip * half_mm, y + flip * half_mm), xticks=[], yticks=[])
    depth_mm = grid.origin_mm[plane.normal] + index * grid.spacing_mm[plane.normal]
    axes.set_title(f"{plane.name}, {'xyz'[plane.normal]} = {depth_mm:.0f} mm", pad=3)
    for side, position in zip(plane.sides, ((0.025, 0.5), (0.975, 0.5), (0.5, 0.972), (0.5, 0.025)), strict=True):
        axes.text(*position, side, color="white", weight="bold", transform=axes.transAxes, **LABEL_STYLE)


def _draw_beams(axes: Axes, plan: PlanResult, plane: Plane, fields: list[Field]) -> None:
    """Draw the axis and edges of each of `fields`, projected onto `plane`. Equal projections share an arrow."""
    plane_axes, sad_mm = list(plane.axes), plan.task.setup.machine.sad_mm
    centre, half_mm = plan.patient.isocentre_mm[plane_axes], np.ptp(axes.get_xlim()) / 2
    middle = np.mean([axes.get_xlim(), axes.get_ylim()], axis=1)
    labels = defaultdict(list)
    for field in fields:
        to_source = field.axes[2, plane_axes]
        if np.linalg.norm(to_source) < MIN_PROJECTED_LENGTH:
            continue
        labels[round(np.degrees(np.arctan2(to_source[1], to_source[0]))) % 360].append(field.label)
        # The index of the jaw pair that opens across the projected axis.
        jaw = np.abs(field.axes[:2, plane_axes] @ [to_source[1], -to_source[0]]).argmax()
        for edge_mm in field.jaws_mm[jaw]:
            ends = np.array([sad_mm * to_source, edge_mm * field.axes[jaw, plane_axes]]) + centre
            axes.plot(*ends.T, color=BEAM_COLOUR, linewidth=0.5, alpha=0.3)
    for angle_deg, names in labels.items():
        direction = np.array([np.cos(np.radians(angle_deg)), np.sin(np.radians(angle_deg))])
        # Labels sit on a circle around the image's centre, inside the orientation letters.
        reach_mm = max(0.82 * half_mm - (centre - middle) @ direction, 0.2 * half_mm)
        axes.plot(*np.array([centre, centre + reach_mm * direction]).T, color=BEAM_COLOUR, linewidth=0.6, dashes=(5, 4))
        axes.annotate(
            "\n".join(names),
            centre + (reach_mm - 0.2 * half_mm) * direction,
            centre + reach_mm * direction,
            color=BEAM_COLOUR,
            fontsize=8,
            arrowprops={"arrowstyle": "-|>", "color": BEAM_COLOUR, "shrinkA": 0, "linewidth": 1.2},
            **LABEL_STYLE,
        )
    axes.plot(*centre, "+", color="white", markersize=9)
