"""Tests of every workflow on the simulated device, which raises on a tensor of the wrong device."""

import gc
import subprocess
import weakref
from functools import cache

import pytest
import torch
from simulated_cuda import simulate_cuda
from simulated_cuda.device_tags import suspend_simulation
from simulated_cuda.graphs import RecordedGraph, patch_cuda_graphs

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.continual import ContinualMask2Former
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.synthetic import write_synthetic_dataset
from adapt.engine.trainer import Trainer
from adapt.modeling import shares
from adapt.ops import dispatch
from adapt.run_directory import RunDirectory
from adapt.workflows.protocol_runner import run_protocol_step

pytestmark = pytest.mark.simulated_cuda
TEST_PREFIX = "MODEL.MASK_FORMER.TEST."
OUTPUT_ARGS = f"{TEST_PREFIX}SEMANTIC_ON", True, f"{TEST_PREFIX}INSTANCE_ON", True
VIT_ARGS = "MODEL.BACKBONE.NAME", "Timm", "MODEL.TIMM.NAME", "test_vit"
BF16_ARGS = "SOLVER.AMP.ENABLED", True, "TEST.AMP.ENABLED", True
# These continue the base model of `multi_head_run`.
INCREMENTAL_ARGS = {
    "adapt": ("CONT.FUSION", "plf", "CONT.DIST.UKD", True, "SOLVER.ACCUMULATE", 2),
    "plop": ("DATALOADER.NUM_WORKERS", 1, "TEST.EVAL_PERIOD", 1),
    "mib": (),
}
# These need a base step of their own.
BASE_AND_INCREMENTAL_ARGS = {
    "balconpas": ("CONT.BALCONPAS.MEMORY_IMAGES", 4),
    "comformer": ("MODEL.MASK_FORMER.RECIPE", "comformer"),
    "eclipse": (
        *("MODEL.MASK_FORMER.RECIPE", "eclipse", "MODEL.BACKBONE.NAME", "Swin"),
        *("MODEL.SWIN.EMBED_DIM", 24, "MODEL.SWIN.DEPTHS", [2, 1, 1, 1]),
    ),
    "simcis": (),
}


@pytest.fixture(scope="module")
def labels_path(tmp_path_factory):
    return write_synthetic_dataset(tmp_path_factory.mktemp("scenes"), "train", 4, 64, seed=0)


@pytest.fixture(scope="module")
def train_step(make_overrides, labels_path):
    """A function that trains and evaluates one step. Thresholds of 0 give non-empty outputs."""

    def run_step(step, output_directory, *extra_args):
        overrides = make_overrides(
            output_directory,
            *("MODEL.DEVICE", "auto", "DATASETS.TRAIN", labels_path, "DATASETS.TEST", labels_path),
            *("SOLVER.MAX_ITER", 1, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 1e-4),
            *("MODEL.RESNETS.NORM", "FrozenBN", "MODEL.MASK_FORMER.DEC_LAYERS", 2),
            *(f"{TEST_PREFIX}OBJECT_MASK_THRESHOLD", 0.0, f"{TEST_PREFIX}OVERLAP_THRESHOLD", 0.0),
            *extra_args,
        )
        run = run_protocol_step(f"demo/step{step}.yaml", overrides, resume=True)
        assert run.load_step_result(step)["finished"]
        return run.get_final_checkpoint_path(step)

    return run_step


@pytest.fixture(scope="module")
def multi_head_run(train_step, tmp_path_factory):
    """Two steps of ADAPT+, whose checkpoints have MODEL.DEVICE cuda."""
    directory = tmp_path_factory.mktemp("run")
    with simulate_cuda():
        for step in range(2):
            train_step(step, directory, "CONT.METHOD", "adapt_plus", "MODEL.DEVICE", "cuda")
    return RunDirectory(directory)


@pytest.fixture
def base_args(multi_head_run):
    return "CONT.WEIGHTS", multi_head_run.get_final_checkpoint_path(0)


@pytest.fixture
def gpu(monkeypatch):
    """The simulated device, which the test must use."""
    check_triton = cache(dispatch._is_triton_supported.__wrapped__)
    monkeypatch.setattr(dispatch, "_is_triton_supported", check_triton)
    with simulate_cuda() as simulator:
        yield simulator
    assert simulator.operator_count


def test_missing_device_argument_is_detected(gpu, train_step, tmp_path, monkeypatch):
    class TorchWithoutDevice:
        def rand(self, *shape, **_):
            return torch.rand(*shape)

    monkeypatch.setattr(shares, "torch", TorchWithoutDevice())
    with pytest.raises(RuntimeError, match="got cuda:0 and cpu"):
        train_step(0, tmp_path)


