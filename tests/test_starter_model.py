"""The starter model: its size, its backbone's digest, and `adapt learn` from its weights."""

import pytest
import torch
from safetensors.torch import save_file

from adapt import Predictor
from adapt.checkpoint import starter
from adapt.checkpoint.serialization import load_checkpoint
from adapt.checkpoint.tensor_files import load_tensors
from adapt.config import load_config, select_config_values
from adapt.config_keys import ARCHITECTURE_KEYS
from adapt.data.builtin import load_dataset
from adapt.errors import InputError

STARTER_PATH = starter.STARTER_DIRECTORY / "voc.pth"


@pytest.fixture(scope="module")
def starter_checkpoint():
    try:
        return load_checkpoint("voc")
    except InputError as error:
        if "Hugging Face hub" not in str(error):
            raise
        pytest.skip(f"the backbone is unavailable: {error}")


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_file_is_small_and_has_the_architecture_of_learn(device_type):
    assert STARTER_PATH.stat().st_size < 10e6
    expected = select_config_values(
        load_config(f"learn/starter_{device_type}.yaml"), ARCHITECTURE_KEYS
    )
    assert expected.items() <= load_tensors(STARTER_PATH)["config"].items()


def test_other_backbone_weights_are_rejected(tmp_path, monkeypatch):
    save_file({"cls_token": torch.zeros(1)}, tmp_path / "model.safetensors")
    monkeypatch.setattr(starter, "resolve_model_file", lambda _, name, **kwargs: tmp_path / name)
    with pytest.raises(InputError, match="does not have the weights of timm/"):
        load_checkpoint("voc")


def test_starter_model_segments_a_photograph(
    starter_checkpoint, reference_data_directory, monkeypatch
):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(reference_data_directory / "data"))
    dataset = load_dataset("voc_2012_panoptic_val")
    result = Predictor("voc")(dataset.get_image_path(0))
    assert {s.category_id for s in result.segments} == set(dataset.get_segments(0).category_ids)


@pytest.mark.parametrize(("checkpoint_args", "step", "num_classes"), [(["voc"], 1, 29), ([], 0, 8)])
def test_learn_starts_from_the_starter_model(
    checkpoint_args, step, num_classes, starter_checkpoint, synthetic_dataset, run_cli, tmp_path
):
    args = "--data", synthetic_dataset[1], "--out", tmp_path, "--tile", 64
    run_cli("learn", *checkpoint_args, *args, "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 1e-6)
    weights = load_checkpoint(tmp_path / f"step{step}" / "model_final.pth").weights
    assert len(weights["decoder.classifier.bias"]) == num_classes + 1
    key = "decoder.query_feat.weight"
    torch.testing.assert_close(weights[key], starter_checkpoint.weights[key], atol=1e-4, rtol=0)
