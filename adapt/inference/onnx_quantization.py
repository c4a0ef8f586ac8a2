"""Dynamic int8 quantization of the large linear layers of an ONNX graph.

Each token has its own scale. A few tokens of a ViT have very large activations before the second
layer of an MLP, so one scale for the whole tensor would round those of all others to zero.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx_ir.passes import common as passes
from onnxscript import ir, rewriter

MIN_CHANNELS = 256  # smaller layers take little of the time
# Without VNNI, x86 adds pairs of products in 16 bits, which larger weights would saturate.
MAX_WEIGHT = 64
MIN_SCALE = np.float32(1e-12)


def quantize_model(model: ir.Model) -> int:
    """Quantize `model` in place, and return the number of quantized layers."""
    rule = rewriter.RewriteRule(_match_matmul, _build_int8_matmul, _is_large_layer)
    layer_count = rule.apply_to_model(model)
    passes.RemoveUnusedNodesPass()(model)
    # A trunk that runs at several sizes would otherwise have a copy of its weights for each.
    passes.LiftConstantsToInitializersPass()(model)
    passes.DeduplicateHashedInitializersPass()(model)
    return layer_count


def _match_matmul(op: Any, x: ir.Value, weight: ir.Value) -> ir.Value:
    return op.MatMul(x, weight)


def _is_large_layer(context: object, x: ir.Value, weight: ir.Value) -> bool:
    tensor = weight.const_value
    return (
        tensor is not None and len(tensor.shape) == 2 and min(tensor.shape.numpy()) >= MIN_CHANNELS
    )


def _build_int8_matmul(op: Any, x: ir.Value, weight: ir.Value) -> ir.Value:
    """Return the product of `x` [..., inputs] and the constant `weight` [inputs, outputs]."""

    def add_constant(array: NDArray[Any] | np.generic) -> ir.Value:
        return op.Constant(value=ir.tensor(np.asarray(array)))

    assert weight.const_value is not None
    weights = weight.const_value.numpy()
    weight_scales = np.maximum(np.abs(weights).max(0) / MAX_WEIGHT, MIN_SCALE)
    int8_weights = add_constant((weights / weight_scales).round().astype(np.int8))
    token_scales = op.ReduceMax(op.Abs(x), op.Constant(value_ints=[-1]))
    token_scales = op.Max(token_scales, add_constant(MIN_SCALE))
    # onnxruntime fuses the operators from this one to the second last into one kernel.
    uint8_x, scale, zero_point = op.DynamicQuantizeLinear(op.Div(x, token_scales), _outputs=3)
    products = op.Cast(op.MatMulInteger(uint8_x, int8_weights, zero_point), to=ir.DataType.FLOAT)
    return op.Mul(op.Mul(products, op.Mul(scale, add_constant(weight_scales))), token_scales)
