"""A hint about the order of instructions."""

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
