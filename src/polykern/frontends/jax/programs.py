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
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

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

_buckets = (ctypes.c_int64 * handler.BUCKETS)()
_kept: dict[Hashable, Any] = {}
"""All that the handlers point to. It is never freed, since XLA may still be running at exit."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_kept))


class NativeLaunch(NamedTuple):
    function: Any
    detail: int | bytes
    """On a CPU the number of tasks. On a GPU what the function takes before the parameters."""
    parameters: list[tuple[int, int]]


def address_of(held: Any) -> int:
    """Of bytes, or of a ctypes array or function. An integer is an address already."""
    return ctypes.cast(held, ctypes.c_void_p).value or 0


def add(key: int, device: tuple[str, int], launches: Sequence[NativeLaunch]) -> None:
    kind, number = device
    with COMPILING:
        _register_handler(kind)
        if (key, number) in _kept:
            return
        bucket = key % handler.BUCKETS
        slots = [_buckets[bucket], key, number, len(launches)]
        for function, detail, parameters in launches:
            slots += address_of(function), detail if isinstance(detail, int) else address_of(detail)
            slots += len(parameters), *[value for pair in parameters for value in pair]
        program = struct.pack(f"{len(slots)}q", *slots)
        _kept[key, number] = program, launches
        _buckets[bucket] = address_of(program)


@functools.cache
def _environment() -> bytes:
    library = ctypes.CDLL(None)
    own = {
        "buckets": _buckets,
        "most_threads": threads.NATIVE_LIMIT.buffer_info()[0],
        "unknown_program": _UNKNOWN_PROGRAM,
        "failed_launch": _FAILED_LAUNCH,
        "default_mode": getattr(library, "_FE_DFL_ENV", -1),  # C's FE_DFL_ENV, on macOS and Linux
    }
    held = [own[name] if name in own else library[name] for name in handler.ENVIRONMENT]
    environment = struct.pack(f"{len(held)}Q", *map(address_of, held))
    _kept["environment"] = environment, held, threads.NATIVE_LIMIT
    return environment


@functools.cache
def _register_handler(kind: str) -> None:
    # Once JAX has started, a handler that XLA refuses is an exception. Until then it would be
    # queued, and break the whole back end.
    jax.devices()
    connect = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(handler.STUBS[kind].address)
    capsule = jax.ffi.pycapsule(connect(_environment()))
    jax.ffi.register_ffi_target(TARGET, capsule, platform=_PLATFORMS[kind])
