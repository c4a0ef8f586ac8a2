"""The sampling step of multi-scale deformable attention, with kernel dispatch."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.ops.dispatch import cache_in_eager_mode, can_use_triton
from adapt.structures import Size


def deformable_attention(
    values: Tensor,
    offsets: Tensor,
    logits: Tensor,
    spatial_shapes: tuple[Size, ...],
    use_triton: bool = False,
) -> Tensor:
    """Sum bilinear samples around each token's reference point, for each head over all levels.

    Args:
        values: [B, S, num_heads, head_dim], the concatenated tokens of all levels.
        offsets: [B, S, num_heads, num_levels, num_points, 2] as x, y in pixels of the level.
        logits: [B, S, num_heads, num_levels, num_points]. A softmax over the last two dimensions
            gives the attention weights.
        spatial_shapes: the height and width of each level.
        use_triton: use the fused kernel instead of `grid_sample` on a GPU that supports it.

    Returns:
        [B, S, num_heads, head_dim], accumulated in fp32. Samples outside a level are zero.
    """
    flat_shapes = [length for shape in spatial_shapes for length in shape]
    if use_triton and can_use_triton(values.device):
        return _sample_fused(values, offsets, logits, flat_shapes)
    values, offsets, logits = values.float(), offsets.float(), logits.float()
    if values.device.type == "cpu" and not torch.compiler.is_compiling():
        return _sample_fused(values, offsets, logits, flat_shapes)
    return ms_deform_attn_core_pytorch(
        values, offsets, logits.flatten(3).softmax(-1).view_as(logits), spatial_shapes
    )


def ms_deform_attn_core_pytorch(
    values: Tensor, offsets: Tensor, weights: Tensor, spatial_shapes: tuple[Size, ...]
) -> Tensor:
    """Run the PyTorch reference implementation, which materializes all samples of a level."""
    reference_points, level_table = get_reference_points(spatial_shapes, values.device)
    grids = 2 * (reference_points[:, None, None, None] + offsets / level_table[:, None, :2]) - 1
    values = values.permute(0, 2, 3, 1).flatten(0, 1)  # [B * num_heads, head_dim, S]
    grids = grids.transpose(1, 2).flatten(0, 1)  # [B * num_heads, S, num_levels, num_points, 2]
    weights = weights.transpose(1, 2).flatten(0, 1)
    output = values.new_zeros(())
    for level, tokens in enumerate(values.split([h * w for h, w in spatial_shapes], dim=2)):
        feature_map = tokens.unflatten(2, spatial_shapes[level])
        samples = F.grid_sample(feature_map, grids[:, :, level], align_corners=False)
        output = output + (samples * weights[:, None, :, level]).sum(-1)
    return output.unflatten(0, (len(offsets), -1)).permute(0, 3, 1, 2)


@cache_in_eager_mode
def get_reference_points(
    spatial_shapes: tuple[Size, ...], device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return the reference points and the level table.

    Returns:
        [S, 2]: each token's center as x, y in [0, 1].
        [num_levels, 3]: each level's width, height and first token index.
    """
    reference_points, level_table, start_index = [], [], 0
    for height, width in spatial_shapes:
        x, y = ((torch.arange(n, device=device) + 0.5) / n for n in (width, height))
        reference_points.append(
            torch.stack(torch.broadcast_tensors(x, y[:, None]), dim=-1).flatten(0, 1)
        )
        # Filled on the device, since a copy from the host cannot be part of a CUDA graph.
        level_table += [torch.full((), n, device=device) for n in (width, height, start_index)]
        start_index += height * width
    return torch.cat(reference_points), torch.stack(level_table).view(-1, 3)


def _import_kernels(device: torch.device) -> ModuleType:
    """Return the module whose `forward` and `backward` write to their trailing arguments."""
    name = "cpu.deformable_numba" if device.type == "cpu" else "gpu.deformable_triton"
    return import_module(f"adapt.ops.{name}")


def _get_kernel_inputs(tensors: Sequence[Tensor], flat_shapes: list[int]) -> list[Tensor]:
    spatial_shapes = tuple(zip(flat_shapes[::2], flat_shapes[1::2], strict=True))
    return [
        *(t.detach().contiguous() for t in tensors),
        *get_reference_points(spatial_shapes, tensors[0].device),
    ]


@torch.library.custom_op("adapt::sample_deformable", mutates_args=())
def _sample_fused(
    values: Tensor, offsets: Tensor, logits: Tensor, flat_shapes: list[int]
) -> Tensor:
    inputs = _get_kernel_inputs([values, offsets, logits], flat_shapes)
    output = values.new_empty(values.shape)
    _import_kernels(values.device).forward(*inputs, output)
    return output


@torch.library.custom_op("adapt::sample_deformable_backward", mutates_args=())
def _compute_gradients(
    inputs: list[Tensor], d_output: Tensor, flat_shapes: list[int]
) -> list[Tensor]:
    gradients = _allocate_gradients(inputs)
    arguments = *_get_kernel_inputs(inputs, flat_shapes), d_output.contiguous(), *gradients
    _import_kernels(d_output.device).backward(*arguments)
    return gradients


def _allocate_gradients(inputs: list[Tensor], *_: object) -> list[Tensor]:
    """Allocate input gradients. That of `values` is accumulated, so it is zero-filled fp32."""
    values, *other_inputs = inputs
    d_values = values.new_zeros(values.shape, dtype=torch.float32)
    return [d_values, *(tensor.new_empty(tensor.shape) for tensor in other_inputs)]


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.flat_shapes = inputs
    ctx.save_for_backward(*tensors)


def _run_backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
    return *_compute_gradients(list(ctx.saved_tensors), d_output, ctx.flat_shapes), None


_sample_fused.register_fake(lambda values, *_: values.new_empty(values.shape))
_sample_fused.register_autograd(_run_backward, setup_context=_save_inputs)
_compute_gradients.register_fake(_allocate_gradients)
