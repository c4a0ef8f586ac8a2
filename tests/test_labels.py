"""Tests that each annotation is converted, skipped with a logged reason, or rejected."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from label_files import (
    HEIGHT,
    WIDTH,
    build_learn_command,
    edit_json,
    make_box_polygon,
    make_id_map,
    read_labels,
    write_instances,
    write_panoptic,
    write_random_image,
)
from PIL import Image
from pycocotools import mask as rle

from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.builtin import load_dataset
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.formats.coco_masks import _decode_counts
from adapt.data.labels.category_mapping import remap_categories
from adapt.data.labels.splits import split_train_val
from adapt.data.synthetic import CATEGORIES
from adapt.errors import InputError
from adapt.utils.image_io import write_id_map

IMAGE_SIZE = [HEIGHT, WIDTH]


def encode_full_mask(height, width):
    return rle.encode(np.ones((height, width), np.uint8, order="F"))["counts"].decode()


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        (make_box_polygon(0.1, 0.2, 0.9, 1.01), "normalized and not in pixels"),
        (make_box_polygon(right="nan"), "NaN or infinite"),
        (make_box_polygon(top="-inf"), "NaN or infinite"),
        ([[1, 2, 3, 4, 5, 6, 7]], "odd number"),
        ({"size": IMAGE_SIZE, "counts": encode_full_mask(20, 20)}, "sum to 400 pixels"),
        ({"size": IMAGE_SIZE, "counts": encode_full_mask(99, 99)}, "sum to 9801 pixels"),
        ({"size": IMAGE_SIZE, "counts": "0\x00é"}, "corrupt"),
        ({"size": IMAGE_SIZE, "counts": "o" * 20 + "0"}, "corrupt"),
        ({"size": IMAGE_SIZE, "counts": [HEIGHT * WIDTH + 5, -5]}, "corrupt"),
        ({"size": IMAGE_SIZE[::-1], "counts": [0, HEIGHT * WIDTH]}, "`size` is"),
    ],
)
def test_invalid_mask_raises_input_error(tmp_path, segmentation, message):
    labels = write_instances(tmp_path, [{}, {"segmentation": segmentation}])
    with pytest.raises(InputError, match=f"labels.json: annotation 2 of a.png .*{message}"):
        read_labels(labels)


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=30))
def test_decode_counts_inverts_pycocotools_encoding(counts):
    encoded = rle.frPyObjects({"size": [1, sum(counts)], "counts": counts}, 1, sum(counts))
    assert _decode_counts(encoded["counts"].decode()).tolist() == counts


def test_skipped_annotations_are_counted_by_class_and_reason(tmp_path, caplog):
    annotations = [
        {"image_id": "1"},
        {"segmentation": [], "bbox": [1, 1, 5, 5]},
        {"segmentation": [[3, 3, 4, 4]]},
        {"segmentation": make_box_polygon(40, 0, 60, 20), "iscrowd": 1},
        {"segmentation": make_box_polygon()[0]},
    ]
    dataset = read_labels(write_instances(tmp_path, annotations, image_names=["a.png", "b.png"]))
    assert dataset.all_segments.areas.tolist() == [400, 400]
    for expected in (
        "crate: annotations without a polygon or mask, skipped: 1 (annotation 2)",
        "crate: annotations with zero area, skipped: 1 (annotation 3)",
        "crate: fully occluded annotations, skipped: 1 (annotation 1)",
        "crate: crowd annotations (`iscrowd` 1), excluded from training: 1 (in a.png)",
        "images without a polygon or mask, skipped: 1 (b.png)",
    ):
        assert expected in caplog.text


@pytest.mark.parametrize(
    "annotation_fields",
    [{"iscrowd": 1}, {"segmentation": None}, {"segmentation": make_box_polygon(70, 0, 90, 9)}],
)
def test_class_without_training_target_raises_input_error(
    tmp_path, run_cli, capsys, annotation_fields
):
    annotation = {"category_id": 2, "segmentation": make_box_polygon(30, 0, 50, 9)}
    annotation |= annotation_fields
    labels = write_instances(tmp_path, [{}, annotation], class_names=["crate", "washer"])
    with pytest.raises(InputError, match=r"class 'washer' has 0 training targets.*: 1 \("):
        read_labels(labels)
    with pytest.raises(SystemExit, match="did not pass"):
        run_cli("check", labels.path, "--images", labels.image_directory)
    assert "'washer' has 0 training targets" in capsys.readouterr().out
    # A class of the model is only evaluated, so it needs no training target.
    read_labels(labels, model_classes=[CATEGORIES[4] | {"name": "washer"}])


def test_check_accepts_same_labels_as_learn(tmp_path, run_cli):
    labels = write_instances(
        tmp_path, [{}, {"segmentation": None}], class_names=["crate", "unused"]
    )
    edit_json(labels.path, lambda c: c["images"][0].update(file_name="images/A.PNG?token=1"))
    stdout = run_cli("check", labels.path, "--images", labels.image_directory)
    assert ["0", "crate", "1", "1"] in [line.split() for line in stdout.splitlines()]
    assert "skipped: 1 (annotation 2)" in stdout
    assert stdout.endswith("No errors.\n")
    assert {path.name for path in tmp_path.iterdir()} == {"labels.json", "image_root"}


def test_png_id_mismatch_fails_every_command(tmp_path, run_cli, make_overrides):
    labels = write_panoptic(tmp_path, [make_id_map(0, 20)])
    write_id_map(tmp_path / "labels" / "1.png", make_id_map(0, 20) << 16)  # saved as BGR
    message = r"1.png: ids \[65536, 131072\] are only in the PNG; ids \[1, 2\] are only in the JSON"
    with pytest.raises(InputError, match=message):
        load_panoptic_dataset(labels.path, labels.image_directory).read_sample(0)
    dataset_overrides = (
        "DATASETS.TRAIN",
        labels.path,
        "DATASETS.TRAIN_IMAGES",
        labels.image_directory,
    )
    overrides = make_overrides(tmp_path / "train", *dataset_overrides, "CONT.BASE_CLS", 0)
    overrides += [str(arg).replace("TRAIN", "TEST") for arg in dataset_overrides]
    for command in (
        build_learn_command(labels, tmp_path / "learn"),
        ("train", "--config-file", "demo/step0.yaml", *overrides),
        ("score", labels.path, write_panoptic(tmp_path / "predictions", [make_id_map(0)]).path),
    ):
        with pytest.raises(SystemExit, match=message):
            run_cli(*command)
    assert not list(tmp_path.rglob("*.pth"))


def test_filtered_json_and_occluded_stuff_are_accepted_and_counted(tmp_path, caplog):
    labels = write_panoptic(tmp_path, [make_id_map(0, 20)] * 2, ["a.png", "b.png"], ["x", "wall"])

    def edit_segments(contents):
        contents["categories"][1]["isthing"] = 0
        contents["annotations"][0]["segments_info"].pop()
        contents["annotations"][1]["segments_info"].append({"id": 9, "category_id": 2, "area": 4})

    edit_json(labels.path, edit_segments)
    assert len(read_labels(labels)) == 2
    assert "unlabelled: 1 (1.png has [2])" in caplog.text
    assert "excluded from training: 1 (id 9 of 2.png)" in caplog.text


@pytest.mark.parametrize("is_panoptic", [False, True])
def test_known_stuff_is_merged_and_unannotated_images_are_evaluated(tmp_path, is_panoptic):
    options = {"image_names": ["a.png", "b.png"], "class_names": ["Sky"]}
    boxes = [{"segmentation": make_box_polygon(left, 5, left + 10, 15)} for left in (0, 20)]
    labels = (
        write_panoptic(tmp_path, [make_id_map(0, 20)], **options)
        if is_panoptic
        else write_instances(tmp_path, boxes, **options)
    )
    assert len(read_labels(labels, model_classes=CATEGORIES)) == 1
    dataset = read_labels(labels, model_classes=CATEGORIES, is_validation=True)
    assert [dataset.get_segments(index).areas.tolist() for index in range(2)] == [[200], []]
    assert dataset.read_sample(1)[1].all()  # not void, on which PQ would ignore a false positive
    with pytest.raises(InputError, match="it is a thing class in the model"):
        read_labels(replace(labels, stuff_names=["house"]), model_classes=CATEGORIES)


def test_new_classes_differing_in_letter_case_stay_distinct(tmp_path):
    annotations = [{}, {"category_id": 2, "segmentation": make_box_polygon(30, 0, 50, 9)}]
    dataset = read_labels(write_instances(tmp_path, annotations, class_names=["A", "a"]))
    for model_classes in ([], [CATEGORIES[3] | {"name": "A"}]):
        categories = remap_categories(dataset, model_classes).categories
        assert [category["name"] for category in categories] == ["A", "a"]


def test_duplicate_images_stay_in_same_split(tmp_path):
    names = [f"p{n}_jpg.rf.{n}{copy}f.png" for n in range(6) for copy in "abc"] + ["x.png", "y.png"]
    labels = write_instances(tmp_path, [{"image_id": i + 1} for i in range(len(names))], names)
    write_random_image(labels.image_directory / "y.png", seed=names.index("x.png"))
    dataset = read_labels(labels)
    for seed in range(20):
        train_stems, val_stems = (
            {name.split(".")[0].replace("y", "x") for name in subset.image_names}
            for subset in split_train_val(dataset, seed)
        )
        assert val_stems
        assert not train_stems & val_stems


def test_label_studio_polygons_on_exif_rotated_image_are_rescaled(tmp_path):
    # The left half and top quarter of the rotated image, scaled by the stored width and height.
    labels = write_instances(
        tmp_path, [{"segmentation": make_box_polygon(0, 0, 32, 12)}], ["a.jpg"]
    )
    exif = Image.Exif()
    exif[0x0112] = 6
    write_random_image(labels.image_directory / "a.jpg", exif=exif)
    with pytest.raises(InputError, match="ignored its EXIF orientation"):
        read_labels(labels)
    edit_json(labels.path, lambda c: c.update(info={"contributor": "Label Studio"}))
    dataset, expected = read_labels(labels), np.zeros((WIDTH, HEIGHT), bool)
    expected[:16, :24] = True
    assert np.array_equal(dataset.read_sample(0)[1] == dataset.get_segments(0).ids[0], expected)


def test_void_category_does_not_shift_class_split(tmp_path):
    labels = write_panoptic(tmp_path, [make_id_map(0)], class_names=["wall", "flag"])
    edit_json(
        labels.path, lambda c: c["categories"].append({"id": 0, "name": "void", "isthing": 0})
    )
    dataset = load_dataset(str(labels.path), str(labels.image_directory))
    assert [category["name"] for category in dataset.categories] == ["wall", "flag"]


def test_label_png_is_not_substituted_for_missing_image(tmp_path):
    labels = write_panoptic(tmp_path, [make_id_map(0)], ["1.png"])
    (labels.image_directory / "1.png").unlink()
    with pytest.raises(InputError, match=r"1\.png, which is not under"):
        read_labels(replace(labels, image_directory=tmp_path))


@pytest.mark.parametrize("key", ["MODEL.WEIGHTS", "MODEL.BACKBONE.WEIGHTS", "DATASETS.TEST"])
def test_learn_rejects_unsupported_overrides(tmp_path, run_cli, key):
    with pytest.raises(SystemExit, match=f"does not take {key}"):
        run_cli(
            *build_learn_command(write_instances(tmp_path, [{}]), tmp_path / "output"), key, "x"
        )


def test_learn_adapts_inherited_accumulation_to_batch_size(tmp_path, run_cli, monkeypatch):
    def load_accumulating_checkpoint(path):
        checkpoint = load_checkpoint(path)
        checkpoint.cfg.SOLVER.update(IMS_PER_BATCH=16, ACCUMULATE=8)
        return checkpoint

    monkeypatch.setattr("adapt.workflows.learn.load_checkpoint", load_accumulating_checkpoint)
    run_cli(*build_learn_command(write_instances(tmp_path, [{}]), tmp_path / "output"))
    assert "Device: cpu" in (tmp_path / "output" / "step2" / "log.txt").read_text()
