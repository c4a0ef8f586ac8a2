"""Checkpoint integrity checks, and limits on memory use relative to the file size."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import msgspec
from torch import Tensor, nn

from adapt.categories import Category
from adapt.data.formats.coco_schema import MAX_CLASSES
from adapt.errors import InputError

MAX_EXPANSION_RATIO = 8  # memory size / file size; shared tensors are stored once
# A step adds a teacher, a base decoder and new classes to its initial weights.
MAX_PARAMETER_RATIO, NUM_EXTRA_PARAMETERS = 4, 20_000_000
_ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)
_Scalar = bool | int | float | str | None


class _Header(msgspec.Struct):
    config: dict[str, _Scalar | list[Any]]
    classes: Annotated[list[Any], msgspec.Meta(min_length=1, max_length=MAX_CLASSES)]
    model: dict[str, Tensor]
    digest: str
    sources: dict[str, str]


def verify_archive(path: Path) -> None:
    """Compare the CRC-32 of every record, which `torch.load` does not.

    This also covers the config, the classes and the optimizer state, which have no digest.
    """
    if not zipfile.is_zipfile(path):  # `load_tensors` reports the invalid format
        return
    try:
        with zipfile.ZipFile(path) as archive:
            _check_expansion(path, sum(record.file_size for record in archive.infolist()))
            # PyTorch can be configured to write 0 for every checksum.
            has_checksums = any(record.CRC for record in archive.infolist())
            corrupt_record = archive.testzip() if has_checksums else None
    except _ZIP_ERRORS as error:
        raise InputError(f"{path} is corrupt: {error}") from None
    if corrupt_record:
        raise InputError(f"{path} is corrupt: the checksum of {corrupt_record} does not match")


def validate_contents(path: Path, contents: Mapping[str, Any]) -> None:
    """Check the types and sizes of a loaded checkpoint's fields."""
    try:
        header = msgspec.convert(contents, _Header)
        if sum(map(len, header.classes)) > MAX_CLASSES:
            raise InputError(f"{path} exceeds the limit of {MAX_CLASSES} classes")
        msgspec.convert(header.classes, list[list[Category]], strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"{path} is not a complete ADAPT checkpoint: {error}") from None
    _check_expansion(path, sum(t.numel() * t.element_size() for t in header.model.values()))


def _check_expansion(path: Path, byte_count: int) -> None:
    if byte_count > MAX_EXPANSION_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} expands past the limit of {MAX_EXPANSION_RATIO} times its file size"
        )


@contextmanager
def limit_parameters(weights: Mapping[str, Tensor], source: Path) -> Iterator[None]:
    """Raise `InputError` if modules built in the block exceed the size limit for `weights`."""
    stored_count = sum(tensor.numel() for tensor in weights.values())
    limit, parameter_count = MAX_PARAMETER_RATIO * stored_count + NUM_EXTRA_PARAMETERS, 0

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal parameter_count
        parameter_count += parameter.numel()
        if parameter_count > limit:
            raise InputError(
                f"{source} stores {stored_count:,} values, but its config describes a model above "
                f"the limit of {limit:,} parameters"
            )

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield
