"""The factored operator's dose and adjoint on a CPU: compiled kernels that take one beam at a time.

Rows of every matrix here hold pairs of values. The halo's and the scatter's tables have the same cells, so they are
interleaved as one table of pairs. The primary table's pairs are simply neighbouring cells.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from beamzero.dose.kernels import kernel, lanes, subroutine
from beamzero.dose.kernels.lanes import LANES

ROWS = 4  # a product is computed in tiles of ROWS by LANES, which fill the registers
# NumPy's booleans, as Numba compiles a function anew for each literal.
BY_ROWS, BY_COLUMNS, ADDS, WRITES = np.True_, np.False_, np.True_, np.False_

Range = tuple[np.int64, np.int64]  # half-open: start and end


class Banded(NamedTuple):
    """A matrix in whole tiles, with the range of the summed index outside which each strip of tiles is zero."""

    values: np.ndarray
    band: np.ndarray  # [strips, 2]


class PairBlur(NamedTuple):
    """The four factors that take a map [up, across] to a table of pairs, and back."""

    across: Banded  # [beamlets across, 2 × pairs across]
    up: Banded  # [cells up, 2 × beamlets up]
    back_up: Banded  # [beamlets up, 2 × cells up]
    back_across: Banded  # [pairs across, 2 × beamlets across]

    @classmethod
    def from_profiles(cls, across: np.ndarray, up: np.ndarray) -> PairBlur:
        """Return the factors of the profiles `across` and `up`, each [cells, beamlets, 2]."""

        def to_banded(profiles: np.ndarray, on_left: bool) -> Banded:
            values = profiles.reshape(len(profiles), -1)
            values = np.pad(values, [(0, -len(values) % ROWS), (0, -values.shape[1] % LANES)]).astype(np.float32)
            if on_left:
                used = values.reshape(len(values) // ROWS, ROWS, -1, 2).any(axis=(1, 3))
            else:
                used = values.reshape(len(values), -1, LANES).any(axis=2).T
            ends = np.max(used * np.arange(1, np.shape(used)[1] + 1), axis=1)
            return Banded(np.ascontiguousarray(values), np.stack([np.argmax(used, axis=1), ends], axis=1))

        across_t, up_t = across.swapaxes(0, 1), up.swapaxes(0, 1)
        return cls(to_banded(across_t, False), to_banded(up, True), to_banded(up_t, True), to_banded(across, False))


class Beams(NamedTuple):
    """The beams of one set."""

    primary: PairBlur
    wide: PairBlur  # halo and scatter
    cells: np.ndarray  # [slots, 2, voxels], int32
    gains: np.ndarray  # [slots, 3, voxels]
    slots: np.ndarray  # [beams]: each beam's row of `cells` and `gains`
    aperture: np.ndarray  # [beams, across, up]
    windows: np.ndarray  # [beams, 3, 4], from `find_windows`


@kernel
def find_windows(cells: np.ndarray, slots: np.ndarray, aperture: np.ndarray, widths: tuple[int, int]) -> np.ndarray:
    """Return each beam's used region of its two tables and its map, [beams, 3, 4].

    A region is the start and end row, and the start and end column.

    `widths` are the tables', in cells. The tables' windows are in values, and in whole tiles.
    """
    windows = np.empty((len(slots), 3, 4), dtype=np.uint32)  # unsigned indices need no check for wrapping round
    for b in range(len(slots)):
        for part in range(2):
            read, width = cells[slots[b], part], np.int32(widths[part])
            first, last, left, right, inverse = read[0], read[0], width, np.int32(0), np.float32(1 / width)
            for v in range(len(read)):
                column = np.int32(read[v] - np.int32((np.float32(read[v]) + np.float32(0.5)) * inverse) * width)
                first, last, left, right = (
                    min(first, read[v]),
                    max(last, read[v]),
                    min(left, column),
                    max(right, column),
                )
            window, values = windows[b, part], part + 1
            window[0], window[1] = first // width // ROWS * ROWS, (last // width // ROWS + 1) * ROWS
            window[2], window[3] = left * values // LANES * LANES, (right * values // LANES + 1) * LANES
        bottom, top, start, stop = aperture.shape[2], 0, aperture.shape[1], 0
        for a in range(aperture.shape[1]):
            for j in range(aperture.shape[2]):
                if aperture[b, a, j]:
                    bottom, top, start, stop = min(bottom, j), max(top, j + 1), min(start, a), a + 1
        window = windows[b, 2]
        window[0], window[1], window[2], window[3] = bottom, top, start, stop
    return windows


@kernel
def write_dose(beams: Beams, fluence: np.ndarray, total: np.ndarray) -> None:
    """Write the dose of `fluence` [beams, across, up] to `total` [voxels]."""
    primary, wide, paired = _make_table(beams.primary), _make_table(beams.wide), _make_map(beams.primary)
    cells, gains, voxels = beams.cells, beams.gains, len(total)
    for v in range(voxels):
        total[v] = 0
    for b in range(len(beams.slots)):
        box, slot = beams.windows[b, 2], beams.slots[b]
        for j in range(box[0], box[1]):
            for a in range(box[2], box[3]):
                paired[j, 2 * a] = paired[j, 2 * a + 1] = fluence[b, a, j]
        _blur_map(beams.primary, paired, box, beams.windows[b, 0], primary)
        _blur_map(beams.wide, paired, box, beams.windows[b, 1], wide)
        cell, gain = 2 * slot * voxels, 3 * slot * voxels
        for v in range(0, voxels - LANES + 1, LANES):
            entry, (halo, scatter) = (
                lanes.gather(primary, cells, cell + v),
                lanes.gather_pairs(wide, cells, cell + voxels + v),
            )
            added = lanes.multiply_add(entry, lanes.load(gains, gain + v), lanes.load(total, v))
            added = lanes.multiply_add(halo, lanes.load(gains, gain + voxels + v), added)
            lanes.store(total, v, lanes.multiply_add(scatter, lanes.load(gains, gain + 2 * voxels + v), added))
        for v in range(voxels - voxels % LANES, voxels):
            pair = 2 * cells[slot, 1, v]
            total[v] += gains[slot, 0, v] * primary.flat[cells[slot, 0, v]]
            total[v] += gains[slot, 1, v] * wide.flat[pair] + gains[slot, 2, v] * wide.flat[pair + 1]


@kernel
def write_adjoint(beams: Beams, dual: np.ndarray, gradient: np.ndarray) -> None:
    """Write Dᵀ·`dual` to `gradient` [beams, across, up]. `dual` is [voxels]."""
    primary, wide, paired = _make_table(beams.primary), _make_table(beams.wide), _make_map(beams.primary)
    cells, gains, voxels = beams.cells, beams.gains, len(dual)
    for b in range(len(beams.slots)):
        slot, windows = beams.slots[b], beams.windows[b]
        _clear_window(primary, windows[0])
        _clear_window(wide, windows[1])
        cell, gain = 2 * slot * voxels, 3 * slot * voxels
        for v in range(0, voxels - LANES + 1, LANES):
            price = lanes.load(dual, v)
            if lanes.has_nonzero(price):
                lanes.add_at(primary, cells, cell + v, lanes.multiply(price, lanes.load(gains, gain + v)))
                halo, scatter = lanes.load(gains, gain + voxels + v), lanes.load(gains, gain + 2 * voxels + v)
                lanes.add_pairs_at(
                    wide, cells, cell + voxels + v, lanes.multiply(price, halo), lanes.multiply(price, scatter)
                )
        for v in range(voxels - voxels % LANES, voxels):
            primary.flat[cells[slot, 0, v]] += gains[slot, 0, v] * dual[v]
            for side in range(2):
                wide.flat[2 * cells[slot, 1, v] + side] += gains[slot, 1 + side, v] * dual[v]
        _add_transpose(beams.primary, primary, windows[0], windows[2], paired)
        _add_transpose(beams.wide, wide, windows[1], windows[2], paired)
        _sum_pairs(paired, beams.aperture[b], gradient[b])


@kernel
def compute_column_energy(beams: Beams, squared: PairBlur, overlaps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the column energy of one set. `squared` is the primary blur with its profiles squared."""
    table, paired, energy = _make_table(squared), _make_map(squared), np.empty_like(beams.aperture)
    values, entries = np.empty(len(weights), dtype=np.float32), table.ravel()
    for b in range(len(beams.slots)):
        cells, gains, windows = beams.cells[beams.slots[b], 0], beams.gains[beams.slots[b]], beams.windows[b]
        _clear_window(table, windows[0])
        first, second, third = overlaps[0], overlaps[1], overlaps[2]
        for v in range(len(weights)):
            gain = first * gains[0, v] + second * gains[1, v] + third * gains[2, v]
            values[v] = weights[v] * gain * gain
        for v in range(len(weights)):
            entries[np.uint32(cells[v])] += values[v]
        _add_transpose(squared, table, windows[0], windows[2], paired)
        _sum_pairs(paired, beams.aperture[b], energy[b])
    return energy


