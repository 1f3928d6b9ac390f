"""Launching a kernel through a few native instructions.

Checking the context and launching through the Python bindings takes longer than PyTorch's whole
call. This takes one call with two blocks of 8-byte slots: what is fixed for a launch, and
the stream followed by the kernel's parameters.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from polykern.backends.cuda.emitter import dynamic_bytes
from polykern.backends.llvm import linker
from polykern.core.targets import MAX_BLOCKS
from polykern.runtime.backend import Step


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
FIXED_SLOTS = len(_SLOTS) + 1
"""The last holds the bytes of the parameters."""
_LOADS = "\n".join(
    f"  %{name}.slot = getelementptr i64, ptr %fixed, i64 {place}\n"
    f"  %{name} = load {held}, ptr %{name}.slot"
    for place, (name, held) in enumerate(_SLOTS.items())
)

# In cuLaunchKernelEx's `extra` list, 1 tags the parameters, 2 their size, and 0 ends it. Its
# attribute 6 is PROGRAMMATIC_STREAM_SERIALIZATION.
SOURCE = f"""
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
_STUB = linker.Stub("polykern_launch", SOURCE)


def fixed_slots(fixed: Fixed, step: Step) -> bytes:
    function = step.function
    if step.tasks > MAX_BLOCKS:
        raise ValueError(f"{function.name} needs {step.tasks} blocks; a GPU takes {MAX_BLOCKS}")
    sizes = step.tasks, function.threads, dynamic_bytes(function), 8 * len(function.params)
    return struct.pack(f"{FIXED_SLOTS}Q", *fixed, *sizes)


def native(fixed: Fixed, step: Step) -> tuple[int, bytes]:
    """The address of the function that launches a step, and its first block."""
    return _STUB.address, fixed_slots(fixed, step)
