"""The label page of `adapt check` and `adapt learn`, and training and scoring on what it shows."""

import json

import numpy as np
import pytest
import torch
from label_files import (
    HEIGHT,
    WIDTH,
    build_learn_command,
    make_box_polygon,
    make_id_map,
    read_labels,
    write_instances,
    write_panoptic,
)
from pycocotools import mask as rle

from adapt.data.dataset_mapper import TrainMapper
from adapt.data.labels.summary import summarize_labels
from adapt.data.labels.tiling import write_tiled_dataset
from adapt.evaluation.evaluator import PanopticEvaluator
from adapt.evaluation.semantic_instance import InstanceEvaluator

ROBOFLOW_INFO = {"description": "Exported from roboflow.com"}


def summarize_source(source, input_size):
    dataset = read_labels(source)
    selections = {0: (dataset.categories, np.arange(len(dataset)))}
    return summarize_labels("Training", dataset, selections, input_size)


@pytest.mark.parametrize(("short_side", "small_count"), [(48, 0), (24, 1), (6, 2)])
def test_objects_that_resizing_loses_are_counted(short_side, small_count, tmp_path):
    source = write_instances(tmp_path, [{}, {"segmentation": make_box_polygon(40, 0, 46, 6)}])
    summary = summarize_source(source, (short_side, 100))
    (row,) = summary.steps[0].classes
    assert (row.sizes, row.small_count) == ([6, 13, 20], small_count)
    assert len(summary.describe_small_objects()) == bool(small_count)


def test_sizes_are_measured_if_the_json_has_no_areas(tmp_path):
    summary = summarize_source(write_panoptic(tmp_path, [make_id_map(0, 20)]), (48, 64))
    assert summary.steps[0].classes[0].sizes == [10, 10, 10]


def test_sample_includes_a_rare_class_in_its_color(tmp_path):
    annotations = [{"image_id": index + 1, "category_id": 1 + (index == 1)} for index in range(30)]
    names = [f"{index:02}.png" for index in range(30)]
    summary = summarize_source(write_instances(tmp_path, annotations, names, ["a", "b"]), (48, 64))
    (sample,) = (sample for sample in summary.samples if sample.description.startswith("b"))
    assert (sample.image_name, len(summary.samples)) == ("01.png", 12)
    expected = 0.4 * 127.5 + 0.6 * np.array(summary.steps[0].classes[1].category["color"])
    actual = np.asarray(sample.overlay)[70:200, 70:200].mean(axis=(0, 1))
    assert actual == pytest.approx(expected, abs=8)


def test_page_renders_in_browser(open_page, run_cli, tmp_path):
    names = ["<i>a.png", "b.png", "c.png"]
    annotations = [{}, {"image_id": 3}]
    source = write_instances(tmp_path, annotations, names, ["<b>crate"], info=ROBOFLOW_INFO)
    command = "check", source.path, "--images", source.image_directory, "--out", tmp_path / "page"
    assert "3 images, 1 without objects" in run_cli(*command)
    (source.image_directory / "c.png").unlink()
    with pytest.raises(SystemExit, match="did not pass"):
        run_cli(*command)
    page = open_page(tmp_path / "page" / "labels.html")
    cells = page.locator(".counts tbody :is(th, td)").all_inner_texts()
    assert cells == ["<b>crate", "thing", "1", "1", "0", "20", "20", "20", "0"]
    assert "c.png, which is not under" in page.inner_text(".errors")
    assert page.locator("figcaption").all_inner_texts()[1] == "b.png\nno objects"
    assert page.locator("b, i").count() == 0
    widths = page.eval_on_selector_all("img", "images => images.map(i => i.naturalWidth)")
    assert widths == [480, 480]


def test_page_does_not_replace_another_file(run_cli, tmp_path):
    source = write_instances(tmp_path, [{}])
    (tmp_path / "labels.html").write_text("mine")
    with pytest.raises(SystemExit, match=r"labels\.html exists"):
        run_cli("check", source.path, "--out", tmp_path)
    assert (tmp_path / "labels.html").read_text() == "mine"


def test_check_names_a_list_of_detections(run_cli, tmp_path):
    (path := tmp_path / "instances.json").write_text(json.dumps([{"image_id": 1, "score": 0.5}]))
    with pytest.raises(SystemExit, match="a list of COCO detections"):
        run_cli("check", path)


@pytest.mark.parametrize("view_count", [0, 2])
def test_learn_writes_page_and_then_trains_on_negatives(
    view_count, run_cli, tmp_path, monkeypatch, caplog
):
    source = write_instances(tmp_path, [{}], ["a.png", "b.png"], info=ROBOFLOW_INFO)
    get_example, target_counts = TrainMapper.__getitem__, {}

    def record_target_count(mapper, key):
        assert "1 of them without objects" in (tmp_path / "run/step2/labels.html").read_text()
        example = get_example(mapper, key)
        target_counts[key.image_index] = len(example["target"].classes)
        return example

    monkeypatch.setattr(TrainMapper, "__getitem__", record_target_count)
    overrides = "SOLVER.IMS_PER_BATCH", 1, "CONT.CACHE.VIEWS", view_count
    overrides += "DATALOADER.NUM_WORKERS", 0
    run_cli(*build_learn_command(source, tmp_path / "run", 2), *overrides, "--val", source.path)
    assert target_counts == {0: 1, 1: 0}
    assert caplog.text.count("crate: new class") == 2


def test_tiles_of_a_negative_are_negatives(tmp_path):
    source = write_instances(tmp_path, [{}], ["a.png", "b.png"], info=ROBOFLOW_INFO)
    tiles = write_tiled_dataset(read_labels(source), 48, tmp_path / "tiles" / "tiles.json")
    assert tiles.image_names[tiles.list_negative_indices()].tolist() == ["1_0.png", "1_1.png"]


@pytest.mark.parametrize(("bbox", "expected"), [([40, 8, 20, 20], (100, 100)), (None, (66.7, 50))])
def test_detection_in_a_box_without_mask_is_no_error(bbox, expected, tmp_path):
    source = write_instances(tmp_path, [{}, {"segmentation": [], "bbox": bbox}])
    dataset = read_labels(source, is_validation=True)
    id_map = np.zeros((HEIGHT, WIDTH), np.int32, order="F")
    id_map[8:28, 8:28], id_map[10:26, 42:58] = 1, 2
    output = {
        "panoptic_seg": (torch.tensor(id_map), [{"id": i, "category_id": 0} for i in (1, 2)]),
        "detections": [
            {"category_id": 0, "score": i, "segmentation": rle.encode((id_map == i).view(np.uint8))}
            for i in (1, 2)
        ],
    }
    results = {}
    for evaluator in (
        PanopticEvaluator(dataset, [dataset.categories], tmp_path / "inference"),
        InstanceEvaluator(dataset, [dataset.categories]),
    ):
        evaluator.reset()
        evaluator.process_image(0, output)
        results |= evaluator.evaluate()
    assert (results["pq"]["all"], results["ap"]["all"]) == pytest.approx(expected, abs=0.1)
