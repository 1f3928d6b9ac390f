"""Compiling into the disk cache for a target that is named, and need not be present."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from polykern.backends.cpu import CpuBackend
from polykern.backends.cuda.images import ImageMaker
from polykern.backends.llvm import linker
from polykern.core.targets import CPU_TARGETS, Target, cuda_target
from polykern.ir.nodes import Function
from polykern.runtime.backend import CompilingBackend
from polykern.runtime.operators import Operator

CAPABILITIES = (75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 110, 120, 121)

_PROCESSORS = range(2, 257, 2)  # of any GPU, or slice of one: they come in pairs
_ARCHITECTURES = ("x86_64", "aarch64")
_SPELLINGS = {
    ("sse2",): "sse2 baseline x8664 x8664baseline x8664v1 x8664v2 x86 x64 amd64",
    ("avx2",): "avx2 x8664avx2 x8664v3",
    # A CPU that has AVX512-BF16 chooses that level by itself.
    ("avx512", "avx512bf16"): "avx512 avx512f x8664avx512 x8664v4",
    ("avx512bf16",): "avx512bf16",
    ("neon",): "neon aarch64 arm64 armv8",
}


def targets_named(given: str) -> list[Target]:
    """Letter case, spaces, hyphens, dots and underscores do not count."""
    name = re.sub(r"[\s._-]", "", given.lower())
    for levels, spellings in _SPELLINGS.items():
        if name in spellings.split():
            return [CPU_TARGETS[level] for level in levels]
    gpu = re.fullmatch(r"(?:sm|compute|cuda)?([0-9]{2,3})[af]?", name)
    if gpu and int(gpu[1]) in CAPABILITIES:
        return [cuda_target(int(gpu[1]))]
    gpus = ", ".join(f"sm_{capability}" for capability in CAPABILITIES)
    raise ValueError(f"a target is x86-64, avx2, avx512, aarch64 or one of {gpus}; got {given!r}")


def compiler_for(target: Target, ptxas: str | None) -> CompilingBackend:
    return ImageMaker(target, ptxas) if target.device == "cuda" else CpuBackend(target)


def kernels_for(op: Operator, call: Any, target: Target, *, any_size: bool) -> set[Function]:
    """The kernels of a declared call; with `any_size`, whatever a GPU's number of processors."""
    counts = _PROCESSORS if any_size and target.model == "simt" else [target.processors]
    plans = (op.choose(call, replace(target, processors=count)).plan for count in counts)
    launches = (launch for plan in plans for launch in plan.launches if launch.tasks > 0)
    return {launch.trace(target).function for launch in launches}


def store_stubs() -> None:
    """They are small, and a GPU's host may be of either architecture."""
    for stub in linker.STUBS:
        for architecture in _ARCHITECTURES:
            stub.code(architecture)
