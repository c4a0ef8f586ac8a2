"""Checks that a checkpoint is compatible with the current config."""

from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from adapt.categories import Category, get_category_key
from adapt.checkpoint.serialization import Checkpoint
from adapt.config import get_config, select_config_values
from adapt.config_keys import (
    ARCHITECTURE_KEYS,
    CONTENT_HASHED_KEYS,
    DEVICE_KEYS,
    EVALUATION_KEYS,
    RUNTIME_KEYS,
)
from adapt.continual.method import has_custom_base_step
from adapt.errors import InputError
from adapt.modeling.backbone.vit import has_plain_vit

_BASE_STEP_KEYS = ("CONT.TASK", "CONT.MODE", "CONT.BASE_ITERS")  # the CONT keys of step 0


def get_default_device_config() -> dict[str, Any]:
    """Return the defaults of `DEVICE_KEYS`, to replace a checkpoint's machine-specific values."""
    return select_config_values(get_config(), DEVICE_KEYS)


def get_training_config(cfg: CfgNode) -> dict[str, Any]:
    """Return the config values that determine the step's weights, excluding data and classes."""
    has_frozen_vit = has_plain_vit(cfg) and cfg.MODEL.VIT.FROZEN

    def is_unused_key(key: str) -> bool:
        if cfg.CONT.TASK:
            return key == "CONT.BASE_ITERS"
        if key == "CONT.CACHE.VIEWS" and has_frozen_vit:  # its base step trains on fixed views
            return False
        is_method_key = key.startswith("CONT.") and key not in _BASE_STEP_KEYS
        return is_method_key and not has_custom_base_step(cfg)

    ignored_prefixes = (*EVALUATION_KEYS, *RUNTIME_KEYS, *CONTENT_HASHED_KEYS)
    return {
        k: v
        for k, v in select_config_values(cfg).items()
        if not (k.startswith(ignored_prefixes) or is_unused_key(k))
    }


def check_resumable(
    checkpoint: Checkpoint, cfg: CfgNode, is_same_source: Mapping[str, bool]
) -> None:
    """Raise `InputError` if `checkpoint` has other classes, training config or sources.

    `is_same_source` maps each source name to whether its digest matches the checkpoint's.
    """
    hint = "set a different OUTPUT_DIR, or delete that step's directory"
    check_classes_match(checkpoint, cfg.MODEL.CLASSES, hint)
    check_config_matches(checkpoint, get_training_config(cfg), hint)
    for name, is_same in is_same_source.items():
        if not is_same:
            raise InputError(f"{checkpoint.path} was trained from other {name}; {hint}")


def check_previous_checkpoint(
    checkpoint: Checkpoint,
    cfg: CfgNode,
    classes_by_step: Sequence[Sequence[Category]],
    allow_method_change: bool = False,
) -> None:
    """Raise `InputError` unless `checkpoint` is finished and matches `classes_by_step` and `cfg`.

    This compares the architecture, CONT.MODE and, unless `allow_method_change`, CONT.METHOD.
    """
    if checkpoint.trainer is not None:
        raise InputError(f"{checkpoint.path} is from a step that has not finished")
    hint = "this run cannot continue from it"
    check_classes_match(checkpoint, classes_by_step, hint)
    # A plain base step is valid for every method that does not train its own.
    has_method = len(classes_by_step) > 1 or any(map(has_custom_base_step, (cfg, checkpoint.cfg)))
    method_keys = ["CONT.METHOD"] if has_method and not allow_method_change else []
    check_config_matches(
        checkpoint, select_config_values(cfg, [*ARCHITECTURE_KEYS, "CONT.MODE", *method_keys]), hint
    )


def check_config_matches(checkpoint: Checkpoint, expected: Mapping[str, Any], hint: str) -> None:
    stored = select_config_values(checkpoint.cfg)
    mismatches = [
        f"{k} {stored[k]!r}, not {v!r}" for k, v in expected.items() if stored.get(k, v) != v
    ]
    if mismatches:
        raise InputError(f"{checkpoint.path} was trained with {'; '.join(mismatches)}: {hint}")


def check_classes_match(
    checkpoint: Checkpoint, classes_by_step: Sequence[Sequence[Category]], hint: str
) -> None:
    stored = checkpoint.cfg.MODEL.CLASSES
    actual_counts, expected_counts = [*map(len, stored)], [*map(len, classes_by_step)]
    if actual_counts != expected_counts:
        raise InputError(
            f"{checkpoint.path} has {actual_counts} classes by step, not {expected_counts}: {hint}"
        )
    for step, pair in enumerate(zip(stored, classes_by_step, strict=True)):
        for actual, expected in zip(*pair, strict=True):
            if get_category_key(actual) != get_category_key(expected):
                raise InputError(
                    f"{checkpoint.path} learned {actual['name']!r} (id {actual['id']}) "
                    f"in step {step}, where CONT.ORDER has {expected['name']!r} "
                    f"(id {expected['id']}): {hint}"
                )
