"""Mask2Former's Swin Transformer, with variable input size and a LayerNorm on each stage's output.

timm's Swin pads and shifts its windows in a different order, so it is incompatible with
Mask2Former's weights.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from adapt.modeling.key_mapping import TIMM_SWIN_KEYS, convert_state_dict_keys
from adapt.modeling.layers import Linear

MASKED_LOGIT = -100.0  # Swin's additive attention mask value


class WindowAttention(nn.Module):
    """Self-attention within optionally shifted square windows of a feature map [B, h, w, C]."""

    relative_position_index: Tensor

    def __init__(self, dim: int, num_heads: int, window_size: int, shift_size: int) -> None:
        super().__init__()
        self.num_heads, self.window_size, self.shift_size = num_heads, window_size, shift_size
        self.qkv, self.proj = Linear(dim, 3 * dim), Linear(dim, dim)
        self.position_bias = nn.Embedding((2 * window_size - 1) ** 2, num_heads)
        nn.init.trunc_normal_(self.position_bias.weight, std=0.02)
        coords = torch.cartesian_prod(torch.arange(window_size), torch.arange(window_size))
        dy, dx = (coords[:, None] - coords + window_size - 1).unbind(-1)
        self.register_buffer(
            "relative_position_index", dy * (2 * window_size - 1) + dx, persistent=False
        )

    def forward(self, x: Tensor) -> Tensor:
        batch_size, height, width, _ = x.shape
        window_size, shift_size = self.window_size, self.shift_size
        num_rows = (height + window_size - 1) // window_size
        num_columns = (width + window_size - 1) // window_size
        x = F.pad(
            x, (0, 0, 0, num_columns * window_size - width, 0, num_rows * window_size - height)
        )

        def partition_windows(features: Tensor) -> Tensor:
            """Reshape [n, h, w, C] to [n, num_windows, window_size ** 2, C]."""
            dim = features.shape[-1]
            tiled = features.reshape(-1, num_rows, window_size, num_columns, window_size, dim)
            return tiled.transpose(2, 3).reshape(
                -1, num_rows * num_columns, window_size * window_size, dim
            )

        bias = self.position_bias(self.relative_position_index).permute(2, 0, 1)[None]
        if shift_size:
            x = x.roll((-shift_size, -shift_size), (1, 2))
            # Mask attention between tokens that are adjacent only because of the cyclic shift.
            is_y_wrapped, is_x_wrapped = (
                torch.arange(n, device=x.device) >= n - shift_size for n in x.shape[1:3]
            )
            region_map = 2 * is_y_wrapped[:, None] + is_x_wrapped
            regions = partition_windows(region_map[None, ..., None])[0]
            bias = bias + MASKED_LOGIT * (regions != regions.transpose(1, 2))[:, None]
            bias = bias.repeat(batch_size, 1, 1, 1)
        tokens = self.qkv(partition_windows(x).flatten(0, 1))
        q, k, v = tokens.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attn_output = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype)).transpose(1, 2)
        tiled = attn_output.reshape(batch_size, num_rows, num_columns, window_size, window_size, -1)
        x = tiled.transpose(2, 3).reshape(x.shape)
        x = x.roll((shift_size, shift_size), (1, 2)) if shift_size else x
        return self.proj(x[:, :height, :width])


class SwinTransformerBlock(nn.Module):
    def __init__(
        self, dim: int, num_heads: int, window_size: int, shift_size: int, drop_path_rate: float
    ) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(dim)
        self.attn = WindowAttention(dim, num_heads, window_size, shift_size)
        self.norm2 = nn.LayerNorm(dim)
        self.fc1, self.fc2 = Linear(dim, 4 * dim), Linear(4 * dim, dim)
        self.drop_path = StochasticDepth(drop_path_rate, "row")

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.attn(self.norm1(x)))
        return x + self.drop_path(self.fc2(F.gelu(self.fc1(self.norm2(x)))))


class PatchMerging(nn.Module):
    """Downsamples [B, h, w, C] to [B, h / 2, w / 2, 2 C]."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * dim)
        self.reduction = Linear(4 * dim, 2 * dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        patches = [x[:, top::2, left::2] for left in range(2) for top in range(2)]
        return self.reduction(self.norm(torch.cat(patches, dim=-1)))


@BACKBONE_REGISTRY.register()
class Swin(Backbone):
    """Maps images [B, 3, H, W], with H and W divisible by 32, to the feature maps res2 to res5."""

    @configurable
    def __init__(
        self,
        *,
        embed_dim: int,
        depths: Sequence[int],
        num_heads: Sequence[int],
        window_size: int,
        drop_path_rate: float,
    ) -> None:
        super().__init__()
        self.patch_embed = nn.ModuleDict(
            {"proj": nn.Conv2d(3, embed_dim, 4, 4), "norm": nn.LayerNorm(embed_dim)}
        )
        stage_dims = [embed_dim * 2**stage for stage in range(4)]
        rates = (drop_path_rate * i / (sum(depths) - 1) for i in range(sum(depths)))
        self.stages = nn.ModuleList(
            nn.Sequential(
                *(
                    SwinTransformerBlock(
                        dim, stage_heads, window_size, i % 2 * (window_size // 2), next(rates)
                    )
                    for i in range(depth)
                )
            )
            for dim, stage_heads, depth in zip(stage_dims, num_heads, depths, strict=True)
        )
        self.merges = nn.ModuleList(map(PatchMerging, stage_dims[:-1]))
        self.norms = nn.ModuleList(map(nn.LayerNorm, stage_dims))
        self._out_features = [f"res{stage + 2}" for stage in range(4)]
        self._out_feature_channels = dict(zip(self._out_features, stage_dims, strict=True))
        self._out_feature_strides = dict(zip(self._out_features, (4, 8, 16, 32), strict=True))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        swin_cfg = cfg.MODEL.SWIN
        return {
            "embed_dim": swin_cfg.EMBED_DIM,
            "depths": swin_cfg.DEPTHS,
            "num_heads": swin_cfg.NUM_HEADS,
            "window_size": swin_cfg.WINDOW_SIZE,
            "drop_path_rate": swin_cfg.DROP_PATH_RATE,
        }

    def convert_pretrained_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert timm's keys. Its classifiers have no output norms, so those keep their values."""
        norm_weights = self.norms.state_dict(prefix="norms.")
        return convert_state_dict_keys(weights, TIMM_SWIN_KEYS) | norm_weights

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.patch_embed["norm"](self.patch_embed["proj"](images).permute(0, 2, 3, 1))
        features = {}
        for stage, name in enumerate(self._out_features):
            x = self.stages[stage](self.merges[stage - 1](x) if stage else x)
            features[name] = self.norms[stage](x).permute(0, 3, 1, 2)
        return features
