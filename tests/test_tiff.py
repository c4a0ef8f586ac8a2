"""TIFF files as GDAL writes them."""

import os

import numpy as np
import pytest
import rasterio
from PIL import Image
from rasterio.enums import ColorInterp

from adapt.errors import InputError
from adapt.utils.image_io import read_image, read_image_size

ROWS, COLUMNS = np.mgrid[:40, :50]
RGB = np.dstack([4 * COLUMNS + 40, 6 * ROWS, 255 - ROWS - COLUMNS]).astype(np.uint8)
GRAY = RGB[..., :1]


@pytest.fixture
def write_tiff(tmp_path):
    def write_samples(samples, band_roles=None, **options):
        path, (height, width, count) = tmp_path / "a.tif", samples.shape
        with rasterio.open(
            path, "w", "GTiff", width, height, count, dtype=samples.dtype, **options
        ) as dataset:
            if band_roles:
                dataset.colorinterp = [ColorInterp[role] for role in band_roles]
            dataset.write(samples.transpose(2, 0, 1))
        return path

    return write_samples


@pytest.mark.parametrize("interleave", ["pixel", "band"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize("band_count", [3, 4, 5])
def test_first_three_bands_are_rgb(write_tiff, band_count, scale, interleave):
    samples = np.dstack([RGB, *[GRAY] * (band_count - 3)]) * scale
    path = write_tiff(samples, interleave=interleave, photometric="minisblack", compress="lzw")
    np.testing.assert_array_equal(read_image(path), RGB)
    assert read_image_size(path) == (40, 50)


@pytest.mark.parametrize(
    ("samples", "options", "expected", "tolerance"),
    [
        (RGB, {"bigtiff": "yes", "endianness": "big", "tiled": True, "compress": "zstd"}, RGB, 0),
        (RGB, {"compress": "jpeg", "interleave": "band"}, RGB, 12),
        (RGB, {"compress": "jpeg", "photometric": "ycbcr"}, RGB, 16),
        (RGB[..., ::-1] * np.uint16(257), {"band_roles": ["blue", "green", "red"]}, RGB, 0),
        (RGB * np.uint16(8), {"nbits": 11}, RGB, 1),
        (RGB[..., :2], {"alpha": "yes"}, GRAY, 0),
        (GRAY, {"photometric": "miniswhite"}, 255 - GRAY, 0),
        (GRAY // 128, {"nbits": 1, "photometric": "miniswhite"}, 255 - GRAY // 128 * 255, 0),
    ],
)
def test_layout_decodes_to_rgb(write_tiff, samples, options, expected, tolerance):
    actual = read_image(write_tiff(samples, **options))
    assert (actual.shape, actual.dtype) == (RGB.shape, np.uint8)
    assert np.abs(actual.astype(int) - expected).max() <= tolerance


def test_overviews_and_mask_are_not_pages(write_tiff):
    with rasterio.open(path := write_tiff(RGB), "r+") as dataset:
        dataset.build_overviews([2, 4])
        dataset.write_mask(ROWS > 3)
    np.testing.assert_array_equal(read_image(path), RGB)


def test_file_name_does_not_affect_decoding(write_tiff, tmp_path):
    path = write_tiff(RGB, interleave="band").rename(tmp_path / os.fsdecode(b"caf\xe9!.png"))
    np.testing.assert_array_equal(read_image(path), RGB)


def test_nodata_does_not_hide_an_ambiguous_bit_depth(write_tiff):
    samples = RGB * np.uint16(8)
    samples[:5] = 65535
    with pytest.raises(InputError, match=r"a\.tif has 16-bit samples in the range 0 to 2000"):
        read_image(write_tiff(samples, nodata=65535))


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_samples_of_unknown_range_are_refused(write_tiff, dtype):
    with pytest.raises(InputError, match=rf"a\.tif has {dtype} samples"):
        read_image(write_tiff(RGB.astype(dtype)))


@pytest.mark.parametrize("mode", ["CMYK", "YCbCr"])
def test_converted_color_space_with_an_orientation_is_refused(tmp_path, mode):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.tif", tiffinfo={274: 3})
    with pytest.raises(InputError, match=f"{mode} pixels and an orientation tag"):
        read_image(tmp_path / "a.tif")


def test_jpeg_compressed_file_is_rotated(tmp_path):
    image = Image.fromarray(RGB).convert("YCbCr")
    image.save(tmp_path / "a.tif", tiffinfo={274: 3}, compression="jpeg", strip_size=1000)
    assert np.abs(read_image(tmp_path / "a.tif").astype(int) - RGB[::-1, ::-1]).max() <= 16


@pytest.mark.parametrize("compress", ["none", "deflate", "jpeg"])
@pytest.mark.parametrize("fraction", [0.02, 0.9])
def test_truncated_file_is_named(write_tiff, compress, fraction):
    path = write_tiff(RGB, compress=compress)
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(InputError, match=r"a\.tif is truncated or corrupt"):
        read_image(path)


def test_pixel_limit_applies_before_decoding(tmp_path):
    options = {"dtype": "uint8", "sparse_ok": True, "tiled": True}
    rasterio.open(tmp_path / "a.tif", "w", "GTiff", 9000, 9000, 1, **options).close()
    with pytest.raises(InputError, match=r"a\.tif exceeds the limit of 80 megapixels"):
        read_image(tmp_path / "a.tif")
