"""Tests of `adapt learn`: conversion of COCO instance labels, class matching and training."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from adapt import Predictor
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.labels.category_mapping import remap_categories
from adapt.data.labels.source import AnnotationSource
from adapt.data.labels.splits import split_train_val
from adapt.data.synthetic import CATEGORIES
from adapt.errors import InputError
from adapt.run_directory import RunDirectory

OUTER_SQUARE, INNER_SQUARE = [[1, 1, 7, 1, 7, 7, 1, 7]], [[3, 3, 5, 3, 5, 5, 3, 5]]


@pytest.fixture
def read_annotations(tmp_path):
    """A function that writes and reads instance annotations of one 10 x 8 image."""
    (tmp_path / "image_root" / "day 1").mkdir(parents=True)
    Image.new("RGB", (10, 8)).save(tmp_path / "image_root" / "day 1" / "a b.jpg")

    def write_and_read(*annotations, image=None, stuff_names=()):
        contents = {
            "images": [
                {"id": 0, "file_name": "day 1/a b.jpg", "width": 10, "height": 8} | (image or {})
            ],
            "categories": [
                {"id": i, "name": name} for i, name in enumerate(["pets", "cat", "rug"])
            ],
            "annotations": [
                {"id": i, "image_id": 0, "category_id": 1} | a for i, a in enumerate(annotations)
            ],
        }
        (tmp_path / "labels.json").write_text(json.dumps(contents))
        source = AnnotationSource(tmp_path / "labels.json", tmp_path / "image_root", stuff_names)
        return remap_categories(source.read_dataset(tmp_path / "output" / "p.json"), [])

    return write_and_read


def test_polygons_and_both_rle_formats_give_same_mask(read_annotations):
    expected = np.zeros((8, 10), np.uint8, order="F")
    expected[1:7, 1:7] = 1
    compressed_rle = {"size": [8, 10], "counts": rle.encode(expected)["counts"].decode()}
    uncompressed_rle = {"size": [8, 10], "counts": [9, *[6, 2] * 5, 6, 25]}
    for segmentation in (
        OUTER_SQUARE,
        [[4, 4, 5, 5], *OUTER_SQUARE],
        compressed_rle,
        uncompressed_rle,
    ):
        dataset = read_annotations({"segmentation": segmentation})
        assert np.array_equal(dataset.read_sample(0)[1] == dataset.get_segments(0).ids[0], expected)
        assert [c["name"] for c in dataset.categories] == ["cat"]  # not Roboflow's placeholder


def test_small_things_occlude_large_things_and_merged_stuff(read_annotations):
    rug_annotations = [
        {"category_id": 2, "segmentation": [[x, 0, x + 2, 0, x + 2, 8, x, 8]]} for x in (0, 8)
    ]
    dataset = read_annotations(
        {"segmentation": INNER_SQUARE},
        {"segmentation": OUTER_SQUARE},
        *rug_annotations,
        stuff_names=["rug"],
    )
    _, category_ids, _, areas = dataset.get_segments(0)
    actual = sorted(zip(category_ids.tolist(), areas.tolist(), strict=True))
    assert actual == [(1, 4), (1, 32), (2, 26)]
    # Unlabelled pixels are not void, on which PQ would ignore false positives.
    assert dataset.read_sample(0)[1].all()


def test_cvat_brush_masks_are_not_crowds(read_annotations):
    annotation = {"segmentation": {"size": [8, 10], "counts": [40, 40]}, "iscrowd": 1}
    assert read_annotations(annotation, {"segmentation": INNER_SQUARE}).get_segments(
        0
    ).is_crowd.tolist() == [True, False]
    cvat_annotation = annotation | {"attributes": {"occluded": False}}
    assert read_annotations(cvat_annotation).get_segments(0).is_crowd.tolist() == [False]


@pytest.mark.parametrize(
    "name", ["a b.jpg", "images\\1\\a b.jpg", "/data/upload/3/0a1b2c3d-a%20b.jpg"]
)
def test_labelling_tool_file_names_are_resolved(read_annotations, name):
    dataset = read_annotations(
        {"segmentation": OUTER_SQUARE}, image={"file_name": name, "width": None, "height": None}
    )
    assert dataset.get_image_path(0).parts[-2:] == ("day 1", "a b.jpg")


@pytest.mark.parametrize(
    ("annotation", "image", "message"),
    [
        ({"segmentation": [], "bbox": [1, 1, 2, 2]}, {}, "bounding boxes alone"),
        ({"segmentation": {"size": [8, 10], "counts": [5, 500]}}, {}, "sum to 505 pixels"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, {}, "far outside"),
        ({"segmentation": OUTER_SQUARE, "category_id": 9}, {}, "unlisted image or category"),
        ({"segmentation": OUTER_SQUARE}, {"width": 8, "height": 10}, "resized or rotated"),
        (
            {"segmentation": OUTER_SQUARE},
            {"file_name": "../../other.jpg"},
            "other.jpg, which is not under",
        ),
    ],
)
def test_invalid_annotation_error_names_file_and_cause(
    read_annotations, annotation, image, message
):
    with pytest.raises(InputError, match=f"labels.json.*{message}"):
        read_annotations(annotation, image=image)


def test_classes_match_by_name_and_conflicting_ids_are_reassigned(synthetic_dataset, caplog):
    caplog.set_level("INFO", "adapt")
    dataset = load_panoptic_dataset(synthetic_dataset[0])
    remapped_dataset = remap_categories(
        dataset,
        [
            CATEGORIES[0] | {"id": 8, "name": "Sky , heaven"},
            CATEGORIES[1] | {"id": 30, "name": "moon"},
        ],
    )
    assert {c["name"]: c["id"] for c in remapped_dataset.categories} == {
        "Sky , heaven": 8,
        "moon": 30,
        "grass": 2,
        "road": 3,
        "house": 4,
        "tree": 5,
        "ball": 6,
        "star": 7,
        "kite": 31,
    }
    expected_ids = [{1: 8, 8: 31}.get(c, c) for c in dataset.all_segments.category_ids]
    assert remapped_dataset.all_segments.category_ids.tolist() == expected_ids
    assert "kite: new class, id 8 -> 31" in caplog.text


def test_class_name_matching_normalizes_unicode_and_whitespace(synthetic_dataset):
    dataset = load_panoptic_dataset(synthetic_dataset[0])
    dataset.categories[0]["name"] = "cafe\u0301\u00a0roof "
    model_class = CATEGORIES[0] | {"name": "caf\u00e9 roof"}
    assert remap_categories(dataset, [model_class]).categories == [model_class, *CATEGORIES[1:]]


def test_split_keeps_only_image_of_rare_class_in_training_set(synthetic_dataset):
    dataset = load_panoptic_dataset(synthetic_dataset[0])
    dataset.all_segments.category_ids[0] = 99
    dataset.categories.append(CATEGORIES[0] | {"id": 99})
    for seed in range(20):
        train_dataset, val_dataset = split_train_val(dataset, seed)
        assert (len(val_dataset), train_dataset.image_ids[0]) == (4, 0)
        assert sorted(train_dataset.image_ids + val_dataset.image_ids) == dataset.image_ids
        assert np.array_equal(
            val_dataset.get_segments(1).areas, dataset.get_segments(val_dataset.image_ids[1]).areas
        )


def test_learn_from_panoptic_labels_retains_old_classes(
    trained_run, synthetic_dataset, run_cli, tmp_path
):
    image_directory = load_panoptic_dataset(synthetic_dataset[0]).image_root
    checkpoint = shutil.copy(trained_run.get_final_checkpoint_path(0), tmp_path / "standalone.pth")
    data_args = "--data", synthetic_dataset[0], "--images", image_directory
    command = "learn", checkpoint, *data_args, "--out", tmp_path / "output"
    stdout = run_cli(*command, "SOLVER.MAX_ITER", 30)
    mean_row = next(line for line in stdout.splitlines() if "of old classes" in line)
    pq_before, pq_after = mean_row.split()[-2:]
    assert float(pq_after) >= float(pq_before) - 5 > 0
    assert "mean of new classes" in stdout
    model_path = stdout.split("Model: ")[1].strip()
    assert [c["name"] for c in Predictor(model_path).classes[-3:]] == ["ball", "star", "kite"]
    assert RunDirectory(tmp_path / "output").load_step_result(1)["config"]["CONT.CACHE.VIEWS"] > 0
    assert RunDirectory(tmp_path / "output").load_results()["method"] == "adapt_plus"
    assert run_cli(*command, "SOLVER.MAX_ITER", 30) == stdout  # the finished step is reused
    with pytest.raises(SystemExit, match="no new class to learn; the model already has sky, grass"):
        run_cli("learn", model_path, *command[2:])


def test_learn_trains_base_and_incremental_step_from_instance_labels(
    read_annotations, run_cli, tmp_path
):
    labels_path = tmp_path / "labels.json"
    path_args = (
        "--data",
        labels_path,
        "--images",
        tmp_path / "image_root",
        "--out",
        tmp_path / "run",
    )
    read_annotations({"segmentation": OUTER_SQUARE})
    run_cli(
        "learn",
        *path_args,
        "MODEL.DEVICE",
        "cpu",
        "MODEL.BACKBONE.WEIGHTS",
        "",
        "SOLVER.MAX_ITER",
        1,
    )
    read_annotations({"segmentation": OUTER_SQUARE, "category_id": 2})
    run = RunDirectory(tmp_path / "run")
    options = "--val", labels_path, "--stuff", "rug"
    run_cli("learn", run.get_final_checkpoint_path(0), *path_args, *options, "SOLVER.MAX_ITER", 1)
    classes = Predictor(run.get_final_checkpoint_path(1)).classes
    assert [(c["name"], c["isthing"]) for c in classes] == [("cat", 1), ("rug", 0)]
    assert run.load_step_result(1)["pq"]["base"] is None  # --val has no "cat" annotation


def test_missing_image_with_duplicate_basename_raises_input_error(read_annotations, tmp_path):
    read_annotations({"segmentation": OUTER_SQUARE})
    labels = json.loads((tmp_path / "labels.json").read_text())
    labels["images"].append({"id": 1, "file_name": "day 2/a b.jpg"})
    labels["annotations"].append(labels["annotations"][0] | {"image_id": 1})
    (tmp_path / "labels.json").write_text(json.dumps(labels))
    with pytest.raises(InputError, match=r"day 2/a b.jpg, which is not .* another directory"):
        AnnotationSource(tmp_path / "labels.json", tmp_path / "image_root").read_dataset(
            tmp_path / "p.json"
        )
