"""Build table rows of plain numbers and text, for a CSV file or a data frame."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from beamzero.planning.goals.metrics import GoalResult

Record = dict[str, Any]


def format_beam_cells(gantry_deg: Sequence[float], couch_deg: Sequence[float]) -> Record:
    """Return the cells of `gantry_deg` and `couch_deg`, each as space-separated text."""
    return {
        "angles_deg": " ".join(f"{angle:g}" for angle in gantry_deg),
        "couch_deg": " ".join(f"{angle % 360:g}" for angle in couch_deg),
    }


def build_goal_cells(goals: Iterable[GoalResult]) -> Record:
    """Return the value of each of `goals` that could be assessed, by its label."""
    return {goal.label: goal.value for goal in goals if goal.met is not None}
