"""Time data loading, PQ evaluation, data set conversion, whole commands and ONNX graphs.

python benchmarks/interfaces.py COCO_DIR CHECKPOINT
python benchmarks/interfaces.py --onnx CHECKPOINT DATASET IMAGE_COUNT

COCO_DIR is COCO panoptic, or a subset, in the standard layout. DATASET is a data set's name or a
panoptic JSON file, with the checkpoint's category ids. Requires the `dev` extra.
"""

import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from hotcoco.panoptic import pq_compute
from onnxscript import ir
from PIL import Image

from adapt import Predictor
from adapt.config import load_config
from adapt.data.ade20k import prepare_ade20k
from adapt.data.augmentation import TrainAugmentation
from adapt.data.builtin import load_dataset
from adapt.data.dataset import PanopticDataset, load_panoptic_dataset
from adapt.data.dataset_mapper import SampleKey, TrainMapper
from adapt.data.segments import SegmentTable
from adapt.data.step_dataset import StepDataset
from adapt.evaluation.file_evaluation import evaluate_panoptic_files
from adapt.evaluation.pq import PQStat, compute_image_pq
from adapt.inference.onnx_graph import build_onnx_model
from adapt.inference.onnx_quantization import quantize_model
from adapt.inference.onnx_verification import (
    SegmentMap,
    compute_agreement,
    run_predictor,
    run_session,
)
from adapt.protocol import split_classes_by_step
from adapt.utils.allocator import configure_malloc
from adapt.utils.image_io import RGBImage

NUM_COCO_TRAIN_IMAGES = 118_287


def print_timings(
    label: str,
    workloads: Mapping[str, Callable[[], object]],
    num_items: int = 1,
    num_rounds: int = 5,
) -> None:
    """Run `workloads` in round-robin order, and print each one's median milliseconds per item."""
    durations: dict[str, list[float]] = {name: [] for name in workloads}
    for name in [*workloads] * num_rounds:
        start = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            workloads[name]()
        durations[name].append(1e3 * (time.perf_counter() - start) / num_items)
    medians = (f"{name} {statistics.median(values):.1f} ms" for name, values in durations.items())
    print(f"{label}:", ", ".join(medians))


def benchmark_mapper(dataset: PanopticDataset) -> None:
    step_dataset = StepDataset(dataset, [dataset.categories])
    image_indices = step_dataset.image_indices

    def build_epoch_workload(config_name: str) -> Callable[[], object]:
        augmentation = TrainAugmentation(load_config(f"{config_name}/base.yaml"))
        mapper = TrainMapper(step_dataset, augmentation, (0,))
        return lambda: sum(len(mapper[SampleKey(index, 0)]) for index in image_indices)

    workloads = {name: build_epoch_workload(name) for name in ("ade20k", "coco")}
    print_timings("mapper, per image", workloads, len(image_indices))


def write_repeated_dataset(dataset: PanopticDataset, num_images: int, output_path: Path) -> Path:
    """Write an annotation file that cycles through `dataset`, and return `output_path`."""
    contents = json.loads(dataset.path.read_bytes())
    images = {image["id"]: image for image in contents["images"]}
    annotations = list(islice(cycle(contents["annotations"]), num_images))
    contents["images"] = [images[a["image_id"]] | {"id": i} for i, a in enumerate(annotations)]
    contents["annotations"] = [a | {"image_id": i} for i, a in enumerate(annotations)]
    output_path.write_text(json.dumps(contents))
    output_path.with_suffix("").symlink_to(dataset.panoptic_root.resolve())
    return output_path


def benchmark_evaluation(dataset: PanopticDataset, directory: Path) -> None:
    num_images = 1000
    path = write_repeated_dataset(dataset, num_images, directory / "scored.json")
    workloads = {
        "adapt": lambda: evaluate_panoptic_files(path, path),
        "hotcoco": lambda: pq_compute(str(path), str(path)),
    }
    print_timings("score, per image", workloads, num_images, num_rounds=3)


def benchmark_annotation_loading(dataset: PanopticDataset, directory: Path) -> None:
    path = write_repeated_dataset(dataset, NUM_COCO_TRAIN_IMAGES, directory / "large.json")
    steps = split_classes_by_step(dataset.categories, "coco", 83, 10)
    workloads = {
        "load and split": lambda: StepDataset(
            load_panoptic_dataset(path), steps[:2], disjoint=True
        ),
        "json.loads only": lambda: json.loads(path.read_bytes()),
    }
    print_timings(f"annotations of {NUM_COCO_TRAIN_IMAGES} images", workloads, num_rounds=3)


