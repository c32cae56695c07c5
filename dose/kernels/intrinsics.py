"""Turns functions that emit LLVM into instructions that Numba kernels can call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

LANES = 16
FLOAT, INDEX = ir.FloatType(), ir.IntType(32)
VECTOR = ir.VectorType(FLOAT, LANES)


class _Vector(types.Type):
    pass


VECTOR_TYPE = _Vector("lanes")
register_model(_Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, VECTOR))


def define_op(returns: types.Type) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that makes an LLVM-emitting function callable from kernels, with result type `returns`.

    The function receives arrays as pointers, and integers in 64 bits.
    """

    def wrap_emitter(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: ir.IRBuilder, signature: Any, packed: list[ir.Value]) -> ir.Value:
            def cast_argument(index: int, kind: types.Type) -> ir.Value:
                value = builder.extract_value(packed[0], index)
                if isinstance(kind, types.Array):
                    return context.make_array(kind)(context, builder, value).data
                return context.cast(builder, value, kind, types.intp) if isinstance(kind, types.Integer) else value

            result = emit(builder, *(cast_argument(*entry) for entry in enumerate(signature.args[0])))
            return context.make_tuple(builder, returns, result) if isinstance(result, tuple) else result

        def infer_signature(context: Any, *kinds: types.Type) -> Any:
            if all(kind.layout == "C" for kind in kinds if isinstance(kind, types.Array)):
                return returns(types.StarArgTuple.from_types(kinds)), generate_code

        infer_signature.__name__ = emit.__name__
        return intrinsic(infer_signature)

    return wrap_emitter


def get_ptr(builder: ir.IRBuilder, array: ir.Value, offset: ir.Value, kind: ir.Type) -> ir.Value:
    """Return a pointer of type `kind` to the element of `array` at `offset`."""
    return builder.bitcast(builder.gep(array, [offset]), kind.as_pointer())


def mix_lanes(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    """Return the elements at the indices `lanes` of the concatenation of `first` and `second`."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INDEX, len(lanes)), lanes))
