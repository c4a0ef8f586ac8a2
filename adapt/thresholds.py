"""The score thresholds of classes, which each step's config stores by class name."""

from collections.abc import Mapping
from dataclasses import replace

from detectron2.config import CfgNode

from adapt.categories import find_classes
from adapt.config import replace_config_values
from adapt.errors import InputError
from adapt.steps import StepRecord, list_categories, read_steps, write_steps

SCORE_THRESHOLD_KEY = "MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD"
CLASS_THRESHOLDS_KEY = "MODEL.MASK_FORMER.TEST.CLASS_THRESHOLDS"


def get_class_thresholds(cfg: CfgNode) -> dict[str, float]:
    """Return CLASS_THRESHOLDS by class name. A head ignores the names that it does not have."""
    return dict(cfg.MODEL.MASK_FORMER.TEST.CLASS_THRESHOLDS)


def replace_class_thresholds(step: StepRecord, thresholds: Mapping[str, float]) -> StepRecord:
    """Return `step` with `thresholds`, by exact class name, as its CLASS_THRESHOLDS."""
    pairs = [[name, float(threshold)] for name, threshold in thresholds.items()]
    return replace(step, cfg=replace_config_values(step.cfg, {CLASS_THRESHOLDS_KEY: pairs}))


def override_thresholds(
    cfg: CfgNode, threshold: float | None, class_thresholds: Mapping[str, float]
) -> CfgNode:
    """Return the model `cfg` with `class_thresholds`, and with `threshold` for its other classes.

    If `threshold` is None, the other classes keep theirs.
    """
    classes = list_categories(cfg)
    names = [c["name"] for c in find_classes([*class_thresholds], classes, "the threshold of")]
    overrides = {} if threshold is None else {c["name"]: threshold for c in classes}
    overrides |= zip(names, class_thresholds.values(), strict=True)
    for name, value in overrides.items():
        if not 0 <= value <= 1:
            raise InputError(f"the threshold of {name} must be from 0 to 1, not {value}")
    if not overrides:
        return cfg
    steps = [
        replace_class_thresholds(step, get_class_thresholds(step.cfg) | overrides)
        for step in read_steps(cfg)
    ]
    return write_steps(cfg, steps)
