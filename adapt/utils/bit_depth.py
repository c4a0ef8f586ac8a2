"""Conversion of 16-bit samples to 8 bits."""

import numpy as np
from numpy.typing import NDArray

from adapt.errors import InputError

MIN_16_BIT_MAXIMUM = 2**14  # a lower maximum suggests 8- to 14-bit data in 16-bit samples


def convert_to_8_bits(
    samples: NDArray[np.uint16], source: object, nodata: float = 0
) -> NDArray[np.uint8]:
    """Return the high bytes of `samples`. Samples equal to `nodata` do not count for the range."""
    is_valid = samples != nodata
    maximum = int(samples.max(initial=0, where=is_valid))
    # A dark image that was scaled up from 8 bits has only multiples of 257.
    if maximum < MIN_16_BIT_MAXIMUM and np.any(samples % 257, where=is_valid):
        check_16_bit_range(maximum, source)
    return np.right_shift(samples, 8, out=np.empty(samples.shape, np.uint8), casting="unsafe")


def check_16_bit_range(maximum: int, source: object) -> None:
    """Reject a low `maximum`: per-image normalization would vary the gain within a data set."""
    if maximum < MIN_16_BIT_MAXIMUM:
        raise InputError(
            f"{source} has 16-bit samples in the range 0 to {maximum}, so its bit depth is "
            "ambiguous; scale it to the range 0 to 65535, or save it in 8 bits"
        )
