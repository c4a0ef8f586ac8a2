"""The starter model: its size, its backbone's digest, and `adapt learn` from its weights."""

import json

import pytest
import torch
from safetensors.torch import save_file

from adapt import Predictor
from adapt.checkpoint import starter
from adapt.checkpoint.heads import split_heads
from adapt.checkpoint.migration import migrate_contents
from adapt.checkpoint.serialization import load_checkpoint
from adapt.checkpoint.tensor_files import load_tensors
from adapt.config import get_config, load_config, select_config_values, select_scope
from adapt.config_keys import Scope
from adapt.data.builtin import load_dataset
from adapt.errors import InputError
from adapt.workflows.learn_options import VIT_NAMES


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_file_is_small_and_has_the_architecture_of_learn(device_type):
    assert all(path.stat().st_size < 10e6 for path in starter.STARTER_DIRECTORY.iterdir())
    assert sum(path.stat().st_size for path in starter.STARTER_DIRECTORY.iterdir()) < 15e6
    expected = select_scope(load_config(f"learn/starter_{device_type}.yaml"), Scope.ARCHITECTURE)
    stored_config = migrate_contents(load_tensors(starter.STARTER_PATH))["config"]
    assert expected.items() <= select_config_values(get_config(stored_config)).items()


def test_other_backbone_weights_are_rejected(tmp_path, monkeypatch):
    save_file({"cls_token": torch.zeros(1)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(starter, "resolve_model_file", lambda _, name, **kwargs: tmp_path / name)
    with pytest.raises(InputError, match="does not have the weights of timm/"):
        load_checkpoint("voc")


@pytest.mark.parametrize("name", ["coco", "voc"])
def test_starter_model_segments_a_photograph(
    name, starter_checkpoint, reference_data_directory, monkeypatch
):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(reference_data_directory / "data"))
    dataset = load_dataset("voc_2012_panoptic_val")
    segments = Predictor(name)(dataset.get_image_path(0)).segments
    assert {s.name for s in segments if s.is_thing} == {"train"}
    if name == "voc":  # it has the data set's ids, and its background class
        assert {s.category_id for s in segments} == set(dataset.get_segments(0).category_ids)


def test_added_head_equals_the_head_of_a_first_model(
    starter_checkpoint, synthetic_dataset, run_cli, tmp_path
):
    args = "--data", synthetic_dataset[1], "--tile", 64, "SOLVER.MAX_ITER", 2
    args += "MODEL.MASK_FORMER.NUM_OBJECT_QUERIES", 110, "MODEL.DEVICE", "cpu"
    args += "MODEL.MASK_FORMER.TEST.CLASS_THRESHOLDS", "[]"
    run_cli("learn", *args, "--out", tmp_path / "alone")
    run_cli("learn", "voc", *args, "--out", tmp_path / "added")
    _, (expected,) = split_heads(load_checkpoint(tmp_path / "alone/step0/model_final.pth"))
    _, (base, added) = split_heads(load_checkpoint(tmp_path / "added/step1/model_final.pth"))
    torch.testing.assert_close(added.weights, expected.weights, atol=0, rtol=0)
    _, (starter_head,) = split_heads(starter_checkpoint)
    torch.testing.assert_close(base.weights, starter_head.weights, atol=0, rtol=0)
    key = "decoder.query_feat.weight"
    _, (initial,) = split_heads(load_checkpoint("coco"))
    torch.testing.assert_close(added.weights[key][:100], initial.weights[key], atol=1e-3, rtol=0)
    rows = json.loads(run_cli("classes", tmp_path / "added/step1/model_final.pth", "--json"))
    assert {(row["step"], row["size"], row["threshold"]) for row in rows} == {
        (0, 256, 0.7),
        (1, 64, 0.5),
    }


def test_base_model_keeps_the_starter_head_on_another_backbone(
    starter_checkpoint, synthetic_dataset, run_cli, tmp_path, monkeypatch
):
    monkeypatch.setitem(VIT_NAMES, "base", "test_vit")
    monkeypatch.setattr("adapt.engine.initialization.load_backbone_weights", lambda *_: None)
    args = "--data", synthetic_dataset[1], "--model", "base", "--size", 64, "--out", tmp_path
    run_cli("learn", *args, "SOLVER.MAX_ITER", 1, "MODEL.DEVICE", "cpu")
    checkpoint, key = (
        load_checkpoint(tmp_path / "step0/model_final.pth"),
        "decoder.query_feat.weight",
    )
    assert checkpoint.cfg.MODEL.TIMM.NAME == "test_vit"
    expected = load_checkpoint("coco").weights[key]
    torch.testing.assert_close(checkpoint.weights[key], expected, atol=1e-3, rtol=0)
