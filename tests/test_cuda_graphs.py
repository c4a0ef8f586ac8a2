"""Tests of CUDA graphs and of DDP over NCCL, against eager execution without Triton."""

from itertools import chain

import pytest
import torch
import torch.distributed as dist
from detectron2.utils.events import EventStorage

from adapt.checkpoint.serialization import load_checkpoint
from adapt.data.dataset import load_panoptic_dataset
from adapt.data.dataset_mapper import build_inference_input
from adapt.data.step_dataset import StepDataset
from adapt.engine.build import build_model, load_model
from adapt.engine.trainer import Trainer
from adapt.methods import Adapt
from adapt.workflows.protocol_runner import run_protocol

pytestmark = pytest.mark.gpu
GRAPH_OVERRIDES = {"MODEL.DEVICE": "cuda", "MODEL.CUDA_GRAPHS": True, "MODEL.TF32": False}
EAGER_OVERRIDES = {"MODEL.TRITON": False}  # CUDA graphs require the Triton kernels


@pytest.fixture(autouse=True)
def fp32_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def trainer_factory(trained_run, synthetic_dataset, tmp_path):
    """A function that builds the trainer of step 2 with config overrides."""

    def build_trainer(overrides):
        checkpoint = load_checkpoint(trained_run.get_final_checkpoint_path(2))
        cfg = checkpoint.cfg
        defaults = GRAPH_OVERRIDES | {"SOLVER.BASE_LR": 1e-4, "MODEL.RESNETS.NORM": "FrozenBN"}
        cfg.merge_from_list([*chain.from_iterable((defaults | overrides).items())])
        torch.manual_seed(0)
        model = build_model(cfg)
        weights = load_checkpoint(trained_run.get_final_checkpoint_path(1)).weights
        with torch.no_grad():
            for name, tensor in model.state_dict().items():
                key = name.removeprefix("teacher_trunk.").replace("teacher.", "decoder.")
                if key in weights and weights[key].shape == tensor.shape:
                    tensor.copy_(weights[key])
        step_dataset = StepDataset(load_panoptic_dataset(synthetic_dataset[0]), cfg.MODEL.CLASSES)
        return Trainer(cfg, model, step_dataset, tmp_path)

    return build_trainer


def run_iterations(trainer, num_iterations=5):
    """Return the total loss of each iteration."""
    with EventStorage() as trainer.storage:
        for _ in range(num_iterations):
            trainer.run_step()
            trainer.scheduler.step()
            trainer.iter += 1
    return [loss for loss, _ in trainer.storage.history("total_loss").values()]


def copy_parameters(trainer):
    return torch.cat([parameter.detach().flatten() for parameter in trainer.runner.parameters])


@pytest.mark.parametrize(
    "overrides",
    [
        *({"CONT.METHOD": name} for name in ("adapt", "finetune", "mib", "plop")),
        {"CONT.METHOD": "comformer", "MODEL.MASK_FORMER.RECIPE": "comformer"},
        {"CONT.METHOD": "eclipse"},
        {"CONT.CACHE.VIEWS": 1},
        {"MODEL.MASK_FORMER.NUM_OBJECT_QUERIES": 1},
        {"CONT.METHOD": "finetune", "MODEL.BACKBONE.NAME": "Swin", "MODEL.SWIN.EMBED_DIM": 24},
    ],
    ids=lambda overrides: "-".join(map(str, overrides.values())),
)
def test_graph_training_matches_eager_training(trainer_factory, overrides):
    graph_trainer = trainer_factory(overrides)
    eager_trainer = trainer_factory(overrides | EAGER_OVERRIDES)
    assert run_iterations(graph_trainer) == pytest.approx(run_iterations(eager_trainer), rel=0.01)
    assert len(graph_trainer.runner.graphs.graphs) == 1
    assert eager_trainer.runner.graphs is None


def test_replay_reads_learning_rate_and_skips_non_finite_update(trainer_factory, monkeypatch):
    trainer = trainer_factory({})
    run_iterations(trainer, 3)

    previous_parameters, scheduler = copy_parameters(trainer), trainer.scheduler
    with monkeypatch.context() as patch:
        patch.setattr(scheduler, "lr_lambdas", [lambda _: 0.0] * len(scheduler.lr_lambdas))
        scheduler.step()
    trainer.runner.run_iteration(next(trainer.data_loader)[1], seed=(0,))
    assert torch.equal(copy_parameters(trainer), previous_parameters)
    scheduler.step()
    run_iterations(trainer, 1)
    assert not torch.equal(copy_parameters(trainer), previous_parameters)

    previous_parameters = copy_parameters(trainer)
    trainer.model.pixel_decoder.level_embed.fill_(torch.nan)
    with pytest.raises(FloatingPointError, match=r"at iteration 4, on train_\d+.png"):
        run_iterations(trainer, 1)
    assert torch.equal(copy_parameters(trainer), previous_parameters)


