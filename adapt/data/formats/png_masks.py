"""Conversion of class or instance PNG masks to panoptic labels."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from adapt.categories import Category
from adapt.data.formats.class_map_index import build_index
from adapt.data.formats.coco_schema import ImageEntry
from adapt.data.formats.mask_classes import (
    find_class_files,
    load_cityscapes_classes,
    load_class_list,
)
from adapt.data.formats.mask_files import find_cityscapes_kind, get_class_directory, pair_mask_files
from adapt.data.formats.mask_pixels import (
    COLOR_FLAG,
    build_soft_edge_error,
    describe_value,
    has_soft_edges,
    read_mask,
)
from adapt.data.formats.mask_values import IGNORE_VALUE, VOID, ValueMeaning, ValueTable
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, UNLABELED_ID, VOID_ID
from adapt.errors import InputError
from adapt.utils.image_io import IdMap, read_image_size, run_length_encode

INSTANCE_FLAG = 2 * COLOR_FLAG  # in the index, marks the class values of pixels with an instance id


class MaskDirectory:
    """Reads the masks in `directory`, for the images of the same stem in `image_directory`.

    Attributes:
        categories: The classes that occur. Those without instances are stuff.
    """

    def __init__(self, directory: Path, image_directory: Path | None, report: LabelReport) -> None:
        directory = get_class_directory(directory)
        self.files = files = pair_mask_files(directory, image_directory, report)
        self.images = [ImageEntry(index, name) for index, name in enumerate(files.image_names)]
        class_paths = find_class_files(directory)
        class_list = load_class_list(class_paths) if class_paths else load_cityscapes_classes()
        self.table = ValueTable(class_list)
        paths = [directory / name for name in files.png_names]
        index = build_index(directory, files.png_names, self._read_indexed_values)
        has_instance_id = index.values >= INSTANCE_FLAG
        index = index._replace(values=index.values % INSTANCE_FLAG)
        meanings = self.table.interpret_values(index, paths)
        for row in np.flatnonzero(~np.isin(index.values, [*meanings]))[:1]:
            path = paths[index.image_indices[row]]
            cause = self.table.describe_unnamed_value(int(index.values[row]))
            is_soft = has_soft_edges(self._read_class_mask(path))
            raise InputError(f"{path} has {cause}" + "; its edges are anti-aliased" * is_soft)
        self.values = np.array([*meanings], np.int32)  # sorted
        self.category_ids, self.is_instance = map(np.array, zip(*meanings.values(), strict=True))

        rows = np.searchsorted(self.values, index.values)
        used_ids = self.category_ids[rows]
        value_counts = np.bincount(index.image_indices[used_ids >= 0])
        has_few_id_masks = (value_counts == 1).sum() > (value_counts > 1).sum()
        # If so, a mask with one value has an object in each region, as opposed to a single object.
        self.is_mostly_binary = has_few_id_masks and self.values.max() <= IGNORE_VALUE
        if not files.instance_directory:
            has_instance_id = self.is_instance[rows]
        # In these classes, the pixels without an instance id are a crowd.
        self.ids_with_instances = set(used_ids[has_instance_id].tolist())
        if find_cityscapes_kind(files.png_names) == "_instanceIds.png":
            self.ids_with_instances |= self.table.cityscapes_thing_ids
        self.categories: list[Category] = [
            {**c, "isthing": int(self.table.has_one_class or c["id"] in self.ids_with_instances)}
            for c in self.table.categories
            if c["id"] in used_ids
        ]
        if not self.categories:
            raise InputError(
                f"the masks in {directory} have no pixel of a class in {class_list.path}"
            )
        self._add_notes(meanings, report)

    def rasterize(
        self, categories: Sequence[Category], image: ImageEntry, image_path: Path
    ) -> tuple[IdMap, list[dict[str, Any]]]:
        """Return the [H, W] id map of `image` and its segments. `categories` decide on things."""
        path = self.files.directory / self.files.png_names[int(image.id)]
        values = self._read_class_mask(path)
        _check_size(path, values, image_path, read_image_size(image_path))
        run_starts, run_lengths = run_length_encode(values)
        run_values = values.ravel()[run_starts]
        rows = np.searchsorted(self.values, run_values)
        run_categories = self.category_ids[rows].astype(np.int32)
        category_map, instance_map = (
            np.repeat(column, run_lengths).reshape(values.shape)
            for column in (run_categories, run_values * self.is_instance[rows])
        )
        if self.files.instance_directory:
            instance_map = self._read_instance_mask(path, values)
        class_values = np.unique(run_values[run_categories >= 0]).tolist()
        is_binary = (
            self.table.has_one_class
            and len(class_values) == 1
            and (class_values == [IGNORE_VALUE] or self.is_mostly_binary)
        )
        has_ids = bool(self.files.instance_directory) or not is_binary
        thing_ids = {category["id"] for category in categories if category["isthing"]}
        for category_id in thing_ids.intersection(run_categories.tolist()):
            if not (has_ids and category_id in self.ids_with_instances):
                is_class = category_map == category_id
                np.copyto(
                    instance_map,
                    cv2.connectedComponents(is_class.view(np.uint8))[1],
                    where=is_class,
                )
        return _build_segments(category_map, instance_map, thing_ids, path)

    def _read_class_mask(self, path: Path) -> IdMap:
        return read_mask(path, uses_colors=bool(self.table.class_list.colors))

    def _read_instance_mask(self, class_path: Path, class_values: IdMap) -> IdMap:
        """Return the instance ids [H, W] for the mask `class_path`, with 0 for no instance."""
        assert self.files.instance_directory
        path = self.files.instance_directory / class_path.relative_to(self.files.directory)
        values = read_mask(path)
        _check_size(path, values, class_path, class_values.shape)
        return values * (values != IGNORE_VALUE) if values.max() == IGNORE_VALUE else values

    def _read_indexed_values(self, path: Path) -> IdMap:
        values = self._read_class_mask(path)
        if self.files.instance_directory:
            return values | INSTANCE_FLAG * (self._read_instance_mask(path, values) > 0)
        # With one class, every value would otherwise be accepted as an instance id.
        if self.table.has_one_class and not self.table.class_list.colors and has_soft_edges(values):
            raise build_soft_edge_error(path)
        return values

    def _add_notes(self, meanings: dict[int, ValueMeaning], report: LabelReport) -> None:
        names = self.table.class_list.names
        for value, (category_id, is_instance) in meanings.items():
            if category_id == VOID and not is_instance:
                report.add_note(
                    "mask values that scores ignore", names.get(value) or describe_value(value)
                )
            elif value == 0 and category_id >= 0:
                reason = "classes of the value 0 (if it means no class, list `background` first)"
                report.add_note(reason, names[0])
        used_ids = {meaning.category_id for meaning in meanings.values()}
        report.add_unused_classes(
            c["name"] for c in self.table.categories if c["id"] not in used_ids
        )


def _build_segments(
    category_map: IdMap, instance_map: IdMap, thing_ids: set[int], path: Path
) -> tuple[IdMap, list[dict[str, Any]]]:
    """Return an id map [H, W] with a segment for each stuff class, instance and crowd."""
    run_starts, run_lengths = run_length_encode(category_map, instance_map)
    run_categories = category_map.ravel()[run_starts].astype(np.int64)
    run_instances = instance_map.ravel()[run_starts] * np.isin(run_categories, [*thing_ids])
    keys, rows = np.unique(run_categories << 32 | run_instances, return_inverse=True)
    if (keys >= 0).sum() > MAX_SEGMENTS:
        raise InputError(f"{path} exceeds the limit of {MAX_SEGMENTS} segments")
    segments: list[dict[str, Any]] = []
    segment_ids = []
    for category_id, instance_id in (divmod(key, 2**32) for key in keys.tolist()):
        if category_id >= 0:
            iscrowd = int(category_id in thing_ids and not instance_id)
            segments.append(
                {"id": len(segments) + 1, "category_id": category_id, "iscrowd": iscrowd}
            )
            segment_ids.append(len(segments))
        else:
            segment_ids.append(VOID_ID if category_id == VOID else UNLABELED_ID)
    id_map = np.repeat(np.array(segment_ids, np.int32)[rows], run_lengths)
    return id_map.reshape(category_map.shape), segments


def _check_size(path: Path, values: IdMap, other_path: Path, size: tuple[int, ...]) -> None:
    if values.shape != size:
        raise InputError(
            f"{path} is {values.shape[1]} x {values.shape[0]}, "
            f"but {other_path} is {size[1]} x {size[0]}"
        )
