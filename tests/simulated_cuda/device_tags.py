"""The simulated device of a tensor. Values stay in host memory, and each storage has a tag.

The tag is "cpu", "cuda" or "any". The last matches both, and marks a tensor that C++ code allocated
without an input.
"""

import threading
from contextlib import contextmanager

from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes


class _ThreadState(threading.local):
    is_suspended = False


_thread_state = _ThreadState()


def list_tensors(value):
    """Return the dense tensors in nested lists and tuples. It is faster than `tree_leaves`."""
    if isinstance(value, Tensor):
        return [] if value.is_mkldnn else [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in list_tensors(item)]
    return []


def get_tag(tensor):
    if _thread_state.is_suspended or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_mkldnn:
        return "cpu"
    return getattr(tensor.untyped_storage(), "device_tag", "cpu")


def set_tag(values, tag):
    for tensor in list_tensors(values):
        tensor.untyped_storage().device_tag = tag
    return values


@contextmanager
def suspend_simulation():
    """Make every tensor a CPU tensor in this thread, to run a kernel on the host."""
    was_suspended, _thread_state.is_suspended = _thread_state.is_suspended, True
    try:
        with _disable_current_modes():
            yield
    finally:
        _thread_state.is_suspended = was_suspended
