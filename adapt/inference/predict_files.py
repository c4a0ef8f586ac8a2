"""`adapt predict`: segment images and videos, and write COCO files and overlays."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, count
from pathlib import Path

import numpy as np
from PIL import Image

from adapt.categories import Category
from adapt.data.formats.panoptic_writer import EncodedAnnotation, PanopticWriter
from adapt.errors import InputError
from adapt.inference.input_files import InputImage, list_inputs, read_inputs
from adapt.inference.outputs import Segmentation
from adapt.inference.predictor import Predictor
from adapt.inference.video import OverlayVideoWriter, is_video
from adapt.utils.env import describe_device, get_num_workers
from adapt.utils.file_io import write_json
from adapt.utils.image_io import MAX_ID, RGBImage, write_id_map
from adapt.utils.output_files import OutputSet
from adapt.utils.progress import create_progress_bar
from adapt.utils.threads import map_in_threads

logger = logging.getLogger(__name__)


def predict_files(
    predictor: Predictor, sources: Sequence[Path], output_directory: Path
) -> tuple[int, int]:
    """Segment the images in `sources`, and return the counts of segmented and unreadable ones."""
    items = list_inputs(sources, output_directory)
    pending_items: deque[InputImage] = deque()
    # Threads hold several images at once, which tiled images are too large for.
    num_threads = 0 if predictor.tile_size else get_num_workers(predictor.cfg)

    def iter_readable_images() -> Iterator[RGBImage]:
        images = read_inputs(items, predictor.max_pixels, num_threads)
        for item, image in zip(create_progress_bar(items, "predicting"), images, strict=True):
            if image is not None:
                pending_items.append(item)
                yield image

    test_cfg = predictor.cfg.MODEL.MASK_FORMER.TEST
    output_ids = _assign_output_ids(predictor.classes, test_cfg.SEMANTIC_ON)
    categories = [category | {"id": output_ids[category["id"]]} for category in predictor.classes]
    writer = PanopticWriter(
        output_directory / "panoptic.json", sorted(categories, key=lambda c: c["id"])
    )
    stems, overlay_names = [i.stem for i in items], dict.fromkeys(i.overlay_name for i in items)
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
    ) -> tuple[Segmentation, InputImage, EncodedAnnotation, Image.Image]:
        result, item = pair
        stem, overlay = item.stem, result.draw()
        segments = [
            {"id": s.id, "category_id": output_ids[s.category_id], "score": s.score}
            for s in result.segments
        ]
        if not is_video(item.path):
            overlay.save(output_directory / "overlays" / item.overlay_name, quality=90)
        if result.semantic is not None:
            semantic = result.semantic
            for category_id, output_id in output_ids.items():
                if category_id != output_id:
                    semantic = np.where(result.semantic == category_id, output_id, semantic)
            write_id_map(output_directory / "semantic" / f"{stem}.png", semantic)
        return result, item, writer.write_png(stem, item.name, stem, result.ids, segments), overlay

    named_results = ((result, pending_items.popleft()) for result in chain([first_result], results))
    entries: list[EncodedAnnotation] = []
    instances = []
    with outputs.replace_files(), closing(OverlayVideoWriter()) as video_writer:
        (output_directory / "overlays").mkdir(exist_ok=True)
        for result, item, entry, overlay in map_in_threads(
            write_result, named_results, num_threads
        ):
            entries.append(entry)
            if is_video(item.path):  # here, because the threads finish frames out of order
                video_path = output_directory / "overlays" / item.overlay_name
                video_writer.write_frame(video_path, item.path, np.asarray(overlay))
            instances += [
                vars(instance)
                | {"category_id": output_ids[instance.category_id], "image_id": item.stem}
                for instance in result.instances or ()
            ]
        writer.write_json(entries)
        if test_cfg.INSTANCE_ON:
            write_json(output_directory / "instances.json", instances)
    return len(entries), len(items) - len(entries)


def _assign_output_ids(classes: Sequence[Category], has_semantic: bool) -> dict[int, int]:
    """Map category ids to those of the output files. A semantic PNG stores only 24 bits."""
    output_ids = {category["id"]: category["id"] for category in classes}
    unused_ids = (candidate for candidate in count(1) if candidate not in output_ids)
    for category in classes:
        if has_semantic and not 0 <= category["id"] <= MAX_ID:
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
