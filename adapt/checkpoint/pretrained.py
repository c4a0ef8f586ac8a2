"""Loading of weights from files and the Hugging Face hub, without executing code from them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.modeling import Backbone, ResNet
from torch import Tensor

from adapt.checkpoint.tensor_files import load_tensors, resolve_model_file
from adapt.config import select_config_values
from adapt.config_keys import get_default_values
from adapt.errors import InputError
from adapt.modeling.key_mapping import TORCHVISION_KEYS, convert_state_dict_keys
from adapt.modeling.state_dict import load_state_dict_strict

SUFFIXES = ".pth", ".pt", ".pkl", ".bin", ".safetensors"


def load_weights(path: Path) -> dict[str, Tensor]:
    """Return the state dict that a file has at its top level or under `model`."""
    contents = load_tensors(path)
    weights = contents.get("model", contents) if isinstance(contents, dict) else None
    if not isinstance(weights, dict) or not all(
        isinstance(v, Tensor | np.ndarray) for v in weights.values()
    ):
        raise InputError(f"{path} does not contain a model's weights")
    return {key: torch.as_tensor(value) for key, value in weights.items()}


def is_file_path(source: str) -> bool:
    return Path(source).is_file() or Path(source).suffix in SUFFIXES


def load_backbone_weights(backbone: Backbone, source: str) -> None:
    """Load a weight file, or a timm model from the hub, into `backbone`.

    ResNets take torchvision's keys. A backbone without `convert_pretrained_weights` takes its own.
    """
    path = Path(source) if is_file_path(source) else resolve_model_file(source, "model.safetensors")
    weights = load_weights(path)
    if isinstance(backbone, ResNet):
        weights = convert_state_dict_keys(weights, TORCHVISION_KEYS)
    elif hasattr(backbone, "convert_pretrained_weights"):
        weights = backbone.convert_pretrained_weights(weights)
    load_state_dict_strict(backbone, weights, source)


def get_timm_config(name: str) -> dict[str, Any]:
    """Return the config values that select the timm model `name` and its default weights."""
    import timm  # slow to import

    if ":" in name or not timm.is_model(name):
        raise InputError(f"MODEL.TIMM.NAME {name!r} is not one of timm's models")
    pretrained = timm.models.get_pretrained_cfg(name)
    return {
        "MODEL.BACKBONE.NAME": "Timm",
        "MODEL.BACKBONE.FREEZE_AT": 0,
        "MODEL.BACKBONE.WEIGHTS": (pretrained and pretrained.hf_hub_id) or "",
        "MODEL.TIMM.NAME": name,
        **_get_normalization(name),
    }


def check_normalization(cfg: CfgNode) -> None:
    """Raise `InputError` if timm's weights expect another mean or deviation than the defaults."""
    source, defaults = cfg.MODEL.BACKBONE.WEIGHTS, get_default_values()
    if cfg.MODEL.BACKBONE.NAME == "Timm" and source.startswith("timm/"):
        actual = select_config_values(cfg, ["MODEL.PIXEL_"])
        expected = _get_normalization(source.removeprefix("timm/"))
        if actual.items() <= defaults.items() and not expected.items() <= actual.items():
            overrides = " ".join(f"{key} '{value}'" for key, value in expected.items())
            raise InputError(f"{source} was trained on other pixel statistics; pass {overrides}")


def _get_normalization(name: str) -> dict[str, list[float]]:
    import timm

    try:
        pretrained = timm.models.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag, which the download reports
        return {}
    values = {"MEAN": pretrained.mean, "STD": pretrained.std} if pretrained else {}
    return {f"MODEL.PIXEL_{key}": [round(255 * x, 3) for x in rgb] for key, rgb in values.items()}
