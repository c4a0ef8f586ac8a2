"""Convolutions, dispatched to the fastest kernel for their device and shape."""

import importlib
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.ops.dispatch import (
    any_requires_grad,
    can_use_cpu_kernels,
    can_use_onednn,
    get_compute_dtype,
)
from adapt.ops.execution import is_recording_graph

# Input size times output channels. Below it, oneDNN is faster, and numba need not be imported.
MIN_WINOGRAD_INFERENCE_SIZE = 2**25


@dataclass(frozen=True)
class ConvParams:
    """Convolution parameters. Set `weight_cache` to reuse converted weights across calls."""

    weight: Tensor  # [out_channels, in_channels, kernel_size, kernel_size]
    bias: Tensor | None = None
    scale: Tensor | None = None  # [out_channels], from a folded normalization layer
    weight_cache: dict[object, Tensor] | None = None

    def get_weight(self, dtype: torch.dtype, use_winograd: bool) -> Tensor:
        """Return the scaled weight, Winograd-transformed if `use_winograd`, else as `dtype`."""
        cache = {} if self.weight_cache is None else self.weight_cache
        if (dtype, use_winograd) not in cache:
            scale = self.scale
            weight = self.weight if scale is None else self.weight * scale[:, None, None, None]
            cache[dtype, use_winograd] = (
                _import_winograd().transform_weight(weight) if use_winograd else weight.to(dtype)
            )
        return cache[dtype, use_winograd]

    def get_bias(self, dtype: torch.dtype) -> Tensor | None:
        if self.bias is None or self.weight_cache is None:
            return None if self.bias is None else self.bias.to(dtype)
        if dtype not in self.weight_cache:
            self.weight_cache[dtype] = self.bias.to(dtype)
        return self.weight_cache[dtype]


def conv2d(
    x: Tensor,
    params: ConvParams,
    stride: int = 1,
    relu: bool = False,
    residual: Tensor | None = None,
) -> Tensor:
    """Return conv(x) + residual for `x` [B, C, h, w], followed by a ReLU if `relu`.

    The padding is `kernel_size // 2`, so a `stride` of 1 preserves the spatial size.
    """
    dtype, bias = get_compute_dtype(x), params.bias
    use_winograd = (
        can_use_cpu_kernels(x)
        and stride == 1
        and dtype == torch.float32
        and _should_use_winograd(x, params)
    )
    weight = params.get_weight(dtype, use_winograd)
    if use_winograd:
        y = _import_winograd().winograd_conv2d(x, weight, bias)
    elif can_use_onednn(x) and not any_requires_grad(x, weight, bias, residual):
        return _run_onednn_conv2d(x, weight, bias, stride, relu, residual)
    elif (
        relu
        and params.weight_cache is not None
        and is_recording_graph()
        and _can_use_fused_cudnn(x, params, residual)
    ):
        return _run_cudnn_conv2d(x, weight, params.get_bias(dtype), stride, residual)
    elif can_use_cpu_kernels(x) and stride > 1 and weight.shape[-1] == 1 and x.shape[1] < 8:
        # oneDNN's AVX2 weight gradient hangs on a strided 1 x 1 kernel with under 8 input channels.
        y = F.conv2d(x[:, :, ::stride, ::stride], weight, bias)
    else:
        y = F.conv2d(x, weight, bias, stride, weight.shape[-1] // 2)
    y = y if residual is None else y + residual
    # In the backward pass, an in-place operation on a view would copy the gradient twice.
    return F.relu(y, inplace=not y.requires_grad) if relu else y


def _should_use_winograd(x: Tensor, params: ConvParams) -> bool:
    """Return whether `x` has enough tiles to amortize the 4x larger transformed weight."""
    batch_size, in_channels, height, width = x.shape
    is_cached, out_channels = params.weight_cache is not None, len(params.weight)
    if params.weight.shape[-1] != 3 or in_channels < 64:
        return False
    if is_cached and x.numel() * out_channels < MIN_WINOGRAD_INFERENCE_SIZE:
        return False
    num_tiles: int = _import_winograd().count_tiles(batch_size, height, width)
    return num_tiles * (3 if is_cached else 1) >= in_channels


def _import_winograd() -> ModuleType:
    return importlib.import_module("adapt.ops.cpu.winograd")


def _can_use_fused_cudnn(x: Tensor, params: ConvParams, residual: Tensor | None) -> bool:
    """Return whether cuDNN's fused operators apply: no gradients, and 8-aligned channels."""
    is_aligned = x.shape[1] % 8 == 0 and len(params.weight) % 8 == 0
    is_available = torch.backends.cudnn.enabled and torch.version.hip is None
    return is_aligned and is_available and not any_requires_grad(x, params.bias, residual)


def _run_cudnn_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, residual: Tensor | None
) -> Tensor:
    """Run a convolution with the bias, `residual` and ReLU fused into its kernel."""
    conv_args = bias, [stride] * 2, [weight.shape[-1] // 2] * 2, [1, 1], 1
    x = x.to(weight.dtype)
    if residual is None:
        return torch.cudnn_convolution_relu(x, weight, *conv_args)
    return torch.cudnn_convolution_add_relu(x, weight, residual.to(x.dtype), 1, *conv_args)


def _run_onednn_conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, relu: bool, residual: Tensor | None
) -> Tensor:
    dtype, padding = weight.dtype, [weight.shape[-1] // 2] * 2
    x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    conv_args = weight, bias, padding, [stride] * 2, [1, 1], 1
    if residual is not None and residual.shape[2:] == (1, 1):  # the fused addition fails on it
        y = _run_onednn_conv2d(x, weight, bias, stride, False, None) + residual
        return y.relu_() if relu else y
    if residual is None:
        return torch.ops.mkldnn._convolution_pointwise(
            x, *conv_args, "relu" if relu else "none", [], ""
        )
    residual = residual.to(dtype).contiguous(memory_format=torch.channels_last)
    return torch.ops.mkldnn._convolution_pointwise.binary(
        x, residual, *conv_args, "add", None, "relu" if relu else None, [], None
    )
