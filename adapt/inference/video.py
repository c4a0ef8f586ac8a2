"""Decoding of videos with PyAV."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from adapt.errors import InputError
from adapt.utils.image_io import (
    TRANSPOSED_ORIENTATIONS,
    RGBImage,
    apply_orientation,
    check_pixel_count,
)

if TYPE_CHECKING:
    import av
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

VIDEO_SUFFIXES = {
    *(".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mkv", ".webm", ".wmv", ".flv"),
    *(".mpg", ".mpeg", ".mts", ".m2ts", ".ts"),
}
DEFAULT_FPS = 25  # for a file that states no frame rate
# The EXIF orientation for the signs of the entries a, b, c and d of a display matrix.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class FrameInfo(NamedTuple):
    """A frame's position in its video, and how a player shows it."""

    number: int  # from 0, in presentation order; damaged frames count too
    time: float | None  # the timestamp in seconds, if the file has one
    duration: float  # in seconds
    pixel_aspect_ratio: Fraction


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


class VideoFile:
    """A video whose container has been scanned, which is much faster than decoding it.

    Attributes:
        packet_count: An upper bound on the number of frames.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.packet_count = path, 0
        self._timestamps: list[int] = []
        self._container_error: str | None = None
        # A demuxer that skips a damaged or missing part may report it only in FFmpeg's log.
        with _capture_error_log() as records, _open_video(path) as (container, stream):
            self._scan_packets(container, stream)
            errors = (text.strip() for _, name, text in records if name == container.format.name)
            self._container_error = next(errors, self._container_error)

    def read_frames(self, max_pixels: int) -> Iterator[tuple[FrameInfo, RGBImage]]:
        """Yield each intact frame as upright RGB [H, W, 3], then raise `InputError` for damage."""
        from av.video.reformatter import VideoReformatter

        reformatter, frame_count, is_damaged = VideoReformatter(), 0, False
        number = previous_rank = -1
        with _open_video(self.path) as (container, stream):
            for frame in _decode_frames(container, stream):
                if frame is None or frame.is_corrupt:
                    is_damaged = True
                    continue
                timestamp, rank = frame.best_effort_timestamp, previous_rank + 1
                if timestamp is not None and self._timestamps:
                    rank = bisect_left(self._timestamps, timestamp)
                # After an error, the packets since the previous frame count as damaged frames.
                next_number = number + (rank - previous_rank if is_damaged else 1)
                if not number < next_number < self.packet_count:
                    is_damaged = True
                    continue
                number, previous_rank, frame_count = next_number, rank, frame_count + 1
                check_pixel_count(self.path, frame.width * frame.height, max_pixels)
                yield _describe_frame(frame, stream, number), _convert_to_rgb(frame, reformatter)
        if is_damaged or self._container_error or not frame_count:
            cause = f" ({self._container_error})" if self._container_error else ""
            raise InputError(
                f"{self.path} is damaged{cause}: {frame_count} of the {self.packet_count} frames "
                "that it contains are readable"
            )

    def _scan_packets(self, container: "InputContainer", stream: "av.VideoStream") -> None:
        import av

        indexed_count, decoding_timestamps = len(stream.index_entries), []
        try:
            for packet in container.demux(stream):
                indexed_count -= bool(packet.size or packet.dts is not None)
                if packet.is_corrupt:
                    self._container_error = "a packet is incomplete"
                if packet.size and not packet.is_discard:  # an edit list discards packets
                    self.packet_count += 1
                    if packet.dts is not None:
                        decoding_timestamps.append(packet.dts)
                    if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                        self._timestamps.append(timestamp)
        except av.FFmpegError as error:
            self._container_error = error.strerror
        if indexed_count > 0:
            self._container_error = f"{indexed_count} frames in its index are missing"
        # Timestamps restart in a concatenation of recordings, and then give no order.
        is_ordered = decoding_timestamps == sorted(decoding_timestamps)
        self._timestamps = sorted(self._timestamps) if is_ordered else []


def _decode_frames(
    container: "InputContainer", stream: "av.VideoStream"
) -> Iterator["av.VideoFrame | None"]:
    """Yield the frames in presentation order, and None for each packet that cannot be decoded."""
    import av

    # H.264 marks the frames in which it conceals errors; other decoders must stop to report them.
    error_detection = "crccheck" if stream.cctx.name == "h264" else "crccheck+explode"
    stream.cctx.options = {"err_detect": error_detection, "flags": "output_corrupt"}
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.FFmpegError:
            yield None


def _describe_frame(frame: "av.VideoFrame", stream: "av.VideoStream", number: int) -> FrameInfo:
    timestamp, stored_ratio = frame.best_effort_timestamp, stream.sample_aspect_ratio
    ratio = Fraction(stored_ratio.num, stored_ratio.den) if stored_ratio else Fraction(1)
    return FrameInfo(
        number,
        None if timestamp is None else float(timestamp * stream.time_base),
        float(frame.duration * stream.time_base) or 1 / float(stream.guessed_rate or DEFAULT_FPS),
        1 / ratio if _get_orientation(frame) in TRANSPOSED_ORIENTATIONS else ratio,
    )


def _convert_to_rgb(frame: "av.VideoFrame", reformatter: "VideoReformatter") -> RGBImage:
    """Return the upright pixels, with HDR mapped to SDR. `reformatter` caches that mapping."""
    from av.video.reformatter import ColorPrimaries, ColorTrc

    is_hdr = frame.color_trc in (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)  # HLG and PQ
    rgb_frame = reformatter.reformat(
        frame,
        format="rgb24",
        dst_color_trc=ColorTrc.BT709 if is_hdr else None,
        dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
    )
    pixels = np.ascontiguousarray(rgb_frame.to_ndarray(), np.uint8)
    return apply_orientation(pixels, _get_orientation(frame))


def _get_orientation(frame: "av.VideoFrame") -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.sign(np.frombuffer(matrix, np.int32)[:5]).tolist()
    return _ORIENTATIONS.get((a, b, c, d), 1)


@contextmanager
def _capture_error_log() -> Iterator[list[tuple[int, str, str]]]:
    """Yield a list that receives the level, source and text of FFmpeg's errors in this thread."""
    import av.logging

    level, skips_repeated = av.logging.get_level(), av.logging.get_skip_repeated()
    av.logging.set_level(av.logging.ERROR)
    av.logging.set_skip_repeated(False)  # two files can have the same error
    try:
        with av.logging.Capture() as records:
            yield records
    finally:
        av.logging.set_level(level)
        av.logging.set_skip_repeated(skips_repeated)


@contextmanager
def _open_video(path: Path) -> Iterator[tuple["InputContainer", "av.VideoStream"]]:
    import av  # slow to import

    try:
        # FFmpeg would open a name such as "rtsp:..." as a URL, so the path is absolute.
        with av.open(path.absolute()) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.cctx is None:
                raise InputError(f"{path} has no video stream in a supported codec")
            yield container, stream
    except av.FFmpegError as error:
        raise InputError(f"cannot read {path} as a video: {error.strerror}") from None
