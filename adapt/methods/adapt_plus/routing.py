"""The choice of the heads that an image needs, from the class statistics of its cells."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from adapt.structures import ImageSizes, PixelDecoderOutput


class TrunkOutput(NamedTuple):
    """What the heads of one input size read of one image."""

    maps: dict[str, Tensor]  # the backbone's, each [1, channels, h, w]
    features: PixelDecoderOutput | None  # of the shared pixel decoder
    cell_posteriors: Tensor  # [h, w, K] at stride 16
    image_sizes: ImageSizes
    is_resized: bool  # whether those differ from the sizes of the model's input


def select_heads(
    trunk_outputs: Mapping[int, TrunkOutput],
    is_head_class: Tensor,
    has_statistics: Sequence[bool],
    threshold: float,
) -> list[int]:
    """Return at least one key of `trunk_outputs`, which has each candidate head's input.

    A head is selected if its classes have a probability of `threshold` in some cell, or if it
    lacks statistics. `is_head_class` is [heads, K].
    """
    if not threshold:
        return list(trunk_outputs)
    is_absent = find_absent_heads(trunk_outputs, is_head_class, threshold).tolist()
    pairs = zip(trunk_outputs, is_absent, strict=True)
    return [index for index, is_skipped in pairs if not (is_skipped and has_statistics[index])]


def find_absent_heads(
    trunk_outputs: Mapping[int, TrunkOutput], is_head_class: Tensor, threshold: float
) -> Tensor:
    """Return for each key of `trunk_outputs` whether that head's classes are absent."""
    peaks = torch.stack(
        [
            (output.cell_posteriors @ is_head_class[index].float()).max()
            for index, output in trunk_outputs.items()
        ]
    )
    return peaks < peaks.max().clamp(max=threshold)
