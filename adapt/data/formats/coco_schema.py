"""Schemas of COCO JSON files. The decoder skips undeclared fields without allocating them."""

import json
from collections import Counter
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Annotated

import msgspec

from adapt.categories import Category, generate_color, normalize_name
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes

MAX_CLASSES = 10_000
Flag = bool | Annotated[float, msgspec.Meta(ge=0, le=1, multiple_of=1)]  # pandas writes 1.0
Id = Annotated[int, msgspec.Meta(ge=-(2**62), le=2**62)]  # stored in int64 arrays
Box = tuple[float, float, float, float]  # x, y, width and height, in pixels


class CategoryEntry(msgspec.Struct):
    id: Id
    name: str
    isthing: Flag | None = None
    color: list[int] | str | None = None


class ImageEntry(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    height: Id | None = None
    width: Id | None = None


class SegmentEntry(msgspec.Struct, gc=False):
    id: Id
    category_id: Id
    iscrowd: Flag = False
    area: float = -1
    prompt_box: Box | None = None  # from which a model made the mask


class AnnotationEntry(msgspec.Struct, gc=False):
    image_id: int | str
    file_name: str | None = None
    segments_info: list[SegmentEntry] | None = None


class CocoFile(msgspec.Struct):
    annotations: list[AnnotationEntry]
    images: list[ImageEntry] = []
    categories: list[CategoryEntry] = []


def load_json[Schema](path: Path, schema: type[Schema], format_name: str = "COCO") -> Schema:
    """Decode the JSON file `path` as `schema`, or raise `InputError`."""
    data = read_bytes(path)
    try:
        return msgspec.json.decode(
            data.decode(json.detect_encoding(data)), type=schema, strict=False
        )
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not in {format_name} format: {error}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    except RecursionError:
        raise InputError(f"{path} exceeds the limit on JSON nesting depth") from None


def parse_categories(path: Path, entries: list[CategoryEntry]) -> list[Category]:
    """Validate the category `entries` of the file `path`, and generate missing colors."""
    if len(entries) > MAX_CLASSES:
        raise InputError(f"{path} has {len(entries)} categories; the limit is {MAX_CLASSES}")
    check_unique(path, "category id", (entry.id for entry in entries))
    categories = []
    for entry in entries:
        if not (name := normalize_name(entry.name)) or any(c < " " for c in name):
            raise InputError(f"{path}: category {entry.id} has the invalid name {entry.name!r}")
        if entry.isthing is None:
            raise InputError(f"{path}: category {entry.name!r} has no `isthing`")
        color = entry.color
        if not (isinstance(color, list) and len(color) == 3 and all(0 <= v <= 255 for v in color)):
            color = generate_color(entry.id)
        categories.append(
            Category(id=entry.id, name=entry.name, isthing=int(entry.isthing), color=color)
        )
    return categories


def check_unique(path: Path, field_name: str, values: Iterable[Hashable]) -> None:
    """Raise an `InputError` that names `path` and `field_name` if `values` has a duplicate."""
    for value, count in Counter(values).most_common(1):
        if count > 1:
            raise InputError(f"{path} lists {field_name} {value!r} {count} times")
