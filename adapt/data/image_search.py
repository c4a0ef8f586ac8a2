"""Recursive search for image files."""

import logging
import os
from collections.abc import Container
from pathlib import Path

from adapt.errors import InputError

logger = logging.getLogger(__name__)
IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".bmp", ".gif"),
    *(".tif", ".tiff", ".webp", ".avif", ".heic", ".heif", ".ppm", ".pgm"),
}


def list_image_files(directory: Path) -> list[Path]:
    """List images recursively in name order, following symbolic links.

    Hidden files, such as macOS's `._photo.jpg`, are excluded.
    """
    return _list_files(directory, IMAGE_SUFFIXES)


def list_file_names(
    directory: Path, root: Path | None = None, suffixes: Container[str] = IMAGE_SUFFIXES
) -> list[str]:
    """List files as `list_image_files` does, relative to `root`, which defaults to `directory`."""
    # Slicing strings is several times faster than `Path.relative_to`.
    prefix_length = len(((root or directory) / "_").as_posix()) - 1
    return [path.as_posix()[prefix_length:] for path in _list_files(directory, suffixes)]


def get_absolute_path(path: Path) -> Path:
    """Return `path` as an absolute path without "..". Symbolic links are not resolved."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _list_files(
    directory: Path, suffixes: Container[str], ancestors: tuple[Path, ...] = ()
) -> list[Path]:
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    if (resolved_path := directory.resolve()) in ancestors:  # a cycle of symbolic links
        return []
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except PermissionError:
        logger.warning("Skipped: cannot list %s: permission denied", directory)
        return []
    paths = []
    for entry in (entry for entry in entries if not entry.name.startswith(".")):
        path = directory / entry.name
        if entry.is_symlink() and not path.exists() and path.suffix.lower() not in suffixes:
            logger.warning("Skipped: %s is a broken symbolic link", path)
        elif path.is_dir() if entry.is_symlink() else entry.is_dir():
            paths += _list_files(path, suffixes, (*ancestors, resolved_path))
        elif path.suffix.lower() in suffixes:
            paths.append(path)
    return paths
