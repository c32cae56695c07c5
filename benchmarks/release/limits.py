"""Compares an L-BFGS iteration with one core's peak arithmetic rate and read bandwidth."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numba import njit

from beamzero.benchmarks.speed.walk import load_default_task, sample_search_batches
from beamzero.benchmarks.timing import Row, make_row, measure_call
from beamzero.dose.factored import TABLE_OF_PART, CompiledOperator
from beamzero.fmo.scorer import Scorer
from beamzero.fmo.solvers.problem import HISTORY_LENGTH

SETS, MATRIX_SIDE, REPEATS = 96, 1536, 4
MEMORY_BYTES = 2**30  # far more than any cache holds


def measure_iteration(case: str, label: str) -> Row:
    """Return a row with the seconds per iteration on `case` at search fidelity, and the hardware's lower bound.

    The time is that of whole solves, including set-up and convergence tests, divided by their iteration count.
    """
    task = load_default_task(case)
    sets = [beams for batch in sample_search_batches(task.rules, SETS + 1) for beams in batch]
    scorer = Scorer(task.setup)
    flop, read_bytes, held_bytes = np.mean(
        [estimate_cost(scorer.influence.build_operator(np.array([s]))) for s in sets], 0
    )
    scorer.score(sets[:1])  # loads compiled code
    before = scorer.iterations
    seconds = sum(measure_call(partial(scorer.score, [beams]))[0] for beams in sets[1:]) / (scorer.iterations - before)
    peak, cache, memory = _measure_flops(), _measure_bandwidth(int(held_bytes)), _measure_bandwidth(MEMORY_BYTES)
    return make_row(
        "iteration",
        label,
        seconds,
        "the core's limit",
        max(flop / peak, read_bytes / cache),
        flop=flop,
        read_bytes=read_bytes,
        held_bytes=held_bytes,
        peak_flop_per_s=peak,
        cache_bytes_per_s=cache,
        memory_bytes_per_s=memory,
        arithmetic_share=flop / peak / seconds,
        cache_share=read_bytes / cache / seconds,
        memory_share=read_bytes / memory / seconds,
    )


def estimate_cost(operator: object) -> tuple[float, float, float]:
    """Return the floating-point operations, bytes read and bytes held of one iteration with the one-set `operator`.

    Only multiply-adds by non-zeros count, as two operations each. The tables, which stay in the nearest caches, and
    the penalties, which are not per beam, are left out.
    """
    assert isinstance(operator, CompiledOperator)
    (slots,), voxels = operator.slots, operator.cells.shape[2]
    apertures = operator.aperture.numpy().reshape(len(slots), *operator.grid.shape) > 0
    products = len(slots) * len(TABLE_OF_PART) * voxels  # of one dose: here the gains, and below the blurs
    for slot, aperture in zip(slots, apertures, strict=True):
        for blur, table in zip(operator.blurs.parts, TABLE_OF_PART, strict=True):
            rows, columns = np.divmod(operator.cells[slot, table], len(blur.across))
            across = (blur.across.numpy()[columns.min() : columns.max() + 1] != 0).astype(int)
            up = (blur.up.numpy()[rows.min() : rows.max() + 1] != 0).astype(int)
            half_blurred = across @ aperture  # how many beamlets each entry sums, [cells across, beamlets up]
            products += half_blurred.sum() + (half_blurred > 0).sum(axis=0) @ up.sum(axis=0)
    history = 2 * HISTORY_LENGTH * apertures.sum()  # values, each of which is read to project on it and to add it
    held_bytes = len(slots) * (operator.cells[0].nbytes + operator.gains[0].nbytes) + 4 * history
    return 2 * 2 * (products + history), 2 * held_bytes, held_bytes  # dose and adjoint cost the same


def _measure_flops() -> float:
    """Return the peak FLOP/s of a large float32 matrix product in NumPy or torch, whichever is faster."""
    matrix = torch.rand(MATRIX_SIDE, MATRIX_SIDE)
    array = matrix.numpy()
    return 2 * MATRIX_SIDE**3 / min(_measure_best(lambda: matrix @ matrix), _measure_best(lambda: array @ array))


def _measure_bandwidth(size: int) -> float:
    """Return the bytes per second of repeatedly reading an array of `size` bytes."""
    values, passes = np.ones(size // 4, dtype=np.int32), max(1, MEMORY_BYTES // size)
    return passes * values.nbytes / _measure_best(lambda: _read_array(values, passes))


def _measure_best(function: Callable[[], object]) -> float:
    """Return the minimum seconds of `REPEATS` calls of `function`."""
    return min(measure_call(function)[0] for _ in range(REPEATS))


@njit(cache=True)
def _read_array(values: np.ndarray, passes: int) -> np.int32:
    """Read `values` `passes` times, and return a checksum so that the compiler keeps the loop."""
    checksum = np.int32(0)
    for number in range(passes):
        for index in range(len(values)):
            checksum = np.int32(checksum ^ np.int32(values[index] + number))
    return checksum
