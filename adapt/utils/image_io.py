"""Decoding and encoding of images and panoptic PNGs."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, ImageSequence, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile

from adapt.errors import InputError
from adapt.utils.file_io import read_bytes

RGBImage = NDArray[np.uint8]  # [H, W, 3] RGB
IdMap = NDArray[np.int32]  # [H, W] segment ids; 0 is void
ClassMap = NDArray[np.uint8 | np.uint16]  # [H, W] class values

MAX_PIXELS = 80_000_000
MAX_TILED_PIXELS = 500_000_000
STRIP_HEIGHT = 256
MAX_ID = 256**3 - 1  # of a segment or a category in an RGB PNG
MIN_16_BIT_MAXIMUM = 2**14  # a lower maximum suggests 8- to 14-bit data in 16-bit samples
_GRAYSCALE_FACTORS = {"L;2": 85, "L;4": 17}  # Pillow scales 2- and 4-bit samples to 0 to 255
_NEW_SUBFILE_TYPE = 254  # TIFF tag; bit 0 marks a thumbnail or a pyramid level
_TRANSPOSE_BY_ORIENTATION = {  # keys are EXIF orientation values
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
register_heif_opener()


def read_image(path: Path, max_pixels: int = MAX_PIXELS) -> RGBImage:
    """Return the single-frame image at `path` as [H, W, 3] RGB, or raise `InputError`."""
    with _open_image(path, max_pixels) as image:
        if _has_multiple_frames(image):
            raise InputError(f"{path} has several pages or frames; save each as a separate file")
        return convert_to_rgb(image, path)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the height and width after EXIF rotation, without decoding a JPEG."""
    with _open_image(path) as image:
        # Pillow has already rotated a TIFF's size.
        is_transposed = not isinstance(image, TiffImageFile) and _is_transposed(image)
        return image.size if is_transposed else (image.height, image.width)


def is_stored_transposed(path: Path) -> bool:
    """Return whether the EXIF orientation swaps the stored width and height."""
    with _open_image(path) as image:
        return _is_transposed(image)


def _is_transposed(image: Image.Image) -> bool:
    return image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)


def convert_to_rgb(image: Image.Image, source: object = "the image") -> RGBImage:
    """Return `image` as [H, W, 3] 8-bit RGB, with its EXIF orientation applied."""
    raw_modes = str(getattr(image, "tile", ""))  # the stored sample format, which `load` discards
    image.load()  # this already applies the orientation of a TIFF
    # `ImageOps.exif_transpose` also rewrites the other tags, and fails if any is malformed.
    if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TRANSPOSE_BY_ORIENTATION:
        image = image.transpose(_TRANSPOSE_BY_ORIENTATION[orientation])
    if image.mode in ("I", "F"):
        raise InputError(f"{source} has 32-bit values of unknown range; save it in 8 or 16 bits")
    if image.mode.startswith("I;16"):  # which `convert` would clip to white
        samples = np.asarray(image) << (4 if "I;12" in raw_modes else 0)
        high_bytes, low_bytes = np.divmod(samples, 256)
        # A dark image that was scaled up from 8 bits repeats its high byte in its low byte.
        if (high_bytes != low_bytes).any():
            _check_16_bit_range(int(samples.max()), source)
        return np.asarray(Image.fromarray(high_bytes.astype(np.uint8)).convert("RGB"))
    pixels = _copy_rgb_pixels(image)
    if re.search(r";16[BLN]", raw_modes):  # Pillow decodes only the high bytes of 16-bit color
        _check_16_bit_range(256 * int(pixels.max()) + 255, source)
    return pixels


def _copy_rgb_pixels(image: Image.Image) -> RGBImage:
    if image.width * image.height <= MAX_PIXELS:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for top in range(0, image.height, STRIP_HEIGHT):  # `np.asarray` would make two whole copies
        strip = pixels[top : top + STRIP_HEIGHT]
        strip[:] = np.asarray(image.crop((0, top, image.width, top + len(strip))).convert("RGB"))
    return pixels


def _check_16_bit_range(maximum: int, source: object) -> None:
    """Reject a low `maximum`: per-image normalization would vary the gain within a data set."""
    if maximum < MIN_16_BIT_MAXIMUM:
        raise InputError(
            f"{source} has 16-bit samples in the range 0 to {maximum}, so its bit depth is "
            "ambiguous; scale it to the range 0 to 65535, or save it in 8 bits"
        )


