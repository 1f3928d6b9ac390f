"""A launch as a built-in function of Python: `run(values, stream)`, or with its sizes too.

Inside a model, each call finds the caches cold, and pays for all the code that it passes through.
Going by `struct` and `ctypes` would then cost as much as the driver does.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from typing import Any

from polykern.backends.cuda import launches
from polykern.backends.llvm import linker
from polykern.ir.nodes import Function
from polykern.runtime.backend import Step, slot_codes

_METH_FASTCALL = 128

# The function's `self` is a block of slots, a function to call with a failed status, None (since
# Windows cannot link to a DLL's data by name) and the loaded kernel, which it keeps. The block
# has the launch's fixed slots, three counts, and a slot for each parameter. Those that are picked
# come first. They hold four times their place, plus two if that is among the sizes and not among
# the values, plus one for a float.
_SOURCE = f"""{launches.SOURCE}
%Fixed = type [{launches.FIXED_SLOTS} x i64]
declare ptr @PyTuple_GetItem(ptr, i64)
declare ptr @PyList_GetItem(ptr, i64)
declare ptr @PyBytes_AsString(ptr)
declare i64 @PyLong_AsUnsignedLongLongMask(ptr)
declare double @PyFloat_AsDouble(ptr)
declare i32 @PyErr_BadArgument()
declare ptr @PyErr_Occurred()
declare ptr @PyEval_SaveThread()
declare void @PyEval_RestoreThread(ptr)
declare void @Py_IncRef(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)

@name = private constant [4 x i8] c"run\\00"
@one_int = private constant [2 x i8] c"i\\00"
@polykern_method = constant {{ptr, ptr, i32, ptr}}
  {{ptr @name, ptr @run, i32 {_METH_FASTCALL}, ptr null}}

define private ptr @run(ptr %self, ptr %arguments, i64 %count) nounwind {{
  %bytes = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %block = call ptr @PyBytes_AsString(ptr %bytes)
  %counts.slot = getelementptr i64, ptr %block, i64 {launches.FIXED_SLOTS}
  %counts = load {{i64, i64, i64}}, ptr %counts.slot
  %picked = extractvalue {{i64, i64, i64}} %counts, 0
  %parameters = extractvalue {{i64, i64, i64}} %counts, 1
  %due = extractvalue {{i64, i64, i64}} %counts, 2
  %copy = alloca %Fixed
  %has_all = icmp eq i64 %count, %due
  br i1 %has_all, label %counted, label %refuse
refuse:
  call i32 @PyErr_BadArgument()
  br label %raise
counted:
  %is_sized = icmp eq i64 %count, 3
  br i1 %is_sized, label %resize, label %start
resize:
  %third = getelementptr ptr, ptr %arguments, i64 2
  %tuple = load ptr, ptr %third
  %tasks = call ptr @PyTuple_GetItem(ptr %tuple, i64 0)
  %blocks = call i64 @PyLong_AsUnsignedLongLongMask(ptr %tasks)
  %original = load %Fixed, ptr %block
  %resized = insertvalue %Fixed %original, i64 %blocks, {launches.BLOCKS_SLOT}
  store %Fixed %resized, ptr %copy
  br label %start
start:
  %fixed = phi ptr [%block, %counted], [%copy, %resize]
  %sizes = phi ptr [null, %counted], [%tuple, %resize]
  %recipe = getelementptr i64, ptr %counts.slot, i64 3
  %given = load {{ptr, ptr}}, ptr %arguments
  %values = extractvalue {{ptr, ptr}} %given, 0
  %stream.object = extractvalue {{ptr, ptr}} %given, 1
  %stream = call i64 @PyLong_AsUnsignedLongLongMask(ptr %stream.object)
  %slots = add i64 %parameters, 1
  %call = alloca i64, i64 %slots
  store i64 %stream, ptr %call
  br label %next
next:
  %at = phi i64 [0, %start], [%after, %place]
  %more = icmp ult i64 %at, %parameters
  br i1 %more, label %read, label %filled
read:
  %slot = getelementptr i64, ptr %recipe, i64 %at
  %held = load i64, ptr %slot
  %is_picked = icmp ult i64 %at, %picked
  br i1 %is_picked, label %pick, label %place
pick:
  %position = lshr i64 %held, 2
  %source = lshr i64 %held, 1
  %is_size = trunc i64 %source to i1
  %get = select i1 %is_size, ptr @PyTuple_GetItem, ptr @PyList_GetItem
  %sequence = select i1 %is_size, ptr %sizes, ptr %values
  %object = call ptr %get(ptr %sequence, i64 %position)
  %is_float = trunc i64 %held to i1
  br i1 %is_float, label %float, label %integer
float:
  %real = call double @PyFloat_AsDouble(ptr %object)
  %bits = bitcast double %real to i64
  br label %place
integer:
  %whole = call i64 @PyLong_AsUnsignedLongLongMask(ptr %object)
  br label %place
place:
  %value = phi i64 [%held, %read], [%bits, %float], [%whole, %integer]
  %after = add i64 %at, 1
  %destination = getelementptr i64, ptr %call, i64 %after
  store i64 %value, ptr %destination
  br label %next
filled:
  %error = call ptr @PyErr_Occurred()
  %raised = icmp ne ptr %error, null
  br i1 %raised, label %raise, label %launch
raise:
  ret ptr null
launch:
  %thread = call ptr @PyEval_SaveThread()
  %status = call i32 @polykern_launch(ptr %fixed, ptr %call)
  call void @PyEval_RestoreThread(ptr %thread)
  %failed = icmp ne i32 %status, 0
  br i1 %failed, label %report, label %done
report:
  %fail = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %reported = call ptr (ptr, ptr, ...) @PyObject_CallFunction(ptr %fail, ptr @one_int, i32 %status)
  ret ptr %reported
done:
  %none = call ptr @PyTuple_GetItem(ptr %self, i64 2)
  call void @Py_IncRef(ptr %none)
  ret ptr %none
}}
"""
_STUB = linker.Stub("polykern_method", _SOURCE)


@functools.cache
def _new_builtin() -> Callable[[object], Any]:
    kinds = ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    make, method = ctypes.PYFUNCTYPE(*kinds)(("PyCFunction_NewEx", ctypes.pythonapi)), _STUB.address
    return lambda self: make(method, self, None)


@functools.lru_cache(256)
def _picks(function: Function, places: tuple[int, ...], is_sized: bool) -> bytes:
    """The counts and the picked slots."""
    codes = slot_codes(function)
    sources = [4 * place for place in places]
    sources += [4 * at + 2 for at in range(1, 1 + len(codes) - len(places)) if is_sized]
    picks = [source + (code == "d") for source, code in zip(sources, codes, strict=False)]
    return struct.pack(f"{len(picks) + 3}q", len(picks), len(codes), 2 + is_sized, *picks)


def runner(
    kernel: launches.Kernel, step: Step, fail: Callable[[int], None], *, is_sized: bool = False
) -> Any:
    """`fail` is given the driver's status, unless that is success."""
    picks = _picks(step.function, tuple(step.places), is_sized)
    numbers = b"" if is_sized else step.packing("")[2]
    return _new_builtin()(
        (launches.fixed_slots(kernel.fixed, step) + picks + numbers, fail, None, kernel)
    )
