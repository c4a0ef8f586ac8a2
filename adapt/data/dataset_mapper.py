"""Mappers from a data set's files to the model's input dicts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from adapt.data.augmentation import (
    TrainAugmentation,
    get_resized_shape,
    pad_to_square,
    resize_image,
)
from adapt.data.dataset import PanopticDataset
from adapt.data.step_dataset import StepDataset
from adapt.structures import TargetBatch, TrainBatch
from adapt.utils.image_io import RGBImage, read_image


class SampleKey(NamedTuple):
    """Identifies a training example, and with the seed determines its random augmentation."""

    image_index: int
    view_index: int  # a view is one augmented version of the image


@dataclass
class TrainMapper:
    """Maps a `SampleKey` to an augmented `image` [3, H, W] and its `target`.

    If `seed` is None, a view is the same in every step and run, and the odd views are the flipped.
    Up to `cache_bytes` of examples are kept, for keys that repeat.
    """

    step_dataset: StepDataset
    augmentation: TrainAugmentation
    seed: tuple[int, ...] | None
    keep_empty_targets: bool = False
    cache_bytes: float = 0
    _examples: dict[SampleKey, dict[str, Any]] = field(default_factory=dict, init=False)

    def __getitem__(self, key: SampleKey) -> dict[str, Any]:
        if key in self._examples:
            return self._examples[key]
        example = self._build_example(key)
        self.cache_bytes -= example["image"].nbytes + example["target"].segment_map.nbytes
        if self.cache_bytes >= 0:
            self._examples[key] = example
        return example

    def _build_example(self, key: SampleKey) -> dict[str, Any]:
        rng = np.random.default_rng([*(self.seed or ()), *key])
        should_flip = key.view_index % 2 == 1 if self.seed is None else None
        sample = self.step_dataset.read_sample(key.image_index)
        image, id_map = self.augmentation(*sample, rng, should_flip)
        target = self.step_dataset.build_target(key.image_index, id_map, self.keep_empty_targets)
        is_replayed = key.image_index >= len(self.step_dataset.dataset)
        return {"image": _convert_to_tensor(image), "target": target, "is_replayed": is_replayed}


@dataclass(frozen=True)
class InferenceMapper:
    """Maps an image index to the dict of `build_inference_input`, with its `image_id`."""

    dataset: PanopticDataset
    min_size: int
    max_size: int
    head_limits: Sequence[tuple[int, int]] = ()

    def __getitem__(self, index: int) -> dict[str, Any]:
        image = read_image(self.dataset.get_image_path(index))
        example = build_inference_input(image, self.min_size, self.max_size, self.head_limits)
        return example | {"image_id": self.dataset.image_ids[index]}


@dataclass(frozen=True)
class LabelledMapper:
    """Maps an image index to that training image at its test size, with its `target`.

    An image that fits in a square of `pad_size` is padded to it, as in training.
    """

    step_dataset: StepDataset
    min_size: int
    max_size: int
    pad_size: int = 0

    def __getitem__(self, index: int) -> dict[str, Any]:
        image, id_map = self.step_dataset.read_sample(index)
        size = get_resized_shape((id_map.shape[0], id_map.shape[1]), self.min_size, self.max_size)
        image = resize_image(image, size)
        id_map = np.asarray(cv2.resize(id_map, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT))
        if max(size) <= self.pad_size:
            image, id_map = pad_to_square(image, id_map, self.pad_size)
        target = self.step_dataset.build_target(index, id_map)
        return {"image": _convert_to_tensor(image), "target": target}


def collate_examples(
    examples: Sequence[dict[str, Any]], num_micro_batches: int = 1, min_targets: int = 1
) -> list[TrainBatch]:
    """Stack `TrainMapper`'s dicts into micro-batches, with targets padded to `min_targets`."""
    return [
        TrainBatch(
            torch.stack([example["image"].permute(1, 2, 0) for example in micro_batch]),
            TargetBatch.from_list([example["target"] for example in micro_batch], min_targets),
            torch.tensor([example.get("is_replayed", False) for example in micro_batch]),
        )
        for micro_batch in (examples[i::num_micro_batches] for i in range(num_micro_batches))
    ]


def build_inference_input(
    image: RGBImage, min_size: int, max_size: int, head_limits: Sequence[tuple[int, int]] = ()
) -> dict[str, Any]:
    """Return the resized `image` [3, H, W] with its original `height` and `width`.

    The short side becomes `min_size`, unless the long side would then exceed `max_size`. For each
    other such pair in `head_limits`, `resized_images` has the image at that size.
    """
    height, width = image.shape[:2]
    images = {
        limits: _convert_to_tensor(resize_image(image, get_resized_shape((height, width), *limits)))
        for limits in {(min_size, max_size), *head_limits}
    }
    example = {"image": images.pop((min_size, max_size)), "height": height, "width": width}
    return example | ({"resized_images": images} if images else {})


def _convert_to_tensor(image: RGBImage) -> Tensor:
    return torch.from_numpy(image).permute(2, 0, 1)
