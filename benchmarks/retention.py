"""Add VOC classes one at a time with `adapt learn`, and evaluate each step on VOC's val split.

python benchmarks/retention.py BASE_CHECKPOINT OUTPUT_DIR [--order NAME ...] [KEY VALUE ...]

Each step trains on the images that contain its class, with annotations for that class only.
"""

import argparse
from pathlib import Path

import numpy as np
from tabulate import tabulate

from adapt.checkpoint.serialization import load_checkpoint, save_checkpoint
from adapt.cli import main as run_command
from adapt.data.builtin import load_dataset
from adapt.data.dataset import PanopticDataset
from adapt.data.formats.panoptic_writer import PanopticWriter
from adapt.data.formats.voc import CLASS_NAMES
from adapt.engine.build import load_model
from adapt.engine.step_evaluation import StepEvaluator
from adapt.run_directory import RunDirectory


def write_class_labels(dataset: PanopticDataset, class_name: str, path: Path) -> None:
    """Write the segments of `class_name` in `dataset` to `path`, in COCO panoptic format."""
    category = next(c for c in dataset.categories if c["name"] == class_name)
    writer, entries = PanopticWriter(path, [category]), []
    is_in_class = dataset.all_segments.category_ids == category["id"]
    for index in np.unique(dataset.segment_image_indices[is_in_class]):
        segments, id_map = dataset.get_segments(index), dataset.read_id_map(index)
        ids = segments.ids[segments.category_ids == category["id"]].tolist()
        segments_info = [{"id": segment_id, "category_id": category["id"]} for segment_id in ids]
        stem, name = str(dataset.image_ids[index]), str(dataset.image_names[index])
        entries.append(
            writer.write_png(stem, name, stem, id_map * np.isin(id_map, ids), segments_info)
        )
    writer.write_json(entries)


def evaluate_checkpoint(path: Path, output_directory: Path) -> dict[str, float]:
    """Return PQ on the base classes, on the new ones, and on each new class."""
    checkpoint = load_checkpoint(path)
    evaluator = StepEvaluator(
        checkpoint.cfg, load_dataset("voc_2012_panoptic_val"), output_directory
    )
    results = evaluator(load_model(checkpoint))
    new_rows = results["per_class"][len(checkpoint.cfg.MODEL.CLASSES[0]) :]
    return results["pq"] | {row["name"]: row["pq"] for row in new_rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--order", nargs=5, choices=CLASS_NAMES[16:], default=CLASS_NAMES[16:])
    parser.add_argument(
        "--no-statistics", action="store_true", help="drop `statistics.*`, as in a converted model"
    )
    args, overrides = parser.parse_known_args()
    root, path, train_set = (
        args.output_directory,
        args.checkpoint,
        load_dataset("voc_2012_panoptic_train"),
    )
    if args.no_statistics:
        checkpoint, path = load_checkpoint(path), root / "base.pth"
        weights = {k: t for k, t in checkpoint.weights.items() if not k.startswith("statistics.")}
        save_checkpoint(path, checkpoint.cfg, weights, checkpoint.sources)

    rows = [{"added": "", **evaluate_checkpoint(path, root / "val")}]
    for step, name in enumerate(args.order, 1):
        labels_path = root / "labels" / f"{name}.json"
        write_class_labels(train_set, name, labels_path)
        options = "--data", labels_path, "--images", train_set.image_root, "--out", root / "run"
        run_command([str(arg) for arg in ("learn", path, *options, *overrides)])
        path = RunDirectory(root / "run").get_final_checkpoint_path(step)
        rows.append({"added": name, **evaluate_checkpoint(path, root / "val")})
    print(tabulate(rows, "keys", floatfmt=".1f"))


if __name__ == "__main__":
    main()
