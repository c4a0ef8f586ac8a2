"""Loading of a user's label file and image directory as a `PanopticDataset`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from adapt.categories import Category, match_class_names
from adapt.data.dataset import PanopticDataset
from adapt.data.formats.yolo_description import load_description
from adapt.data.labels.boxes import BoxOptions
from adapt.data.labels.conversion import DatasetConverter
from adapt.data.labels.format_detection import YAML_SUFFIXES
from adapt.data.labels.report import LabelReport
from adapt.data.labels.validation import validate_labels


@dataclass(frozen=True)
class AnnotationSource:
    path: Path  # a file or directory in a `LabelFormat`
    image_directory: Path | None = None  # by default, where the labels locate their images
    stuff_names: Sequence[str] = ()  # names of classes without instances
    box_options: BoxOptions = field(default_factory=BoxOptions)

    def has_val_split(self) -> bool:
        """Return whether `is_validation` selects other images of this source."""
        is_yolo = self.path.suffix.lower() in YAML_SUFFIXES
        return is_yolo and load_description(self.path).has_val_split()

    def read_dataset(
        self,
        converted_path: Path,
        model_classes: Sequence[Category] = (),
        is_validation: bool = False,
        report: LabelReport | None = None,
    ) -> PanopticDataset:
        """Read and validate the labels.

        Args:
            converted_path: The output path of the panoptic JSON file, if conversion is required.
            model_classes: The model's classes, which set `isthing` for classes of the same name.
            is_validation: Include COCO images without annotations, and require no training targets.
            report: Collects errors and notes; the caller must then validate the PNGs and images.
                By default, notes are logged and the first error is raised.
        """
        active_report = report or LabelReport(self.path)
        converter = DatasetConverter(
            self.path,
            self.image_directory,
            self.stuff_names,
            converted_path,
            model_classes,
            is_validation,
            active_report,
            self.box_options,
        )
        dataset = converter.read_dataset()
        dataset = replace(dataset, is_fully_annotated=False, report=active_report)
        if report is None:
            used_ids = set(np.unique(dataset.all_segments.category_ids).tolist())
            used_categories = [
                c
                for c in dataset.categories
                if c["id"] in used_ids or active_report.format_notes(c["name"])
            ]
            matches = match_class_names(used_categories, model_classes, self.path)
            new_categories = [
                c for c, match in zip(used_categories, matches, strict=True) if not match
            ]
            validate_labels(dataset, [] if is_validation else new_categories, active_report)
            active_report.log_notes()
        return dataset
