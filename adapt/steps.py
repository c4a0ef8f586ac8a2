"""The history of a model: a record of each step, and the heads that the steps trained.

The records are stored in MODEL.STEPS, so that a config alone describes a model. A stored record
has only the values that differ from the config's, and `write_steps` is the only writer.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import msgspec
from detectron2.config import CfgNode

from adapt.categories import Category
from adapt.config import parse_config_values, replace_config_values, select_scope
from adapt.config_keys import Scope
from adapt.errors import InputError

MULTI_HEAD_ARCHITECTURE = "MultiHeadMask2Former"
SizeLimits = tuple[int, int]  # MIN_SIZE_TEST and MAX_SIZE_TEST


@dataclass(frozen=True)
class TrainedClass:
    """A class that a step trained on. An earlier step may have trained on it too."""

    category: Category
    image_count: int | None = None  # None if it was not recorded
    is_removed: bool = False  # the step's head still has an output for it, which is ignored
    is_replacement: bool = False  # earlier heads no longer predict it


@dataclass(frozen=True)
class StepRecord:
    cfg: CfgNode  # frozen, with the step's own values of the `Scope.STEP` keys
    classes: tuple[TrainedClass, ...]
    starts_head: bool  # otherwise the step continued to train the previous step's head


Head = Sequence[StepRecord]  # the steps that trained one head; the last one's config describes it


class _StoredClass(msgspec.Struct, omit_defaults=True):
    label: int | None  # the index in the flattened MODEL.CLASSES, or None if it was removed
    isthing: int
    image_count: int | None = None
    is_replacement: bool = False


class _StoredStep(msgspec.Struct):
    config: dict[str, Any]
    classes: list[_StoredClass]
    starts_head: bool


def read_steps(cfg: CfgNode, source: object = "the config") -> list[StepRecord]:
    """Return each step's record. If MODEL.STEPS is empty, all steps trained one head."""
    classes_by_step = cfg.MODEL.CLASSES
    shared_cfg = replace_config_values(cfg, {"MODEL.CLASSES": [], "MODEL.STEPS": []})
    if not cfg.MODEL.STEPS:
        return [
            StepRecord(shared_cfg, tuple(map(TrainedClass, classes)), starts_head=not index)
            for index, classes in enumerate(classes_by_step)
        ]
    categories = dict(enumerate(list_categories(cfg)))
    try:
        stored_steps = msgspec.convert(cfg.MODEL.STEPS, list[_StoredStep])
    except msgspec.ValidationError as error:
        raise InputError(f"{source}: MODEL.STEPS is not valid: {error}") from None
    labels = {stored.label for step in stored_steps for stored in step.classes} - {None}
    if len(stored_steps) != len(classes_by_step) or labels != categories.keys():
        raise InputError(f"{source}: MODEL.STEPS does not describe the classes of MODEL.CLASSES")

    def read_class(stored: _StoredClass) -> TrainedClass:
        if stored.label is None:
            category = Category(id=0, name="", isthing=stored.isthing, color=[0, 0, 0])
            return TrainedClass(category, is_removed=True)
        return TrainedClass(
            categories[stored.label], stored.image_count, is_replacement=stored.is_replacement
        )

    return [
        StepRecord(
            replace_config_values(shared_cfg, parse_config_values(step.config, source)),
            tuple(map(read_class, step.classes)),
            step.starts_head or not index,
        )
        for index, step in enumerate(stored_steps)
    ]


def write_steps(cfg: CfgNode, steps: Sequence[StepRecord], is_multi_head: bool = False) -> CfgNode:
    """Return the frozen config of the model that has `steps`, with the other keys of `cfg`.

    Its `Scope.STEP` keys are the last step's, except that its test size covers every head's.
    With `is_multi_head`, a model of one head also has the architecture of several.
    """
    label_by_id: dict[int, int] = {}
    classes_by_step: list[list[Category]] = []
    for step in steps:
        categories = [trained.category for trained in step.classes if not trained.is_removed]
        classes_by_step.append([c for c in categories if c["id"] not in label_by_id])
        label_by_id |= zip((c["id"] for c in classes_by_step[-1]), count(len(label_by_id)))

    values = select_scope(steps[-1].cfg, Scope.STEP) | {"CONT.TASK": len(steps) - 1}
    if is_multi_head or needs_several_heads(steps):
        min_sizes, max_sizes = zip(*list_size_limits(steps), strict=True)
        values |= {
            "MODEL.META_ARCHITECTURE": MULTI_HEAD_ARCHITECTURE,
            "INPUT.MIN_SIZE_TEST": max(min_sizes),
            "INPUT.MAX_SIZE_TEST": max(max_sizes),
        }

    def store_step(step: StepRecord) -> _StoredStep:
        step_values = select_scope(step.cfg, Scope.STEP)
        del step_values["CONT.TASK"]
        classes = [
            _StoredClass(
                None if trained.is_removed else label_by_id[trained.category["id"]],
                int(trained.category["isthing"]),
                trained.image_count,
                trained.is_replacement,
            )
            for trained in step.classes
        ]
        config = {key: value for key, value in step_values.items() if value != values.get(key)}
        return _StoredStep(config, classes, step.starts_head)

    stored_steps = msgspec.to_builtins([store_step(step) for step in steps])
    return replace_config_values(
        cfg, values | {"MODEL.CLASSES": classes_by_step, "MODEL.STEPS": stored_steps}
    )


