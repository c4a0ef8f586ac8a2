"""The process topology of a SLURM job step, from the variables that `srun` sets."""

import os
import re
from typing import NamedTuple

MIN_PORT, NUM_PORTS = 20_000, 10_000


class SlurmTask(NamedTuple):
    dist_url: str
    local_rank: int
    rank: int
    num_tasks: int


def get_slurm_task() -> SlurmTask | None:
    """Return this process's task if `srun` started several. A batch script alone has no step."""
    environment = os.environ
    num_tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if num_tasks == 1 or _is_in_interactive_shell() or _has_inherited_step():
        return None
    host = environment.get("MASTER_ADDR") or get_first_host(environment["SLURM_STEP_NODELIST"])
    # Steps that share a node need different ports.
    step_number = 101 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    port = environment.get("MASTER_PORT") or MIN_PORT + step_number % NUM_PORTS
    ranks = int(environment["SLURM_LOCALID"]), int(environment["SLURM_PROCID"])
    return SlurmTask(f"tcp://{host}:{port}", *ranks, num_tasks)


def _is_in_interactive_shell() -> bool:
    """Return whether the shell of `srun --pty` started this process, so that it has no peers.

    The tasks of an `srun` in such a shell inherit SLURM_PTY_PORT, but not its terminal.
    """
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_TASK_PID") == str(os.getpid()):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:
        return False
    return True


def _has_inherited_step() -> bool:
    """Return whether the step variables contradict this node's task list.

    A batch script is one task, but `sbatch` copies the variables of the step that called it.
    """
    task_counts = re.sub(r"\(x\d+\)", "", os.environ.get("SLURM_STEP_TASKS_PER_NODE", "1"))
    return os.environ.get("SLURM_GTIDS") == "0" and "1" not in task_counts.split(",")


def get_first_host(node_list: str) -> str:
    """Return the first name in a list such as "gpu[07-09,12],cpu1", which is "gpu07"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).split(",")[0]
