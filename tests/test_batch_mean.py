"""Tests of `batch_mean` under gradient accumulation: its value and its errors."""

import pytest
import torch

from adapt.modeling.shares import MicroBatchContext, average_normalizers, batch_mean


# `batch_mean` identifies a call by its source line, so these are two distinct call sites.
def normalize_targets(count):
    return batch_mean(count)


def normalize_queries(count):
    return batch_mean(10 * count)


CALLS = [normalize_targets, normalize_queries]
MISMATCHED_CALLS = [
    pytest.param(CALLS[::-1], r"call 0 is .*:\d+ in one pass and .*:\d+ in another", id="order"),
    pytest.param([*CALLS, normalize_targets], r"call 2 is missing in one pass", id="more"),
    pytest.param(CALLS[:1], r"call 1 is .*:\d+ in one pass and missing in another", id="fewer"),
]


def run_forward_pass(calls, index, count, normalizers=None):
    """Run `calls` on `count` as micro-batch `index` of 2. Return the context and the results."""
    context = MicroBatchContext(index, num_micro_batches=2, precomputed_normalizers=normalizers)
    with context.activate():
        return context, [call(torch.tensor(count)).item() for call in calls]


@pytest.fixture
def normalizers():
    """The result of the first pass over two micro-batches with counts 2 and 6."""
    contexts = [run_forward_pass(CALLS, index, count)[0] for index, count in enumerate([2.0, 6.0])]
    return average_normalizers(contexts)


def test_second_pass_returns_mean_over_micro_batches(normalizers):
    _, actual = run_forward_pass(CALLS, 0, 2.0, normalizers)
    assert actual == [4, 40]


@pytest.mark.parametrize(("calls", "message"), MISMATCHED_CALLS)
def test_different_calls_between_passes_raise_runtime_error(normalizers, calls, message):
    with pytest.raises(RuntimeError, match=message):
        run_forward_pass(calls, 0, 2.0, normalizers)


@pytest.mark.parametrize(("calls", "message"), MISMATCHED_CALLS)
def test_different_calls_between_micro_batches_raise_runtime_error(calls, message):
    contexts = [run_forward_pass(CALLS, 0, 2.0)[0], run_forward_pass(calls, 1, 6.0)[0]]
    with pytest.raises(RuntimeError, match=message):
        average_normalizers(contexts)


def test_count_requiring_gradient_raises_only_under_accumulation():
    count = torch.tensor(3.0, requires_grad=True)
    with MicroBatchContext(num_micro_batches=1).activate():
        assert batch_mean(count) == 3
    with (
        MicroBatchContext(num_micro_batches=2).activate(),
        pytest.raises(RuntimeError, match=r"test_batch_mean\.py:\d+: `count` requires a gradient"),
    ):
        batch_mean(count)
