"""The config and the initial weights of an `adapt learn` run."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from detectron2.config import CfgNode

from adapt.categories import match_class_names
from adapt.checkpoint.compatibility import get_default_device_config
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint
from adapt.checkpoint.starter import STARTER_DIRECTORY
from adapt.config import BUILTIN_CONFIG_DIRECTORY, apply_overrides, load_config, merge_config_values
from adapt.config_keys import ARCHITECTURE_KEYS
from adapt.continual.method import get_method_class
from adapt.data.labels.tiling import check_tile_size
from adapt.errors import InputError
from adapt.utils.env import resolve_device

NUM_INCREMENTAL_EPOCHS, NUM_BASE_EPOCHS = 80, 100  # capped by the config's iteration count
MIN_ITERATIONS = 200
EPOCHS_PER_VIEW, MIN_VIEWS = 20, 4  # a view is one cached augmentation of an image
MAX_CPU_BATCH_SIZE = 4
DEFAULT_METHOD = "adapt_plus"  # the only one that retains classes absent from a step's images
_DERIVED_KEYS = {  # key prefixes that `adapt learn` sets, with the hint for an override
    ("MODEL.WEIGHTS", "CONT.WEIGHTS", "CONT.TASK"): "pass the checkpoint as the first argument",
    ("DATASETS.",): "use --data, --images, --val and --val-images",
    ("CONT.UPDATE", "MODEL.UPDATED_"): "use --update",
    ("OUTPUT_DIR",): "use --out",
    ("CONT.BASE_CLS", "CONT.INC_CLS", "CONT.ORDER", "MODEL.CLASSES"): "--data sets the classes",
}


def check_overrides(overrides: Sequence[str], checkpoint_path: Path | None) -> None:
    """Reject the overrides that `adapt learn` would otherwise ignore."""
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        hint = next((text for keys, text in _DERIVED_KEYS.items() if key.startswith(keys)), None)
        if checkpoint_path and key == "MODEL.BACKBONE.WEIGHTS":
            hint = f"the backbone's weights come from {checkpoint_path}"
        if hint and value:
            raise InputError(f"adapt learn does not take {key} {value}: {hint}")


def build_initial_config(
    checkpoint: Checkpoint | None, overrides: Sequence[str], tile_size: int | None
) -> CfgNode:
    """Return the config of `checkpoint` or, without one, the base config for the device type."""
    override_values = dict(zip(overrides[::2], overrides[1::2], strict=True))
    device = override_values.get("MODEL.DEVICE", "auto")
    config_name = "starter_" * uses_starter_model(overrides) + resolve_device(device).type
    base_config_path = BUILTIN_CONFIG_DIRECTORY / "learn" / f"{config_name}.yaml"
    cfg = checkpoint.cfg.clone() if checkpoint else load_config(base_config_path)
    reset_values = get_default_device_config() | {
        "MODEL.DEVICE": device,
        "MODEL.WEIGHTS": "",
        "CONT.WEIGHTS": "",
        "TEST.PANOPTICAPI": False,
        "TRACKERS": [],
    }
    if tile_size is not None:
        check_tile_size(tile_size)
        size_keys = "IMAGE_SIZE", "MAX_SIZE_TRAIN", "MIN_SIZE_TEST", "MAX_SIZE_TEST"
        reset_values["INPUT"] = dict.fromkeys(size_keys, tile_size) | {
            "MIN_SIZE_TRAIN": [tile_size]
        }
    merge_config_values(cfg, reset_values, "adapt learn")
    if checkpoint and override_values.get("CONT.METHOD", DEFAULT_METHOD) == DEFAULT_METHOD:
        cfg.CONT.METHOD, cfg.CONT.FUSION = DEFAULT_METHOD, "qlf"
    apply_overrides(cfg, overrides)
    return cfg


def set_schedule(cfg: CfgNode, image_count: int, overrides: Sequence[str]) -> None:
    """Set the batch size, iteration count and cached view count. `overrides` take precedence."""
    *previous_steps, new_classes = cfg.MODEL.CLASSES
    num_classes, batch_size = len(new_classes) + len(cfg.CONT.UPDATE), cfg.SOLVER.IMS_PER_BATCH
    if resolve_device(cfg.MODEL.DEVICE).type == "cpu":
        batch_size = min(batch_size, MAX_CPU_BATCH_SIZE)
    if previous_steps:
        num_epochs, max_iter = NUM_INCREMENTAL_EPOCHS, cfg.CONT.ITERS_PER_CLASS * num_classes
    else:
        num_epochs, max_iter = NUM_BASE_EPOCHS, cfg.CONT.BASE_ITERS
    num_iterations = min(max_iter, max(MIN_ITERATIONS, num_epochs * image_count // batch_size))
    num_views = math.ceil(num_iterations * batch_size / image_count / EPOCHS_PER_VIEW)
    schedule = {
        "SOLVER.IMS_PER_BATCH": batch_size,
        "SOLVER.MAX_ITER": num_iterations,
        "CONT.CACHE.VIEWS": max(MIN_VIEWS, num_views),
    }
    merge_config_values(cfg, schedule, "adapt learn")
    apply_overrides(cfg, overrides)
    if "SOLVER.ACCUMULATE" not in overrides[::2]:  # it must divide the new batch size
        cfg.SOLVER.ACCUMULATE = math.gcd(cfg.SOLVER.ACCUMULATE, cfg.SOLVER.IMS_PER_BATCH)


def uses_starter_model(overrides: Sequence[str]) -> bool:
    """Return whether a base model starts from the starter model, whose architecture is fixed."""
    values = dict(zip(overrides[::2], overrides[1::2], strict=False))
    changes_keys = any(key.startswith((*ARCHITECTURE_KEYS, "MODEL.BACKBONE.")) for key in values)
    method_class = get_method_class(values.get("CONT.METHOD", DEFAULT_METHOD))
    return not (changes_keys or method_class.runs_in_base_step)


def load_starter_weights(num_classes: int) -> Checkpoint:
    """Return the starter model with `num_classes` untrained classes in place of its own."""
    checkpoint = load_checkpoint(STARTER_DIRECTORY / "voc.pth")
    weights = {k: t for k, t in checkpoint.weights.items() if not k.startswith("statistics.")}
    for key in ("decoder.classifier.weight", "decoder.classifier.bias"):
        # The mean of the class rows still separates objects from "no object".
        class_rows, no_object_row = weights[key].tensor_split([-1])
        mean_row = class_rows.mean(0, keepdim=True)
        weights[key] = torch.cat([*[mean_row] * num_classes, no_object_row])
    return replace(checkpoint, weights=weights)


def resolve_updated_classes(cfg: CfgNode, names: Sequence[str]) -> list[int]:
    """Return the indices of the model's classes that `--update` names."""
    classes = [category for step in cfg.MODEL.CLASSES for category in step]
    if names and not (classes and cfg.CONT.METHOD == DEFAULT_METHOD):
        raise InputError(f"--update needs a checkpoint, and CONT.METHOD {DEFAULT_METHOD}")
    labels = set()
    for name, match in zip(names, match_class_names(names, classes, "--update"), strict=True):
        if not match:
            class_names = ", ".join(category["name"] for category in classes)
            raise InputError(f"--update {name}: the model has no such class; it has {class_names}")
        labels.add(classes.index(match))
    return sorted(labels)
