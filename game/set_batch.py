"""Lists of beam sets that belong to any of a batch's tasks, and the ways to group and to thin them."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numba import njit

from beamzero.dose.geometry.beams import BeamRules, BeamSet, hash_sets, unpad_sets


class SetBatch(NamedTuple):
    """Sets, each with the solved state from which it was reached. Both are padded at the end with -1."""

    tasks: np.ndarray  # [sets]
    sets: np.ndarray  # [sets, beams]
    parents: np.ndarray  # [sets, beams]

    @classmethod
    def concatenate_batches(cls, *batches: "SetBatch") -> Self:
        return cls(*map(np.concatenate, zip(*batches, strict=True)))

    def select_sets(self, rows: np.ndarray) -> "SetBatch":
        return SetBatch(*(array[rows] for array in self))

    def find_distinct_rows(self) -> np.ndarray:
        """Return the ascending indices of the first occurrence of each set of each task."""
        return np.sort(np.unique(hash_sets(self.tasks, self.sets), return_index=True)[1])


def rank_in_groups(groups: np.ndarray, keys: np.ndarray | None = None) -> np.ndarray:
    """Return the rank [rows] of each row among those with its value of `groups`, by ascending `keys` or in order."""
    order = groups.argsort(kind="stable") if keys is None else np.lexsort((keys, groups))
    ranks, ordered = np.empty(len(groups), dtype=int), groups[order]
    ranks[order] = np.arange(len(groups)) - ordered.searchsorted(ordered)
    return ranks


def pad_by_task(
    tasks: np.ndarray, ranks: np.ndarray, values: np.ndarray, task_count: int, padding: float = -1
) -> np.ndarray:
    """Return [`task_count`, at least 1, ...] with `values` [rows, ...] at `tasks` and `ranks`, and else `padding`."""
    padded = np.full((task_count, ranks.max(initial=0) + 1, *values.shape[1:]), padding, values.dtype)
    padded[tasks, ranks] = values
    return padded


def find_exchanged_beams(before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the removed and the added beam [sets] of the actions from `before` to `after` [sets, beams], or -1."""
    is_shared = before[..., None] == after[:, None]
    removed, added = np.where(is_shared.any(axis=2), -1, before), np.where(is_shared.any(axis=1), -1, after)
    return removed.max(axis=1), added.max(axis=1)


def select_diverse_rows(
    directions: np.ndarray, tasks: np.ndarray, sets: np.ndarray, keys: np.ndarray, count: int, apart_deg: float
) -> np.ndarray:
    """Return the indices of up to `count` of each task's `sets` [sets, beams], by task and ascending `keys` [sets].

    A set is skipped if its summed angular distance to a selected one is under `apart_deg`. `directions` is
    [tasks, candidates, 3].
    """
    order = np.lexsort((keys, tasks))
    is_selected = np.zeros(len(order), dtype=bool)
    _mark_diverse_sets(directions, tasks[order], sets[order], count, np.radians(apart_deg), is_selected)
    return order[is_selected]


def select_diverse_sets(
    rules: BeamRules, ranked: Sequence[BeamSet] | np.ndarray, count: int, apart_deg: float
) -> list[BeamSet]:
    """Return the sets that `select_diverse_rows` selects from the `ranked` ones of the one task of `rules`."""
    sets, ranks = np.array(ranked), np.arange(len(ranked))
    rows = select_diverse_rows(rules.candidates.directions[None], 0 * ranks, sets, ranks, count, apart_deg)
    return unpad_sets(sets[rows])


@njit(cache=True, nogil=True)
def _mark_diverse_sets(
    directions: np.ndarray, tasks: np.ndarray, sets: np.ndarray, count: int, apart: float, is_selected: np.ndarray
) -> None:
    selected, found = np.empty(count, np.int64), 0
    for row in range(len(sets)):
        found *= row > 0 and tasks[row] == tasks[row - 1]
        if found == count:
            continue
        vectors, limit = directions[tasks[row]], apart - 1e-6
        for other in selected[:found]:
            if max(_sum_angles(vectors, sets[row], sets[other]), _sum_angles(vectors, sets[other], sets[row])) < limit:
                break
        else:
            selected[found], is_selected[row] = row, True
            found += 1


@njit(cache=True, nogil=True)
def _sum_angles(vectors: np.ndarray, first: np.ndarray, second: np.ndarray) -> float:
    """Return the sum over the beams of `first` of the angle in radians to the nearest beam of `second`."""
    total = 0.0
    for a in first:
        cosine = -1.0 if a >= 0 else 1.0
        for b in second:
            if b >= 0:
                product = vectors[a, 0] * vectors[b, 0] + vectors[a, 1] * vectors[b, 1] + vectors[a, 2] * vectors[b, 2]
                cosine = max(cosine, product)
        total += np.arccos(min(cosine, 1.0))
    return total
