"""The starter models: checkpoints in the package, whose frozen backbone is on the hub."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from adapt.checkpoint.tensor_files import compute_weights_digest, load_tensors, resolve_model_file
from adapt.errors import InputError

STARTER_DIRECTORY = Path(__file__).resolve().parent.parent / "starter_models"
STARTER_PATH = STARTER_DIRECTORY / "coco.pth"  # what `adapt learn` starts from
BACKBONE_PREFIX = "backbone.model."  # of a timm model's keys in a checkpoint


def find_starter_model(name: Path) -> Path | None:
    """Return the file of the starter model `name`, unless a file of that name exists."""
    paths = {Path(path.stem): path for path in STARTER_DIRECTORY.glob("*.pth")}
    return None if name.is_file() else paths.get(name)


def is_starter_model(path: Path) -> bool:
    return path.resolve().parent == STARTER_DIRECTORY


def has_starter_backbone(weights: Mapping[str, Tensor]) -> bool:
    """Return whether a checkpoint's `weights` include the backbone of `STARTER_PATH`."""
    backbone = {key: tensor for key, tensor in weights.items() if key.startswith(BACKBONE_PREFIX)}
    return bool(compute_weights_digest(backbone) == load_tensors(STARTER_PATH)["backbone_digest"])


def download_backbone(contents: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the backbone weights that a starter model's `contents` name, verified by digest."""
    source = contents["config"]["MODEL.BACKBONE.WEIGHTS"]
    path = resolve_model_file(source, "model.safetensors", prefer_cache=True)
    weights = {BACKBONE_PREFIX + key: tensor for key, tensor in load_tensors(path).items()}
    if compute_weights_digest(weights) != contents["backbone_digest"]:
        raise InputError(
            f"{path} does not have the weights of {source} that the starter model was trained on; "
            "delete it to download it again"
        )
    return weights
