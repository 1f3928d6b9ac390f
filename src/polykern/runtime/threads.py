"""How many CPU threads a launch may use."""

from __future__ import annotations

import array
import operator
import os
import sys

MOST_THREADS = 1024
NATIVE_LIMIT = array.array("q", [MOST_THREADS])
"""The count that was set, for native code that borrows another library's threads."""

_chosen: int | None = None
_forked = False


def set_num_threads(count: int | None) -> None:
    """Use `count` CPU threads, or with None the default. Results do not depend on the count."""
    global _chosen
    if count is not None:
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise TypeError(f"set_num_threads: count must be an integer or None, got {count!r}")
        count = operator.index(count)
        if not 1 <= count <= MOST_THREADS:
            raise ValueError(f"set_num_threads: count must be 1 to {MOST_THREADS}, got {count}")
    _chosen, NATIVE_LIMIT[0] = count, count or MOST_THREADS


def get_num_threads() -> int:
    """The count that was set; else PyTorch's, if it is loaded; else the CPU affinity's.

    A forked child uses one thread, since a thread team does not survive a fork.
    """
    if _forked:
        return 1
    if _chosen is not None:
        return _chosen
    torch = sys.modules.get("torch")
    if torch is not None and hasattr(torch, "get_num_threads"):
        return int(torch.get_num_threads())
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
