"""The instruction-set levels that kernels are compiled for, and which of them this CPU has."""

from __future__ import annotations

import functools
import os
import platform

from polykern.backends.llvm.compiler import Machine, host_architecture, host_features, triple
from polykern.core.errors import DeviceError
from polykern.core.targets import CPU_TARGETS, Target

_AVX2 = {"avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# Level: architecture, LLVM's CPU and extra features, and what the host must report.
_LEVELS: dict[str, tuple[str, str, str, set[str]]] = {
    "sse2": ("x86_64", "x86-64", "", set()),
    "avx2": ("x86_64", "x86-64-v3", "", _AVX2),
    "avx512": ("x86_64", "x86-64-v4", "", _AVX512),
    "avx512bf16": ("x86_64", "x86-64-v4", "+avx512bf16", _AVX512 | {"avx512bf16"}),
    "neon": ("aarch64", "generic", "+neon", set()),
}


def machine(target: Target) -> Machine:
    architecture, cpu, features, _ = _LEVELS[target.name]
    return Machine(triple(architecture), cpu, features)


@functools.cache
def host_levels() -> tuple[str, ...]:
    """The levels that this CPU runs, best last."""
    architecture = host_architecture()
    present = host_features() if architecture == "x86_64" else set()
    return tuple(
        name for name, level in _LEVELS.items() if level[0] == architecture and level[3] <= present
    )


def host_target() -> Target:
    """The best level, or the one that POLYKERN_CPU names."""
    levels = host_levels()
    if not levels:
        raise DeviceError(f"polykern runs on x86-64 and aarch64, not {platform.machine()}")
    name = os.environ.get("POLYKERN_CPU", "").strip().lower() or levels[-1]
    if name not in levels:
        raise DeviceError(f"POLYKERN_CPU is {name!r}, but this CPU runs {', '.join(levels)}")
    return CPU_TARGETS[name]
