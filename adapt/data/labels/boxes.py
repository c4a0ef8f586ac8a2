"""The options for objects that have only a box, and the model-labelled masks that they get."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from adapt.data.dataset import PanopticDataset
from adapt.data.formats.coco_masks import RLEMask
from adapt.data.formats.coco_schema import Box
from adapt.data.formats.label_writers import CocoWriter, ImageSource
from adapt.data.segments import UNLABELED_ID
from adapt.errors import InputError
from adapt.utils.output_files import OutputSet
from adapt.utils.progress import create_progress_bar

logger = logging.getLogger(__name__)


class BoxSegmenter(Protocol):
    def check_available(self) -> None:
        """Raise an `InputError` that says what to install, if the model cannot be loaded."""

    def segment_boxes(self, image_path: Path, boxes: Sequence[Box]) -> list[RLEMask]:
        """Return the mask of the object in each of `boxes`, which lie inside the image."""


@dataclass(frozen=True)
class BoxOptions:
    segmenter: BoxSegmenter | None = None  # without one, the pixels in a box are ignored
    includes_rectangles: bool = False  # LabelMe's rectangles are boxes, and not masks


def describe_model_labels(dataset: PanopticDataset) -> list[str]:
    """Return a note for the scores on `dataset`, or none if it has no model-labelled mask."""
    note = (
        f"{dataset.count_model_labelled()} of the {len(dataset.all_segments.ids)} scored masks are "
        "model-labelled: SAM made them from boxes. Mask scores measure the agreement with SAM; "
        "box AP, from `adapt evaluate`, measures that with your boxes."
    )
    return [note] if dataset.count_model_labelled() else []


def save_model_labels(dataset: PanopticDataset, directory: Path, split: str, command: str) -> None:
    """Write `dataset` as a COCO instance file for the user to edit, if it has masks from boxes."""
    path = directory / f"{split}_model_labelled.json"
    if not dataset.count_model_labelled() or (
        dataset.report and dataset.report.path.resolve() == path.resolve()
    ):
        return
    try:
        outputs = OutputSet(directory, command, [path], scope=path.stem)
    except InputError as error:
        raise InputError(f"{error}. To use your edits, pass that file as the labels") from None
    writer, entries = CocoWriter(path, dataset.categories, has_negatives=True), []
    for index in create_progress_bar(range(len(dataset)), "saving masks"):
        id_map, segments = dataset.read_id_map(index), dataset.get_segments(index).list_records()
        for segment in segments:
            if box := dataset.prompt_boxes.get((dataset.image_ids[index], segment["id"])):
                segment["prompt_box"] = box
        id_map[id_map == UNLABELED_ID] = 0
        image = ImageSource(str(dataset.image_names[index]), str(index))
        entries.append(writer.write_labels(image, id_map, segments))
    with outputs.replace_files():
        writer.write_index(entries)
    logger.info("Model-labelled masks: %s, for the images in %s", path, dataset.image_root)
