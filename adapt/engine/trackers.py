"""Writers that send a step's metrics to Weights & Biases or MLflow."""

from abc import abstractmethod
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.utils.events import EventWriter, get_event_storage

from adapt.config import select_config_values

SMOOTHING_WINDOW = 20  # iterations, as in the other writers


class TrackerWriter(EventWriter):
    """Sends each scalar once, at the iteration in which it was recorded."""

    last_iteration = -1

    def write(self) -> None:
        scalars = get_event_storage().latest_with_smoothing_hint(SMOOTHING_WINDOW)
        for iteration in sorted({i for _, i in scalars.values() if i > self.last_iteration}):
            values = {key: float(value) for key, (value, i) in scalars.items() if i == iteration}
            self.log_metrics(values, iteration)
            self.last_iteration = iteration

    @abstractmethod
    def log_metrics(self, values: dict[str, float], iteration: int) -> None: ...


class WandbWriter(TrackerWriter):
    """Starts one W&B run. The WANDB_* environment variables select the project and the mode."""

    def __init__(self, step_directory: Path, config: dict[str, Any]) -> None:
        import wandb

        name, group = str(step_directory), str(step_directory.parent)
        self.run = wandb.init(name=name, group=group, dir=step_directory, config=config)

    def log_metrics(self, values: dict[str, float], iteration: int) -> None:
        self.run.log(values, step=iteration)

    def close(self) -> None:
        self.run.finish()


class MLflowWriter(TrackerWriter):
    """Starts one MLflow run. The MLFLOW_* environment variables select the server."""

    def __init__(self, step_directory: Path, config: dict[str, Any]) -> None:
        import mlflow

        self.mlflow = mlflow
        mlflow.start_run(run_name=str(step_directory))
        mlflow.log_params(config)

    def log_metrics(self, values: dict[str, float], iteration: int) -> None:
        self.mlflow.log_metrics(values, step=iteration)

    def close(self) -> None:
        self.mlflow.end_run()


def build_trackers(cfg: CfgNode, step_directory: Path) -> list[TrackerWriter]:
    """Return a writer for each name in TRACKERS."""
    config = {k: v for k, v in select_config_values(cfg).items() if k != "MODEL.CLASSES"}
    writer_classes = {"wandb": WandbWriter, "mlflow": MLflowWriter}
    return [writer_classes[name](step_directory, config) for name in cfg.TRACKERS]
