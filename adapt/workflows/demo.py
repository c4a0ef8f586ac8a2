"""`adapt demo`: train ADAPT and fine-tuning from one base model on a synthetic dataset."""

import logging
from collections.abc import Sequence
from pathlib import Path

from adapt.config import BUILTIN_CONFIG_DIRECTORY
from adapt.data.synthetic import plan_synthetic_dataset, write_synthetic_dataset
from adapt.run_directory import RunDirectory
from adapt.utils.output_files import OutputSet
from adapt.workflows.protocol_runner import run_protocol

logger = logging.getLogger(__name__)
IMAGE_SIZE, NUM_TRAIN_IMAGES, NUM_VAL_IMAGES = 96, 1000, 100
METHODS = "adapt", "finetune"


def plan_demo_outputs(output_directory: Path, figure_path: Path) -> OutputSet:
    """Check every path that the demo writes, and return its dataset files and figure."""
    for method in METHODS:
        RunDirectory(output_directory / method).check_owner("train")
    paths = [figure_path]
    for split, image_count in {"train": NUM_TRAIN_IMAGES, "val": NUM_VAL_IMAGES}.items():
        writer, image_paths = plan_synthetic_dataset(
            output_directory / "scenes", split, image_count
        )
        paths += [*writer.list_paths(path.stem for path in image_paths), *image_paths]
    return OutputSet(output_directory, "demo", paths)


def run_demo(output_directory: Path, overrides: Sequence[str] = ()) -> list[RunDirectory]:
    """Generate the datasets, train each of `METHODS`, and return the runs in that order."""
    dataset_root = output_directory / "scenes"
    train_path = write_synthetic_dataset(
        dataset_root, "train", NUM_TRAIN_IMAGES, IMAGE_SIZE, seed=0
    )
    val_path = write_synthetic_dataset(dataset_root, "val", NUM_VAL_IMAGES, IMAGE_SIZE, seed=1)
    runs: list[RunDirectory] = []
    for method in METHODS:
        logger.info("Method: %s", method)
        method_overrides = [
            *overrides,
            *("DATASETS.TRAIN", str(train_path)),
            *("DATASETS.TEST", str(val_path)),
            *("OUTPUT_DIR", str(output_directory / method)),
            *("CONT.METHOD", method),
        ]
        base_path = runs[0].get_final_checkpoint_path(0) if runs else None
        runs.append(run_protocol(BUILTIN_CONFIG_DIRECTORY / "demo", method_overrides, base_path))
    return runs
