"""A directory of LabelMe files: one JSON file of shapes for each image."""

import base64
import io
import math
import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from adapt.categories import normalize_name
from adapt.data.formats.coco_instances import InstanceConverter, InstanceEntry, InstanceFile
from adapt.data.formats.coco_masks import RLEMask, encode_patch
from adapt.data.formats.coco_schema import CategoryEntry, ImageEntry, load_json
from adapt.data.image_search import IMAGE_SUFFIXES, get_absolute_path, list_file_names
from adapt.data.labels.pairing import LabelEntry, pair_labels, remove_suffix
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, UNLABELED_ID, VOID_ID
from adapt.errors import InputError
from adapt.utils.image_io import MAX_PIXELS

NUM_CIRCLE_POINTS = 64
# LabelMe's reserved labels, as negative category ids, and the id map value of their pixels.
RESERVED_CATEGORY_IDS = {"__ignore__": -1, "_background_": -2}
RESERVED_SEGMENT_IDS = {-1: VOID_ID, -2: UNLABELED_ID}
# X-AnyLabeling has the last two, and saves a rectangle as 4 points. Old files have no type.
POLYGON_TYPES = None, "polygon", "rectangle", "oriented_rectangle", "rotation", "quadrilateral"
OTHER_TYPES = "circle", "mask", "point", "points", "line", "linestrip", "cuboid"


class _Shape(msgspec.Struct):
    label: str
    points: list[tuple[float, float]] | None
    shape_type: str | None = None
    group_id: int | str | None = None
    mask: str | None = None  # a base64 PNG that covers the box of `points`


