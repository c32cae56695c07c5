"""Vector instructions for Numba kernels, for the loops that its compiler does not vectorise by itself.

A vector is LANES float32 values, which LLVM maps to the registers of whatever CPU it runs on. Offsets count elements
from the start of a contiguous array of any shape. Nothing here checks bounds.
"""

from __future__ import annotations

from collections.abc import Iterator

from llvmlite import ir
from numba import types

from beamzero.dose.kernels.intrinsics import FLOAT, INDEX, LANES, VECTOR, VECTOR_TYPE, define_op, get_ptr, mix_lanes

_PAIR = ir.VectorType(FLOAT, 2)
_PAIRS = ir.VectorType(ir.DoubleType(), LANES // 2)  # a pair moves as one 64-bit value


def _iter_pointers(
    builder: ir.IRBuilder, table: ir.Value, cells: ir.Value, offset: ir.Value, kind: ir.Type
) -> Iterator[ir.Value]:
    """Yield pointers to the `kind` entries of `table` at LANES `cells` from offset `offset`.

    They are emitted lazily, since computing all at once would spill registers.
    """
    table, first = builder.bitcast(table, kind.as_pointer()), builder.gep(cells, [offset])
    indices = (builder.load(builder.gep(first, [INDEX(lane)])) for lane in range(LANES))
    return (builder.gep(table, [builder.zext(index, offset.type)]) for index in indices)


def _assemble_vector(builder: ir.IRBuilder, pointers: Iterator[ir.Value], kind: ir.VectorType) -> ir.Value:
    vector = ir.Constant(kind, ir.Undefined)
    for lane in range(kind.count):
        vector = builder.insert_element(vector, builder.load(next(pointers), align=4), INDEX(lane))
    return builder.bitcast(vector, VECTOR)


@define_op(VECTOR_TYPE)
def zeros(builder: ir.IRBuilder) -> ir.Value:
    return ir.Constant(VECTOR, None)


@define_op(VECTOR_TYPE)
def load(builder: ir.IRBuilder, array: ir.Value, offset: ir.Value) -> ir.Value:
    return builder.load(get_ptr(builder, array, offset, VECTOR), align=4)


@define_op(types.void)
def store(builder: ir.IRBuilder, array: ir.Value, offset: ir.Value, vector: ir.Value) -> None:
    builder.store(vector, get_ptr(builder, array, offset, VECTOR), align=4)


@define_op(VECTOR_TYPE)
def repeat_pair(builder: ir.IRBuilder, array: ir.Value, offset: ir.Value) -> ir.Value:
    """Return the two elements of `array` at offset `offset`, repeated in the even and the odd lanes."""
    pair = builder.load(get_ptr(builder, array, offset, _PAIR), align=4)
    return mix_lanes(builder, pair, pair, [0, 1] * (LANES // 2))


@define_op(VECTOR_TYPE)
def multiply(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.fmul(first, second)


@define_op(VECTOR_TYPE)
def multiply_add(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, total: ir.Value) -> ir.Value:
    return builder.fadd(builder.fmul(first, second, flags=["contract"]), total, flags=["contract"])


@define_op(types.boolean)
def has_nonzero(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    bits = builder.bitcast(builder.fcmp_unordered("!=", vector, ir.Constant(VECTOR, None)), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", bits, bits.type(0))


@define_op(VECTOR_TYPE)
def gather(builder: ir.IRBuilder, table: ir.Value, cells: ir.Value, offset: ir.Value) -> ir.Value:
    """Return the entries of `table` at the LANES 32-bit indices in `cells` from offset `offset`."""
    return _assemble_vector(builder, _iter_pointers(builder, table, cells, offset, FLOAT), VECTOR)


@define_op(types.UniTuple(VECTOR_TYPE, 2))
def gather_pairs(builder: ir.IRBuilder, table: ir.Value, cells: ir.Value, offset: ir.Value) -> tuple[ir.Value, ...]:
    """Gather from a `table` of pairs, and return the vectors of the first and of the second values."""
    pointers = _iter_pointers(builder, table, cells, offset, _PAIRS.element)
    low, high = _assemble_vector(builder, pointers, _PAIRS), _assemble_vector(builder, pointers, _PAIRS)
    return tuple(mix_lanes(builder, low, high, list(range(side, 2 * LANES, 2))) for side in (0, 1))


@define_op(types.void)
def add_at(builder: ir.IRBuilder, table: ir.Value, cells: ir.Value, offset: ir.Value, vector: ir.Value) -> None:
    """Add `vector` to `table` at `cells`, which may repeat. This is the adjoint of `gather`."""
    for lane, entry in enumerate(_iter_pointers(builder, table, cells, offset, FLOAT)):
        builder.store(builder.fadd(builder.load(entry), builder.extract_element(vector, INDEX(lane))), entry)


@define_op(types.void)
def add_pairs_at(
    builder: ir.IRBuilder, table: ir.Value, cells: ir.Value, offset: ir.Value, first: ir.Value, second: ir.Value
) -> None:
    """Add `first` and `second` to the pairs of `table` at `cells`. This is the adjoint of `gather_pairs`."""
    for lane, entry in enumerate(_iter_pointers(builder, table, cells, offset, _PAIR)):
        pair = mix_lanes(builder, first, second, [lane, LANES + lane])
        builder.store(builder.fadd(builder.load(entry, align=4), pair), entry, align=4)
