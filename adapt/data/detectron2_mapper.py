"""The mapper and the data set dicts for Detectron2's own data loaders."""

from pathlib import Path
from typing import Any

import numpy as np
from detectron2.config import CfgNode
from detectron2.data import DatasetCatalog

from adapt.data.augmentation import TrainAugmentation
from adapt.data.builtin import get_model_classes, load_dataset
from adapt.data.dataset_mapper import SampleKey, TrainMapper, build_inference_input
from adapt.data.step_dataset import StepDataset
from adapt.utils.image_io import read_image


class PanopticDatasetMapper:
    """Maps a `DatasetCatalog` dict to the model's input.

    In training, the dict must belong to DATASETS.TRAIN, and its `target` has the segments of the
    classes of step CONT.TASK. An image outside that step maps to None, which Detectron2 skips.
    """

    def __init__(self, cfg: CfgNode, is_train: bool = True) -> None:
        self.test_sizes = cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST
        self.train_mapper: TrainMapper | None = None
        if is_train:
            self.dataset_name = cfg.DATASETS.TRAIN[0]
            dataset = load_dataset(self.dataset_name, cfg.DATASETS.TRAIN_IMAGES)
            step_dataset = StepDataset(dataset, get_model_classes(cfg), cfg.CONT.MODE == "disjoint")
            self.index_by_id = {dataset.image_ids[i]: int(i) for i in step_dataset.image_indices}
            self.train_mapper = TrainMapper(
                step_dataset, TrainAugmentation(cfg), (), cfg.INPUT.KEEP_EMPTY_TARGETS
            )

    def get_dataset_dicts(self) -> list[dict[str, Any]]:
        """Return the dicts of DATASETS.TRAIN for the images that the step trains on."""
        records = DatasetCatalog.get(self.dataset_name)
        return [record for record in records if record["image_id"] in self.index_by_id]

    def __call__(self, record: dict[str, Any]) -> dict[str, Any] | None:
        if self.train_mapper is None:
            image = read_image(Path(record["file_name"]))
            return record | build_inference_input(image, *self.test_sizes)
        if (index := self.index_by_id.get(record["image_id"])) is None:
            return None
        # Detectron2 seeds NumPy's global generator in each worker.
        example = self.train_mapper[SampleKey(index, np.random.randint(2**31))]
        _, height, width = example["image"].shape  # its loader groups by aspect ratio
        return example | {"height": height, "width": width}
