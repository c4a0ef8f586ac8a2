"""Tests that input above a limit raises a one-line error, with bounded memory and CPU time."""

import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from label_files import CHECKPOINT, write_instances

from adapt import Predictor
from adapt.config import load_config
from adapt.errors import InputError

ALIAS_LIST = "[&a0 [x], " + ", ".join(f"&a{n + 1} [{f'*a{n}, ' * 9}]" for n in range(10)) + "]"
MERGE_KEYS = "a0: &a0 {k: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(10)
)


@contextmanager
def assert_rejected_within_limits(message, error_type=InputError):
    """Assert that the block raises `error_type` within 1 GB of address space and 2 CPU seconds."""
    if sys.platform != "linux":
        pytest.skip("the memory limit requires /proc")
    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + 2**30, original_limits[1]))
    start_time = time.thread_time()
    try:
        with pytest.raises(error_type, match=message) as error:
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)
    assert time.thread_time() - start_time < 2
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    "text",
    [f"CONT.ORDER: {ALIAS_LIST}", MERGE_KEYS, "A: &a [*a]", "A: " + "[" * 9000, "#" * 10**6],
    ids=["aliases", "merge keys", "cycle", "depth", "size"],
)
def test_yaml_above_limit_is_rejected(tmp_path, text):
    (tmp_path / "a.yaml").write_text(text)
    with assert_rejected_within_limits(r"a.yaml .* exceeds the limit"):
        load_config(tmp_path / "a.yaml")


def test_study_above_run_limit_is_rejected(tmp_path, run_cli):
    sweep = ", ".join(f"K{n}: [1, 2, 3, 4]" for n in range(20))
    (tmp_path / "a.yaml").write_text(
        f"protocols: [demo]\nvariants: {{a: {{}}}}\nsweep: {{{sweep}}}"
    )
    with assert_rejected_within_limits("limit of 10,000 runs", SystemExit):
        run_cli("study", tmp_path / "a.yaml", "--list")


def test_json_above_nesting_limit_is_rejected(tmp_path, run_cli):
    path = tmp_path / "results.json"
    path.write_text('{"info": ' + "[" * 200_000 + "]" * 200_000 + "}")
    for command in (
        ("score", path, path),
        ("check", path),
        ("report", tmp_path, "--out", tmp_path),
    ):
        with assert_rejected_within_limits(r"results.json (is|exceeds the limit) ", SystemExit):
            run_cli(*command)


@pytest.mark.parametrize(
    "segmentation",
    [[[0, 0, 60, 40] * 60_000], [[0, 0, 9, 0, 9, 9]] * 40_000],
    ids=["zigzag", "polygon count"],
)
def test_polygons_above_limit_are_rejected(tmp_path, segmentation):
    labels = write_instances(tmp_path, [{"segmentation": segmentation}])
    with assert_rejected_within_limits(r"annotation 1 .*exceeds the limit"):
        labels.read_dataset(tmp_path / "output" / "converted.json")


@pytest.mark.parametrize(
    "config_overrides",
    [
        {"MODEL.MASK_FORMER.DEC_LAYERS": 10**9},
        {"MODEL.MASK_FORMER.DEC_LAYERS": 100, "MODEL.MASK_FORMER.DIM_FEEDFORWARD": 32_768},
        {"MODEL.RESNETS.DEPTH": 152, "MODEL.RESNETS.STEM_OUT_CHANNELS": 512},
        {"INPUT.MIN_SIZE_TEST": 10**6},
    ],
)
def test_checkpoint_above_model_size_limit_is_rejected(tmp_path, config_overrides):
    contents = torch.load(CHECKPOINT)
    contents["config"] |= config_overrides
    torch.save(contents, tmp_path / "a.pth")
    with assert_rejected_within_limits(r"a.pth.* the limit of"):
        Predictor(tmp_path / "a.pth", {"MODEL.DEVICE": "cpu"})


def test_checkpoint_above_expansion_limit_is_rejected(tmp_path):
    contents = torch.load(CHECKPOINT)
    contents["model"]["decoder.norm.bias"] = torch.zeros(1).expand(10**10)
    torch.save(contents, tmp_path / "a.pth")
    with assert_rejected_within_limits(r"a.pth expands past the limit"):
        Predictor(tmp_path / "a.pth")
