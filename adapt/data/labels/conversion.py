"""Conversion of labels in any supported format to a `PanopticDataset`."""

import logging
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from adapt.categories import Category, match_class_names
from adapt.data.dataset import PanopticDataset, get_default_image_root, load_panoptic_dataset
from adapt.data.formats.coco_instances import InstanceConverter, InstanceFile
from adapt.data.formats.coco_schema import ImageEntry, load_json, parse_categories
from adapt.data.formats.labelme import LabelMeConverter, load_labelme
from adapt.data.formats.panoptic_writer import EncodedAnnotation, PanopticWriter, deduplicate_stems
from adapt.data.formats.png_masks import MaskDirectory
from adapt.data.formats.voc_xml import load_voc_xml
from adapt.data.formats.yolo import load_yolo
from adapt.data.image_search import list_file_names
from adapt.data.labels.boxes import BoxOptions, BoxSegmenter
from adapt.data.labels.format_detection import LabelFormat, detect_format, list_json_files
from adapt.data.labels.pairing import LabelEntry, pair_labels
from adapt.data.labels.report import LabelReport
from adapt.data.labels.stuff_merging import StuffMerger
from adapt.data.segments import UNLABELED_ID
from adapt.errors import InputError
from adapt.utils.image_io import IdMap
from adapt.utils.output_files import OutputSet
from adapt.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)
Rasterizer = Callable[[ImageEntry, Path], tuple[IdMap, list[dict[str, Any]]]]


