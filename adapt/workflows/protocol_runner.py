"""Run one step from its config file, or all steps from a protocol directory."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm

from adapt.categories import Category
from adapt.checkpoint.compatibility import (
    check_classes_match,
    check_config_matches,
    check_previous_checkpoint,
    get_training_config,
)
from adapt.checkpoint.serialization import Checkpoint, load_checkpoint, save_checkpoint
from adapt.checkpoint.starter import is_starter_model
from adapt.config import (
    load_config,
    replace_config_values,
    resolve_config_path,
    select_config_values,
)
from adapt.data.builtin import load_dataset, select_step_classes
from adapt.data.dataset import PanopticDataset
from adapt.data.labels.report import LabelReport
from adapt.data.labels.validation import validate_labels, validate_targets
from adapt.data.step_dataset import StepDataset
from adapt.engine.initialization import StepInputs
from adapt.engine.planning import plan_step
from adapt.engine.step_evaluation import StepEvaluator
from adapt.engine.step_training import train_continual_step
from adapt.errors import InputError
from adapt.evaluation.evaluator import ContinualEvaluator
from adapt.run_directory import RunDirectory
from adapt.steps import apply_run_configs, read_steps
from adapt.utils.file_io import open_atomic, read_bytes
from adapt.workflows.run_context import lock_run_directory, log_to_step_file

logger = logging.getLogger(__name__)


def run_protocol_step(
    config_path: str | Path,
    overrides: Sequence[str] = (),
    resume: bool = False,
    eval_only: bool = False,
) -> RunDirectory:
    """Train and evaluate the step that a config file describes."""
    cfg = load_config(config_path, overrides)
    run = RunDirectory(Path(cfg.OUTPUT_DIR))
    with lock_run_directory(run):
        if eval_only:
            # An earlier step's head predicts under that step's config, if the protocol has one.
            directory = resolve_config_path(config_path).parent
            paths = (directory / f"step{step}.yaml" for step in range(cfg.CONT.TASK))
            configs = [load_config(path, overrides) if path.is_file() else cfg for path in paths]
            _evaluate_step([*configs, cfg], run, Path(config_path))
        else:
            _train_step([cfg], run, Path(config_path), resume)
    return run


def run_protocol(
    protocol: str | Path,
    overrides: Sequence[str] = (),
    base_path: Path | None = None,
    rescore_directory: Path | None = None,
) -> RunDirectory:
    """Run the unfinished steps of `protocol`, a built-in name or a directory of step configs.

    `base_path` is a checkpoint to import as step 0. `rescore_directory` is a finished run whose
    checkpoints are imported and evaluated for all steps.
    """
    configs = load_protocol(protocol, overrides)
    for cfg in configs.values():  # validate the data of all steps before step 0 trains
        step_dataset, classes_by_step = build_step_dataset(cfg)
        dataset = step_dataset.dataset
        dataset.get_file_sizes(step_dataset.image_indices)  # raises if a file is missing
        validate_targets(dataset, classes_by_step[-1], LabelReport(dataset.path))
    ContinualEvaluator(load_val_dataset(cfg), classes_by_step)  # raises if a class is missing
    if unused_count := len(dataset.categories) - sum(map(len, classes_by_step)):
        logger.warning("The last step of %s leaves %d classes unlearned", protocol, unused_count)
    run = RunDirectory(Path(cfg.OUTPUT_DIR))
    with lock_run_directory(run):
        for step, config_path in enumerate(configs):
            step_configs = [*configs.values()][: step + 1]
            if rescore_directory:
                source_run = RunDirectory(rescore_directory)
                checkpoint = _load_step_checkpoint(source_run, step, "", config_path)
                _import_checkpoint(step_configs, run, checkpoint)
            elif base_path and not step:
                _import_checkpoint(step_configs, run, load_checkpoint(base_path))
            else:
                _train_step(step_configs, run, config_path, resume=True)
    return run


def load_protocol(protocol: str | Path, overrides: Sequence[str] = ()) -> dict[Path, CfgNode]:
    """Return the config of each step, keyed by file path, in step order."""
    configs = {
        config_path: load_config(config_path, overrides)
        for config_path in list_step_configs(resolve_config_path(protocol))
    }
    output_directory = Path(next(iter(configs.values())).OUTPUT_DIR)
    for step, (config_path, cfg) in enumerate(configs.items()):
        if (cfg.CONT.TASK, Path(cfg.OUTPUT_DIR)) != (step, output_directory):
            raise InputError(
                f"{config_path} must have CONT.TASK {step} and the OUTPUT_DIR of step 0 "
                f"({output_directory}), got {cfg.CONT.TASK} and {cfg.OUTPUT_DIR}"
            )
        if step:  # a MODEL.WEIGHTS override applies only to step 0
            configs[config_path] = replace_config_values(cfg, {"MODEL.WEIGHTS": ""})
    return configs


def list_step_configs(protocol_directory: Path) -> list[Path]:
    """Return the paths of step0.yaml to stepN.yaml, which must be numbered consecutively."""
    names = [path.name for path in protocol_directory.glob("step*.yaml")]
    step_count = sum(bool(re.fullmatch(r"step\d+\.yaml", name)) for name in names)
    config_paths = [protocol_directory / f"step{step}.yaml" for step in range(max(step_count, 1))]
    for config_path in config_paths:
        if not config_path.is_file():
            raise InputError(
                f"{protocol_directory} is not a protocol directory: it has no {config_path.name}"
            )
    return config_paths


def build_step_dataset(cfg: CfgNode) -> tuple[StepDataset, list[list[Category]]]:
    """Return the training dataset of step CONT.TASK, and the classes of each step up to it."""
    dataset = load_dataset(cfg.DATASETS.TRAIN[0], cfg.DATASETS.TRAIN_IMAGES)
    classes_by_step = select_step_classes(cfg, dataset.categories, dataset.path)
    is_disjoint = cfg.CONT.MODE == "disjoint"
    return StepDataset(dataset, classes_by_step, is_disjoint), classes_by_step


def load_val_dataset(cfg: CfgNode) -> PanopticDataset:
    return load_dataset(cfg.DATASETS.TEST[0], cfg.DATASETS.TEST_IMAGES)


def _train_step(
    configs: Sequence[CfgNode], run: RunDirectory, config_path: Path, resume: bool
) -> None:
    """Train and evaluate the last of `configs`.

    Any others are those of the earlier steps, whose heads then take their inference keys.
    """
    cfg, step = configs[-1], configs[-1].CONT.TASK
    initial_checkpoint = None
    if step:
        if cfg.MODEL.WEIGHTS:
            raise InputError(
                f"step {step} starts from CONT.WEIGHTS or OUTPUT_DIR, not MODEL.WEIGHTS"
            )
        initial_checkpoint = _load_step_checkpoint(run, step - 1, cfg.CONT.WEIGHTS, config_path)
    elif cfg.MODEL.WEIGHTS:
        initial_checkpoint = load_checkpoint(cfg.MODEL.WEIGHTS)
    step_dataset, classes_by_step = build_step_dataset(cfg)
    if initial_checkpoint:
        check_previous_checkpoint(initial_checkpoint, cfg, classes_by_step[: max(step, 1)])
    previous_steps = read_steps(initial_checkpoint.cfg)[:step] if initial_checkpoint else []
    cfg = plan_step(cfg, previous_steps, step_dataset)
    if len(configs) > 1:
        cfg = apply_run_configs(cfg, configs)
    evaluator = StepEvaluator(cfg, load_val_dataset(cfg), run.get_inference_directory(step))
    with log_to_step_file(run, step):
        _validate_step_labels(step_dataset, classes_by_step[-1])
        inputs = StepInputs(step_dataset, initial_checkpoint)
        checkpoint = train_continual_step(cfg, run, inputs, evaluator, resume)
        evaluator.evaluate_and_save(checkpoint, run, reuse_result=True)


def _validate_step_labels(step_dataset: StepDataset, classes: Sequence[Category]) -> None:
    report = LabelReport(step_dataset.dataset.path)
    validate_labels(step_dataset.dataset, classes, report)
    # The protocol fixes the class split, so a class without annotations keeps its output.
    step_subset = step_dataset.dataset.select_images(step_dataset.image_indices)
    trained_ids = set(step_subset.all_segments.category_ids.tolist())
    for category in classes:
        if category["id"] not in trained_ids:
            report.add_note("classes without an annotation in this step's images", category["name"])
    report.log_notes()


def _evaluate_step(configs: Sequence[CfgNode], run: RunDirectory, config_path: Path) -> None:
    cfg, step = configs[-1], len(configs) - 1
    checkpoint = _load_step_checkpoint(run, step, cfg.MODEL.WEIGHTS, config_path)
    dataset = load_val_dataset(cfg)
    classes_by_step = select_step_classes(cfg, dataset.categories, dataset.path)
    check_classes_match(checkpoint, classes_by_step, f"it is not the model of step {step}")
    _check_same_checkpoint(run.get_final_checkpoint_path(step), checkpoint)
    _score_checkpoint(configs, run, checkpoint, dataset, reuse_result=False)


def _import_checkpoint(
    configs: Sequence[CfgNode], run: RunDirectory, checkpoint: Checkpoint
) -> None:
    """Copy `checkpoint` into `run` as the final checkpoint of the last step, and evaluate it."""
    cfg, step = configs[-1], len(configs) - 1
    check_previous_checkpoint(checkpoint, cfg, build_step_dataset(cfg)[1])
    if step:
        check_config_matches(
            checkpoint, get_training_config(cfg), "only inference keys can differ with --rescore"
        )
    final_path = run.get_final_checkpoint_path(step)
    _check_same_checkpoint(final_path, checkpoint)
    comm.synchronize()
    if comm.is_main_process() and not final_path.exists():
        run.delete_results_from(step)
        if is_starter_model(checkpoint.path):  # that file lacks the backbone
            save_checkpoint(final_path, checkpoint.cfg, checkpoint.weights, checkpoint.sources)
        else:
            with open_atomic(final_path) as stream:
                stream.write(read_bytes(checkpoint.path))
    with log_to_step_file(run, step):
        logger.info("Step %d: imported %s", step, checkpoint.path)
    _score_checkpoint(configs, run, checkpoint, load_val_dataset(cfg), reuse_result=True)


def _score_checkpoint(
    configs: Sequence[CfgNode],
    run: RunDirectory,
    checkpoint: Checkpoint,
    dataset: PanopticDataset,
    reuse_result: bool,
) -> None:
    """Evaluate a checkpoint that this run need not have trained."""
    step = len(configs) - 1
    run_values = select_config_values(configs[-1], ["CONT.METHOD", "CONT.CACHE."])
    cfg = replace_config_values(apply_run_configs(checkpoint.cfg, configs), run_values)
    with log_to_step_file(run, step):
        evaluator = StepEvaluator(cfg, dataset, run.get_inference_directory(step))
        evaluator.evaluate_and_save(checkpoint, run, reuse_result)


def _check_same_checkpoint(final_path: Path, checkpoint: Checkpoint) -> None:
    """Raise `InputError` if `final_path` exists and has other weights than `checkpoint`."""
    if (
        final_path != checkpoint.path
        and final_path.exists()
        and load_checkpoint(final_path).digest != checkpoint.digest
    ):
        raise InputError(
            f"weight digest of {final_path} differs from that of {checkpoint.path}; "
            "set a different OUTPUT_DIR"
        )


def _load_step_checkpoint(
    run: RunDirectory, step: int, override_path: str, config_path: Path
) -> Checkpoint:
    """Load `override_path` or, if it is empty, the final checkpoint of `step` in `run`."""
    final_path = run.get_final_checkpoint_path(step)
    if not override_path and not final_path.exists():
        raise InputError(
            f"{final_path} is missing. Create it with: adapt train --config-file "
            f"{config_path.with_name(f'step{step}.yaml')} --resume OUTPUT_DIR {run.root}"
        )
    return load_checkpoint(override_path or final_path)
