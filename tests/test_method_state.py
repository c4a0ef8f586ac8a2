"""Methods from outside the package that have parameters, buffers, replay data or a decoder."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from adapt import Predictor
from adapt.checkpoint.serialization import load_checkpoint
from adapt.continual import METHOD_REGISTRY, Method
from adapt.data.dataset_mapper import TrainMapper
from adapt.engine.trainer import Trainer
from adapt.errors import InputError
from adapt.methods import Adapt
from adapt.modeling.transformer_decoder import MaskedTransformerDecoder
from adapt.workflows.protocol_runner import run_protocol


class AdapterDecoder(MaskedTransformerDecoder):
    """A decoder with an additional parameter and an additional buffer."""

    def __init__(self, cfg, num_classes):
        super().__init__(cfg, num_classes)
        self.logit_scale = nn.Parameter(torch.ones(()))
        self.register_buffer("num_forward_calls", torch.zeros(()))

    def forward(self, features):
        self.num_forward_calls += self.training
        outputs = super().forward(features)
        return outputs._replace(class_logits=self.logit_scale * outputs.class_logits)


class FeatureDistillation(Adapt):
    uses_teacher_outputs = True

    def decoder(self, cfg, classes_by_step):
        return AdapterDecoder(cfg, sum(classes_by_step))

    def losses(self, criterion, lesson, student):
        teacher_features = lesson.teacher_outputs.query_features
        assert teacher_features.shape == student.query_features.shape == (4, 4, 24, 64)
        loss = (student.query_features - teacher_features).square().mean()
        return super().losses(criterion, lesson, student) | {"loss_features": loss}


class CustomBase(Method):
    runs_in_base_step = uses_teacher = keeps_base_decoder = True

    def __init__(self, cfg):  # without `super().__init__()`
        self.register_buffer("hook_calls", torch.zeros(2))

    def decoder(self, cfg, classes_by_step):
        return AdapterDecoder(cfg, sum(classes_by_step))

    def start_step(self, model, step):
        self.hook_calls[0] += 1

    def finish_step(self, model, step):
        self.hook_calls[1] += len(step.step_dataset.current_category_ids)


@pytest.fixture(scope="module", autouse=True)
def registered_methods():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(METHOD_REGISTRY, "_obj_map", dict(METHOD_REGISTRY))
        runpy.run_path(str(Path(__file__).parent.parent / "examples" / "replay.py"))
        METHOD_REGISTRY.register(FeatureDistillation)
        METHOD_REGISTRY.register(CustomBase)
        yield


@pytest.fixture
def run_method(make_overrides, tmp_path):
    """A function that runs the protocol with a method, and returns each step's checkpoint."""

    def run_steps(method, directory_name, *overrides):
        overrides = make_overrides(tmp_path / directory_name, "CONT.METHOD", method, *overrides)
        run = run_protocol("demo", overrides)
        return [load_checkpoint(run.get_final_checkpoint_path(step)) for step in range(3)]

    return run_steps


def test_parameter_buffers_and_replay_train_resume_and_predict(
    run_method, synthetic_dataset, monkeypatch
):
    examples, get_example = [], TrainMapper.__getitem__
    monkeypatch.setattr(
        TrainMapper,
        "__getitem__",
        lambda *args: examples.append(get_example(*args)) or examples[-1],
    )
    overrides = "SOLVER.MAX_ITER", 6, "SOLVER.CHECKPOINT_PERIOD", 2
    _, first, second = run_method("replay", "uninterrupted", *overrides)
    assert 0 != first.weights["method.kd_log_scale"] != second.weights["method.kd_log_scale"]
    first_counts, second_counts = (c.weights["method.target_counts"] for c in (first, second))
    assert (len(first_counts), len(second_counts)) == (7, 8)
    assert second_counts[6] > first_counts[6] > 0
    assert torch.equal(second.weights["method.images"][:4], first.weights["method.images"])
    # Each step maps 24 examples, and then 4 to store. Class 6 is not labelled in step 2's data.
    assert any(6 in example["target"].classes for example in examples[-28:-4])

    run_step = Trainer.run_step

    def fail_in_step_2(trainer):
        if (trainer.cfg.CONT.TASK, trainer.iter) == (2, 3):
            raise MemoryError
        run_step(trainer)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(Trainer, "run_step", fail_in_step_2)
        run_method("replay", "resumed", *overrides)
    assert run_method("replay", "resumed", *overrides)[2].digest == second.digest

    predictor = Predictor(second.path)
    assert predictor.model.method.images.shape == (8, 64, 64, 3)
    assert predictor(synthetic_dataset[1].parent.parent / "val" / "val_0001.png").ids.shape == (
        64,
        64,
    )


def test_update_state_runs_once_under_accumulation(run_method):
    counts = [
        run_method("replay", str(n), "SOLVER.ACCUMULATE", n)[1].weights["method.target_counts"][6]
        for n in (1, 2)
    ]
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize("num_cached_views", [0, 1])
def test_decoder_with_extra_tensors_carries_over(run_method, num_cached_views):
    _, first, second = run_method(
        "featuredistillation", "run", "CONT.CACHE.VIEWS", num_cached_views
    )
    assert [c.weights["decoder.num_forward_calls"] for c in (first, second)] == [4, 8]
    assert 1 != first.weights["decoder.logit_scale"] != second.weights["decoder.logit_scale"]
    assert "base_decoder.logit_scale" not in second.weights


def test_method_runs_in_the_base_step(run_method, make_overrides, trained_run, tmp_path):
    base, _, last = run_method("custombase", "run")
    assert [c.weights["method.hook_calls"].tolist() for c in (base, last)] == [[1, 6], [3, 8]]
    assert last.weights["base_decoder.logit_scale"] == base.weights["decoder.logit_scale"] != 1
    for method, base_path in (
        ("adapt", base.path),
        ("custombase", trained_run.get_final_checkpoint_path(0)),
    ):
        with pytest.raises(InputError, match=r"was trained with CONT\.METHOD"):
            run_protocol(
                "demo", make_overrides(tmp_path / method, "CONT.METHOD", method), base_path
            )
