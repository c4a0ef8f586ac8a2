"""Tests of `adapt convert`, and of the converted model against transformers' Mask2Former."""

import json
import pickle

import pytest
import torch
import transformers
from random_weights import randomize_weights

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import get_config
from adapt.modeling.key_mapping import TRANSFORMERS_KEYS, convert_state_dict_keys

STAGE_OPTIONS = {"out_features": ["stage1", "stage2", "stage3", "stage4"]}
BACKBONE_CONFIGS = {
    "bottleneck": transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[16, 32, 64, 128], **STAGE_OPTIONS
    ),
    "basic": transformers.ResNetConfig(
        embedding_size=8,
        hidden_sizes=[8, 16, 32, 64],
        depths=[2] * 4,
        layer_type="basic",
        **STAGE_OPTIONS,
    ),
    "swin": transformers.SwinConfig(
        embed_dim=8, depths=[2, 2, 4, 2], num_heads=[1, 2, 2, 4], window_size=5, **STAGE_OPTIONS
    ),
}
MODEL_OPTIONS = {
    "num_labels": 150,
    "feature_size": 64,
    "hidden_dim": 64,
    "mask_feature_size": 32,
    "num_attention_heads": 4,
    "num_queries": 9,
    "encoder_layers": 2,
    "decoder_layers": 5,
    "dim_feedforward": 48,
    "encoder_feedforward_dim": 40,
}


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "converted.pth"


def save_transformers_model(output_directory, backbone_name, **overrides):
    """Save a small transformers model with random weights, and return it."""
    config = transformers.Mask2FormerConfig(
        backbone_config=BACKBONE_CONFIGS[backbone_name], **MODEL_OPTIONS | overrides
    )
    model = randomize_weights(transformers.Mask2FormerForUniversalSegmentation(config))
    model.save_pretrained(output_directory)
    return model


def compute_logits(model, images):
    """Return the last decoder layer's class logits and mask logits."""
    features = model.extract_features(model.preprocess_image([{"image": x} for x in images]))
    outputs = model.decoder(features)
    embeddings = outputs.mask_embeddings[-1]
    mask_logits = torch.einsum("bqm,bhwm->bqhw", embeddings, features.mask_features)
    return outputs.class_logits[-1], mask_logits


def compute_reference_logits(reference_model, model, images):
    """Return the same logits of `reference_model`, with the input normalization of `model`."""
    mean, std = model.pixel_mean[:, None, None], model.pixel_std[:, None, None]
    outputs = reference_model((images - mean) / std)
    return outputs.class_queries_logits, outputs.masks_queries_logits


@pytest.mark.parametrize("backbone_name", BACKBONE_CONFIGS)
@torch.no_grad()
def test_converted_model_outputs_match_transformers(backbone_name, run_cli, tmp_path, output_path):
    reference_model = save_transformers_model(tmp_path, backbone_name)
    run_cli("convert", tmp_path, "--out", output_path)
    predictor = Predictor(output_path, {"MODEL.DEVICE": "cpu"})
    images = torch.randint(256, (2, 3, 96, 160), dtype=torch.uint8)
    expected = compute_reference_logits(reference_model, predictor.model, images)
    actual = compute_logits(predictor.model, images)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
    assert predictor.classes[2]["name"] == "sky"


