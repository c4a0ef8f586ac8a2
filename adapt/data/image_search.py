"""Recursive search for image files."""

import logging
import os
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
    if not directory.is_dir():
        raise InputError(f"{directory} is not a directory")
    return _list_images(directory, ancestors=())


def _list_images(directory: Path, ancestors: tuple[Path, ...]) -> list[Path]:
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
        if entry.is_symlink() and not path.exists() and path.suffix.lower() not in IMAGE_SUFFIXES:
            logger.warning("Skipped: %s is a broken symbolic link", path)
        elif path.is_dir() if entry.is_symlink() else entry.is_dir():
            paths += _list_images(path, (*ancestors, resolved_path))
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            paths.append(path)
    return paths