def override_config(cfg: CfgNode, values: Mapping[str, Any], source: object) -> CfgNode:
    """Return a frozen copy of `cfg` in which `values` apply to every step."""
    values = parse_config_values(values, source)
    stored_steps = [
        step | {"config": {k: v for k, v in step["config"].items() if k not in values}}
        for step in cfg.MODEL.STEPS
    ]
    return replace_config_values(cfg, {"MODEL.STEPS": stored_steps} | values)


def apply_run_configs(cfg: CfgNode, run_configs: Sequence[CfgNode]) -> CfgNode:
    """Return the model `cfg`, to be run under `run_configs`, which has a config for each step.

    Each step takes the inference keys of its config. The last config also supplies the keys that
    do not describe the model, such as its device.
    """
    steps = [
        replace(step, cfg=replace_config_values(step.cfg, select_scope(other, Scope.INFERENCE)))
        for step, other in zip(read_steps(cfg), run_configs, strict=True)
    ]
    return write_steps(replace_config_values(cfg, select_scope(run_configs[-1], Scope.RUN)), steps)


def list_categories(cfg: CfgNode) -> list[Category]:
    """Return the model's classes in the order of its outputs."""
    return [category for classes in cfg.MODEL.CLASSES for category in classes]


def group_heads(steps: Iterable[StepRecord]) -> list[list[StepRecord]]:
    heads: list[list[StepRecord]] = []
    for step in steps:
        if step.starts_head:
            heads.append([])
        heads[-1].append(step)
    return heads


def list_head_classes(head: Head) -> list[TrainedClass]:
    """Return the class of each output of `head`."""
    return [trained for step in head for trained in step.classes]


def list_predicted_ids(heads: Sequence[Head]) -> list[list[int | None]]:
    """Return the category id of each head's outputs, or None where it is removed or replaced."""
    replaced_ids: set[int] = set()
    ids_by_head = []
    for classes in map(list_head_classes, reversed(heads)):
        ids = [None if trained.is_removed else trained.category["id"] for trained in classes]
        ids_by_head.append([None if i in replaced_ids else i for i in ids])
        replaced_ids |= {c.category["id"] for c in classes if c.is_replacement and not c.is_removed}
    return ids_by_head[::-1]


def list_head_labels(cfg: CfgNode) -> list[list[int | None]]:
    """Return `list_predicted_ids` of the model `cfg` as indices of its outputs."""
    label_by_id = {category["id"]: label for label, category in enumerate(list_categories(cfg))}
    ids_by_head = list_predicted_ids(group_heads(read_steps(cfg)))
    return [[None if i is None else label_by_id[i] for i in ids] for ids in ids_by_head]


def predicts_any_class(outputs: Sequence[int | None]) -> bool:
    """Return whether a head's ids or labels have an output that is not ignored."""
    return any(output is not None for output in outputs)


def needs_several_heads(steps: Sequence[StepRecord]) -> bool:
    """Return whether the model is more than one head with all of its outputs."""
    first_head, *other_heads = group_heads(steps)
    return bool(other_heads) or any(c.is_removed for c in list_head_classes(first_head))


def get_head_config(head: Head) -> CfgNode:
    """Return the config of a model that consists of `head` alone."""
    classes_by_step = [[trained.category for trained in step.classes] for step in head]
    return replace_config_values(
        head[-1].cfg, {"MODEL.CLASSES": classes_by_step, "CONT.TASK": len(head) - 1}
    )


def get_size_limits(cfg: CfgNode) -> SizeLimits:
    return cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST


def list_head_configs(steps: Sequence[StepRecord]) -> list[CfgNode]:
    """Return the last step's config of each head that predicts a class."""
    heads = group_heads(steps)
    pairs = zip(heads, list_predicted_ids(heads), strict=True)
    return [head[-1].cfg for head, ids in pairs if predicts_any_class(ids)]


def list_size_limits(steps: Sequence[StepRecord]) -> list[SizeLimits]:
    """Return the distinct test sizes of the heads."""
    return sorted(set(map(get_size_limits, list_head_configs(steps))))


def list_tile_sizes(steps: Sequence[StepRecord]) -> list[int]:
    """Return the heads' distinct tile sizes from coarse to fine. 0, the whole image, is first."""
    sizes = {cfg.INPUT.TILE_SIZE for cfg in list_head_configs(steps)}
    return sorted(sizes, key=lambda size: (size > 0, -size))
