"""Launching a kernel through a few native instructions.

Checking the context and launching through the Python bindings takes longer than PyTorch's whole
call. This takes one foreign call with two blocks of 8-byte slots: what is fixed for a launch, and
the stream followed by the kernel's parameters.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from polykern.backends.cuda.emitter import dynamic_bytes
from polykern.backends.llvm import linker
from polykern.core.targets import MAX_BLOCKS
from polykern.runtime.backend import Runner, Step


class Fixed(NamedTuple):
    """The addresses of four driver functions, a context and a kernel."""

    get_context: int
    push_context: int
    pop_context: int
    launch_kernel: int
    context: int
    kernel: int
    overlaps: bool
    """Whether the kernel may start early, because it waits for those ahead of it by itself."""


_SIZES = ("blocks", "threads", "shared")
_SLOTS = dict.fromkeys(Fixed._fields, "ptr") | dict.fromkeys(("overlaps", *_SIZES), "i32")
_LOADS = "\n".join(
    f"  %{name}.slot = getelementptr i64, ptr %fixed, i64 {place}\n"
    f"  %{name} = load {held}, ptr %{name}.slot"
    for place, (name, held) in enumerate(_SLOTS.items())
)

# In cuLaunchKernelEx's `extra` list, 1 tags the parameters, 2 their size, and 0 ends it. Its
# attribute 6 is PROGRAMMATIC_STREAM_SERIALIZATION.
_SOURCE = f"""
%Config = type {{[3 x i32], [3 x i32], i32, ptr, ptr, i32}}
@overlap = private constant {{i64, i64, [7 x i64]}} {{i64 6, i64 1, [7 x i64] zeroinitializer}}

define i32 @polykern_launch(ptr %fixed, ptr %call) nounwind {{
{_LOADS}
  %size = getelementptr i64, ptr %fixed, i64 {len(_SLOTS)}
  %stream = load ptr, ptr %call
  %parameters = getelementptr i64, ptr %call, i64 1
  %tags = insertvalue [5 x ptr]
    [ptr inttoptr (i64 1 to ptr), ptr null, ptr inttoptr (i64 2 to ptr), ptr null, ptr null],
    ptr %parameters, 1
  %list = insertvalue [5 x ptr] %tags, ptr %size, 3
  %extra = alloca [5 x ptr]
  store [5 x ptr] %list, ptr %extra
  %ones = insertvalue %Config
    {{[3 x i32] [i32 1, i32 1, i32 1], [3 x i32] [i32 1, i32 1, i32 1], i32 0, ptr null,
      ptr @overlap, i32 0}}, i32 %blocks, 0, 0
  %shaped = insertvalue %Config %ones, i32 %threads, 1, 0
  %sized = insertvalue %Config %shaped, i32 %shared, 2
  %queued = insertvalue %Config %sized, ptr %stream, 3
  %whole = insertvalue %Config %queued, i32 %overlaps, 5
  %config = alloca %Config
  store %Config %whole, ptr %config
  %held = alloca ptr
  store ptr null, ptr %held
  call i32 %get_context(ptr %held)
  %current = load ptr, ptr %held
  %foreign = icmp ne ptr %current, %context
  br i1 %foreign, label %push, label %launch
push:
  call i32 %push_context(ptr %context)
  br label %launch
launch:
  %status = call i32 %launch_kernel(ptr %config, ptr %kernel, ptr null, ptr %extra)
  br i1 %foreign, label %pop, label %done
pop:
  call i32 %pop_context(ptr %held)
  br label %done
done:
  ret i32 %status
}}
"""
_STUB = linker.Stub("polykern_launch", _SOURCE)


@functools.cache
def _native_launch() -> Callable[[bytes, bytes], int]:
    # With no argument types declared, ctypes passes bytes as pointers and converts nothing.
    return ctypes.CFUNCTYPE(ctypes.c_int)(_STUB.address)


def native(fixed: Fixed, step: Step) -> tuple[Callable[[bytes, bytes], int], bytes]:
    """The native function that launches a step, and its first block."""
    function = step.function
    if step.tasks > MAX_BLOCKS:
        raise ValueError(f"{function.name} needs {step.tasks} blocks; a GPU takes {MAX_BLOCKS}")
    sizes = step.tasks, function.threads, dynamic_bytes(function), 8 * len(function.params)
    return _native_launch(), struct.pack(f"{len(_SLOTS) + 1}Q", *fixed, *sizes)


def launcher(fixed: Fixed, step: Step, fail: Callable[[int], None]) -> Runner:
    """`fail` is given the driver's status, unless that is success."""
    (pack, pick, numbers), (launch, header) = step.packing("Q"), native(fixed, step)

    def run(values: list[Any], stream: int) -> None:
        if status := launch(header, pack(stream, *pick(values)) + numbers):
            fail(status)

    return run
