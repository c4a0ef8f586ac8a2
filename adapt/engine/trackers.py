"""Writers that send a step's metrics to Weights & Biases or MLflow."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage

from adapt.config import select_config_values
from adapt.errors import InputError
from adapt.evaluation.class_groups import METRIC_NAMES
from adapt.utils.file_io import open_atomic, read_text

SMOOTHING_WINDOW = 20  # iterations, as in the other writers
STOP_EXCEPTIONS = SystemExit, KeyboardInterrupt  # a signal stopped the step, which can resume


class TrackerWriter(EventWriter):
    """A tracker's run, as a context manager that ends the run with the block's outcome.

    The constructor resumes the run `run_id`, or starts a run if that is None or does not exist.
    """

    run_id: str
    last_iteration = -1

    @abstractmethod
    def __init__(
        self, step_directory: Path, config: dict[str, Any], run_id: str | None
    ) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self.end_run(error)

    def write(self) -> None:
        """Send each scalar once, at the iteration in which it was recorded."""
        scalars = get_event_storage().latest_with_smoothing_hint(SMOOTHING_WINDOW)
        for iteration in sorted({i for _, i in scalars.values() if i > self.last_iteration}):
            values = {key: float(value) for key, (value, i) in scalars.items() if i == iteration}
            self.log_metrics(values, iteration)
            self.last_iteration = iteration

    def write_scores(self, results: Mapping[str, Any], iteration: int) -> None:
        """Send the means of an evaluator's `results` as the run's final values, such as pq/all."""
        scores = {
            f"{metric}/{group}": score
            for metric in METRIC_NAMES
            for group, score in results.get(metric, {}).items()
            if score is not None
        }
        self.log_summary(scores, iteration)

    def log_summary(self, values: dict[str, float], iteration: int) -> None:
        self.log_metrics(values, iteration)

    @abstractmethod
    def log_metrics(self, values: dict[str, float], iteration: int) -> None: ...

    @abstractmethod
    def end_run(self, error: BaseException | None) -> None: ...


class WandbWriter(TrackerWriter):
    """A W&B run. The WANDB_* environment variables select the project and the mode."""

    def __init__(self, step_directory: Path, config: dict[str, Any], run_id: str | None) -> None:
        import wandb

        try:
            self.run = wandb.init(
                id=run_id or uuid4().hex,
                resume="allow",
                name=str(step_directory),
                group=str(step_directory.parent),
                dir=step_directory,
                config=config,
            )
        except wandb.Error as error:
            raise InputError(f"TRACKERS: cannot start a W&B run: {error}") from None
        self.run_id = self.run.id

    def log_metrics(self, values: dict[str, float], iteration: int) -> None:
        self.run.log(values, step=iteration, commit=True)

    def log_summary(self, values: dict[str, float], iteration: int) -> None:
        self.run.summary.update(values)  # the history would drop a second evaluation's scores

    def end_run(self, error: BaseException | None) -> None:
        if isinstance(error, STOP_EXCEPTIONS):
            self.run.mark_preempting()
        self.run.finish(exit_code=int(error is not None))


class MLflowWriter(TrackerWriter):
    """An MLflow run. The MLFLOW_* environment variables select the server and the experiment."""

    def __init__(self, step_directory: Path, config: dict[str, Any], run_id: str | None) -> None:
        import mlflow

        self.mlflow = mlflow
        try:
            run_id = run_id if run_id and self._is_resumable(run_id) else None
            run = mlflow.start_run(run_id, run_name=str(step_directory))
            # A parameter cannot change, but a resumed run may have other runtime keys.
            mlflow.log_params({k: v for k, v in config.items() if k not in run.data.params})
        except mlflow.MlflowException as error:
            raise InputError(f"TRACKERS: cannot start an MLflow run: {error.message}") from None
        self.run_id = run.info.run_id

    def _is_resumable(self, run_id: str) -> bool:
        try:
            return bool(self.mlflow.get_run(run_id).info.lifecycle_stage == "active")
        except self.mlflow.MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return False
            raise

    def log_metrics(self, values: dict[str, float], iteration: int) -> None:
        # In the background, so that a slow or absent server does not stop the training.
        self.mlflow.log_metrics(values, step=iteration, synchronous=False)

    def end_run(self, error: BaseException | None) -> None:
        self.mlflow.flush_async_logging()
        status = "KILLED" if isinstance(error, STOP_EXCEPTIONS) else "FAILED"
        self.mlflow.end_run("FINISHED" if error is None else status)


@contextmanager
def open_trackers(
    cfg: CfgNode, step_directory: Path, resume: bool
) -> Iterator[list[TrackerWriter]]:
    """Yield a writer for each name in TRACKERS on the main process, and none on the others.

    With `resume`, each continues the run whose id is stored in `step_directory`, if there is one.
    """
    writer_classes: dict[str, type[TrackerWriter]] = {"wandb": WandbWriter, "mlflow": MLflowWriter}
    config = {k: v for k, v in select_config_values(cfg).items() if k != "MODEL.CLASSES"}
    with ExitStack() as stack:
        writers = []
        for name in dict.fromkeys(cfg.TRACKERS if comm.is_main_process() else ()):
            id_path = step_directory / f".{name}-run-id"
            run_id = read_text(id_path) if resume and id_path.exists() else None
            writers.append(
                stack.enter_context(writer_classes[name](step_directory, config, run_id))
            )
            with open_atomic(id_path) as stream:
                stream.write(writers[-1].run_id.encode())
        yield writers
