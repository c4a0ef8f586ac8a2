"""Tests of inference and training in bf16 and on a GPU, against fp32 on the CPU."""

from itertools import chain

import pytest
import torch

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.workflows.protocol_runner import run_protocol

CUDA_OVERRIDES = {"MODEL.DEVICE": "cuda"}
BF16_OVERRIDES = {"TEST.AMP.ENABLED": True}

pytestmark = pytest.mark.parametrize(
    "overrides",
    [
        pytest.param(BF16_OVERRIDES, id="bf16"),
        pytest.param(
            CUDA_OVERRIDES | {"MODEL.TRITON": False}, marks=pytest.mark.gpu, id="cuda-no-triton"
        ),
        pytest.param(CUDA_OVERRIDES, marks=pytest.mark.gpu, id="cuda"),
        pytest.param(CUDA_OVERRIDES | BF16_OVERRIDES, marks=pytest.mark.gpu, id="cuda-bf16"),
    ],
)


def predict_category_ids(checkpoint_path, image_paths, overrides):
    """Return the category id of every pixel of all images, with 0 for void."""
    predictor = Predictor(checkpoint_path, {"MODEL.DEVICE": "cpu"} | overrides)
    category_ids = []
    for segmentation in predictor(image_paths):
        lookup_table = [0, *(segment.category_id for segment in segmentation.segments)]
        category_ids += [lookup_table[segment_id] for segment_id in segmentation.ids.flat]
    return torch.tensor(category_ids)


def test_predictions_match_cpu_fp32(trained_run, synthetic_dataset, overrides):
    checkpoint_path = trained_run.get_final_checkpoint_path(2)
    image_paths = sorted(load_panoptic_dataset(synthetic_dataset[1]).image_root.iterdir())
    expected = predict_category_ids(checkpoint_path, image_paths, {})
    actual = predict_category_ids(checkpoint_path, image_paths, overrides)
    assert (actual == expected).float().mean() > 0.93


def test_training_produces_finite_weights(make_overrides, tmp_path, overrides):
    values = overrides | {"SOLVER.AMP.ENABLED": "TEST.AMP.ENABLED" in overrides}
    run = run_protocol("demo", make_overrides(tmp_path, *chain.from_iterable(values.items())))
    weights = load_checkpoint(run.get_final_checkpoint_path(2)).weights
    assert all(tensor.isfinite().all() for tensor in weights.values())
