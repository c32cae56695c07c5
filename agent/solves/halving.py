"""Sequential halving of solver iterations among the sets that were reached from one state."""

import numpy as np

from beamzero.agent.solves.solve_table import SolveTable
from beamzero.dose.geometry.beams import hash_sets
from beamzero.game.set_batch import SetBatch, rank_in_groups

STAGE_FACTORS = (1, 1, 2)  # the iterations of each stage, as multiples of the first's
ERROR_MARGIN = 2.0  # a set is abandoned once its score is so many errors above its limit


def run_halving(
    table: SolveTable,
    batch: SetBatch,
    limits: np.ndarray,
    iterations: int,
    is_forced: np.ndarray,
    min_survivor_count: int = 1,
) -> None:
    """Evaluate `batch` in `table` in stages, of which the first has `iterations`. With 0, every solve finishes.

    After a stage, the better half of the sets with the same parent continues, but at least `min_survivor_count`. A set
    also stops once its score cannot fall below its entry in `limits` [sets]. The survivors are solved to the end, and
    so are the sets in the mask `is_forced`.
    """
    groups = np.unique(hash_sets(batch.tasks, batch.parents), return_inverse=True)[1]
    is_alive = np.ones(len(groups), dtype=bool)
    for factor in STAGE_FACTORS if iterations else ():
        rows = np.flatnonzero(is_alive | is_forced)
        entries = batch.tasks[rows], table.evaluate_sets(*batch.select_sets(rows), factor * iterations)
        scores = np.full(len(groups), np.inf)
        scores[rows] = np.where(is_alive[rows], table.scores[entries], np.inf)
        survivor_counts = np.maximum(min_survivor_count, np.bincount(groups, is_alive) // 2)
        is_alive &= rank_in_groups(groups, scores) < survivor_counts[groups]
        is_alive[rows] &= scores[rows] - ERROR_MARGIN * table.errors[entries] < limits[rows]
    table.evaluate_sets(*batch.select_sets(is_alive | is_forced))
