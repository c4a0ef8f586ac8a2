"""Settings of the C allocator. They affect the whole process, so only the commands apply them."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_MAX = -1, -2, -4  # from glibc's malloc.h


def configure_malloc() -> None:
    """Make glibc reuse large blocks, which it would otherwise unmap and page-fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)  # never trim the heap
        mallopt(M_TOP_PAD, 2**26)