def benchmark_ade20k_preparation(dataset: PanopticDataset, directory: Path) -> None:
    """Write `dataset` in ADE20K's raw format, and time its conversion to COCO panoptic."""
    for index in range(len(dataset)):
        image, id_map = dataset.read_sample(index)
        labels = np.unique(id_map, return_inverse=True)[1].reshape(id_map.shape).astype(np.uint8)
        thing_labels = labels * (labels % 2)
        arrays = {
            "images": image,
            "annotations": labels,
            "annotations_instance": np.dstack([thing_labels] * 3),
        }
        for name, array in arrays.items():
            path = directory / name / ("training", "validation")[index % 2] / str(index)
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(array).save(path.with_suffix(".jpg" if name == "images" else ".png"))
    workloads = {"adapt": lambda: prepare_ade20k(directory)}
    print_timings("ADE20K preparation, per image", workloads, len(dataset))


def measure_command(label: str, *args: object) -> None:
    """Print the wall time and peak resident memory of `adapt` with `args`."""
    # A child process inherits its parent's peak RSS, so start it from a small wrapper process.
    wrapper_script = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=-3);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    command = [sys.executable, "-c", wrapper_script, sys.executable, "-m", "adapt", *map(str, args)]
    peak_kb = int(subprocess.check_output(command, env=os.environ))
    print(f"{label}: {time.perf_counter() - start:.2f} s, {peak_kb / 1e6:.2f} GB")


def benchmark_commands(dataset: PanopticDataset, checkpoint_path: str, directory: Path) -> None:
    measure_command("adapt --help", "--help")
    image_path = directory / "image.jpg"
    for width, height in ((192, 192), (640, 480), (2000, 1500), (5472, 3648)):
        Image.fromarray(dataset.read_sample(0)[0]).resize((width, height)).save(image_path)
        label = f"adapt predict, {width} x {height}"
        measure_command(label, "predict", checkpoint_path, image_path, "--out", directory)


def build_segmenters(checkpoint_path: str) -> dict[str, Callable[[RGBImage], SegmentMap]]:
    """Return `Predictor` in fp32 and in bf16, and its two graphs, each on one thread."""
    torch.set_num_threads(1)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    fp32_predictor, bf16_predictor = (
        Predictor(checkpoint_path, {"MODEL.DEVICE": "cpu", "TEST.AMP.ENABLED": uses_bf16})
        for uses_bf16 in (False, True)
    )
    segmenters = {
        "Predictor, fp32": partial(run_predictor, fp32_predictor),
        "Predictor, bf16": partial(run_predictor, bf16_predictor),
    }
    model = build_onnx_model(fp32_predictor, tile_size=0)
    for precision in ("fp32", "int8"):
        if precision == "fp32" or quantize_model(model):
            session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
            segmenters[f"ONNX, {precision}"] = partial(run_session, session)
    return segmenters


def benchmark_onnx(checkpoint_path: str, dataset_name: str, image_count: int) -> None:
    """Print the median CPU time, PQ and agreement of segmenters that take turns on each image."""
    dataset, segmenters = load_dataset(dataset_name), build_segmenters(checkpoint_path)
    durations: dict[str, list[float]] = {name: [] for name in segmenters}
    results: dict[str, list[SegmentMap]] = {name: [] for name in segmenters}
    totals = dict.fromkeys(segmenters, PQStat.create_empty(dataset.categories))
    for index in np.linspace(0, len(dataset) - 1, image_count).astype(int):
        image, true_ids = dataset.read_sample(index)
        for name, segment_image in segmenters.items():
            start = time.process_time()
            result = segment_image(image)
            durations[name].append(1e3 * (time.process_time() - start))
            results[name].append(result)
            ids = np.arange(1, len(result.category_ids) + 1)
            segments = SegmentTable.from_predictions(ids, result.category_ids)
            totals[name] += compute_image_pq(dataset, index, true_ids, result.ids, segments, name)
    reference = next(iter(segmenters))
    for name in segmenters:
        duration = statistics.median(durations[name])
        speedup = statistics.median(durations[reference]) / duration
        pq = 100 * totals[name].compute_average(dataset.categories)["pq"]
        agreement = compute_agreement(zip(results[name], results[reference], strict=True))
        print(f"{name}: {duration:.1f} ms, {speedup:.2f}x, PQ {pq:.2f}, agrees on {agreement}")


def main() -> None:
    configure_malloc()
    if sys.argv[1] == "--onnx":
        benchmark_onnx(sys.argv[2], sys.argv[3], int(sys.argv[4]))
        return
    dataset = load_panoptic_dataset(Path(sys.argv[1]) / "annotations" / "panoptic_val2017.json")
    dataset = dataset.select_images(range(100))
    benchmark_mapper(dataset)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        benchmark_evaluation(dataset, directory)
        benchmark_annotation_loading(dataset, directory)
        benchmark_ade20k_preparation(dataset, directory)
        benchmark_commands(dataset, sys.argv[2], directory)


if __name__ == "__main__":
    main()
