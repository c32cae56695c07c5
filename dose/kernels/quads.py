"""The vector instructions that ray tracing needs beyond those of `lanes`, whose rules hold here too.

A quad is four neighbouring float32 values. It moves in one load or store, which makes it a quick way to gather.
"""

from __future__ import annotations

from llvmlite import ir
from numba import types

from beamzero.dose.kernels.intrinsics import FLOAT, INDEX, LANES, VECTOR, VECTOR_TYPE, define_op, get_ptr, mix_lanes

QUAD = 4
_QUAD, _INDICES = ir.VectorType(FLOAT, QUAD), ir.VectorType(INDEX, LANES)


def _fill_lanes(builder: ir.IRBuilder, value: ir.Value, count: int = LANES) -> ir.Value:
    one = builder.insert_element(ir.VectorType(value.type, 1)(ir.Undefined), value, INDEX(0))
    return mix_lanes(builder, one, one, [0] * count)


def _emit_lerp(builder: ir.IRBuilder, low: ir.Value, high: ir.Value, weight: ir.Value) -> ir.Value:
    return builder.fadd(low, builder.fmul(weight, builder.fsub(high, low), flags=["contract"]), flags=["contract"])


def _locate_quad(builder: ir.IRBuilder, quads: ir.Value, at: ir.Value, ahead: int) -> ir.Value:
    return get_ptr(builder, quads, builder.mul(builder.add(at, at.type(ahead)), at.type(QUAD)), _QUAD)


def _join_vectors(builder: ir.IRBuilder, parts: list[ir.Value]) -> ir.Value:
    if len(parts) == 1:
        return parts[0]
    low, high = _join_vectors(builder, parts[: len(parts) // 2]), _join_vectors(builder, parts[len(parts) // 2 :])
    return mix_lanes(builder, low, high, list(range(2 * low.type.count)))


def _transpose_quads(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose each of the 4 × 4 matrices whose rows lie side by side in the four vectors `rows`."""

    def shuffle_pair(first: ir.Value, second: ir.Value, pattern: tuple[int, ...]) -> ir.Value:
        lanes = [quad + index % QUAD + LANES * (index // QUAD) for quad in range(0, LANES, QUAD) for index in pattern]
        return mix_lanes(builder, first, second, lanes)

    halves = [
        (shuffle_pair(rows[0], rows[1], order), shuffle_pair(rows[2], rows[3], order))
        for order in ((0, 4, 1, 5), (2, 6, 3, 7))
    ]
    return [shuffle_pair(*half, order) for half in halves for order in ((0, 1, 4, 5), (2, 3, 6, 7))]


@define_op(VECTOR_TYPE)
def repeat(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return a vector with the float32 `value` in every lane."""
    return _fill_lanes(builder, value)


@define_op(VECTOR_TYPE)
def lerp(builder: ir.IRBuilder, low: ir.Value, high: ir.Value, weight: ir.Value) -> ir.Value:
    """Return `low` + `weight`·(`high` − `low`) in each lane."""
    return _emit_lerp(builder, low, high, weight)


@define_op(VECTOR_TYPE)
def select_above(builder: ir.IRBuilder, tested: ir.Value, limit: ir.Value, then: ir.Value, other: ir.Value) -> ir.Value:
    """Return `then` in the lanes where `tested` exceeds `limit`, and `other` in the rest."""
    return builder.select(builder.fcmp_ordered(">", tested, limit), then, other)


@define_op(types.UniTuple(VECTOR_TYPE, 2))
def split(builder: ir.IRBuilder, vector: ir.Value, highest: ir.Value) -> tuple[ir.Value, ...]:
    """Return the integer and the fractional parts of `vector`, after clipping it to 0 and the integer `highest`."""
    for test, limit in ((">", VECTOR(None)), ("<", _fill_lanes(builder, builder.sitofp(highest, FLOAT)))):
        vector = builder.select(builder.fcmp_ordered(test, vector, limit), vector, limit)
    whole = builder.sitofp(builder.fptosi(vector, _INDICES), VECTOR)
    return whole, builder.fsub(vector, whole)


@define_op(types.UniTuple(VECTOR_TYPE, QUAD))
def gather_quads(builder: ir.IRBuilder, array: ir.Value, at: ir.Value, *terms: ir.Value) -> tuple[ir.Value, ...]:
    """Return each lane's quad of `array` as four vectors.

    `terms` alternates integer-valued index vectors and their strides, which give offsets from `at`.
    """
    offsets = _INDICES(None)
    for indices, stride in zip(terms[::2], terms[1::2], strict=True):
        strides = _fill_lanes(builder, builder.trunc(stride, INDEX))
        offsets = builder.add(offsets, builder.mul(builder.fptosi(indices, _INDICES), strides))
    first, quads = builder.gep(array, [at]), []
    for lane in range(LANES):
        offset = builder.zext(builder.extract_element(offsets, INDEX(lane)), at.type)
        quads.append(builder.load(get_ptr(builder, first, offset, _QUAD), align=4))
    return tuple(_transpose_quads(builder, [_join_vectors(builder, quads[row::QUAD]) for row in range(QUAD)]))


@define_op(types.void)
def store_quads(builder: ir.IRBuilder, quads: ir.Value, at: ir.Value, *vectors: ir.Value) -> None:
    """Store four `vectors` in `quads` as one quad per lane. The offset `at` counts quads."""
    rows = _transpose_quads(builder, list(vectors))
    for lane in range(LANES):
        row, first = rows[lane % QUAD], lane - lane % QUAD
        builder.store(
            mix_lanes(builder, row, row, list(range(first, first + QUAD))),
            _locate_quad(builder, quads, at, lane),
            align=4,
        )


@define_op(types.UniTuple(types.float32, QUAD))
def interpolate_quad(builder: ir.IRBuilder, quads: ir.Value, *cell: ir.Value) -> tuple[ir.Value, ...]:
    """Interpolate `quads` trilinearly at one point, whose `cell` is four edges and three float32 fractions.

    The edges of its cell run along the last axis, and are in C order. Each is the index of the quad at one end, and
    that at the other lies LANES further on.
    """
    first, second, third = cell[QUAD:]
    ends = [
        [builder.load(_locate_quad(builder, quads, at, ahead), align=4) for ahead in (0, LANES)] for at in cell[:QUAD]
    ]
    edges = [_join_vectors(builder, pair) for pair in ends]
    low, high = (_emit_lerp(builder, edges[n], edges[n + 1], _fill_lanes(builder, second, 2 * QUAD)) for n in (0, 2))
    edge = _emit_lerp(builder, low, high, _fill_lanes(builder, first, 2 * QUAD))
    low, high = (mix_lanes(builder, edge, edge, list(range(start, start + QUAD))) for start in (0, QUAD))
    quad = _emit_lerp(builder, low, high, _fill_lanes(builder, third, QUAD))
    return tuple(builder.extract_element(quad, INDEX(lane)) for lane in range(QUAD))
