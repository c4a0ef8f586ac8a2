"""Simulated CUDA graphs, which record operators and replay them on the same storages."""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from simulated_cuda.device_tags import list_tensors, suspend_simulation


class RecordedGraph(TorchDispatchMode):
    """Replaces `torch.cuda.CUDAGraph`. A capture has no side effect, and may not synchronize."""

    def __init__(self, simulator):
        super().__init__()
        self.simulator, self.calls, self.initial_values, self.replay_count = simulator, [], {}, 0

    def register_generator_state(self, generator):
        pass

    def pool(self):
        return 0, 1

    def capture_begin(self, **_):
        self.simulator.is_capturing = True
        self.__enter__()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        for tensor in list_tensors((*args, *kwargs.values())):
            if (storage := tensor.untyped_storage())._cdata not in self.initial_values:
                with suspend_simulation():
                    self.initial_values[storage._cdata] = storage, storage.clone()
        outputs = operator(*args, **kwargs)
        if not operator.is_view and operator.namespace != "profiler":
            with suspend_simulation():
                call = tree_map_only(torch.Tensor, lambda t: t.data, (args, kwargs, outputs))
            self.calls.append((operator, *call))
        return outputs

    def capture_end(self):
        self.__exit__(None, None, None)
        self.simulator.is_capturing = False
        with suspend_simulation():
            for storage, initial_value in self.initial_values.values():
                storage.copy_(initial_value)

    def replay(self):
        self.replay_count += 1
        with suspend_simulation(), torch.no_grad():
            for operator, args, kwargs, outputs in self.calls:
                results = list_tensors(operator(*args, **kwargs))
                for output, result in zip(list_tensors(outputs), results, strict=True):
                    if output.data_ptr() != result.data_ptr():
                        output.copy_(result)


def patch_cuda_graphs(patch, simulator):
    """Replace CUDA's graphs and streams, and return the list that collects each new graph."""
    graphs = []

    def create_graph():
        graphs.append(RecordedGraph(simulator))
        return graphs[-1]

    def convolve_and_add(x, weight, residual, alpha, *args):
        return (F.conv2d(x, weight, *args) + alpha * residual).relu()

    replacements = {
        "cuda.CUDAGraph": create_graph,
        "cuda.Stream": Mock(),
        "cuda.current_stream": Mock(),
        "cuda.stream": nullcontext,
        "cuda.device": nullcontext,
        "cuda.get_sync_debug_mode": lambda: simulator.sync_debug_mode,
        "cuda.set_sync_debug_mode": lambda mode: setattr(simulator, "sync_debug_mode", mode),
        "cudnn_convolution_relu": lambda *args: F.conv2d(*args).relu(),
        "cudnn_convolution_add_relu": convolve_and_add,
    }
    for name, value in replacements.items():
        patch.setattr(f"torch.{name}", value)
    return graphs
