"""Layers shared by the backbone, the pixel decoder and the transformer decoder."""

import math
from dataclasses import replace
from typing import Self

import torch
from detectron2.layers import FrozenBatchNorm2d, get_norm
from torch import Tensor, nn

from adapt.ops.conv import ConvParams, conv2d
from adapt.ops.dispatch import (
    any_requires_grad,
    cache_in_eager_mode,
    can_use_cpu_kernels,
    split_into_chunks,
)
from adapt.ops.execution import retain_for_graph
from adapt.ops.linear import linear
from adapt.structures import Size


class Linear(nn.Linear):
    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        return linear(x, self.weight, self.bias, relu)


class MLP(nn.ModuleList):
    """Three linear layers with ReLUs between them."""

    def __init__(self, hidden_dim: int, output_dim: int) -> None:
        super().__init__(Linear(hidden_dim, dim) for dim in (hidden_dim, hidden_dim, output_dim))

    def forward(self, x: Tensor) -> Tensor:
        first_linear, second_linear, last_linear = self
        return last_linear(second_linear(first_linear(x, relu=True), relu=True))


class FFNLayer(nn.Module):
    """A post-norm residual feed-forward network (FFN)."""

    def __init__(self, hidden_dim: int, dim_feedforward: int) -> None:
        super().__init__()
        self.linear1 = Linear(hidden_dim, dim_feedforward)
        self.linear2 = Linear(dim_feedforward, hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim)
        nn.init.xavier_uniform_(self.linear1.weight)
        nn.init.xavier_uniform_(self.linear2.weight)

    def forward(self, x: Tensor) -> Tensor:
        if any_requires_grad(x, self.linear1.weight) or not can_use_cpu_kernels(x):
            return self._forward_chunk(x)
        # The hidden activation is the largest tensor, so compute it in chunks that fit the cache.
        chunks = split_into_chunks(x.flatten(0, -2), values_per_row=self.linear1.out_features)
        return torch.cat([self._forward_chunk(chunk) for chunk in chunks]).view(x.shape)

    def _forward_chunk(self, x: Tensor) -> Tensor:
        return self.norm(x + self.linear2(self.linear1(x, relu=True)))


class ConvNormAct(nn.Module):
    """Convolution, norm, residual and ReLU. A norm with fixed statistics is folded into weights."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        *,
        stride: int = 1,
        norm: str = "",
        bias: bool = False,
        relu: bool = False,
    ) -> None:
        super().__init__()
        weight = torch.empty(
            out_channels, in_channels, kernel_size, kernel_size, memory_format=torch.channels_last
        )
        self.weight = nn.Parameter(nn.init.kaiming_uniform_(weight, a=1))  # Caffe2's Xavier
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.norm = get_norm(norm, out_channels)
        self.stride, self.relu = stride, relu
        self._params_cache: tuple[object, ConvParams] | None = None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        is_weight_constant = not self.weight.requires_grad or not (
            self.training or torch.is_grad_enabled()
        )
        use_cache = is_weight_constant and not torch.compiler.is_compiling()
        # Without the cache, folding is faster only if the weight is smaller than the input.
        should_fold = self._is_foldable and (
            use_cache or not can_use_cpu_kernels(x) or x.numel() > self.weight.numel()
        )
        params = (
            self._get_cached_params(should_fold) if use_cache else self._build_params(should_fold)
        )
        if should_fold or self.norm is None:
            return conv2d(x, params, self.stride, self.relu, residual)
        y = self.norm(conv2d(x, params, self.stride))
        y = y if residual is None else y + residual
        return y.relu() if self.relu else y  # not in-place: a hook may reference `y`

    def train(self, mode: bool = True) -> Self:
        self._params_cache = None  # fused optimizers do not increment `_version`
        return super().train(mode)

    @property
    def _is_foldable(self) -> bool:
        if isinstance(self.norm, nn.BatchNorm2d):
            return not self.norm.training
        return isinstance(self.norm, FrozenBatchNorm2d)

    def _build_params(self, should_fold: bool) -> ConvParams:
        if not should_fold:
            return ConvParams(self.weight, self.bias)
        norm = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        shift = -norm.running_mean if self.bias is None else self.bias - norm.running_mean
        return ConvParams(self.weight, norm.bias + shift * scale, scale)

    def _get_cached_params(self, should_fold: bool) -> ConvParams:
        """Return `_build_params(should_fold)`, cached until a parameter or buffer changes."""
        tensors = *self.parameters(), *self.buffers()
        cache_key = should_fold, [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        if self._params_cache is None or self._params_cache[0] != cache_key:
            self._params_cache = (
                cache_key,
                replace(self._build_params(should_fold), weight_cache={}),
            )
        return retain_for_graph(self._params_cache[1])


@cache_in_eager_mode
def get_sine_position_embedding(size: Size, hidden_dim: int, device: torch.device) -> Tensor:
    """Return the embedding [h * w, hidden_dim], whose first half encodes y and second half x."""
    num_frequencies = hidden_dim // 4
    wavelengths = 10000 ** (torch.arange(num_frequencies, device=device) / num_frequencies)

    def encode_axis(length: int) -> Tensor:
        positions = torch.arange(1, length + 1, device=device) / (length + 1e-6) * 2 * math.pi
        angles = positions[:, None] / wavelengths
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)

    y, x = torch.broadcast_tensors(encode_axis(size[0])[:, None], encode_axis(size[1])[None])
    return torch.cat([y, x], dim=-1).flatten(0, 1)
