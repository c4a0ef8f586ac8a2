"""A student decoder with its own adapter on a ViT's tokens, which is not in the paper.

A ViT's pixel decoder discards what the base classes do not need: it maps everything inside a base
class such as "background" to similar features. The frozen tokens still separate those regions.
"""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from torch import Tensor, nn

from adapt.modeling.backbone.vit import get_token_dim
from adapt.modeling.layers import Linear
from adapt.modeling.pixel_decoder import build_feature_levels
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.modeling.vit_pixel_decoder import shuffle_pixels
from adapt.structures import PixelDecoderOutput


class TokenAdapterDecoder(MaskedTransformerDecoder):
    """Adds residuals from the ViT's last block to the feature level and the mask features.

    The residuals start at zero, so a student starts with the base decoder's masks.
    """

    uses_backbone_maps = True

    @configurable
    def __init__(self, *, token_dim: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        hidden_dim, mask_dim = kwargs["hidden_dim"], kwargs["mask_dim"]
        self.token_proj = Linear(token_dim, hidden_dim)
        self.level_residual = Linear(hidden_dim, hidden_dim)
        self.mask_residual = Linear(hidden_dim, 4 * mask_dim)
        for parameter in (*self.level_residual.parameters(), *self.mask_residual.parameters()):
            nn.init.zeros_(parameter)

    @classmethod
    def from_config(cls, cfg: CfgNode, num_classes: int) -> dict[str, Any]:
        token_dim = get_token_dim(cfg.MODEL.TIMM.NAME)
        return super().from_config(cfg, num_classes) | {"token_dim": token_dim}

    def encode_tokens(self, tokens: Tensor) -> Tensor:
        """Map `tokens` [..., D] to the input [..., C] of both residual layers."""
        return F.gelu(self.token_proj(tokens))

    def adapt_features(self, features: PixelDecoderOutput) -> PixelDecoderOutput:
        (level,), (token_map,) = features.levels, features.backbone_maps
        hidden_states = self.encode_tokens(token_map.permute(0, 2, 3, 1))  # [B, h, w, C]
        values = level.values.unflatten(1, level.size) + self.level_residual(hidden_states)
        residual = shuffle_pixels(self.mask_residual(hidden_states))  # [B, M, 2 h, 2 w]
        residual = F.interpolate(residual, scale_factor=2, mode="bilinear").permute(0, 2, 3, 1)
        adapted = build_feature_levels([values], features.mask_features + residual)
        return replace(adapted, backbone_maps=features.backbone_maps)
