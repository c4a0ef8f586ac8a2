"""Encoding of an overlay video that browsers play: H.264 with 4:2:0 chroma, in MP4."""

from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from adapt.inference.video import FrameInfo

TICKS_PER_SECOND = 90_000


class OverlayVideoWriter:
    """Writes frames to `path` at their source's timestamps, and at the size of the first."""

    def __init__(self, path: Path, size: tuple[int, int], first_info: FrameInfo) -> None:
        import av  # slow to import
        from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

        # With faststart, the index precedes the frames, so playback starts during a download.
        self.container = av.open(path.absolute(), "w", options={"movflags": "faststart"})
        # Without B-frames, the muxer derives the exact duration at a variable frame rate.
        options = {"preset": "veryfast", "crf": "20", "bf": "0", "flags": "frame_duration"}
        frame_rate = max(1, round(1 / first_info.duration))
        self.stream = self.container.add_stream("libx264", frame_rate, options)
        self.size, codec = size, self.stream.cctx
        codec.width, codec.height = (length + length % 2 for length in size)  # 4:2:0 needs it
        codec.time_base = self.stream.time_base = Fraction(1, TICKS_PER_SECOND)
        codec.sample_aspect_ratio = first_info.pixel_aspect_ratio
        codec.pix_fmt, codec.color_range = "yuv420p", ColorRange.MPEG
        codec.colorspace, codec.color_primaries = Colorspace.ITU709, ColorPrimaries.BT709
        codec.color_trc = ColorTrc.IEC61966_2_1  # sRGB
        self.previous_info, self.pts = first_info, -1

    def write_frame(self, image: Image.Image, info: FrameInfo) -> None:
        import av

        codec, (width, height) = self.stream.cctx, self.size
        padding = (0, codec.height - height), (0, codec.width - width), (0, 0)
        pixels = np.pad(np.asarray(image.resize(self.size)), padding, "edge")
        frame = av.VideoFrame.from_ndarray(pixels).reformat(
            format=codec.pix_fmt, dst_colorspace=codec.colorspace, dst_color_range=codec.color_range
        )
        self.pts = 0 if self.pts < 0 else self.pts + _count_ticks(self._get_interval(info))
        frame.pts, frame.time_base = self.pts, codec.time_base
        frame.duration, self.previous_info = _count_ticks(info.duration), info
        self.container.mux(self.stream.encode(frame))

    def close(self) -> None:
        with self.container:
            self.container.mux(self.stream.encode())

    def _get_interval(self, info: FrameInfo) -> float:
        """Return the seconds since the previous frame. Timestamps can be absent, or restart."""
        previous = self.previous_info
        if info.time is None or previous.time is None or info.time <= previous.time:
            return previous.duration
        return info.time - previous.time


def _count_ticks(seconds: float) -> int:
    return max(1, round(seconds * TICKS_PER_SECOND))
