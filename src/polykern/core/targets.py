"""What a planner may know about the device that it plans for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from polykern.core.dtypes import DType
from polykern.core.integers import ceil_div, round_up

CACHE_LINE = 64
WARP = 32
WARPGROUP = 4 * WARP
SCHEDULERS = 4
"""The warp schedulers of an SM, each of which has its own registers."""
MAX_THREADS = 1024
MAX_BLOCKS = (1 << 31) - 1

_REGISTERS_OF_A_LANE, _REGISTER_STEP = 512, 8
_SHARED_BYTES_KEPT_FOR_A_BLOCK = 1024

Model = Literal["simd", "simt"]
MODELS: tuple[Model, ...] = get_args(Model)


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
    """"float16" and "bfloat16" mark exact conversion instructions, "masks" masked accesses, and
    "moves" a quick instruction that copies any number of bytes.
    On a GPU, "matrices" marks `kl.mma`, and "copies" cp.async, and "prefetch" prefetches to L2.
    "warpgroups" marks `kl.warpgroup_mma`, which only sm_90 has.
    "approximations" marks instructions for an approximate exp2 and reciprocal.
    With "overlap", a launch is under way before the kernel ahead of it has ended."""
    processors: int = 1
    threads: int = MAX_THREADS
    """The most threads of a block."""
    refusal: Callable[[Any], str | None] | None = field(default=None, repr=False)
    """A plug-in's reason why it cannot run a traced kernel. Plans with one count as declined."""

    most_local_bytes: int = 0
    """A GPU's task may take this much instead of `local_bytes`. An SM has little more."""

    @property
    def fuses_products(self) -> bool:
        """Whether `kl.fma` rounds only once."""
        return self.name != "sse2"

    def lanes(self, dtype: DType) -> int:
        """How many elements fill a vector register, or on a GPU the widest load."""
        return max(1, self.vector_bytes // dtype.itemsize)

    def resident_blocks(
        self, threads: int = WARP, registers: int = 1, shared_bytes: int = 0
    ) -> int:
        """Occupancy: how many blocks fit in one SM's registers and shared memory at once."""
        warps = SCHEDULERS * (_REGISTERS_OF_A_LANE // round_up(registers, _REGISTER_STEP))
        room = max(self.local_bytes, self.most_local_bytes) + _SHARED_BYTES_KEPT_FOR_A_BLOCK
        by_memory = room // (shared_bytes + _SHARED_BYTES_KEPT_FOR_A_BLOCK)
        return min(warps // ceil_div(threads, WARP), by_memory)


def _cpu(name: str, vector_bytes: int, registers: int, *features: str) -> Target:
    # Local memory is on the stack, and some platforms give a thread only 512 KiB of that.
    return Target(name, "cpu", "simd", vector_bytes, registers, 256 << 10, frozenset(features))


CPU_TARGETS = {
    target.name: target
    for target in (
        _cpu("sse2", 16, 16),
        _cpu("avx2", 32, 16, "float16"),
        _cpu("avx512", 64, 32, "float16", "masks", "moves"),
        _cpu("avx512bf16", 64, 32, "float16", "bfloat16", "masks", "moves"),
        _cpu("neon", 16, 32, "float16"),
    )
}


# Every other GPU since sm_80 has at least 99.
_MOST_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}


def cuda_target(capability: int, processors: int = 132) -> Target:
    """An NVIDIA GPU of compute capability `capability` / 10."""
    since_ampere = ["bfloat16", "matrices", "copies"] * (capability >= 80)
    always = ["float16", "prefetch", "approximations"]
    newer = ["overlap"] * (capability >= 90) + ["warpgroups"] * (capability == 90)
    features = frozenset([*always, *since_ampere, *newer])
    most = _MOST_SHARED_KIB.get(capability, 99 if capability >= 80 else 48) << 10
    name = f"sm_{capability}"
    return Target(
        name, "cuda", "simt", 16, 255, 48 << 10, features, processors, most_local_bytes=most
    )