@dataclass
class DatasetConverter:
    """Reads one source. `AnnotationSource` and its `read_dataset` describe the fields."""

    path: Path
    image_directory: Path | None
    stuff_names: Sequence[str]
    converted_path: Path
    model_classes: Sequence[Category]
    is_validation: bool
    report: LabelReport
    box_options: BoxOptions
    image_root: Path = field(init=False)  # `image_directory`, or the format's default

    def read_dataset(self) -> PanopticDataset:
        match detect_format(self.path):
            case LabelFormat.COCO_PANOPTIC:
                self.image_root = self.image_directory or get_default_image_root(self.path)
                return self._read_panoptic()
            case LabelFormat.COCO_INSTANCES:
                self.image_root = self.image_directory or self.path.parent
                return self._read_coco_instances()
            case LabelFormat.YOLO:
                instance_file, self.image_root = load_yolo(
                    self.path, self.image_directory, self.is_validation, self.report
                )
                return self._read_paired_instances(InstanceConverter, instance_file)
            case LabelFormat.LABELME:
                instance_file, self.image_root = load_labelme(
                    self.path,
                    list_json_files(self.path),
                    self.image_directory,
                    self.report,
                    self.box_options.includes_rectangles,
                )
                return self._read_paired_instances(LabelMeConverter, instance_file)
            case LabelFormat.VOC_XML:
                instance_file, self.image_root = load_voc_xml(
                    self.path, self.image_directory, self.report
                )
                return self._read_paired_instances(InstanceConverter, instance_file)
            case LabelFormat.PNG_MASKS:
                return self._read_masks()

    def _read_masks(self) -> PanopticDataset:
        masks = MaskDirectory(self.path, self.image_directory, self.report)
        self.image_root = masks.files.image_root
        categories = self._assign_isthing(masks.categories, {c["id"] for c in masks.categories})
        rasterize = partial(masks.rasterize, categories)
        return self._write_converted_dataset(masks.images, rasterize, categories)

    def _read_paired_instances(
        self, converter_class: type[InstanceConverter], instance_file: InstanceFile
    ) -> PanopticDataset:
        """Convert a format whose reader has paired the images, and lists only true negatives."""
        categories = self._parse_instance_categories(instance_file)
        converter = converter_class(instance_file, categories, self.report)
        segmenter = self._get_segmenter(instance_file)
        images = converter.select_images(keep_unannotated=True, keep_boxes=bool(segmenter))
        images = self._add_box_masks(converter, images, segmenter)
        return self._write_converted_dataset(images, converter.rasterize, categories)

    def _read_coco_instances(self) -> PanopticDataset:
        instance_file = load_json(self.path, InstanceFile)
        categories = self._parse_instance_categories(instance_file)
        converter = InstanceConverter(instance_file, categories, self.report)
        segmenter = self._get_segmenter(instance_file)
        keep_unannotated = self.is_validation or instance_file.has_negatives
        images = converter.select_images(keep_unannotated, keep_boxes=bool(segmenter))
        selected_ids = {image.id for image in images}
        skipped_images = [image for image in instance_file.images if image.id not in selected_ids]
        images = self._pair_coco_images(images, skipped_images)
        images = self._add_box_masks(converter, images, segmenter)
        return self._write_converted_dataset(images, converter.rasterize, categories)

    def _get_segmenter(self, instance_file: InstanceFile) -> BoxSegmenter | None:
        """Return the segmenter, or None if `instance_file` has no boxes or they are ignored."""
        segmenter, annotations = self.box_options.segmenter, instance_file.annotations
        if segmenter and any(annotation.needs_mask for annotation in annotations):
            try:
                segmenter.check_available()
            except InputError as error:
                if not any(annotation.has_mask for annotation in annotations):
                    raise InputError(f"{self.path} has only boxes, and {error}") from None
                # The masks of such a file can be trained on without the optional extra.
                logger.warning("%s: its boxes are ignored, because %s", self.path, error)
                return None
            return segmenter
        return None

    def _add_box_masks(
        self, converter: InstanceConverter, images: list[ImageEntry], segmenter: BoxSegmenter | None
    ) -> list[ImageEntry]:
        """Make the masks of the boxes in `images`, and return the images without an error."""
        if not segmenter:
            return images
        failed_ids = set()
        box_images = [image for image in images if image.file_name and converter.has_boxes(image)]
        for image in create_progress_bar(box_images, "making masks from boxes"):
            try:
                image_path = self.image_root / image.file_name
                converter.add_box_masks(image, image_path, segmenter.segment_boxes)
            except InputError as error:
                self.report.add_error(str(error))
                failed_ids.add(image.id)
        return [image for image in images if image.id not in failed_ids]

    def _parse_instance_categories(self, instance_file: InstanceFile) -> list[Category]:
        for entry in instance_file.categories:
            entry.isthing = entry.isthing != 0
        used_ids = {annotation.category_id for annotation in instance_file.annotations}
        return self._assign_isthing(parse_categories(self.path, instance_file.categories), used_ids)

    def _read_panoptic(self) -> PanopticDataset:
        dataset = load_panoptic_dataset(self.path, self.image_root)
        if not dataset.categories:
            raise InputError(f"{self.path} lists no categories")
        dataset.check_image_names(np.arange(len(dataset)))
        used_ids = set(np.unique(dataset.all_segments.category_ids).tolist())
        dataset = replace(dataset, categories=self._assign_isthing(dataset.categories, used_ids))
        merger = StuffMerger(dataset)
        images, skipped_images = merger.list_images(), [*dataset.unannotated_images]
        if self.is_validation:
            images, skipped_images = images + skipped_images, []
        for image in skipped_images:
            self.report.add_note("images without an annotation, skipped", image.file_name)
        png_root = dataset.panoptic_root.resolve()
        png_paths = {png_root / name for name in dataset.png_names.tolist()}
        images = self._pair_coco_images(images, skipped_images, png_paths)
        if len(images) > len(dataset) or merger.has_split_stuff():
            return self._write_converted_dataset(images, merger.rasterize, dataset.categories)
        dataset = replace(dataset, image_names=np.array([i.file_name for i in images], str))
        return dataset.select_images(np.flatnonzero(dataset.image_names != ""))

    def _assign_isthing(self, categories: list[Category], used_ids: set[int]) -> list[Category]:
        """Return `categories` with `isthing` from the model, else `stuff_names`, else the file."""
        stuff_matches = match_class_names(self.stuff_names, categories, "--stuff")
        used_categories = [category for category in categories if category["id"] in used_ids]
        self.report.add_unused_classes(c["name"] for c in categories if c["id"] not in used_ids)
        model_matches = match_class_names(used_categories, self.model_classes, self.path)
        for name, match in zip(self.stuff_names, stuff_matches, strict=True):
            (model_match,) = match_class_names([name], self.model_classes, "--stuff")
            error_prefix = f"--stuff {name} is invalid for {self.path}"
            if model_match and model_match["isthing"]:
                raise InputError(f"{error_prefix}: it is a thing class in the model")
            if not model_match and not match:
                raise InputError(f"{error_prefix}: there is no such class")
        isthing_by_id = {c["id"]: 0 for c in stuff_matches if c}
        isthing_by_id |= {
            c["id"]: m["isthing"] for c, m in zip(used_categories, model_matches, strict=True) if m
        }
        return [c | {"isthing": isthing_by_id.get(c["id"], c["isthing"])} for c in categories]

    def _pair_coco_images(
        self,
        images: Sequence[ImageEntry],
        skipped_images: Sequence[ImageEntry],
        label_paths: Collection[Path] = (),
    ) -> list[ImageEntry]:
        """Return `images` with paths relative to `image_root`, or "" after reporting an error."""
        real_root = self.image_root.resolve()
        label_names = {
            path.relative_to(real_root).as_posix()
            for path in label_paths
            if path.is_relative_to(real_root)
        }
        labels = [
            LabelEntry(
                str(self.path), stated_name=image.file_name, is_optional=index >= len(images)
            )
            for index, image in enumerate([*images, *skipped_images])
        ]
        image_names = [name for name in list_file_names(self.image_root) if name not in label_names]
        names = pair_labels(labels, self.image_root, image_names, self.report)
        return [
            ImageEntry(image.id, name, image.height, image.width)
            for image, name in zip(images, names, strict=False)
        ]

    def _write_converted_dataset(
        self,
        images: Sequence[ImageEntry],
        rasterize: Rasterizer,
        categories: Sequence[Category],
    ) -> PanopticDataset:
        """Write the id maps that `rasterize` returns to `converted_path`, and load them.

        An image is a negative if `rasterize` returns no segment for it, and it is not all void.
        """
        if self.converted_path.resolve() == self.path.resolve():
            raise InputError(f"{self.path} is the output path of the converted labels; move it")
        images = [image for image in images if image.file_name]
        stems = deduplicate_stems(image.file_name for image in images)
        writer = PanopticWriter(self.converted_path, categories)
        outputs = OutputSet(
            self.converted_path.parent,
            "learn",
            writer.list_paths(stems),
            scope=f"labels-{self.converted_path.stem}",
        )
        negative_ids = set()

        def convert_image(image: ImageEntry, stem: str) -> EncodedAnnotation | None:
            try:
                id_map, segments = rasterize(image, self.image_root / image.file_name)
            except InputError as error:
                self.report.add_error(str(error))
                return None
            if not segments and (id_map == UNLABELED_ID).any():
                negative_ids.add(image.id)
            return writer.write_png(image.id, image.file_name, stem, id_map, segments)

        with outputs.replace_files(), ThreadPoolExecutor(4) as pool:
            entries = pool.map(convert_image, images, stems)
            writer.write_json(
                [e for e in create_progress_bar(entries, "reading labels", total=len(images)) if e]
            )
        dataset = load_panoptic_dataset(self.converted_path, self.image_root)
        return replace(dataset, negative_ids=frozenset(negative_ids))
