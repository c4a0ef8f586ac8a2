"""CUDA graphs of a module's inference, discarded when the module changes."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from adapt.ops.gpu.cuda_graphs import GraphCache

SCALAR_TYPES = bool, int, float, str, type(None)


class ModuleGraphs:
    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self.cache: GraphCache | None = None
        self.state: list[object] = []

    def run[Result](self, module: nn.Module, function: Callable[..., Result], x: Tensor) -> Result:
        """Return `function(x)`, which may read `module`. A submodule hook forces eager mode."""
        state = [value for value in vars(module).values() if type(value) in SCALAR_TYPES]
        modules = [module]
        # This traversal is faster than `parameters()`, which builds every tensor's name.
        for child in modules:
            if child is not module and has_hooks(child):
                return function(x)
            modules += [m for m in child._modules.values() if m is not None]
            for tensor in (*child._parameters.values(), *child._buffers.values()):
                if tensor is not None:
                    state += tensor.data_ptr(), tensor._version
        if self.cache is None or state != self.state:
            self.cache, self.state = GraphCache(x.device), state
        # Static inputs allocated in inference mode could not be written outside it.
        with torch.inference_mode(False), torch.no_grad():
            return self.cache.run(function, x)


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` has hooks, which a graph replay would skip."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