@pytest.mark.parametrize("method", INCREMENTAL_ARGS)
def test_incremental_step(method, base_args, gpu, train_step, tmp_path):
    train_step(1, tmp_path, "CONT.METHOD", method, *base_args, *INCREMENTAL_ARGS[method])


@pytest.mark.parametrize("method", BASE_AND_INCREMENTAL_ARGS)
def test_base_and_incremental_steps(method, gpu, train_step, tmp_path):
    for step in range(2):
        train_step(step, tmp_path, "CONT.METHOD", method, *BASE_AND_INCREMENTAL_ARGS[method])


def test_triton_build_failure_falls_back_to_pytorch(
    base_args, gpu, train_step, tmp_path, monkeypatch, caplog
):
    def fail_to_link(*_, **__):
        raise subprocess.CalledProcessError(1, ["gcc", "-lcuda"])

    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", fail_to_link)
    gpu.runs_gpu_branches = True
    train_step(1, tmp_path, *base_args, *OUTPUT_ARGS, "CONT.METHOD", "finetune")
    assert caplog.text.count("cannot build a kernel: CalledProcessError") == 1


def test_triton_kernels_get_contiguous_device_tensors(
    base_args, gpu, train_step, tmp_path, monkeypatch
):
    """`test_gpu_kernels.py` checks their results."""
    from triton.runtime.interpreter import GridExecutor

    launch_kernel, kernel_names, storages = GridExecutor.__call__, set(), []

    def check_and_launch(executor, *args, **kwargs):
        tensors = [arg for arg in args if torch.is_tensor(arg)]
        assert all(tensor.is_cuda and tensor.is_contiguous() for tensor in tensors)
        kernel_names.add(executor.fn.__name__)
        # The interpreter puts storages in reference cycles, whose collection clears `device_tag`.
        storages.extend(tensor.untyped_storage() for tensor in tensors)
        with suspend_simulation():
            launch_kernel(executor, *args, **kwargs)

    monkeypatch.setattr(GridExecutor, "__call__", check_and_launch)
    gpu.runs_gpu_branches = True
    args = "DATASETS.TEST", write_synthetic_dataset(tmp_path / "data", "val", 1, 32, seed=1)
    args += "INPUT.IMAGE_SIZE", 32, "INPUT.MIN_SIZE_TRAIN", [32], "INPUT.MIN_SIZE_TEST", 32
    train_step(1, tmp_path / "run", *base_args, *args, "SOLVER.IMS_PER_BATCH", 1)
    assert len(kernel_names) == 5


def test_feature_cache_spills_from_full_device(base_args, gpu, train_step, tmp_path):
    gpu.free_memory_fraction = 0.1
    cache_args = "CONT.CACHE.VIEWS", 1, "CONT.CACHE.MEMORY_GB", 1e-4, "SOLVER.MAX_ITER", 3
    train_step(1, tmp_path, *base_args, *cache_args)


def test_graph_replay_matches_eager_execution(base_args, gpu, train_step, tmp_path, monkeypatch):
    graphs = patch_cuda_graphs(monkeypatch, gpu)
    args = *base_args, "SOLVER.MAX_ITER", 4
    paths = [train_step(1, tmp_path / str(x), *args, "MODEL.CUDA_GRAPHS", x) for x in (True, False)]
    torch.testing.assert_close(*(load_checkpoint(p).weights for p in paths), atol=1e-3, rtol=0)
    predictor = Predictor(paths[0], {"MODEL.CUDA_GRAPHS": True})
    images = torch.randint(256, (2, 64, 64, 3), dtype=torch.uint8).numpy()
    expected, _, actual = (predictor(images[index]).ids for index in (0, 1, 0))
    assert expected.any() and (actual == expected).all()
    assert [graph.replay_count for graph in graphs] == [2, 1]


def test_training_continues_if_capture_runs_out_of_memory(
    base_args, gpu, train_step, tmp_path, monkeypatch, caplog
):
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    patch_cuda_graphs(monkeypatch, gpu)
    monkeypatch.setattr(RecordedGraph, "__torch_dispatch__", raise_out_of_memory)
    train_step(1, tmp_path, *base_args, "SOLVER.MAX_ITER", 3, "MODEL.CUDA_GRAPHS", True)
    assert caplog.text.count("its capture ran out of memory") == 1
    assert "repeating the iteration" not in caplog.text


