"""Decoding of TIFF and GeoTIFF files with GDAL. Pillow misreads several band layouts."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from adapt.errors import InputError
from adapt.utils.bit_depth import convert_to_8_bits
from adapt.utils.file_io import read_bytes

_SIGNATURES = b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"  # TIFF and BigTIFF, in both byte orders
BLOCK_CACHE_BYTES = 2**27  # GDAL's default is 5% of the memory, though no block is read twice
warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio")


def is_tiff(path: Path) -> bool:
    return read_bytes(path, len(_SIGNATURES[0])) in _SIGNATURES


def read_tiff_header(path: Path) -> tuple[int, int, int]:
    """Return the stored height and width, and the EXIF orientation."""
    with _open_tiff(path) as dataset:
        return dataset.height, dataset.width, _read_orientation(path)


def read_tiff(path: Path) -> NDArray[np.uint8]:
    """Return the pixels as [H, W, 3] RGB, in their stored orientation."""
    with _open_tiff(path) as dataset:
        _check_layout(dataset, path)
        band_roles = [role.name for role in dataset.colorinterp]
        if band_roles[0] == "palette":  # also a 1-bit image
            palette = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3]
            return palette[dataset.read(1)]
        pixels = np.empty((*dataset.shape, 3), dataset.dtypes[0])
        dataset.read(_select_color_bands(band_roles), out=pixels.transpose(2, 0, 1))
        if bit_depth := dataset.tags(1, "IMAGE_STRUCTURE").get("NBITS"):
            pixels = np.linspace(0, 255, 2 ** int(bit_depth)).round().astype(np.uint8)[pixels]
        elif pixels.dtype == np.uint16:
            pixels = convert_to_8_bits(pixels, path, dataset.nodata or 0)
        return 255 - pixels if "MINISWHITE" in dataset.tags(ns="IMAGE_STRUCTURE") else pixels


def _check_layout(dataset: Any, path: Path) -> None:
    if dataset.subdatasets:  # overviews and masks are not among them
        raise InputError(f"{path} has several pages or frames; save each as a separate file")
    if (dtype := dataset.dtypes[0]) not in ("uint8", "uint16"):
        raise InputError(
            f"{path} has {dtype} samples of unknown range; save it in 8 or 16 unsigned bits"
        )
    # When libtiff converts a color space, it flips each strip separately. libjpeg does not flip.
    structure = dataset.tags(ns="IMAGE_STRUCTURE")
    color_space, compression = structure.get("SOURCE_COLOR_SPACE"), structure.get("COMPRESSION")
    if color_space and compression != "YCbCr JPEG" and _read_orientation(path) != 1:
        raise InputError(f"{path} has {color_space} pixels and an orientation tag; save it as RGB")


def _select_color_bands(band_roles: list[str]) -> list[int]:
    """Return the 1-based bands that are named red, green and blue, or else the first three.

    One or two bands are a grayscale image of the first.
    """
    if {"red", "green", "blue"} <= set(band_roles):
        return [band_roles.index(role) + 1 for role in ("red", "green", "blue")]
    return [1, 2, 3] if len(band_roles) >= 3 else [1, 1, 1]


def _read_orientation(path: Path) -> int:
    """Return the first page's orientation tag, which GDAL neither applies nor reports."""
    with path.open("rb") as stream:
        signature, offset = stream.read(4), stream.read(12)
        # Pillow recognizes only the little-endian signature of BigTIFF.
        header = b"II+\0" + offset if b"+" in signature else signature + offset[:4]
        tags = ImageFileDirectory_v2(header, prefix=signature[:2])
        stream.seek(tags.next)
        tags.load(stream)
    return int(tags.get(ExifTags.Base.Orientation, 1))


@contextmanager
def _open_tiff(path: Path) -> Iterator[Any]:
    import rasterio  # slow to import
    from rasterio._err import CPLE_BaseError

    try:
        # GDAL would interpret some paths as archives or URLs, and it requires UTF-8 names.
        with (
            rasterio.Env(GDAL_ERROR_ON_LIBJPEG_WARNING=True, GDAL_CACHEMAX=BLOCK_CACHE_BYTES),
            rasterio.open(io.BytesIO(read_bytes(path)), driver="GTiff") as dataset,
        ):
            yield dataset
    except (rasterio.errors.RasterioError, CPLE_BaseError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is truncated or corrupt: {error.__cause__ or error}") from None
