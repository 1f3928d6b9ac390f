"""From IR to PTX. This needs no GPU and no driver."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from polykern.backends.cuda.emitter import CudaEmitter
from polykern.backends.llvm import compiler
from polykern.core.targets import Target
from polykern.ir.nodes import Function

OLDEST_CAPABILITY = 75

# PTX runs on every later GPU, so each device takes the newest of these that it can run.
_PTX_VERSIONS = {75: 70, 80: 70, 90: 78}


def machine(target: Target) -> compiler.Machine:
    capability = int(target.name.removeprefix("sm_"))
    level = max(level for level in _PTX_VERSIONS if level <= capability)
    return compiler.Machine("nvptx64-nvidia-cuda", f"sm_{level}", f"+ptx{_PTX_VERSIONS[level]}")


def llvm_ir(function: Function, target: Target) -> str:
    return CudaEmitter(function, target).module()


def ptx(function: Function, target: Target) -> str:
    return compiler.assembly(llvm_ir(function, target), machine(target))


def forms(function: Function, target: Target) -> dict[str, Callable[[], str]]:
    text = partial(ptx, function, target)
    return {"llvm": partial(llvm_ir, function, target), "asm": text, "ptx": text}
