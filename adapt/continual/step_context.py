"""The data of one step, as the hooks that run before and after it receive them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.utils import comm

from adapt.data.build import MappedDataLoader
from adapt.data.dataset import sample_evenly
from adapt.data.dataset_mapper import LabelledMapper
from adapt.data.step_dataset import StepDataset
from adapt.utils.env import get_num_workers
from adapt.utils.progress import create_progress_bar

MIN_IMAGES_PER_CLASS, MAX_IMAGES_PER_CLASS = 20, 200


@dataclass(frozen=True)
class StepContext:
    cfg: CfgNode
    step_dataset: StepDataset
    max_iter: int
    pad_size: int = 0  # see `LabelledMapper`

    @property
    def index(self) -> int:
        """The step's index, which is 0 for the base step."""
        return int(self.cfg.CONT.TASK)

    def sample_images(self) -> dict[int, list[int]]:
        """Select evenly spaced images for each class of the step.

        Returns:
            By ascending image index, the class indices for which that image was selected.
        """
        step_dataset, category_ids = self.step_dataset, self.step_dataset.current_category_ids
        # A short step must not spend more time on this sample than on training.
        num_trained_images = self.max_iter * self.cfg.SOLVER.IMS_PER_BATCH // len(category_ids)
        limit = int(np.clip(num_trained_images, MIN_IMAGES_PER_CLASS, MAX_IMAGES_PER_CLASS))
        labels_by_image: dict[int, list[int]] = {}
        for label, category_id in zip(
            step_dataset.current_labels.tolist(), category_ids, strict=True
        ):
            class_images = step_dataset.dataset.list_class_images(category_id)
            image_indices = np.intersect1d(class_images, step_dataset.image_indices)
            for index in sample_evenly(image_indices, limit):
                labels_by_image.setdefault(index, []).append(label)
        return dict(sorted(labels_by_image.items()))

    def load_examples(self, description: str) -> Iterator[dict[str, Any]]:
        """Yield this process's part of `sample_images`, at the test size and unaugmented.

        Each dict is a model input with `image` and `target`, and also has `image_index` and
        `selected_labels`. `description` labels the progress bar.
        """
        cfg, rank, world_size = self.cfg, comm.get_rank(), comm.get_world_size()
        selection = list(self.sample_images().items())[rank::world_size]
        mapper = LabelledMapper(
            self.step_dataset, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST, self.pad_size
        )
        loader = MappedDataLoader(mapper, [[i] for i, _ in selection], get_num_workers(cfg))
        batches = create_progress_bar(loader, description, disable=not comm.is_main_process())
        for (image_index, labels), (example,) in zip(selection, batches, strict=True):
            yield example | {"image_index": image_index, "selected_labels": labels}
