"""The states from which packed sequences go on."""

from __future__ import annotations

from typing import Any, TypeVar

from polykern.ops.depthwise.sequences import indices, op

Array = TypeVar("Array")


def causal_conv1d_varlen_states(
    x: Array, cu_seqlens: Any, state_len: int, *, check: bool = True
) -> Array:
    """(sequences, dim, state_len): each sequence's last inputs, after zeros if it has too few.

    Args:
        x: (total_tokens, dim).
        cu_seqlens: (sequences + 1,), the offsets of the sequences.
        state_len: How many inputs a state holds.
        check: Whether to check the values of `cu_seqlens`.
    """
    states: Array = op.last_inputs(x, cu_seqlens, length=state_len)
    if check:
        indices.require("causal_conv1d_varlen_states", "cu_seqlens", cu_seqlens, indices.offsets, x)
    return states