@subroutine
def _make_table(blur: PairBlur) -> np.ndarray:
    return np.empty((len(blur.up.values), blur.across.values.shape[1]), dtype=np.float32)


@subroutine
def _make_map(blur: PairBlur) -> np.ndarray:
    return np.zeros((len(blur.back_up.values), blur.back_across.values.shape[1]), dtype=np.float32)


@subroutine
def _clear_window(table: np.ndarray, window: np.ndarray) -> None:
    for row in range(window[0], window[1]):
        for column in range(window[2], window[3], LANES):
            lanes.store(table, row * table.shape[1] + column, lanes.zeros())


@subroutine
def _blur_map(blur: PairBlur, paired: np.ndarray, box: np.ndarray, window: np.ndarray, table: np.ndarray) -> None:
    """Convolve the region `box` of the map `paired` onto the region `window` of `table`."""
    half = np.empty((len(paired), table.shape[1]), dtype=np.float32)
    (beamlets_up, beamlets_across), (cells_up, values) = _to_ranges(box), _to_ranges(window)
    _multiply_tiles(
        paired, blur.across.values, half, beamlets_up, values, beamlets_across, blur.across.band, BY_COLUMNS, WRITES
    )
    _multiply_tiles(blur.up.values, half, table, cells_up, values, beamlets_up, blur.up.band, BY_ROWS, WRITES)


