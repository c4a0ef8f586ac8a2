"""Tests that gradients and scores do not depend on the process count or on accumulation."""

import socket
import subprocess
import sys
from functools import partial

import pytest
import torch
from detectron2.utils import comm
from detectron2.utils.events import EventStorage

from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.step_dataset import StepDataset
from adapt.engine.build import build_model
from adapt.engine.launch import LaunchConfig, launch
from adapt.engine.trainer import Trainer
from adapt.run_directory import RunDirectory

METHODS = "adapt", "mib", "plop", "comformer", "eclipse"


def run_two_iterations(run, train_path, method, accumulation_steps):
    """Return the first gradient of step 1, and the weights after two iterations.

    Images with an odd batch index have their targets removed, so rank 1 of 2 has no targets.
    """
    cfg = load_checkpoint(run.get_final_checkpoint_path(1)).cfg
    cfg.CONT.METHOD, cfg.SOLVER.ACCUMULATE = method, accumulation_steps
    cfg.MODEL.RESNETS.NORM = "FrozenBN"
    cfg.SOLVER.CLIP_GRADIENTS.CLIP_VALUE = 1e9  # clipping would mask an incorrect gradient scale
    torch.manual_seed(0)
    model = build_model(cfg)
    base_weights = load_checkpoint(run.get_final_checkpoint_path(0)).weights
    model.load_previous_step(
        {key: tensor for key, tensor in base_weights.items() if "num_batches" not in key}, "step 0"
    )
    if method == "eclipse":  # its initial prompts are equal, so matching would depend on rounding
        torch.nn.init.normal_(model.decoder.groups[-1].content.weight)
    step_dataset = StepDataset(load_panoptic_dataset(train_path), cfg.MODEL.CLASSES)
    trainer = Trainer(cfg, model, step_dataset, run.root)

    def remove_odd_targets(sample_keys, micro_batches):
        for micro_batch_index, (images, targets, _) in enumerate(micro_batches):
            for row in range(len(images)):
                local_index = micro_batch_index + accumulation_steps * row
                if (comm.get_rank() + comm.get_world_size() * local_index) % 2:
                    targets.segment_map[row] = targets.num_targets[row] = 0
        return sample_keys, micro_batches

    trainer.data_loader = (remove_odd_targets(*batch) for batch in trainer.data_loader)
    with EventStorage() as trainer.storage:
        trainer.run_step()
        gradient = torch.cat([parameter.grad.flatten() for parameter in trainer.runner.parameters])
        trainer.iter += 1
        trainer.scheduler.step()
        trainer.run_step()
    return gradient, model.state_dict()


def assert_gradients_close(actual, expected):
    assert (actual - expected).norm() < 2e-3 * expected.norm()


def save_rank_results(run, train_path, output_directory):
    results = {
        (method, num_steps): run_two_iterations(run, train_path, method, num_steps)
        for method in METHODS
        for num_steps in (1, 2)
    }
    torch.save(results, output_directory / f"{comm.get_rank()}.pt")


@pytest.mark.parametrize("method", METHODS)
def test_accumulated_gradient_matches_full_batch_gradient(trained_run, synthetic_dataset, method):
    actual, _ = run_two_iterations(trained_run, synthetic_dataset[0], method, 4)
    expected, _ = run_two_iterations(trained_run, synthetic_dataset[0], method, 1)
    assert_gradients_close(actual, expected)


def test_ddp_gradient_matches_single_process_when_one_rank_has_no_targets(
    trained_run, synthetic_dataset, tmp_path
):
    launch(
        partial(save_rank_results, trained_run, synthetic_dataset[0], tmp_path),
        LaunchConfig(num_gpus_per_machine=2),
    )
    rank0_results, rank1_results = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(rank0_results, rank1_results, atol=0, rtol=0)
    for (method, _), (actual, _) in rank0_results.items():
        expected, _ = run_two_iterations(trained_run, synthetic_dataset[0], method, 1)
        assert_gradients_close(actual, expected)


def test_head_trains_on_two_processes(trained_run, make_overrides, run_cli, tmp_path):
    def train_head(name, *options):
        overrides = make_overrides(tmp_path / name, "CONT.METHOD", "adapt_plus")
        overrides += "CONT.WEIGHTS", trained_run.get_final_checkpoint_path(0)
        run_cli(
            "train",
            "--config-file",
            "demo/step1.yaml",
            *options,
            *overrides,
            "SOLVER.BASE_LR",
            1e-5,
        )
        return load_checkpoint(tmp_path / name / "step1" / "model_final.pth").weights

    torch.testing.assert_close(
        train_head("two", "--num-gpus", 2), train_head("one"), atol=1e-3, rtol=1e-3
    )


@pytest.mark.parametrize("launcher", ["gpus", "torchrun", "machines"])
def test_distributed_evaluation_matches_single_process(
    trained_run, make_overrides, run_cli, tmp_path, launcher
):
    """At a test size of 400, the 7 validation images form 4 batches, and the last is partial."""
    overrides = make_overrides(
        tmp_path,
        *("INPUT.MIN_SIZE_TEST", 400, "INPUT.MAX_SIZE_TEST", 400),
        *("CONT.WEIGHTS", trained_run.get_final_checkpoint_path(1)),
    )
    args = ["train", "--config-file", "demo/step2.yaml", *overrides]
    with socket.create_server(("127.0.0.1", 0)) as server_socket:
        port = str(server_socket.getsockname()[1])
    if launcher == "gpus":
        commands = [["-m", "adapt", *args, "--num-gpus", "2"]]
    elif launcher == "torchrun":
        options = "--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", port
        commands = [["-m", "torch.distributed.run", *options, "-m", "adapt", *args]]
    else:
        options = "--num-machines", "2", "--dist-url", f"tcp://127.0.0.1:{port}"
        commands = [["-m", "adapt", *args, *options, "--machine-rank", rank] for rank in "01"]
    processes = [subprocess.Popen([sys.executable, *command]) for command in commands]
    assert not any(process.wait(timeout=180) for process in processes)
    assert (tmp_path / "step2" / "log.rank1.txt").exists()
    actual_rows = RunDirectory(tmp_path).load_step_result(2)["per_class"]
    run_cli(*args, "--eval-only")
    expected_rows = RunDirectory(tmp_path).load_step_result(2)["per_class"]
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        for metric in ("tp", "fp", "fn", "iou", "pq"):
            assert actual[metric] == pytest.approx(expected[metric], abs=1e-9)
