"""The process's device and data loader worker count."""

import os
import shutil
import subprocess
from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm

from adapt.errors import InputError
from adapt.utils.threads import get_cpu_count


def resolve_device(name: str) -> torch.device:
    """Return the device for a MODEL.DEVICE value, or raise `InputError` if it is unavailable."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cpu" and _has_nvidia_gpu():
            raise InputError(
                f"this machine has an NVIDIA driver that PyTorch {torch.__version__} (CUDA "
                f"{torch.version.cuda or 'not included'}) cannot use; install a matching CUDA "
                "build of PyTorch, as `make env` does in a new clone, or set MODEL.DEVICE cpu"
            )
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name not in (available := ["cpu", *["cuda"] * bool(gpu_names), *gpu_names]):
        raise InputError(f"MODEL.DEVICE {name!r} is not one of the available devices {available}")
    return torch.device(name)


def describe_device(device: torch.device) -> str:
    """Return the device with its GPU model or thread count, and the process count if above 1."""
    if device.type == "cuda":
        description = f"{device} ({torch.cuda.get_device_name(device)})"
    else:
        description = f"{device} (threads: {torch.get_num_threads()})"
    return description + f", {comm.get_world_size()} processes" * (comm.get_world_size() > 1)


def _has_nvidia_gpu() -> bool:
    """Return whether the driver has a GPU that CUDA_VISIBLE_DEVICES does not hide."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    if Path("/dev/nvidiactl").exists():
        return True
    executable = shutil.which("nvidia-smi")  # WSL has no device file; login nodes have no driver
    return (
        executable is not None
        and not subprocess.run([executable, "-L"], capture_output=True).returncode
    )


def get_num_workers(cfg: CfgNode) -> int:
    """Return DATALOADER.NUM_WORKERS, limited on a CPU to the cores that the model does not use."""
    if resolve_device(cfg.MODEL.DEVICE).type == "cuda":
        return int(cfg.DATALOADER.NUM_WORKERS)
    return int(min(cfg.DATALOADER.NUM_WORKERS, max(0, get_cpu_count() - torch.get_num_threads())))
