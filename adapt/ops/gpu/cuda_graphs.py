"""CUDA graph capture and replay for a function of tensors, with one graph per input signature."""

import logging
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from adapt.ops.execution import collect_graph_constants

logger = logging.getLogger(__name__)

MAX_GRAPHS = 32  # each holds its inputs and outputs; further shapes run eagerly
SYNC_WARNING = "called a synchronizing CUDA operation"
_LOCK = threading.RLock()  # all graphs share the capture stream


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any
    constants: list[object]  # cached tensors that the graph reads


class GraphCache:
    """Runs a function eagerly twice for each set of input shapes, then replays it as a graph.

    Every call executes the function's device work exactly once, so it may update weights. Its
    Python code does not run in a replay. A function that synchronizes with the host is not
    captured.
    """

    def __init__(self, device: torch.device, generator: torch.Generator | None = None) -> None:
        """Create an empty cache. `generator` is a non-default generator that the function uses."""
        self.device, self.generator = device, generator
        self.graphs: dict[object, CapturedGraph] = {}
        self.seen_keys: set[object] = set()
        self.is_capturable = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Reconstruct as an empty cache, because a CUDA graph cannot be copied or pickled."""
        return GraphCache, (self.device, self.generator)

    def run[Result](self, function: Callable[..., Result], *inputs: Any) -> Result:
        """Return `function(*inputs)`. Inputs and result are tensors in nested tuples or dicts."""
        key = tuple((tensor.shape, tensor.dtype) for tensor in tree_leaves(inputs))
        with _LOCK, torch.cuda.device(self.device):
            if key not in self.graphs:
                return self._run_eagerly(function, self._copy_to_device(inputs), key)
            captured = self.graphs[key]
            for static_input, tensor in zip(captured.inputs, tree_leaves(inputs), strict=True):
                static_input.copy_(tensor, non_blocking=True)
            captured.graph.replay()
            # The graphs share one memory pool, so the next replay may overwrite these outputs.
            return tree_map_only(Tensor, Tensor.clone, captured.outputs)

    def _copy_to_device(self, inputs: Any) -> Any:
        return tree_map_only(
            Tensor, lambda t: t.to(self.device, non_blocking=True, copy=True), inputs
        )

    def _run_eagerly(self, function: Callable[..., Any], inputs: Any, key: object) -> Any:
        """Run `function` eagerly, and capture it after the second call with this `key`.

        The first call compiles kernels and fills caches, so the capture caches no tensor from the
        graph's memory pool.
        """
        if not self.is_capturable or len(self.graphs) == MAX_GRAPHS:
            return function(*inputs)
        with _use_capture_stream(self.device), collect_graph_constants([]):
            if key not in self.seen_keys:
                self.seen_keys.add(key)
                return function(*inputs)
            with _record_synchronizations() as locations:
                outputs = function(*inputs)
        if locations:
            self._disable_capture(f"{locations[0]} synchronizes with the GPU")
            return outputs
        try:
            self.graphs[key] = self._capture(function, inputs)
        except torch.OutOfMemoryError:  # `function` has run, so the caller must not repeat it
            self._disable_capture("its capture ran out of memory")
        return outputs

    def _disable_capture(self, reason: str) -> None:
        self.is_capturable = False
        logger.warning("No CUDA graph is used: %s", reason)

    def _capture(self, function: Callable[..., Any], inputs: Any) -> CapturedGraph:
        graph = torch.cuda.CUDAGraph()
        constants: list[object] = []
        torch.clear_autocast_cache()  # a caller's autocast context may hold the warm-up's casts
        if self.generator is not None:
            graph.register_generator_state(self.generator)
        pool = next((captured.graph.pool() for captured in self.graphs.values()), None)
        if pool is None:
            torch.cuda.empty_cache()  # a new pool cannot reuse the blocks that the warm-up freed
        with _use_capture_stream(self.device), collect_graph_constants(constants):
            # Thread-local, because a data loader's pin-memory thread calls CUDA concurrently.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                outputs = function(*inputs)
            except BaseException:
                with suppress(RuntimeError):  # it would mask the original exception
                    graph.capture_end()
                raise
            graph.capture_end()
        torch.clear_autocast_cache()
        return CapturedGraph(graph, tree_leaves(inputs), outputs, constants)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _use_capture_stream(device: torch.device) -> Iterator[None]:
    """Switch to the side stream for warm-up and capture. The default stream is not capturable."""
    stream, current_stream = _get_capture_stream(device), torch.cuda.current_stream()
    stream.wait_stream(current_stream)
    with torch.cuda.stream(stream):
        yield
    current_stream.wait_stream(stream)


@contextmanager
def _record_synchronizations() -> Iterator[list[str]]:
    """Yield a list that collects the source locations of this thread's host synchronizations."""
    locations: list[str] = []
    previous_mode, thread_id = torch.cuda.get_sync_debug_mode(), threading.get_ident()

    def record_warning(
        message: object, category: object, filename: str, line: int, *_: Any
    ) -> None:
        if SYNC_WARNING in str(message) and threading.get_ident() == thread_id:
            locations.append(f"{filename}:{line}")

    with warnings.catch_warnings():
        warnings.filterwarnings("always", SYNC_WARNING)
        warnings.showwarning = record_warning  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield locations
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
