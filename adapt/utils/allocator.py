"""Process-wide settings of the C allocator and the cycle collector, which commands apply."""

import atexit
import ctypes
import gc
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h


def configure_malloc() -> None:
    """Make glibc reuse large blocks, which it would otherwise unmap and page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)  # never trim the heap
        mallopt(M_TOP_PAD, 2**26)


def release_free_memory() -> None:
    """Return the heap's free pages to the OS, before an allocation that they are too small for."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def suspend_garbage_collection() -> Iterator[None]:
    """Run a block that creates long-lived objects, with no collection pass in it or at exit."""
    atexit.register(_skip_final_collection)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()  # with `unfreeze`, it moves all objects to the oldest generation
        gc.unfreeze()
        gc.enable()


def _skip_final_collection() -> None:
    if "triton" not in sys.modules:  # its bindings would report the frozen objects as leaks
        gc.freeze()
