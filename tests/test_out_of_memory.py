"""Tests of recovery from `torch.OutOfMemoryError`, which is injected above a batch size."""

import weakref

import pytest
import torch
import torch.distributed as dist
from label_files import CHECKPOINT

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.workflows.protocol_runner import run_protocol_step

STEP_ARGS = "train", "--config-file", "demo/step0.yaml"


def raise_out_of_memory(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def limit_training_batch_size(monkeypatch, max_batch_size, first_failing_call=0):
    """Fail in the backward pass of larger batches, and return the size of each pass."""
    run_forward, batch_sizes = MaskedTransformerDecoder.forward, []
    failed_outputs = weakref.WeakValueDictionary()

    def run_with_limit(decoder, features):
        assert not failed_outputs, "a failed pass still holds memory"
        outputs = run_forward(decoder, features)
        if outputs.class_logits.requires_grad:
            batch_sizes.append(len(features.mask_features))
            if batch_sizes[-1] > max_batch_size and len(batch_sizes) > first_failing_call:
                outputs.class_logits.register_hook(raise_out_of_memory)
                failed_outputs[len(batch_sizes)] = outputs.class_logits
        return outputs

    monkeypatch.setattr(MaskedTransformerDecoder, "forward", run_with_limit)
    return batch_sizes


@pytest.mark.parametrize("num_views", [0, 1])
def test_training_repeats_iteration_in_smaller_micro_batches(
    num_views, trained_run, make_overrides, tmp_path, monkeypatch, caplog
):
    def train_weights(name, accumulation_steps):
        args = "SOLVER.IMS_PER_BATCH", 6, "SOLVER.ACCUMULATE", accumulation_steps
        args += "SOLVER.MAX_ITER", 2, "CONT.CACHE.VIEWS", num_views
        args += "CONT.WEIGHTS", trained_run.get_final_checkpoint_path(0)
        run = run_protocol_step("demo/step1.yaml", make_overrides(tmp_path / name, *args))
        return load_checkpoint(run.get_final_checkpoint_path(1)).weights

    expected = train_weights("explicit", 6)
    batch_sizes = limit_training_batch_size(monkeypatch, 2)
    actual = train_weights("automatic", 2)
    assert batch_sizes == [3, *[1] * 12]
    assert "out of memory on 3 images at a time" in caplog.text
    assert "continuing with SOLVER.ACCUMULATE 6" in caplog.text
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def test_training_exits_in_one_line_if_one_image_does_not_fit(
    make_overrides, run_cli, tmp_path, monkeypatch, capsys
):
    batch_sizes = limit_training_batch_size(monkeypatch, 0, first_failing_call=1)
    with pytest.raises(SystemExit, match=r"^adapt: .* one image .* INPUT.IMAGE_SIZE.*$"):
        run_cli(*STEP_ARGS, *make_overrides(tmp_path))
    assert batch_sizes == [4, 4, 2, 1]
    assert "Traceback" not in capsys.readouterr().err


def test_failed_optimizer_update_is_not_repeated(make_overrides, run_cli, tmp_path, monkeypatch):
    """Some parameter groups may already have been updated."""
    batch_sizes = limit_training_batch_size(monkeypatch, 4)
    monkeypatch.setattr(torch.optim.AdamW, "_init_group", raise_out_of_memory)
    with pytest.raises(SystemExit, match=r"^adapt: CUDA out of memory. Tried to allocate"):
        run_cli(*STEP_ARGS, *make_overrides(tmp_path))
    assert batch_sizes == [4]


def test_distributed_training_exits_with_accumulation_value(
    make_overrides, run_cli, tmp_path, monkeypatch
):
    limit_training_batch_size(monkeypatch, 2)
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        with pytest.raises(SystemExit, match=r"resume with SOLVER.ACCUMULATE 2"):
            run_cli(*STEP_ARGS, *make_overrides(tmp_path / "run"))
    finally:
        dist.destroy_process_group()


def test_inference_halves_batch_until_one_image_does_not_fit(synthetic_dataset, caplog):
    paths = load_panoptic_dataset(synthetic_dataset[1]).list_image_paths()
    predictor, batch_sizes = Predictor(CHECKPOINT, {"MODEL.DEVICE": "cpu"}), []
    expected = [result.ids.tolist() for result in predictor(paths)]

    def check_batch_size(_, inputs):
        batch_sizes.append(len(inputs[0]))
        if batch_sizes[-1] > max_batch_size:
            raise_out_of_memory()

    predictor.model.backbone.register_forward_pre_hook(check_batch_size)
    max_batch_size = 3
    for _ in range(2):
        assert [result.ids.tolist() for result in predictor(paths)] == expected
    assert batch_sizes == [7, 4, *[2, 2, 2, 1] * 2]
    assert "out of memory on 4 images at a time; continuing with 2" in caplog.text
    max_batch_size = 0
    with pytest.raises(torch.OutOfMemoryError, match=r"one image; lower INPUT.MIN_SIZE_TEST"):
        predictor(paths)
