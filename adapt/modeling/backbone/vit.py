"""A backbone from one of timm's plain vision transformers, such as DINOv2 and DINOv3."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.modeling import Backbone
from torch import Tensor, nn

from adapt.errors import InputError
from adapt.ops.attention import AttentionDispatchMode
from adapt.ops.dispatch import can_use_cpu_kernels
from adapt.ops.linear import PackedLinear

TOKEN_STRIDE = 16  # in input pixels, whatever the patch size
TOKEN_MAP_NAMES = "vit1", "vit2", "vit3", "vit4"  # the output of each quarter of the blocks


def has_plain_vit(cfg: CfgNode) -> bool:
    """Return whether the backbone is a timm model whose tokens have one resolution throughout."""
    if cfg.MODEL.BACKBONE.NAME != "Timm":
        return False
    import timm  # slow to import

    name = cfg.MODEL.TIMM.NAME
    is_registered = ":" not in name and timm.is_model(name)  # "hf-hub:..." would be downloaded
    return is_registered and timm.models.is_model_in_modules(name, ("vision_transformer", "eva"))


@cache
def get_token_dim(name: str) -> int:
    """Return the number of channels of the timm model `name`, without allocating its weights."""
    import timm

    with torch.device("meta"):
        model: Any = timm.create_model(name, num_classes=0)
    return int(model.embed_dim)


class ViTBackbone(Backbone):
    """Maps images [B, 3, H, W] to `TOKEN_MAP_NAMES`, each [B, D, H / 16, W / 16], and `image`.

    Attributes:
        token_source: If set, it replaces `compute_tokens`. The token cache uses it.
    """

    model: Any
    descriptor_names = TOKEN_MAP_NAMES[-1:]

    @configurable
    def __init__(self, *, name: str, is_frozen: bool) -> None:
        import timm

        super().__init__()
        self.name, self.is_frozen = name, is_frozen
        self.model = timm.create_model(name, num_classes=0, dynamic_img_size=True)
        for module in self.model.modules():
            if type(module) is nn.Linear:
                module.__class__ = PackedLinear  # same parameters, with faster CPU kernels
        for mlp in (block.mlp for block in self.model.blocks):
            activation = getattr(mlp, "act", None)
            is_gelu = type(activation) is nn.GELU and activation.approximate == "none"
            if type(mlp) is timm.layers.Mlp and is_gelu:
                cast(PackedLinear, mlp.fc1).applies_gelu, mlp.act = True, nn.Identity()
        num_blocks, num_maps = len(self.model.blocks), len(TOKEN_MAP_NAMES)
        if num_blocks < num_maps:
            raise InputError(
                f"MODEL.TIMM.NAME {name} has {num_blocks} blocks; at least 4 are needed"
            )
        self.block_indices = [num_blocks * (i + 1) // num_maps - 1 for i in range(num_maps)]
        self.token_source: Callable[[Tensor], Tensor] | None = None
        self._out_features = [*TOKEN_MAP_NAMES, "image"]
        self._out_feature_strides = dict.fromkeys(TOKEN_MAP_NAMES, TOKEN_STRIDE) | {"image": 1}
        self._out_feature_channels = dict.fromkeys(TOKEN_MAP_NAMES, self.model.embed_dim)
        self._out_feature_channels["image"] = 3
        self.requires_grad_(not is_frozen).train()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {"name": cfg.MODEL.TIMM.NAME, "is_frozen": cfg.MODEL.VIT.FROZEN}

    def convert_pretrained_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return a timm model's `weights` under this module's keys, without its classifier."""
        return {f"model.{key}": t for key, t in weights.items() if not key.startswith("head.")}

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_frozen)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        tokens = (self.token_source or self.compute_tokens)(images).permute(0, 3, 1, 2)
        token_maps = tokens.chunk(len(TOKEN_MAP_NAMES), dim=1)
        return dict(zip(TOKEN_MAP_NAMES, token_maps, strict=True)) | {"image": images}

    def compute_tokens(self, images: Tensor) -> Tensor:
        """Return the concatenated token maps [B, H / 16, W / 16, 4 D], after the final norm."""
        patch_size = self.model.patch_embed.patch_size[0]
        if patch_size != TOKEN_STRIDE:
            size = [length // TOKEN_STRIDE * patch_size for length in images.shape[2:]]
            images = F.interpolate(images, size, mode="bilinear")
        with AttentionDispatchMode() if can_use_cpu_kernels(images) else nullcontext():
            token_maps = self.model.forward_intermediates(
                images, self.block_indices, norm=True, intermediates_only=True
            )
        return torch.cat([token_map.permute(0, 2, 3, 1) for token_map in token_maps], dim=-1)