def test_converted_model_gradients_match_transformers(run_cli, tmp_path, output_path):
    reference_model = save_transformers_model(tmp_path, "basic")
    run_cli("convert", tmp_path, "--out", output_path)
    model = Predictor(output_path, {"MODEL.DEVICE": "cpu"}).model.train()
    images = torch.randint(256, (2, 3, 128, 160), dtype=torch.uint8)
    expected_logits = compute_reference_logits(reference_model, model, images)
    actual_logits = compute_logits(model, images)
    grad_outputs = [torch.randn_like(logits) for logits in actual_logits]
    torch.autograd.backward(actual_logits, grad_outputs)
    torch.autograd.backward(expected_logits, grad_outputs)

    expected_gradients = convert_state_dict_keys(
        {key: p.grad for key, p in reference_model.named_parameters()}, TRANSFORMERS_KEYS
    )
    relative_errors = {
        key: (parameter.grad - expected_gradients[key]).norm() / expected_gradients[key].norm()
        for key, parameter in model.named_parameters()
    }
    assert {key: error for key, error in relative_errors.items() if not error < 0.01} == {}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("pre_norm", "pre_norm True is not supported"),
        ("enforce_input_projection", "is unexpected"),
    ],
)
def test_unsupported_transformers_option_is_rejected(
    option, message, run_cli, tmp_path, output_path
):
    save_transformers_model(tmp_path, "basic", **{option: True})
    with pytest.raises(SystemExit, match=message):
        run_cli("convert", tmp_path, "--out", output_path)


def test_unknown_class_count_requires_classes_option(run_cli, tmp_path, output_path):
    args, categories_path = ("convert", tmp_path, "--out", output_path), tmp_path / "classes.json"
    save_transformers_model(tmp_path, "basic", num_labels=2)
    with pytest.raises(SystemExit, match=r"has 2 classes .* Pass --classes"):
        run_cli(*args)
    categories = [{"id": 9, "name": "cat", "isthing": 1}, {"id": 4, "name": "rug", "isthing": 0}]
    categories_path.write_text(json.dumps({"categories": categories}))
    run_cli(*args, "--classes", categories_path)
    assert [category["name"] for category in Predictor(output_path).classes] == ["rug", "cat"]
    run_cli(*args, "--classes", categories_path)  # a converted checkpoint can be overwritten


def test_task_determines_thing_classes_and_test_size(run_cli, tmp_path, output_path):
    model_directory = tmp_path / "ade-semantic"
    save_transformers_model(model_directory, "basic")
    for options, expected in {(): (0, 512), ("--task", "panoptic"): (100, 640)}.items():
        run_cli("convert", model_directory, "--out", output_path, *options)
        cfg = load_checkpoint(output_path).cfg
        thing_count = sum(category["isthing"] for category in cfg.MODEL.CLASSES[0])
        assert (thing_count, cfg.INPUT.MIN_SIZE_TEST) == expected


@pytest.mark.parametrize(("suffix", "has_legacy_keys"), [(".pkl", True), (".pth", False)])
def test_model_zoo_conversion_preserves_every_tensor(
    reference_data_directory, run_cli, tmp_path, output_path, suffix, has_legacy_keys
):
    shapes_path = reference_data_directory / "oracles" / "mask2former_r50_state_dict.json"
    shapes = json.loads(shapes_path.read_text())
    weights = {
        key: torch.full(shape, float(index)) for index, (key, shape) in enumerate(shapes.items())
    }
    stored_weights = weights
    if has_legacy_keys:
        stored_weights = {
            key.replace("query_feat", "static_query").replace("head.pixel_decoder", "head"): tensor
            for key, tensor in weights.items()
        }
    source_path = tmp_path / f"model_final{suffix}"
    if suffix == ".pkl":
        arrays = {key: tensor.numpy() for key, tensor in stored_weights.items()}
        source_path.write_bytes(pickle.dumps({"model": arrays, "__author__": "x"}))
    else:
        torch.save({"model": stored_weights, "iteration": 159_999}, source_path)
    run_cli("convert", source_path, "--out", output_path)

    checkpoint = load_checkpoint(output_path)
    assert checkpoint.cfg.MODEL.MASK_FORMER == get_config().MODEL.MASK_FORMER
    fill_values = {tensor.flatten()[0].item() for tensor in checkpoint.weights.values()}
    assert len(fill_values) == len(weights) - 1  # the criterion's class weights are dropped
    assert torch.equal(
        checkpoint.weights["decoder.query_feat.weight"],
        weights["sem_seg_head.predictor.query_feat.weight"],
    )
