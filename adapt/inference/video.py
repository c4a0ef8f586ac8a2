"""Reading of video frames, and writing of overlay videos."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from adapt.errors import InputError
from adapt.utils.image_io import RGBImage

VIDEO_SUFFIXES = {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv"}
DEFAULT_FPS = 25.0  # for a file that states no frame rate


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def count_frames(path: Path) -> int:
    """Return the number of decodable frames. A container's own count is often an estimate."""
    capture = _open_video(path)
    if not (num_frames := sum(iter(capture.grab, False))):
        raise InputError(f"{path} is not a video in a supported format, or has no frames")
    return num_frames


def read_frames(path: Path) -> Iterator[RGBImage]:
    """Yield each frame as upright RGB [H, W, 3]."""
    capture = _open_video(path)
    while (frame := capture.read()[1]) is not None:
        yield np.asarray(cv2.cvtColor(frame, cv2.COLOR_BGR2RGB))


class OverlayVideoWriter:
    """Writes MP4 files one after another, each at the frame rate of its source video."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.writer = cv2.VideoWriter()

    def write_frame(self, path: Path, source_path: Path, frame: RGBImage) -> None:
        if path != self.path:
            fps = _open_video(source_path).get(cv2.CAP_PROP_FPS) or DEFAULT_FPS
            codec, size = cv2.VideoWriter.fourcc(*"mp4v"), (frame.shape[1], frame.shape[0])
            if not self.writer.open(str(path.absolute()), codec, fps, size):
                raise OSError(f"cannot write {path} with the mp4v codec")
            self.path = path
        self.writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self.writer.release()


def _open_video(path: Path) -> cv2.VideoCapture:
    # OpenCV would open a name such as "rtsp:..." as a URL, so the path is absolute.
    return cv2.VideoCapture(str(path.absolute()), cv2.CAP_FFMPEG)
