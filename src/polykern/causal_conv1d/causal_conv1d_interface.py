"""The convolution of a whole sequence, and of the next few tokens."""

from __future__ import annotations

from typing import Any, TypeVar

from polykern.ops.depthwise.api import Activation
from polykern.ops.depthwise.decoding import op as decoding
from polykern.ops.depthwise.sequences import indices, op
from polykern.runtime.frontend import dispatch

Array = TypeVar("Array")


def causal_conv1d_fn(
    x: Any,
    weight: Any,
    bias: Any = None,
    seq_idx: Any = None,
    initial_states: Any = None,
    return_final_states: bool = False,
    final_states_out: Any = None,
    activation: Activation = None,
    *,
    cu_seqlens: Any = None,
    check: bool = True,
) -> Any:
    """y, or with `return_final_states` (y, the final states). y has x's dtype and memory order.

    Args:
        x: (batch, dim, seqlen).
        weight: (dim, width), oldest tap first.
        bias: (dim,), or None.
        seq_idx: (batch, seqlen), the sequence of each token. A negative id is padding.
        initial_states: (batch, dim, width - 1), the inputs before each row's first sequence.
        return_final_states: Also give the last inputs of each row's last sequence.
        final_states_out: An array to write them to, which may be `initial_states`.
        activation: None, "silu" or "swish", or anything else that `pk.depthwise_conv` takes.
        cu_seqlens: (sequences + 1,), the offsets of the sequences in a batch of one row. Each
            sequence then has its own states.
        check: Whether to check the values of `seq_idx` and `cu_seqlens`.
    """
    if seq_idx is not None and cu_seqlens is not None:  # transformers may pass on both
        has_states = initial_states is not None or return_final_states
        seq_idx, cu_seqlens = (None, cu_seqlens) if has_states else (seq_idx, None)
    if check:
        indices.require("causal_conv1d_fn", "seq_idx", seq_idx, indices.sequence_ids)
        indices.require("causal_conv1d_fn", "cu_seqlens", cu_seqlens, indices.offsets, x, 2)
    if final_states_out is initial_states and hasattr(initial_states, "clone"):
        initial_states = initial_states.clone()  # the gradient reads them
    options = {
        "autocast": None,
        "activation": activation,
        "final": bool(return_final_states),
        "flat": True,
    }
    y, final = dispatch(op.forward, (x, weight, bias, initial_states, seq_idx, cu_seqlens), options)
    if not return_final_states:
        return y
    if final_states_out is None:
        return y, final
    if not hasattr(final_states_out, "shape"):
        kind = type(final_states_out).__name__
        raise TypeError(f"causal_conv1d_fn: final_states_out must be an array, got {kind}")
    if tuple(final_states_out.shape) != tuple(final.shape):
        raise ValueError(
            f"causal_conv1d_fn: final_states_out must have shape {tuple(final.shape)}, "
            f"got {tuple(final_states_out.shape)}"
        )
    final_states_out[...] = final
    return y, final_states_out


def causal_conv1d_update(
    x: Array,
    conv_state: Any,
    weight: Any,
    bias: Any = None,
    activation: Activation = None,
    cache_seqlens: Any = None,
    conv_state_indices: Any = None,
    *,
    check: bool = True,
) -> Array:
    """y for the next tokens, which also enter `conv_state`, in place.

    Args:
        x: (batch, dim), or (batch, dim, seqlen).
        conv_state: (batch, dim, state_len), with state_len at least width - 1.
        weight: (dim, width).
        bias: (dim,), or None.
        activation: As for `causal_conv1d_fn`.
        cache_seqlens: (batch,). With these each state is a ring, and x is written from
            `cache_seqlens % state_len` on. They are not advanced.
        conv_state_indices: (batch,). With these `conv_state` is a pool of any size, and each row
            uses the state that it names. A negative one is padding: its y is zero.
        check: Whether to check the values of those two.
    """
    arguments: tuple[Any, ...] = x, conv_state, weight, bias
    if cache_seqlens is not None or conv_state_indices is not None:
        arguments += conv_state_indices, cache_seqlens
        if check:
            caller = "causal_conv1d_update"
            indices.require(
                caller, "conv_state_indices", conv_state_indices, indices.slots, conv_state
            )
            indices.require(caller, "cache_seqlens", cache_seqlens, indices.positions)
    options = {"autocast": None, "activation": activation, "inplace": True, "flat": True}
    y: Array = decoding.in_place(arguments, options)[0]
    return y
