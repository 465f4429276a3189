"""Tells what this CPU can do, and tunes the C library's allocator for updates that run on it."""

import ctypes
import os
import platform

# These are glibc's numbers for two settings of `mallopt`.
M_TRIM_THRESHOLD = -1  # how much freed memory the heap may keep
M_MMAP_THRESHOLD = -3  # the size from which a block is mapped and unmapped on its own


def keep_freed_memory() -> None:
    """Keeps glibc from handing an update's memory back to the system between updates.

    Otherwise every activation lands on fresh pages, and page faults can double an update's time.
    The values are those that glibc itself moves to once it has seen a 32 MiB block freed.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_bf16() -> bool:
    """Whether the CPU has instructions for products in bfloat16."""
    from llvmlite import binding  # late, as LLVM is large

    return binding.get_host_cpu_features().get("avx512bf16", False)
