"""`adapt predict`: segment images and videos, and write COCO files and overlays."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, nullcontext
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from adapt.categories import Category
from adapt.data.formats.label_writers import LabelWriter
from adapt.data.formats.panoptic_writer import EncodedAnnotation, PanopticWriter
from adapt.errors import InputError
from adapt.inference.input_files import InputImage, InputReader
from adapt.inference.label_export import LabelExport
from adapt.inference.outputs import Segmentation
from adapt.inference.overlay_files import OverlayWriter
from adapt.inference.predictor import Predictor
from adapt.utils.env import describe_device, get_num_workers
from adapt.utils.file_io import write_json
from adapt.utils.image_io import MAX_ID, RGBImage, write_id_map
from adapt.utils.output_files import OutputSet
from adapt.utils.progress import create_progress_bar
from adapt.utils.threads import map_in_threads

logger = logging.getLogger(__name__)


class PredictionSummary(NamedTuple):
    image_count: int  # of the segmented images and frames
    failures: list[str]  # counts of the inputs and overlays that failed; the log names them


def predict_files(
    predictor: Predictor,
    sources: Sequence[Path],
    output_directory: Path,
    label_writer: LabelWriter | None = None,
) -> PredictionSummary:
    """Segment the images and videos in `sources`. A file that fails does not stop the others.

    `label_writer` also writes the results, under `output_directory`, for a labelling tool.
    """
    copy_directory = label_writer.image_directory if label_writer else None
    reader = InputReader(sources, output_directory, copy_directory)
    export = label_writer and LabelExport(label_writer, reader.files, output_directory)
    stems = [stem for file in reader.files for stem in file.stems]
    pending_items: deque[InputImage] = deque()
    num_threads = get_num_io_threads(predictor)

    def iter_readable_images() -> Iterator[RGBImage]:
        pairs = reader.read_images(predictor.max_pixels, num_threads)
        for item, image in create_progress_bar(pairs, "predicting", total=len(stems)):
            pending_items.append(item)
            yield image

    test_cfg = predictor.cfg.MODEL.MASK_FORMER.TEST
    output_ids = _assign_output_ids(predictor.classes, test_cfg.SEMANTIC_ON)
    categories = [category | {"id": output_ids[category["id"]]} for category in predictor.classes]
    writer = PanopticWriter(
        output_directory / "panoptic.json", sorted(categories, key=lambda c: c["id"])
    )
    overlay_writer = OverlayWriter(output_directory / "overlays")
    overlay_names = [file.overlay_name for file in reader.files]
    output_paths = _list_output_paths(
        writer, stems, overlay_names, test_cfg.SEMANTIC_ON, test_cfg.INSTANCE_ON
    )
    outputs = OutputSet(output_directory, "predict", output_paths)
    logger.info("Device: %s", describe_device(predictor.model.device))

    results = predictor.stream(iter_readable_images())
    if (first_result := next(results, None)) is None:  # fail before replacing previous outputs
        raise InputError(f"no readable image in {', '.join(map(str, sources))}")

    def write_result(
        pair: tuple[Segmentation, InputImage],
    ) -> tuple[Segmentation, InputImage, EncodedAnnotation, Image.Image | None, Any]:
        result, item = pair
        stem, overlay = item.stem, overlay_writer.draw_result(item, result)
        segments = [
            {"id": s.id, "category_id": output_ids[s.category_id], "score": s.score}
            for s in result.segments
        ]
        if result.semantic is not None:
            semantic = result.semantic
            for category_id, output_id in output_ids.items():
                if category_id != output_id:
                    semantic = np.where(result.semantic == category_id, output_id, semantic)
            write_id_map(output_directory / "semantic" / f"{stem}.png", semantic)
        entry = writer.write_png(stem, item.name, stem, result.ids, segments)
        return result, item, entry, overlay, export and export.write_result(stem, result)

    named_results = ((result, pending_items.popleft()) for result in chain([first_result], results))
    entries: list[EncodedAnnotation] = []
    instances, label_entries = [], []
    label_context = export.outputs.replace_files() if export else nullcontext()
    with outputs.replace_files(), label_context, closing(overlay_writer):
        for result, item, entry, overlay, label_entry in map_in_threads(
            write_result, named_results, num_threads
        ):
            entries.append(entry)
            label_entries.append(label_entry)
            if overlay is not None:  # here, because the threads finish frames out of order
                overlay_writer.write_frame(item, overlay)
            instances += [
                vars(instance)
                | {"category_id": output_ids[instance.category_id], "image_id": item.stem}
                for instance in result.instances or ()
            ]
        writer.write_json(entries)
        if label_writer:
            label_writer.write_index(label_entries)
        if test_cfg.INSTANCE_ON:
            write_json(output_directory / "instances.json", instances)
    failures = []
    if failed_count := len(reader.failed_paths):
        failures.append(f"{failed_count} of {reader.file_count} files could not be read in full")
    if failed_count := len(overlay_writer.failed_names):
        failures.append(f"{failed_count} of {len(overlay_names)} overlays could not be written")
    return PredictionSummary(len(entries), failures)


def get_num_io_threads(predictor: Predictor) -> int:
    """Return the thread count for decoding. Tiled images are too large to hold several at once."""
    return 0 if predictor.uses_tiles else get_num_workers(predictor.cfg)


def _assign_output_ids(classes: Sequence[Category], has_semantic: bool) -> dict[int, int]:
    """Map category ids to those of the output files. A semantic PNG stores only 24 bits."""
    output_ids = {category["id"]: category["id"] for category in classes}
    unused_ids = (candidate for candidate in count(1) if candidate not in output_ids)
    for category in classes:
        if has_semantic and not 0 <= category["id"] < MAX_ID:  # MAX_ID is void
            output_ids[category["id"]] = unused_id = next(unused_ids)
            logger.info(
                "%s: id %d does not fit in a semantic PNG, so all output files use id %d",
                *(category["name"], category["id"], unused_id),
            )
    return output_ids


def _list_output_paths(
    writer: PanopticWriter,
    stems: Sequence[str],
    overlay_names: Iterable[str],
    has_semantic: bool,
    has_instances: bool,
) -> list[Path]:
    directory = writer.path.parent
    paths = writer.list_paths(stems) + [directory / "overlays" / name for name in overlay_names]
    paths += [directory / "semantic" / f"{stem}.png" for stem in stems if has_semantic]
    return paths + [directory / "instances.json"] * has_instances
