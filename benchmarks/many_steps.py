"""Time and score inference on VOC images, after one added step and after many.

python benchmarks/many_steps.py COCO_PANOPTIC.json OUTPUT_DIR [--steps 50] [--images 200]

Each step adds to the starter model one thing class of the file that VOC does not have.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np
from retention import write_class_labels

from adapt import Predictor
from adapt.cli import main as run_command
from adapt.data.builtin import load_dataset
from adapt.data.dataset import PanopticDataset, load_panoptic_dataset
from adapt.data.formats.voc import CLASS_NAMES
from adapt.data.labels.category_mapping import remap_categories
from adapt.engine.step_evaluation import StepEvaluator
from adapt.run_directory import RunDirectory
from adapt.utils.image_io import read_image

COCO_SYNONYMS = "airplane", "motorcycle", "couch", "potted plant", "dining table", "tv"
NUM_ROUNDS, NUM_TIMED_IMAGES = 5, 40


def add_classes(dataset: PanopticDataset, num_steps: int, root: Path, overrides: list[str]) -> None:
    """Add the most frequent classes first, each in its own step."""
    segments = dataset.all_segments
    counts = {
        c["name"]: np.sum((segments.category_ids == c["id"]) & ~segments.is_crowd)
        for c in dataset.categories
        if c["isthing"] and c["name"] not in (*CLASS_NAMES, *COCO_SYNONYMS)
    }
    names = [name for name in sorted(counts, key=counts.get, reverse=True) if counts[name]]
    if len(names) < num_steps:
        raise SystemExit(f"{dataset.path} has {len(names)} such classes, not {num_steps}")
    path, run = "voc", RunDirectory(root / "run")
    for step, name in enumerate(names[:num_steps], 1):
        if not run.get_final_checkpoint_path(step).exists():
            write_class_labels(dataset, name, labels_path := root / "labels" / f"{step}.json")
            options = "--data", labels_path, "--images", dataset.image_root, "--out", run.root
            run_command([str(arg) for arg in ("learn", path, *options, *overrides)])
        path = run.get_final_checkpoint_path(step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--images", type=int, default=200, help="of VOC's val split, to score")
    args, overrides = parser.parse_known_args()
    root = args.output_directory
    add_classes(load_panoptic_dataset(args.labels), args.steps, root, overrides)

    first_path, last_path = map(
        RunDirectory(root / "run").get_final_checkpoint_path, (1, args.steps)
    )
    predictors = {
        "1 step": Predictor(first_path),
        f"{args.steps} steps": Predictor(last_path),
    }
    dataset = load_dataset("voc_2012_panoptic_val").select_images(range(args.images))
    images = [read_image(path) for path in dataset.list_image_paths()[:NUM_TIMED_IMAGES]]
    durations = {name: [] for name in predictors}
    for _ in range(NUM_ROUNDS):  # interleaved, so that drift affects all alike
        for name, predictor in predictors.items():
            start = time.perf_counter()
            for image in images:
                predictor(image)
            durations[name].append(1e3 * (time.perf_counter() - start) / len(images))
    for name, predictor in predictors.items():
        labels = remap_categories(dataset, predictor.classes)
        results = StepEvaluator(predictor.cfg, labels, root / "val")(predictor.model)
        duration = statistics.median(durations[name])
        print(
            f"{name}: {duration:.0f} ms an image, {results['pq']['base']:.2f} PQ on VOC's classes"
        )


if __name__ == "__main__":
    main()
