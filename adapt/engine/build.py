"""Construction of a model from a config or a checkpoint."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

import adapt.methods  # noqa: F401  (registers the methods and models)
from adapt.checkpoint.integrity import limit_parameters
from adapt.checkpoint.serialization import Checkpoint
from adapt.config import merge_config_values
from adapt.continual import ContinualMask2Former
from adapt.errors import InputError
from adapt.utils.env import resolve_device


def build_model(cfg: CfgNode) -> ContinualMask2Former:
    """Return a model with initial weights, on MODEL.DEVICE. `cfg` does not change."""
    mask_former_cfg, backbone_cfg = cfg.MODEL.MASK_FORMER, cfg.MODEL.BACKBONE
    if mask_former_cfg.HIDDEN_DIM % mask_former_cfg.NHEADS:
        raise InputError("MODEL.MASK_FORMER.NHEADS must divide MODEL.MASK_FORMER.HIDDEN_DIM")
    if backbone_cfg.FREEZE_AT and backbone_cfg.NAME in ("Swin", "Timm"):
        raise InputError(f"MODEL.BACKBONE.FREEZE_AT must be 0 for {backbone_cfg.NAME}")
    architecture = dict(META_ARCH_REGISTRY).get(cfg.MODEL.META_ARCHITECTURE, object)
    if not issubclass(architecture, ContinualMask2Former):
        raise InputError("MODEL.META_ARCHITECTURE must be ContinualMask2Former or a subclass of it")
    model: ContinualMask2Former = architecture(cfg.clone())
    return model.to(resolve_device(cfg.MODEL.DEVICE))


def load_model(
    checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None
) -> ContinualMask2Former:
    """Return the checkpoint's model in eval mode, with config `overrides` by dotted key."""
    cfg = checkpoint.cfg.clone()
    merge_config_values(cfg, overrides or {}, "the arguments")
    with limit_parameters(checkpoint.weights, checkpoint.path):
        model = build_model(cfg)
    if checkpoint.trainer is None:
        model.remove_teacher()
    model.load_weights(checkpoint.weights, checkpoint.path)
    return model.eval()
