"""Runs under SLURM."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from adapt.engine import slurm
from adapt.engine.slurm import get_first_host, get_slurm_task
from adapt.workflows.sbatch_script import format_sbatch_script
from adapt.workflows.study import BASE_STAGE, Job

JOB = Job(BASE_STAGE, "demo/step0.yaml", [], Path("it's $(here)"))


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


@pytest.mark.parametrize(
    ("variables", "has_terminal", "is_task"),
    [
        ("", False, True),
        ("SLURM_PTY_PORT=1", False, True),
        ("SLURM_PTY_PORT=1", True, False),
        ("SLURM_PTY_PORT=1 SLURM_TASK_PID=$$", True, True),
        ("SLURM_GTIDS=0 SLURM_STEP_TASKS_PER_NODE='1(x4)'", False, True),
        ("SLURM_GTIDS=0 SLURM_PTY_PORT=1", False, False),
    ],
    ids=["srun", "srun in salloc", "pty shell", "pty task", "four nodes", "sbatch in a pty shell"],
)
def test_only_processes_that_srun_started_are_tasks(variables, has_terminal, is_task):
    program = (
        "import os, runpy;"
        f"{has_terminal} and os.open(os.ttyname(os.openpty()[1]), os.O_RDWR);"
        f"print(bool(runpy.run_path({slurm.__file__!r})['get_slurm_task']()))"
    )
    step_variables = (
        "SLURM_STEP_NUM_TASKS=4 SLURM_STEP_TASKS_PER_NODE=4 SLURM_GTIDS=0,1,2,3 SLURM_PROCID=0 "
        "SLURM_LOCALID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=localhost"
    )
    command = f'exec env {step_variables} {variables} "$0" -I -c "$1"'
    # The first terminal that a new session opens becomes its controlling terminal.
    output = subprocess.check_output(
        ["sh", "-c", command, sys.executable, program], start_new_session=True, text=True
    )
    assert output == f"{is_task}\n"


@pytest.fixture
def run_shell(tmp_path):
    """A function that runs a shell in `tmp_path`, with mocks that record their arguments."""
    mock_bodies = {
        "sbatch": 'echo "$(wc -l < sbatch.jsonl);cluster"',
        "scontrol": "",
        # It signals the job's shell once that catches USR1 and TERM, and saves before it exits.
        "adapt": """[ "${SIGNAL-}" ] || exit "$STATUS"
            trap 'sleep 0.1; touch checkpoint; exit 143' TERM
            until grep -q '^SigCgt:.*4[23]..$' /proc/$PPID/status; do sleep 0.01; done
            kill -$SIGNAL $PPID; while :; do sleep 0.01; done""",
    }
    record = f"{sys.executable} -I -c 'import json, sys; print(json.dumps(sys.argv[1:]))' \"$@\""
    for name, body in mock_bodies.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{record} >> {name}.jsonl\n{body}\n")
        (tmp_path / name).chmod(0o755)

    def run_command(*args, **variables):
        environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", **variables}
        return subprocess.run(args, cwd=tmp_path, env=environment, timeout=60).returncode

    return run_command


def read_calls(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_sbatch_script_chains_the_stages(run_cli, run_shell, tmp_path):
    assert run_shell("bash", "-c", run_cli("study", "table5", "--list", "--sbatch")) == 0
    calls = read_calls(tmp_path / "sbatch.jsonl")
    dependencies = [[arg for arg in call if arg.startswith("--dependency")] for call in calls]
    assert dependencies == [[], ["--dependency=afterok:1"], *[["--dependency=afterok:2"]] * 2]
    assert all("--kill-on-invalid-dep=yes" in call for call in calls)
    with pytest.raises(SystemExit, match="omit --num-machines"):
        run_cli("study", "table5", "--sbatch", "--num-machines", 2)


@pytest.mark.parametrize(
    ("num_gpus", "args", "expected"),
    [
        (1, ["-p", "gpu"], ["--cpus-per-task=5"]),
        (1, ["--gpus", "2"], ["--cpus-per-gpu=5"]),
        (2, [], ["--gpus=2", "--cpus-per-gpu=5"]),
        (2, ["--gres=gpu:a100:4", "-c", "8"], []),
    ],
)
def test_sbatch_script_requests_missing_resources(run_shell, tmp_path, num_gpus, args, expected):
    run_shell("bash", "-c", format_sbatch_script([JOB], num_gpus), "-", *args)
    (call,) = read_calls(tmp_path / "sbatch.jsonl")
    assert call[call.index("--signal=B:USR1@300") + 1 : -2] == [*args, *expected]


@pytest.mark.parametrize(
    ("variables", "status", "is_requeued"),
    [
        ({"STATUS": "0"}, 0, False),
        ({"STATUS": "1"}, 1, False),
        ({"SIGNAL": "USR1"}, 143, True),
        ({"SIGNAL": "USR1", "SLURM_RESTART_COUNT": "100"}, 143, False),
        ({"SIGNAL": "TERM"}, 143, False),
    ],
)
def test_job_uses_its_gpus_and_requeues_at_the_time_limit(
    run_shell, tmp_path, variables, status, is_requeued
):
    run_shell("bash", "-c", format_sbatch_script([JOB], 1))
    ((*_, job_script),) = read_calls(tmp_path / "sbatch.jsonl")
    allocation = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_GPUS_ON_NODE": "2"}
    assert run_shell("sh", "-c", job_script, **allocation, **variables) == status
    assert read_calls(tmp_path / "adapt.jsonl") == [[*JOB.build_command()[1:], "--num-gpus", "2"]]
    assert (tmp_path / "checkpoint").exists() == ("SIGNAL" in variables)
    assert read_calls(tmp_path / "scontrol.jsonl") == [["requeue", "7"]] * is_requeued
