"""The lookup of a config's meta-architecture."""

from detectron2.config import CfgNode
from detectron2.modeling import META_ARCH_REGISTRY

from adapt.continual.model import ContinualMask2Former
from adapt.errors import InputError


def get_model_class(cfg: CfgNode) -> type[ContinualMask2Former]:
    """Return the class of a model with one head, or of that head in a model with several."""
    model_class = dict(META_ARCH_REGISTRY).get(cfg.MODEL.META_ARCHITECTURE, object)
    if not issubclass(model_class, ContinualMask2Former):
        raise InputError("MODEL.META_ARCHITECTURE must be ContinualMask2Former or a subclass of it")
    return model_class
