"""The training and held-out images of an `adapt learn` step."""

import logging
from collections.abc import Sequence
from pathlib import Path

from adapt.categories import Category
from adapt.data.dataset import PanopticDataset
from adapt.data.labels.boxes import save_model_labels
from adapt.data.labels.category_mapping import remap_categories
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.splits import get_source_keys, split_train_val
from adapt.data.labels.tiling import write_tiled_dataset
from adapt.errors import InputError

logger = logging.getLogger(__name__)


def load_datasets(
    train_source: AnnotationSource,
    val_source: AnnotationSource | None,
    label_directory: Path,
    previous_classes: list[Category],
    updated_classes: Sequence[Category],
    seed: int,
) -> tuple[PanopticDataset, PanopticDataset]:
    """Return the training set, and `val_source` or else a held-out part of `train_source`."""
    dataset = _load_train_dataset(train_source, label_directory, previous_classes, updated_classes)
    if val_source is None:
        return split_train_val(dataset, seed)
    new_classes = dataset.categories[len(previous_classes) :]
    return dataset, _load_val_dataset(val_source, label_directory, dataset, new_classes)


def cut_into_tiles(
    train_dataset: PanopticDataset,
    val_dataset: PanopticDataset,
    tile_size: int | None,
    label_directory: Path,
) -> list[PanopticDataset]:
    return [
        write_tiled_dataset(dataset, tile_size, label_directory / f"{name}_tiles.json")
        if tile_size and len(dataset)
        else dataset
        for name, dataset in {"train": train_dataset, "val": val_dataset}.items()
    ]


def _load_train_dataset(
    source: AnnotationSource,
    label_directory: Path,
    previous_classes: list[Category],
    updated_classes: Sequence[Category],
) -> PanopticDataset:
    """Return a dataset whose categories are `previous_classes` followed by the new classes."""
    logger.info("Classes in %s:", source.path)
    dataset = source.read_dataset(label_directory / "train.json", previous_classes)
    save_model_labels(dataset, label_directory, "train", "learn")
    dataset = remap_categories(dataset, previous_classes)
    annotated_ids = dataset.all_segments.category_ids[~dataset.all_segments.is_crowd]
    for category in updated_classes:
        if category["id"] not in annotated_ids:
            raise InputError(
                f"{source.path} has no annotation of {category['name']!r} to update it with"
            )
    if len(dataset.categories) <= len(previous_classes) and not updated_classes:
        names = ", ".join(c["name"] for c in previous_classes if c["id"] in annotated_ids)
        raise InputError(
            f"{source.path} has no new class to learn; the model already has {names}. "
            "To train one of those on these labels, pass --update NAME"
        )
    return dataset


def _load_val_dataset(
    source: AnnotationSource,
    label_directory: Path,
    train_dataset: PanopticDataset,
    new_classes: Sequence[Category],
) -> PanopticDataset:
    logger.info("Classes in %s:", source.path)
    classes = train_dataset.categories
    val_dataset = source.read_dataset(label_directory / "val.json", classes, is_validation=True)
    save_model_labels(val_dataset, label_directory, "val", "learn")
    val_dataset = remap_categories(val_dataset, classes, new_classes)
    _warn_split_overlap(train_dataset, val_dataset)
    return val_dataset


def _warn_split_overlap(train_dataset: PanopticDataset, val_dataset: PanopticDataset) -> None:
    val_paths = val_dataset.list_image_paths()
    keys = get_source_keys([*val_paths, *train_dataset.list_image_paths()])
    train_keys = set(keys[len(val_paths) :])
    if shared_paths := [p for p, key in zip(val_paths, keys, strict=False) if key in train_keys]:
        logger.warning(
            "%d images of --val are training images or copies of them, such as %s, so their PQ is "
            "not held out. If --val has a separate image directory, pass it as --val-images.",
            *(len(shared_paths), shared_paths[0]),
        )
