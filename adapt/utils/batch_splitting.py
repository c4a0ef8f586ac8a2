"""Inference in smaller batches when a GPU runs out of memory."""

import gc
import logging
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch

logger = logging.getLogger(__name__)


class BatchSplitter:
    """Halves `max_batch_size` whenever memory runs out, and keeps it for later batches."""

    def __init__(self) -> None:
        self.max_batch_size = sys.maxsize

    def run[Item, Result](
        self, function: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]
    ) -> list[Result]:
        """Return `function(items)`, where `function` returns one result for each item.

        Raises:
            torch.OutOfMemoryError: A single item does not fit.
        """
        results: list[Result] = []
        while batch := items[len(results) :][: self.max_batch_size]:
            with suppress(torch.OutOfMemoryError):
                results += function(batch)
                continue
            if len(batch) == 1:
                raise torch.OutOfMemoryError(
                    "CUDA out of memory in inference on one image; lower INPUT.MIN_SIZE_TEST, "
                    "segment smaller tiles with --tile, or set MODEL.DEVICE cpu"
                )
            self.max_batch_size = (len(batch) + 1) // 2
            logger.warning(
                "CUDA out of memory on %d images at a time; continuing with %d",
                *(len(batch), self.max_batch_size),
            )
            gc.collect()  # reference cycles in the traceback retain the failed pass's tensors
        return results
