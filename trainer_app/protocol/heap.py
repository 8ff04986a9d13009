"""Tells glibc which freed tensors a rank is to keep, and which to hand back to the kernel.

A tensor that was handed back costs a page fault for every 4 kB when the next step makes it again.
One that is kept leaves a hole in the heap, which glibc often cannot fill with one of equal size.
"""

import ctypes
import functools
import mmap
import os
import platform

MOST_KEPT = 32 * 2**20  # bytes; glibc's own limit
LEAST_HANDED_BACK = 2**20

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_MADV_HUGEPAGE = 14


def keep_freed_below(size: int) -> None:
    """Keeps the freed tensors of fewer bytes. The user's own MALLOC_ settings win."""
    tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if _has_glibc() and not tuned_by_user:
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, min(max(size, LEAST_HANDED_BACK), MOST_KEPT))
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def ask_for_huge_pages(address: int, size: int) -> None:
    """Has memory that is about to be filled cost one page fault for 2 MB, where Linux allows it."""
    if size >= 4 * 2**20 and _has_glibc():
        start = ctypes.c_void_p(address - address % mmap.PAGESIZE)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(size), _MADV_HUGEPAGE)


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
