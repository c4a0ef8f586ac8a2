"""Context that selects how a function executes: eagerly, compiled, or in a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

RECOMPILE_LIMIT = 64  # the steps of a protocol differ in their shapes and trainable parameters

_COMPILE_ENABLED = ContextVar("compile_enabled", default=False)
_GRAPH_CONSTANTS: ContextVar[list[object] | None] = ContextVar("graph_constants", default=None)


@contextmanager
def enable_compilation(enabled: bool) -> Iterator[None]:
    """Run the `compilable` functions through `torch.compile` within this context."""
    with _set_variable(_COMPILE_ENABLED, enabled):
        yield


def compilable[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Mark a memory-bound region for `enable_compilation`.

    A single-layer region is compiled once for all layers, which is faster than compiling the model.
    """

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling() or not _COMPILE_ENABLED.get():
            return function(*args, **kwargs)
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            return _compile_function(function)(*args, **kwargs)

    return wrapper


@cache
def _compile_function[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    return torch.compile(function, dynamic=False)


@contextmanager
def collect_graph_constants(constants: list[object]) -> Iterator[None]:
    """Mark a call as the warm-up or capture of a CUDA graph, which retains `constants`."""
    with _set_variable(_GRAPH_CONSTANTS, constants):
        yield


def retain_for_graph[Value](value: Value) -> Value:
    """Return a cached `value`, and keep it allocated for as long as a CUDA graph reads it."""
    if (constants := _GRAPH_CONSTANTS.get()) is not None:
        constants.append(value)
    return value


def is_recording_graph() -> bool:
    """Return whether this call is the warm-up or the capture of a CUDA graph."""
    return _GRAPH_CONSTANTS.get() is not None


def allows_dynamic_shapes(x: Tensor) -> bool:
    """Return whether shapes may depend on the values of `x`, which requires a host sync."""
    return not (x.is_meta or _COMPILE_ENABLED.get() or is_recording_graph())


@contextmanager
def enable_tf32(enabled: bool) -> Iterator[None]:
    """Use TF32 for fp32 matrix products on a GPU, as PyTorch does for convolutions by default."""
    matmul = torch.backends.cuda.matmul
    if not enabled or matmul.fp32_precision == "tf32":
        yield
        return
    matmul.allow_tf32 = True  # unlike `fp32_precision`, it sets the flag that Inductor reads too
    try:
        yield
    finally:
        matmul.allow_tf32 = False


@contextmanager
def _set_variable(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
