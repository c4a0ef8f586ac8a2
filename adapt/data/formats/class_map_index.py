"""The size and the class values of each class-map PNG of a split, cached on disk."""

import hashlib
import logging
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from adapt.errors import InputError
from adapt.utils.file_io import get_cache_directory, open_atomic
from adapt.utils.image_io import read_class_map, run_length_encode
from adapt.utils.progress import create_progress_bar
from adapt.utils.threads import get_cpu_count

logger = logging.getLogger(__name__)

CACHE_VERSION = 1
MIN_CACHED_FILE_COUNT = 256  # fewer PNGs decode within a second
# A second write within one tick of the file system's clock would leave the timestamps unchanged.
TIMESTAMP_RESOLUTION_NS = 2 * 10**9


class ClassMapIndex(NamedTuple):
    """The sparse histograms of N PNGs, with S nonzero bins in total."""

    sizes: NDArray[np.int64]  # [N, 2] height and width
    image_indices: NDArray[np.int64]  # [S], sorted
    values: NDArray[np.int64]  # [S], the ignore value included
    areas: NDArray[np.int64]  # [S]


def load_index(directory: Path, names: Sequence[str]) -> ClassMapIndex:
    """Return the index of the PNGs `names` in `directory`, from the cache if none has changed."""
    if len(names) < MIN_CACHED_FILE_COUNT:
        return build_index(directory, names, read_class_map)
    file_states = _get_file_states(directory, names)
    is_stable = np.abs(time.time_ns() - file_states[:, -1]).min() > TIMESTAMP_RESOLUTION_NS
    # The file name omits the states, so that a new index replaces the stale one.
    identity = os.fsencode("\0".join([str(CACHE_VERSION), str(directory.resolve()), *names]))
    cache_path = (
        get_cache_directory() / "class_maps" / f"{hashlib.sha256(identity).hexdigest()}.npz"
    )
    if index := _read_cache(cache_path, file_states):
        return index
    index = build_index(directory, names, read_class_map)
    if is_stable:
        try:
            with open_atomic(cache_path) as stream:
                np.savez(stream, file_states=file_states, **index._asdict())
        except OSError as error:
            logger.warning("The index of %s is not cached: %s", directory, error)
    return index


def _get_file_states(directory: Path, names: Sequence[str]) -> NDArray[np.int64]:
    """Return each file's size, mtime and ctime as [N, 3]. `cp -p` and `tar` preserve only mtime."""
    try:
        # `os.stat` on strings is several times faster than building `Path` objects.
        results = [os.stat(f"{directory}/{name}") for name in names]  # noqa: PTH116
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    return np.array([(r.st_size, r.st_mtime_ns, r.st_ctime_ns) for r in results], np.int64)


def _read_cache(path: Path, file_states: NDArray[np.int64]) -> ClassMapIndex | None:
    """Return the index in `path`, or None if it is missing, corrupt or stale."""
    try:
        with path.open("rb") as stream, np.load(stream) as arrays:
            if np.array_equal(arrays["file_states"], file_states):
                return ClassMapIndex(*(arrays[field] for field in ClassMapIndex._fields))
    except (OSError, ValueError, KeyError, EOFError, BadZipFile, NotImplementedError):
        pass
    return None


def build_index(
    directory: Path, names: Sequence[str], read_values: Callable[[Path], NDArray[Any]]
) -> ClassMapIndex:
    """Return the index of the [H, W] arrays that `read_values` returns for the files `names`."""
    with ThreadPoolExecutor(get_cpu_count()) as pool:
        results = pool.map(lambda name: _compute_histogram(read_values(directory / name)), names)
        progress_bar = create_progress_bar(results, f"indexing {directory.name}", total=len(names))
        sizes, histograms = zip(*progress_bar, strict=True)
    image_indices = np.repeat(np.arange(len(names)), [h.shape[1] for h in histograms])
    return ClassMapIndex(np.array(sizes, np.int64), image_indices, *np.concatenate(histograms, 1))


def _compute_histogram(class_map: NDArray[Any]) -> tuple[tuple[int, ...], NDArray[np.int64]]:
    """Return a map's size, and its distinct values and their pixel counts as [2, S]."""
    run_starts, run_lengths = run_length_encode(class_map)
    values, indices = np.unique(class_map.ravel()[run_starts], return_inverse=True)
    return class_map.shape, np.stack([values, np.bincount(indices, run_lengths)]).astype(np.int64)
