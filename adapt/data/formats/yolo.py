"""YOLO segmentation data sets: a text file of polygons for each image."""

import os
import re
from pathlib import Path

import numpy as np

from adapt.data.formats.coco_instances import InstanceEntry, InstanceFile
from adapt.data.formats.coco_masks import MAX_NORMALIZED_COORDINATE
from adapt.data.formats.coco_schema import CategoryEntry, ImageEntry
from adapt.data.formats.yolo_description import SPLIT_KEYS, load_description
from adapt.data.image_search import get_absolute_path, list_file_names, list_image_files
from adapt.data.labels.pairing import LabelEntry, UnpairedImage, pair_labels, remove_suffix
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes, read_text
from adapt.utils.image_io import read_image_size

# Matches an empty file, or one that starts with a number and a space. NUL occurs in UTF-16.
_LABEL_CONTENTS = re.compile(rb"[^!-~]*($|[\d.,\0]+[ \t][^!-~]*[-\d.])")


def load_yolo(
    path: Path, image_directory: Path | None, is_validation: bool, report: LabelReport
) -> tuple[InstanceFile, Path]:
    """Return the annotations of the training or validation split, and the root of their images."""
    description = load_description(path)
    if description.splits:
        image_paths = description.list_images(
            description.select_split(is_validation, report), report
        )
        label_directories = {p: _find_label_directory(p) for p in {p.parent for p in image_paths}}
        if image_directory:
            reason = "--images values, ignored since the data.yaml locates its images"
            report.add_note(reason, str(image_directory))
    else:
        image_paths, label_directories = _list_unsplit_images(path, image_directory)
    image_root = Path(os.path.commonpath(label_directories))
    image_names = [image_path.relative_to(image_root).as_posix() for image_path in image_paths]
    label_paths = _pair_files(image_root, image_names, label_directories, report)
    images, annotations = list(map(ImageEntry, range(len(image_names)), image_names)), []
    for image_id, name in enumerate(image_names):
        if label_path := label_paths.get(name):
            annotations += _read_annotations(label_path, image_id, image_root / name)
    if not annotations:
        report.raise_errors()
        raise InputError(f"{path} has no labels in {min(label_directories.values())}")
    categories = [CategoryEntry(class_id, name) for class_id, name in description.names.items()]
    return InstanceFile(images, annotations, categories), image_root


def _list_unsplit_images(
    path: Path, image_directory: Path | None
) -> tuple[list[Path], dict[Path, Path]]:
    """Return the images of a data.yaml without splits, and their directory's label directory."""
    directory = get_absolute_path(image_directory or path.with_name("images"))
    error_prefix = f"{path} has no `train` or `val` key"
    if not directory.is_dir() or not (image_paths := list_image_files(directory)):
        raise InputError(f"{error_prefix}, and {directory} has no images; add it, or pass --images")
    for subdirectory in sorted(directory.iterdir()):
        if subdirectory.name.casefold() in SPLIT_KEYS:
            raise InputError(f"{error_prefix}, but {subdirectory} is a split; add these keys")
    label_directory = _find_label_directory(directory)
    if label_directory == directory and path.with_name("labels").is_dir():
        label_directory = get_absolute_path(path.with_name("labels"))
    return image_paths, {directory: label_directory}


def _find_label_directory(image_directory: Path) -> Path:
    """Return the path with its last `images` replaced by `labels`, if necessary through links."""
    candidates = []
    for directory in (image_directory, image_directory.resolve()):
        prefix, separator, suffix = f"{directory.as_posix()}/".rpartition("/images/")
        candidates.append(Path(f"{prefix}/labels/{suffix}") if separator else directory)
    return next(filter(Path.is_dir, candidates), candidates[0])


def _pair_files(
    image_root: Path,
    image_names: list[str],
    label_directories: dict[Path, Path],
    report: LabelReport,
) -> dict[str, Path]:
    """Return the label file of each image that has one. Other images are negatives."""
    selected_names, labels = set(image_names), {}
    selected_stems = set(map(remove_suffix, image_names))
    other_names = {
        name
        for directory in label_directories
        for name in list_file_names(directory, image_root)
        if name not in selected_names
    }
    for name in sorted(other_names):
        report.add_note("images that the split does not list, skipped", name)
    other_stems = set(map(remove_suffix, other_names)) - selected_stems
    for image_directory, label_directory in sorted(label_directories.items()):
        prefix = image_directory.relative_to(image_root)
        if label_directory.is_dir():
            for name in list_file_names(label_directory, suffixes={".txt"}):
                # A directory that is nested in another comes later, and takes precedence.
                labels[label_directory / name] = remove_suffix((prefix / name).as_posix())
    entries = {}
    for path, stem in labels.items():
        if stem in selected_stems:
            entries[path] = LabelEntry(str(path), [stem])
        elif stem not in other_stems:
            if _LABEL_CONTENTS.match(contents := read_bytes(path)):
                entries[path] = LabelEntry(str(path), [stem], is_optional=not contents.strip())
            else:
                report.add_note("text files that are not labels, skipped", str(path))
    names = pair_labels(
        [*entries.values()], image_root, image_names, report, UnpairedImage.NEGATIVE
    )
    return dict(zip(names, entries, strict=True))


def _read_annotations(path: Path, image_id: int, image_path: Path) -> list[InstanceEntry]:
    image_size = read_image_size(image_path)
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
        points = points * image_size[::-1]
        annotation = InstanceEntry(image_id, int(class_id), f"{path.name}:{line_number}")
        if len(points) == 2:  # the center and the size of a box
            annotation.bbox = [*(points[0] - points[1] / 2).tolist(), *points[1].tolist()]
        else:
            annotation.segmentation = [points.ravel().tolist()]
        annotations.append(annotation)
    return annotations
