"""The overlay images and videos of `adapt predict`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from PIL import Image

from adapt.inference.input_files import InputImage
from adapt.inference.outputs import Segmentation
from adapt.inference.overlay_video import OverlayVideoWriter

logger = logging.getLogger(__name__)


class OverlayWriter:
    """Writes overlays into `directory`. One that fails is logged and deleted, and never raises.

    Attributes:
        failed_names: The file names of the overlays that failed.
    """

    def __init__(self, directory: Path) -> None:
        self.directory, self.failed_names = directory, set[str]()
        self.video_writer: OverlayVideoWriter | None = None
        self.video_name = ""

    def draw_result(self, item: InputImage, result: Segmentation) -> Image.Image | None:
        """Write an image's overlay, or return a frame's for `write_frame`. It is thread-safe."""
        with self._skip_on_error(item.overlay_name):
            self.directory.mkdir(exist_ok=True)
            overlay = result.draw()
            if item.frame_info:
                return overlay
            overlay.save(self.directory / item.overlay_name, quality=90)
        return None

    def write_frame(self, item: InputImage, overlay: Image.Image) -> None:
        """Append `overlay` to its video. The frames of a video must be consecutive and in order."""
        assert item.frame_info
        if item.overlay_name != self.video_name:
            self.close()
            self.video_name = item.overlay_name
        if self.video_name not in self.failed_names:
            with self._skip_on_error(self.video_name):
                self.video_writer = self.video_writer or OverlayVideoWriter(
                    self.directory / self.video_name, overlay.size, item.frame_info
                )
                self.video_writer.write_frame(overlay, item.frame_info)

    def close(self) -> None:
        """Finish the current video."""
        video_writer, self.video_writer = self.video_writer, None
        if video_writer:
            with self._skip_on_error(self.video_name):
                video_writer.close()

    @contextmanager
    def _skip_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever the cause, the predictions must still be written
            if name not in self.failed_names:
                logger.warning("Cannot write %s: %s", self.directory / name, error)
            self.failed_names.add(name)
        if name in self.failed_names:
            with suppress(OSError):
                (self.directory / name).unlink()
