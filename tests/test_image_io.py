"""Tests of image decoding: formats, bit depths, EXIF orientation and limits."""

import base64

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from adapt.data.dataset import load_panoptic_dataset
from adapt.errors import InputError
from adapt.utils.image_io import read_image, read_image_size


@pytest.fixture(scope="module")
def image_paths(synthetic_dataset):
    return sorted(load_panoptic_dataset(synthetic_dataset[1]).image_root.iterdir())


def test_common_formats_and_color_modes_decode_to_rgb(image_paths, tmp_path):
    original = Image.open(image_paths[0]).crop((0, 0, 64, 40))
    exif = Image.Exif()
    exif[0x0112] = 6  # display rotates the stored image by 90 degrees
    original.rotate(90, expand=True).save(
        tmp_path / "rotated.jpg", exif=exif, quality=100, subsampling=0
    )
    original.rotate(90, expand=True).save(tmp_path / "rotated.tif", exif=exif)
    original.convert("CMYK").save(tmp_path / "cmyk.tif")
    original.convert("RGBA").save(tmp_path / "alpha.png")
    original.save(tmp_path / "png_data.jpg", "PNG")
    original.save(tmp_path / "lossless.webp", lossless=True)
    for path in tmp_path.iterdir():
        assert np.abs(read_image(path) - np.asarray(original, int)).max() <= 4, path
    gray_pixels = np.asarray(original.convert("L"))
    Image.fromarray(gray_pixels.astype(np.uint16) * 257).save(tmp_path / "16_bit.png")
    assert np.array_equal(read_image(tmp_path / "16_bit.png"), np.dstack([gray_pixels] * 3))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_exif_orientation_is_applied(image_paths, tmp_path, name, orientation):
    exif, path = Image.Exif(), tmp_path / name
    exif[0x0112] = orientation
    Image.open(image_paths[0]).crop((0, 0, 64, 40)).save(path, exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert np.array_equal(read_image(path), expected)
    assert read_image_size(path) == expected.shape[:2]


def test_image_above_pixel_limit_is_rejected_from_header(tmp_path):
    (tmp_path / "large.ppm").write_bytes(b"P6 9000 9000 255 ")
    with pytest.raises(InputError, match=r"large.ppm exceeds the limit of 80 megapixels"):
        read_image(tmp_path / "large.ppm")


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_12_bit_data_in_16_bit_samples_raises_input_error(tmp_path, suffix):
    path, ramp = tmp_path / f"a{suffix}", np.arange(256, dtype=np.uint16).reshape(16, 16)
    color_maximum = {".png": 4095, ".tif": 4080}[suffix]  # Pillow decodes only the high bytes
    for samples, maximum in ((ramp << 4, 4080), (np.dstack([ramp << 4] * 3), color_maximum)):
        cv2.imwrite(str(path), samples)
        with pytest.raises(InputError, match=f"a{suffix} .* range 0 to {maximum}"):
            read_image(path)
    cv2.imwrite(str(path), ramp // 16 * 257)  # low values, scaled from 8 to 16 bits
    assert read_image(path).max() == 15


@pytest.mark.parametrize("suffix", [".tif", ".gif"])
def test_multi_frame_image_raises_input_error(tmp_path, suffix):
    first_frame, second_frame = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    first_frame.save(tmp_path / f"a{suffix}", save_all=True, append_images=[second_frame])
    with pytest.raises(InputError, match="has several pages"):
        read_image(tmp_path / f"a{suffix}")


def test_tiff_thumbnail_is_not_counted_as_frame(tmp_path):
    image, thumbnail = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (2, 2))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    image.save(tmp_path / "a.tif", save_all=True, append_images=[thumbnail])
    assert np.array_equal(read_image(tmp_path / "a.tif"), image)


# A 32 x 16 image, red in the left half and blue in the right, encoded by pillow-heif 1.10.0.
# The installed pi-heif has no encoder.
HEIC_BYTES = base64.b64decode(
    "AAAAHGZ0eXBoZWl4AAAAAG1pZjFoZWl4bWlhZgAAAX5tZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAAAA"
    "AAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABogABAAAAAAAAAOcAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAABAABo"
    "dmMxAAAAAA5waXRtAAAAAAABAAAA/mlwcnAAAADeaXBjbwAAAHdodmNDAQQIAAAAnjgAAAAAHvAA/P/4+AAADwNgAAEA"
    "F0ABDAH//wQIAAADAJ44AAADAAAeugJAYQABACpCAQEECAAAAwCeOAAAAwAAHpAEECCy3VXTXNwENBgQAAADAZAAAAMA"
    "EIBiAAEACEQBwXMYMBiQAAAAE2NvbHJuY2x4AAEADQAGgAAAABRpc3BlAAAAAAAAAEAAAABAAAAAKGNsYXAAAAAgAAAA"
    "AQAAABAAAAAB////4AAAAAL////QAAAAAgAAABBwaXhpAAAAAAMICAgAAAAYaXBtYQAAAAAAAAABAAEFgQIDBYQAAADv"
    "bWRhdAAAAOMoAa8GMh0D97CJIPC/tQT///ZU/2X8l1qTqv2rtlL/UXL//9ASO31wj+g87/0UWLKu3/gz4B8/X2qbFSI9"
    "kDvw7yBrlovFuy5gkxqvuV1nwH8k81reIelK770qhZmKs/CQShEN5G4Ds3y9c35giI4CrK1jxQhdcjTIbOxACm2IISpy"
    "Yu7CjweklTszyrYT2IUAn+K1+asWHsWBOle/dpfjdRXcddLnLIAsAzufhve1rB2tsvKsXsZkPdDwYVgRqxuuIvUW9Nqc"
    "prK+PUYwIiAWRHNjN0/NWpOvl/OnH560otMeeA=="
)


def test_heic_image_decodes_to_rgb(tmp_path):
    (tmp_path / "a.heic").write_bytes(HEIC_BYTES)
    expected = np.zeros((16, 32, 3), int)
    expected[:, :16, 0] = expected[:, 16:, 2] = 255
    actual = read_image(tmp_path / "a.heic")
    assert (actual.shape, actual.dtype) == (expected.shape, np.uint8)
    assert np.abs(actual - expected).max() <= 4
