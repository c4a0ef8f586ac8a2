"""The config of an `adapt learn` step, and the head that it starts from."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from adapt.categories import Category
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
from adapt.config_keys import Scope
from adapt.continual.method import get_method_class
from adapt.data.step_dataset import StepDataset
from adapt.modeling.backbone.vit import has_plain_vit
from adapt.steps import list_predicted_ids, read_steps
from adapt.thresholds import CLASS_THRESHOLDS_KEY
from adapt.utils.env import resolve_device
from adapt.workflows.learn_options import (
    DEFAULT_METHOD,
    QUERY_COUNT_KEY,
    VIT_NAMES,
    adds_head,
    changes_architecture,
    continues_head,
)
from adapt.workflows.learn_sizes import choose_query_count

logger = logging.getLogger(__name__)
# The epochs and the minimum iteration count. The config's iteration count is the maximum.
CONTINUED_SCHEDULE, DECAYING_SCHEDULE, AVERAGED_SCHEDULE = (80, 200), (100, 200), (50, 600)
EPOCHS_PER_VIEW, MIN_VIEWS = 20, 4  # a view is one cached augmentation of an image
MAX_CPU_BATCH_SIZE = 4
MAX_LEARNING_RATE = 0.004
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


def select_start(
    previous: Checkpoint | None,
    updated_classes: Sequence[Category],
    overrides: Mapping[str, Any],
    model_name: str | None,
) -> tuple[CfgNode, Checkpoint | None, StoredHead | None]:
    """Return the step's default config, and the `checkpoint` and `source_head` of its inputs."""
    if previous and not adds_head(overrides):
        return build_continued_config(previous), previous, None
    if previous:
        source_head, is_starter = select_source_head(previous, updated_classes)
        cfg = build_head_config(previous, None if is_starter else source_head, overrides)
        return cfg, previous, source_head
    method_class = get_method_class(overrides.get("CONT.METHOD", DEFAULT_METHOD))
    if changes_architecture(overrides) or method_class.runs_in_base_step:
        logger.info("The overrides change the network, so it does not start from the starter model")
        return load_first_model_config(False, overrides), None, None
    cfg, starter = load_first_model_config(True, overrides), load_checkpoint(STARTER_PATH)
    _, (source_head,) = split_heads(starter)
    if model_name and VIT_NAMES[model_name] != cfg.MODEL.TIMM.NAME:
        logger.info("--model %s keeps the starter model's head, except its first layer", model_name)
        return replace_config_values(cfg, get_timm_config(VIT_NAMES[model_name])), None, source_head
    return cfg, starter, source_head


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
        CLASS_THRESHOLDS_KEY: [],
    }
    cfg = read_steps(checkpoint.cfg)[-1].cfg
    if not cfg.SOLVER.POLY_LR_POWER:  # a constant rate needs the average of `HeldOutTraining`
        reset_values |= select_config_values(get_config(), ["SOLVER.POLY_LR_POWER"])
    return replace_config_values(cfg, reset_values)


def get_schedule(
    cfg: CfgNode, step_dataset: StepDataset, overrides: Mapping[str, Any], max_objects: int | None
) -> dict[str, Any]:
    """Return the batch size, and the counts of iterations, cached views and a new head's queries.

    `overrides` take precedence.
    """
    image_count, batch_size = len(step_dataset.image_indices), cfg.SOLVER.IMS_PER_BATCH
    if resolve_device(cfg.MODEL.DEVICE).type == "cpu":
        batch_size = min(batch_size, MAX_CPU_BATCH_SIZE)
    batch_size = overrides.get("SOLVER.IMS_PER_BATCH", batch_size)
    is_continued = continues_head(cfg.CONT.TASK > 0, overrides)
    head_schedule = DECAYING_SCHEDULE if cfg.SOLVER.POLY_LR_POWER else AVERAGED_SCHEDULE
    num_epochs, min_iter = CONTINUED_SCHEDULE if is_continued else head_schedule
    max_iter = cfg.CONT.BASE_ITERS
    if is_continued or (cfg.CONT.TASK and "CONT.ITERS_PER_CLASS" in overrides):
        max_iter = cfg.CONT.ITERS_PER_CLASS * len(step_dataset.current_labels)
    num_iterations = min(max_iter, max(min_iter, num_epochs * image_count // batch_size))
    num_views = math.ceil(num_iterations * batch_size / image_count / EPOCHS_PER_VIEW)
    schedule = {
        "SOLVER.IMS_PER_BATCH": batch_size,
        "SOLVER.MAX_ITER": num_iterations,
        "SOLVER.ACCUMULATE": math.gcd(cfg.SOLVER.ACCUMULATE, batch_size),
        "CONT.CACHE.VIEWS": max(MIN_VIEWS, num_views),
    }
    if not is_continued and QUERY_COUNT_KEY not in overrides:
        schedule[QUERY_COUNT_KEY] = choose_query_count(cfg, step_dataset, max_objects)
    return {key: value for key, value in schedule.items() if key not in overrides}
