"""Decoding and encoding of images and panoptic PNGs."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray
from pi_heif import register_heif_opener
from PIL import ExifTags, Image, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile

from adapt.errors import InputError
from adapt.utils.bit_depth import check_16_bit_range, convert_to_8_bits
from adapt.utils.file_io import open_input
from adapt.utils.png_writer import write_png_strips
from adapt.utils.tiff import is_tiff, read_tiff, read_tiff_header

RGBImage = NDArray[np.uint8]  # [H, W, 3] RGB
IdMap = NDArray[np.int32]  # [H, W] segment ids; 0 is void
ClassMap = NDArray[np.uint8 | np.uint16]  # [H, W] class values

MAX_PIXELS = 80_000_000
MAX_TILED_PIXELS = 500_000_000
STRIP_PIXELS = 2**22  # a large image is processed in strips, to bound the size of temporaries
MAX_ID = 256**3 - 1  # of a segment or a category in an RGB PNG
_GRAYSCALE_FACTORS = {"L;2": 85, "L;4": 17}  # Pillow scales 2- and 4-bit samples to 0 to 255
# The `cv2.flip` code of each EXIF orientation, which applies after any transposition.
_FLIP_CODES = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}
TRANSPOSED_ORIENTATIONS = 5, 6, 7, 8
register_heif_opener()


def read_image(path: Path, max_pixels: int = MAX_PIXELS) -> RGBImage:
    """Return the single-frame image at `path` as [H, W, 3] RGB, or raise `InputError`."""
    if is_tiff(path):
        *_, orientation = _read_header(path, max_pixels)
        return apply_orientation(read_tiff(path), orientation)
    with _open_image(path, max_pixels) as image:
        # The further frames of other formats are previews or depth maps.
        if image.format in ("GIF", "PNG", "WEBP") and getattr(image, "is_animated", False):
            raise InputError(f"{path} has several pages or frames; save each as a separate file")
        return convert_to_rgb(image, path)


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the height and width after EXIF rotation, without decoding a JPEG."""
    height, width, orientation = _read_header(path)
    return (width, height) if orientation in TRANSPOSED_ORIENTATIONS else (height, width)


def is_stored_transposed(path: Path) -> bool:
    """Return whether the EXIF orientation swaps the stored width and height."""
    return _read_header(path)[2] in TRANSPOSED_ORIENTATIONS


def _read_header(path: Path, max_pixels: int = MAX_PIXELS) -> tuple[int, int, int]:
    """Return the stored height and width, and the EXIF orientation."""
    if is_tiff(path):
        height, width, orientation = read_tiff_header(path)
        check_pixel_count(path, height * width, max_pixels)
        return height, width, orientation
    with _open_image(path, max_pixels) as image:
        return image.height, image.width, _get_orientation(image)


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def apply_orientation(pixels: RGBImage, orientation: int) -> RGBImage:
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = np.asarray(cv2.transpose(pixels))
    if orientation in _FLIP_CODES:
        pixels = np.asarray(cv2.flip(pixels, _FLIP_CODES[orientation]))
    return pixels


def convert_to_rgb(image: Image.Image, source: object = "the image") -> RGBImage:
    """Return `image` as [H, W, 3] 8-bit RGB, with its EXIF orientation applied."""
    raw_modes = str(getattr(image, "tile", ""))  # the stored sample format, which `load` discards
    image.load()  # this already applies the orientation of a TIFF
    if image.mode in ("I", "F"):
        raise InputError(f"{source} has 32-bit values of unknown range; save it in 8 or 16 bits")
    if image.mode.startswith("I;16"):  # which `convert` would clip to white
        samples = np.asarray(image) << (4 if "I;12" in raw_modes else 0)
        pixels = np.dstack([convert_to_8_bits(samples, source)] * 3)
    else:
        pixels = _copy_rgb_pixels(image)
        if re.search(r";16[BLN]", raw_modes):  # Pillow decodes only the high bytes of 16-bit color
            check_16_bit_range(256 * int(pixels.max()) + 255, source)
    # `ImageOps.exif_transpose` also rewrites the other tags, and fails if any is malformed.
    return apply_orientation(pixels, _get_orientation(image))


def _copy_rgb_pixels(image: Image.Image) -> RGBImage:
    if image.width * image.height <= MAX_PIXELS:
        return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))
    pixels = np.empty((image.height, image.width, 3), np.uint8)
    for rows in split_into_strips(pixels.shape):  # `np.asarray` would make two whole copies
        strip = image.crop((0, rows.start, image.width, rows.stop))
        pixels[rows] = np.asarray(strip.convert("RGB"))
    return pixels


def split_into_strips(shape: Sequence[int]) -> list[slice]:
    """Return the consecutive row ranges, of about `STRIP_PIXELS` each, of an array [H, W, ...]."""
    height, step = shape[0], max(1, STRIP_PIXELS // shape[1])
    return [slice(top, min(top + step, height)) for top in range(0, height, step)]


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
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(cv2.imencode(path.suffix, cv2.cvtColor(pixels, cv2.COLOR_RGB2BGR))[1].data)


def write_id_map(path: Path, id_map: IdMap) -> None:
    """Write the [H, W] `id_map` as the PNG that `read_id_map` reads."""

    def convert_ids(rows: slice) -> RGBImage:
        channels = np.ascontiguousarray(id_map[rows], np.int32)[..., None].view(np.uint8)
        return np.asarray(cv2.cvtColor(channels, cv2.COLOR_RGBA2RGB))

    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        write_png_strips(stream, id_map.shape, map(convert_ids, split_into_strips(id_map.shape)))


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


def check_pixel_count(path: Path, pixel_count: int, max_pixels: int) -> None:
    if pixel_count > max_pixels:
        raise _build_size_error(path, max_pixels)


def _build_size_error(path: Path, max_pixels: int) -> InputError:
    return InputError(f"{path} exceeds the limit of {max_pixels // 10**6} megapixels")


@contextmanager
def _open_image(path: Path, max_pixels: int = MAX_PIXELS) -> Iterator[Image.Image]:
    """Yield the lazily decoded image at `path`, after checking its size against `max_pixels`."""
    pillow_limit = Image.MAX_IMAGE_PIXELS
    try:
        if max_pixels > MAX_PIXELS:
            Image.MAX_IMAGE_PIXELS = max_pixels
        with open_input(path) as stream:
            image = Image.open(stream)
            check_pixel_count(path, image.width * image.height, max_pixels)
            yield image
    except Image.DecompressionBombError:
        raise _build_size_error(path, max_pixels) from None
    except UnidentifiedImageError:
        raise InputError(f"{path} is not an image in a supported format") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated or corrupt: {error}") from None
    finally:
        if max_pixels > MAX_PIXELS:
            Image.MAX_IMAGE_PIXELS = pillow_limit
