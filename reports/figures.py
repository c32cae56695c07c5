"""The shared style of the reports' figures, and their encoding as data URIs.

Structure and case names go in the HTML legends and tables, because a browser has every glyph.
"""

from __future__ import annotations

import base64
import io
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from itertools import cycle

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from beamzero.planning.goals.metrics import GoalResult

INK, MUTED, RULE, ACCENT = "#1c2430", "#5b6675", "#dfe3e8", "#1f6fd0"
TARGET_COLOURS = ("#e6194b", "#f58231", "#e040c8", "#a52a2a")
# Each colour is visible on both a white background and a dark CT image.
ORGAN_COLOURS = (
    "#2f80ed", "#2fb344", "#00b8d4", "#9b6bf2", "#c9a800",
    "#b9773e", "#14a085", "#f08fb0", "#8fb400", "#8494a7",
)  # fmt: skip
METHOD_COLOURS = (
    "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#5b6675", "#e69f00", "#56b4e9",
    "#7b3fc4", "#8c564b", "#8fb400", "#e6194b", "#1c2430", "#00b8d4", "#b0b7c0",
)  # fmt: skip
WARNING = "#b3261e"
MIN_AXIS_SPAN = {"Gy": 2.0, "%": 2.0, "cc": 2.0, "": 0.1}  # by unit, so that noise does not look like a trend
PNG_COMPRESSION = 2  # of 9; higher levels take longer than the drawing, for a slightly smaller file
STYLE = {
    "text.parse_math": False,
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": INK,
    "axes.edgecolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # automatic title positioning would lay out the axes a second time
    "grid.color": RULE,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "legend.frameon": False,
    "savefig.dpi": 160,
    "svg.hashsalt": "beamzero",
}


def use_style() -> AbstractContextManager[None]:
    """Return a context that applies `STYLE` and ignores the user's Matplotlib settings."""
    return matplotlib.style.context(["default", STYLE])


def assign_colours(names: Iterable[str], palette: Sequence[str] = ORGAN_COLOURS) -> dict[str, str]:
    """Return a colour for each of `names`, cycling through `palette`."""
    return dict(zip(names, cycle(palette)))


def mark_limit(axes: Axes, axis: str, goal: GoalResult) -> None:
    """Set the range of `axis` ("x" or "y") and shade the values that miss `goal`.

    The range is extended to the goal's limit unless that lies far outside the data.
    """
    low, high = axes.get_xlim() if axis == "x" else axes.get_ylim()
    limit, padding = goal.goal.limit, max(MIN_AXIS_SPAN[goal.unit] - (high - low), 0) / 2
    low, high = low - padding, high + padding
    span = high - low
    if low - span < limit < high + span:
        low, high = min(low, limit - 0.1 * span), max(high, limit + 0.1 * span)
    shade = axes.axvspan if axis == "x" else axes.axhspan
    shade(limit, max(high, limit) if goal.goal.at_least is None else min(low, limit), color=WARNING, alpha=0.08, lw=0)
    axes.set(**{f"{axis}lim": (max(low, -0.03 * span), high)})


def to_data_uri(figure: Figure, raster: bool = False) -> str:
    """Return `figure` as a base64 data URI: PNG if `raster`, or else SVG."""
    buffer = io.BytesIO()
    if raster:
        figure.savefig(buffer, format="png", pil_kwargs={"compress_level": PNG_COMPRESSION})
    else:
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/{'png' if raster else 'svg+xml'};base64,{base64.b64encode(buffer.getvalue()).decode()}"
