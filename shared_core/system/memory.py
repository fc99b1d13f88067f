"""Returning freed memory to the operating system."""

import ctypes
import platform

_IS_GLIBC = platform.libc_ver()[0] == "glibc"


def release_freed_memory() -> None:
    """Shrink the process. Loading a model frees many times its size, and glibc would keep that."""
    if _IS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
