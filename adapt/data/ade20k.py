"""ADE20K scene parsing: its class maps, and their conversion to COCO panoptic format."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from adapt.categories import Category
from adapt.data.formats.class_maps import ClassMapDataset, load_class_maps
from adapt.data.formats.panoptic_writer import (
    EncodedAnnotation,
    PanopticWriter,
    compute_areas_and_boxes,
)
from adapt.errors import InputError
from adapt.utils.image_io import read_label_image, run_length_encode
from adapt.utils.output_files import OutputSet
from adapt.utils.progress import create_progress_bar

CATEGORIES: list[Category] = json.loads(
    (Path(__file__).parent / "tables" / "ade20k_categories.json").read_bytes()
)
THING_CATEGORY_IDS = [category["id"] for category in CATEGORIES if category["isthing"]]
ARCHIVE_BY_DIRECTORY = {
    "images": "ADEChallengeData2016.zip",
    "annotations": "ADEChallengeData2016.zip",
    "annotations_instance": "annotations_instance.tar",
}
SPLIT_DIRECTORIES = {"train": "training", "val": "validation"}
SEMANTIC_SPLITS = {f"ade20k_semantic_{name}": split for name, split in SPLIT_DIRECTORIES.items()}


def load_ade20k_semantic(root: Path, name: str, image_root: Path | None = None) -> ClassMapDataset:
    """Load the split `name`, a key of `SEMANTIC_SPLITS`, from ADEChallengeData2016 at `root`."""
    split = SEMANTIC_SPLITS[name]
    class_map_root = root / "annotations" / split
    if not class_map_root.is_dir():
        raise InputError(
            f"data set {name} needs {class_map_root}, which is missing. Set DETECTRON2_DATASETS "
            f"to the directory that contains {root.name}; see datasets/README.md"
        )
    return load_class_maps(
        class_map_root,
        image_root or root / "images" / split,
        class_map_root,
        dict(enumerate(CATEGORIES, 1)),
        ignore_values=[0],
    )


def prepare_ade20k(root: Path) -> None:
    """Write ade20k_panoptic_{train,val}.json and their PNGs into ADEChallengeData2016."""
    for directory_name, archive in ARCHIVE_BY_DIRECTORY.items():
        for split in SPLIT_DIRECTORIES.values():
            if not (root / directory_name / split).is_dir():
                raise InputError(
                    f"{root / directory_name / split} is missing; it comes from {archive}, "
                    "at http://sceneparsing.csail.mit.edu"
                )
    conversions = []
    for name, split in SPLIT_DIRECTORIES.items():
        writer = PanopticWriter(root / f"ade20k_panoptic_{name}.json", CATEGORIES)
        image_paths = sorted((root / "images" / split).glob("[!.]*.jpg"))
        if not image_paths:
            raise InputError(f"{root / 'images' / split} contains no JPEG images")
        output_paths = writer.list_paths(image_path.stem for image_path in image_paths)
        outputs = OutputSet(root, "prepare", output_paths, f"prepare-{name}")
        conversions.append((split, writer, image_paths, outputs))
    for split, writer, image_paths, outputs in conversions:
        with outputs.replace_files(), ThreadPoolExecutor() as pool:
            entries = pool.map(partial(_convert_annotation, root, split, writer), image_paths)
            writer.write_json(
                list(create_progress_bar(entries, f"ADE20K {split}", total=len(image_paths)))
            )


def _convert_annotation(
    root: Path, split: str, writer: PanopticWriter, image_path: Path
) -> EncodedAnnotation:
    """Write a PNG with a segment per stuff class and per instance. Other thing pixels are void."""
    semantic_path = root / "annotations" / split / f"{image_path.stem}.png"
    instance_path = root / "annotations_instance" / split / f"{image_path.stem}.png"
    semantic_map, instance_map = read_label_image(semantic_path), read_label_image(instance_path)
    if semantic_map.ndim != 2 or semantic_map.max() > len(CATEGORIES):
        raise InputError(
            f"{semantic_path} is not a grayscale image with labels 0 to {len(CATEGORIES)}"
        )
    if instance_map.shape != (*semantic_map.shape, 3):
        raise InputError(
            f"{instance_path} is not an RGB image with the same size as {semantic_path}"
        )
    instance_ids, thing_labels = np.ascontiguousarray(instance_map[..., 1]), instance_map[..., 0]

    # The segment id is the semantic label for stuff, and 256 + n for instance n.
    run_starts, run_lengths = run_length_encode(semantic_map, instance_ids)
    run_labels = semantic_map.flat[run_starts]
    run_instance_ids = instance_ids.flat[run_starts].astype(np.int32)
    is_stuff = np.array([False, *(not category["isthing"] for category in CATEGORIES)])
    run_ids = np.where(
        run_instance_ids > 0, 256 + run_instance_ids, run_labels * is_stuff[run_labels]
    )
    id_map = np.repeat(run_ids, run_lengths).reshape(semantic_map.shape)

    # As in Mask2Former's conversion, stuff areas are computed before instances occlude them.
    # panopticapi uses the stored areas, so they must match for PQ to be comparable with papers.
    stuff_labels = [label for label in np.unique(run_labels).tolist() if is_stuff[label]]
    areas_and_boxes = compute_areas_and_boxes(semantic_map, stuff_labels)  # type: ignore[arg-type]
    segments = [
        {"id": label, "category_id": label - 1, **area_and_box}
        for label, area_and_box in zip(stuff_labels, areas_and_boxes, strict=True)
    ]
    for instance_id, run_index in zip(*np.unique(run_instance_ids, return_index=True), strict=True):
        if instance_id:
            thing_label = int(thing_labels.flat[run_starts[run_index]])
            if not 1 <= thing_label <= len(THING_CATEGORY_IDS):
                raise InputError(
                    f"{instance_path}: instance {instance_id} has the unknown class {thing_label}; "
                    f"expected 1 to {len(THING_CATEGORY_IDS)}"
                )
            segments.append(
                {"id": 256 + int(instance_id), "category_id": THING_CATEGORY_IDS[thing_label - 1]}
            )
    return writer.write_png(image_path.stem, image_path.name, image_path.stem, id_map, segments)