def test_learn_captures_graphs_on_cached_vit_and_reopens_on_cpu(
    train_step, run_cli, labels_path, tmp_path, monkeypatch
):
    args = "--data", labels_path, "--val", labels_path, "--out", tmp_path / "learned"
    args += "--update", "sky", "SOLVER.MAX_ITER", 3, "SOLVER.IMS_PER_BATCH", 1
    args += "DATALOADER.NUM_WORKERS", 0, "CONT.CACHE.VIEWS", 1
    with simulate_cuda() as gpu, monkeypatch.context() as patch:
        graphs = patch_cuda_graphs(patch, gpu)
        path = train_step(0, tmp_path / "base", *VIT_ARGS, *BF16_ARGS)
        expected = run_cli("learn", path, *args, "MODEL.DEVICE", "cuda", "MODEL.CUDA_GRAPHS", True)
    assert any(
        graph.replay_count and "adamw" in str([call[0] for call in graph.calls]) for graph in graphs
    )
    assert run_cli("learn", path, *args).splitlines()[-1] == expected.splitlines()[-1]


def test_interrupted_step_resumes_on_device_and_on_cpu(train_step, tmp_path, monkeypatch):
    args, run_iteration = ("SOLVER.MAX_ITER", 3, "SOLVER.CHECKPOINT_PERIOD", 1), Trainer.run_step

    def interrupt_second_iteration(trainer):
        if trainer.iter > trainer.first_iteration:
            raise InterruptedError
        run_iteration(trainer)

    monkeypatch.setattr(Trainer, "run_step", interrupt_second_iteration)
    for _ in range(2):
        with simulate_cuda(), pytest.raises(InterruptedError):
            train_step(0, tmp_path, *args)
    assert b"cuda:0" in RunDirectory(tmp_path).get_last_checkpoint_path(0).read_bytes()
    train_step(0, tmp_path, *args)


def test_predict_and_evaluate_with_several_heads(multi_head_run, gpu, run_cli, tmp_path):
    labels_path = write_synthetic_dataset(tmp_path / "data", "large", 1, 80, seed=2)
    path = multi_head_run.get_final_checkpoint_path(1)
    (image_path,) = load_panoptic_dataset(labels_path).list_image_paths()
    options = "--tile", 64, "--set", *OUTPUT_ARGS[:2]
    assert "1 image" in run_cli("predict", path, image_path, "--out", tmp_path / "tiles", *options)
    assert "PQ" in run_cli("evaluate", path, "--data", labels_path, "--out", tmp_path / "scores")
    model = Predictor(path, dict(zip(OUTPUT_ARGS[::2], OUTPUT_ARGS[1::2], strict=True))).model
    (result,) = model([{"image": torch.zeros(3, 64, 64)}])
    assert result["sem_seg"].is_cuda and len(result["instances"])


def test_device_checkpoint_predicts_on_cpu(multi_head_run):
    assert Predictor(multi_head_run.get_final_checkpoint_path(1)).model.device.type == "cpu"


def test_converted_model_predicts_on_device(run_cli, tmp_path):
    from transformers import Mask2FormerConfig, Mask2FormerForUniversalSegmentation, ResNetConfig

    backbone_config = ResNetConfig(
        embedding_size=4, hidden_sizes=[16, 32, 64, 128], out_indices=[1, 2, 3, 4]
    )
    sizes = {"feature_size": 64, "hidden_dim": 64, "mask_feature_size": 32, "num_queries": 9}
    config = Mask2FormerConfig(
        backbone_config=backbone_config, num_labels=150, encoder_layers=1, decoder_layers=2, **sizes
    )
    Mask2FormerForUniversalSegmentation(config).save_pretrained(tmp_path / "source")
    with simulate_cuda():
        options = "--out", tmp_path / "model.pth", "--task", "panoptic", "--test-size", 64, 64
        run_cli("convert", tmp_path / "source", *options)
        predictor = Predictor(tmp_path / "model.pth")
        assert predictor.model.device.type == "cuda"
        assert predictor(torch.zeros(48, 64, 3, dtype=torch.uint8).numpy()).ids.shape == (48, 64)


def test_cpu_device_does_not_use_gpu(train_step, tmp_path, monkeypatch):
    """Pinning memory creates a CUDA context, which fails on a full or exclusive GPU."""
    with simulate_cuda() as gpu, monkeypatch.context() as patch:
        patch.setattr(torch.Tensor, "pin_memory", lambda *_: pytest.fail("memory was pinned"))
        train_step(0, tmp_path, "MODEL.DEVICE", "cpu")
    assert not gpu.operator_count


def test_step_releases_its_models(base_args, gpu, train_step, tmp_path, monkeypatch):
    """A model that waits for the cycle collector would keep its GPU memory in the next step."""
    models, set_mode = weakref.WeakSet(), ContinualMask2Former.train
    monkeypatch.setattr(
        ContinualMask2Former, "train", lambda model, *a: models.add(model) or set_mode(model, *a)
    )
    gc.disable()
    try:
        train_step(1, tmp_path, *base_args, "CONT.METHOD", "adapt_plus", "CONT.CACHE.VIEWS", 1)
        assert not models
    finally:
        gc.enable()
