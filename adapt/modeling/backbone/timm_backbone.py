"""A backbone from any timm model that has feature maps at strides 4, 8, 16 and 32."""

from collections.abc import Mapping
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor

from adapt.errors import InputError
from adapt.modeling.backbone.build import FEATURE_STRIDES
from adapt.modeling.state_dict import load_state_dict_strict


@BACKBONE_REGISTRY.register()
class Timm(Backbone):
    @configurable
    def __init__(self, *, name: str, freeze_norms: bool) -> None:
        super().__init__()
        self.name, self.freeze_norms = name, freeze_norms
        self.model = self._create_model()
        strides, channels = self.model.feature_info.reduction(), self.model.feature_info.channels()
        if not set(FEATURE_STRIDES.values()) <= set(strides):
            raise InputError(
                f"MODEL.TIMM.NAME {name} has strides {strides}, expected 4, 8, 16 and 32"
            )
        self.feature_indices = {
            name: strides.index(stride) for name, stride in FEATURE_STRIDES.items()
        }
        self._out_features, self._out_feature_strides = list(FEATURE_STRIDES), FEATURE_STRIDES
        self._out_feature_channels = {name: channels[i] for name, i in self.feature_indices.items()}

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {"name": cfg.MODEL.TIMM.NAME, "freeze_norms": cfg.MODEL.RESNETS.NORM == "FrozenBN"}

    def convert_pretrained_weights(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Convert a classifier's `weights` to the feature extractor's keys, using timm's loader."""
        import timm

        # Some feature extractors load non-strictly, so validate `weights` on the classifier first.
        classifier = timm.create_model(self.name, num_classes=0)
        common_keys = classifier.state_dict().keys() & weights.keys()
        load_state_dict_strict(
            classifier, {key: weights[key] for key in common_keys}, "MODEL.BACKBONE.WEIGHTS"
        )
        overlay = {"state_dict": dict(weights)}
        feature_extractor = self._create_model(pretrained=True, pretrained_cfg_overlay=overlay)
        return dict(feature_extractor.state_dict(prefix="model."))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.model(images)
        if getattr(self.model, "output_fmt", "NCHW") == "NHWC":
            features = [x.permute(0, 3, 1, 2) for x in features]
        return {name: features[i] for name, i in self.feature_indices.items()}

    def _create_model(self, **kwargs: Any) -> Any:
        import timm  # slow to import

        # The name may come from a checkpoint, and timm would download a config for "hf-hub:...".
        if not timm.is_model(self.name) or ":" in self.name:
            raise InputError(f"MODEL.TIMM.NAME {self.name!r} is not a registered timm model")
        try:
            model: Any = timm.create_model(self.name, features_only=True, **kwargs)
        except RuntimeError as error:
            raise InputError(
                f"timm cannot create MODEL.TIMM.NAME {self.name}: {str(error).splitlines()[0]}"
            ) from None
        if model.pretrained_cfg.get("fixed_input_size"):
            raise InputError(f"MODEL.TIMM.NAME {self.name} requires a fixed input size")
        return timm.layers.freeze_batch_norm_2d(model) if self.freeze_norms else model
