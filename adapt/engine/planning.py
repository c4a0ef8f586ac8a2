"""The config of the model that a step produces, and the config that its head trains under."""

from collections.abc import Sequence

import numpy as np
from detectron2.config import CfgNode

from adapt.config import replace_config_values
from adapt.continual.method import get_method_class
from adapt.data.step_dataset import StepDataset
from adapt.engine.solver import get_max_iter
from adapt.steps import StepRecord, TrainedClass, get_head_config, read_steps, write_steps

MAX_WARMUP_FRACTION = 0.1  # of a head's iterations


def plan_step(
    cfg: CfgNode, previous_steps: Sequence[StepRecord], step_dataset: StepDataset
) -> CfgNode:
    """Return the frozen config of `previous_steps` and a step on `step_dataset` under `cfg`."""
    dataset = step_dataset.dataset
    category_by_id = {category["id"]: category for category in dataset.categories}
    classes = []
    for category_id in step_dataset.current_category_ids.tolist():
        images = np.intersect1d(dataset.list_class_images(category_id), step_dataset.image_indices)
        classes.append(TrainedClass(category_by_id[category_id], len(images)))
    starts_head = not previous_steps or get_method_class(cfg.CONT.METHOD).trains_own_head
    return write_steps(cfg, [*previous_steps, StepRecord(cfg, tuple(classes), starts_head)])


def plan_head(cfg: CfgNode) -> CfgNode:
    """Return the config under which the last step of `cfg` trains its head as a base step."""
    schedule = {
        "SOLVER.MAX_ITER": get_max_iter(cfg),
        "SOLVER.BASE_LR": cfg.SOLVER.BASE_LR * cfg.CONT.LR_FACTOR,
    }
    if not cfg.SOLVER.MAX_ITER:  # the warm-up is sized for the base step, which is far longer
        max_warmup = int(MAX_WARMUP_FRACTION * get_max_iter(cfg))
        schedule["SOLVER.WARMUP_ITERS"] = min(cfg.SOLVER.WARMUP_ITERS, max_warmup)
    return replace_config_values(get_head_config(read_steps(cfg)[-1:]), schedule)
