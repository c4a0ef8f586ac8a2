"""Replacements for the PyTorch functions that select a device before dispatch."""

import threading
from contextlib import nullcontext
from functools import partial

import timm  # noqa: F401  (these store references to PyTorch's functions on import)
import torch
import torch._dynamo
import torch.utils.tensorboard
from torch import Tensor

from simulated_cuda.device_tags import get_tag, set_tag, suspend_simulation

CUDA_DEVICE, CPU_DEVICE = torch.device("cuda:0"), torch.device("cpu")
MEMORY_BYTES = 2**34
FACTORY_NAMES = {
    torch: """tensor as_tensor empty zeros ones full arange linspace eye rand randn randint randperm
        empty_like zeros_like ones_like full_like rand_like randn_like""",
    Tensor: "new_tensor new_empty new_zeros new_ones new_full",
}
CONSTANT_RESULTS = {
    "torch.cuda.is_available": True,
    "torch.cuda.device_count": 1,
    "torch.cuda.get_device_name": "simulated",
    "torch.cuda.get_device_capability": (9, 0),
    "torch.cuda.device_of": nullcontext(),
    "torch.accelerator.is_available": True,
    "torch.accelerator.current_accelerator": CUDA_DEVICE,
    "torch.accelerator.current_device_index": 0,
    "torch.accelerator.set_device_index": None,
    "torch.accelerator.device_index": nullcontext(),
}


def patch_pytorch(patch, simulator):
    """Apply the replacements through the `MonkeyPatch` `patch`."""

    def wrap_attribute(owner, name, wrapper):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    for owner, names in FACTORY_NAMES.items():
        for name in names.split():
            wrap_attribute(owner, name, partial(_create_tensor, simulator))
    wrap_attribute(Tensor, "to", partial(_move_tensor, simulator))
    wrap_attribute(Tensor, "tolist", partial(_convert_to_list, simulator))
    wrap_attribute(Tensor, "numpy", _convert_to_numpy)
    wrap_attribute(Tensor, "__deepcopy__", _copy_tensor)
    wrap_attribute(torch, "Generator", partial(_create_generator, simulator))
    wrap_attribute(torch._C, "_group_tensors_by_device_and_dtype", _group_tensors)
    wrap_attribute(threading.Thread, "_bootstrap_inner", partial(_run_thread, simulator))
    for name in ("autocast", "is_autocast_enabled", "get_autocast_dtype"):
        wrap_attribute(torch, name, _call_with_cpu_device_type)
    patch.setattr(Tensor, "cpu", lambda tensor: tensor.to("cpu"))
    patch.setattr(Tensor, "cuda", lambda tensor: tensor.to("cuda"))
    patch.setattr(Tensor, "pin_memory", _pin_memory)
    patch.setattr(Tensor, "is_cuda", property(lambda tensor: get_tag(tensor) == "cuda"))
    patch.setattr(Tensor, "device", property(_get_device))
    for name, value in CONSTANT_RESULTS.items():
        patch.setattr(name, partial(lambda value, *_, **__: value, value))
    patch.setattr(
        "torch.cuda.mem_get_info",
        lambda _: (simulator.free_memory_fraction * MEMORY_BYTES, MEMORY_BYTES),
    )
    registry = [
        (0, _get_storage_location, _restore_storage),
        *torch.serialization._package_registry,
    ]
    patch.setattr(torch.serialization, "_package_registry", registry)


def _get_device(tensor):
    return CUDA_DEVICE if tensor.is_cuda else torch._C.TensorBase.device.__get__(tensor)


def _create_tensor(simulator, original, *args, device=None, **kwargs):
    name = original.__name__
    has_source = name.startswith("new_") or (
        name.endswith(("like", "tensor")) and isinstance(args[0], Tensor)
    )
    tag = torch.device(device or (args[0].device if has_source else "cpu")).type
    simulator.check_generator(kwargs.get("generator"), tag)
    if name == "as_tensor" and has_source:
        return args[0].to(tag, kwargs.get("dtype"))
    if name.endswith("tensor") and tag == "cuda":
        simulator.check_synchronization("a copy to cuda")
    return set_tag(original(*args, device="cpu" if tag == "cuda" else device, **kwargs), tag)


def _move_tensor(simulator, original, tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    device = args[0].device if args and isinstance(args[0], Tensor) else device or tensor.device
    is_transfer = device.type != tensor.device.type
    if is_transfer and not non_blocking:
        simulator.check_synchronization(f"a copy to {device.type}")
    host_device = CPU_DEVICE if device.type == "cuda" else device
    result = original(
        tensor, host_device, dtype, copy=copy or is_transfer, memory_format=memory_format
    )
    return set_tag(result, device.type)


def _convert_to_list(simulator, original, tensor):
    if tensor.is_cuda:
        simulator.check_synchronization("tolist")
    return original(tensor)


def _check_is_cpu(tensor):
    if tensor.is_cuda:
        raise TypeError("expected a cpu tensor, but got cuda:0")


def _convert_to_numpy(original, tensor, **kwargs):
    _check_is_cpu(tensor)
    return original(tensor, **kwargs)


def _pin_memory(tensor, *_):
    """Like PyTorch's, it keeps the strides, and so rejects overlapping ones."""
    _check_is_cpu(tensor)
    return set_tag(tensor.new_empty_strided(tensor.shape, tensor.stride()), "cpu").copy_(tensor)


def _copy_tensor(original, tensor, memo):
    tag = get_tag(tensor)
    with suspend_simulation():
        return set_tag(original(tensor, memo), tag)


def _create_generator(simulator, original, device="cpu"):
    generator = original()
    if torch.device(device).type == "cuda":
        simulator.cuda_generators[generator._cdata] = generator
    return generator


def _group_tensors(original, *args):
    return {(group[0][0][0].device, dtype): group for (_, dtype), group in original(*args).items()}


def _run_thread(simulator, original, thread):
    with simulator:  # a dispatch mode is thread-local
        original(thread)


def _call_with_cpu_device_type(original, _="cpu", *args, **kwargs):
    return original("cpu", *args, **kwargs)


def _get_storage_location(storage):
    return "cuda:0" if getattr(storage, "device_tag", "") == "cuda" else None


def _restore_storage(storage, location):
    storage.device_tag = location.partition(":")[0]
    return storage
