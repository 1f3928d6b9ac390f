"""Launching a kernel through a few native instructions.

Checking the context and launching through the Python bindings takes longer than PyTorch's whole
call. This takes one call with two blocks of 8-byte slots: what is fixed for a launch, and
the stream followed by the kernel's parameters.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import NamedTuple

from polykern.backends.cuda.emitter import dynamic_bytes
from polykern.backends.llvm import linker
from polykern.core.targets import MAX_BLOCKS
from polykern.runtime.backend import Step


class Driver(NamedTuple):
    """The addresses of the driver's functions."""

    get_context: int
    get_device: int
    push_context: int
    pop_context: int
    is_capturing: int
    launch_kernel: int


class Fixed(NamedTuple):
    """What all the launches of a kernel share."""

    driver: Driver
    device: int
    context: int
    """The device's primary context."""
    function: int
    """The kernel, as that context has it."""
    kernel: int
    """The kernel, for any other context of the device."""
    captured: int
    """The address of a word that is set once a graph has recorded a launch."""
    overlaps: bool
    """Whether the kernel may start early, because it waits for those ahead of it by itself."""


@dataclass(frozen=True)
class Kernel:
    """Its code stays loaded while this is alive."""

    fixed: Fixed


_SIZES = ("blocks", "threads", "shared")
_SLOTS = dict.fromkeys((*Driver._fields, *Fixed._fields[1:]), "ptr")
_SLOTS |= dict.fromkeys(("device", "overlaps", *_SIZES), "i32")
FIXED_SLOTS = len(_SLOTS) + 1
"""The last holds the bytes of the parameters."""
BLOCKS_SLOT = list(_SLOTS).index("blocks")
_LOADS = "\n".join(
    f"  %{name}.slot = getelementptr i64, ptr %fixed, i64 {place}\n"
    f"  %{name} = load {held}, ptr %{name}.slot"
    for place, (name, held) in enumerate(_SLOTS.items())
)

# In cuLaunchKernelEx's `extra` list, 1 tags the parameters, 2 their size, and 0 ends it. Its
# attribute 6 is PROGRAMMATIC_STREAM_SERIALIZATION. Each context has a null stream of its own, so a
# launch stays in the caller's context, such as a green one, if that is on the right device.
SOURCE = f"""
%Config = type {{[3 x i32], [3 x i32], i32, ptr, ptr, i32}}
@overlap = private constant {{i64, i64, [7 x i64]}} {{i64 6, i64 1, [7 x i64] zeroinitializer}}

define i32 @polykern_launch(ptr %fixed, ptr %call) nounwind {{
entry:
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
  %number = alloca i32
  %capture = alloca i32
  %held = alloca ptr
  store ptr null, ptr %held
  call i32 %get_context(ptr %held)
  %current = load ptr, ptr %held
  %is_primary = icmp eq ptr %current, %context
  br i1 %is_primary, label %chosen, label %ask
ask:
  store i32 -1, ptr %number
  call i32 %get_device(ptr %number)
  %its_device = load i32, ptr %number
  %is_ours = icmp eq i32 %its_device, %device
  br i1 %is_ours, label %chosen, label %push
push:
  call i32 %push_context(ptr %context)
  br label %chosen
chosen:
  %handle = phi ptr [%function, %entry], [%kernel, %ask], [%function, %push]
  %foreign = phi i1 [false, %entry], [false, %ask], [true, %push]
  %cannot_capture = icmp eq ptr %stream, null
  br i1 %cannot_capture, label %launch, label %watch
watch:
  store i32 0, ptr %capture
  call i32 %is_capturing(ptr %stream, ptr %capture)
  %state = load i32, ptr %capture
  %is_idle = icmp eq i32 %state, 0
  br i1 %is_idle, label %launch, label %note
note:
  store i32 1, ptr %captured
  br label %launch
launch:
  %status = call i32 %launch_kernel(ptr %config, ptr %handle, ptr null, ptr %extra)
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
    return struct.pack(f"{FIXED_SLOTS}Q", *fixed.driver, *fixed[1:], *sizes)


def native(fixed: Fixed, step: Step) -> tuple[int, bytes]:
    """The address of the function that launches a step, and its first block."""
    return _STUB.address, fixed_slots(fixed, step)
