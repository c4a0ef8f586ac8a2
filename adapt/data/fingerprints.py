"""Digests of a data set's labels and files, used to detect stale checkpoints and results."""

import hashlib
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

import msgspec
import numpy as np
from numpy.typing import NDArray

from adapt.data.dataset import PanopticDataset
from adapt.data.labels.report import LabelReport
from adapt.data.labels.validation import validate_files
from adapt.errors import InputError
from adapt.utils.file_io import read_bytes, write_json
from adapt.utils.threads import get_cpu_count

# These keys are stored in checkpoints and results.
LABELS_KEY, CONTENTS_KEY = "labels or images", "file contents"
# Above this total size, only uncompressed images get a checksum: an edit preserves their size.
MAX_CHECKSUM_BYTES = 256_000_000
_FIXED_SIZE_SUFFIXES = ".tif", ".tiff", ".bmp", ".ppm", ".pgm"
FileStates = dict[str, tuple[int, int]]  # size and CRC-32, by "image/NAME" or "png/NAME"


class Fingerprint:
    """Sizes and checksums of the files of `dataset` at `indices`, which are in increasing order.

    Modification times are not used, because copying files to another machine changes them.
    """

    def __init__(self, dataset: PanopticDataset, indices: NDArray[np.int64]) -> None:
        self.dataset = dataset.select_images(indices)
        self.file_sizes = dataset.get_file_sizes(indices)  # [2 * N]: images, then PNGs
        self.checksums = np.zeros(len(self.file_sizes), np.uint32)
        is_within_limit = self.file_sizes.sum() <= MAX_CHECKSUM_BYTES
        self.has_checksum = np.full(len(self.file_sizes), is_within_limit)
        self.has_checksum[: len(indices)] |= np.array(
            [n.lower().endswith(_FIXED_SIZE_SUFFIXES) for n in self.dataset.image_names.tolist()],
            bool,
        )
        with ThreadPoolExecutor(get_cpu_count()) as pool:
            rows = np.flatnonzero(self.has_checksum).tolist()
            self.checksums[rows] = list(pool.map(self._compute_checksum, rows))

    def compute_digests(self, previous_states: FileStates | None = None) -> dict[str, str]:
        """Return the digests, with `previous_states` overriding the state of the files in it."""
        sizes, checksums = self.file_sizes.copy(), self.checksums.copy()
        if previous_states:
            for row, key in enumerate(self._keys):
                if key in previous_states:
                    sizes[row], checksums[row] = previous_states[key]
        label_arrays = sizes, self.dataset.segment_offsets, *self.dataset.all_segments
        label_bytes = b"".join(array.tobytes() for array in label_arrays)
        return {
            LABELS_KEY: hashlib.sha256(label_bytes).hexdigest(),
            CONTENTS_KEY: hashlib.sha256(checksums[self.has_checksum].tobytes()).hexdigest(),
        }

    def matches_digests(self, stored_digests: Mapping[str, str], record_path: Path) -> bool:
        """Return whether only files listed in `record_path` differ from `stored_digests`."""
        return any(
            all(stored_digests.get(key, digest) == digest for key, digest in digests.items())
            for digests in self._iter_digests(record_path)
            if LABELS_KEY in stored_digests
        )

    @contextmanager
    def record_on_error(self, record_path: Path) -> Iterator[None]:
        """If the block raises `InputError`, append the state of all invalid files to `record_path`.

        Training stops at the first invalid file, so no checkpoint depends on such a file, and
        repairing it invalidates no checkpoint.
        """
        try:
            yield
        except InputError as error:
            if other_errors := set(self._record_invalid_files(record_path)) - {str(error)}:
                raise InputError(
                    f"{error}. `adapt check` lists {len(other_errors)} more invalid training files"
                ) from None
            raise

    def _record_invalid_files(self, record_path: Path) -> list[str]:
        report, num_images = LabelReport(self.dataset.path, strict=False), len(self.dataset)
        indices = validate_files(self.dataset, np.arange(num_images), report)
        rows = [row for index in indices for row in (index, num_images + index)]
        states = {self._keys[r]: (int(self.file_sizes[r]), int(self.checksums[r])) for r in rows}
        if states:
            write_json(record_path, [*_read_records(record_path), states])
        return report.errors

    def _iter_digests(self, record_path: Path) -> Iterator[dict[str, str]]:
        """Yield the current digests, then the digests before each repair, newest first."""
        yield self.compute_digests()
        previous_states: FileStates = {}
        for states in reversed(_read_records(record_path)):
            previous_states |= states
            yield self.compute_digests(previous_states)

    @cached_property
    def _keys(self) -> list[str]:
        names = {"image": self.dataset.image_names, "png": self.dataset.png_names}
        return [f"{kind}/{name}" for kind, column in names.items() for name in column.tolist()]

    def _compute_checksum(self, row: int) -> int:
        is_png, index = divmod(row, len(self.dataset))
        get_path = self.dataset.get_panoptic_path if is_png else self.dataset.get_image_path
        return zlib.crc32(read_bytes(get_path(index)))


def _read_records(path: Path) -> list[FileStates]:
    try:
        return msgspec.json.decode(read_bytes(path), type=list[FileStates]) if path.exists() else []
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is corrupt ({error}); delete it") from None
