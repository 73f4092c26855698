"""The C library's allocator."""

import ctypes
import os
import platform
from functools import cache


@cache
def keep_freed_memory() -> None:
    """glibc hands large blocks back at once, so every update would fault its tensors' pages in anew. This lasts."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-3, 32 * 2**20)  # M_MMAP_THRESHOLD, at its largest
        mallopt(-1, 256 * 2**20)  # M_TRIM_THRESHOLD
