"""The config of an `adapt learn` step, and the head that it starts from."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from adapt.categories import Category, find_classes
from adapt.checkpoint.compatibility import get_default_device_config
from adapt.checkpoint.heads import StoredHead, split_heads
from adapt.checkpoint.pretrained import get_timm_config
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint
from adapt.checkpoint.starter import STARTER_PATH, has_starter_backbone
from adapt.config import (
    BUILTIN_CONFIG_DIRECTORY,
    get_config,
    load_config,
    replace_config_values,
    select_config_values,
    select_scope,
)
from adapt.config_keys import Scope, get_scope
from adapt.continual.method import get_method_class
from adapt.data.labels.tiling import check_tile_size
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError
from adapt.modeling.backbone.vit import has_plain_vit
from adapt.steps import list_predicted_ids, read_steps
from adapt.utils.env import resolve_device

NUM_INCREMENTAL_EPOCHS, NUM_BASE_EPOCHS = 80, 100  # capped by the config's iteration count
MIN_ITERATIONS = 200
EPOCHS_PER_VIEW, MIN_VIEWS = 20, 4  # a view is one cached augmentation of an image
MAX_CPU_BATCH_SIZE = 4
QUERIES_PER_SEGMENT, MAX_QUERIES = 1.25, 300  # for the most crowded training image
MAX_LEARNING_RATE = 0.004
DEFAULT_METHOD = "adapt_plus"  # the only one that retains classes absent from a step's images
# A head that starts from another keeps these keys too, since they suit its trunk.
_INHERITED_KEYS = (
    "INPUT.IMAGE_SIZE",
    "INPUT.TILE_SIZE",
    "INPUT.MIN_",
    "INPUT.MAX_",
    "MODEL.VIT.",
    "MODEL.MASK_FORMER.TRAIN_NUM_POINTS",
    "MODEL.MASK_FORMER.TOKEN_CLASS_WEIGHT",
)
_DERIVED_KEYS = {  # key prefixes that `adapt learn` sets, with the hint for an override
    ("MODEL.WEIGHTS", "CONT.WEIGHTS", "CONT.TASK"): "pass the checkpoint as the first argument",
    ("DATASETS.",): "use --data, --images, --val and --val-images",
    ("INPUT.TILE_SIZE",): "use --tile",
    ("OUTPUT_DIR",): "use --out",
    (
        "CONT.BASE_CLS",
        "CONT.INC_CLS",
        "CONT.ORDER",
        "MODEL.CLASSES",
        "MODEL.STEPS",
    ): "--data sets the classes",
}


def check_overrides(overrides: Mapping[str, Any], checkpoint_path: Path | None) -> None:
    """Reject the overrides that `adapt learn` would otherwise ignore."""
    for key, value in overrides.items():
        hint = next((text for keys, text in _DERIVED_KEYS.items() if key.startswith(keys)), None)
        if checkpoint_path and key == "MODEL.BACKBONE.WEIGHTS":
            hint = f"the backbone's weights come from {checkpoint_path}"
        if checkpoint_path and key == "MODEL.VIT.FROZEN" and not value and adds_head(overrides):
            raise InputError(f"adapt learn does not take {key} False: earlier heads share the ViT")
        if hint and value:
            raise InputError(f"adapt learn does not take {key} {value}: {hint}")


def adds_head(overrides: Mapping[str, Any]) -> bool:
    return get_method_class(overrides.get("CONT.METHOD", DEFAULT_METHOD)).trains_own_head


def load_starter_model(overrides: Mapping[str, Any]) -> Checkpoint | None:
    """Return the starter model, unless `overrides` ask for an architecture that it does not fit."""
    keys = overrides.keys() - {"MODEL.MASK_FORMER.NUM_OBJECT_QUERIES"}
    changes_architecture = any(
        get_scope(key) in Scope.ARCHITECTURE or key.startswith("MODEL.BACKBONE.") for key in keys
    )
    method_class = get_method_class(overrides.get("CONT.METHOD", DEFAULT_METHOD))
    if changes_architecture or method_class.runs_in_base_step:
        return None
    return load_checkpoint(STARTER_PATH)


def select_source_head(
    checkpoint: Checkpoint, updated_classes: Sequence[Category]
) -> tuple[StoredHead, bool]:
    """Return the head that a new head of `checkpoint` starts from, and whether it is the starter's.

    An update starts from the latest head that predicts its first class. Other steps start as a
    first model does if the backbone is the starter model's, and otherwise from the first head.
    """
    _, heads = split_heads(checkpoint)
    if updated_classes:
        ids_by_head = list_predicted_ids([head.steps for head in heads])
        pairs = zip(heads, ids_by_head, strict=True)
        return [head for head, ids in pairs if updated_classes[0]["id"] in ids][-1], False
    if has_starter_backbone(checkpoint.weights):
        return split_heads(load_checkpoint(STARTER_PATH))[1][0], True
    return heads[0], False


def load_first_model_config(has_starter: bool, overrides: Mapping[str, Any]) -> CfgNode:
    """Return the config of a first model. MODEL.TIMM.NAME selects that backbone and its weights."""
    timm_values = {}
    if "MODEL.TIMM.NAME" in overrides and overrides.get("MODEL.BACKBONE.NAME", "Timm") == "Timm":
        timm_values = get_timm_config(overrides["MODEL.TIMM.NAME"])
    is_vit = has_starter or has_plain_vit(get_config(timm_values))
    device_type = resolve_device(overrides.get("MODEL.DEVICE", "auto")).type
    cfg = load_config(
        BUILTIN_CONFIG_DIRECTORY / "learn" / f"{'starter_' * is_vit}{device_type}.yaml"
    )
    return replace_config_values(cfg, timm_values)


def build_head_config(
    checkpoint: Checkpoint, source_head: StoredHead | None, overrides: Mapping[str, Any]
) -> CfgNode:
    """Return a first model's config, fitted to the trunk of `checkpoint` and to `source_head`."""
    cfg = load_first_model_config(True, overrides)
    values = select_scope(checkpoint.cfg, Scope.BACKBONE | Scope.OUTPUT)
    values |= select_config_values(checkpoint.cfg, ["CONT.MODE", "MODEL.BACKBONE."])
    if source_head:
        source_cfg = source_head.steps[-1].cfg
        values |= select_scope(source_cfg, Scope.HEAD) | {"MODEL.MASK_FORMER.RECIPE": "stock"}
        values |= select_config_values(source_cfg, _INHERITED_KEYS)
        # This reproduces the rates of the built-in configs, which have 64 to 256 channels.
        width_ratio = cfg.MODEL.MASK_FORMER.HIDDEN_DIM / source_cfg.MODEL.MASK_FORMER.HIDDEN_DIM
        values["SOLVER.BASE_LR"] = min(cfg.SOLVER.BASE_LR * width_ratio**2, MAX_LEARNING_RATE)
    return replace_config_values(cfg, values | {"CONT.METHOD": DEFAULT_METHOD})


