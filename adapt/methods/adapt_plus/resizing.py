"""Conversion between the model's input size and that of a head with a smaller one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from adapt.continual.statistics import MASK_STRIDE
from adapt.data.augmentation import get_resized_shape
from adapt.steps import SizeLimits
from adapt.structures import ImageSizes


def resize_input(item: dict[str, Any], size_limits: SizeLimits) -> dict[str, Any]:
    """Return the model input `item` with the `image` of a head that has `size_limits`."""
    if size_limits in item.get("resized_images", ()):
        return {"image": item["resized_images"][size_limits]}
    image = item["image"]
    size = get_resized_shape((image.shape[1], image.shape[2]), *size_limits)
    return {"image": F.interpolate(image[None].float(), size, mode="bilinear", antialias=True)[0]}


def resample_masks(mask_logits: Tensor, source: ImageSizes, target: ImageSizes) -> Tensor:
    """Resample `mask_logits` [Q, h, w] from one padded size of an image to another."""
    axes = []
    for axis in range(2):
        indices = torch.arange(target.padded[axis] // MASK_STRIDE, device=mask_logits.device)
        pixels = (indices + 0.5) * MASK_STRIDE * source.image[axis] / target.image[axis]
        axes.append(2 * pixels / source.padded[axis] - 1)
    grid = torch.stack(torch.broadcast_tensors(axes[1][None], axes[0][:, None]), dim=-1)
    return F.grid_sample(mask_logits[None], grid[None], padding_mode="border", align_corners=False)[
        0
    ]
