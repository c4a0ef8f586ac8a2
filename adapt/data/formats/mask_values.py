"""The meaning of each pixel value in a set of PNG masks."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from adapt.categories import Category, has_placeholder_name, normalize_name
from adapt.data.formats.class_map_index import ClassMapIndex
from adapt.data.formats.coco_schema import CategoryEntry, parse_categories
from adapt.data.formats.mask_classes import ClassList, get_cityscapes_kinds
from adapt.data.formats.mask_pixels import COLOR_FLAG, describe_value, pack_color
from adapt.errors import InputError

UNLABELED, VOID = -1, -2  # in place of a category id
IGNORE_VALUE = 255
VOC_VOID_COLOR = pack_color((224, 224, 192))
INSTANCE_DIVISOR = 1000  # as in Cityscapes, a value from here on is 1000 * class + instance
VOID_NAMES = "ignore", "ignored", "__ignore__", "void"


class ValueMeaning(NamedTuple):
    category_id: int  # or UNLABELED or VOID
    is_instance: bool = False  # the value identifies one object


class ValueTable:
    """Assigns the pixel values of masks to the classes of `class_list`.

    Attributes:
        categories: The classes, as stuff. Values with the same name are one class.
        has_one_class: Whether there is one class, which is the foreground of the masks.
        cityscapes_thing_ids: The classes that have instances by Cityscapes' definition.
    """

    def __init__(self, class_list: ClassList) -> None:
        self.class_list, self.path = class_list, class_list.path
        entries = [
            CategoryEntry(value, name, False, class_list.colors.get(value))
            for value, name in sorted(class_list.names.items())
        ]
        kinds = get_cityscapes_kinds(class_list)
        self.cityscapes_thing_ids = {value for value, kind in kinds.items() if kind == "thing"}
        self.ids_by_value: dict[int, int] = {}
        categories_by_name: dict[str, Category] = {}
        for category in parse_categories(self.path, entries):
            value, name = category["id"], normalize_name(category["name"])
            if name.casefold() in VOID_NAMES or kinds.get(value) == "void":
                self.ids_by_value[value] = VOID
            elif name.casefold() == "background" or has_placeholder_name(category):
                self.ids_by_value[value] = UNLABELED
            else:
                self.ids_by_value[value] = categories_by_name.setdefault(name, category)["id"]
        self.categories = [*categories_by_name.values()]
        self.has_one_class = len(self.categories) == 1 and (
            self.categories[0]["id"] > 0 or len(entries) == 1
        )
        if self.has_one_class and self.categories[0]["id"] == 0:  # the list has only that name
            self.ids_by_value = {0: UNLABELED, 1: 0}
        self._add_colors()

    def interpret_values(self, index: ClassMapIndex, paths: list[Path]) -> dict[int, ValueMeaning]:
        """Return the meaning of each value in `index`, the index of `paths`, that has one."""
        values = np.unique(index.values).tolist()
        unnamed_values = [value for value in values if value not in self.ids_by_value and value]
        is_instance_encoded = not self.has_one_class or all(
            value == IGNORE_VALUE or self.ids_by_value.get(value // INSTANCE_DIVISOR, -1) >= 0
            for value in unnamed_values
        )
        meanings = {0: ValueMeaning(UNLABELED), COLOR_FLAG: ValueMeaning(UNLABELED)}
        for value in unnamed_values:
            class_value = value // INSTANCE_DIVISOR if value < COLOR_FLAG else 0
            if value == IGNORE_VALUE:
                meanings[value] = ValueMeaning(self._interpret_255(index, paths))
            elif value == VOC_VOID_COLOR:
                meanings[value] = ValueMeaning(VOID)
            elif is_instance_encoded and class_value and class_value in self.ids_by_value:
                meanings[value] = ValueMeaning(self.ids_by_value[class_value], is_instance=True)
            elif self.has_one_class and not self.class_list.is_complete:
                meanings[value] = ValueMeaning(self.categories[0]["id"])
        meanings |= {value: ValueMeaning(i) for value, i in self.ids_by_value.items()}
        meanings = {value: meanings[value] for value in values if value in meanings}
        if self.has_one_class and not any(meaning.is_instance for meaning in meanings.values()):
            class_values = [value for value, m in meanings.items() if m.category_id >= 0]
            if (np.bincount(index.image_indices[np.isin(index.values, class_values)]) > 1).any():
                meanings |= {v: meanings[v]._replace(is_instance=True) for v in class_values}
        return meanings

    def describe_unnamed_value(self, value: int) -> str:
        hint = ""
        if value & COLOR_FLAG and not self.class_list.colors:
            hint = "; color masks need a labelmap.txt with lines like `road:128,64,128::`"
        elif self.ids_by_value.get(0, UNLABELED) >= 0 and not value & COLOR_FLAG:
            hint = "; if 0 means no class, add the line `background` at its top"
        return f"the {describe_value(value)}, which has no name in {self.path}{hint}"

    def _add_colors(self) -> None:
        """Add each color as a value, and a gray one also as its gray level if that is free."""
        names, values_by_color = self.class_list.names, dict[int, int]()
        for value, color in self.class_list.colors.items():
            packed_color = pack_color(color)
            if (other_value := values_by_color.setdefault(packed_color, value)) != value:
                raise InputError(
                    f"{self.path} gives {names[other_value]!r} and {names[value]!r} the same "
                    f"{describe_value(packed_color)}, so masks cannot distinguish them"
                )
            category_id = 0 if len(names) == len(self.categories) == 1 else self.ids_by_value[value]
            self.ids_by_value[packed_color] = category_id
            if len(set(color)) == 1:
                self.ids_by_value.setdefault(color[0], category_id)

    def _interpret_255(self, index: ClassMapIndex, paths: list[Path]) -> int:
        """Return VOID, or the one class whose foreground is 255. Raise if it may be either."""
        images_with_255 = index.image_indices[index.values == IGNORE_VALUE]
        name = self.categories[-1]["name"] if self.categories else ""
        if self.has_one_class:
            images_with_1 = index.image_indices[index.values == 1]
            has_many_ids = index.values.max() > IGNORE_VALUE or (IGNORE_VALUE - 1) in index.values
            is_encoded = index.values.max() // INSTANCE_DIVISOR == self.categories[0]["id"] > 0
            if is_encoded and (IGNORE_VALUE - 1) not in index.values:
                return VOID
            if has_many_ids or not len(images_with_1):
                return self.categories[0]["id"]
            if np.isin(images_with_255, images_with_1).any():
                return VOID
        elif not np.isin(index.values, [0, IGNORE_VALUE]).all() or not name:
            return VOID
        raise InputError(
            f"{paths[images_with_255[0]]} has the value 255, which may be the class {name!r} or "
            f"ignored pixels; in {self.path}, start each line with its value, and include "
            f"`255: {name}` or `255: ignore`"
        )