def build_continued_config(checkpoint: Checkpoint) -> CfgNode:
    """Return the config of a method that continues to train the last head of `checkpoint`."""
    reset_values = get_default_device_config() | {
        "MODEL.WEIGHTS": "",
        "CONT.WEIGHTS": "",
        "TEST.PANOPTICAPI": False,
        "TRACKERS": [],
    }
    return replace_config_values(read_steps(checkpoint.cfg)[-1].cfg, reset_values)


def get_size_config(tile_size: int | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the input sizes that follow from `tile_size`, or from INPUT.IMAGE_SIZE alone."""
    if tile_size is not None:
        check_tile_size(tile_size)
    size_keys = [f"INPUT.{end}_SIZE_{mode}" for end in ("MIN", "MAX") for mode in ("TRAIN", "TEST")]
    size = tile_size or (
        overrides.keys().isdisjoint(size_keys) and overrides.get("INPUT.IMAGE_SIZE")
    )
    values = dict.fromkeys([*size_keys, "INPUT.IMAGE_SIZE"], size) | {
        "INPUT.MIN_SIZE_TRAIN": [size]
    }
    return (values if size else {}) | {"INPUT.TILE_SIZE": tile_size or 0}


def get_schedule(
    cfg: CfgNode, step_dataset: StepDataset, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the batch size, and the counts of iterations, cached views and a new head's queries.

    `overrides` take precedence.
    """
    image_count, batch_size = len(step_dataset.image_indices), cfg.SOLVER.IMS_PER_BATCH
    if resolve_device(cfg.MODEL.DEVICE).type == "cpu":
        batch_size = min(batch_size, MAX_CPU_BATCH_SIZE)
    batch_size = overrides.get("SOLVER.IMS_PER_BATCH", batch_size)
    continues_head = cfg.CONT.TASK and not adds_head(overrides)
    num_epochs = NUM_INCREMENTAL_EPOCHS if continues_head else NUM_BASE_EPOCHS
    max_iter = cfg.CONT.BASE_ITERS
    if continues_head or (cfg.CONT.TASK and "CONT.ITERS_PER_CLASS" in overrides):
        max_iter = cfg.CONT.ITERS_PER_CLASS * len(step_dataset.current_labels)
    num_iterations = min(max_iter, max(MIN_ITERATIONS, num_epochs * image_count // batch_size))
    num_views = math.ceil(num_iterations * batch_size / image_count / EPOCHS_PER_VIEW)
    schedule = {
        "SOLVER.IMS_PER_BATCH": batch_size,
        "SOLVER.MAX_ITER": num_iterations,
        "SOLVER.ACCUMULATE": math.gcd(cfg.SOLVER.ACCUMULATE, batch_size),
        "CONT.CACHE.VIEWS": max(MIN_VIEWS, num_views),
    }
    if not continues_head:  # a query finds at most one segment
        needed_count = math.ceil(QUERIES_PER_SEGMENT * step_dataset.segment_counts.max())
        query_count = max(cfg.MODEL.MASK_FORMER.NUM_OBJECT_QUERIES, min(needed_count, MAX_QUERIES))
        schedule["MODEL.MASK_FORMER.NUM_OBJECT_QUERIES"] = query_count
    return {key: value for key, value in schedule.items() if key not in overrides}


def resolve_updated_classes(
    names: Sequence[str], classes: Sequence[Category], overrides: Mapping[str, Any]
) -> list[Category]:
    """Return those of the model's `classes` that `--update` names."""
    if names and not (classes and adds_head(overrides)):
        raise InputError(f"--update needs a checkpoint, and CONT.METHOD {DEFAULT_METHOD}")
    matches = find_classes(names, classes, "--update")
    return [category for category in classes if category in matches]
