"""Measure time and memory at 1x and 10x the size of ADE20K.

python benchmarks/scale.py DATA.json

DATA.json is any COCO panoptic file in COCO's layout; its images are repeated. Linux only.
"""

import multiprocessing
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch
from interfaces import write_repeated_dataset

from adapt.data.augmentation import TrainAugmentation
from adapt.data.build import MappedDataLoader, sample_train_batches
from adapt.data.dataset import PanopticDataset, load_panoptic_dataset
from adapt.data.dataset_mapper import TrainMapper
from adapt.data.fingerprints import Fingerprint
from adapt.data.step_dataset import StepDataset
from adapt.evaluation.evaluator import PanopticEvaluator
from adapt.utils.image_io import read_id_map

NUM_TRAIN_IMAGES, NUM_VAL_IMAGES = 20_210, 2_000


def get_private_memory_mb(pid: int | str = "self") -> float:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_Dirty")) / 1e3


def benchmark_loading(annotation_path: Path, source_dataset: PanopticDataset) -> None:
    """Print the data set's load time and the largest private memory of a data loader worker."""
    start = time.perf_counter()
    dataset = load_panoptic_dataset(annotation_path, source_dataset.image_root)
    step_dataset = StepDataset(dataset, [dataset.categories])
    Fingerprint(dataset, step_dataset.image_indices).compute_digests()
    seconds = time.perf_counter() - start
    mapper = TrainMapper(step_dataset, TrainAugmentation(crop_size=192), (0,))
    batch_sampler = sample_train_batches(step_dataset.image_indices, (0,), 16)
    batches = iter(MappedDataLoader(mapper, batch_sampler, 2))
    sum(map(len, islice(batches, 200)))
    workers = multiprocessing.active_children()
    worker_mb = max(get_private_memory_mb(worker.pid or 0) for worker in workers)
    print(
        f"{len(dataset)} training images: loaded in {seconds:.1f} s; "
        f"{worker_mb:.0f} MB of private memory per worker"
    )


def benchmark_evaluation(annotation_path: Path, source_dataset: PanopticDataset) -> None:
    """Print the evaluator's time and memory increase, with the ground truth as predictions."""
    dataset = load_panoptic_dataset(annotation_path, source_dataset.image_root)
    evaluator = PanopticEvaluator(dataset, [dataset.categories], annotation_path.with_name("out"))
    class_indices = {category["id"]: index for index, category in enumerate(dataset.categories)}
    evaluator.reset()
    initial_mb, seconds = get_private_memory_mb(), 0.0
    for index in range(len(dataset)):
        segment_ids, category_ids, _, _ = dataset.get_segments(index)
        segments_info = [
            {"id": segment_id, "category_id": class_indices[category_id]}
            for segment_id, category_id in zip(
                segment_ids.tolist(), category_ids.tolist(), strict=True
            )
        ]
        id_map = torch.from_numpy(read_id_map(dataset.get_panoptic_path(index)))
        start = time.perf_counter()
        evaluator.process_image(index, {"panoptic_seg": (id_map, segments_info)})
        seconds += time.perf_counter() - start
    increase_mb = get_private_memory_mb() - initial_mb
    print(
        f"{len(dataset)} validation images: {1e3 * seconds / len(dataset):.1f} ms per image; "
        f"memory increased by {increase_mb:.0f} MB"
    )


def main() -> None:
    dataset = load_panoptic_dataset(Path(sys.argv[1]))
    context = multiprocessing.get_context("spawn")  # so that no memory is inherited
    benchmarks = (benchmark_evaluation, NUM_VAL_IMAGES), (benchmark_loading, NUM_TRAIN_IMAGES)
    for benchmark, num_images in benchmarks:
        for factor in (1, 10):
            with tempfile.TemporaryDirectory() as directory:
                annotation_path = Path(directory) / "labels.json"
                write_repeated_dataset(dataset, factor * num_images, annotation_path)
                process = context.Process(target=benchmark, args=(annotation_path, dataset))
                process.start()
                process.join()


if __name__ == "__main__":
    main()
