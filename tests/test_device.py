"""Tests of the resolution of MODEL.DEVICE."""

import subprocess

import pytest
import torch

from adapt.errors import InputError
from adapt.utils.env import resolve_device


def test_incompatible_nvidia_driver_requires_explicit_cpu_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *args, **_: subprocess.CompletedProcess(args, 0))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pytest.raises(InputError, match=r"NVIDIA driver .* MODEL.DEVICE cpu"):
        resolve_device("auto")
    assert resolve_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert resolve_device("auto").type == "cpu"