class _LabelMeFile(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: msgspec.Raw = msgspec.Raw(b"null")
    image_height: int | None = None
    image_width: int | None = None


class LabelMeConverter(InstanceConverter):
    """Draws shapes in file order, as LabelMe does. An annotation's `attributes` is its group."""

    reserved_segment_ids = RESERVED_SEGMENT_IDS

    def get_draw_rank(self, annotation: InstanceEntry, area: int) -> tuple[int, ...]:
        return ()

    def get_instance_key(self, annotation: InstanceEntry) -> Hashable:
        return annotation.attributes


def is_labelme_file(path: Path) -> bool:
    """Return whether the JSON file `path` has `shapes`. Invalid JSON raises `InputError`."""
    contents: Any = load_json(path, dict[str, msgspec.Raw] | list[msgspec.Raw], "LabelMe")  # type: ignore[arg-type]
    return "shapes" in contents


def load_labelme(
    directory: Path,
    paths: Sequence[Path],
    image_directory: Path | None,
    report: LabelReport,
    rectangles_are_boxes: bool = False,
) -> tuple[InstanceFile, Path]:
    """Return the shapes in the files `paths` under `directory`, and the root of their images."""
    files = {}
    for path in paths:
        try:
            files[path] = load_json(path, _LabelMeFile, "LabelMe")
        except InputError:
            if is_labelme_file(path):
                raise
            report.add_note("JSON files without `shapes`, skipped", path.name)
        else:  # its first bytes suffice, and the whole value would keep the file in memory
            files[path].image_data = msgspec.Raw(bytes(files[path].image_data)[:4])
    image_root, image_names = _pair_files(directory, files, image_directory, report)
    images, annotations = [], []
    category_ids: dict[str, int] = defaultdict(lambda: len(category_ids) + 1)
    for image_id, (path, contents) in enumerate(files.items()):
        image = ImageEntry(
            image_id, image_names[image_id], contents.image_height, contents.image_width
        )
        shapes = _select_shapes(path, contents.shapes, report)
        if contents.shapes and not shapes:  # its objects have no mask, so it is no negative
            report.add_note("images without a polygon or mask, skipped", path.name)
        elif image.file_name:
            images.append(image)
            for index, shape in shapes.items():
                name = f"shape {index} of {path.name}"
                segmentation: Any = (
                    _decode_mask(shape, image, f"{path}: shape {index}")
                    if shape.mask
                    else [_convert_to_polygon(shape)]
                )
                label = normalize_name(shape.label)
                category_id = RESERVED_CATEGORY_IDS.get(label) or category_ids[label]
                group = name if shape.group_id in (None, "") else str(shape.group_id)
                entry = InstanceEntry(image_id, category_id, name, segmentation, attributes=group)
                if rectangles_are_boxes and shape.shape_type == "rectangle" and category_id > 0:
                    entry.segmentation, entry.bbox = None, _get_bounding_box(shape)
                annotations.append(entry)
    if not category_ids:
        report.raise_errors()
        raise InputError(
            f"{directory} has no LabelMe polygon, rectangle, circle or mask of a class"
        )
    categories = [CategoryEntry(class_id, name) for name, class_id in category_ids.items()]
    return InstanceFile(images, annotations, categories), image_root


def _pair_files(
    directory: Path,
    files: dict[Path, _LabelMeFile],
    image_directory: Path | None,
    report: LabelReport,
) -> tuple[Path, list[str]]:
    """Return the root of the images, and the relative path of each file's image or ""."""
    # `PureWindowsPath` accepts both separators.
    stated_paths = {path: PureWindowsPath(file.image_path or "") for path, file in files.items()}
    found_paths = {path: _find_stated_image(path, stated_paths[path]) for path in files}
    root = label_root = get_absolute_path(image_directory or directory)
    image_directories = [root]
    if not image_directory:
        parents = {
            found_path.parent if found_path else _find_stated_directory(path, stated_paths[path])
            for path, found_path in found_paths.items()
        }
        image_directories += sorted(p for p in parents if not p.is_relative_to(label_root))
        root = Path(os.path.commonpath(image_directories))
    labels = []
    for path, found_path in found_paths.items():
        own_name = (label_root / path.relative_to(directory)).relative_to(root)
        stems, stated_path, stated_name = [own_name.as_posix()], stated_paths[path], ""
        if found_path and found_path.is_relative_to(root):
            stated_name = found_path.relative_to(root).as_posix()
        elif image_directory:
            stated_name = (own_name.parent / stated_path.name).as_posix() * bool(stated_path.name)
        else:
            stated_directory = _find_stated_directory(path, stated_path)
            stems.append((stated_directory.relative_to(root) / path.name).as_posix())
        source = str(path)
        if not stated_name:
            has_data = bytes(files[path].image_data) != b"null"
            source += (
                f" (imagePath {files[path].image_path!r}{'; imageData is not read' * has_data})"
            )
        labels.append(LabelEntry(source, [*map(remove_suffix, stems)], stated_name))
    all_names = {name for d in image_directories for name in list_file_names(d, root)}
    image_names = pair_labels(labels, root, sorted(all_names), report)
    for path, name in zip(files, image_names, strict=True):
        if name and PureWindowsPath(name).name != stated_paths[path].name:
            report.add_note("wrong imagePath values, replaced", f"{path.name} has {name}")
    return root, image_names


def _find_stated_image(path: Path, stated_path: PureWindowsPath) -> Path | None:
    """Return the image at `stated_path`, relative to `path`, or else its name beside `path`."""
    for candidate in (path.parent / stated_path.as_posix(), path.parent / stated_path.name):
        if candidate.suffix.lower() in IMAGE_SUFFIXES and candidate.is_file():
            return get_absolute_path(candidate)
    return None


def _find_stated_directory(path: Path, stated_path: PureWindowsPath) -> Path:
    """Return the directory of a relative `stated_path` if it exists, or else that of `path`."""
    directory = path.parent / stated_path.parent.as_posix()
    is_usable = not stated_path.anchor and directory.is_dir()
    return get_absolute_path(directory if is_usable else path.parent)


def _select_shapes(path: Path, shapes: Sequence[_Shape], report: LabelReport) -> dict[int, _Shape]:
    """Return the shapes that have an area, by their index."""
    if len(shapes) > MAX_SEGMENTS:
        raise InputError(f"{path} exceeds the limit of {MAX_SEGMENTS} shapes")
    selected_shapes = {}
    for index, shape in enumerate(shapes):
        if not (label := normalize_name(shape.label)) or min(label) < " ":
            raise InputError(f"{path}: shape {index} has the invalid label {shape.label!r}")
        if shape.shape_type not in POLYGON_TYPES + OTHER_TYPES:
            raise InputError(f"{path}: shape {index} has the unknown type {shape.shape_type!r}")
        if shape.mask or _convert_to_polygon(shape):
            selected_shapes[index] = shape
        else:
            reason = "points, lines, cuboids and incomplete shapes, skipped"
            report.add_note(reason, f"shape {index} of {path.name}", label)
    return selected_shapes


def _convert_to_polygon(shape: _Shape) -> list[float]:
    """Return the outline of `shape` as x, y, x, y..., or an empty list if it has no area."""
    points: Any = shape.points or []
    if shape.shape_type == "rectangle" and len(points) == 2:
        (x0, y0), (x1, y1) = points
        points = (x0, y0), (x1, y0), (x1, y1), (x0, y1)
    elif shape.shape_type == "circle" and len(points) == 2:
        angles = np.linspace(0, 2 * np.pi, NUM_CIRCLE_POINTS, endpoint=False)
        points = points[0] + math.dist(*points) * np.stack([np.cos(angles), np.sin(angles)], 1)
    elif shape.shape_type not in POLYGON_TYPES or len(points) < 3:
        return []
    return np.ravel(points).tolist()


def _get_bounding_box(shape: _Shape) -> list[float]:
    """Return the x, y, width and height of the points of `shape`."""
    points = np.array(shape.points)
    return [*points.min(axis=0).tolist(), *np.ptp(points, axis=0).tolist()]


def _decode_mask(shape: _Shape, image: ImageEntry, source: str) -> RLEMask:
    size = image.height or 0, image.width or 0
    if min(size) < 1 or math.prod(size) > MAX_PIXELS:
        raise InputError(f"{source} is a mask, but imageHeight and imageWidth are {size}")
    try:
        patch = Image.open(io.BytesIO(base64.b64decode(shape.mask or ""))).convert("L")
        left, top = map(round, (shape.points or [])[0])
        return encode_patch(np.asarray(patch) > 0, top, left, size)
    except (OSError, ValueError, IndexError, OverflowError, Image.DecompressionBombError) as error:
        raise InputError(f"{source} has an invalid `mask` or `points`: {error}") from None
