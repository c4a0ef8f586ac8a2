"""A minimal kernel, whose launch tests Triton's compiler, C launcher and driver bindings."""

import torch
import triton
import triton.language as tl


def launch_probe_kernel(device: torch.device) -> None:
    output = torch.empty(1, dtype=torch.int32, device=device)
    with torch.cuda.device_of(output):
        probe_kernel[(1,)](output)


@triton.jit
def probe_kernel(output_ptr):  # type: ignore[no-untyped-def]
    tl.store(output_ptr, 1)
