"""The split of a user's data set into training and validation images."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path

import numpy as np

from adapt.data.dataset import PanopticDataset

VAL_FRACTION = 0.2
_COMPRESSED_SUFFIXES = ".jpg", ".jpeg", ".png"
_TAIL_BYTES = 4096
# Roboflow names every augmented copy of photo.jpg photo_jpg.rf.HASH.jpg.
_ROBOFLOW_NAME = re.compile(r"(.+)\.rf\.[0-9a-z]+\.\w+", re.IGNORECASE)


def get_source_keys(paths: Sequence[Path]) -> list[Hashable]:
    """Return a key for each image that is equal for copies of the same source image."""
    sizes = [path.stat().st_size for path in paths]
    size_counts = Counter(sizes)

    def get_key(path: Path, size: int) -> Hashable:
        if match := _ROBOFLOW_NAME.fullmatch(path.name):
            return match[1]
        if size_counts[size] == 1:
            return size
        # The size and the last bytes of compressed data suffice to identify an image.
        with path.open("rb", buffering=0) as stream:
            if path.suffix.lower() in _COMPRESSED_SUFFIXES:
                stream.seek(max(0, size - _TAIL_BYTES))
            return size, zlib.crc32(stream.read())

    return list(map(get_key, paths, sizes))


def split_train_val(dataset: PanopticDataset, seed: int) -> tuple[PanopticDataset, PanopticDataset]:
    """Return the training set and a random validation set of about `VAL_FRACTION` of the images.

    Copies of a source image are assigned to the same split. For every class, at least half of the
    images with a training target of that class remain in the training set. Negatives are split
    separately, so that they cannot displace the images with objects from the validation set.
    """
    indices_by_source: dict[Hashable, list[int]] = defaultdict(list)
    for index, key in enumerate(get_source_keys(dataset.list_image_paths())):
        indices_by_source[key].append(index)
    image_classes = [
        set(segments.category_ids[~segments.is_crowd].tolist())
        for segments in map(dataset.get_segments, range(len(dataset)))
    ]
    class_image_counts = Counter(category for classes in image_classes for category in classes)
    remaining_quotas = Counter(
        {category: image_count // 2 for category, image_count in class_image_counts.items()}
    )
    negative_indices = set(dataset.list_negative_indices().tolist())
    positive_quota = int(VAL_FRACTION * (len(dataset) - len(negative_indices)))
    negative_quota = int(VAL_FRACTION * len(negative_indices)) if positive_quota else 0
    image_quotas = {False: positive_quota, True: negative_quota}  # by whether it is a negative
    val_indices: list[int] = []
    image_groups = list(indices_by_source.values())
    for group_index in np.random.default_rng(seed).permutation(len(image_groups)).tolist():
        is_negative = negative_indices.issuperset(image_groups[group_index])
        if image_quotas[is_negative] <= 0:
            continue
        group_class_counts = Counter(
            c for index in image_groups[group_index] for c in image_classes[index]
        )
        if all(
            count <= remaining_quotas[category] for category, count in group_class_counts.items()
        ):
            val_indices += image_groups[group_index]
            image_quotas[is_negative] -= len(image_groups[group_index])
            remaining_quotas.subtract(group_class_counts)
    train_indices = np.setdiff1d(np.arange(len(dataset)), val_indices)
    return dataset.select_images(train_indices), dataset.select_images(val_indices)
