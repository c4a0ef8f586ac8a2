"""File reads whose errors include the path, and atomic file writes."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from adapt.errors import InputError


def get_cache_directory() -> Path:
    """Return $XDG_CACHE_HOME/adapt, by default ~/.cache/adapt. It may not exist yet."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification treats an empty or relative value as unset.
    return (cache_home if cache_home.is_absolute() else Path.home() / ".cache") / "adapt"


def open_input(path: Path) -> BinaryIO:
    """Open `path` for reading, or raise `InputError`."""
    with _report_read_error(path):
        return path.open("rb")


def read_bytes(path: Path, max_size: int = -1) -> bytes:
    """Return the content of `path`, or its first `max_size` bytes."""
    with _report_read_error(path), path.open("rb") as stream:
        return stream.read(max_size)


@contextmanager
def _report_read_error(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the content of `path`, in hexadecimal."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a stream to a temporary file that atomically replaces `path` after `fsync`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        temporary_path.unlink(missing_ok=True)


def write_json(path: Path, value: Any, indent: int | None = None) -> None:
    with open_atomic(path) as stream:
        stream.write(json.dumps(value, indent=indent, allow_nan=False).encode() + b"\n")


def read_text(path: Path) -> str:
    """Return a UTF-8, UTF-16 or UTF-32 text file, without its byte order mark."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not valid text ({error}); save it as UTF-8") from None
