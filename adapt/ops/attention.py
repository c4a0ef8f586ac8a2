"""Multi-head attention with kernel dispatch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from adapt.ops.dispatch import can_use_cpu_kernels
from adapt.ops.linear import batched_linear

MIN_KEYS_FOR_KERNEL = 128
MIN_INFERENCE_MASK_SIZE = 2**13  # below it, PyTorch is faster, and numba need not be imported
MIN_KEYS_FOR_ONEDNN = 192  # with fewer, the calls' overhead dominates
MAX_TRAINING_KEYS_FOR_ONEDNN = 1600  # its backward pass stores all scores
SCORES_PER_CHUNK = 2**20  # they stay in the CPU's cache


def attention(queries: Tensor, keys: Tensor, values: Tensor, attn_mask: Tensor | None) -> Tensor:
    """Compute scaled dot-product attention.

    Args:
        queries: [B, Q, num_heads, head_dim].
        keys, values: [B, S, num_heads, head_dim].
        attn_mask: [B, S, Q] or [S, Q], true where a query attends to a key. Each query must attend
            to at least one key.

    Returns:
        [B, Q, num_heads, head_dim].
    """
    inputs = [queries, keys, values]
    if not can_use_cpu_kernels(queries):
        return _run_pytorch_attention(inputs, attn_mask)
    if attn_mask is None and _is_explicit_attention_faster(keys):
        return _run_explicit_attention(*inputs)
    inputs = [tensor.float() for tensor in inputs]  # bf16 attention is slower on a CPU
    with torch.autocast("cpu", enabled=False):
        if (
            attn_mask is not None
            and keys.shape[1] >= MIN_KEYS_FOR_KERNEL
            and (queries.requires_grad or attn_mask.numel() >= MIN_INFERENCE_MASK_SIZE)
            and keys.shape[3] % 16 == 0
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
        ):
            from adapt.ops.cpu.attention_numba import MaskedAttentionFunction

            return MaskedAttentionFunction.apply(*inputs, attn_mask.expand(len(keys), -1, -1))
        return _run_pytorch_attention(inputs, attn_mask)


class AttentionDispatchMode(TorchFunctionMode):
    """Within it, the unmasked attention of another library's model runs through `attention`."""

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        has_options = any(isinstance(value, Tensor) or value for value in kwargs.values())
        if func is not F.scaled_dot_product_attention or len(args) != 3 or has_options:
            return func(*args, **kwargs)
        queries, keys, values = (tensor.transpose(1, 2) for tensor in args)
        return attention(queries, keys, values, None).transpose(1, 2)


def _is_explicit_attention_faster(keys: Tensor) -> bool:
    """Return whether oneDNN's matrix products outrun MKL's, which PyTorch's attention calls."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    exceeds_memory = keys.requires_grad and keys.shape[1] > MAX_TRAINING_KEYS_FOR_ONEDNN
    return has_avx512 and keys.shape[1] >= MIN_KEYS_FOR_ONEDNN and not exceeds_memory


def _run_explicit_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scaled_queries = queries * queries.shape[3] ** -0.5
    heads = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (scaled_queries, keys, values))
    row_count = max(1, SCORES_PER_CHUNK // keys.shape[1])
    head_count = max(1, row_count // queries.shape[1])

    def compute_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k, v = k.contiguous(), v.contiguous()
        chunks = q.tensor_split(max(1, round(q.shape[1] / row_count)), dim=1)
        return torch.cat(
            [batched_linear(batched_linear(c, k).softmax(-1), v.mT) for c in chunks], 1
        )

    outputs = torch.cat([*map(compute_heads, *(tensor.split(head_count) for tensor in heads))])
    return outputs.unflatten(0, (len(queries), -1)).transpose(1, 2)


def _run_pytorch_attention(inputs: list[Tensor], attn_mask: Tensor | None) -> Tensor:
    mask = None if attn_mask is None else attn_mask.mT.contiguous().unsqueeze(-3)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
