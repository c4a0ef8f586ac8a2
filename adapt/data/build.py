"""Batch samplers and the multi-process data loader."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import batched, count, groupby, islice
from pathlib import Path
from shutil import disk_usage
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader, get_worker_info

from adapt.data.augmentation import get_resized_shape
from adapt.data.dataset_mapper import InferenceMapper, LabelledMapper, SampleKey, TrainMapper
from adapt.errors import InputError

TEST_BATCH_PIXELS = 640 * 640
SHARED_MEMORY = Path("/dev/shm")


def sample_train_batches(
    image_indices: NDArray[np.int64],
    seed: Sequence[int],
    batch_size: int,
    num_views: int = 0,
    start_iter: int = 0,
) -> Iterator[list[SampleKey]]:
    """Yield batches from an infinite sequence of shuffled epochs, beginning at `start_iter`.

    Each epoch has a new view of every image or, if `num_views` is set, cycles through that many.
    """
    first_epoch, offset = divmod(start_iter * batch_size, len(image_indices))
    keys = (
        SampleKey(image_index, epoch % num_views if num_views else epoch)
        for epoch in count(first_epoch)
        for image_index in np.random.default_rng([*seed, epoch]).permutation(image_indices).tolist()
    )
    remaining_keys = islice(keys, offset, None)
    while True:
        yield list(islice(remaining_keys, batch_size))


def get_test_batch_size(image_size: Sequence[int], min_size: int, max_size: int) -> int:
    """Return how many images of `image_size` form one batch. A size of 0 means unknown."""
    if not min(image_size):
        return 1
    height, width = get_resized_shape((image_size[0], image_size[1]), min_size, max_size)
    return max(1, TEST_BATCH_PIXELS // max(height * width, image_size[0] * image_size[1]))


def group_test_batches(mapper: InferenceMapper) -> list[list[int]]:
    """Return batches of image indices. Each has one image size, since padding changes results."""
    batches: list[list[int]] = []
    sizes = mapper.dataset.sizes.tolist()
    for size, group in groupby(range(len(sizes)), key=sizes.__getitem__):
        batches += map(
            list, batched(group, get_test_batch_size(size, mapper.min_size, mapper.max_size))
        )
    return batches


def _init_worker_signals(worker_id: int) -> None:
    """Ignore signals sent to the process group, so that the trainer can save before it exits."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])

        def exit_on_parent_sigterm() -> None:
            while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
                pass
            os._exit(0)

        threading.Thread(target=exit_on_parent_sigterm, daemon=True).start()


def _move_to_shared_memory(items: list[Any]) -> list[Any]:
    """In a worker, move the tensors of `items` to shared memory, or return the error instead.

    The worker's queue would do so in a thread that drops the batch on failure, which hangs the run.
    """
    if get_worker_info() is None:
        return items
    tensors = [leaf for leaf in tree_leaves(items) if isinstance(leaf, torch.Tensor)]
    num_bytes = sum(tensor.nbytes for tensor in tensors)
    try:
        # Writing past the capacity of /dev/shm raises SIGBUS, which cannot be caught.
        if SHARED_MEMORY.is_dir() and disk_usage(SHARED_MEMORY).free < num_bytes:
            raise OSError(f"{SHARED_MEMORY} is full")
        for tensor in tensors:
            tensor.share_memory_()
    except (OSError, RuntimeError) as error:
        cause = str(error).splitlines()[0]
        hint = f"enlarge {SHARED_MEMORY} (Docker's --shm-size) or set DATALOADER.NUM_WORKERS 0"
        return [InputError(f"a loader worker cannot allocate shared memory ({cause}); {hint}")]
    return items


class MappedDataLoader:
    """Yields `collate` of the mapper's dicts for each batch of keys, computed in the workers.

    If `device` is a GPU, the tensors are in pinned memory, for asynchronous copies to it.
    """

    def __init__(
        self,
        mapper: TrainMapper | InferenceMapper | LabelledMapper,
        batches: Iterable[list[Any]],
        num_workers: int,
        collate: Callable[[list[Any]], list[Any]] = list,
        device: torch.device | None = None,
    ) -> None:
        self.mapper, self.batches, self.num_workers = mapper, batches, num_workers
        self.collate, self.device = collate, device or torch.device("cpu")

    def __len__(self) -> int:
        return len(cast(Sized, self.batches))

    def __getitem__(self, key: Any) -> dict[str, Any] | InputError:
        try:
            return self.mapper[key]
        except InputError as error:
            return error  # raised in a worker, it would arrive wrapped in a traceback

    def _collate_batch(self, items: list[Any]) -> list[Any]:
        errors = [item for item in items if isinstance(item, InputError)]
        return errors or _move_to_shared_memory(self.collate(items))

    def __iter__(self) -> Iterator[list[Any]]:
        # As an attribute, the loader would form a reference cycle that retains `batches`.
        loader: DataLoader[Any] = DataLoader(
            self,  # type: ignore[arg-type]
            batch_sampler=self.batches,
            collate_fn=self._collate_batch,
            num_workers=self.num_workers,
            # Forked workers share the labels. Under --num-gpus the default would be to pickle them.
            multiprocessing_context="fork" if self.num_workers else None,
            worker_init_fn=_init_worker_signals,
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # leaves the global generator's state unchanged
        )
        # The pin-memory thread creates a CUDA context on the device that is current at its start.
        with torch.accelerator.device_index(self.device.index):
            batches = iter(loader)
        for batch in batches:
            for item in batch:
                if isinstance(item, InputError):
                    raise item
            yield batch
