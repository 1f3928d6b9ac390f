"""How many CPU threads a launch may use."""

from __future__ import annotations

import array
import contextlib
import functools
import math
import operator
import os
import sys
from collections.abc import Iterator
from pathlib import Path

MOST_THREADS = 1024
NATIVE_LIMIT = array.array("q", [MOST_THREADS])
"""The most that native code may use when it borrows another library's threads."""

_GROUPS_OF_PROCESS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_FORKED_WITHOUT_EXEC = 0x40  # among the flags of a process on Linux

_chosen: int | None = None
_forked = False
_pytorch_at_fork: int | None = None


def set_num_threads(count: int | None) -> None:
    """Use `count` CPU threads, or with None the default. Results do not depend on the count."""
    global _chosen
    if count is not None:
        if isinstance(count, bool) or not hasattr(count, "__index__"):
            raise TypeError(f"set_num_threads: count must be an integer or None, got {count!r}")
        count = operator.index(count)
        if not 1 <= count <= MOST_THREADS:
            raise ValueError(f"set_num_threads: count must be 1 to {MOST_THREADS}, got {count}")
    _chosen = count
    update_native_limit()


def get_num_threads() -> int:
    """The count that was set, or else the default.

    The default is PyTorch's count if PyTorch is loaded, and otherwise `OMP_NUM_THREADS` or the
    number of cores that the CPU affinity and the cgroup quota allow. A forked child starts with
    one thread, since it is usually one of many workers.
    """
    if _chosen is not None:
        return _chosen
    count = _pytorch_count()
    if _forked:
        return 1 if count is None or _pytorch_at_fork in (count, None) else count
    return count or _requested() or available_cores()


def update_native_limit() -> None:
    NATIVE_LIMIT[0] = _chosen or _requested() or _quota()


def has_openmp_threads() -> bool:
    """OpenMP's threads do not survive a fork, and a child that calls on them waits for ever."""
    return not _forked and not _imported_after_fork


def _pytorch_count() -> int | None:
    ask = getattr(sys.modules.get("torch"), "get_num_threads", None)
    return None if ask is None else int(ask())


def available_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _quota())


@functools.cache
def _requested() -> int:
    """OMP_NUM_THREADS lists a count for each level of nesting. Zero if it gives none."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(first), MOST_THREADS) if first.isdecimal() else 0


@functools.cache
def _quota() -> int:
    """The cores' worth of time that a container allows, by either version of cgroups."""
    cores = [MOST_THREADS]
    for folder in _cpu_groups():
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                cores += [math.ceil(quota / period)] if quota > 0 else []
    return min(cores)


def _cpu_groups() -> Iterator[Path]:
    """This process's, and those above them. A container may see its own as the root."""
    with contextlib.suppress(OSError):
        for line in _GROUPS_OF_PROCESS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (_GROUPS / controllers / each for each in (group, *group.parents))


def _is_forked_child() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _note_fork() -> None:
    global _chosen, _forked, _pytorch_at_fork
    _chosen, _forked, _pytorch_at_fork = None, True, _pytorch_count()


_imported_after_fork = "torch" in sys.modules and _is_forked_child()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
