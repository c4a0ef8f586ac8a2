"""The images and video frames that `adapt predict` reads."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import NamedTuple

from adapt.data.formats.panoptic_writer import deduplicate_stems
from adapt.data.image_search import IMAGE_SUFFIXES, get_absolute_path, list_file_names
from adapt.errors import InputError
from adapt.inference.video import VIDEO_SUFFIXES, FrameInfo, VideoFile, is_video
from adapt.utils.image_io import RGBImage, read_image
from adapt.utils.threads import map_in_threads

logger = logging.getLogger(__name__)
OUTPUT_SUBDIRECTORIES = ("panoptic", "overlays", "semantic")


class InputImage(NamedTuple):
    """An image file, or one frame of a video file."""

    name: str  # its `file_name` in the output
    stem: str  # of its output files
    overlay_name: str  # an image file, or the video that all frames share
    frame_info: FrameInfo | None = None


class InputFile(NamedTuple):
    path: Path
    name: str
    stems: list[str]  # one for an image, and one for each frame that a video may have
    overlay_name: str
    video: VideoFile | None


class InputReader:
    """Reads the images and videos in the files and directories `sources`.

    The images that a previous run wrote to `output_directory` or `copy_directory` are left out.

    Attributes:
        files: The files that may have readable pixels.
        file_count: The number of all files.
        failed_paths: The files that were unreadable so far, wholly or in part. Each is logged.
    """

    def __init__(
        self, sources: Sequence[Path], output_directory: Path, copy_directory: Path | None = None
    ) -> None:
        paths = _list_input_files(sources, output_directory, copy_directory)
        self.file_count, self.failed_paths = len(paths), list[Path]()
        common_directory = os.path.commonpath([get_absolute_path(path).parent for path in paths])
        names = {path: _escape_name(os.path.relpath(path, common_directory)) for path in paths}
        file_stems: dict[Path, str] = {}
        for are_videos in (False, True):  # a Live Photo's image and video can share their stem
            group = [path for path in paths if is_video(path) == are_videos]
            file_stems |= zip(group, deduplicate_stems(map(names.__getitem__, group)), strict=True)
        files = [self._plan_file(path, names[path], file_stems[path]) for path in paths]
        # A frame's stem may collide with an image's.
        stems = iter(deduplicate_stems(f"{s}.png" for file in files if file for s in file.stems))
        self.files = [f._replace(stems=list(islice(stems, len(f.stems)))) for f in files if f]

    def read_images(
        self, max_pixels: int, num_threads: int
    ) -> Iterator[tuple[InputImage, RGBImage]]:
        """Yield each readable image and frame, with its pixels [H, W, 3]."""
        for video, files in groupby(self.files, lambda file: file.video):
            if video:
                yield from self._read_frames(next(files), video, max_pixels)
            else:
                read_file = partial(self._read_image, max_pixels=max_pixels)
                yield from filter(None, map_in_threads(read_file, files, num_threads))

    def _plan_file(self, path: Path, name: str, stem: str) -> InputFile | None:
        if not is_video(path):
            return InputFile(path, name, [stem], f"{stem}.jpg", None)
        with self._skip_on_error(path):
            video = VideoFile(path)
            stems = [f"{stem}_{number:06d}" for number in range(video.packet_count)]
            return InputFile(path, name, stems, f"{stem}.mp4", video)
        return None

    def _read_image(self, file: InputFile, max_pixels: int) -> tuple[InputImage, RGBImage] | None:
        with self._skip_on_error(file.path):
            pixels = read_image(file.path, max_pixels)
            return InputImage(file.name, file.stems[0], file.overlay_name), pixels
        return None

    def _read_frames(
        self, file: InputFile, video: VideoFile, max_pixels: int
    ) -> Iterator[tuple[InputImage, RGBImage]]:
        with self._skip_on_error(file.path):
            for info, pixels in video.read_frames(max_pixels):
                name, stem = f"{file.name}#{info.number}", file.stems[info.number]
                yield InputImage(name, stem, file.overlay_name, info), pixels

    @contextmanager
    def _skip_on_error(self, path: Path) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            logger.warning("%s", error)
            self.failed_paths.append(path)


def _escape_name(name: str) -> str:
    """Percent-encode the bytes of `name` that are not valid text, which JSON cannot hold."""
    return re.sub("[\udc80-\udcff]", lambda match: f"%{os.fsencode(match[0])[0]:02X}", name)


def _list_input_files(
    sources: Sequence[Path], output_directory: Path, copy_directory: Path | None
) -> list[Path]:
    """Return the deduplicated file paths in `sources`, excluding a previous run's outputs."""
    excluded_directories = {(output_directory / name).resolve() for name in OUTPUT_SUBDIRECTORIES}
    excluded_directories |= {copy_directory.resolve()} if copy_directory else set()
    unique_paths: dict[Path, Path] = {}
    for source in sources:
        if excluded_directories & {source.resolve(), source.resolve().parent}:
            raise InputError(
                f"{source} is in an output subdirectory of {output_directory}; "
                "set a different --out"
            )
        paths = [source]
        if source.is_dir():
            names = list_file_names(source, suffixes=IMAGE_SUFFIXES | VIDEO_SUFFIXES)
            paths = [source / name for name in names]
        unique_paths |= {
            p.resolve(): p for p in paths if p.parent.resolve() not in excluded_directories
        }
    if not unique_paths:
        raise InputError(f"no images or videos in {', '.join(map(str, sources))}")
    return list(unique_paths.values())
