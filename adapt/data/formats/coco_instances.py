"""Conversion of COCO instance JSON, as labelling tools export it, to panoptic labels."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as rle

from adapt.categories import Category
from adapt.data.formats.coco_masks import MaskEncoder, RLEMask, Segmentation
from adapt.data.formats.coco_schema import CategoryEntry, Flag, Id, ImageEntry, check_unique
from adapt.data.labels.file_names import UPLOAD_PREFIX
from adapt.data.labels.report import LabelReport
from adapt.data.segments import MAX_SEGMENTS, UNLABELED_ID
from adapt.errors import InputError
from adapt.utils.image_io import IdMap, is_stored_transposed, read_image, run_length_encode


class InstanceEntry(msgspec.Struct):
    image_id: int | str
    category_id: Id
    id: int | str | None = None
    segmentation: Segmentation | None = None
    iscrowd: Flag | None = None
    attributes: Any = None

    @property
    def is_crowd(self) -> bool:
        # Only CVAT writes `attributes`, and it sets `iscrowd` on every mask from its brush tool.
        return bool(self.iscrowd) and self.attributes is None


class InstanceFile(msgspec.Struct):
    images: list[ImageEntry]
    annotations: list[InstanceEntry]
    categories: list[CategoryEntry]
    info: Any = None


class InstanceConverter:
    """Rasterizes the annotations of an instance file, and records skipped items in `report`."""

    def __init__(
        self, instance_file: InstanceFile, categories: Sequence[Category], report: LabelReport
    ) -> None:
        self.instance_file, self.report, self.path = instance_file, report, report.path
        self.categories: Mapping[int, Category] = {c["id"]: c for c in categories}
        # Image ids are compared as strings, since exporters mix 1 and "1".
        check_unique(self.path, "image id", (str(image.id) for image in instance_file.images))
        image_ids = {str(image.id) for image in instance_file.images}
        self.annotations: dict[str, list[InstanceEntry]] = defaultdict(list)
        for index, annotation in enumerate(instance_file.annotations):
            if annotation.id is None:
                annotation.id = f"at index {index}"
            if str(annotation.image_id) in image_ids and annotation.category_id in self.categories:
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
            for annotation in annotations:
                if not annotation.segmentation:
                    self._add_note("annotations without a polygon or mask, skipped", annotation)
            if any(a.segmentation for a in annotations) or (keep_unannotated and not annotations):
                images.append(image)
            else:
                self.report.add_note("images without a polygon or mask, skipped", image.file_name)
        if not any(annotation.segmentation for annotation in self.instance_file.annotations):
            raise InputError(
                f"{self.path} has no polygon or mask; training cannot use bounding boxes alone"
            )
        # With duplicate entries, each would label the objects of the other as background.
        check_unique(self.path, "file_name", (image.file_name for image in images))
        return images

    def rasterize(self, image: ImageEntry, image_path: Path) -> tuple[IdMap, list[dict[str, Any]]]:
        """Return the [H, W] id map of `image` and its segments."""
        annotations = [a for a in self.annotations.get(str(image.id), []) if a.segmentation]
        if len(annotations) > MAX_SEGMENTS:
            raise InputError(
                f"{self.path}: {image.file_name} exceeds the limit of {MAX_SEGMENTS} segments"
            )
        height, width, _ = read_image(image_path).shape
        size = height, width
        encoder = MaskEncoder(size, self._get_polygon_scale(image, image_path, size, annotations))
        masks = [
            encoder.encode(
                a.segmentation or [], f"{self.path}: annotation {a.id} of {image.file_name}"
            )
            for a in annotations
        ]
        areas = [int(rle.area(mask)) for mask in masks]
        is_thing = [self.categories[a.category_id]["isthing"] for a in annotations]
        # Later masks overwrite earlier masks: stuff, then crowds, then things, by decreasing area.
        draw_order = sorted(
            range(len(masks)), key=lambda i: (is_thing[i], not annotations[i].is_crowd, -areas[i])
        )

        id_map = np.full(size, UNLABELED_ID, np.int32, order="F")
        segments: dict[tuple[int, int], dict[str, Any]] = {}
        segment_ids = {}
        for segment_id, index in enumerate(draw_order, 1):
            category_id = annotations[index].category_id
            iscrowd = int(annotations[index].is_crowd and is_thing[index])
            segment = {"id": segment_id, "category_id": category_id, "iscrowd": iscrowd}
            merge_key = category_id, segment_id if is_thing[index] else 0
            segment_ids[index] = segments.setdefault(merge_key, segment)["id"]
            left, _, box_width, _ = map(int, rle.toBbox(masks[index]))
            columns = np.s_[:, left : left + box_width]
            mask = np.asarray(rle.decode(masks[index])).view(bool)
            np.copyto(id_map[columns], segment_ids[index], where=mask[columns])
        id_map = id_map.copy("C")
        visible_ids = set(id_map.ravel()[run_length_encode(id_map)[0]].tolist())
        for index, annotation in enumerate(annotations):
            if not areas[index]:
                self._add_note("annotations with zero area, skipped", annotation)
            elif segment_ids[index] not in visible_ids:
                self._add_note("fully occluded annotations, skipped", annotation)
        return id_map, [*segments.values()]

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
            PureWindowsPath(image.file_name).name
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
        class_name = self.categories[annotation.category_id]["name"]
        self.report.add_note(reason, f"annotation {annotation.id}", class_name)
