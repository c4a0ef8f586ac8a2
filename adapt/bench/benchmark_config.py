"""The config and synthetic inputs shared by the ADAPT and transformers workloads."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from adapt.data.ade20k import CATEGORIES
from adapt.data.formats.panoptic_writer import PanopticWriter
from adapt.utils.image_io import IdMap, RGBImage, write_image

Workload = Callable[[], object]
NUM_BASE_CLASSES, NUM_NEW_CLASSES = 100, 10  # step 1 of ADE20K 100-10
GRID_SHAPE = 4, 5  # rows and columns of target segments; ADE20K has 19.5 per image
NUM_SEGMENTS = GRID_SHAPE[0] * GRID_SHAPE[1]
NUM_BASE_DETECTIONS, NUM_NEW_DETECTIONS = 14, 6  # queries that pass the threshold under fusion


@dataclass(frozen=True)
class BenchmarkConfig:
    cfg: CfgNode
    device: torch.device
    directory: Path  # temporary; deleted when the benchmark ends

    @property
    def batch_size(self) -> int:
        return int(self.cfg.SOLVER.IMS_PER_BATCH)

    def generate_image(self) -> tuple[RGBImage, IdMap]:
        """Return a deterministic noisy image of `GRID_SHAPE` rectangles, and its segment id map."""
        size = self.cfg.INPUT.IMAGE_SIZE
        y, x = np.mgrid[:size, :size]
        num_rows, num_columns = GRID_SHAPE
        row, column = y * num_rows // size, x * num_columns // size
        id_map = (row * num_columns + column + 1).astype(np.int32)
        rng = np.random.default_rng(0)
        colors = rng.integers(30, 226, (NUM_SEGMENTS + 1, 3))
        noise = rng.integers(-30, 30, (size, size, 3))
        return (colors[id_map] + noise).astype(np.uint8), id_map

    def get_labels(self, step: int) -> list[int]:
        """Return each segment's class: base classes if `step` is 0, otherwise new classes."""
        return [NUM_BASE_CLASSES + i % NUM_NEW_CLASSES if step else i for i in range(NUM_SEGMENTS)]

    def write_dataset(self, step: int) -> Path:
        """Write one batch as a COCO panoptic data set, and return the path of its JSON file."""
        writer = PanopticWriter(self.directory / "annotations" / "panoptic_images.json", CATEGORIES)
        image, id_map = self.generate_image()
        write_image(self.directory / "images" / "image.jpg", image)
        segments = [
            {"id": i, "category_id": label} for i, label in enumerate(self.get_labels(step), 1)
        ]
        writer.write_json(
            [
                writer.write_png(i, "image.jpg", "image", id_map, segments)
                for i in range(self.batch_size)
            ]
        )
        return writer.path


def force_query_scores(classifier: nn.Module, num_detections: int, first_class: int = 0) -> None:
    """Bias `classifier` so that the first `num_detections` queries pass the score threshold.

    With random weights, no query would. Query i predicts class `first_class + i`, and the
    remaining queries predict "no object".
    """
    forward = classifier.forward

    def add_bias(states: Tensor) -> Tensor:
        logits = forward(states)
        num_queries, num_outputs = logits.shape[-2:]
        index = torch.arange(num_queries, device=logits.device)
        labels = torch.where(index < num_detections, first_class + index, num_outputs - 1)
        return logits + 12 * nn.functional.one_hot(labels, num_outputs)

    classifier.forward = add_bias  # a hook would disable CUDA graphs
