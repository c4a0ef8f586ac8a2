"""Loading of weights from files and the Hugging Face hub, without executing code from them."""

from pathlib import Path

import numpy as np
import torch
from detectron2.modeling import Backbone, ResNet
from torch import Tensor

from adapt.checkpoint.tensor_files import load_tensors, resolve_model_file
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
