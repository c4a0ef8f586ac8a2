"""Encoding of an RGB PNG in strips. Pillow and OpenCV need all of an image's pixels at once."""

import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

SIGNATURE = b"\x89PNG\r\n\x1a\n"
BIT_DEPTH, RGB_COLOR_TYPE, SUB_FILTER = 8, 2, 1


def write_png_strips(
    stream: BinaryIO, shape: Sequence[int], strips: Iterable[NDArray[np.uint8]]
) -> None:
    """Write an image of `shape` (H, W) from its consecutive `strips`, each [h, W, 3]."""

    def write_chunk(chunk_type: bytes, data: bytes) -> None:
        body = chunk_type + data
        stream.write(len(data).to_bytes(4) + body + zlib.crc32(body).to_bytes(4))

    height, width = shape
    stream.write(SIGNATURE)
    write_chunk(b"IHDR", struct.pack(">IIBB3x", width, height, BIT_DEPTH, RGB_COLOR_TYPE))
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    for strip in strips:
        samples = strip.reshape(len(strip), -1)
        # Each row starts with its filter type, and stores the differences of adjacent pixels.
        rows = np.empty((len(strip), 1 + 3 * width), np.uint8)
        rows[:, 0], rows[:, 1:4] = SUB_FILTER, samples[:, :3]
        np.subtract(samples[:, 3:], samples[:, :-3], out=rows[:, 4:])
        if data := compressor.compress(rows.data):
            write_chunk(b"IDAT", data)
    write_chunk(b"IDAT", compressor.flush())
    write_chunk(b"IEND", b"")
