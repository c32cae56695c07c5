"""Reads water-tank depth doses and profiles from a CSV file, and predicts them for a machine."""

from __future__ import annotations

import csv
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from beamzero.cases.readers.parsing import wrap_parse_errors
from beamzero.dose.machine.model import Machine
from beamzero.errors import InputError

NUMBERS = ("ssd_mm", "field_mm", "depth_mm", "off_axis_mm", "percent")
COLUMNS = ("curve", *NUMBERS)
SEPARATORS = ",;\t"
MAX_HEADER_LINE, MAX_HEADER_LENGTH, MIN_POINT_COUNT = 50, 1000, 5
MIN_SSD_MM = 300.0  # less is a distance in cm, or has a thousands separator


@dataclass(frozen=True)
class Scan:
    """One depth dose (percent of its maximum) or profile (percent of its centre)."""

    ssd_mm: float
    field_mm: float
    depth_mm: np.ndarray  # [points], as are the two below
    off_axis_mm: np.ndarray
    percent: np.ndarray

    @property
    def is_profile(self) -> bool:
        return bool(np.ptp(self.off_axis_mm) > 0)

    def predict_percent(self, machine: Machine) -> np.ndarray:
        """Return the prediction of `machine` for this scan, normalised like the measurement, [points]."""
        return ScanModel([self])(machine)[0]


class ScanModel:
    """Predicts scans for a machine, computing each distinct point of a field once."""

    def __init__(self, scans: list[Scan]) -> None:
        # Each scan's points, then those on the axis at the same depths, which normalise it.
        lines = [
            np.column_stack(np.broadcast_arrays(scan.field_mm, scan.ssd_mm, scan.depth_mm, off_axis_mm))
            for scan in scans
            for off_axis_mm in (scan.off_axis_mm, 0.0)
        ]
        points, indices = np.unique(np.concatenate(lines), axis=0, return_inverse=True)
        self._indices = np.split(indices.ravel(), np.cumsum([len(line) for line in lines[:-1]]))
        self._fields = [(field, points[points[:, 0] == field, 1:].T.copy()) for field in np.unique(points[:, 0])]

    def __call__(self, machine: Machine) -> list[np.ndarray]:
        """Return the `percent` values that `machine` predicts for each scan, in order."""
        dose = np.concatenate(
            [machine.compute_water_dose(ssd, field, depth, off) for field, (ssd, depth, off) in self._fields]
        )
        pairs = zip(self._indices[::2], self._indices[1::2], strict=True)
        return [100 * dose[points] / dose[on_axis].max() for points, on_axis in pairs]


def read_scans(path: Path, source: str | None = None) -> list[Scan]:
    """Return the scans in the CSV file `path`, which has COLUMNS. `source`, if passed, filters rows by that column."""
    if not path.is_file():
        raise InputError(f"no such file: {path}")
    curves: dict[tuple[object, ...], list[list[float]]] = defaultdict(list)
    starts: dict[tuple[object, ...], str] = {}
    sources = set()
    with wrap_parse_errors(path, "a CSV file"):
        for location, row in _read_rows(path):
            origin, curve = row.get("source", ""), row["curve"].lower()
            sources.add(origin)
            if source in (None, origin):
                point = _parse_point(location, row)
                key = (origin, curve, *point[: 2 if curve == "pdd" else 3])
                curves[key].append(point)
                starts.setdefault(key, location)
    if source is not None and not curves:
        raise InputError(f"{path}: no row has source {source!r}; there are {', '.join(map(repr, sorted(sources)))}")
    scans = [_build_scan(starts[key], np.array(points)) for key, points in curves.items()]
    if len({scan.is_profile for scan in scans}) < 2:
        raise InputError(f"{path}: a fit needs at least one depth dose (curve pdd) and one profile")
    return scans


def _parse_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """Return the header's line number, the separator, and the normalised column names: `SSD (mm)` is ssd_mm."""
    sniffer = csv.Sniffer()
    readings: list[tuple[int, str, list[str]]] = [(0, ",", [])]
    for number, line in enumerate(lines[:MAX_HEADER_LINE], start=1):
        sniffer.preferred = sorted(SEPARATORS, key=line.count, reverse=True)  # a name may hold one: `Depth, mm`
        with suppress(csv.Error):  # a title has no separator
            separator = sniffer.sniff(line[:MAX_HEADER_LENGTH], SEPARATORS).delimiter
            cells = next(csv.reader([line], delimiter=separator))
            readings.append((number, separator, ["_".join(re.findall(r"\w+", cell.lower())) for cell in cells]))
    best = max(readings, key=lambda reading: len(set(COLUMNS).intersection(reading[2])))
    if missing := [name for name in COLUMNS if name not in best[2]]:
        suffix = "; it must be a CSV file in UTF-8" if len(missing) == len(COLUMNS) else ""
        raise InputError(f"{path} lacks the columns {', '.join(missing)}{suffix}")
    return best


def _read_rows(path: Path) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the location (file and line) of each measurement row of `path`, and its cells by column."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = list(file)
    start, separator, columns = _parse_header(path, lines)
    reader = csv.reader(lines[start:], delimiter=separator)
    for cells in reader:
        location = f"{path}, line {start + reader.line_num}"
        if "".join(cells[len(columns) :]).strip():
            raise InputError(f"{location}: there are more cells than columns; write decimals with a point")
        row = dict.fromkeys(columns, "") | dict(zip(columns, map(str.strip, cells), strict=False))
        if any(row[name] for name in NUMBERS):
            yield location, row


def _parse_point(location: str, row: dict[str, str]) -> list[float]:
    """Return the NUMBERS of `row`. A comma is a decimal separator, since only `ssd_mm` reaches the thousands."""
    point = []
    for name in NUMBERS:
        try:
            point.append(float(row[name].replace(",", ".").replace("\N{MINUS SIGN}", "-")))
        except ValueError:
            point.append(math.nan)
        if not math.isfinite(point[-1]):
            raise InputError(f"{location}: {name} must be a plain number, not {row[name]!r}")
    ssd_mm, field_mm, depth_mm = point[:3]
    if ssd_mm < MIN_SSD_MM:
        raise InputError(f"{location}: ssd_mm is {row['ssd_mm']}; write distances in mm, as in 1000")
    if field_mm <= 0 or depth_mm < 0:
        raise InputError(f"{location}: field_mm must be positive, and depth_mm not negative")
    return point


def _build_scan(location: str, points: np.ndarray) -> Scan:
    """Return the scan of `points` [n, NUMBERS], sorted by position, with repeated readings averaged."""
    positions, index = np.unique(points[:, 2:4], axis=0, return_inverse=True)
    percent = np.bincount(index.ravel(), points[:, 4]) / np.bincount(index.ravel())
    curve = f"{location}: the curve that starts here"
    if len(percent) < MIN_POINT_COUNT:
        raise InputError(
            f"{curve} needs {MIN_POINT_COUNT} or more points with the same source, curve, ssd_mm and field_mm, "
            "and the same depth_mm unless curve is pdd"
        )
    if np.ptp(positions, axis=0).all():
        raise InputError(f"{curve} is a pdd, so its off_axis_mm must not vary")
    if not 90 < percent.max() < 125:
        raise InputError(f"{curve} must be in percent of its maximum (pdd) or centre (profile)")
    return Scan(float(points[0, 0]), float(points[0, 1]), positions[:, 0], positions[:, 1], percent)
