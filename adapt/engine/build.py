"""Construction of a model from a config or a checkpoint."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from detectron2.config import CfgNode
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adapt.checkpoint.heads import join_heads, split_heads
from adapt.checkpoint.integrity import limit_parameters
from adapt.checkpoint.serialization import Checkpoint
from adapt.continual import ContinualMask2Former
from adapt.continual.build import get_model_class
from adapt.errors import InputError
from adapt.methods.adapt_plus import MultiHeadMask2Former
from adapt.steps import MULTI_HEAD_ARCHITECTURE, override_config, read_steps, write_steps
from adapt.utils.env import resolve_device

Model = ContinualMask2Former | MultiHeadMask2Former


class _SkipRandomInitialization(TorchFunctionMode):
    """Leaves parameters uninitialized, for a model that then loads all of them.

    On the meta device, the buffers that no checkpoint stores would have no values either.
    """

    FUNCTIONS = (
        *(nn.init.kaiming_uniform_, Tensor.normal_, Tensor.uniform_),
        *(Tensor.erfinv_, Tensor.mul_, Tensor.add_, Tensor.clamp_),  # timm's truncated normal
    )

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in self.FUNCTIONS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                return tensor
        return func(*args, **kwargs)


def build_model(cfg: CfgNode) -> Model:
    """Return a model with initial weights, on MODEL.DEVICE. `cfg` does not change."""
    mask_former_cfg, backbone_cfg = cfg.MODEL.MASK_FORMER, cfg.MODEL.BACKBONE
    if mask_former_cfg.HIDDEN_DIM % mask_former_cfg.NHEADS:
        raise InputError("MODEL.MASK_FORMER.NHEADS must divide MODEL.MASK_FORMER.HIDDEN_DIM")
    if backbone_cfg.FREEZE_AT and backbone_cfg.NAME in ("Swin", "Timm"):
        raise InputError(f"MODEL.BACKBONE.FREEZE_AT must be 0 for {backbone_cfg.NAME}")
    has_heads = cfg.MODEL.META_ARCHITECTURE == MULTI_HEAD_ARCHITECTURE
    model: Model = (MultiHeadMask2Former if has_heads else get_model_class(cfg))(cfg.clone())
    return model.to(resolve_device(cfg.MODEL.DEVICE))


def load_model(checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None) -> Model:
    """Return the checkpoint's model in eval mode, with config `overrides` by dotted key."""
    cfg = override_config(checkpoint.cfg, overrides or {}, "the arguments")
    if cfg.CONT.ADAPT_PLUS.SINGLE_HEAD:
        trunk, heads = split_heads(checkpoint)
        cfg = write_steps(cfg, read_steps(cfg), is_multi_head=True)
        checkpoint = replace(checkpoint, weights=join_heads(cfg, trunk, [h.weights for h in heads]))
    with limit_parameters(checkpoint.weights, checkpoint.path), _SkipRandomInitialization():
        model = build_model(cfg)
    has_teacher = any(key.startswith("teacher") for key in checkpoint.weights)
    if isinstance(model, ContinualMask2Former) and not has_teacher:
        model.remove_teacher()
    model.load_weights(checkpoint.weights, checkpoint.path)
    return model.eval()


def get_last_head(model: Model) -> ContinualMask2Former:
    """Return the part of `model` that its last step trains, which is all of a model of one head."""
    return model.get_head(-1) if isinstance(model, MultiHeadMask2Former) else cast(Any, model)
