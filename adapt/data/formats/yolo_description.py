"""A YOLO `data.yaml`: its class names, and the image files of each split."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import yaml

from adapt.data.formats.coco_schema import MAX_CLASSES, Id
from adapt.data.image_search import IMAGE_SUFFIXES, get_absolute_path, list_image_files
from adapt.data.labels.report import LabelReport
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes, read_text
from adapt.utils.yaml_parser import parse_yaml

logger = logging.getLogger(__name__)
# Keys by role, in any letter case. CVAT names a key after its subset, such as `Validation`.
TRAIN_KEYS, VAL_KEYS = ("train", "training"), ("val", "validation", "valid")
SPLIT_KEYS = *TRAIN_KEYS, *VAL_KEYS, "test", "minival"


class _Fields(msgspec.Struct):
    names: list[str] | dict[Id, str] | None = None
    nc: Annotated[int, msgspec.Meta(ge=1, le=MAX_CLASSES)] | None = None
    path: str | None = None
    kpt_shape: list[int] | None = None


@dataclass(frozen=True)
class YOLODescription:
    path: Path
    names: dict[int, str]
    root: str  # the value of `path:`
    splits: dict[str, list[str]]  # image directories, images and lists of images, by key

    def has_val_split(self) -> bool:
        """Return whether there are validation images besides the training images."""
        train_key, val_key = self._find_key(TRAIN_KEYS), self._find_key(VAL_KEYS)
        if not (train_key and val_key) or self.splits[train_key] == self.splits[val_key]:
            return False
        # Roboflow lists `valid/images` even if the export has no such split.
        if not any(self._locate_entry(entry) for entry in self.splits[val_key]):
            entries = ", ".join(self.splits[val_key])
            logger.warning("%s: `%s: %s` does not exist, skipped", self.path, val_key, entries)
            return False
        return True

    def select_split(self, is_validation: bool, report: LabelReport) -> str:
        """Return the key of the training or validation split, or of the only split."""
        train_key, val_key = self._find_key(TRAIN_KEYS), self._find_key(VAL_KEYS)
        if not (key := val_key if is_validation else train_key):
            key, *other_keys = self.splits
            if other_keys:
                raise InputError(
                    f"{self.path} has no `{'val' if is_validation else 'train'}` key, and may mean "
                    f"`{key}` or `{other_keys[0]}`; add that key"
                )
        if is_validation and train_key and self.splits[key] == self.splits[train_key]:
            report.add_note("training splits that are scored, as there is no other", train_key)
        for other_key in self.splits:
            if other_key not in (key, train_key, val_key):
                report.add_note("splits that are not read", other_key)
        return key

    def list_images(self, key: str, report: LabelReport) -> list[Path]:
        """Return the absolute paths of the images of the split `key`."""
        image_paths = []
        for entry in self.splits[key]:
            if not (source := self._locate_entry(entry)):
                raise InputError(f"{self.path} has `{key}: {entry}`, which does not exist")
            if not source.as_posix().endswith(_parse_path(entry).as_posix().lstrip("./")):
                report.add_note("paths that do not exist, replaced", f"{entry} by {source}")
            if source.is_dir():
                image_paths += list_image_files(source)
            elif source.suffix.lower() in IMAGE_SUFFIXES:
                image_paths.append(source)
            else:
                image_paths += _read_image_list(source)
        if not image_paths:
            raise InputError(f"{self.path} has no images in its `{key}` split")
        return [*dict.fromkeys(image_paths)]

    def _find_key(self, aliases: tuple[str, ...]) -> str | None:
        """Return Ultralytics' key `aliases[0]`, or else the only key that is one of `aliases`."""
        if aliases[0] in self.splits:
            return aliases[0]
        keys = [key for key in self.splits if key.casefold() in aliases]
        if len(keys) > 1:
            raise InputError(
                f"{self.path} has both `{keys[0]}` and `{keys[1]}`; rename one to `{aliases[0]}`"
            )
        return keys[0] if keys else None

    def _locate_entry(self, entry: str) -> Path | None:
        directory = get_absolute_path(self.path).parent
        root, location = _parse_path(self.root), _parse_path(entry)
        # Roboflow writes "../train/images" for the directory beside data.yaml. All splits share
        # the decision, since the parent directory may hold another export.
        all_locations = (_parse_path(e) for entries in self.splits.values() for e in entries)
        if location.parts[:1] == ("..",) and any(
            other.parts[:1] == ("..",) and (directory / root).joinpath(*other.parts[1:]).exists()
            for other in all_locations
            if len(other.parts) > 1 and other.parts[1] != ".."
        ):
            return _find_existing(self.path, (directory / root).joinpath(*location.parts[1:]))
        # Ultralytics resolves `path:` from the working directory. CVAT's "." means `directory`.
        roots = [directory / root, root] if root.parts else [directory]
        if found_path := _find_existing(self.path, *(base / location for base in roots)):
            return found_path
        if location.is_relative_to("..") and len(location.parts) > 1 and self.root:
            location = location.relative_to("..")
        # `path:` often names the data set's directory on another machine.
        return _find_existing(self.path, directory / location) or _relocate_path(
            directory, root / location
        )


