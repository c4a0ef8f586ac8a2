"""The input size and tiles that `adapt learn` chooses from the labels, and its options."""

import numpy as np
import pytest
from label_files import CHECKPOINT

from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.formats.panoptic_writer import PanopticWriter
from adapt.data.step_dataset import StepDataset
from adapt.errors import InputError
from adapt.utils.image_io import write_image
from adapt.workflows.learn_config import load_first_model_config
from adapt.workflows.learn_options import LearnOptions, check_options
from adapt.workflows.learn_sizes import choose_query_count, plan_sizes

CPU = {"MODEL.DEVICE": "cpu"}
CATEGORY = {"id": 1, "name": "seed", "isthing": 1, "color": [0, 0, 0]}


def write_squares(root, image_size, object_size, object_count=1):
    """Return a `StepDataset` of one image with a row of squares."""
    id_map = np.zeros((image_size // 2, image_size), np.int32)
    for index in range(object_count):
        id_map[:object_size, index * object_size : (index + 1) * object_size] = index + 1
    writer = PanopticWriter(root / "annotations" / "panoptic_train.json", [CATEGORY])
    write_image(root / "train" / "a.png", np.zeros((*id_map.shape, 3), np.uint8))
    segments = [{"id": index + 1, "category_id": 1} for index in range(object_count)]
    writer.write_json([writer.write_png(0, "a.png", "a", id_map, segments)])
    return StepDataset(load_panoptic_dataset(writer.path), [[CATEGORY]])


def load_cpu_config():
    cfg = load_first_model_config(True, CPU).clone()
    cfg.defrost()
    cfg.MODEL.DEVICE = "cpu"
    return cfg


@pytest.mark.parametrize(
    ("image_size", "object_size", "options", "expected"),
    [
        (100, 40, {}, (256, 0)),
        (2000, 400, {}, (448, 0)),
        (1280, 48, {}, (640, 0)),  # the objects become 24 pixels
        (300, 3, {}, (608, 0)),  # at most twice the image's size
        (2000, 30, {}, (896, 0)),
        (2000, 12, {}, (448, 448)),
        (2000, 12, {"size": 320}, (320, 0)),
        (2000, 400, {"tile_size": 128}, (128, 128)),
        (2000, 12, {"update_names": ["seed"]}, (256, 0)),
    ],
)
def test_size_follows_the_objects(tmp_path, image_size, object_size, options, expected):
    step_dataset = write_squares(tmp_path, image_size, object_size)
    sizes = plan_sizes(load_cpu_config(), step_dataset, LearnOptions(**options), CPU).INPUT
    assert expected == (sizes.MAX_SIZE_TEST, sizes.TILE_SIZE)
    if not sizes.MIN_SIZE_TRAIN:  # the scales of training lie around that of inference
        assert sizes.MIN_SCALE < sizes.MAX_SIZE_TEST / sizes.IMAGE_SIZE < sizes.MAX_SCALE


def test_size_keys_override_the_labels(tmp_path):
    step_dataset, overrides = write_squares(tmp_path, 2000, 12), {"INPUT.IMAGE_SIZE": 128}
    sizes = plan_sizes(load_cpu_config(), step_dataset, LearnOptions(), overrides).INPUT
    assert (sizes.MIN_SIZE_TRAIN, sizes.MAX_SIZE_TEST, sizes.TILE_SIZE) == ([128], 128, 0)


@pytest.mark.parametrize(
    ("object_count", "max_objects", "expected"),
    [(3, None, 100), (120, None, 150), (400, None, 300), (3, 400, 500), (120, 5, 100)],
)
def test_query_count_covers_the_most_crowded_image(tmp_path, object_count, max_objects, expected):
    step_dataset = write_squares(tmp_path, 400, 1, object_count)
    assert choose_query_count(load_cpu_config(), step_dataset, max_objects) == expected


@pytest.mark.parametrize(
    ("options", "overrides", "message"),
    [
        ({"size": 8}, {}, "--size must be 32 to 4096, got 8"),
        ({"minutes": float("nan")}, {}, "--minutes must be"),
        ({"size": 256, "tile_size": 256}, {}, "both --size and --tile"),
        ({"minutes": 1}, {"SOLVER.MAX_ITER": 5}, "both --minutes and SOLVER.MAX_ITER"),
        ({"minutes": 1}, {"CONT.METHOD": "adapt"}, "adds no head"),
        ({"model_name": "base"}, {}, "share the backbone FoldedResNet"),
    ],
)
def test_contradictory_options_are_rejected(options, overrides, message):
    with pytest.raises(InputError, match=message):
        check_options(LearnOptions(**options), overrides, load_checkpoint(CHECKPOINT))
