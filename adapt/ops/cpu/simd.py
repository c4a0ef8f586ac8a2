"""Fixed-length fp32 vectors for numba kernels, held in SIMD registers on any instruction set.

In an auto-vectorized loop over 32 channels, LLVM's alias checks cost more than the arithmetic.
These intrinsics do not check bounds.
"""

from functools import reduce
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

intrinsic: Any = extending.intrinsic  # numba passes the first argument, the typing context
_INDEX_TYPE = ir.IntType(32)


class SimdVectorType(types.Type):
    def __init__(self, num_lanes: int) -> None:
        self.num_lanes, self.llvm_type = num_lanes, ir.VectorType(ir.FloatType(), num_lanes)
        super().__init__(f"float32x{num_lanes}")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: SimdVectorType) -> None:
        super().__init__(manager, vector, vector.llvm_type)


def _build_pointer(
    context: Any, builder: Any, signature: Any, arguments: Any, vector: SimdVectorType
) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), vector.llvm_type.as_pointer())


@intrinsic(prefer_literal=True)
def zeros(_: Any, num_lanes: Any) -> Any:
    vector = SimdVectorType(num_lanes.literal_value)
    return vector(num_lanes), lambda *_: vector.llvm_type(None)


@intrinsic
def load(_: Any, array: Any, start: Any, like: Any) -> Any:
    """Load a vector of the type of `like` from the flat index `start` of a contiguous `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_build_pointer(context, builder, signature, arguments, like), align=4)

    return like(array, types.intp, like), generate_code


@intrinsic
def store(_: Any, array: Any, start: Any, vector: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(
            arguments[2], _build_pointer(context, builder, signature, arguments, vector), 4
        )

    return types.void(array, types.intp, vector), generate_code


@intrinsic
def add_scaled(_: Any, total: Any, scale: Any, vector: Any) -> Any:
    """Return total + scale * vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(vector.llvm_type(None), arguments[1], _INDEX_TYPE(0))
        scales = builder.shuffle_vector(
            first, first, ir.VectorType(_INDEX_TYPE, vector.num_lanes)(None)
        )
        return _build_fma(builder, scales, arguments[2], arguments[0])

    return vector(vector, types.float32, vector), generate_code


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return the fp32 scalar a * b + c, as one instruction where the CPU has it."""
    signature = types.float32(types.float32, types.float32, types.float32)
    return signature, lambda _, builder, __, arguments: _build_fma(builder, *arguments)


@intrinsic
def dot(_: Any, first: Any, second: Any) -> Any:
    """Return the dot product of two vectors, summed as a binary tree."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        products, num_lanes = builder.fmul(*arguments), first.num_lanes
        while num_lanes % 2 == 0:
            num_lanes //= 2
            mask_type = ir.VectorType(_INDEX_TYPE, num_lanes)
            masks = (mask_type(list(range(i, i + num_lanes))) for i in (0, num_lanes))
            products = builder.fadd(*(builder.shuffle_vector(products, products, m) for m in masks))
        elements = (builder.extract_element(products, _INDEX_TYPE(i)) for i in range(num_lanes))
        return reduce(builder.fadd, elements)

    return types.float32(first, second), generate_code


def _build_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    suffix = f"v{a.type.count}f32" if isinstance(a.type, ir.VectorType) else "f32"
    function_type = ir.FunctionType(a.type, [a.type] * 3)
    name = f"llvm.fmuladd.{suffix}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), [a, b, c]
    )
