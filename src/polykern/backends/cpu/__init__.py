"""The CPU back end: LLVM object code, linked into this process."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from polykern.backends.cpu import machines, teams
from polykern.backends.cpu.emitter import ENTRY, CpuEmitter
from polykern.backends.cpu.sharing import END, RECORD_SLOTS
from polykern.backends.llvm import compiler, linker, workers
from polykern.core.errors import DeviceError
from polykern.core.targets import Target
from polykern.ir.nodes import Function
from polykern.runtime import stacks
from polykern.runtime.backend import CompilingBackend, Memory, Runner, SizedRunner, Step, slot_codes

_OTHER_STACK_BYTES = 48 << 10  # for spills, and the frames of the callers


class CpuBackend(CompilingBackend):
    """Compiles for any level, and runs those that the host has."""

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        self.description = f"{compiler.host_cpu()} CPU, {target.name}"
        self._machine = machines.machine(target)

    @property
    def compiler(self) -> str:
        return f"{compiler.VERSION}, {self._machine}"

    def llvm_ir(self, function: Function) -> str:
        return CpuEmitter(function, self.target).module()

    def assembly(self, function: Function) -> str:
        return compiler.assembly(self.llvm_ir(function), self._machine)

    def forms(self, function: Function) -> dict[str, Callable[[], str]]:
        return {"llvm": lambda: self.llvm_ir(function), "asm": lambda: self.assembly(function)}

    def compile(self, function: Function) -> bytes:
        return compiler.object_code(self.llvm_ir(function), self._machine)

    def compile_many(self, functions: Sequence[Function]) -> Iterable[bytes]:
        return workers.compile_each(self.compile, functions)

    def load(self, function: Function, code: bytes) -> ctypes.c_void_p:
        return linker.load(code, ENTRY, ctypes.c_void_p)

    def bind(self, steps: Sequence[Step], memory: Memory) -> Runner:
        ready = [
            (
                self.entry(s.function),
                s.tasks,
                len(s.function.params),
                *s.packing("q" * RECORD_SLOTS),
            )
            for s in steps
        ]
        stack, most_tasks = stack_bytes(steps), max([step.tasks for step in steps], default=0)

        def run(values: list[Any], stream: int) -> None:
            if stack > stacks.OWN.size:
                raise lack_of_stack(stack)
            records = b""
            for kernel, tasks, length, pack, pick, numbers in ready:
                records += pack(kernel.value, tasks, length, *pick(values)) + numbers
            teams.run(records + END, most_tasks)

        return run

    def bind_any_size(self, steps: Sequence[Step]) -> SizedRunner:
        ready = [
            (
                self.entry(step.function),
                len(step.function.params),
                struct.Struct("q" * RECORD_SLOTS + slot_codes(step.function)).pack,
                step.packing("")[1],
            )
            for step in steps
        ]
        stack = stack_bytes(steps)

        def run(values: list[Any], stream: int, sizes: Any) -> None:
            if stack > stacks.OWN.size:
                raise lack_of_stack(stack)
            records, most_tasks = b"", 0
            for (kernel, length, pack, pick), (tasks, *numbers) in zip(ready, sizes, strict=False):
                records += pack(kernel.value, tasks, length, *pick(values), *numbers)
                most_tasks = max(most_tasks, tasks)
            teams.run(records + END, most_tasks)

        return run


def stack_bytes(steps: Sequence[Step]) -> int:
    return max([step.function.local_bytes for step in steps], default=0) + _OTHER_STACK_BYTES


def lack_of_stack(needed: int) -> DeviceError:
    return DeviceError(
        f"this call needs {needed >> 10} KiB of stack, and its thread has "
        f"{stacks.OWN.size >> 10}; give threading.stack_size at least {stacks.AMPLE}"
    )


def device_count() -> int:
    return 1


def open_device(number: int) -> CpuBackend:
    return CpuBackend(machines.host_target())
