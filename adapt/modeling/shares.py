"""Loss normalizers and random points that do not depend on how a batch is split.

A micro-batch is the part of a batch that one process runs in one accumulation step. Losses give the
same gradient for every split if they divide by `batch_mean` and sample with
`sample_uniform_points`.
"""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor


class Normalizer(NamedTuple):
    call_site: str  # the file and line that called `batch_mean`
    value: Tensor


@dataclass
class MicroBatchContext:
    """The state of one forward pass over the images `batch[index::num_micro_batches]`."""

    index: int = 0
    num_micro_batches: int = 1
    generator: torch.Generator | None = None  # has the same state for every micro-batch
    # Under accumulation, the results of the `batch_mean` calls, from `average_normalizers`.
    precomputed_normalizers: Sequence[Normalizer] | None = None
    recorded_normalizers: list[Normalizer] = field(default_factory=list)

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the context of `batch_mean` and `sample_uniform_points` within the block."""
        token = _ACTIVE_CONTEXT.set(self)
        try:
            yield
        finally:
            _ACTIVE_CONTEXT.reset(token)
        if self.precomputed_normalizers is not None:
            _check_same_calls(self.precomputed_normalizers, self.recorded_normalizers)


_ACTIVE_CONTEXT: ContextVar[MicroBatchContext] = ContextVar("micro_batch_context")


def batch_mean(count: Tensor, at_least: float = 1) -> Tensor:
    """Return the mean of `count` over all micro-batches of the current batch.

    Under accumulation, a first pass without gradients records every call, and the second pass
    receives the means in call order. Across processes, each call is a collective operation.
    Therefore every forward pass must make the same calls in the same order, whatever its data.

    Args:
        count: This micro-batch's count. It must not require a gradient.
        at_least: The lower bound on the sum of `count` over the micro-batches.

    Raises:
        RuntimeError: The batch is split, and `count` requires a gradient or the calls differ
            between this process's passes.
    """
    context, caller = _ACTIVE_CONTEXT.get(MicroBatchContext()), sys._getframe(1)
    call_site = f"{caller.f_code.co_filename}:{caller.f_lineno}"
    if count.requires_grad and context.num_micro_batches > 1:
        raise RuntimeError(f"batch_mean at {call_site}: `count` requires a gradient; detach it")
    if context.precomputed_normalizers is None:
        if dist.is_initialized():
            count = count / dist.get_world_size()
            dist.all_reduce(count)
    elif (call_index := len(context.recorded_normalizers)) < len(context.precomputed_normalizers):
        count = context.precomputed_normalizers[call_index].value  # `activate` checks the calls
    context.recorded_normalizers.append(Normalizer(call_site, count))
    return count.clamp(min=at_least / context.num_micro_batches)


def average_normalizers(contexts: Sequence[MicroBatchContext]) -> list[Normalizer]:
    """Return the mean of each `batch_mean` call over the forward passes of `contexts`."""
    recorded = [context.recorded_normalizers for context in contexts]
    for normalizers in recorded[1:]:
        _check_same_calls(recorded[0], normalizers)
    return [
        Normalizer(calls[0].call_site, torch.stack([call.value for call in calls]).mean(0))
        for calls in zip(*recorded, strict=True)
    ]


def sample_uniform_points(batch_size: int, num_points: int, device: torch.device) -> Tensor:
    """Return coordinates [B, P, 2] in 0..1. An image's points are the same for every split."""
    context = _ACTIVE_CONTEXT.get(MicroBatchContext())
    shape = batch_size * context.num_micro_batches, num_points, 2
    points = torch.rand(*shape, device=device, generator=context.generator)
    return points[context.index :: context.num_micro_batches]


def _check_same_calls(expected: Sequence[Normalizer], actual: Sequence[Normalizer]) -> None:
    call_sites = ([call.call_site for call in calls] for calls in (expected, actual))
    for index, (expected_site, actual_site) in enumerate(
        zip_longest(*call_sites, fillvalue="missing")
    ):
        if expected_site != actual_site:
            raise RuntimeError(
                f"batch_mean must be called in the same order in every forward pass, but call "
                f"{index} is {expected_site} in one pass and {actual_site} in another"
            )
