"""Tests that a run resumes with identical results after SIGKILL, a stop signal or ENOSPC."""

import contextlib
import errno
import json
import os
import random
import signal
import subprocess
import sys
import time

import pytest

from adapt.checkpoint.serialization import load_checkpoint
from adapt.run_directory import RunDirectory
from adapt.workflows.protocol_runner import run_protocol

# Imports the package once, then forks a process group for each JSON argument list on stdin.
# It patches `os.process_cpu_count`, so that the data loader starts its workers on any machine.
FORK_SERVER_SCRIPT = """
import json, os, sys
import adapt.workflows.protocol_runner, torch.utils.tensorboard, torch._dynamo
from adapt.cli import main
os.process_cpu_count = lambda: 1024
for line in sys.stdin:
    if not (child_pid := os.fork()):
        os.setsid()
        print(os.getpid(), flush=True)
        sys.stdout = sys.stderr
        sys.exit(main(json.loads(line)))
    print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)
"""
SCHEDULE_OVERRIDES = "SOLVER.MAX_ITER", 24
WORKER_OVERRIDES = "DATALOADER.NUM_WORKERS", 2
NUM_KILLS = 20
TIMEOUT_SECONDS = 120


def load_results(output_directory):
    steps = RunDirectory(output_directory).load_results()["steps"]
    return [(step["sources"], step["per_class"]) for step in steps]


def get_step_mtimes(output_directory):
    return {path: path.stat().st_mtime_ns for path in output_directory.glob("step*")}


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def wait_for_write(output_directory, previous_mtimes):
    wait_until(lambda: get_step_mtimes(output_directory) != previous_mtimes)


class ForkServer:
    """The client of a `process` that runs `FORK_SERVER_SCRIPT`."""

    def __init__(self, process):
        self.process = process

    def start_command(self, *args):
        """Start `adapt` with `args`, and return its process group id."""
        print(json.dumps(args), file=self.process.stdin, flush=True)
        return int(self.process.stdout.readline())

    def wait_for_exit_code(self):
        return int(self.process.stdout.readline())

    def run_command(self, *args):
        self.start_command(*args)
        return self.wait_for_exit_code()


@pytest.fixture(scope="module")
def fork_server():
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FORK_SERVER_SCRIPT], **options) as process:
        yield ForkServer(process)


@pytest.fixture(scope="module")
def expected_results(make_overrides, tmp_path_factory):
    overrides = make_overrides(tmp_path_factory.mktemp("uninterrupted"), *SCHEDULE_OVERRIDES)
    return load_results(run_protocol("demo", overrides).root)


def test_sigkill_at_random_times_preserves_results(
    fork_server, expected_results, make_overrides, tmp_path
):
    rng, kill_count = random.Random(0), 0
    overrides = *SCHEDULE_OVERRIDES, *WORKER_OVERRIDES, "SOLVER.CHECKPOINT_PERIOD", 1
    while kill_count < NUM_KILLS:  # on a fast machine, a run finishes in fewer kills
        output_directory = tmp_path / str(kill_count)
        final_path = RunDirectory(output_directory).get_final_checkpoint_path(2)
        args = "protocol", "demo", *make_overrides(output_directory, *overrides)
        while kill_count < NUM_KILLS and not final_path.exists():
            mtimes = get_step_mtimes(output_directory)
            group_id = fork_server.start_command(*args)
            wait_for_write(output_directory, mtimes)
            time.sleep(rng.uniform(0, 0.15))
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group_id, signal.SIGKILL)
            kill_count += fork_server.wait_for_exit_code() == -signal.SIGKILL
            for path in output_directory.glob("step*/*.pth"):
                load_checkpoint(path)
        assert fork_server.run_command(*args) == 0
        assert load_results(output_directory) == expected_results
        assert [path.name for path in output_directory.rglob("*.pth*")] == ["model_final.pth"] * 3


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_signal_to_process_group_saves_checkpoint_before_exit(
    fork_server, expected_results, make_overrides, tmp_path, signal_number
):
    run = RunDirectory(tmp_path)
    args = "protocol", "demo", *make_overrides(tmp_path, *SCHEDULE_OVERRIDES, *WORKER_OVERRIDES)
    group_id = fork_server.start_command(*args, "TEST.EVAL_PERIOD", "3")
    wait_until((run.get_inference_directory(1) / "panoptic.json").exists)
    os.killpg(group_id, signal_number)
    assert fork_server.wait_for_exit_code() == 128 + signal_number
    assert 3 <= load_checkpoint(run.get_last_checkpoint_path(1)).trainer["iteration"] < 24
    assert fork_server.run_command(*args) == 0
    assert load_results(tmp_path) == expected_results


def test_enospc_preserves_last_checkpoint(
    expected_results, make_overrides, run_cli, tmp_path, monkeypatch
):
    overrides = make_overrides(tmp_path, *SCHEDULE_OVERRIDES, "SOLVER.CHECKPOINT_PERIOD", 5)
    last_path = RunDirectory(tmp_path).get_last_checkpoint_path(0)

    def raise_enospc(_):
        if last_path.exists() and any(last_path.parent.glob("*.partial")):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", raise_enospc)
        with pytest.raises(SystemExit, match=r"cannot write .*model_last.pth: No space left"):
            run_cli("protocol", "demo", *overrides)
    assert load_checkpoint(last_path).trainer["iteration"] == 5
    assert not list(tmp_path.rglob("*.partial"))
    run_cli("protocol", "demo", *overrides)
    assert load_results(tmp_path) == expected_results
