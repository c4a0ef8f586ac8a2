"""YOLO segmentation data sets: a `data.yaml`, and a text file of polygons for each image."""

import logging
import os
import re
from pathlib import Path, PureWindowsPath

import msgspec
import numpy as np
import yaml

from adapt.data.formats.coco_instances import InstanceEntry, InstanceFile
from adapt.data.formats.coco_masks import MAX_NORMALIZED_COORDINATE
from adapt.data.formats.coco_schema import CategoryEntry, Id, ImageEntry
from adapt.data.image_search import list_image_files
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes, read_text
from adapt.utils.image_io import read_image_size
from adapt.utils.yaml_parser import parse_yaml

logger = logging.getLogger(__name__)
SplitPaths = str | list[str] | None  # image directories, or text files that list images


class YOLODescription(msgspec.Struct):
    names: list[str | int] | dict[Id, str | int]
    nc: int | None = None
    path: str | None = None
    train: SplitPaths = None
    val: SplitPaths = None
    kpt_shape: list[int] | None = None


def load_description(path: Path) -> YOLODescription:
    try:
        description = msgspec.convert(parse_yaml(read_bytes(path)), YOLODescription, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not a YOLO data.yaml: {cause}") from None
    if description.kpt_shape:
        raise InputError(f"{path} describes keypoints (`kpt_shape`), which are not supported")
    if description.nc not in (None, name_count := len(description.names)):
        raise InputError(f"{path} has `nc: {description.nc}`, but {name_count} `names`")
    return description


def is_yolo_file(path: Path) -> bool:
    """Return whether `path` is a YAML file with `names` or `nc`, as opposed to a config."""
    return path.is_file() and bool(
        re.search(
            rb"(?m)(^|[\r{,])[^\w\n#]{0,16}(names|nc)\W*:", read_bytes(path).replace(b"\0", b"")
        )
    )


def has_val_split(path: Path) -> bool:
    description = load_description(path)
    if not description.val or description.val == description.train or not description.train:
        return False
    # Roboflow lists `valid/images` even if the export has no such split.
    if not any(_find_split(path, description, entry) for entry in _to_list(description.val)):
        logger.warning("%s: the `val` split %s does not exist, skipped", path, description.val)
        return False
    return True


def load_yolo(path: Path, is_validation: bool, report: LabelReport) -> tuple[InstanceFile, Path]:
    """Return the annotations of the `train` or `val` split, and the root of their images."""
    description = load_description(path)
    split = "val" if description.val and (is_validation or not description.train) else "train"
    image_paths = []
    for entry in _to_list(getattr(description, split)):
        if not (source := _find_split(path, description, entry)):
            raise InputError(f"{path} has `{split}: {entry}`, which does not exist")
        if not source.as_posix().endswith(PureWindowsPath(entry).as_posix().lstrip("./")):
            report.add_note("paths that do not exist, replaced", f"{entry} by {source}")
        image_paths += _list_images(source)
    if not image_paths:
        raise InputError(f"{path} has no images in its `{split}` split")
    names = description.names
    names_by_id = dict(enumerate(names)) if isinstance(names, list) else names
    image_root = Path(os.path.commonpath([image_path.parent for image_path in image_paths]))
    images, annotations = [], []
    for image_id, image_path in enumerate(dict.fromkeys(image_paths)):
        images.append(ImageEntry(image_id, image_path.relative_to(image_root).as_posix()))
        label_path = _get_label_path(image_path)
        if label_path.is_file() or (label_path := label_path.with_suffix(".TXT")).is_file():
            annotations += _read_annotations(label_path, image_id, read_image_size(image_path))
    if not annotations:
        example_path = _get_label_path(image_paths[0])
        raise InputError(f"{path} has no labels for its `{split}` split, such as {example_path}")
    categories = [CategoryEntry(class_id, str(name)) for class_id, name in names_by_id.items()]
    return InstanceFile(images, annotations, categories), image_root


def _to_list(entries: SplitPaths) -> list[str]:
    return [entries] if isinstance(entries, str) else entries or []


def _find_split(path: Path, description: YOLODescription, entry: str) -> Path | None:
    """Return the directory or list file of a split's `entry`, relative to `path:` or `path`."""
    directory = path.absolute().parent
    root, location = (Path(text.replace("\\", "/")) for text in (description.path or "", entry))
    # `root` is often a path on another machine, and Roboflow writes a spurious "../".
    candidates = [
        directory / root / location,
        directory / location.as_posix().removeprefix("../"),
        directory / location,
    ]
    return next(filter(Path.exists, candidates), None) or _relocate_path(directory, root / location)


def _relocate_path(directory: Path, path: Path) -> Path | None:
    """Return the longest suffix of `path` that exists in `directory`.

    It has at least 2 components, since `images` or a file name alone does not identify a split.
    """
    candidates = (directory.joinpath(*path.parts[i:]) for i in range(len(path.parts) - 1))
    return next(filter(Path.exists, candidates), None)


def _list_images(source: Path) -> list[Path]:
    if source.is_dir():
        image_paths = list_image_files(source)
    else:
        lines = filter(None, map(str.strip, read_text(source).replace("\\", "/").splitlines()))
        image_paths = [_relocate_path(source.parent, Path(s)) or source.parent / s for s in lines]
        if missing_path := next((p for p in image_paths if not p.is_file()), None):
            raise InputError(f"{source} lists {missing_path}, which is not a file")
    return [Path(os.path.normpath(image_path)) for image_path in image_paths]


def _get_label_path(image_path: Path) -> Path:
    """Return the path with its last `images` directory replaced by `labels`."""
    prefix, separator, suffix = image_path.as_posix().rpartition("/images/")
    return Path(f"{prefix}/labels/{suffix}" if separator else suffix).with_suffix(".txt")


def _read_annotations(
    path: Path, image_id: int, image_size: tuple[int, int]
) -> list[InstanceEntry]:
    annotations: list[InstanceEntry] = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        if not line.strip():
            continue
        if len(annotations) == MAX_SEGMENTS:
            raise InputError(f"{path} exceeds the limit of {MAX_SEGMENTS} segments")
        source = f"{path}, line {line_number}"
        try:
            class_id, *coordinates = map(float, line.replace(",", ".").split())  # decimal commas
        except ValueError:
            raise InputError(
                f"{source} is not a list of numbers separated by spaces: {line[:40]!r}"
            ) from None
        if not class_id.is_integer() or len(coordinates) % 2 or len(coordinates) < 4:
            raise InputError(f"{source} must be a class index followed by pairs of x and y")
        points = np.reshape(coordinates, (-1, 2))
        is_in_range = (points >= 1 - MAX_NORMALIZED_COORDINATE) & (
            points <= MAX_NORMALIZED_COORDINATE
        )
        for value in points[~is_in_range][:1]:
            raise InputError(f"{source} has the coordinate {value:g}; YOLO's range is 0 to 1")
        polygon = (points * image_size[::-1]).ravel().tolist()
        is_box = len(coordinates) == 4
        annotation_id = f"{path.name}:{line_number}"
        annotations.append(
            InstanceEntry(image_id, int(class_id), annotation_id, None if is_box else [polygon])
        )
    return annotations
