"""From IR to PTX. This needs no GPU and no driver."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

from polykern.backends.cuda.emitter import CudaEmitter
from polykern.backends.llvm import compiler
from polykern.core.errors import DeviceError
from polykern.core.targets import Target
from polykern.ir.nodes import Function

OLDEST_CAPABILITY = 75

# PTX runs on every later GPU, so each device takes the newest of these that it can run.
_PTX_VERSIONS = {75: 74, 80: 78, 90: 78}
_HOPPER = compiler.Machine("nvptx64-nvidia-cuda", "sm_90a", "+ptx80")  # for wgmma
_MOST_PARAMETERS = 4352 // 8  # in those versions

_STORE = re.compile(r"((?:@!?%\w+\s+)?\bst\.[\w.]+\.[bus](8|16|32)\s+\[[^]]*\],)([^;]*);")
_REGISTER = re.compile(r"%(rs|r|rd)\d+")
_REGISTER_BITS = {"rs": 16, "r": 32, "rd": 64}


def machine(target: Target) -> compiler.Machine:
    capability = int(target.name.removeprefix("sm_"))
    level = max(level for level in _PTX_VERSIONS if level <= capability)
    return compiler.Machine("nvptx64-nvidia-cuda", f"sm_{level}", f"+ptx{_PTX_VERSIONS[level]}")


def llvm_ir(function: Function, target: Target) -> str:
    if len(function.params) > _MOST_PARAMETERS:
        raise DeviceError(
            f"{function.name} takes {len(function.params)} addresses, sizes, strides and numbers, "
            f"but a GPU kernel can have {_MOST_PARAMETERS}; pass fewer arrays"
        )
    return CudaEmitter(function, target).module()


def ptx(function: Function, target: Target) -> str:
    chosen = _HOPPER if function.uses_warpgroups else machine(target)
    return _STORE.sub(_narrowed, compiler.assembly(llvm_ir(function, target), chosen))


def is_for_hopper_alone(text: str) -> bool:
    """Whether an assembler must be told so, since by default it keeps to portable instructions."""
    return f".target {_HOPPER.cpu}" in text


def _narrowed(store: re.Match[str]) -> str:
    """A store that cuts its registers down to size first, which costs no instruction.

    LLVM leaves that to the store. But if a register holds a float, ptxas then stores its value as
    an integer, and not its low bits.
    """
    start, bits, cuts = store[1], int(store[2]), list[str]()

    def narrow(register: re.Match[str]) -> str:
        width, low = _REGISTER_BITS[register[1]], f"low{len(cuts)}"
        if width <= bits:
            return register[0]
        cuts.append(f".reg .b{bits} {low}; cvt.u{bits}.u{width} {low}, {register[0]}; ")
        return low

    sources = _REGISTER.sub(narrow, store[3])
    return f"{{ {''.join(cuts)}{start}{sources}; }}" if cuts else store[0]


def forms(function: Function, target: Target) -> dict[str, Callable[[], str]]:
    text = partial(ptx, function, target)
    return {"llvm": partial(llvm_ir, function, target), "asm": text, "ptx": text}
