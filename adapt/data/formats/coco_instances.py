"""Conversion of COCO instance JSON, as labelling tools export it, to panoptic labels."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from adapt.categories import Category
from adapt.data.formats.coco_masks import (
    MAX_NORMALIZED_COORDINATE,
    MaskEncoder,
    RLEMask,
    Segmentation,
    encode_patch,
    list_runs,
)
from adapt.data.formats.coco_schema import Box, CategoryEntry, Flag, Id, ImageEntry, check_unique
from adapt.data.labels.file_names import UPLOAD_PREFIX
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, UNLABELED_ID, VOID_ID
from adapt.errors import InputError
from adapt.utils.image_io import (
    IdMap,
    is_stored_transposed,
    read_image,
    read_image_size,
    run_length_encode,
)

NO_MASK_REASON = "annotations without a polygon or mask, skipped"


class InstanceEntry(msgspec.Struct):
    image_id: int | str
    category_id: Id
    id: int | str | None = None
    segmentation: Segmentation | None = None
    iscrowd: Flag | None = None
    attributes: Any = None
    bbox: Any = None  # x, y, width and height; only read if there is no mask
    prompt_box: Box | None = None  # from which a model made the mask

    @property
    def has_mask(self) -> bool:
        return bool(self.segmentation) and self.segmentation != [[]]

    @property
    def needs_mask(self) -> bool:
        return not self.has_mask and _parse_box(self.bbox) is not None

    @property
    def is_crowd(self) -> bool:
        # Only CVAT writes `attributes`, and it sets `iscrowd` on every mask from its brush tool.
        return bool(self.iscrowd) and self.attributes is None


class InstanceFile(msgspec.Struct):
    images: list[ImageEntry]
    annotations: list[InstanceEntry]
    categories: list[CategoryEntry]
    info: Any = None

    @property
    def has_negatives(self) -> bool:
        """Return whether images without annotations are known to have no objects.

        Roboflow defines them so. Other tools also export the images that are not labelled yet.
        """
        if isinstance(self.info, dict) and self.info.get("has_negatives") is True:  # our own files
            return True
        return "roboflow" in str(self.info).casefold()


class InstanceConverter:
    """Rasterizes the annotations of an instance file, and records skipped items in `report`."""

    reserved_segment_ids: ClassVar[Mapping[int, int]] = {}  # by the id of a label that is no class

    def __init__(
        self, instance_file: InstanceFile, categories: Sequence[Category], report: LabelReport
    ) -> None:
        self.instance_file, self.report, self.path = instance_file, report, report.path
        self.categories: Mapping[int, Category] = {c["id"]: c for c in categories}
        # Image ids are compared as strings, since exporters mix 1 and "1".
        check_unique(self.path, "image id", (str(image.id) for image in instance_file.images))
        self.stated_names = {str(image.id): image.file_name for image in instance_file.images}
        category_ids = {*self.categories, *self.reserved_segment_ids}
        self.annotations: dict[str, list[InstanceEntry]] = defaultdict(list)
        self.box_masks: dict[int, RLEMask] = {}  # by the `id()` of their annotation
        for index, annotation in enumerate(instance_file.annotations):
            if annotation.id is None:
                annotation.id = f"at index {index}"
            if (
                str(annotation.image_id) in self.stated_names
                and annotation.category_id in category_ids
            ):
                self.annotations[str(annotation.image_id)].append(annotation)
            else:
                report.add_error(
                    f"{self.path}: annotation {annotation.id} has an unlisted image or category: "
                    f"image_id {annotation.image_id!r}, category_id {annotation.category_id}"
                )

    def select_images(self, keep_unannotated: bool, keep_boxes: bool = False) -> list[ImageEntry]:
        """Return the images with a mask, or with a box if `keep_boxes`.

        With `keep_unannotated`, those without annotations are included.
        """

        def is_usable(annotation: InstanceEntry) -> bool:
            return annotation.has_mask or (keep_boxes and annotation.needs_mask)

        images = []
        for image in self.instance_file.images:
            annotations = self.annotations.get(str(image.id), [])
            if any(map(is_usable, annotations)) or (keep_unannotated and not annotations):
                images.append(image)
                continue
            self.report.add_note("images without a polygon or mask, skipped", image.file_name)
            for annotation in annotations:
                self._add_note(NO_MASK_REASON, annotation)
        if not any(map(is_usable, self.instance_file.annotations)):
            cause = "and no box" if keep_boxes else "and bounding boxes alone are ignored"
            raise InputError(f"{self.path} has no polygon or mask, {cause}")
        # With duplicate entries, each would label the objects of the other as background.
        check_unique(self.path, "file_name", (image.file_name for image in images))
        return images

    def has_boxes(self, image: ImageEntry) -> bool:
        return any(a.needs_mask for a in self.annotations.get(str(image.id), []))

    def add_box_masks(
        self,
        image: ImageEntry,
        image_path: Path,
        segment_boxes: Callable[[Path, Sequence[Box]], list[RLEMask]],
    ) -> None:
        """Give a mask to each annotation of `image` that has only a box. A crowd fills its box."""
        annotations, size = self._get_annotations(image), read_image_size(image_path)
        scale = self._get_polygon_scale(image, image_path, size, annotations)
        prompts = []
        for annotation in annotations:
            if not annotation.needs_mask or (corners := _parse_box(annotation.bbox)) is None:
                continue
            if corners.max() <= MAX_NORMALIZED_COORDINATE < min(size) and corners.min() >= 0:
                raise InputError(
                    f"{self.path}: annotation {annotation.id} has the box {annotation.bbox}, which "
                    "is normalized and not in pixels; multiply it by the image's width and height"
                )
            start, end = (corners * scale).clip(0, size[::-1]).round(2)
            if annotation.is_crowd:
                left, top, right, bottom = map(round, (*start, *end))
                patch = np.ones((bottom - top, right - left), bool)
                self.box_masks[id(annotation)] = encode_patch(patch, top, left, size)
            elif (end > start).all():
                annotation.prompt_box = (*start.tolist(), *(end - start).round(2).tolist())
                prompts.append((annotation, annotation.prompt_box))
        masks = segment_boxes(image_path, [box for _, box in prompts])
        for (annotation, _), mask in zip(prompts, masks, strict=True):
            self.box_masks[id(annotation)] = mask

    def rasterize(self, image: ImageEntry, image_path: Path) -> tuple[IdMap, list[dict[str, Any]]]:
        """Return the [H, W] id map of `image` and its segments, some of which may have no pixel.

        The box of an object without a mask is void, so that finding the object is no error.
        """
        annotations = self._get_annotations(image)
        height, width, _ = read_image(image_path).shape
        size = height, width
        scale = self._get_polygon_scale(image, image_path, size, annotations)
        encoder, masks = MaskEncoder(size, scale), []
        for annotation in annotations:
            source = f"{self.path}: annotation {annotation.id} of {image.file_name}"
            segmentation = self.box_masks.get(id(annotation)) or annotation.segmentation or []
            runs = list_runs(encoder.encode(segmentation, source))
            masks.append((annotation, runs, int(np.diff(runs).sum())))
        masks.sort(key=lambda mask: self.get_draw_rank(mask[0], mask[2]))

        id_map = np.full(size, UNLABELED_ID, np.int32, order="F")
        pixels = id_map.ravel("F")  # a view in the order of RLE, so a mask costs only its own runs
        segments: dict[Hashable, dict[str, Any]] = {}
        segment_ids = []
        for annotation, runs, area in masks:
            segment_id = self.reserved_segment_ids.get(annotation.category_id)
            if segment_id is None:
                segment_id = self._add_segment(segments, annotation)
            segment_ids.append(segment_id)
            for start, end in runs.tolist():
                pixels[start:end] = segment_id
            if not area:
                id_map[_get_box_slices(annotation.bbox, scale)] = VOID_ID
        id_map = id_map.copy("C")
        visible_ids = set(id_map.ravel()[run_length_encode(id_map)[0]].tolist())
        for (annotation, _, area), segment_id in zip(masks, segment_ids, strict=True):
            if not annotation.has_mask and id(annotation) not in self.box_masks:
                self._add_note(NO_MASK_REASON, annotation)
            elif not area and annotation.prompt_box:
                self._add_note("boxes in which SAM found no object, ignored", annotation)
            elif not area:
                self._add_note("annotations with zero area, skipped", annotation)
            elif segment_id not in visible_ids:
                self._add_note("fully occluded annotations, skipped", annotation)
            elif annotation.prompt_box:
                self._add_note("model-labelled masks, made from boxes", annotation)
        return id_map, [*segments.values()]

    def get_draw_rank(self, annotation: InstanceEntry, area: int) -> tuple[int, ...]:
        """Order from the bottom: stuff, boxes without a mask, crowds, things by decreasing area."""
        if not area:
            return (1,)
        if not self.categories[annotation.category_id]["isthing"]:
            return 0, -area
        return 2 if annotation.is_crowd else 3, -area

    def get_instance_key(self, annotation: InstanceEntry) -> Hashable:
        """Return a key that is equal for the annotations of a class that form one object."""
        return id(annotation)

    def _get_annotations(self, image: ImageEntry) -> list[InstanceEntry]:
        annotations = self.annotations.get(str(image.id), [])
        if len(annotations) > MAX_SEGMENTS:
            raise InputError(
                f"{self.path}: {image.file_name} exceeds the limit of {MAX_SEGMENTS} segments"
            )
        return annotations

    def _add_segment(
        self, segments: dict[Hashable, dict[str, Any]], annotation: InstanceEntry
    ) -> int:
        """Return the id of the segment that `annotation` is part of, which is added if new."""
        category_id = annotation.category_id
        is_thing = bool(self.categories[category_id]["isthing"])
        is_crowd = is_thing and annotation.is_crowd
        # The crowds of a class form one segment, since PQ ignores only one per image and class.
        instance_key = self.get_instance_key(annotation) if is_thing and not is_crowd else None
        segment = segments.setdefault(
            (category_id, instance_key),
            {"id": len(segments) + 1, "category_id": category_id, "iscrowd": int(is_crowd)},
        )
        if box := annotation.prompt_box:  # a group has the box around all of its boxes
            corners = np.reshape([box, segment.get("prompt_box", box)], (2, 2, 2)).cumsum(axis=1)
            start, end = corners[:, 0].min(axis=0), corners[:, 1].max(axis=0)
            segment["prompt_box"] = [*start.tolist(), *(end - start).round(2).tolist()]
        return int(segment["id"])

    def _get_polygon_scale(
        self,
        image: ImageEntry,
        image_path: Path,
        size: tuple[int, int],
        annotations: Sequence[InstanceEntry],
    ) -> tuple[float, float]:
        """Return the x and y scale from JSON coordinates to those of the EXIF-oriented image."""
        height, width = size
        json_size = image.height or height, image.width or width
        if json_size == size or not annotations:
            return 1, 1
        # Label Studio applies the EXIF orientation, but scales the relative coordinates by the
        # stored width and height. Other tools may ignore it, which would require a rotation.
        is_label_studio = "Label Studio" in str(self.instance_file.info) or UPLOAD_PREFIX.match(
            PureWindowsPath(self.stated_names[str(image.id)]).name
        )
        if (
            is_label_studio
            and json_size == (width, height)
            and is_stored_transposed(image_path)
            and not any(isinstance(a.segmentation, RLEMask) for a in annotations)
        ):
            return width / height, height / width
        raise InputError(
            f"{self.path} has {image.file_name} as {image.width} x {image.height}, but "
            f"{image_path} is {width} x {height} after EXIF rotation; it was resized or rotated "
            "after labelling, or the labelling tool ignored its EXIF orientation"
        )

    def _add_note(self, reason: str, annotation: InstanceEntry) -> None:
        if category := self.categories.get(annotation.category_id):
            self.report.add_note(reason, f"annotation {annotation.id}", category["name"])


def _parse_box(bbox: Any) -> NDArray[np.float64] | None:
    """Return the top left and bottom right corners [2, 2] of `bbox`, or None if it has no area."""
    try:
        corners = np.reshape(bbox, (2, 2)).astype(float).cumsum(axis=0)
    except (TypeError, ValueError, OverflowError):
        return None
    return corners if np.isfinite(corners).all() and (corners[1] > corners[0]).all() else None


def _get_box_slices(bbox: Any, scale: tuple[float, float]) -> tuple[slice, slice]:
    """Return the rows and columns that `bbox` covers, which are empty if it is not a box."""
    if (corners := _parse_box(bbox)) is None:
        return slice(0), slice(0)
    left, top, right, bottom = (max(0, round(value)) for value in (corners * scale).flat)
    return slice(top, bottom), slice(left, right)