def test_host_synchronization_disables_graph_capture(trainer_factory, monkeypatch):
    expected, compute_losses = run_iterations(trainer_factory(EAGER_OVERRIDES)), Adapt.losses

    def compute_losses_with_sync(method, criterion, lesson, student):
        assert student.class_logits.isfinite().all()
        return compute_losses(method, criterion, lesson, student)

    monkeypatch.setattr(Adapt, "losses", compute_losses_with_sync)
    trainer = trainer_factory({})
    assert run_iterations(trainer) == pytest.approx(expected, rel=0.01)
    assert not trainer.runner.graphs.graphs


def test_accumulation_under_nccl_matches_graph_training(trainer_factory, tmp_path):
    expected = run_iterations(trainer_factory({}))
    dist.init_process_group("cpu:gloo,cuda:nccl", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        actual = run_iterations(trainer_factory({"SOLVER.ACCUMULATE": 2}))
    finally:
        dist.destroy_process_group()
    assert actual == pytest.approx(expected, rel=0.01)


def test_resumed_and_evaluated_step_matches_uninterrupted_step(
    trained_run, make_overrides, tmp_path, monkeypatch
):
    def train_step1_weights(run_name, *extra_args):
        overrides = make_overrides(
            tmp_path / run_name,
            *("MODEL.DEVICE", "cuda", "MODEL.CUDA_GRAPHS", True),
            *("SOLVER.MAX_ITER", 12, "SOLVER.BASE_LR", 1e-4),
            *extra_args,
        )
        run = run_protocol("demo", overrides, trained_run.get_final_checkpoint_path(0))
        weights = load_checkpoint(run.get_final_checkpoint_path(1)).weights
        return torch.cat([tensor.flatten() for tensor in weights.values()])

    expected, run_step = train_step1_weights("uninterrupted"), Trainer.run_step

    def raise_at_iteration_5(trainer):
        if trainer.iter == 5:
            raise RuntimeError("injected failure")
        run_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="injected failure"):
        patch.setattr(Trainer, "run_step", raise_at_iteration_5)
        train_step1_weights("resumed", "SOLVER.CHECKPOINT_PERIOD", 4)
    actual = train_step1_weights("resumed", "TEST.EVAL_PERIOD", 4)
    assert (actual - expected).abs().mean() < 1e-5


def test_graph_inference_matches_eager_after_size_weight_and_hook_changes(
    trained_run, synthetic_dataset
):
    checkpoint = load_checkpoint(trained_run.get_final_checkpoint_path(2))
    dataset = load_panoptic_dataset(synthetic_dataset[1])
    graph_model = load_model(checkpoint, GRAPH_OVERRIDES)
    eager_model = load_model(checkpoint, GRAPH_OVERRIDES | EAGER_OVERRIDES)

    def check_id_map(image_index, min_size):
        """Assert that the two models' id maps match, and return that of `graph_model`."""
        batch = [build_inference_input(dataset.read_sample(image_index)[0], min_size, 999)]
        actual = graph_model(batch)[0]["panoptic_seg"][0]
        expected = eager_model(batch)[0]["panoptic_seg"][0]
        assert (actual != expected).float().mean() < 0.002
        return actual

    # The sizes exceed the position embedding cache's capacity, so replays follow evictions.
    for image_index in range(4):
        for min_size in (64, 50, 90, 128, 150, 190, 220):
            check_id_map(image_index, min_size)
    assert len(graph_model.inference_graphs.cache.graphs) == 6
    initial_id_map = check_id_map(0, 64)
    for model in (graph_model, eager_model):
        model.backbone.stem["conv1"].norm.bias.detach().add_(5)
    assert not torch.equal(check_id_map(0, 64), initial_id_map)
    hook_calls = []
    graph_model.decoder.register_forward_hook(lambda *_: hook_calls.append(1))
    for _ in range(4):
        check_id_map(0, 64)
    assert len(hook_calls) == 4
