"""Helpers that write small label files and images for tests."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

from adapt.data.labels.source import AnnotationSource
from adapt.utils.image_io import write_id_map

# Its stuff classes are sky, grass and road; its thing classes are house, tree, ball and star.
CHECKPOINT = Path(__file__).parent / "formats" / "v1" / "model_final.pth"
HEIGHT, WIDTH = 48, 64


def make_box_polygon(left=8, top=8, right=28, bottom=28):
    """Return a COCO `segmentation` with one rectangular polygon."""
    return [[left, top, right, top, right, bottom, left, bottom]]


def write_random_image(path, seed=0, **save_options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **save_options)


def write_labels(root, annotations, image_names, class_names, **extra_fields):
    """Write `root`/labels.json and `root`/image_root. Image and category ids start at 1."""
    for seed, name in enumerate(image_names):
        write_random_image(root / "image_root" / name, seed)
    contents = {
        "images": [
            {"id": image_id, "file_name": name, "height": HEIGHT, "width": WIDTH}
            for image_id, name in enumerate(image_names, 1)
        ],
        "categories": [{"id": i, "name": n, "isthing": 1} for i, n in enumerate(class_names, 1)],
        "annotations": annotations,
    }
    (root / "labels.json").write_text(json.dumps(contents | extra_fields))
    return AnnotationSource(root / "labels.json", root / "image_root")


def write_instances(
    root, annotations, image_names=("a.png",), class_names=("crate",), **extra_fields
):
    defaults = {"image_id": 1, "category_id": 1, "segmentation": make_box_polygon()}
    annotations = [defaults | {"id": i} | a for i, a in enumerate(annotations, 1)]
    return write_labels(root, annotations, image_names, class_names, **extra_fields)


def write_panoptic(root, id_maps, image_names=("a.png",), class_names=("crate",), **extra_fields):
    """Write panoptic labels in which each nonzero id of `id_maps` [H, W] has category 1."""
    annotations = []
    for image_id, id_map in enumerate(id_maps, 1):
        write_id_map(root / "labels" / f"{image_id}.png", id_map)
        segments = [{"id": i, "category_id": 1} for i in np.unique(id_map[id_map > 0]).tolist()]
        annotation = {"image_id": image_id, "file_name": f"{image_id}.png"}
        annotations.append(annotation | {"segments_info": segments})
    return write_labels(root, annotations, image_names, class_names, **extra_fields)


def make_id_map(*left_offsets):
    """Return an id map with a 10 x 10 segment at each x coordinate in `left_offsets`."""
    id_map = np.zeros((HEIGHT, WIDTH), np.int32)
    for segment_id, left in enumerate(left_offsets, 1):
        id_map[5:15, left : left + 10] = segment_id
    return id_map


def edit_json(path, edit_contents):
    contents = json.loads(path.read_text())
    edit_contents(contents)
    path.write_text(json.dumps(contents))


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))


def read_labels(source, **options):
    return source.read_dataset(source.path.with_name("output") / "converted.json", **options)


def read_segments(source, **options):
    """Return the sorted (class name, kind, area) of the segments of `source`, by image name."""
    dataset = read_labels(source, **options)
    categories = {category["id"]: category for category in dataset.categories}

    def describe_segment(category_id, is_crowd, area):
        kind = "thing" if categories[category_id]["isthing"] else "stuff"
        return categories[category_id]["name"], "crowd" if is_crowd else kind, area

    return {
        name: sorted(map(describe_segment, *dataset.get_segments(index)[1:]))
        for index, name in enumerate(dataset.image_names.tolist())
    }


def read_file_tree(root):
    """Return the bytes of every file under `root`, by path."""
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def build_learn_command(labels, output_directory, iteration_count=1):
    data_args = "--data", labels.path, "--images", labels.image_directory
    overrides = "MODEL.DEVICE", "cpu", "SOLVER.MAX_ITER", iteration_count
    return "learn", CHECKPOINT, *data_args, "--out", output_directory, *overrides
