"""Hints to the compiler, which change no result."""

from __future__ import annotations

from polykern.lang.tracer import current
from polykern.lang.values import Value


def settle(value: Value) -> Value:
    """Have a CPU compute this vector here, before anything written later.

    LLVM otherwise hoists the loads of a long unrolled tile, and spills what it loaded.
    """
    if current().target.model == "simd":
        current().emit("settle", value.node)
    return value


def keep_resident(blocks: int) -> None:
    """Have a GPU ration registers so that this many blocks fit a processor, even if it spills."""
    current().function.resident = blocks


def fetch_whole_lines() -> None:
    """Have a GPU bring all 128 bytes into its cache, where other blocks will want the rest.

    It applies to copies in the background, and to masked loads of arrays that are only read.
    """
    current().function.whole_lines = True
