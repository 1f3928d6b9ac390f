"""The single passes, which mamba_ssm calls inside its own autograd functions."""

from __future__ import annotations

from typing import Any

from polykern.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn, causal_conv1d_update
from polykern.ops.depthwise.decoding.op import shares_memory
from polykern.ops.depthwise.sequences import op


def causal_conv1d_fwd_function(
    x: Any,
    weight: Any,
    bias: Any,
    seq_idx: Any,
    initial_states: Any,
    final_states_out: Any,
    silu_activation: bool,
) -> Any:
    """y. The final states are written to `final_states_out`, if that is given."""
    is_kept, activation = final_states_out is not None, "silu" if silu_activation else None
    arguments = x, weight, bias, seq_idx, initial_states, is_kept, final_states_out, activation
    found = causal_conv1d_fn(*arguments)
    return found[0] if is_kept else found


def causal_conv1d_bwd_function(
    x: Any,
    weight: Any,
    bias: Any,
    dout: Any,
    seq_idx: Any,
    initial_states: Any,
    dfinal_states: Any,
    dx: Any,
    return_dinitial_states: bool,
    silu_activation: bool,
) -> tuple[Any, Any, Any, Any]:
    """The gradients of x, weight, bias and initial_states. The first goes to `dx`, if given."""
    caller, activation = "causal_conv1d_bwd_function", "silu" if silu_activation else None
    if dx is not None and shares_memory(dx, dout, x):
        raise ValueError(f"{caller}: dx must not share memory with x or dout")
    if return_dinitial_states and initial_states is None:  # that of a state of zeros
        initial_states = x.new_zeros((*x.shape[:2], weight.shape[1] - 1))
    arguments = dout, dfinal_states, x, weight, bias, initial_states, seq_idx, None, dx
    dx, dw, db, dinitial = op.backward(*arguments, activation=activation, flat=True, caller=caller)
    return dx, dw, db, dinitial if return_dinitial_states else None


def causal_conv1d_update_function(
    x: Any,
    conv_state: Any,
    weight: Any,
    bias: Any,
    silu_activation: bool,
    cache_seqlens: Any,
    conv_state_indices: Any,
) -> Any:
    activation = "silu" if silu_activation else None
    places = cache_seqlens, conv_state_indices
    return causal_conv1d_update(x, conv_state, weight, bias, activation, *places)
