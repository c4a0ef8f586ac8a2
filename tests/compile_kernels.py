"""Compile each Triton kernel for sm_80 and sm_90 at the default model's sizes, without a GPU."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from adapt.ops.gpu.assignment_triton import assignment_kernel
from adapt.ops.gpu.deformable_triton import sampling_kernel
from adapt.ops.gpu.pixel_assignment_triton import pixel_assignment_kernel
from adapt.ops.gpu.probe_triton import probe_kernel
from adapt.ops.gpu.topk_triton import selection_kernel

SAMPLING_INPUT_TYPES = [*["*bf16"] * 3, "*fp32", "*i64", "*bf16"]
SAMPLING_SIZES = ["i32", 8, 3, 4, 32, 32, 32, 16]
MAP_SIZE_TYPES = ["i32"] * 8
# Each kernel's number of warps, and a type or a constant for each of its arguments.
KERNEL_SPECS = [
    (probe_kernel, 4, ["*i32"]),
    (assignment_kernel, 1, ["*fp32", "*i64", "*i64", "i32", "i32", "i32", 128]),
    (selection_kernel, 16, ["*i32", "*i1", "*i32", *["i32"] * 4, 32768, 8192, 4096]),
    (sampling_kernel, 4, [*SAMPLING_INPUT_TYPES, None, None, None, *SAMPLING_SIZES]),
    (sampling_kernel, 4, [*SAMPLING_INPUT_TYPES, "*fp32", "*bf16", "*bf16", *SAMPLING_SIZES]),
    (
        pixel_assignment_kernel,
        4,
        ["*fp32", "*fp32", "*i1", "*i32", "*i32", *MAP_SIZE_TYPES, 100, 0, 16, 32],
    ),
    (
        pixel_assignment_kernel,
        4,
        ["*fp32", "*fp32", None, "*i32", "*i32", *MAP_SIZE_TYPES, 200, 100, 16, 32],
    ),
]

for kernel, num_warps, arguments in KERNEL_SPECS:
    arguments_by_name = dict(zip(kernel.arg_names, arguments, strict=True))
    constants = {
        name: value for name, value in arguments_by_name.items() if not isinstance(value, str)
    }
    source = ASTSource(kernel, arguments_by_name | dict.fromkeys(constants, "constexpr"), constants)
    for capability in (80, 90):
        binary = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": num_warps})
        print(f"{kernel.__name__} sm_{capability}: {len(binary.asm['cubin'])} bytes")
