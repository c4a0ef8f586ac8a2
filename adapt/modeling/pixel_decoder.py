"""The pixel decoder: deformable attention over res5, res4 and res3, then mask features."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from adapt.modeling.layers import ConvNormAct, FFNLayer, Linear, get_sine_position_embedding
from adapt.ops.deformable import deformable_attention
from adapt.ops.dispatch import autocast_bf16, get_compute_dtype
from adapt.ops.execution import compilable
from adapt.structures import FeatureLevel, PixelDecoderOutput, Size

LEVEL_NAMES = ("res5", "res4", "res3")
NUM_SAMPLING_POINTS = 4  # samples per head and level


class MSDeformAttnLayer(nn.Module):
    """Post-norm residual multi-scale deformable self-attention."""

    def __init__(self, hidden_dim: int, num_heads: int, use_triton: bool) -> None:
        super().__init__()
        self.num_heads, self.use_triton = num_heads, use_triton
        num_samples = num_heads * len(LEVEL_NAMES) * NUM_SAMPLING_POINTS
        self.sampling_offsets = Linear(hidden_dim, num_samples * 2)
        self.attention_weights = Linear(hidden_dim, num_samples)
        self.value_proj = Linear(hidden_dim, hidden_dim)
        self.output_proj = Linear(hidden_dim, hidden_dim)
        self.norm = nn.LayerNorm(hidden_dim)
        self._reset_parameters()

    @torch.no_grad()
    def _reset_parameters(self) -> None:
        """Initialize uniform attention, with offsets of 1 to 4 pixels in one direction per head."""
        angles = torch.arange(self.num_heads) * 2 * math.pi / self.num_heads
        directions = F.normalize(torch.stack([angles.cos(), angles.sin()], dim=-1), p=math.inf)
        offsets = directions[:, None, None] * torch.arange(1, NUM_SAMPLING_POINTS + 1)[:, None]
        self.sampling_offsets.bias.copy_(offsets.expand(-1, len(LEVEL_NAMES), -1, -1).flatten())
        self.sampling_offsets.weight.zero_()
        self.attention_weights.weight.zero_()
        self.attention_weights.bias.zero_()
        for projection in (self.value_proj, self.output_proj):
            nn.init.xavier_uniform_(projection.weight)
            projection.bias.zero_()

    def forward(
        self, tokens: Tensor, position_embeddings: Tensor, spatial_shapes: tuple[Size, ...]
    ) -> Tensor:
        """Return updated `tokens` [B, S, C], given `position_embeddings` [S, C]."""
        queries = tokens + position_embeddings
        head_shape = (*tokens.shape[:2], self.num_heads)
        sample_shape = (*head_shape, len(LEVEL_NAMES), NUM_SAMPLING_POINTS)
        offsets = self.sampling_offsets(queries).view(*sample_shape, 2)
        logits = self.attention_weights(queries).view(sample_shape)
        values = self.value_proj(tokens).view(*head_shape, -1)
        attn_output = deformable_attention(values, offsets, logits, spatial_shapes, self.use_triton)
        return self.norm(tokens + self.output_proj(attn_output.flatten(2)))


class MSDeformAttnPixelDecoder(nn.Module):
    @configurable
    def __init__(
        self,
        *,
        in_channels: dict[str, int],
        hidden_dim: int,
        mask_dim: int,
        num_layers: int,
        num_heads: int,
        dim_feedforward: int,
        use_triton: bool = False,
    ) -> None:
        super().__init__()
        self.input_proj = nn.ModuleList()
        for name in LEVEL_NAMES:
            projection = ConvNormAct(in_channels[name], hidden_dim, 1, norm="GN", bias=True)
            nn.init.xavier_uniform_(projection.weight)
            self.input_proj.append(projection)
        self.level_embed = nn.Parameter(torch.randn(len(LEVEL_NAMES), hidden_dim))
        self.attention = nn.ModuleList(
            MSDeformAttnLayer(hidden_dim, num_heads, use_triton) for _ in range(num_layers)
        )
        self.ffn = nn.ModuleList(FFNLayer(hidden_dim, dim_feedforward) for _ in range(num_layers))
        self.lateral = ConvNormAct(in_channels["res2"], hidden_dim, 1, norm="GN")
        self.smooth = ConvNormAct(hidden_dim, hidden_dim, 3, norm="GN", relu=True)
        self.mask_features = ConvNormAct(hidden_dim, mask_dim, 1, bias=True)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head_cfg = cfg.MODEL.SEM_SEG_HEAD
        return {
            "in_channels": {name: shape.channels for name, shape in input_shape.items()},
            "hidden_dim": cfg.MODEL.MASK_FORMER.HIDDEN_DIM,
            "mask_dim": head_cfg.MASK_DIM,
            "num_layers": head_cfg.TRANSFORMER_ENC_LAYERS,
            "num_heads": cfg.MODEL.MASK_FORMER.NHEADS,
            "dim_feedforward": head_cfg.TRANSFORMER_ENC_DIM_FEEDFORWARD,
            "use_triton": cfg.MODEL.TRITON,
        }

    def forward(self, features: dict[str, Tensor]) -> PixelDecoderOutput:
        """Compute feature levels and mask features from backbone `features` [B, channels, h, w]."""
        spatial_shapes = tuple(
            (features[name].shape[2], features[name].shape[3]) for name in LEVEL_NAMES
        )
        tokens = self._project_levels([features[name] for name in LEVEL_NAMES])
        position_embeddings = torch.cat(
            [
                get_sine_position_embedding(size, len(embedding), tokens.device) + embedding
                for size, embedding in zip(spatial_shapes, self.level_embed, strict=True)
            ]
        ).to(tokens.dtype)
        for attention, ffn in zip(self.attention, self.ffn, strict=True):
            tokens = _run_encoder_layer(attention, ffn, tokens, position_embeddings, spatial_shapes)

        levels = tokens.split([h * w for h, w in spatial_shapes], dim=1)
        pyramid = [
            level.unflatten(1, size) for level, size in zip(levels, spatial_shapes, strict=True)
        ]
        return build_feature_levels(
            pyramid, self._compute_mask_features(pyramid[-1], features["res2"])
        )

    @compilable
    def _project_levels(self, features: list[Tensor]) -> Tensor:
        """Project the feature maps of `LEVEL_NAMES` and concatenate them as tokens [B, S, C]."""
        pairs = zip(self.input_proj, features, strict=True)
        return torch.cat([_flatten_to_tokens(projection(x)) for projection, x in pairs], dim=1)

    @compilable
    def _compute_mask_features(self, finest_level: Tensor, res2: Tensor) -> Tensor:
        """Return [B, h, w, M] at stride 4, from `finest_level` [B, h / 2, w / 2, C] and `res2`."""
        x = self.smooth(self.lateral(res2, residual=_resize_features(finest_level, res2.shape[2:])))
        return self.mask_features(x).permute(0, 2, 3, 1)


@compilable
def _run_encoder_layer(
    attention: nn.Module,
    ffn: nn.Module,
    tokens: Tensor,
    position_embeddings: Tensor,
    spatial_shapes: tuple[Size, ...],
) -> Tensor:
    return ffn(attention(tokens, position_embeddings, spatial_shapes))


def build_feature_levels(pyramid: Sequence[Tensor], mask_features: Tensor) -> PixelDecoderOutput:
    """Precompute the inputs shared by all decoders and layers, from maps [B, h, w, channels].

    Resizing is linear, so mask logits at a level's size equal the embeddings times the resized mask
    features. Attention masks therefore need no full-resolution mask.
    """
    levels = []
    for level in pyramid:
        size, values = (level.shape[1], level.shape[2]), level.flatten(1, 2).contiguous()
        position_embeddings = get_sine_position_embedding(size, values.shape[-1], values.device)
        keys = values + position_embeddings.to(values.dtype)
        tensors = values, keys, _flatten_to_tokens(_resize_features(mask_features.detach(), size))
        # Under autocast, every decoder layer would otherwise convert them again.
        levels.append(
            FeatureLevel(size, *(tensor.to(get_compute_dtype(tensor)) for tensor in tensors))
        )
    return PixelDecoderOutput(tuple(levels), mask_features)


def _resize_features(x: Tensor, size: Sequence[int]) -> Tensor:
    """Resize [B, h, w, C] to a channels-last [B, C, *size]."""
    with autocast_bf16(x.device, False):  # on a GPU, autocast would first copy `x` to fp32
        return F.interpolate(x.contiguous().permute(0, 3, 1, 2), tuple(size), mode="bilinear")


def _flatten_to_tokens(x: Tensor) -> Tensor:
    """Reshape [B, C, h, w] to [B, h * w, C]."""
    return x.flatten(2).transpose(1, 2)
