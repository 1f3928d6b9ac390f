"""Asking Linux for huge pages, as NumPy does for its own large arrays.

The C library returns large blocks to the system as soon as they are freed, so a training step takes
them afresh. Faulting those in 4 KiB at a time costs ten times what the kernel that fills them does.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
from collections.abc import Callable

_HUGE_PAGE = 2 << 20
LEAST_BYTES = 2 * _HUGE_PAGE


@functools.cache
def _advise() -> Callable[[int, int, int], int]:
    signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    return signature(("madvise", ctypes.CDLL(None)))


def prefer_huge(address: int, nbytes: int) -> None:
    """Only for pages that lie wholly inside, so that it takes no more memory. It may do nothing."""
    if (advice := getattr(mmap, "MADV_HUGEPAGE", None)) is not None:
        start, stop = address + -address % _HUGE_PAGE, (address + nbytes) // _HUGE_PAGE * _HUGE_PAGE
        _advise()(start, max(stop - start, 0), advice)
