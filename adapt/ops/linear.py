"""Linear layers. On a CPU they call oneDNN, since PyTorch's MKL uses no AVX-512 on AMD's."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from adapt.ops.dispatch import any_requires_grad, can_use_onednn, get_compute_dtype

Activation = Literal["none", "relu", "gelu"]
MIN_MACS_FOR_ONEDNN = 2**22  # multiply-accumulates; below it, the call's overhead exceeds its gain
TYPICAL_ROW_COUNT = 256  # oneDNN selects the packed layout for it; other counts work too
# Packed tensors cannot be copied or pickled, so they are not attributes of their modules.
_packed_weights = WeakIdKeyDictionary()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """Apply `F.linear` to `x` [..., C], followed by a ReLU if `relu`."""
    if is_onednn_faster(x) and x.numel() * len(weight) >= MIN_MACS_FOR_ONEDNN:
        return _LinearFunction.apply(x, weight, bias, relu)
    y = F.linear(x, weight, bias)
    return F.relu(y) if relu else y


def batched_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.mT` [B, n, m], for `x` [B, n, C] and `weight` [B, m, C]."""
    if not is_onednn_faster(x) or x[0].numel() * weight.shape[1] < MIN_MACS_FOR_ONEDNN:
        return x @ weight.mT
    products = [linear(*operands) for operands in zip(x, weight, strict=True)]
    return torch.stack(products) if len(products) > 1 else products[0][None]


def is_onednn_faster(x: Tensor) -> bool:
    """Return whether to call oneDNN directly for `x`. In bf16, PyTorch already does."""
    return can_use_onednn(x) and get_compute_dtype(x) == torch.float32


class PackedLinear(nn.Linear):
    """On a CPU in fp32, a frozen weight is packed once, and again only after it has changed."""

    applies_gelu = False

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        is_constant = not weight.requires_grad and not any_requires_grad(x, self.bias)
        if not (is_constant and is_onednn_faster(x)):
            y = linear(x, weight, self.bias)
            return F.gelu(y) if self.applies_gelu else y
        version = weight.data_ptr(), weight._version
        packed_version, packed_weight = _packed_weights.get(weight, (None, None))
        if packed_version != version:
            packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROW_COUNT)
            _packed_weights[weight] = version, packed_weight
        return _run_onednn(x, packed_weight, self.bias, "gelu" if self.applies_gelu else "none")


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
        y = _run_onednn(x, weight, bias, "relu" if relu else "none")
        ctx.save_for_backward(x, weight, y if relu else None)
        return y

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), (d_y,) = ctx.saved_tensors, grad_outputs
        d_y = d_y if y is None else torch.ops.aten.threshold_backward(d_y, y, 0)
        d_rows, rows = d_y.reshape(-1, len(weight)), x.reshape(-1, x.shape[-1])
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        return (
            _run_onednn(d_rows, weight.T).view(x.shape) if needs_x else None,
            _run_onednn(d_rows.T, rows.T) if needs_weight else None,
            d_rows.sum(0) if needs_bias else None,
            None,
        )


def _run_onednn(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Activation = "none"
) -> Tensor:
    if not (weight.is_mkldnn or weight.T.is_contiguous()):
        weight = weight.contiguous()  # other strides select a slow reference kernel
    algorithm = "none" if activation == "gelu" else ""  # the exact GELU
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, activation, [], algorithm)
