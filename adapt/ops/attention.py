"""Multi-head attention with kernel dispatch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.ops.dispatch import can_use_cpu_kernels

MIN_KEYS_FOR_KERNEL = 128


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
    inputs = [tensor.float() for tensor in inputs]  # bf16 attention is slower on a CPU
    with torch.autocast("cpu", enabled=False):
        if (
            attn_mask is not None
            and keys.shape[1] >= MIN_KEYS_FOR_KERNEL
            and keys.shape[3] % 16 == 0
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
        ):
            from adapt.ops.cpu.attention_numba import MaskedAttentionFunction

            return MaskedAttentionFunction.apply(*inputs, attn_mask.expand(len(keys), -1, -1))
        return _run_pytorch_attention(inputs, attn_mask)


def _run_pytorch_attention(inputs: list[Tensor], attn_mask: Tensor | None) -> Tensor:
    mask = None if attn_mask is None else attn_mask.mT.contiguous().unsqueeze(-3)
    q, k, v = (tensor.transpose(1, 2) for tensor in inputs)
    return F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2)
