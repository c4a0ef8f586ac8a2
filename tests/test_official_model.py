"""Tests of the model against recorded outputs and key names of the official Mask2Former."""

import json

import numpy as np
import pytest
import torch
from torch import nn

from adapt.config import get_config
from adapt.modeling import Mask2Former
from adapt.modeling.key_mapping import OFFICIAL_KEYS, convert_state_dict_keys
from adapt.modeling.pixel_decoder import MSDeformAttnPixelDecoder
from adapt.modeling.postprocessing.panoptic import assign_queries, panoptic_inference
from adapt.modeling.state_dict import load_state_dict_strict
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.ops.lazy_masks import LazyMaskBatch
from adapt.structures import ImageSizes


@pytest.fixture(scope="module")
def reference_outputs(reference_data_directory):
    """The metadata and the arrays recorded from a small official model."""
    path = reference_data_directory / "oracles" / "mask2former_tiny_oracle.json"
    arrays = {key: torch.from_numpy(a) for key, a in np.load(path.with_suffix(".npz")).items()}
    return json.loads(path.read_text()), arrays


@pytest.mark.parametrize("grad_enabled", [False, True])
def test_head_outputs_match_official_model_at_every_layer(reference_outputs, grad_enabled):
    metadata, arrays = reference_outputs
    overrides = metadata["config_overrides"]
    cfg = get_config(
        {k: v for k, v in overrides.items() if "CONVS" not in k and "CLASSES" not in k}
    )
    head = nn.ModuleDict(
        {
            "pixel_decoder": MSDeformAttnPixelDecoder(
                in_channels=metadata["in_channels"],
                hidden_dim=64,
                mask_dim=32,
                num_layers=2,
                num_heads=4,
                dim_feedforward=1024,
            ),
            "decoder": MaskedTransformerDecoder(cfg, 5),
        }
    )
    weights = {key: value for key, value in arrays.items() if key.startswith("sem_seg_head")}
    load_state_dict_strict(
        head, convert_state_dict_keys(weights, OFFICIAL_KEYS), "official weights"
    )
    with torch.set_grad_enabled(grad_enabled):
        features = head["pixel_decoder"]({n: arrays[f"input.{n}"] for n in metadata["in_channels"]})
        outputs = head["decoder"](features)

    def assert_output_matches(actual, name):
        torch.testing.assert_close(actual, arrays[f"output.{name}"], atol=1e-4, rtol=0)

    assert_output_matches(features.mask_features.permute(0, 3, 1, 2), "mask_features")
    for i, level in enumerate(features.levels):
        assert_output_matches(
            level.values.transpose(1, 2).unflatten(2, level.size), f"multi_scale.{i}"
        )
    assert len(outputs.class_logits) == 5
    for i, (logits, embeddings) in enumerate(zip(*outputs[:2], strict=True)):
        assert_output_matches(logits, f"pred_logits.{i}")
        mask_logits = torch.einsum("bqm,bhwm->bqhw", embeddings, features.mask_features)
        assert_output_matches(mask_logits, f"pred_masks.{i}")


@pytest.mark.parametrize("is_resized", [False, True])
def test_panoptic_id_map_equals_official_model(reference_outputs, is_resized):
    metadata, arrays = reference_outputs
    expected = metadata["panoptic"]["resized"] if is_resized else metadata["panoptic"]
    sizes = [tuple(expected.get(f"{n}_size", (24, 36))) for n in ("padded", "image", "output")]
    # With one-hot embeddings, the mask features equal the mask logits.
    features = arrays["panoptic.mask_logits"].permute(1, 2, 0)
    masks = LazyMaskBatch(torch.eye(10)[None], features[None], ImageSizes(*sizes))
    assignment = assign_queries(arrays["panoptic.class_logits"].softmax(-1)[None], masks, 0.8)
    ((id_map, segments),) = panoptic_inference(assignment, torch.arange(5) < 3, 0.8).to_list()
    assert torch.equal(
        id_map, arrays["panoptic.map_resized" if is_resized else "panoptic.map"].int()
    )
    segments_info = [{k: v for k, v in segment.items() if k != "score"} for segment in segments]
    assert segments_info == expected["segments_info"]


def test_converted_official_r50_keys_and_shapes_match_state_dict(reference_data_directory):
    shapes = json.loads(
        (reference_data_directory / "oracles" / "mask2former_r50_state_dict.json").read_text()
    )
    model = Mask2Former(get_config({"MODEL.CLASSES": [[{"isthing": 1}] * 150]}))
    converted_shapes = convert_state_dict_keys(shapes, OFFICIAL_KEYS)
    assert len(converted_shapes) == len(shapes) - 1  # the criterion's class weights are dropped
    assert converted_shapes == {key: list(value.shape) for key, value in model.state_dict().items()}
