"""A simulated CUDA device, which enforces CUDA's device rules on a CPU build of PyTorch.

It does not simulate CUDA's kernels, autocast rules, streams, memory use, Inductor or NCCL.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import pytest

from simulated_cuda.device_rules import SimulatedCuda
from simulated_cuda.patches import patch_pytorch


@contextmanager
def simulate_cuda() -> Iterator[SimulatedCuda]:
    with pytest.MonkeyPatch.context() as patch, SimulatedCuda() as simulator:
        patch_pytorch(patch, simulator)
        yield simulator
