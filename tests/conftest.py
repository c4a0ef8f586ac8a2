import os
import shutil
from itertools import chain
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
from filelock import FileLock
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from adapt.checkpoint.serialization import load_checkpoint
from adapt.cli import main
from adapt.data.synthetic import write_synthetic_dataset
from adapt.errors import InputError
from adapt.workflows.protocol_runner import run_protocol

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
HUB_TIMEOUT_SECONDS = 300
INTEGRATION_FIXTURES = {
    "make_overrides",
    "run_cli",
    "open_page",
    "browser_path",
    "starter_checkpoint",
}


def pytest_collection_modifyitems(items):
    for item in items:
        if INTEGRATION_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.integration)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if item.get_closest_marker("simulated_cuda") and torch.cuda.is_available():
        pytest.skip("the simulated device needs a process without a CUDA device")


@pytest.fixture(scope="session")
def reference_data_directory():
    """The directory of reference outputs and real data, which is not part of the project."""
    directory = Path(os.environ.get("ADAPT_SHARED", ROOT.parent / "shared"))
    if not directory.is_dir():
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip(f"no reference data at {directory}; set ADAPT_SHARED")
    return directory


@pytest.fixture(scope="session")
def browser_path():
    if not (path := shutil.which("chromium") or shutil.which("google-chrome")):
        fail_or_skip = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        fail_or_skip("Chromium is not installed")
    return path


@pytest.fixture(scope="session", autouse=True)
def isolate_user_cache(tmp_path_factory):
    """Keeps the tests' cache entries out of the user's cache. Hub downloads still go there."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
        # httpcore overflows on the very large timeouts that some hub mirrors configure.
        patch.setenv("HF_HUB_ETAG_TIMEOUT", str(HUB_TIMEOUT_SECONDS))
        patch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", HUB_TIMEOUT_SECONDS)
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A directory that all workers of this test run share."""
    directory = tmp_path_factory.getbasetemp()
    return directory.parent if "PYTEST_XDIST_WORKER" in os.environ else directory


@pytest.fixture(scope="session")
def synthetic_dataset(shared_directory):
    """The training and validation JSON paths of a small synthetic data set."""
    root = shared_directory / "scenes"
    with FileLock(shared_directory / "scenes.lock"):
        if not root.exists():
            write_synthetic_dataset(root, "train", 24, 64, seed=0)
            write_synthetic_dataset(root, "val", 7, 64, seed=1)
    return tuple(root / "annotations" / f"panoptic_{split}.json" for split in ("train", "val"))


@pytest.fixture(scope="session")
def make_overrides(synthetic_dataset):
    """A function that returns overrides for a one-second run of the three-step `demo` protocol."""

    def build_overrides(output_directory, *extra_args):
        values = {
            "OUTPUT_DIR": output_directory,
            "DATASETS.TRAIN": synthetic_dataset[0],
            "DATASETS.TEST": synthetic_dataset[1],
            "MODEL.DEVICE": "cpu",
            "INPUT.IMAGE_SIZE": 64,
            "INPUT.MIN_SIZE_TRAIN": [56, 64, 72],
            "INPUT.MIN_SIZE_TEST": 64,
            "SOLVER.MAX_ITER": 4,
            "SOLVER.WARMUP_ITERS": 0,
            "DATALOADER.NUM_WORKERS": 0,
        }
        return [str(arg) for arg in (*chain.from_iterable(values.items()), *extra_args)]

    return build_overrides


@pytest.fixture(scope="session")
def trained_run(make_overrides, shared_directory):
    """A finished ADAPT run whose model detects some segments. Tests must not modify it."""
    schedule = "SOLVER.MAX_ITER", 0, "CONT.BASE_ITERS", 120, "CONT.ITERS_PER_CLASS", 20
    with FileLock(shared_directory / "trained.lock"):  # a second worker finds it finished
        return run_protocol("demo", make_overrides(shared_directory / "trained", *schedule))


@pytest.fixture(scope="session")
def starter_checkpoint():
    try:
        return load_checkpoint("voc")
    except InputError as error:
        if "Hugging Face hub" not in str(error) or os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the backbone is unavailable: {error}")


@pytest.fixture
def open_page(browser_path):
    """A function that opens an HTML file in Chromium, and returns Playwright's page."""
    from playwright.sync_api import sync_playwright  # `make gpu-check` does not need it

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=browser_path).new_page()

        def open_file(path):
            page.goto(path.as_uri())
            return page

        yield open_file


@pytest.fixture
def run_cli(capsys):
    """A function that runs the `adapt` command in this process and returns its standard output."""

    def run_command(*args):
        capsys.readouterr()
        main([str(arg) for arg in args])
        return capsys.readouterr().out

    return run_command
