"""A directory of LabelMe files: one JSON file of shapes for each image."""

import base64
import io
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
from PIL import Image
from pycocotools import mask as rle

from adapt.categories import normalize_name
from adapt.data.formats.coco_instances import InstanceEntry, InstanceFile
from adapt.data.formats.coco_masks import MaskEncoder, RLEMask, Segmentation
from adapt.data.formats.coco_schema import CategoryEntry, ImageEntry, load_json
from adapt.data.image_search import IMAGE_SUFFIXES, list_image_files
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, UNLABELED_ID
from adapt.errors import InputError
from adapt.utils.image_io import MAX_PIXELS, IdMap

NUM_CIRCLE_POINTS = 64
# LabelMe's reserved labels, as negative category ids, and the id map value of their pixels.
RESERVED_CATEGORY_IDS = {"__ignore__": -1, "_background_": -2}
RESERVED_SEGMENT_IDS = {-1: 0, -2: UNLABELED_ID}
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


def is_labelme_file(path: Path) -> bool:
    """Return whether the JSON file `path` has `shapes`. Invalid JSON raises `InputError`."""
    contents: Any = load_json(path, dict[str, msgspec.Raw] | list[msgspec.Raw], "LabelMe")  # type: ignore[arg-type]
    return "shapes" in contents


def load_labelme(
    directory: Path, paths: Sequence[Path], image_directory: Path | None, report: LabelReport
) -> tuple[InstanceFile, Path]:
    """Return the shapes in the files `paths` under `directory`, and the root of their images."""
    images, annotations = [], []
    category_ids: dict[str, int] = defaultdict(lambda: len(category_ids) + 1)
    # With `image_directory`, a PNG beside a JSON file is more likely a mask than its image.
    local_paths = [] if image_directory else list_image_files(directory)
    sibling_paths = {path.with_suffix(""): path for path in local_paths}
    for image_id, path in enumerate(paths):
        try:
            contents = load_json(path, _LabelMeFile, "LabelMe")
        except InputError:
            if is_labelme_file(path):
                raise
            report.add_note("JSON files without `shapes`, skipped", path.name)
            continue
        stated_path = PureWindowsPath(contents.image_path or "")  # it accepts both separators
        image_path = _find_image(path, stated_path, sibling_paths, report)
        if not image_path and not image_directory:
            has_data = bytes(contents.image_data) != b"null"
            report.add_error(
                f"{path} has the imagePath {contents.image_path!r}, which does not exist"
                f"{', and its imageData is not read' if has_data else ''}; "
                "put the image beside it, or pass its directory as --images"
            )
            continue
        image_name = os.path.abspath(image_path) if image_path else stated_path.name  # noqa: PTH100
        image = ImageEntry(image_id, image_name, contents.image_height, contents.image_width)
        images.append(image)
        for (label, name), shapes in _group_shapes(path, contents.shapes, report).items():
            segmentation = _merge_shapes(shapes, image, f"{path}: {name}")
            category_id = RESERVED_CATEGORY_IDS.get(label) or category_ids[label]
            annotations.append(InstanceEntry(image_id, category_id, name, segmentation))
    if not category_ids:
        cause = f"{directory} has no LabelMe polygon, rectangle, circle or mask of a class"
        raise InputError(report.errors[0] if report.errors else cause)
    image_paths = [Path(image.file_name) for image in images]
    if found_directories := [path.parent for path in image_paths if path.is_absolute()]:
        root = Path(os.path.abspath(directory))  # noqa: PTH100
        if not all(path.is_relative_to(root) for path in found_directories):
            root = Path(os.path.commonpath(found_directories))
        for image, path in zip(images, image_paths, strict=True):
            image.file_name = (path.relative_to(root) if path.is_absolute() else path).as_posix()
        directory = root
    categories = [CategoryEntry(class_id, name) for name, class_id in category_ids.items()]
    return InstanceFile(images, annotations, categories), image_directory or directory


def erase_reserved_segments(
    id_map: IdMap, segments: list[dict[str, Any]]
) -> tuple[IdMap, list[dict[str, Any]]]:
    """Replace the segments of `__ignore__` by void, and those of `_background_` by unlabelled."""
    for segment in segments:
        if (new_id := RESERVED_SEGMENT_IDS.get(segment["category_id"])) is not None:
            id_map[id_map == segment["id"]] = new_id
    return id_map, [s for s in segments if s["category_id"] not in RESERVED_SEGMENT_IDS]


def _find_image(
    path: Path, stated_path: PureWindowsPath, sibling_paths: dict[Path, Path], report: LabelReport
) -> Path | None:
    """Return the image that the file `path` states, else the image with the same stem."""
    for candidate in (path.parent / stated_path.name, path.parent / stated_path.as_posix()):
        if candidate.suffix.lower() in IMAGE_SUFFIXES and candidate.is_file():
            return candidate
    if sibling_path := sibling_paths.get(path.with_suffix("")):
        report.add_note("wrong imagePath values, replaced", f"{path.name} has {sibling_path.name}")
    return sibling_path


def _group_shapes(
    path: Path, shapes: Sequence[_Shape], report: LabelReport
) -> dict[tuple[str, str], list[_Shape]]:
    """Return the shapes of each instance, by its label and its name in messages."""
    if len(shapes) > MAX_SEGMENTS:
        raise InputError(f"{path} exceeds the limit of {MAX_SEGMENTS} shapes")
    groups = defaultdict(list)
    for index, shape in enumerate(shapes):
        name = f"shape {index}" if shape.group_id in (None, "") else f"group {shape.group_id}"
        if not (label := normalize_name(shape.label)) or min(label) < " ":
            raise InputError(f"{path}: shape {index} has the invalid label {shape.label!r}")
        if shape.shape_type not in POLYGON_TYPES + OTHER_TYPES:
            raise InputError(f"{path}: shape {index} has the unknown type {shape.shape_type!r}")
        if shape.mask or _convert_to_polygon(shape):
            groups[label, f"{name} of {path.name}"].append(shape)
        else:
            reason = "points, lines, cuboids and incomplete shapes, skipped"
            report.add_note(reason, f"shape {index} of {path.name}", label)
    return groups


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


def _merge_shapes(shapes: Sequence[_Shape], image: ImageEntry, source: str) -> Segmentation:
    polygons: Any = [_convert_to_polygon(shape) for shape in shapes if not shape.mask]
    if len(polygons) == len(shapes):
        return polygons
    size = image.height or 0, image.width or 0
    if min(size) < 1 or math.prod(size) > MAX_PIXELS:
        raise InputError(f"{source} is a mask, but imageHeight and imageWidth are {size}")
    # The canvas is transposed, since RLE is column-major.
    canvas = Image.fromarray(rle.decode(MaskEncoder(size).encode(polygons, source)).T)
    for shape in (shape for shape in shapes if shape.mask):
        try:
            patch = Image.open(io.BytesIO(base64.b64decode(shape.mask or ""))).convert("L")
            x, y = map(round, (shape.points or [])[0])
            patch = patch.transpose(Image.Transpose.TRANSPOSE)
            canvas.paste(1, (y, x), patch.point([0] + [255] * 255))
        except (OSError, ValueError, IndexError, OverflowError, Image.DecompressionBombError) as e:
            raise InputError(f"{source} has an invalid `mask` or `points`: {e}") from None
    return RLEMask(size, rle.encode(np.asarray(canvas).T)["counts"].decode())
