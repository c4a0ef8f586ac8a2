"""Tests of the training augmentations."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from adapt.data.augmentation import TrainAugmentation, jitter_colors


@given(seed=st.integers(0, 999), min_size=st.sampled_from([20, 40, 90]))
def test_augmentation_matches_crop_of_resized_image(seed, min_size):
    rng = np.random.default_rng(seed)
    image = rng.integers(256, size=(30, 45, 3), dtype=np.uint8)
    id_map = np.arange(1, 30 * 45 + 1, dtype=np.int32).reshape(30, 45)
    augmentation = TrainAugmentation(crop_size=48, min_sizes=[min_size], max_size=999)
    crop, crop_ids = augmentation(image, id_map, rng)

    size = min_size * 3 // 2, min_size
    resized_image = np.asarray(Image.fromarray(image).resize(size, Image.Resampling.BILINEAR), int)
    rows, columns = (
        ((np.arange(new_length) + 0.5) * old_length / new_length).astype(int)
        for new_length, old_length in zip(size[::-1], id_map.shape, strict=True)
    )
    resized_ids, (height, width) = id_map[np.ix_(rows, columns)], np.minimum(size[::-1], 48)
    windows = (
        np.s_[y : y + height, x : x + width]
        for y in range(size[1] - height + 1)
        for x in range(size[0] - width + 1)
    )
    assert any(
        np.array_equal(resized_ids[window], crop_ids[:height, :width])
        and np.abs(resized_image[window] - crop[:height, :width]).max() <= 1
        for window in windows
    )
    assert (crop[crop_ids == 0] == 128).all()
    assert (crop_ids == 0).sum() == 48 * 48 - height * width


def test_scale_jitter_and_flip_keep_image_and_id_map_aligned():
    id_map = np.repeat([[1] * 30 + [2] * 30], 40, axis=0).astype(np.int32)
    image = np.dstack([np.where(id_map == 1, 0, 255).astype(np.uint8)] * 3)
    augmentation = TrainAugmentation(crop_size=64, scale_range=(0.3, 2.0), use_flip=True)
    samples = [augmentation(image, id_map, np.random.default_rng(seed)) for seed in range(40)]
    assert all(
        crop[crop_ids == 1].mean() < 30 and crop[crop_ids == 2].mean() > 200
        for crop, crop_ids in samples
        if {1, 2} <= {*crop_ids.flat}
    )
    assert {crop_ids[0, 0] for _, crop_ids in samples} == {1, 2}
    assert len({(crop_ids > 0).sum() for _, crop_ids in samples}) > 10


def test_color_jitter_stays_within_range():
    gray_pixel = np.full((1, 1, 3), 100, np.uint8)
    jittered_pixels = np.array(
        [jitter_colors(gray_pixel, np.random.default_rng(s))[0, 0] for s in range(3000)]
    )
    # Hue and saturation do not affect gray.
    assert (jittered_pixels.min(1) == jittered_pixels.max(1)).all()
    assert 34 <= jittered_pixels.min() < 50
    assert 160 < jittered_pixels.max() <= 198
    # Neither brightness nor contrast is applied with probability 0.25.
    assert 0.22 < (jittered_pixels == 100).mean() < 0.3
