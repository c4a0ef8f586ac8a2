"""The pass over a step's images that adds its classes to the model's class statistics."""

from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor

from adapt.continual.model import ContinualMask2Former
from adapt.continual.statistics import MASK_STRIDE, pool_descriptors
from adapt.continual.step_context import StepContext
from adapt.modeling.inputs import prepare_targets

SEGMENTS_PER_CHUNK = 64  # bounds the memory of one image's masks


@torch.no_grad()
def collect_statistics(model: ContinualMask2Former, step: StepContext) -> None:
    """Add the step's classes to `model.statistics`. The backbone must not train afterwards."""
    statistics = model.statistics or model.build_statistics(0)
    was_training = model.training
    model.eval()
    rows = [
        (example["image_index"], *_compute_descriptors(model, example, statistics.pool_sizes))
        for example in step.load_examples("class statistics")
    ]
    model.train(was_training)
    rows_by_rank = [rows] * comm.get_world_size()
    if dist.is_initialized():
        dist.all_gather_object(rows_by_rank, rows)
    # Image order makes the result independent of the number of processes.
    all_rows = sorted(chain.from_iterable(rows_by_rank), key=itemgetter(0))
    _, descriptors, labels = zip(*all_rows, strict=True)
    class_indices = range(step.step_dataset.class_offset, len(model.is_thing))
    statistics = statistics.add_classes(class_indices, torch.cat(descriptors), torch.cat(labels))
    model.statistics = statistics.to(model.device)


def _compute_descriptors(
    model: ContinualMask2Former, example: dict[str, Any], pool_sizes: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Return the descriptors [n, D] and labels [n] of the segments with `selected_labels`."""
    feature_maps = model.backbone(model.preprocess_image([example]))
    descriptor_maps = [feature_maps[name] for name in model.descriptor_names]
    segment_map = prepare_targets([example], model.device).segment_map
    classes = example["target"].classes
    (rows,) = torch.isin(classes, torch.tensor(example["selected_labels"])).nonzero(as_tuple=True)
    descriptors = []
    for chunk in rows.to(model.device).split(SEGMENTS_PER_CHUNK):
        masks = (segment_map == chunk[:, None, None] + 1).float()  # [n, H, W]
        # Pooling rejects an empty channel axis but accepts an empty batch axis.
        masks = F.avg_pool2d(masks[:, None], MASK_STRIDE)
        descriptors.append(pool_descriptors(masks, descriptor_maps, pool_sizes)[:, 0])
    return torch.cat(descriptors).cpu(), classes[rows]
