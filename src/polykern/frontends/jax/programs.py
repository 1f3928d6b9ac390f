"""This process's table of the launches that XLA's computations may ask for.

A computation holds only a program's key, a digest of what the program does, and no address. So JAX
may cache it on disk and share it between processes: each fills its own table as it lowers.

In 8-byte slots, a program is the next in its bucket, its key, its device's number and its count of
launches, and then the launches. A launch is a function, a detail, its count of parameters, and for
each parameter a pair: the index of one of the call's buffers or NO_BUFFER, and a number to add.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import re
import struct
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.extend.backend

from polykern.backends.cpu import sharing, teams
from polykern.backends.cpu.teams import address_of
from polykern.frontends.jax import handler
from polykern.runtime import threads
from polykern.runtime.compiling import COMPILING

TARGET = "polykern"
NO_BUFFER = -1

_PLATFORMS = {"cpu": "cpu", "cuda": "CUDA"}
_UNKNOWN_PROGRAM = (
    b"this computation needs polykern kernels that were not built in this process for this device; "
    b"trace the function here, rather than loading it serialized"
)
_FAILED_LAUNCH = b"a polykern kernel could not be launched: status %d"

ADDED_PER_SWEEP = 256

_buckets = (ctypes.c_int64 * handler.BUCKETS)()
_running = ctypes.c_int64()
_listed: dict[tuple[int, int], _Program] = {}
_unlisted: list[_Program] = []
_added = itertools.count(1)
_kept: list[Any] = [_buckets, _running, _listed, _unlisted, threads.NATIVE_LIMIT]
"""All that the handlers point to. It is never freed, since XLA may still be running at exit."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))


class NativeLaunch(NamedTuple):
    function: Any
    detail: int | bytes
    """On a CPU the number of tasks. On a GPU what the function takes before the parameters."""
    parameters: list[tuple[int, int]]
    kernel: Any
    """What keeps the code loaded."""


@dataclass
class _Program:
    slots: ctypes.Array[ctypes.c_int64]
    launches: Sequence[NativeLaunch]
    modules: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    """The lowered computations that use it, which may yet be compiled."""
    was_unused: bool = False
    """At the last sweep."""


def add(key: int, device: tuple[str, int], launches: Sequence[NativeLaunch], module: Any) -> None:
    kind, number = device
    with COMPILING:
        _register_handler(kind)
        if (key, number) not in _listed:
            if next(_added) % ADDED_PER_SWEEP == 0:
                _sweep()
            _list(key, number, launches)
        program = _listed[key, number]
        program.modules.add(module)
        program.was_unused = False


def _list(key: int, number: int, launches: Sequence[NativeLaunch]) -> None:
    bucket = key % handler.BUCKETS
    slots = [_buckets[bucket], key, number, len(launches)]
    for function, detail, parameters, _ in launches:
        slots += address_of(function), detail if isinstance(detail, int) else address_of(detail)
        slots += len(parameters), *[value for pair in parameters for value in pair]
    program = _listed[key, number] = _Program((ctypes.c_int64 * len(slots))(*slots), launches)
    _buckets[bucket] = address_of(program.slots)


def _unlist(key: int, number: int) -> None:
    """A handler that is passing through the program can still go on to the next."""
    program = _listed.pop((key, number))
    _unlisted.append(program)
    link = ctypes.c_int64.from_buffer(_buckets, 8 * (key % handler.BUCKETS))
    while link.value != address_of(program.slots):
        link = ctypes.c_int64.from_address(link.value)
    link.value = program.slots[0]


def _sweep() -> None:
    """Drop the programs that no computation has had at two sweeps in a row.

    An executable may be dropped before its last call has run, hence the wait for results.
    """
    if not _running.value:
        _unlisted.clear()
    used = _keys_in_executables()
    is_idle = all(array.is_ready() for array in jax.live_arrays())
    for (key, number), program in list(_listed.items()):
        is_unused = key not in used and not program.modules
        if is_unused and program.was_unused and is_idle:
            _unlist(key, number)
        program.was_unused = is_unused


def _keys_in_executables() -> set[int]:
    """And any other long numbers in their text."""
    return {
        int(number)
        for client in jax.extend.backend.backends().values()
        for executable in client.live_executables()
        for module in executable.hlo_modules()
        for number in re.findall(r"\d{7,19}", module.to_string())
    }


@functools.cache
def _environment() -> bytes:
    threads.update_native_limit()
    is_windows = sys.platform == "win32"
    library = ctypes.CDLL("ucrtbase" if is_windows else None)
    known = {
        "buckets": _buckets,
        "most_threads": threads.NATIVE_LIMIT.buffer_info()[0],
        "unknown_program": _UNKNOWN_PROGRAM,
        "failed_launch": _FAILED_LAUNCH,
        "running": ctypes.addressof(_running),
        "calloc": library.calloc,
        "free": library.free,
        "sched_yield": teams.give_way(),
        "snprintf": ctypes.pythonapi.PyOS_snprintf,
        "team_loop": sharing.LOOP.address,
    }
    held = [known[name] for name in handler.ENVIRONMENT]
    environment = struct.pack(f"{len(held)}Q", *map(address_of, held))
    _kept.append((environment, held))
    return environment


@functools.cache
def _register_handler(kind: str) -> None:
    # Once JAX has started, a handler that XLA refuses is an exception. Until then it would be
    # queued, and break the whole back end.
    jax.devices()
    connect = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(handler.STUBS[kind].address)
    capsule = jax.ffi.pycapsule(connect(_environment()))
    jax.ffi.register_ffi_target(TARGET, capsule, platform=_PLATFORMS[kind])
