"""Threads' stacks, which hold a CPU kernel's local memory and may be too small for it."""

from __future__ import annotations

import _thread
import ctypes
import functools
import os
import re
import sys
import threading
from collections.abc import Callable

AMPLE = 512 << 10
"""Enough for any kernel, and for LLVM."""

_OF_OWN_THREADS = 8 << 20
_SHIFTS = {"b": 0, "k": 10, "": 10, "m": 20, "g": 30}


def _size_in(read_attributes: str, *of_thread: ctypes.c_void_p) -> int:
    """Other systems than Linux give every thread at least 512 KiB by default."""
    if sys.platform != "linux":
        return AMPLE
    library, attributes, size = ctypes.CDLL(None), (ctypes.c_long * 16)(), ctypes.c_size_t()
    if library[read_attributes](*of_thread, attributes):
        return AMPLE
    library.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    library.pthread_attr_destroy(attributes)
    return size.value


class _OwnStack(threading.local):
    size: int

    def __getattr__(self, name: str) -> int:
        if name != "size":
            raise AttributeError(name)
        self.size = _size_in("pthread_getattr_np", ctypes.c_void_p(threading.get_ident()))
        return self.size


OWN = _OwnStack()
"""Its `size` is that of the stack of the thread that asks."""


def with_ample_stack(start_thread: Callable[[], object]) -> None:
    """The size is a setting of the whole process, which the program may have lowered."""
    previous = _thread.stack_size(_OF_OWN_THREADS)
    try:
        start_thread()
    finally:
        _thread.stack_size(previous)


@functools.cache
def of_openmp() -> int:
    """The size of an OpenMP thread's stack, or of the smallest that a variable asks for."""
    settings = [os.environ.get(f"{prefix}_STACKSIZE", "") for prefix in ("OMP", "GOMP", "KMP")]
    settings.append(os.environ.get("OMP_STACKSIZE_ALL", ""))
    matches = [re.fullmatch(r"\s*\+?(\d+)\s*([bkmg]?)b?\s*", each.lower()) for each in settings]
    sizes = [int(match[1]) << _SHIFTS[match[2]] for match in matches if match]
    return min(sizes or [_size_in("pthread_getattr_default_np")])
