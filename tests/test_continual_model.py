"""Tests of which modules `ContinualMask2Former` trains, freezes and runs in each step."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import build_inference_input
from adapt.engine.build import build_model
from adapt.modeling.state_dict import strip_prefix
from adapt.structures import Target
from adapt.workflows.protocol_runner import run_protocol


def select_weights(weights, prefix):
    """Return `strip_prefix(weights, prefix)`, and assert that it is not empty."""
    selected_weights = strip_prefix(weights, prefix)
    assert selected_weights
    return selected_weights


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.fixture(scope="module")
def step_weights(trained_run):
    """The final weights of each step."""
    return [
        load_checkpoint(trained_run.get_final_checkpoint_path(step)).weights for step in range(3)
    ]


@pytest.fixture
def step2_model(trained_run, step_weights):
    """The model before the first iteration of step 2."""
    model = build_model(load_checkpoint(trained_run.get_final_checkpoint_path(2)).cfg)
    model.load_previous_step(step_weights[1], "step 1")
    return model


@pytest.fixture
def unlabelled_batch(synthetic_dataset):
    dataset = load_panoptic_dataset(synthetic_dataset[0])
    empty_target = Target(torch.zeros(64, 64, dtype=torch.int16), torch.zeros(0, dtype=torch.int64))
    return [
        build_inference_input(dataset.read_sample(index)[0], 64, 64) | {"target": empty_target}
        for index in range(2)
    ]


@pytest.mark.parametrize("step", [1, 2])
def test_trunk_self_attention_and_base_decoder_are_frozen(step_weights, step):
    weights, base_weights = step_weights[step], step_weights[0]
    for prefix in ("backbone.", "pixel_decoder.", "decoder.self_attention."):
        assert_identical(select_weights(weights, prefix), select_weights(base_weights, prefix))
    assert_identical(
        select_weights(weights, "base_decoder."), select_weights(base_weights, "decoder.")
    )
    assert not any(key.startswith("teacher.") for key in weights)


def test_training_updates_all_decoder_tensors_except_self_attention(step_weights):
    step1_weights, step2_weights = (select_weights(step_weights[i], "decoder.") for i in (1, 2))
    unchanged_keys = [k for k, t in step2_weights.items() if torch.equal(t, step1_weights[k])]
    assert all(key.startswith("self_attention.") for key in unchanged_keys)


def test_teacher_loads_previous_step_and_base_decoder_loads_step_0(step2_model, step_weights):
    for decoder, step in ((step2_model.teacher, 1), (step2_model.base_decoder, 0)):
        assert_identical(decoder.state_dict(), select_weights(step_weights[step], "decoder."))


@pytest.mark.parametrize(
    ("training", "frozen_decoder_name"), [(True, "teacher"), (False, "base_decoder")]
)
def test_forward_runs_trunk_once_for_both_decoders(
    step2_model, unlabelled_batch, training, frozen_decoder_name
):
    called_names = []
    for name, child in step2_model.named_children():
        child.register_forward_hook(lambda *_, name=name: called_names.append(name))
    step2_model.train(training)(unlabelled_batch)
    expected = ["backbone", "pixel_decoder", "decoder", frozen_decoder_name]
    assert sorted(called_names) == sorted(expected)


def test_batch_without_targets_has_pseudo_labels_and_distillation_loss(
    step2_model, unlabelled_batch
):
    assert step2_model.prepare_batch(unlabelled_batch).targets.num_targets.all()
    losses = step2_model(unlabelled_batch)
    assert all(0 < loss < torch.inf for loss in losses.values())
    assert set(losses) == {"loss_ce", "loss_mask", "loss_dice", "loss_kd"}


def test_finetune_updates_all_tensors_and_saves_one_decoder(
    trained_run, make_overrides, step_weights, tmp_path
):
    overrides = make_overrides(tmp_path, "CONT.METHOD", "finetune")
    run = run_protocol("demo", overrides, base_path=trained_run.get_final_checkpoint_path(0))
    final_weights = load_checkpoint(run.get_final_checkpoint_path(2)).weights
    base_weights = step_weights[0]
    assert final_weights.keys() == {k for k in base_weights if not k.startswith("statistics.")}
    assert not any(torch.equal(tensor, base_weights[key]) for key, tensor in final_weights.items())
    assert run.load_results()["method"] == "finetune"


@pytest.mark.parametrize("training", [False, True])
def test_module_outputs_are_not_modified_in_place(step2_model, unlabelled_batch, training):
    records = []

    def record_output(module, _, output):
        records.extend((module, t, t.clone()) for t in tree_leaves(output) if torch.is_tensor(t))

    for module in step2_model.modules():
        module.register_forward_hook(record_output)
    step2_model.train(training)(unlabelled_batch)
    assert len(records) > 50
    assert [module for module, output, copy in records if not torch.equal(output, copy)] == []
