"""Step records, and the scopes of config keys."""

import pytest

from adapt.checkpoint.serialization import load_checkpoint
from adapt.config import get_config
from adapt.config_keys import SCOPE_BY_PREFIX, get_default_values
from adapt.errors import InputError
from adapt.steps import StepRecord, TrainedClass, override_config, read_steps, write_steps
from adapt.workflows.protocol_runner import run_protocol

THRESHOLD_KEY = "MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD"


def build_step(category_ids, threshold, size):
    cfg = get_config({THRESHOLD_KEY: threshold, "INPUT.MIN_SIZE_TEST": size})
    classes = ({"id": i, "name": str(i), "isthing": 1, "color": [0, 0, 0]} for i in category_ids)
    return StepRecord(cfg, tuple(map(TrainedClass, classes)), starts_head=True)


def list_settings(cfg):
    configs = (step.cfg for step in read_steps(cfg))
    return [
        (c.MODEL.MASK_FORMER.TEST.OBJECT_MASK_THRESHOLD, c.INPUT.MIN_SIZE_TEST) for c in configs
    ]


@pytest.fixture
def cfg():
    return write_steps(get_config(), [build_step([7, 3], 0.7, 448), build_step([3, 5], 0.5, 256)])


def test_each_step_keeps_its_own_values_in_a_frozen_config(cfg):
    assert list_settings(cfg) == [(0.7, 448), (0.5, 256)]
    assert [[c["id"] for c in classes] for classes in cfg.MODEL.CLASSES] == [[7, 3], [5]]
    assert cfg.INPUT.MIN_SIZE_TEST == 448
    with pytest.raises(AttributeError, match="immutable"):
        cfg.SEED = 1


def test_override_applies_to_every_step(cfg):
    overridden = override_config(cfg, {THRESHOLD_KEY: "0.5"}, "the test")
    assert list_settings(overridden) == [(0.5, 448), (0.5, 256)]


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("classes", [{"label": 9, "isthing": 1}], "does not describe the classes"),
        ("classes", "none", "MODEL.STEPS is not valid"),
        ("config", {THRESHOLD_KEY: 2}, "must be between 0 and 1"),
    ],
)
def test_invalid_record_names_its_file(cfg, field, value, message):
    cfg.MODEL.STEPS[0][field] = value
    with pytest.raises(InputError, match=f"model.pth: .*{message}"):
        read_steps(cfg, "model.pth")


def test_every_scope_prefix_matches_a_key():
    keys = get_default_values()
    assert [p for p in SCOPE_BY_PREFIX if not any(key.startswith(p) for key in keys)] == []


def test_inference_keys_do_not_change_training(trained_run, make_overrides, tmp_path):
    def train_model(threshold):
        overrides = "CONT.METHOD", "adapt_plus", THRESHOLD_KEY, threshold
        overrides = make_overrides(tmp_path / str(threshold), *overrides)
        run = run_protocol("demo", overrides, trained_run.get_final_checkpoint_path(0))
        checkpoint = load_checkpoint(run.get_final_checkpoint_path(2))
        assert list_settings(checkpoint.cfg) == [(threshold, 64)] * 3
        return checkpoint.digest

    assert train_model(0.1) == train_model(0.9)
