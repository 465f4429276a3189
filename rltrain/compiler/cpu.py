"""What this CPU can do, and a setting of the C library that matters on it."""

import ctypes
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
SMALLEST = 5e-324


def keep_freed_memory() -> None:
    """Keeps glibc from handing an update's memory back to the system between updates.

    Otherwise every activation lands on fresh pages, and page faults can double an update's time.
    The values are those that glibc itself moves to once it has seen a 32 MiB block freed.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(M_TRIM_THRESHOLD, 64 << 20)


def is_flushing_denormals() -> bool:
    """Whether this thread takes the very smallest numbers for zero."""
    return SMALLEST / 1.0 == 0.0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def has_bf16() -> bool:
    from llvmlite import binding  # late, as LLVM is large

    return binding.get_host_cpu_features().get("avx512bf16", False)
