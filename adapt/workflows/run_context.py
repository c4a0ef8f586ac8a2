"""Exclusive access to a run directory, and the log file of a step."""

import errno
import fcntl
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from uuid import uuid4

import torch
import torch.distributed as dist
from detectron2.utils import comm

from adapt.errors import InputError
from adapt.run_directory import OWNER_FILE, RunDirectory
from adapt.utils.file_io import open_atomic

logger = logging.getLogger(__name__)
_LOCK_UNSUPPORTED_ERRNOS = errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL


@contextmanager
def lock_run_directory(run: RunDirectory, command: str = "train") -> Iterator[None]:
    """Lock `run` and record `command` as its owner. The OS releases the lock on process exit."""
    if not comm.is_main_process():
        _check_shared_directory(
            run
        )  # write no log before the main process has checked the directory
        yield
        return
    run.check_owner(command)
    run.root.mkdir(parents=True, exist_ok=True)
    with (run.root / ".lock").open("a") as lock_file:
        try:
            fcntl.lockf(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(f"{run.root} is in use by another run") from None
        except OSError as error:
            if error.errno not in _LOCK_UNSUPPORTED_ERRNOS:
                raise
            logger.warning("%s does not support file locks; start only one run in it", run.root)
        with open_atomic(run.root / OWNER_FILE) as stream:
            stream.write(command.encode())
        _check_shared_directory(run)
        yield


def _check_shared_directory(run: RunDirectory) -> None:
    """Wait for all processes, and raise `InputError` in each unless all see the same `run`."""
    if comm.get_world_size() == 1:
        return
    # A new name, because a network file system may cache the absence of an old one.
    names = [f".adapt-shared-{uuid4().hex}"]
    if comm.is_main_process():
        (run.root / names[0]).touch()
    dist.broadcast_object_list(names, device=torch.device("cpu"))
    is_missing = torch.zeros(comm.get_world_size())
    is_missing[comm.get_rank()] = not (run.root / names[0]).exists()
    dist.all_reduce(is_missing)
    if comm.is_main_process():
        (run.root / names[0]).unlink()
    if ranks := is_missing.nonzero()[:, 0].tolist():
        raise InputError(
            f"ranks {ranks} do not see the files of rank 0 in {run.root}; "
            "OUTPUT_DIR must be on a file system that all machines share"
        )


@contextmanager
def log_to_step_file(run: RunDirectory, step: int) -> Iterator[None]:
    """Copy the records of the `adapt` and `detectron2` loggers to the step's log file."""
    run.get_step_directory(step).mkdir(parents=True, exist_ok=True)
    file_name = f"log.rank{comm.get_rank()}.txt" if comm.get_rank() else "log.txt"
    handler = logging.FileHandler(
        run.get_step_directory(step) / file_name, encoding="utf-8", errors="backslashreplace"
    )
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s: %(message)s"))
    loggers = [logging.getLogger("adapt"), logging.getLogger("detectron2")]
    for source_logger in loggers:
        source_logger.setLevel(logging.DEBUG)
        source_logger.addHandler(handler)
    try:
        yield
    finally:
        for source_logger in loggers:
            source_logger.removeHandler(handler)
        handler.close()
