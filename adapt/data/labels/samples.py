"""A sample of a data set's images, with their labels drawn at the model's input size."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from adapt.categories import Category
from adapt.data.augmentation import get_resized_shape, resize_image
from adapt.data.dataset import PanopticDataset
from adapt.data.segments import VOID_ID
from adapt.errors import InputError
from adapt.utils.visualizer import SegmentStyle, draw_overlay

SAMPLE_COUNT, NEGATIVE_SAMPLE_COUNT = 12, 2
OVERLAY_SIZE = 480
IGNORED_COLOR = 200, 200, 200


class LabelSample(NamedTuple):
    image_name: str
    description: str  # its segment count by class, or why it cannot be read
    overlay: Image.Image | None


def draw_samples(
    dataset: PanopticDataset,
    classes: Sequence[Category],
    indices_by_class: Sequence[NDArray[np.int64]],
    input_size: tuple[int, int],
) -> list[LabelSample]:
    """Draw the segments of `classes` on a sample of images that covers the rarest classes first.

    Args:
        indices_by_class: For each class, the image index of each segment, by increasing area.
        input_size: The short side and the maximum long side that images are resized to.
    """
    selected_indices = dataset.list_negative_indices()[:NEGATIVE_SAMPLE_COUNT].tolist()
    class_indices = sorted(filter(len, indices_by_class), key=len)
    # A class's median segment shows what is typical. Its extremes are the likeliest mistakes.
    candidates = [
        int(indices[round(quantile * (len(indices) - 1))])
        for quantile in (0.5, 0, 1)
        for indices in class_indices
    ]
    if class_indices:
        all_indices = np.unique(np.concatenate(class_indices))
        positions = np.linspace(0, len(all_indices) - 1, SAMPLE_COUNT).round().astype(int)
        candidates += all_indices[positions].tolist()
    selected_indices = [*dict.fromkeys(selected_indices + candidates)][:SAMPLE_COUNT]
    return [_draw_sample(dataset, i, classes, input_size) for i in sorted(selected_indices)]


def _draw_sample(
    dataset: PanopticDataset, index: int, classes: Sequence[Category], input_size: tuple[int, int]
) -> LabelSample:
    image_name = str(dataset.image_names[index])
    try:
        image, id_map = dataset.read_sample(index)
    except InputError as error:
        return LabelSample(image_name, str(error), None)
    categories_by_id = {category["id"]: category for category in classes}
    styles = []
    columns = (column.tolist() for column in dataset.get_segments(index)[:3])
    for segment_id, category_id, is_crowd in zip(*columns, strict=True):
        if category := categories_by_id.get(category_id):
            color = IGNORED_COLOR if is_crowd else category["color"]
            styles.append(SegmentStyle(segment_id, color, category["name"] + " crowd" * is_crowd))
    counts = Counter(style.label for style in styles)
    description = ", ".join(f"{label}\N{NO-BREAK SPACE}({n})" for label, n in counts.items())
    size = get_resized_shape((id_map.shape[0], id_map.shape[1]), *input_size)
    id_map = np.asarray(cv2.resize(id_map, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT))
    styles.append(SegmentStyle(VOID_ID, IGNORED_COLOR, "ignored"))
    overlay = draw_overlay(resize_image(image, size), id_map, styles, OVERLAY_SIZE)
    return LabelSample(image_name, description or "no objects", overlay)
