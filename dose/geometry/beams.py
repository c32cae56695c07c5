"""Sets of beams, and the rules that they must obey."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from copy import copy

import numpy as np

from beamzero.dose.geometry.candidates import Candidates
from beamzero.dose.geometry.constraints import Constraints
from beamzero.dose.geometry.frame import BeamFrame, measure_arc_deg
from beamzero.errors import InputError

BeamSet = tuple[int, ...]  # sorted indices of candidates
MAX_BEAMS = 20


def to_beam_set(beams: Iterable[int]) -> BeamSet:
    """Return the candidate indices `beams` as a sorted tuple."""
    return tuple(sorted(int(beam) for beam in beams))


def pad_rows(rows: Sequence[Sequence[int] | np.ndarray], width: int = 0) -> np.ndarray:
    """Return the lists of candidates `rows` as one array [rows, at least `width`], padded at the end with -1."""
    padded = np.full((len(rows), max(width, *map(len, rows))), -1)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def unpad_sets(sets: np.ndarray) -> list[BeamSet]:
    """Return the sets in `sets` [sets, beams], which is padded with -1."""
    return [tuple(sorted(beam for beam in row if beam >= 0)) for row in sets.tolist()]


def hash_sets(tasks: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """Return a 64-bit key [sets] for each of `sets` [sets, beams] of `tasks` [sets], whatever its order and padding."""
    values = np.column_stack([(tasks + 1) << 32, sets + 1]).astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's finaliser; 0 stays 0
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return np.asarray((values ^ (values >> np.uint64(31))).sum(axis=1))


class BeamRules:
    """Decides which beams may be added to a partial set so that the set can still be completed.

    A complete set has `beams` of the candidates and obeys the constraints. `excluded` [candidates] bars further
    beams, unless they are fixed. Rules that no set can obey raise an `InputError` that says why.
    """

    def __init__(
        self, candidates: Candidates, beams: int, constraints: Constraints, excluded: np.ndarray | None = None
    ) -> None:
        self.candidates, self.min_separation_deg = candidates, constraints.min_separation_deg
        self.separation_deg = candidates.separation_deg
        self.fixed = candidates.index_of(constraints.fixed)
        self.allowed = ~constraints.mask_forbidden(candidates.gantry_deg, candidates.couch_deg)
        if not self.allowed[list(self.fixed)].all():
            raise InputError("a fixed beam lies in a forbidden sector")
        if excluded is not None:
            self.allowed &= ~excluded
            self.allowed[list(self.fixed)] = True
        self._conflicts = (self.separation_deg < constraints.min_separation_deg) | np.eye(len(candidates), dtype=bool)
        # The candidates that are compatible with each beam. The last row, which -1 selects, is for no beam.
        self._compatible = np.vstack([~self._conflicts, np.ones(len(candidates), dtype=bool)])
        if not self._is_separated(self.fixed):
            raise InputError("two fixed beams are closer than the minimum separation")
        # Beams with one couch angle lie in one plane.
        self._plane = np.unique(candidates.couch_deg.round(3) % 360, return_inverse=True)[1]
        self._in_plane = self._plane[:, None] == np.arange(self._plane.max() + 1)
        self._max_planes = constraints.max_couch_angles or MAX_BEAMS
        if self._count_planes(self.fixed) > self._max_planes:
            raise InputError(f"the fixed beams have more couch angles than the {self._max_planes} allowed")
        self._max_conflicts = int(np.count_nonzero(self._conflicts, axis=1).max())
        self._set_beam_count(beams)

    def replace_beam_count(self, beams: int) -> BeamRules:
        """Return these rules for sets of `beams` beams. The two share their tables."""
        rules = copy(self)
        rules._set_beam_count(beams)
        return rules

    @property
    def is_simple(self) -> bool:
        """Whether every set of distinct allowed candidates that includes the fixed beams is legal."""
        return bool(self._has_slack) and self._max_conflicts == 1

    def _set_beam_count(self, beams: int) -> None:
        if beams > len(self.candidates):
            raise InputError(f"{beams} beams were asked for, but there are only {len(self.candidates)} candidates")
        if not 1 <= beams <= MAX_BEAMS:
            raise InputError(f"beams must be 1 to {MAX_BEAMS}, not {beams}")
        if len(self.fixed) > beams:
            raise InputError(f"{len(self.fixed)} beams are fixed, but the plan has only {beams}")
        self.beams, self._limits_planes = beams, self._max_planes < min(beams, self._in_plane.shape[1])
        self._has_slack = not self._limits_planes and np.count_nonzero(self.allowed) > (beams - 1) * self._max_conflicts
        if len(self.fixed) < beams and not self.get_legal_mask(np.array([self.fixed], dtype=int)).any():
            raise InputError(
                f"{beams} beams do not fit in the {np.count_nonzero(self.allowed)} allowed angles"
                + (f" at {self.min_separation_deg:g}° apart" if self.min_separation_deg else "")
                + (f" with max_couch_angles={self._max_planes}" if self._limits_planes else "")
            )

    def get_legal_mask(self, partial: np.ndarray) -> np.ndarray:
        """Return a mask [sets, candidates] of the beams that may extend `partial` [sets, k], padded with -1."""
        chosen = partial >= 0
        free = self.allowed & self._compatible[partial.T].all(axis=0)
        left = self.beams - chosen.sum(axis=1)
        free[left <= 0] = False
        if self._has_slack or (not self._limits_planes and left.max(initial=0) <= 1):
            return free
        spare, used = free, (self._in_plane[partial] & chosen[..., None]).any(axis=1)
        if self._limits_planes:
            free &= self._mask_open_planes(used)
            spare = free & used[:, self._plane]
        # With enough free candidates every choice can be completed, so only the other rows are checked.
        for row in np.flatnonzero((left > 1) & (np.count_nonzero(spare, axis=1) <= (left - 1) * self._max_conflicts)):
            free[row] = self._mask_completable(free[row], left[row], used[row])
        return free

    def next_beams(self, partial: Sequence[int]) -> np.ndarray:
        """Return the indices of the candidates that may be added to the set `partial`."""
        return np.flatnonzero(self.get_legal_mask(np.array([partial], dtype=int))[0])

    def permits(self, beams: BeamSet) -> bool:
        """Return whether `beams` is a complete set that satisfies every constraint."""
        complete = len(beams) == self.beams and set(self.fixed) <= set(beams)
        obeys = self._is_separated(beams) and self._count_planes(beams) <= self._max_planes
        return complete and obeys and bool(self.allowed[list(beams)].all())

    def nearest(self, gantry_deg: Sequence[float] | np.ndarray) -> BeamSet:
        """Return the permitted set closest to `gantry_deg` at couch 0°. Each fixed beam replaces its nearest angle."""
        if not self.candidates.coplanar:
            return self.match_directions(
                [BeamFrame(angle, 0.0, self.candidates.position).direction for angle in gantry_deg]
            )
        requested, chosen = list(gantry_deg), list(self.fixed)
        for beam in self.fixed:
            requested.pop(int(measure_arc_deg(np.array(requested), self.candidates.gantry_deg[beam]).argmin()))
        for angle in requested:
            options = self.next_beams(chosen)
            chosen.append(options[measure_arc_deg(self.candidates.gantry_deg[options], angle).round(6).argmin()])
        return to_beam_set(chosen)

    def match_directions(self, directions: Sequence[np.ndarray] | np.ndarray) -> BeamSet:
        """Return the permitted set closest to `directions` [beams, 3], which are unit vectors towards the sources."""
        requested, chosen = list(directions), list(self.fixed)
        for beam in self.fixed:
            requested.pop(int((np.array(requested) @ self.candidates.directions[beam]).argmax()))
        for direction in requested:
            chosen.append(self.candidates.find_nearest(direction, self.next_beams(chosen)))
        return to_beam_set(chosen)

    def equispaced(self) -> BeamSet:
        """Return the permitted set closest to even gantry spacing, starting at the first fixed beam or at 0°."""
        start = self.candidates.gantry_deg[self.fixed[0]] if self.fixed else 0.0
        return self.nearest(start + np.arange(self.beams) * 360 / self.beams)

    def random(self, rng: np.random.Generator) -> BeamSet:
        """Return a permitted set, sampling each beam uniformly from the legal ones with `rng`."""
        chosen = list(self.fixed)
        while len(chosen) < self.beams:
            chosen.append(rng.choice(self.next_beams(chosen)))
        return to_beam_set(chosen)

    def _is_separated(self, beams: BeamSet) -> bool:
        """Return whether all pairs of `beams` are distinct and have the minimum separation."""
        return bool(np.count_nonzero(self._conflicts[np.ix_(beams, beams)]) == len(beams))

    def _count_planes(self, beams: BeamSet) -> int:
        return int(np.count_nonzero(self._in_plane[list(beams)].any(axis=0)))

    def _mask_open_planes(self, used: np.ndarray) -> np.ndarray:
        """Return a mask [sets, candidates] of the beams within the plane limit, given `used` [sets, planes]."""
        has_room = np.count_nonzero(used, axis=1, keepdims=True) < self._max_planes
        return np.asarray(has_room | used[:, self._plane])

    def _mask_completable(self, free: np.ndarray, needed: int, used: np.ndarray) -> np.ndarray:
        """Return a mask [candidates] of the `free` beams from which greedy packing fits `needed` beams.

        `used` [planes] marks the planes in use. The test is exact for coplanar beams. On a sphere it may reject a tight
        fit, but it never accepts a set that cannot be completed, because the packing order does not depend on the
        chosen beams.
        """
        starts = np.flatnonzero(free)
        order, spare = self._get_packing_order(starts), free & ~self._conflicts[starts]
        fits, last = np.ones(len(starts), dtype=bool), starts
        for _ in range(needed - 1):
            if self._limits_planes:
                used = used | self._in_plane[last]
                spare &= self._mask_open_planes(used)
            fits &= spare.any(axis=1)
            last = np.where(spare, order, np.inf).argmin(axis=1)
            spare &= ~self._conflicts[last]
        completable = np.zeros_like(free)
        completable[starts] = fits
        return completable

    def _get_packing_order(self, starts: np.ndarray) -> np.ndarray:
        """Return the sort key of greedy packing: [starts, candidates], or [candidates] if equal for all `starts`."""
        gantry_deg = self.candidates.gantry_deg
        if self.candidates.coplanar:
            return (gantry_deg - gantry_deg[starts, None]) % 360
        if self._limits_planes:  # the fullest plane first, round the gantry
            ranks = np.argsort(np.argsort(-np.count_nonzero(self._in_plane[self.allowed], axis=0)))
            return 360 * ranks[self._plane] + gantry_deg
        return self.candidates.directions[:, 2]
