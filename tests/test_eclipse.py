"""Tests of ECLIPSE: logit manipulation, prompt groups and trainable parameters."""

import pytest
import torch

from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import build_inference_input
from adapt.engine.build import build_model, load_model
from adapt.methods.eclipse.decoder import manipulate_logits
from adapt.modeling.state_dict import strip_prefix
from adapt.workflows.protocol_runner import run_protocol


@pytest.mark.parametrize(
    ("step", "delta", "expected"),
    [
        (0, 0.4, [0.9, 0.7, 0, 0, 0.4 * 0.5]),
        (1, 0.5, [0, 0, 0.2, 0, 0.5 * 1]),
        (2, -0.6, [0, 0, 0, 0.3, 0.6 * 0.8]),
    ],
)
def test_logit_manipulation_masks_other_steps_and_rescales_no_object(step, delta, expected):
    actual = manipulate_logits(torch.tensor([0.9, 0.7, 0.2, 0.3, 0.8]), [2, 1, 1], step, delta)
    assert actual.tolist() == pytest.approx(expected, abs=1e-4)


def test_joint_forward_matches_per_group_forward(trained_run, synthetic_dataset):
    base_checkpoint = load_checkpoint(trained_run.get_final_checkpoint_path(0))
    cfg = load_checkpoint(trained_run.get_final_checkpoint_path(1)).cfg
    cfg.CONT.METHOD = "eclipse"
    model = build_model(cfg).eval()
    model.load_previous_step(base_checkpoint.weights, "step 0")
    torch.nn.init.normal_(model.decoder.groups[0].content.weight)
    image = load_panoptic_dataset(synthetic_dataset[0]).read_sample(0)[0]
    features = model.extract_features(
        model.preprocess_image([build_inference_input(image, 64, 64)])
    )
    actual, _ = model.predict(features)
    base_predictions, _ = load_model(base_checkpoint).predict(features)
    prompt_embeddings = model.decoder(features).mask_embeddings[-1]
    expected_embeddings = torch.cat([base_predictions.mask_embeddings, prompt_embeddings], dim=1)
    tolerances = {"atol": 1e-3, "rtol": 1e-3}
    torch.testing.assert_close(actual.mask_embeddings, expected_embeddings, **tolerances)
    torch.testing.assert_close(
        actual.probabilities[:, :24, :6], base_predictions.probabilities[..., :6], **tolerances
    )


@pytest.fixture(scope="module")
def checkpoints(make_overrides, tmp_path_factory):
    """The final checkpoint of each step of an ECLIPSE run."""
    args = "CONT.METHOD", "eclipse", "MODEL.MASK_FORMER.RECIPE", "eclipse"
    run = run_protocol("demo", make_overrides(tmp_path_factory.mktemp("eclipse"), *args))
    return [load_checkpoint(run.get_final_checkpoint_path(step)) for step in range(3)]


def test_training_updates_no_previous_tensor_except_no_object_head(checkpoints):
    # Class statistics are excluded, because every step appends its classes to them.
    step0_weights, step1_weights, step2_weights = (
        {key: t for key, t in checkpoint.weights.items() if not key.startswith("statistics.")}
        for checkpoint in checkpoints
    )
    changed_keys = {k for k, t in step1_weights.items() if not torch.equal(t, step2_weights[k])}
    assert changed_keys == {key for key in step1_weights if key.startswith("decoder.no_object.")}
    assert all(torch.equal(tensor, step2_weights[key]) for key, tensor in step0_weights.items())


def test_new_prompt_group_is_initialized_from_previous_decoder(checkpoints):
    model = build_model(checkpoints[2].cfg)
    model.load_previous_step(checkpoints[1].weights, "step 1")
    group_weights = model.decoder.groups[1].state_dict()
    decoder_weights = strip_prefix(checkpoints[1].weights, "decoder.")
    expected = {
        "content.weight": decoder_weights["query_feat.weight"].mean(0).expand(10, -1),
        "positions.weight": decoder_weights["query_embed.weight"].mean(0).expand(30, -1),
        "classifier.2.weight": decoder_weights["no_object.2.weight"],
        "mask_mlp.0.weight": decoder_weights["mask_mlp.0.weight"],
    }
    for key, tensor in expected.items():
        assert torch.equal(group_weights[key], tensor), key
