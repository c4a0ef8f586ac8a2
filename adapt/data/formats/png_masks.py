"""A directory of class or instance PNG masks, with a text file of class names."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category, has_placeholder_name
from adapt.data.formats.class_map_index import ClassMapIndex, load_index
from adapt.data.formats.class_maps import MAX_VALUE, pair_files
from adapt.data.formats.coco_schema import CategoryEntry, ImageEntry, parse_categories
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, UNLABELED_ID
from adapt.errors import InputError
from adapt.utils.file_io import read_text
from adapt.utils.image_io import ClassMap, IdMap, read_class_map, read_image_size, run_length_encode

NAME_FILES = "classes.txt", "class_names.txt", "names.txt", "labels.txt"
IGNORE_VALUE = 255
INSTANCE_DIVISOR = 1000  # as in Cityscapes, a value from here on is 1000 * class + instance
NUMBERED_LINE = re.compile(r"\s*(\d{1,5})(?:\s*[:,;=]\s*|\.?\s+)(\S.*)")  # "1 road" or "1: road"
# PASCAL VOC and LabelMe store instance ids and classes in two directories.
VOC_INSTANCE_DIRECTORY, VOC_CLASS_DIRECTORY = "SegmentationObject", "SegmentationClass"


def find_name_file(directory: Path) -> Path | None:
    candidates = (parent / name for parent in (directory, directory / "..") for name in NAME_FILES)
    return next((path for path in candidates if path.is_file()), None)


class MaskDirectory:
    """Reads the masks in `directory`, for the images of the same stem in `image_directory`.

    Unless its lines are numbered, the first line of `name_path` names the value 0. If there is one
    class, every value above 0 is an instance of it.

    Attributes:
        categories: The classes that occur. Those without instance ids are stuff.
    """

    def __init__(
        self, directory: Path, name_path: Path, image_directory: Path, report: LabelReport
    ) -> None:
        if directory.resolve() == image_directory.resolve():
            raise InputError(f"{directory} is also --images; masks need their own directory")
        self.instance_directory = None
        if directory.name == VOC_INSTANCE_DIRECTORY:
            self.instance_directory, directory = directory, directory.with_name(VOC_CLASS_DIRECTORY)
        self.directory = directory
        image_names, self.png_names = zip(*pair_files(image_directory, directory), strict=True)
        self.images = [ImageEntry(index, name) for index, name in enumerate(image_names)]
        categories = _read_categories(name_path)
        background_ids = [c["id"] for c in categories if _is_background(c)]
        categories = [c for c in categories if not _is_background(c)]
        index = load_index(directory, self.png_names)
        self.has_one_class = len(categories) == 1 and not any(background_ids)

        values = np.arange(MAX_VALUE + 1)
        self.category_by_value = np.where(
            values < INSTANCE_DIVISOR, values, values // INSTANCE_DIVISOR
        )
        if self.has_one_class:
            self.category_by_value = np.where(values > 0, categories[0]["id"], -1)
            if _has_ignore_value(directory, self.png_names, index):
                self.category_by_value[IGNORE_VALUE] = -1
        self.category_by_value[~np.isin(self.category_by_value, [c["id"] for c in categories])] = -1
        used_ids = self.category_by_value[index.values]
        is_invalid = (used_ids < 0) & ~np.isin(index.values, [0, IGNORE_VALUE, *background_ids])
        for row in np.flatnonzero(is_invalid)[:1]:
            is_zero_named = self.category_by_value[0] >= 0
            hint = "; if 0 means no class, add the line `background` at its top" * int(
                is_zero_named
            )
            raise InputError(
                f"{directory / self.png_names[index.image_indices[row]]} has the value "
                f"{index.values[row]}, which has no name in {name_path}{hint}"
            )
        if self.category_by_value[0] in used_ids[used_ids >= 0]:
            reason = "classes of the value 0 (if it means no class, list `background` first)"
            report.add_note(reason, next(c["name"] for c in categories if c["id"] == 0))
        has_instances = self.has_one_class or bool(self.instance_directory)
        thing_ids = used_ids[(index.values >= INSTANCE_DIVISOR) | has_instances]
        self.categories: list[Category] = [
            {**c, "isthing": int(c["id"] in thing_ids)} for c in categories if c["id"] in used_ids
        ]
        # Only then do the values distinguish instances; in a binary mask, the regions do.
        value_counts = np.bincount(index.image_indices[used_ids >= 0])
        self.has_instance_values = self.has_one_class and bool((value_counts > 1).any())

    def rasterize(
        self, categories: Sequence[Category], image: ImageEntry, image_path: Path
    ) -> tuple[IdMap, list[dict[str, Any]]]:
        """Return the [H, W] id map of `image` and its segments. `categories` decide on things."""
        path = self.directory / self.png_names[int(image.id)]
        values = _read_mask(path, image_path)
        category_map = self.category_by_value.take(values)
        is_void = (category_map < 0) & (values == IGNORE_VALUE)
        id_map = np.where(is_void, 0, UNLABELED_ID).astype(np.int32)
        segments: list[dict[str, Any]] = []
        present_ids = set(np.unique(category_map.ravel()[run_length_encode(values)[0]]).tolist())
        if self.instance_directory:
            path = self.instance_directory / self.png_names[int(image.id)]
            values = _read_mask(path, image_path)
        for category in (category for category in categories if category["id"] in present_ids):
            is_class = category_map == category["id"]
            instance_ids = self._split_instances(values, is_class) if category["isthing"] else 0
            _, indices = np.unique(instance_ids, return_inverse=True)
            first_id, num_instances = len(segments) + 1, int(indices.max()) + 1
            if len(segments) + num_instances > MAX_SEGMENTS:
                raise InputError(f"{path} exceeds the limit of {MAX_SEGMENTS} segments")
            id_map[is_class] = first_id + indices
            segments += [
                {"id": first_id + i, "category_id": category["id"]} for i in range(num_instances)
            ]
        return id_map, segments

    def _split_instances(self, values: NDArray[Any], is_class: NDArray[np.bool_]) -> NDArray[Any]:
        """Return a key for each pixel of `is_class`: its value, or its connected region."""
        if self.has_instance_values or self.instance_directory:
            return values[is_class]
        has_instance_id = values >= INSTANCE_DIVISOR
        _, regions = cv2.connectedComponents((is_class & ~has_instance_id).view(np.uint8))
        return np.where(has_instance_id, values, regions + MAX_VALUE)[is_class]


def _read_mask(path: Path, image_path: Path) -> ClassMap:
    values = read_class_map(path)
    if values.shape != (size := read_image_size(image_path)):
        raise InputError(
            f"{path} is {values.shape[1]} x {values.shape[0]}, "
            f"but {image_path} is {size[1]} x {size[0]}"
        )
    return values


def _read_categories(path: Path) -> list[Category]:
    lines = map(str.strip, read_text(path).strip().splitlines())
    names = [line for line in lines if line != "__ignore__"]  # LabelMe's value -1
    matches = [match for name in names if (match := NUMBERED_LINE.fullmatch(name))]
    is_numbered = len(matches) == len(names) - names.count("")
    pairs = [(int(match[1]), match[2]) for match in matches] if is_numbered else enumerate(names)
    return parse_categories(path, [CategoryEntry(value, name, False) for value, name in pairs])


def _has_ignore_value(directory: Path, names: Sequence[str], index: ClassMapIndex) -> bool:
    """Return whether 255 is void in the masks of one class, as opposed to its foreground."""
    has_1, has_254, has_255 = (index.image_indices[index.values == v] for v in (1, 254, 255))
    if index.values.max() > IGNORE_VALUE:
        return False
    for image_index in np.intersect1d(has_254, has_255)[:1]:
        raise InputError(
            f"{directory / names[image_index]} has the values 254 and 255, as after antialiasing "
            "or JPEG compression; threshold it to 0 and 255"
        )
    return bool(np.isin(has_255, has_1).any())


def _is_background(category: Category) -> bool:
    return has_placeholder_name(category) or category["name"].casefold() in ("background", "ignore")
