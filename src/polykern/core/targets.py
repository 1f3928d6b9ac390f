"""What a planner may know about the device that it plans for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from polykern.core.dtypes import DType

CACHE_LINE = 64
WARP = 32
MAX_THREADS = 1024

Model = Literal["simd", "simt"]


@dataclass(frozen=True)
class Target:
    """A kind of processor.

    In the "simd" model a launch is a set of tasks, each on one thread with wide vectors. In the
    "simt" model a task is a block of threads. A CPU target says nothing of the number of cores,
    so no plan, and hence no result, can depend on it.
    """

    name: str
    device: str
    model: Model
    vector_bytes: int
    registers: int
    local_bytes: int
    """The most memory that one task may take with `kl.local`."""
    features: frozenset[str] = frozenset()
    """"float16" and "bfloat16" mark exact conversion instructions, "masks" masked accesses."""
    processors: int = 1

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a vector register, or on a GPU the widest load."""
        return max(1, self.vector_bytes // dtype.itemsize)


def _cpu(name: str, vector_bytes: int, registers: int, *features: str) -> Target:
    # Local memory is on the stack, and some platforms give a thread only 512 KiB of that.
    return Target(name, "cpu", "simd", vector_bytes, registers, 256 << 10, frozenset(features))


CPU_TARGETS = {
    target.name: target
    for target in (
        _cpu("sse2", 16, 16),
        _cpu("avx2", 32, 16, "float16"),
        _cpu("avx512", 64, 32, "float16", "masks"),
        _cpu("avx512bf16", 64, 32, "float16", "bfloat16", "masks"),
        _cpu("neon", 16, 32, "float16"),
    )
}


def cuda_target(capability: int, processors: int = 132) -> Target:
    """An NVIDIA GPU of compute capability `capability` / 10."""
    features = frozenset({"float16", "bfloat16"} if capability >= 80 else {"float16"})
    return Target(f"sm_{capability}", "cuda", "simt", 16, 255, 48 << 10, features, processors)
