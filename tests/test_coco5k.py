"""Tests of the coco5k splits, protocols and study."""

import json
from pathlib import Path

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog

from adapt.config import load_config
from adapt.data.builtin import get_model_classes, load_dataset
from adapt.engine.solver import get_max_iter
from adapt.errors import InputError
from adapt.evaluation.evaluator import PanopticEvaluator
from adapt.workflows.protocol_runner import load_protocol
from adapt.workflows.study import plan_study


@pytest.fixture
def write_val2017(tmp_path, monkeypatch):
    """A function that writes COCO's annotation file. Image `i` has one segment, of id `i + 1`."""
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    for name in ("annotations", "val2017"):
        (tmp_path / "coco" / name).mkdir(parents=True)

    def write_annotations(image_ids):
        contents = {
            "categories": [{"id": 1, "name": "person", "isthing": 1}],
            "images": [{"id": i, "file_name": f"{i}.jpg"} for i in image_ids],
            "annotations": [
                {
                    "image_id": i,
                    "file_name": f"{i}.png",
                    "segments_info": [{"id": int(i) + 1, "category_id": 1, "area": 1}],
                }
                for i in image_ids
            ],
        }
        (tmp_path / "coco/annotations/panoptic_val2017.json").write_text(json.dumps(contents))

    return write_annotations


def compute_schedule(protocol, overrides=()):
    """Return the iteration count of each step."""
    configs = load_protocol(protocol, overrides).values()
    for cfg in configs:
        cfg.MODEL["CLASSES"] = get_model_classes(cfg)
    return [*map(get_max_iter, configs)]


@pytest.mark.parametrize(
    ("name", "expected_ids"), [("coco5k_train", [139, 632, 51]), ("coco5k_val", [285, 1000])]
)
def test_multiples_of_five_are_for_validation(name, expected_ids, write_val2017):
    write_val2017([139, 285, 632, 1000, 51])
    dataset = load_dataset(name)
    assert dataset.image_ids == expected_ids
    assert dataset.all_segments.ids.tolist() == [i + 1 for i in expected_ids]
    assert dataset.get_image_path(0).parts[-2:] == ("val2017", f"{expected_ids[0]}.jpg")
    assert [record["image_id"] for record in DatasetCatalog.get(name)] == expected_ids
    assert not hasattr(MetadataCatalog.get(name), "panoptic_json")
    assert len(load_dataset("coco_2017_val_panoptic")) == 5


@pytest.mark.parametrize(
    ("image_ids", "message"),
    [([1, 2], "has no image of coco5k_val"), (["5"], "needs integer image ids, got '5'")],
)
def test_invalid_image_ids_error_names_file_and_cause(image_ids, message, write_val2017):
    write_val2017(image_ids)
    with pytest.raises(InputError, match=f"panoptic_val2017.json.*{message}"):
        load_dataset("coco5k_val")


@pytest.mark.parametrize("protocol", ["83-10", "83-5", "joint"])
def test_protocol_has_classes_of_coco_protocol(protocol):
    actual, expected = (
        [get_model_classes(cfg) for cfg in load_protocol(f"{name}/{protocol}").values()]
        for name in ("coco5k", "coco")
    )
    assert actual == expected and sum(map(len, actual[-1])) == 133


def test_study_gives_every_run_the_iterations_of_joint_training():
    jobs = [job for job in plan_study("coco5k", Path(), [], None) if job.stage]
    assert {job.config_path for job in jobs} == {"coco5k/83-10", "coco5k/83-5", "coco5k/joint"}
    assert len({sum(compute_schedule(job.config_path, job.overrides)) for job in jobs}) == 1


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["protocol", "coco5k/83-10"], 48),
        (["train", "--config-file", "coco5k/joint/step0.yaml"], 48),
        (["protocol", "voc/15-1"], 24),
    ],
)
def test_preset_beside_protocol_replaces_builtin_preset(args, expected, run_cli, monkeypatch):
    def report_query_count(_, overrides, *_args):
        cfg = load_config("demo/step0.yaml", overrides)
        raise InputError(f"{cfg.MODEL.MASK_FORMER.NUM_OBJECT_QUERIES} queries")

    for name in ("run_protocol", "run_protocol_step"):
        monkeypatch.setattr(f"adapt.workflows.protocol_runner.{name}", report_query_count)
    with pytest.raises(SystemExit, match=f"{expected} queries"):
        run_cli(*args, "--preset", "dinov2_cpu")


def test_panopticapi_rejects_a_split(write_val2017, tmp_path):
    write_val2017([1, 5])
    dataset = load_dataset("coco5k_val")
    with pytest.raises(InputError, match=r"cannot score a subset of .*panoptic_val2017.json"):
        PanopticEvaluator(dataset, [dataset.categories], tmp_path, use_panopticapi=True)
