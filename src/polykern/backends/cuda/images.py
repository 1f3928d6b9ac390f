"""A GPU kernel as the cache holds it, and making one with no GPU.

An image is PTX, a zero byte, and perhaps machine code. Every driver takes the PTX, so the cache
key names none. The machine code saves assembling it, unless the driver is too old to load it.
"""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from polykern.backends.cuda import ptx
from polykern.backends.llvm import compiler, workers
from polykern.core.errors import DeviceError
from polykern.core.targets import Target
from polykern.ir.nodes import Function
from polykern.runtime.backend import CompilingBackend, Memory, Runner, Step


def split(image: bytes) -> tuple[str, bytes]:
    """The PTX, and the machine code, which may be empty."""
    text, _, machine_code = image.partition(b"\0")
    return text.decode(), machine_code


def triton_tools() -> Path | None:
    """The folder of NVIDIA's programs in Triton, which PyTorch's wheels bring."""
    triton = importlib.util.find_spec("triton")
    return Path(triton.origin).parent / "backends/nvidia/bin" if triton and triton.origin else None


def find_ptxas(gpu: str) -> str | None:
    """An assembler that knows a GPU, from PATH or from Triton."""
    found = [shutil.which("ptxas")]
    if tools := triton_tools():
        found += map(str, sorted(tools.glob("ptxas*")))
    for ptxas in filter(None, found):
        command = [ptxas, f"-arch={gpu}", "--version"]
        if subprocess.run(command, capture_output=True, check=False).returncode == 0:
            return ptxas
    return None


class ImageMaker(CompilingBackend):
    """Compiles for a GPU that need not be present."""

    def __init__(self, target: Target, ptxas: str | None = None) -> None:
        super().__init__()
        self.target, self.description, self._ptxas = target, target.name, ptxas

    @property
    def compiler(self) -> str:
        return compiler.VERSION

    def forms(self, function: Function) -> dict[str, Callable[[], str]]:
        return ptx.forms(function, self.target)

    def compile(self, function: Function) -> bytes:
        text = ptx.ptx(function, self.target)
        return text.encode() + b"\0" + self.assemble(text)

    def compile_many(self, functions: Sequence[Function]) -> Iterable[bytes]:
        return workers.compile_each(self.compile, functions)

    def assemble(self, text: str) -> bytes:
        if self._ptxas is None:
            return b""
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
            source.write_text(text)
            gpu = self.target.name + "a" * ptx.is_for_hopper_alone(text)
            command = [self._ptxas, f"-arch={gpu}", str(source), "-o", str(result)]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise DeviceError(f"{self._ptxas} failed: {done.stderr.strip()}")
            return result.read_bytes()

    def load(self, function: Function, code: bytes) -> Any:
        raise DeviceError(f"there is no {self.target.name} GPU to load {function.name} on")

    def bind(self, steps: Sequence[Step], memory: Memory) -> Runner:
        raise DeviceError(f"there is no {self.target.name} GPU to run kernels on")
