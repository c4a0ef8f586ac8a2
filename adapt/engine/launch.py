"""A multi-process launcher that, unlike Detectron2's, also supports CPU-only machines."""

import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from adapt.engine.preemption import STOP_SIGNALS, install_signal_handler
from adapt.engine.slurm import get_slurm_task
from adapt.errors import InputError

PROCESS_GROUP_TIMEOUT = timedelta(minutes=60)


@dataclass(frozen=True)
class LaunchConfig:
    """The process topology. Without a GPU, `num_gpus_per_machine` counts CPU processes."""

    num_gpus_per_machine: int = 1
    num_machines: int = 1
    machine_rank: int = 0
    dist_url: str = ""  # rendezvous URL, required if num_machines > 1


def launch(main_func: Callable[[], None], config: LaunchConfig) -> None:
    """Call `main_func` in every process of the group, or directly if the world size is 1."""
    if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun has started the processes
        if config != LaunchConfig():
            raise InputError("under torchrun, omit --num-gpus and --num-machines")
        rank_args = (int(os.environ[name]) for name in ("LOCAL_RANK", "RANK", "WORLD_SIZE"))
        return _run_in_process_group(main_func, "env://", *rank_args)
    if (task := get_slurm_task()) and config.num_machines == 1:
        dist_url = config.dist_url or task.dist_url
        if config.num_gpus_per_machine == 1:  # SLURM may show each task only its own GPU
            local_rank = task.local_rank % max(1, torch.cuda.device_count())
            return _run_in_process_group(main_func, dist_url, local_rank, task.rank, task.num_tasks)
        if task.local_rank:
            raise InputError(
                "under srun, use either one task per GPU, or --num-gpus with one per node"
            )
        config = LaunchConfig(config.num_gpus_per_machine, task.num_tasks, task.rank, dist_url)
    gpu_count = torch.cuda.device_count()
    if config.num_gpus_per_machine < 1 or 0 < gpu_count < config.num_gpus_per_machine:
        raise InputError(
            f"--num-gpus is {config.num_gpus_per_machine}, but must be at least 1 and, "
            f"with GPUs, at most the GPU count ({gpu_count})"
        )
    if not 0 <= config.machine_rank < config.num_machines:
        raise InputError(
            f"--machine-rank must be in [0, {config.num_machines}), got {config.machine_rank}"
        )
    if config.num_machines > 1 and not config.dist_url:
        raise InputError("--num-machines needs --dist-url tcp://FIRST_MACHINE:PORT")
    if config.num_gpus_per_machine == config.num_machines == 1:
        return main_func()
    with tempfile.TemporaryDirectory() as temporary_directory:
        dist_url = config.dist_url or f"file://{temporary_directory}/rendezvous"
        _spawn_workers(main_func, replace(config, dist_url=dist_url))


def _spawn_workers(main_func: Callable[[], None], config: LaunchConfig) -> None:
    workers = mp.spawn(_run_worker, (main_func, config), config.num_gpus_per_machine, join=False)

    def terminate_workers(_: int) -> None:
        for process in workers.processes:
            process.terminate()

    try:
        with install_signal_handler(terminate_workers, *STOP_SIGNALS):
            while not workers.join():
                pass
    except mp.ProcessExitedException as error:
        sys.exit(error.exit_code if error.exit_code > 0 else str(error))


def _run_worker(local_rank: int, main_func: Callable[[], None], config: LaunchConfig) -> None:
    torch.set_num_threads(max(1, torch.get_num_threads() // config.num_gpus_per_machine))
    rank = config.machine_rank * config.num_gpus_per_machine + local_rank
    world_size = config.num_machines * config.num_gpus_per_machine
    _run_in_process_group(main_func, config.dist_url, local_rank, rank, world_size)


def _run_in_process_group(
    main_func: Callable[[], None], dist_url: str, local_rank: int, rank: int, world_size: int
) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "cpu:gloo"
    dist.init_process_group(backend, dist_url, PROCESS_GROUP_TIMEOUT, world_size, rank)
    main_func()
    dist.destroy_process_group()