def _has_multiple_frames(image: Image.Image) -> bool:
    """Return whether `image` has multiple frames, excluding thumbnails and depth maps."""
    if not isinstance(image, TiffImageFile):
        return image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False)
    for page in islice(ImageSequence.Iterator(image), 1, None):
        if not page.getexif().get(_NEW_SUBFILE_TYPE, 0) & 1:
            return True
    image.seek(0)
    return False


def read_id_map(path: Path) -> IdMap:
    """Return the [H, W] ids of the panoptic PNG `path`, where id = R + 256 G + 256^2 B."""
    with _open_image(path) as image:
        if image.mode not in ("RGB", "RGBA", "P"):
            raise InputError(
                f"{path} is not an 8-bit RGB image, which the panoptic format requires"
            )
        rgb = image if image.mode == "RGB" else image.convert("RGB")
        packed_pixels = np.frombuffer(rgb.tobytes("raw", "RGBX"), np.int32)
    return (packed_pixels & 0xFFFFFF).reshape(image.height, image.width)


def read_label_image(path: Path) -> RGBImage:
    """Return the unconverted pixels: [H, W] for a grayscale or palette image, else [H, W, C]."""
    with _open_image(path) as image:
        return np.asarray(image)


def read_class_map(path: Path) -> ClassMap:
    """Return the stored samples [H, W] of a grayscale PNG, or the indices of a palette PNG."""
    with _open_image(path) as image:
        if not isinstance(image, PngImageFile):
            raise InputError(f"{path} contains {image.format} data, but a class map must be a PNG")
        if len(image.getbands()) != 1:
            raise InputError(
                f"{path} has {image.mode} pixels, but a class map must be a grayscale or palette "
                "PNG with one class value per pixel"
            )
        raw_mode = str(image.tile[0].args)  # the stored sample format, which `load` discards
        samples = np.asarray(image)
    if scale := _GRAYSCALE_FACTORS.get(raw_mode):
        return samples // scale
    return samples.astype(np.uint8) if samples.dtype == bool else samples


def read_image_mode(path: Path) -> str:
    """Return Pillow's name of the pixel format, such as "P" or "RGBA", without decoding."""
    with _open_image(path) as image:
        return image.mode


def is_8_bit_grayscale(path: Path) -> bool:
    with _open_image(path) as image:
        return isinstance(image, PngImageFile) and image.tile[0].args == "L"


def write_image(path: Path, pixels: RGBImage) -> None:
    _write_bgr_image(path, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))


def write_id_map(path: Path, id_map: IdMap) -> None:
    channels = np.ascontiguousarray(id_map, np.int32)[..., None].view(np.uint8)
    _write_bgr_image(path, cv2.cvtColor(channels, cv2.COLOR_RGBA2BGR))


def run_length_encode(*id_maps: NDArray[np.integer]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return the flat start indices and lengths of the runs over which all `id_maps` are constant.

    Segments are mostly contiguous, so there are far fewer runs than pixels to process.
    """
    is_run_start = np.zeros(id_maps[0].size, bool)
    is_run_start[0] = True
    for id_map in map(np.ravel, id_maps):
        is_run_start[1:] |= id_map[1:] != id_map[:-1]
    run_starts = np.flatnonzero(is_run_start)
    return run_starts, np.diff(run_starts, append=is_run_start.size)


def find_indices(values: NDArray[np.integer], keys: NDArray[np.integer]) -> NDArray[np.intp]:
    """Return the index in `keys` of each of `values`, or `len(keys)` if it is absent."""
    order = np.append(np.argsort(keys), len(keys))
    indices = order[np.searchsorted(keys, values, sorter=order[:-1])]
    return np.where(np.append(keys, -1)[indices] == values, indices, len(keys))


@contextmanager
def _open_image(path: Path, max_pixels: int = MAX_PIXELS) -> Iterator[Image.Image]:
    """Yield the lazily decoded image at `path`, after checking its size against `max_pixels`."""
    pillow_limit = Image.MAX_IMAGE_PIXELS
    try:
        if max_pixels > MAX_PIXELS:
            Image.MAX_IMAGE_PIXELS = max_pixels
        image = Image.open(io.BytesIO(read_bytes(path)))
        if image.width * image.height > max_pixels:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise InputError(f"{path} exceeds the limit of {max_pixels // 10**6} megapixels") from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image in a supported format") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated or corrupt: {error}") from None
    finally:
        if max_pixels > MAX_PIXELS:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _write_bgr_image(path: Path, bgr: NDArray[np.generic]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, np.asarray(bgr))[1].data)
