"""Estimates a machine's time to deliver control points and to move between beams. Acceleration is neglected."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from beamzero.cases.control_points import ControlPoints
from beamzero.cases.geometry.structure import Point
from beamzero.dose.geometry.frame import BeamFrame, to_signed_deg
from beamzero.dose.machine.linac import Linac, Motion


class _Position(NamedTuple):
    """A position of the gantry and the couch."""

    gantry_deg: float  # signed, as the gantry cannot pass 180°
    couch_deg: float
    isocentre_mm: Point | None = None


def compute_beam_on_s(beam: ControlPoints, linac: Linac, mu_per_min: float | None = None) -> float:
    """Return the time from the first control point of `beam` to the last, at `mu_per_min` or else at that of `linac`.

    Each interval takes as long as the slowest of the dose rate, the gantry, and the leaves and jaws.
    """
    times_s = (
        60 * np.diff(beam.cumulative_mu) / (mu_per_min or linac.output.mu_per_min),
        np.abs(np.diff(beam.gantry_deg)) / linac.motion.gantry_deg_per_s,
        beam.travel_mm / linac.mlc.speed_mm_per_s,
    )
    return float(np.max(times_s, axis=0).sum())


def compute_move_time_s(before: ControlPoints, after: ControlPoints, linac: Linac) -> float:
    """Return the time of the gantry and couch moves from the end of `before` to the start of `after`."""
    return _compute_path_time_s([_get_end_positions(before)[1], _get_end_positions(after)[0]], linac.motion)


def get_couch_sort_key(couch_deg: float) -> tuple[bool, float]:
    """Return the key that sorts couch angles into delivery order: 0° first, and then from −90° to 90°."""
    return couch_deg != 0, float(to_signed_deg(couch_deg))


def compute_total_move_time_s(arcs: Sequence[ControlPoints], frames: Sequence[BeamFrame], motion: Motion) -> float:
    """Return the time of the moves between `arcs`, in their order, and then between the static beams `frames`.

    Static beams are grouped by couch angle, with 0° first. Each group is delivered in one pass of the gantry, from the
    nearer end.
    """
    arc_ends = [_get_end_positions(arc) for arc in arcs]
    path = [position for ends in arc_ends for position in ends]
    ordered = sorted(frames, key=lambda frame: get_couch_sort_key(frame.couch_deg))
    for couch_deg, group in groupby(ordered, lambda frame: frame.couch_deg):
        angles_deg = [float(-to_signed_deg(-frame.gantry_deg)) for frame in group]
        ends = [_Position(min(angles_deg), couch_deg), _Position(max(angles_deg), couch_deg)]
        path += ends[::-1] if path and path[-1].gantry_deg > (min(angles_deg) + max(angles_deg)) / 2 else ends
    return _compute_path_time_s(path, motion) - sum(_compute_path_time_s(ends, motion) for ends in arc_ends)


def _compute_path_time_s(path: Sequence[_Position], motion: Motion) -> float:
    """Return the time to move through the positions of `path`. The gantry waits for the couch."""
    travel_deg = sum(abs(end.gantry_deg - start.gantry_deg) for start, end in pairwise(path))
    couch_move_count = sum(start[1:] != end[1:] for start, end in pairwise(path))
    return float(travel_deg / motion.gantry_deg_per_s + couch_move_count * motion.couch_move_s)


def _get_end_positions(beam: ControlPoints) -> list[_Position]:
    """Return the first and the last position of `beam`, with the middle of its gantry range in (−180°, 180°]."""
    middle_deg = (beam.gantry_deg.min() + beam.gantry_deg.max()) / 2
    ends_deg = beam.gantry_deg[[0, -1]] - middle_deg - to_signed_deg(-middle_deg)
    return [_Position(angle_deg, beam.couch_deg, beam.isocentre_mm) for angle_deg in ends_deg]
