"""Plain Mask2Former. Importing this package registers its models and data sets with Detectron2."""

from adapt.data.builtin import register_builtin_datasets
from adapt.modeling.backbone.resnet import FoldedResNet
from adapt.modeling.backbone.swin import Swin
from adapt.modeling.backbone.timm_backbone import Timm
from adapt.modeling.mask2former import Mask2Former

__all__ = ["FoldedResNet", "Mask2Former", "Swin", "Timm"]

register_builtin_datasets()
