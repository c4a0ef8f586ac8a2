"""Conversion of labels in any supported format to a `PanopticDataset`."""

from collections.abc import Callable, Sequence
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
from adapt.data.formats.labelme import RESERVED_CATEGORY_IDS, erase_reserved_segments, load_labelme
from adapt.data.formats.panoptic_writer import EncodedAnnotation, PanopticWriter, deduplicate_stems
from adapt.data.formats.png_masks import MaskDirectory, find_name_file
from adapt.data.formats.yolo import load_yolo
from adapt.data.image_search import list_image_files
from adapt.data.labels.file_names import Unresolved, resolve_file_names
from adapt.data.labels.format_detection import LabelFormat, detect_format, list_json_files
from adapt.data.labels.report import LabelReport
from adapt.data.labels.stuff_merging import StuffMerger
from adapt.errors import InputError
from adapt.utils.image_io import IdMap
from adapt.utils.output_files import OutputSet
from adapt.utils.progress import create_progress_bar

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
    image_root: Path = field(init=False)  # `image_directory`, or the format's default

    def read_dataset(self) -> PanopticDataset:
        match detect_format(self.path):
            case LabelFormat.COCO_PANOPTIC:
                self.image_root = self.image_directory or get_default_image_root(self.path)
                return self._read_panoptic()
            case LabelFormat.COCO_INSTANCES:
                self.image_root = self.image_directory or self.path.parent
                return self._read_instances(load_json(self.path, InstanceFile))
            case LabelFormat.YOLO:
                instance_file, self.image_root = load_yolo(
                    self.path, self.is_validation, self.report
                )
                if self.image_directory:
                    reason = "--images values, ignored since a YOLO data.yaml locates its images"
                    self.report.add_note(reason, str(self.image_directory))
                return self._read_instances(instance_file)
            case LabelFormat.LABELME:
                return self._read_labelme()
            case LabelFormat.PNG_MASKS:
                return self._read_masks()

    def _read_masks(self) -> PanopticDataset:
        name_path = find_name_file(self.path)
        if not self.image_directory or not name_path:
            raise InputError(f"{self.path} has PNG masks; pass their images' directory as --images")
        self.image_root = self.image_directory
        masks = MaskDirectory(self.path, name_path, self.image_root, self.report)
        if not masks.categories:
            raise InputError(f"the masks in {self.path} have no pixel of a class in {name_path}")
        categories = self._assign_isthing(masks.categories, {c["id"] for c in masks.categories})
        return self._convert(masks.images, partial(masks.rasterize, categories), categories)

    def _read_labelme(self) -> PanopticDataset:
        instance_file, self.image_root = load_labelme(
            self.path, list_json_files(self.path), self.image_directory, self.report
        )
        categories = self._parse_instance_categories(instance_file)
        reserved_categories = [
            Category(id=category_id, name=name, isthing=1, color=[0, 0, 0])
            for name, category_id in RESERVED_CATEGORY_IDS.items()
        ]
        converter = InstanceConverter(instance_file, categories + reserved_categories, self.report)
        return self._convert(
            converter.select_images(keep_unannotated=self.is_validation),
            lambda image, path: erase_reserved_segments(*converter.rasterize(image, path)),
            categories,
        )

    def _read_instances(self, instance_file: InstanceFile) -> PanopticDataset:
        categories = self._parse_instance_categories(instance_file)
        converter = InstanceConverter(instance_file, categories, self.report)
        images = converter.select_images(keep_unannotated=self.is_validation)
        return self._convert(images, converter.rasterize, categories)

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
        unannotated_images = dataset.unannotated_images if self.is_validation else ()
        if not self.is_validation:
            for image in dataset.unannotated_images:
                self.report.add_note("images without an annotation, skipped", image.file_name)
        merger = StuffMerger(dataset)
        if unannotated_images or merger.has_split_stuff():
            images = [*merger.list_images(), *unannotated_images]
            return self._convert(images, merger.rasterize, dataset.categories)
        names = self._resolve_images(dataset.image_names.tolist())
        dataset = replace(dataset, image_names=np.array(names, str))
        if dataset.panoptic_root.resolve().is_relative_to(self.image_root.resolve()):
            for index in range(len(dataset)):
                image_path = dataset.get_image_path(index).resolve()
                if image_path == dataset.get_panoptic_path(index).resolve():
                    self.report.add_error(
                        f"{self.path}: {names[index]} is a label PNG, not its image"
                    )
        return dataset.select_images(np.flatnonzero(dataset.image_names != ""))

    def _assign_isthing(self, categories: list[Category], used_ids: set[int]) -> list[Category]:
        """Return `categories` with `isthing` from the model, else `stuff_names`, else the file."""
        stuff_matches = match_class_names(self.stuff_names, categories, "--stuff")
        used_categories = [category for category in categories if category["id"] in used_ids]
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

    def _resolve_images(self, names: Sequence[str]) -> list[str]:
        """Return each path relative to `image_root`, or "" after reporting an error."""
        prefix_length = len(self.image_root.parts)
        candidates = [
            "/".join(path.parts[prefix_length:]) for path in list_image_files(self.image_root)
        ]
        location = f"under {self.image_root}"
        root_parts = self.image_root.absolute().parts
        results = resolve_file_names(names, candidates, location, root_parts)
        for name, result in zip(names, results, strict=True):
            if isinstance(result, Unresolved):
                self.report.add_error(f"{self.path} refers to {name}, which {result.cause}")
        return [candidates[result] if isinstance(result, int) else "" for result in results]

    def _convert(
        self,
        images: Sequence[ImageEntry],
        rasterize: Rasterizer,
        categories: Sequence[Category],
    ) -> PanopticDataset:
        """Write the id maps that `rasterize` returns to `converted_path`, and load them."""
        if self.converted_path.resolve() == self.path.resolve():
            raise InputError(f"{self.path} is the output path of the converted labels; move it")
        names = self._resolve_images([image.file_name for image in images])
        stems = deduplicate_stems(name or "unresolved" for name in names)
        writer = PanopticWriter(self.converted_path, categories)
        outputs = OutputSet(
            self.converted_path.parent,
            "learn",
            writer.list_paths(stems),
            scope=f"labels-{self.converted_path.stem}",
        )

        def convert_image(image: ImageEntry, name: str, stem: str) -> EncodedAnnotation | None:
            try:
                if name:
                    return writer.write_png(
                        image.id, name, stem, *rasterize(image, self.image_root / name)
                    )
            except InputError as error:
                self.report.add_error(str(error))
            return None

        with outputs.replace_files(), ThreadPoolExecutor(4) as pool:
            entries = pool.map(convert_image, images, names, stems)
            writer.write_json(
                [e for e in create_progress_bar(entries, "reading labels", total=len(images)) if e]
            )
        return load_panoptic_dataset(self.converted_path, self.image_root)
