"""The pixel decoder for a plain ViT: a light feature pyramid over its token maps."""

from typing import Any

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from torch import Tensor, nn

from adapt.modeling.backbone.vit import TOKEN_MAP_NAMES
from adapt.modeling.layers import ConvNormAct, FFNLayer, Linear, get_sine_position_embedding
from adapt.modeling.pixel_decoder import build_feature_levels
from adapt.modeling.transformer_decoder import SelfAttentionLayer
from adapt.structures import PixelDecoderOutput

STEM_CHANNELS = 16, 32


class ViTPixelDecoder(nn.Module):
    """Mixes the tokens with self-attention, and upsamples them from stride 16 to stride 4.

    Tokens do not locate an edge within their patch, so a small convolutional stem on the image adds
    that detail to the mask features.
    """

    @configurable
    def __init__(
        self,
        *,
        token_dim: int,
        hidden_dim: int,
        mask_dim: int,
        num_layers: int,
        num_heads: int,
        dim_feedforward: int,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.input_proj = Linear(token_dim, hidden_dim)
        self.input_norm = nn.LayerNorm(hidden_dim)
        self.attention = nn.ModuleList(
            SelfAttentionLayer(hidden_dim, num_heads) for _ in range(num_layers)
        )
        self.ffn = nn.ModuleList(FFNLayer(hidden_dim, dim_feedforward) for _ in range(num_layers))
        self.stem = nn.Sequential(
            ConvNormAct(3, STEM_CHANNELS[0], 3, stride=2, bias=True, relu=True),
            ConvNormAct(*STEM_CHANNELS, 3, stride=2, bias=True, relu=True),
        )
        self.upsample8 = Linear(hidden_dim, 4 * mask_dim)
        self.smooth8 = ConvNormAct(mask_dim, mask_dim, 3, norm="GN", relu=True)
        self.upsample4 = Linear(mask_dim, 4 * mask_dim)
        self.lateral = ConvNormAct(STEM_CHANNELS[-1], mask_dim, 1, bias=True, relu=True)
        self.smooth4 = ConvNormAct(mask_dim, mask_dim, 3, bias=True, relu=True)
        self.mask_features = Linear(mask_dim, mask_dim)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head_cfg = cfg.MODEL.SEM_SEG_HEAD
        return {
            "token_dim": sum(input_shape[name].channels for name in TOKEN_MAP_NAMES),
            "hidden_dim": cfg.MODEL.MASK_FORMER.HIDDEN_DIM,
            "mask_dim": head_cfg.MASK_DIM,
            "num_layers": head_cfg.TRANSFORMER_ENC_LAYERS,
            "num_heads": cfg.MODEL.MASK_FORMER.NHEADS,
            "dim_feedforward": head_cfg.TRANSFORMER_ENC_DIM_FEEDFORWARD,
            "dropout": cfg.MODEL.VIT.DROPOUT,
        }

    def forward(self, features: dict[str, Tensor]) -> PixelDecoderOutput:
        """Compute feature levels and mask features from the outputs of `ViTBackbone`."""
        tokens = torch.cat([features[name].permute(0, 2, 3, 1) for name in TOKEN_MAP_NAMES], dim=-1)
        batch_size, height, width, token_dim = tokens.shape
        if self.training and self.dropout:
            tokens = tokens * F.dropout(tokens.new_ones(batch_size, 1, 1, token_dim), self.dropout)
        x = self.input_norm(self.input_proj(tokens.flatten(1, 2)))
        position_embeddings = get_sine_position_embedding((height, width), x.shape[-1], x.device)
        x = x + position_embeddings.to(x.dtype)  # so that masks can separate similar objects
        for attention, ffn in zip(self.attention, self.ffn, strict=True):
            x = ffn(attention(x, position_embeddings.to(x.dtype), None))
        level = x.unflatten(1, (height, width))

        x = self.smooth8(shuffle_pixels(self.upsample8(level)))
        x = shuffle_pixels(self.upsample4(x.permute(0, 2, 3, 1)))
        x = self.smooth4(self.lateral(self.stem(features["image"]), residual=x))
        # Every decoder layer attends to the tokens: finer levels would add no information.
        return build_feature_levels([level], self.mask_features(x.permute(0, 2, 3, 1)))


def shuffle_pixels(x: Tensor) -> Tensor:
    """Rearrange [B, h, w, 4 C] to a channels-last [B, C, 2 h, 2 w]."""
    x = x.unflatten(3, (2, 2, -1)).transpose(2, 3)  # [B, h, 2, w, 2, C]
    return x.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
