"""An engine that runs aarch64 kernels under qemu-user, one process for each launch."""

import ctypes
import subprocess

from polykern.backends.cpu import CpuBackend
from polykern.backends.cpu.emitter import ENTRY
from polykern.core.targets import CPU_TARGETS
from polykern.core.views import View
from polykern.testing import Engine
from tests.support.system import program

_ORIGIN, _BLOCK_BYTES = 0x10000000, 1 << 14

# Reads its memory from standard input, runs the kernel, and writes the memory back. That starts
# with the number of tasks and the parameters.
_PROGRAM = f"""
    .global _start
_start:
    ldr x19, =memory
    mov x20, #0
1:  mov x0, #0; add x1, x19, x20; mov x2, #0x10000; mov x8, #63; svc #0
    add x20, x20, x0
    cbnz x0, 1b
    add x0, x19, #8; mov x1, #0; ldr x2, [x19]
    bl {ENTRY}
2:  mov x0, #1; mov x1, x19; mov x2, x20; mov x8, #64; svc #0
    add x19, x19, x0
    subs x20, x20, x0
    b.ne 2b
    mov x0, #0; mov x8, #93; svc #0
    .bss
memory: .skip 0x1000000
"""


class _Emulator(CpuBackend):
    def __init__(self, folder):
        super().__init__(CPU_TARGETS["neon"])
        self._folder, self._qemu = folder, program("qemu-aarch64", "qemu-user")
        assembler, self._linker = (
            program(f"aarch64-linux-gnu-{tool}", "binutils-aarch64-linux-gnu")
            for tool in ("as", "ld")
        )
        subprocess.run([assembler, "-o", folder / "start.o"], input=_PROGRAM.encode(), check=True)

    def load(self, function, code):
        executable, kernel = self._folder / f"kernel{id(function)}", self._folder / "kernel.o"
        kernel.write_bytes(code)
        objects = self._folder / "start.o", kernel
        subprocess.run([self._linker, f"-Tbss={_ORIGIN:x}", *objects, "-o", executable], check=True)
        return executable

    def bind(self, steps, memory):
        ready = [(self.entry(s.function), s.tasks, *s.packing("q")) for s in steps]
        written = {place for step in steps for place in step.written}

        def run(values, stream):
            image, moved, spans = bytearray(_BLOCK_BYTES), list(values), {}
            for place, view in enumerate(memory.buffers):
                if isinstance(view, View):
                    low, high = (values[place] + edge * view.dtype.itemsize for edge in view.extent)
                    image += bytes((low - len(image)) % 64)
                    moved[place] += _ORIGIN + len(image) - low
                    spans[place] = low, slice(len(image), len(image) + high - low)
                    image += ctypes.string_at(low, high - low)
            for executable, tasks, pack, pick, numbers in ready:
                block = pack(tasks, *pick(moved)) + numbers
                given = block + image[len(block) :]
                command = [self._qemu, "-cpu", "cortex-a53", executable]
                image = subprocess.run(command, input=given, capture_output=True, check=True).stdout
            for low, span in map(spans.get, written):
                ctypes.memmove(low, image[span], span.stop - span.start)

        return run


def aarch64_engine(folder):
    engine = Engine("cpu")
    engine.name, engine.stand_in = "aarch64 under qemu", _Emulator(folder)
    return engine
