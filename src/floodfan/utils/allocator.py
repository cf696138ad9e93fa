"""The tuning of the C library's allocator, for processes that floodfan owns."""

import ctypes
import sys

_M_TRIM_THRESHOLD = -1  # the constants of glibc's malloc.h
_M_MMAP_THRESHOLD = -3
_MMAP_THRESHOLD_BYTES = 32 * 2**20  # both are the highest values that glibc reaches by itself
_TRIM_THRESHOLD_BYTES = 2 * _MMAP_THRESHOLD_BYTES


def retain_freed_memory() -> None:
    """Make glibc reuse the memory of temporary arrays, which it would return to the system and page in again."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
