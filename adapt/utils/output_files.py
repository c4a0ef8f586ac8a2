"""Overwrite protection: a command replaces only the files that its previous run wrote."""

import json
import os
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

import msgspec

from adapt.errors import InputError
from adapt.utils.file_io import compute_file_digest, read_bytes, write_json

Manifest = dict[str, str | None]  # SHA-256 by relative path; None while the file is being written


def check_replaceable(paths: Iterable[Path], command: str, written_paths: Container[Path]) -> None:
    """Raise `InputError` if any of `paths` exists and is not in `written_paths`."""
    for path in paths:
        if os.path.lexists(path) and path not in written_paths:
            raise InputError(
                f"{path} exists and is not an unmodified output of `adapt {command}`; "
                "move it, or choose another output path"
            )


def has_prefix(path: Path, prefix: bytes) -> bool:
    """Return whether `path` is a file whose content starts with `prefix`."""
    return path.is_file() and read_bytes(path, len(prefix)) == prefix


class OutputSet:
    """The files that a command writes under `directory`, tracked in a hidden manifest there.

    The constructor writes nothing. It raises `InputError` if any of `paths` exists and is not an
    unmodified output of the previous run.

    Args:
        directory: The directory of the manifest.
        command: The command's name, for error messages.
        paths: Every file under `directory` that this run may write.
        scope: Names the manifest, if `command` has several output sets in `directory`.
    """

    def __init__(
        self, directory: Path, command: str, paths: Iterable[Path], scope: str = ""
    ) -> None:
        self.directory, self.paths = directory, list(paths)
        self.manifest_path = directory / f".adapt-{scope or command}.json"
        self.previous_paths = set(self._read_manifest() if self.manifest_path.exists() else ())
        check_replaceable(self.paths, command, self.previous_paths)
        parents = {directory, *(path.parent for path in self.paths)}
        check_replaceable((parent for parent in parents if not parent.is_dir()), command, ())

    @contextmanager
    def replace_files(self) -> Iterator[None]:
        """Delete the previous run's files, then record those that the block writes."""
        # Recorded first, so that the next run recognizes the files if this process is killed.
        self._write_manifest(dict.fromkeys([*self.previous_paths, *self.paths]))
        for path in self.previous_paths:
            path.unlink(missing_ok=True)
        for parent in {path.parent for path in self.previous_paths} - {self.directory}:
            if parent.is_dir() and not parent.is_symlink() and not any(parent.iterdir()):
                parent.rmdir()
        try:
            yield
        finally:
            self._write_manifest({p: compute_file_digest(p) for p in self.paths if p.is_file()})

    def _read_manifest(self) -> Iterator[Path]:
        """Yield the recorded files that have not been modified since."""
        try:
            # msgspec's parser rejects the lone surrogates of a name that is not valid UTF-8.
            manifest = msgspec.convert(json.loads(read_bytes(self.manifest_path)), Manifest)
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            raise InputError(f"{self.manifest_path} is corrupt ({error}); delete it") from None
        for name, digest in manifest.items():
            path = self.directory / name
            is_inside = not PurePath(name).is_absolute() and ".." not in PurePath(name).parts
            if is_inside and path.is_file() and (not digest or digest == compute_file_digest(path)):
                yield path

    def _write_manifest(self, digests: dict[Path, str | None]) -> None:
        manifest = {p.relative_to(self.directory).as_posix(): d for p, d in digests.items()}
        write_json(self.manifest_path, manifest)