def load_description(path: Path) -> YOLODescription:
    try:
        contents = parse_yaml(read_bytes(path), keeps_text=True)
        fields = msgspec.convert(contents, _Fields, strict=False)
        splits = {
            key: [value] if isinstance(value, str) else msgspec.convert(value, list[str])
            for key, value in contents.items()
            if value and _is_split(key, value)
        }
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path} is not a YOLO data.yaml: {cause}") from None
    if fields.kpt_shape:
        raise InputError(f"{path} describes keypoints (`kpt_shape`), which are not supported")
    if not (names := fields.names or [f"class_{index}" for index in range(fields.nc or 0)]):
        raise InputError(f"{path} is not a YOLO data.yaml: it has neither `names` nor `nc`")
    if fields.nc not in (None, len(names)):
        raise InputError(f"{path} has `nc: {fields.nc}`, but {len(names)} `names`")
    names_by_id = dict(enumerate(names)) if isinstance(names, list) else names
    return YOLODescription(path, names_by_id, fields.path or "", splits)


def is_yolo_file(path: Path) -> bool:
    """Return whether `path` is a YAML file with `names` or `nc`, as opposed to a config."""
    return path.is_file() and bool(
        re.search(
            rb"(?m)(^|[\r{,])[^\w\n#]{0,16}(names|nc)\W*:", read_bytes(path).replace(b"\0", b"")
        )
    )


def _is_split(key: Any, value: Any) -> bool:
    """Return whether `key` is a conventional split, or a CVAT subset such as `a: a.txt`."""
    return isinstance(key, str) and (key.casefold() in SPLIT_KEYS or value == f"{key}.txt")


def _parse_path(text: str) -> Path:
    return Path(text.replace("\\", "/"))


def _find_existing(source: Path, *candidates: Path) -> Path | None:
    """Return the one of `candidates` that exists. They are readings of a path in `source`."""
    paths = [get_absolute_path(candidate) for candidate in candidates if candidate.exists()]
    if len(paths) > 1 and not paths[0].samefile(paths[1]):
        raise InputError(f"{source} may refer to {paths[0]} or {paths[1]}; use an absolute path")
    return paths[0] if paths else None


def _relocate_path(directory: Path, path: Path) -> Path | None:
    """Return the longest suffix of `path` that exists in `directory`.

    It has at least 2 components, since `images` or a file name alone does not identify a split.
    """
    candidates = (directory.joinpath(*path.parts[i:]) for i in range(len(path.parts) - 1))
    return next(map(get_absolute_path, filter(Path.exists, candidates)), None)


def _read_image_list(path: Path) -> list[Path]:
    """Return the images that the lines of `path` name, relative to it or the working directory."""
    image_paths = []
    for line in filter(None, map(str.strip, read_text(path).splitlines())):
        location = _parse_path(line)
        image_path = (
            _find_existing(path, path.parent / location)
            or _relocate_path(path.parent, location)  # CVAT prefixes each line with "data/"
            or _find_existing(path, location)
        )
        if not image_path or not image_path.is_file():
            raise InputError(f"{path} lists {path.parent / location}, which is not a file")
        image_paths.append(image_path)
    return image_paths
