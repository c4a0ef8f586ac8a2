"""torchvision's ResNet with Detectron2's key names and foldable normalization layers."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from detectron2.config import CfgNode, configurable
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from adapt.modeling.key_mapping import TORCHVISION_KEYS, convert_state_dict_keys
from adapt.modeling.layers import ConvNormAct

BLOCKS_PER_STAGE = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions, or a bottleneck with the stride on its 3 x 3 convolution."""

    def __init__(
        self, in_channels: int, out_channels: int, stride: int, use_bottleneck: bool, norm: str
    ) -> None:
        super().__init__()
        self.shortcut = (
            ConvNormAct(in_channels, out_channels, 1, stride=stride, norm=norm)
            if in_channels != out_channels or stride != 1
            else nn.Identity()
        )
        if use_bottleneck:
            bottleneck_channels = out_channels // 4
            conv_specs = [
                (in_channels, bottleneck_channels, 1, 1),
                (bottleneck_channels, bottleneck_channels, 3, stride),
                (bottleneck_channels, out_channels, 1, 1),
            ]
        else:
            conv_specs = [
                (in_channels, out_channels, 3, stride),
                (out_channels, out_channels, 3, 1),
            ]
        self.convs = [
            ConvNormAct(in_dim, out_dim, kernel_size, stride=conv_stride, norm=norm, relu=True)
            for in_dim, out_dim, kernel_size, conv_stride in conv_specs
        ]
        for index, conv in enumerate(self.convs, 1):
            self.add_module(f"conv{index}", conv)

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for conv in self.convs[:-1]:
            y = conv(y)
        return self.convs[-1](y, residual=self.shortcut(x))


@BACKBONE_REGISTRY.register()
class FoldedResNet(Backbone):
    """Maps images [B, 3, H, W] to the feature maps res2 to res5, at strides 4 to 32."""

    @configurable
    def __init__(self, *, depth: int, stem_channels: int, norm: str, freeze_at: int) -> None:
        super().__init__()
        use_bottleneck = depth >= 50
        self.stem = nn.ModuleDict(
            {"conv1": ConvNormAct(3, stem_channels, 7, stride=2, norm=norm, relu=True)}
        )
        self._out_feature_channels, self._out_feature_strides = {}, {}
        in_channels = stem_channels
        for stage, num_blocks in enumerate(BLOCKS_PER_STAGE[depth]):
            name = f"res{stage + 2}"
            out_channels = stem_channels * 2**stage * (4 if use_bottleneck else 1)
            blocks = [
                ResidualBlock(in_channels, out_channels, 2 if stage else 1, use_bottleneck, norm)
            ]
            blocks += [
                ResidualBlock(out_channels, out_channels, 1, use_bottleneck, norm)
                for _ in range(num_blocks - 1)
            ]
            self.add_module(name, nn.Sequential(*blocks))
            self._out_feature_channels[name] = in_channels = out_channels
            self._out_feature_strides[name] = 4 * 2**stage
        self._out_features = list(self._out_feature_channels)
        for module in list(self.children())[:freeze_at]:
            FrozenBatchNorm2d.convert_frozen_batchnorm(module.requires_grad_(False))

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "depth": cfg.MODEL.RESNETS.DEPTH,
            "stem_channels": cfg.MODEL.RESNETS.STEM_OUT_CHANNELS,
            "norm": cfg.MODEL.RESNETS.NORM,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
        }

    def convert_pretrained_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return convert_state_dict_keys(weights, TORCHVISION_KEYS)

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = F.max_pool2d(self.stem["conv1"](images), kernel_size=3, stride=2, padding=1)
        features = {}
        for name in self._out_features:
            features[name] = x = getattr(self, name)(x)
        return features
