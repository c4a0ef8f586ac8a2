"""The CPU kernel of `select_points`. See that function for the shapes."""

import numpy as np
from numba import prange

from adapt.ops.cpu.jit import jit_parallel

MAGNITUDE_MASK = 2**31 - 1  # without the sign bit, float bit patterns sort like their values
BIN_SHIFT = 18  # the bits from this position up are the histogram bin index


@jit_parallel
def select_by_histogram(bits, is_valid, num_candidates, k, indices):  # type: ignore[no-untyped-def]
    for row in prange(len(bits)):
        if not is_valid[row]:
            indices[row, :k] = np.arange(k)
            continue
        magnitudes = bits[row, :num_candidates] & np.int32(MAGNITUDE_MASK)
        histogram = np.zeros((MAGNITUDE_MASK >> BIN_SHIFT) + 1, np.int32)
        for magnitude in magnitudes:
            histogram[np.uint32(magnitude) >> BIN_SHIFT] += 1
        last_bin = np.searchsorted(np.cumsum(histogram), k)  # contains the k-th value
        # Branchless compaction: always write the index, and advance the cursor conditionally.
        below = np.empty(num_candidates + 1, np.int32)
        tied = np.empty(num_candidates + 1, np.int32)
        num_below = num_tied = 0
        for i in range(num_candidates):
            below[np.uint32(num_below)] = tied[np.uint32(num_tied)] = i
            num_below += magnitudes[i] >> BIN_SHIFT < last_bin
            num_tied += magnitudes[i] >> BIN_SHIFT == last_bin
        indices[row, :num_below] = below[:num_below]
        indices[row, num_below:k] = tied[np.argsort(magnitudes[tied[:num_tied]])[: k - num_below]]
