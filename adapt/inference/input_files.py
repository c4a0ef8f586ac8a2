"""The images and video frames that `adapt predict` reads."""

import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from adapt.data.formats.panoptic_writer import deduplicate_stems
from adapt.data.image_search import list_image_files
from adapt.errors import InputError
from adapt.inference.video import count_frames, is_video, read_frames
from adapt.utils.image_io import RGBImage, read_image
from adapt.utils.threads import map_in_threads

logger = logging.getLogger(__name__)
OUTPUT_SUBDIRECTORIES = ("panoptic", "overlays", "semantic")


class InputImage(NamedTuple):
    """An image file, or one frame of a video file."""

    path: Path
    name: str  # its `file_name` in the output
    stem: str  # of its output files
    overlay_name: str  # an image file, or the video that all frames share


def list_inputs(sources: Sequence[Path], output_directory: Path) -> list[InputImage]:
    """Return the images in the files and directories `sources`, and the frames of video files."""
    paths = _list_input_files(sources, output_directory)
    common_directory = os.path.commonpath([path.absolute().parent for path in paths])
    items = []
    for path, stem in zip(paths, deduplicate_stems(paths), strict=True):
        name = path.absolute().relative_to(common_directory).as_posix()
        if is_video(path):
            items += [
                InputImage(path, f"{name}#{index}", f"{stem}_{index:06d}", f"{stem}.mp4")
                for index in range(count_frames(path))
            ]
        else:
            items.append(InputImage(path, name, stem, f"{stem}.jpg"))
    stems = deduplicate_stems(f"{item.stem}.png" for item in items)  # a frame may collide
    return [item._replace(stem=stem) for item, stem in zip(items, stems, strict=True)]


def read_inputs(
    items: Sequence[InputImage], max_pixels: int, num_threads: int
) -> Iterator[RGBImage | None]:
    """Yield the pixels [H, W, 3] of each of `items`, or None after logging why it is unreadable."""
    for are_frames, paths in groupby((item.path for item in items), is_video):
        if are_frames:
            for path, _ in groupby(paths):
                yield from read_frames(path)
        else:
            yield from map_in_threads(partial(_try_read_image, max_pixels), paths, num_threads)


def _try_read_image(max_pixels: int, path: Path) -> RGBImage | None:
    try:
        return read_image(path, max_pixels)
    except InputError as error:
        logger.warning("Skipped: %s", error)
        return None


def _list_input_files(sources: Sequence[Path], output_directory: Path) -> list[Path]:
    """Return the deduplicated image paths in `sources`, excluding a previous run's outputs."""
    excluded_directories = {(output_directory / name).resolve() for name in OUTPUT_SUBDIRECTORIES}
    unique_paths: dict[Path, Path] = {}
    for source in sources:
        if excluded_directories & {source.resolve(), source.resolve().parent}:
            raise InputError(
                f"{source} is in an output subdirectory of {output_directory}; "
                "set a different --out"
            )
        image_paths = list_image_files(source) if source.is_dir() else [source]
        unique_paths |= {
            p.resolve(): p for p in image_paths if p.parent.resolve() not in excluded_directories
        }
    if not unique_paths:
        raise InputError(f"no images in {', '.join(map(str, sources))}")
    return list(unique_paths.values())
