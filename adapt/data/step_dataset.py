"""The images and labels that one step may train on."""

import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from adapt.categories import Category
from adapt.data.dataset import PanopticDataset
from adapt.errors import InputError
from adapt.structures import Target
from adapt.utils.image_io import IdMap, RGBImage, find_indices, run_length_encode


class ReplaySample(NamedTuple):
    """A stored image with its labels, which may be of any class that the model has."""

    image: RGBImage  # [H, W, 3]
    target: Target  # with a segment map [H, W]


class StepDataset:
    """The part of `dataset` that the last step of `classes_by_step` trains on.

    It has the images that contain a class of that step and, if `disjoint`, no class of a later one.
    It also has the negatives of `dataset`, whose targets are empty.

    If `dataset` has a background class, that class selects no images, and later classes are
    relabelled as it. It is a target in the base step only: in later steps its pixels include the
    old classes, and pseudo-labels are only assigned to pixels without a target.

    Attributes:
        image_indices: The training images. Indices from `len(dataset)` on are replay samples.
        segment_counts: The number of target segments for each image index.
        current_category_ids: The ids of the step's classes, and of the old `updated_labels`.
        current_labels: The classifier output of each of them.
        class_offset: The classifier output of the step's first new class.
    """

    def __init__(
        self,
        dataset: PanopticDataset,
        classes_by_step: Sequence[Sequence[Category]],
        disjoint: bool = False,
        updated_labels: Sequence[int] = (),
    ) -> None:
        self.replay_samples: Sequence[ReplaySample] = ()
        seen_ids = [category["id"] for step in classes_by_step for category in step]
        self.class_offset = len(seen_ids) - len(classes_by_step[-1])
        self.current_labels = np.array([*updated_labels, *range(self.class_offset, len(seen_ids))])
        self.current_category_ids = np.array(seen_ids)[self.current_labels]

        self.dataset = dataset
        if (background_id := dataset.background_id) is not None:
            if background_id not in [category["id"] for category in classes_by_step[0]]:
                raise InputError(
                    f"the background class of {dataset.path} (id {background_id}) must be in the "
                    "base step; list it first in CONT.ORDER"
                )
            self.dataset = dataset.relabel_unseen_classes(seen_ids)

        current_ids = self.current_category_ids
        self.segment_counts = _count_targets(self.dataset, current_ids)
        self.segment_counts[
            _count_targets(dataset, current_ids[current_ids != background_id]) == 0
        ] = 0
        if disjoint:
            is_unseen = ~np.isin(dataset.all_segments.category_ids, seen_ids)
            self.segment_counts[dataset.segment_image_indices[is_unseen]] = 0
        self.image_indices: NDArray[np.int64] = np.union1d(
            np.flatnonzero(self.segment_counts), dataset.list_negative_indices()
        )
        if not self.segment_counts.any():
            names = ", ".join(
                category["name"]
                for step in classes_by_step
                for category in step
                if category["id"] in current_ids
            )
            condition = " without a later class (CONT.MODE is disjoint)" if disjoint else ""
            raise InputError(f"{dataset.path} has no image that shows {names}{condition}")

    def select_images(self, image_indices: Sequence[int] | NDArray[np.int64]) -> Self:
        """Return a copy that trains on `image_indices`, in which an index may repeat."""
        result = copy.copy(self)
        result.image_indices = np.asarray(image_indices, np.int64)
        return result

    def use_own_labels(self) -> Self:
        """Return a copy for a classifier that has only the step's classes."""
        result = copy.copy(self)
        result.current_labels, result.class_offset = np.arange(len(self.current_labels)), 0
        return result

    def add_replay_samples(self, samples: Sequence[ReplaySample]) -> Self:
        """Return a copy that also trains on `samples`, whose tensors must be on the CPU."""
        for image, (segment_map, _) in samples:
            if image.shape != (*segment_map.shape, 3):
                raise ValueError(
                    f"a replay image has shape {image.shape}, but its segment map has "
                    f"{tuple(segment_map.shape)}; expected [H, W, 3] and [H, W]"
                )
        new_indices = len(self.segment_counts) + np.arange(len(samples))
        new_counts = np.array([len(sample.target.classes) for sample in samples], np.int64)
        result = self.select_images(np.concatenate([self.image_indices, new_indices]))
        result.segment_counts = np.concatenate([self.segment_counts, new_counts])
        result.replay_samples = [*self.replay_samples, *samples]
        return result

    def get_image_name(self, index: int) -> str:
        if index >= len(self.dataset):
            return f"replay sample {index - len(self.dataset)}"
        return str(self.dataset.image_names[index])

    def read_sample(self, index: int) -> tuple[RGBImage, IdMap]:
        """Return image `index` [H, W, 3] and its segment ids [H, W]."""
        if index < len(self.dataset):
            return self.dataset.read_sample(index)
        image, target = self.replay_samples[index - len(self.dataset)]
        return image, target.segment_map.numpy().astype(np.int32)

    def build_target(self, index: int, id_map: IdMap, keep_empty: bool = False) -> Target:
        """Return the target segments in `id_map` [H, W], an augmented id map of image `index`.

        A segment that has no pixel in `id_map` is dropped, unless `keep_empty` is set.
        """
        segment_ids, labels = self._get_segments(index)
        run_starts, run_lengths = run_length_encode(id_map)
        run_rows = find_indices(id_map.ravel()[run_starts], segment_ids)
        is_target = (np.bincount(run_rows, minlength=len(segment_ids) + 1) > 0) | keep_empty
        is_target[-1] = False  # the row of the pixels outside these segments
        target_ids = (is_target.cumsum() * is_target).astype(np.int16)
        return Target(
            torch.from_numpy(np.repeat(target_ids[run_rows], run_lengths).reshape(id_map.shape)),
            torch.from_numpy(labels[is_target[:-1]]),
        )

    def _get_segments(self, index: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the ids [N] and classifier outputs [N] of an image's target segments."""
        if index >= len(self.dataset):
            labels = self.replay_samples[index - len(self.dataset)].target.classes.long().numpy()
            return np.arange(1, len(labels) + 1), labels
        segments = self.dataset.get_segments(index)
        class_indices = find_indices(segments.category_ids, self.current_category_ids)
        is_target = (class_indices < len(self.current_category_ids)) & ~segments.is_crowd
        return segments.ids[is_target], self.current_labels[class_indices[is_target]]


def _count_targets(dataset: PanopticDataset, category_ids: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return each image's number of segments of `category_ids`, excluding crowds."""
    segments = dataset.all_segments
    is_target = np.isin(segments.category_ids, category_ids) & ~segments.is_crowd
    return np.bincount(dataset.segment_image_indices[is_target], minlength=len(dataset))
