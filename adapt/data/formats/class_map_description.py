"""The YAML file that describes a user's directories of images and class maps."""

from itertools import count
from pathlib import Path
from typing import Annotated

import msgspec
import yaml

from adapt.categories import Category, normalize_name
from adapt.data.formats.class_maps import MAX_VALUE, ClassMapDataset, load_class_maps
from adapt.data.formats.coco_schema import CategoryEntry, parse_categories
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes
from adapt.utils.yaml_parser import parse_yaml

DESCRIPTION_SUFFIXES = ".yaml", ".yml"
PixelValue = Annotated[int, msgspec.Meta(ge=0, le=MAX_VALUE)]


class _Description(msgspec.Struct, forbid_unknown_fields=True):
    """The keys of the file, which datasets/README.md documents."""

    images: str
    class_maps: str
    classes: list[str] | dict[PixelValue, str]
    ignore_value: PixelValue | list[PixelValue] = 255
    background: str | None = None


def is_description_file(path: Path) -> bool:
    """Return whether `path` is a YAML file with a key of a description, as opposed to a config."""
    if path.suffix.lower() not in DESCRIPTION_SUFFIXES or not path.is_file():
        return False
    try:
        contents = parse_yaml(read_bytes(path))
    except yaml.YAMLError:
        return False
    return isinstance(contents, dict) and any(k in contents for k in _Description.__struct_fields__)


def load_described_dataset(path: Path, image_root: Path | None = None) -> ClassMapDataset:
    """Load the data set that `path` describes. `image_root` replaces its `images` directory."""
    try:
        contents = parse_yaml(read_bytes(path), keeps_text=True)
        description = msgspec.convert(contents, _Description, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not a valid class-map description: {cause}") from None
    ignore_value = description.ignore_value
    ignore_values = ignore_value if isinstance(ignore_value, list) else [ignore_value]
    category_by_value = _build_categories(path, description.classes, ignore_values)
    background_id = None
    if description.background:
        ids_by_name = {category["name"]: category["id"] for category in category_by_value.values()}
        if (background_id := ids_by_name.get(normalize_name(description.background))) is None:
            raise InputError(f"{path}: `background` {description.background!r} is not in `classes`")
    return load_class_maps(
        path,
        image_root or path.parent / Path(description.images).expanduser(),
        path.parent / Path(description.class_maps).expanduser(),
        category_by_value,
        ignore_values,
        background_id,
    )


def _build_categories(
    path: Path, classes: list[str] | dict[int, str], ignore_values: list[int]
) -> dict[int, Category]:
    """Return the class of each pixel value. A class's id is the lowest value with its name."""
    if isinstance(classes, list):
        values = (value for value in count() if value not in ignore_values)
        classes = dict(zip(values, classes, strict=False))
    if not classes:
        raise InputError(f"{path} lists no classes")
    entries = [CategoryEntry(value, name, isthing=False) for value, name in sorted(classes.items())]
    category_by_name: dict[str, Category] = {}
    category_by_value = {}
    for category in parse_categories(path, entries):
        value, name = category["id"], category["name"]
        if value in ignore_values:
            raise InputError(f"{path}: {value} is both the class {name!r} and an `ignore_value`")
        category_by_value[value] = category_by_name.setdefault(name, category)
    return category_by_value
