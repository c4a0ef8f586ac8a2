"""Conversion of COCO instance JSON, as labelling tools export it, to panoptic labels."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any, ClassVar

import msgspec
import numpy as np

from adapt.categories import Category
from adapt.data.formats.coco_masks import MaskEncoder, RLEMask, Segmentation, list_runs
from adapt.data.formats.coco_schema import CategoryEntry, Flag, Id, ImageEntry, check_unique
from adapt.data.labels.file_names import UPLOAD_PREFIX
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, UNLABELED_ID, VOID_ID
from adapt.errors import InputError
from adapt.utils.image_io import IdMap, is_stored_transposed, read_image, run_length_encode

NO_MASK_REASON = "annotations without a polygon or mask, skipped"


class InstanceEntry(msgspec.Struct):
    image_id: int | str
    category_id: Id
    id: int | str | None = None
    segmentation: Segmentation | None = None
    iscrowd: Flag | None = None
    attributes: Any = None
    bbox: Any = None  # x, y, width and height; only read if there is no mask

    @property
    def has_mask(self) -> bool:
        return bool(self.segmentation) and self.segmentation != [[]]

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

    def select_images(self, keep_unannotated: bool) -> list[ImageEntry]:
        """Return the images with a mask, plus those without annotations if `keep_unannotated`."""
        images = []
        for image in self.instance_file.images:
            annotations = self.annotations.get(str(image.id), [])
            if any(a.has_mask for a in annotations) or (keep_unannotated and not annotations):
                images.append(image)
                continue
            self.report.add_note("images without a polygon or mask, skipped", image.file_name)
            for annotation in annotations:
                self._add_note(NO_MASK_REASON, annotation)
        if not any(annotation.has_mask for annotation in self.instance_file.annotations):
            raise InputError(
                f"{self.path} has no polygon or mask; training cannot use bounding boxes alone"
            )
        # With duplicate entries, each would label the objects of the other as background.
        check_unique(self.path, "file_name", (image.file_name for image in images))
        return images

    def rasterize(self, image: ImageEntry, image_path: Path) -> tuple[IdMap, list[dict[str, Any]]]:
        """Return the [H, W] id map of `image` and its segments, some of which may have no pixel.

        The box of an object without a mask is void, so that finding the object is no error.
        """
        annotations = self.annotations.get(str(image.id), [])
        if len(annotations) > MAX_SEGMENTS:
            raise InputError(
                f"{self.path}: {image.file_name} exceeds the limit of {MAX_SEGMENTS} segments"
            )
        height, width, _ = read_image(image_path).shape
        size = height, width
        scale = self._get_polygon_scale(image, image_path, size, annotations)
        encoder, masks = MaskEncoder(size, scale), []
        for annotation in annotations:
            source = f"{self.path}: annotation {annotation.id} of {image.file_name}"
            runs = list_runs(encoder.encode(annotation.segmentation or [], source))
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
            if not annotation.has_mask:
                self._add_note(NO_MASK_REASON, annotation)
            elif not area:
                self._add_note("annotations with zero area, skipped", annotation)
            elif segment_id not in visible_ids:
                self._add_note("fully occluded annotations, skipped", annotation)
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

    def _add_segment(
        self, segments: dict[Hashable, dict[str, Any]], annotation: InstanceEntry
    ) -> int:
        """Return the id of the segment that `annotation` is part of, which is added if new."""
        category_id = annotation.category_id
        is_thing = bool(self.categories[category_id]["isthing"])
        is_crowd = is_thing and annotation.is_crowd
        # The crowds of a class form one segment, since PQ ignores only one per image and class.
        instance_key = self.get_instance_key(annotation) if is_thing and not is_crowd else None
        segment = {"id": len(segments) + 1, "category_id": category_id, "iscrowd": int(is_crowd)}
        return int(segments.setdefault((category_id, instance_key), segment)["id"])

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


def _get_box_slices(bbox: Any, scale: tuple[float, float]) -> tuple[slice, slice]:
    """Return the rows and columns that `bbox` covers, which are empty if it is not a box."""
    try:
        position, size = np.reshape(bbox, (2, 2)).astype(float) * scale
        left, top, right, bottom = (max(0, round(v)) for v in (*position, *(position + size)))
    except (TypeError, ValueError, OverflowError):
        return slice(0), slice(0)
    return slice(top, bottom), slice(left, right)
