"""W&B in offline mode, and MLflow with its default store in the working directory."""

import os
import signal
from unittest.mock import Mock

import mlflow
import pytest
import wandb

from adapt.config import get_config
from adapt.engine.trackers import open_trackers
from adapt.engine.trainer import Trainer
from adapt.errors import InputError
from adapt.workflows.protocol_runner import run_protocol_step


@pytest.fixture(scope="module", autouse=True)
def keep_trackers_local(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
            patch.delenv(name)
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.chdir(tmp_path_factory.mktemp("trackers"))
        yield


def test_interrupted_step_is_one_run_with_its_outcome_and_scores(
    make_overrides, tmp_path, monkeypatch
):
    def train_step(*overrides):
        overrides = "TRACKERS", "[wandb, mlflow]", *overrides
        return run_protocol_step(
            "demo/step0.yaml", make_overrides(tmp_path, *overrides), resume=True
        )

    def get_mlflow_run():
        name_filter = f"run_name = '{tmp_path / 'step0'}'"
        (mlflow_run,) = mlflow.search_runs(filter_string=name_filter, output_format="list")
        return mlflow_run

    def raise_signal(trainer):
        run_iteration(trainer)
        signal.raise_signal(signal.SIGUSR1)

    exit_codes, finish, run_iteration = [], wandb.Run.finish, Trainer.run_step

    def record_exit_code(run, exit_code):
        exit_codes.append(exit_code)
        finish(run, exit_code)

    monkeypatch.setattr(wandb.Run, "finish", record_exit_code)
    for replacement, error, status in (
        (raise_signal, SystemExit, "KILLED"),
        (Mock(side_effect=MemoryError), MemoryError, "FAILED"),
    ):
        with monkeypatch.context() as patch, pytest.raises(error):
            patch.setattr(Trainer, "run_step", replacement)
            train_step()
        assert get_mlflow_run().info.status == status
    run = train_step("SOLVER.CHECKPOINT_PERIOD", 7)  # a parameter that MLflow has recorded

    mlflow_run = get_mlflow_run()
    assert mlflow_run.info.status == "FINISHED"
    assert mlflow_run.data.metrics["pq/all"] == run.load_step_result(0)["pq"]["all"]
    losses = mlflow.MlflowClient().get_metric_history(mlflow_run.info.run_id, "total_loss")
    assert [loss.step for loss in losses] == [0, 3] and losses[-1].value > 0
    wandb_paths = list(tmp_path.glob("step0/wandb/offline-run-*/*.wandb"))
    assert len({path.name for path in wandb_paths}) == 1 and exit_codes == [1, 1, 0, 0]
    records = b"".join(path.read_bytes() for path in wandb_paths)
    assert b"total_loss" in records and b"pq/all" in records


def test_new_training_and_an_unknown_or_deleted_id_start_new_runs(tmp_path):
    def get_run_id(resume):
        with open_trackers(get_config({"TRACKERS": ["mlflow"]}), tmp_path, resume) as (tracker,):
            return tracker.run_id

    (tmp_path / ".mlflow-run-id").write_text("0" * 32)
    run_ids = ["0" * 32, get_run_id(True), get_run_id(False)]
    assert get_run_id(True) == run_ids[-1]
    mlflow.delete_run(run_ids[-1])
    assert len({*run_ids, get_run_id(True)}) == 4


def test_later_scores_replace_earlier_ones(tmp_path):
    cfg = get_config({"TRACKERS": ["wandb", "mlflow"]})
    with open_trackers(cfg, tmp_path, resume=False) as (wandb_writer, mlflow_writer):
        for writer in (wandb_writer, mlflow_writer):
            writer.log_metrics({"pq/all": 40.0}, 9)
            writer.write_scores({"pq": {"all": 31.5, "new": None}, "miou": {"all": 50.0}}, 10)
        assert wandb_writer.run.summary["pq/all"] == 31.5
    assert mlflow.get_run(mlflow_writer.run_id).data.metrics == {"pq/all": 31.5, "miou/all": 50}


@pytest.mark.parametrize(
    ("name", "variable", "value"),
    [("mlflow", "MLFLOW_TRACKING_URI", "unknown://store"), ("wandb", "WANDB_PROJECT", "a/b")],
)
def test_invalid_tracker_setting_is_named(tmp_path, monkeypatch, name, variable, value):
    monkeypatch.setenv(variable, value)
    wandb.teardown()  # W&B reads the environment once
    cfg = get_config({"TRACKERS": [name]})
    with pytest.raises(InputError, match=value), open_trackers(cfg, tmp_path, resume=False):
        pass
