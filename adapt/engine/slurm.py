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
    if num_tasks == 1 or "SLURM_PTY_PORT" in environment:  # `srun --pty` has one shell
        return None
    host = environment.get("MASTER_ADDR") or get_first_host(environment["SLURM_STEP_NODELIST"])
    # Steps that share a node need different ports.
    step_number = 101 * int(environment["SLURM_JOB_ID"]) + int(environment["SLURM_STEP_ID"])
    port = environment.get("MASTER_PORT") or MIN_PORT + step_number % NUM_PORTS
    ranks = int(environment["SLURM_LOCALID"]), int(environment["SLURM_PROCID"])
    return SlurmTask(f"tcp://{host}:{port}", *ranks, num_tasks)


def get_first_host(node_list: str) -> str:
    """Return the first name in a list such as "gpu[07-09,12],cpu1", which is "gpu07"."""
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", node_list).split(",")[0]
