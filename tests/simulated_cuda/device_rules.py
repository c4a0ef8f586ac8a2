"""A dispatch mode that propagates device tags, and raises where a CUDA operator would."""

import os
import warnings
from functools import cache

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_cuda.device_tags import get_tag, list_tensors, set_tag, suspend_simulation

INDEX_OPERATORS = {"index", "index_put", "index_put_", "_index_put_impl_"}
SCALAR_OPERATORS = {*INDEX_OPERATORS, "fill_", "masked_fill", "masked_fill_", "floor_divide"}
SYNC_OPERATORS = {"_local_scalar_dense", "nonzero", "bincount", "_unique2", "equal"}
FLOAT_OPERATORS = {"mm", "bmm", "addmm", "mv", "dot", "avg_pool2d", "max_pool2d_with_indices"}


class SimulatedCuda(TorchDispatchMode):
    """The state of the simulated device.

    Attributes:
        operator_count: The number of operators that ran on the device.
        runs_gpu_branches: Whether `adapt::` operators take their GPU branch, not their CPU kernel.
        free_memory_fraction: What `torch.cuda.mem_get_info` reports.
    """

    def __init__(self):
        super().__init__()
        self.operator_count, self.runs_gpu_branches, self.free_memory_fraction = 0, False, 1.0
        self.is_capturing, self.sync_debug_mode = False, 0
        self.process_id, self.cuda_generators = os.getpid(), {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        inputs = list_tensors((*args, *kwargs.values()))
        tags = [get_tag(tensor) for tensor in inputs]
        tag = "cuda" if "cuda" in tags else "cpu" if "cpu" in tags else "any"
        if name == "copy_" and get_tag(args[0]) != "any":
            tag = get_tag(args[0])
        elif tag == "cuda":
            self.operator_count += 1
            self._check_kernel(operator, name, args, inputs[0])
            cpu_inputs = [tensor for tensor, t in zip(inputs, tags, strict=True) if t == "cpu"]
            self._check_operands(operator, name, args, cpu_inputs)
        if inputs:
            self.check_generator(kwargs.get("generator"), tag)
        if operator.namespace != "adapt" or tag != "cuda":
            outputs = operator(*args, **kwargs)
            if name == "native_group_norm" and tag == "cuda":  # CUDA has no channels-last kernel
                outputs = outputs[0].contiguous(), *outputs[1:]
            return set_tag(outputs, tag)
        if self.runs_gpu_branches:
            with self:
                return OPDEFS[operator.name()]._init_fn(*args, **kwargs)
        with suspend_simulation():
            return set_tag(operator(*args, **kwargs), tag)

    def check_generator(self, generator, tag):
        if generator is not None and (generator._cdata in self.cuda_generators) != (tag == "cuda"):
            raise RuntimeError(f"expected a {tag} generator for a {tag} tensor")

    def check_synchronization(self, name):
        if self.is_capturing:
            raise RuntimeError(f"{name} is not permitted while a CUDA stream is capturing")
        if self.sync_debug_mode == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    def _check_kernel(self, operator, name, args, first_input):
        if os.getpid() != self.process_id:
            raise RuntimeError(f"{operator} uses CUDA in a forked subprocess")
        if "mkldnn" in name or (name in FLOAT_OPERATORS and not first_input.is_floating_point()):
            raise RuntimeError(f"{operator} has no CUDA kernel for {first_input.dtype}")
        if name == "_fused_adamw_":
            for tensors in zip(*args[:4], strict=True):
                if len({tensor.squeeze().stride() for tensor in tensors}) > 1:
                    raise RuntimeError(f"{operator} needs equal strides in a parameter's state")

    def _check_operands(self, operator, name, args, cpu_inputs):
        indices = list_tensors(args[1]) if name in INDEX_OPERATORS else []
        if name in SYNC_OPERATORS or any(t.dtype == torch.bool or not t.is_cuda for t in indices):
            self.check_synchronization(name)
        for tensor in cpu_inputs:
            is_output = name.endswith("_") and tensor is args[0]
            is_scalar = _accepts_cpu_scalars(operator) and not tensor.ndim and not is_output
            if not is_scalar and not any(tensor is index for index in indices):
                raise RuntimeError(f"{operator} got cuda:0 and cpu {list(tensor.shape)} tensors")


@cache
def _accepts_cpu_scalars(operator):
    is_pointwise = torch.Tag.pointwise in operator.tags
    return is_pointwise or operator.overloadpacket.__name__ in SCALAR_OPERATORS
