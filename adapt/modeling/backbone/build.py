"""Construction of any backbone in Detectron2's `BACKBONE_REGISTRY`."""

from detectron2.config import CfgNode, get_cfg
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from detectron2.modeling import build_backbone as build_registered_backbone

from adapt.config import set_config_value
from adapt.config_keys import flatten_dict
from adapt.errors import InputError
from adapt.modeling.backbone.vit import ViTBackbone, has_plain_vit

FEATURE_STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


def build_backbone(cfg: CfgNode) -> Backbone:
    """Build MODEL.BACKBONE.NAME, which is a plain ViT or has the maps of `FEATURE_STRIDES`.

    The backbone reads `cfg` over Detectron2's defaults, so it may use Detectron2's keys.
    """
    name = cfg.MODEL.BACKBONE.NAME
    if name not in BACKBONE_REGISTRY:
        raise InputError(f"MODEL.BACKBONE.NAME {name!r} is not registered")
    if has_plain_vit(cfg):
        return ViTBackbone(cfg)
    backbone_cfg = get_cfg()
    backbone_cfg.MODEL.RESNETS.STRIDE_IN_1X1 = False  # as in torchvision's weights
    for key, value in flatten_dict(cfg):
        set_config_value(backbone_cfg, key, value)
    backbone_cfg.MODEL.RESNETS.OUT_FEATURES = list(FEATURE_STRIDES)
    if cfg.MODEL.RESNETS.DEPTH < 50:
        backbone_cfg.MODEL.RESNETS.RES2_OUT_CHANNELS = 64  # the only value that Detectron2 allows
    backbone = build_registered_backbone(backbone_cfg)
    strides = {key: shape.stride for key, shape in backbone.output_shape().items()}
    if not FEATURE_STRIDES.items() <= strides.items():
        raise InputError(
            f"MODEL.BACKBONE.NAME {name} has the strides {strides}; expected {FEATURE_STRIDES}"
        )
    return backbone