@subroutine
def _add_transpose(blur: PairBlur, table: np.ndarray, window: np.ndarray, box: np.ndarray, paired: np.ndarray) -> None:
    """Add the adjoint of `_blur_map`, applied to `table`, to the map `paired`."""
    half, up, across = np.empty((len(paired), table.shape[1]), dtype=np.float32), blur.back_up, blur.back_across
    (beamlets_up, (start, stop)), (cells_up, (first, end)) = _to_ranges(box), _to_ranges(window)
    _multiply_tiles(up.values, table, half, beamlets_up, (first, end), cells_up, up.band, BY_ROWS, WRITES)
    values, pairs = (2 * start, 2 * stop), (first // 2, end // 2)
    _multiply_tiles(half, across.values, paired, beamlets_up, values, pairs, across.band, BY_COLUMNS, ADDS)


@subroutine
def _to_ranges(window: np.ndarray) -> tuple[Range, Range]:
    return (np.int64(window[0]), np.int64(window[1])), (np.int64(window[2]), np.int64(window[3]))


@subroutine
def _sum_pairs(paired: np.ndarray, aperture: np.ndarray, total: np.ndarray) -> None:
    """Write the sum of each pair of `paired` to `total` [across, up] within `aperture`, and zero `paired`."""
    for j in range(total.shape[1]):
        for a in range(total.shape[0]):
            total[a, j] = aperture[a, j] * (paired[j, 2 * a] + paired[j, 2 * a + 1])
    for at in range(0, paired.size, LANES):
        lanes.store(paired, at, lanes.zeros())


@subroutine
def _multiply_tiles(
    left: np.ndarray, right: np.ndarray, out: np.ndarray, rows: Range, columns: Range,
    summed: Range, band: np.ndarray, by_rows: np.bool, adds: np.bool,
) -> None:  # fmt: skip
    """Write, or add if `adds`, Σ_k left[r, 2k + c % 2] · right[k, c] to out[r, c].

    Only the tiles that cover `rows` and `columns` are computed, with k in the range `summed`.
    """
    down, width, out_width = left.shape[1], right.shape[1], out.shape[1]
    for r in range(rows[0] // ROWS, (rows[1] + ROWS - 1) // ROWS):
        for c in range(columns[0] // LANES, (columns[1] + LANES - 1) // LANES):
            strip = r if by_rows else c
            to = r * ROWS * out_width + c * LANES
            one = two = three = four = lanes.zeros()
            if adds:
                one, two = lanes.load(out, to), lanes.load(out, to + out_width)
                three, four = lanes.load(out, to + 2 * out_width), lanes.load(out, to + 3 * out_width)
            for k in range(max(summed[0], band[strip, 0]), min(summed[1], band[strip, 1])):
                entries, at = lanes.load(right, k * width + c * LANES), r * ROWS * down + 2 * k
                one = lanes.multiply_add(lanes.repeat_pair(left, at), entries, one)
                two = lanes.multiply_add(lanes.repeat_pair(left, at + down), entries, two)
                three = lanes.multiply_add(lanes.repeat_pair(left, at + 2 * down), entries, three)
                four = lanes.multiply_add(lanes.repeat_pair(left, at + 3 * down), entries, four)
            lanes.store(out, to, one)
            lanes.store(out, to + out_width, two)
            lanes.store(out, to + 2 * out_width, three)
            lanes.store(out, to + 3 * out_width, four)
