"""Runs under SLURM."""

import os
import socket
import subprocess
import sys

import pytest

from adapt.engine.slurm import get_first_host, get_slurm_task


def run_slurm_tasks(args, working_directories):
    """Run `adapt` as the tasks of one job step, and return each one's exit status and stderr."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = os.environ | {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_NODELIST": "127.0.0.[1-2]",
        "SLURM_JOB_ID": "7",
        "SLURM_STEP_ID": "0",
        "SLURM_LOCALID": "0",
        "MASTER_PORT": str(port),
        "CUDA_VISIBLE_DEVICES": "",
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "adapt", *args],
            cwd=directory,
            env=environment | {"SLURM_PROCID": str(rank)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, directory in enumerate(working_directories)
    ]
    errors = [process.communicate(timeout=300)[1] for process in processes]
    return [process.returncode for process in processes], errors


@pytest.mark.parametrize("is_shared", [True, False])
def test_srun_tasks_train_together_only_on_a_shared_disk(is_shared, make_overrides, tmp_path):
    (tmp_path / "other").mkdir()
    args = "train", "--config-file", "demo/step0.yaml", *make_overrides("run", "SOLVER.MAX_ITER", 1)
    statuses, errors = run_slurm_tasks(
        args, [tmp_path, tmp_path if is_shared else tmp_path / "other"]
    )
    if is_shared:
        assert statuses == [0, 0] and "2 processes" in errors[0]
    else:
        assert statuses == [1, 1] and all("ranks [1] do not see" in error for error in errors)


def test_first_host_of_a_node_list():
    node_lists = "gpu[07-09,12],cpu1", "a1,b[2-3]", "rack[1-2]-node[03,05]"
    assert list(map(get_first_host, node_lists)) == ["gpu07", "a1", "rack1-node03"]


def test_batch_script_without_srun_is_one_process(monkeypatch):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_PROCID", "0")
    assert get_slurm_task() is None


def test_sbatch_script_chains_the_stages(run_cli, tmp_path):
    fake_sbatch = tmp_path / "sbatch"
    fake_sbatch.write_text('#!/bin/sh\necho "$@" >> calls\necho "$(wc -l < calls);cluster"\n')
    fake_sbatch.chmod(0o755)
    script = run_cli("study", "table5", "--list", "--sbatch", "--out", "it's $(here)")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    subprocess.run(
        ["bash", "-c", script, "-", "--gpus=2"], cwd=tmp_path, env=environment, check=True
    )
    base, train, *rescore = (tmp_path / "calls").read_text().splitlines()
    assert "--gpus=2 --wrap exec adapt train" in base and "dependency" not in base
    assert "--dependency=afterok:1 " in train and "$(here)" in train
    assert len(rescore) == 2 and all("--dependency=afterok:2 " in line for line in rescore)
