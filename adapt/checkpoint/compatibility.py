"""Checks that a checkpoint is compatible with the current config."""

from collections.abc import Mapping, Sequence
from typing import Any

from detectron2.config import CfgNode

from adapt.categories import Category, get_category_key
from adapt.checkpoint.serialization import Checkpoint
from adapt.config import get_config, select_config_values, select_scope
from adapt.config_keys import Scope
from adapt.continual.method import get_method_class, has_custom_base_step
from adapt.errors import InputError
from adapt.modeling.backbone.vit import has_plain_vit
from adapt.steps import MULTI_HEAD_ARCHITECTURE, read_steps

_BASE_STEP_KEYS = ("CONT.TASK", "CONT.MODE", "CONT.BASE_ITERS")  # the CONT keys of step 0
_PREFIX_BY_BACKBONE = {
    "FoldedResNet": "MODEL.RESNETS.",
    "Swin": "MODEL.SWIN.",
    "Timm": "MODEL.TIMM.",
}
_PIXEL_DECODER_KEYS = (
    "MODEL.SEM_SEG_HEAD.",
    "MODEL.MASK_FORMER.HIDDEN_DIM",
    "MODEL.MASK_FORMER.NHEADS",
)


def get_default_device_config() -> dict[str, Any]:
    """Return the defaults of the device keys, to replace a checkpoint's machine-specific values."""
    return select_scope(get_config(), Scope.DEVICE)


def get_trunk_config(cfg: CfgNode) -> dict[str, Any]:
    """Return the architecture of what all heads share. On a ViT, that is the backbone alone."""
    name = cfg.MODEL.BACKBONE.NAME
    unused_prefixes = tuple(
        prefix for other, prefix in _PREFIX_BY_BACKBONE.items() if other != name
    )
    values = {
        key: value
        for key, value in select_scope(cfg, Scope.BACKBONE).items()
        if not (name in _PREFIX_BY_BACKBONE and key.startswith(unused_prefixes))
    }
    return values | select_config_values(cfg, () if has_plain_vit(cfg) else _PIXEL_DECODER_KEYS)


def get_training_config(cfg: CfgNode) -> dict[str, Any]:
    """Return the config values that determine the step's weights, excluding data and classes."""
    has_frozen_vit = has_plain_vit(cfg) and cfg.MODEL.VIT.FROZEN

    def is_unused_key(key: str) -> bool:
        if key.startswith("CONT.SIMCIS.") and not has_custom_base_step(cfg):
            return True
        if cfg.CONT.TASK:
            return key == "CONT.BASE_ITERS"
        if key == "CONT.CACHE.VIEWS" and has_frozen_vit:  # its base step trains on fixed views
            return False
        is_method_key = key.startswith("CONT.") and key not in _BASE_STEP_KEYS
        return is_method_key and not has_custom_base_step(cfg)

    values = select_scope(cfg, Scope.ARCHITECTURE | Scope.TRAINING)
    return {key: value for key, value in values.items() if not is_unused_key(key)}


def check_resumable(
    checkpoint: Checkpoint, cfg: CfgNode, is_same_source: Mapping[str, bool]
) -> None:
    """Raise `InputError` if `checkpoint` has other classes, training config or sources.

    `is_same_source` maps each source name to whether its digest matches the checkpoint's.
    """
    hint = (
        "choose a different output directory (--out or OUTPUT_DIR), or delete that step's directory"
    )
    check_classes_match(checkpoint, cfg.MODEL.CLASSES, hint)
    check_config_matches(checkpoint, get_training_config(read_steps(cfg)[-1].cfg), hint)
    for name, is_same in is_same_source.items():
        if not is_same:
            raise InputError(
                f"{checkpoint.path} was trained from other {name}: the digest {name!r} in its "
                f"`sources` differs from this run's; {hint}"
            )


def check_previous_checkpoint(
    checkpoint: Checkpoint, cfg: CfgNode, classes_by_step: Sequence[Sequence[Category]]
) -> None:
    """Raise `InputError` unless `checkpoint` is finished and matches `classes_by_step` and `cfg`.

    A step that adds a head needs only the same trunk. Any other step needs the same architecture
    and method.
    """
    check_finished(checkpoint)
    hint = "this run cannot continue from it"
    check_classes_match(checkpoint, classes_by_step, hint)
    expected = {"CONT.MODE": cfg.CONT.MODE}
    if cfg.CONT.TASK and get_method_class(cfg.CONT.METHOD).trains_own_head:
        expected |= get_trunk_config(cfg)
    else:
        if checkpoint.cfg.MODEL.META_ARCHITECTURE == MULTI_HEAD_ARCHITECTURE:
            raise InputError(
                f"{checkpoint.path} has several heads or a removed class, so CONT.METHOD "
                f"{cfg.CONT.METHOD} cannot continue from it"
            )
        expected |= select_scope(cfg, Scope.ARCHITECTURE)
        if not cfg.CONT.TASK and cfg.MODEL.WEIGHTS:  # `resize_queries` fits its initial weights
            del expected["MODEL.MASK_FORMER.NUM_OBJECT_QUERIES"]
        # A plain base step is valid for every method that does not train its own.
        if len(classes_by_step) > 1 or any(map(has_custom_base_step, (cfg, checkpoint.cfg))):
            expected["CONT.METHOD"] = cfg.CONT.METHOD
    check_config_matches(checkpoint, expected, hint)


def check_finished(checkpoint: Checkpoint) -> None:
    if checkpoint.trainer is not None:
        raise InputError(f"{checkpoint.path} is from a step that has not finished")


def check_config_matches(checkpoint: Checkpoint, expected: Mapping[str, Any], hint: str) -> None:
    """Raise `InputError` unless the last step of `checkpoint` has the `expected` values."""
    stored = select_config_values(read_steps(checkpoint.cfg)[-1].cfg)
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
