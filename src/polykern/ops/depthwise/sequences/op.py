"""What a causal convolution over sequences means: the operators, and their gradients.

A row of x holds one sequence, or several that `ids` or `offsets` tell apart. A token sees only its
own sequence, and before that the sequence's state, or zeros. With `ids` a row's initial state
belongs to its first sequence and its final state to its last; with `offsets` each has its own.

With `flat` a call follows causal-conv1d: the weight is (C, k), the arrays may have any float
dtypes, and the weights are not rounded to that of x.
"""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, compute_dtype, i32, i64
from polykern.core.targets import Target
from polykern.core.views import View, repeats_elements
from polykern.ops.depthwise.activations import read_activation
from polykern.ops.depthwise.checks import check_bias, check_dtypes, has_filter_rows, result_dtype
from polykern.ops.depthwise.sequences import edges, general
from polykern.ops.depthwise.sequences.layer import Arithmetic, Layer
from polykern.ops.depthwise.sequences.second_order import second_order
from polykern.runtime.operators import Backward, Call, OneCall, Operator, operator
from polykern.runtime.plans import Launch, Plan

_MOST_TAPS = 1 << 20


def checked_layer(
    caller: str,
    x: View,
    weight: View,
    bias: View | None,
    state: View | None,
    *,
    dtype: Any,
    activation: object,
    flat: bool,
) -> Layer:
    """The part of a call that every operator shares. `dtype` is the one that autocast asks for.

    `outputs` is y in the caller's axes. An x of (N, C) is one token.
    """
    others = {"state": state, "weight": weight, "bias": bias}
    for arrays in [{n: v} for n, v in ({"x": x} | others).items() if v or n in ("x", "weight")]:
        check_dtypes(caller, arrays, {}, (), False)
    if not flat:
        check_dtypes(caller, {"x": x}, others, ("bias", "state"), dtype is not None)
    if x.ndim not in (2, 3):
        raise ValueError(f"{caller}: x must have shape (N, C) or (N, C, T), got {x.shape}")
    rows, channels, *tokens = x.shape
    fits = weight.shape[:-1] == (channels,) if flat else weight.ndim == 3
    if not fits or not (flat or has_filter_rows(weight.shape, channels)):
        wanted = f"({channels}, k)" if flat else f"({channels} * M, 1, k)"
        raise ValueError(f"{caller}: weight must have shape {wanted}, got {weight.shape}")
    if not 0 < weight.shape[-1] <= _MOST_TAPS:
        raise ValueError(f"{caller}: a filter has 1 to 2^20 taps, got {weight.shape[-1]}")
    check_bias(caller, bias, weight.shape[0])
    result = result_dtype(caller, x, dtype)
    real = compute_dtype(result)
    function = read_activation(caller, "silu" if activation == "swish" else activation, real)
    y = View.dense("y", result, (rows, weight.shape[0], *tokens), x.order)
    return Layer(
        y,
        Arithmetic(function, result, real if flat else result),
        with_tokens(x),
        with_tokens(y),
        _by_channel(weight, channels),
        bias and _by_channel(bias, channels),
        state,
    )


def with_tokens(view: View) -> View:
    return view if view.ndim == 3 else view.restride((*view.shape, 1), (*view.strides, 0))


def _by_channel(parameter: View, channels: int) -> View:
    """(channels, multiplier, taps) for a weight, and the first two for a bias."""
    split = parameter.split(0, channels, parameter.shape[0] // channels if channels else 1)
    return split if split.ndim < 4 else split.permute(0, 1, 3)


def check_state(caller: str, name: str, layer: Layer, count: int | None) -> None:
    state, least, channels = layer.state, layer.taps - 1, layer.x.shape[1]
    if state and (
        state.ndim != 3
        or state.shape[1] != channels
        or state.shape[2] < least
        or (count is not None and state.shape[0] != count)
    ):
        wanted = f"({'pool' if count is None else count}, {channels}, {least})"
        raise ValueError(
            f"{caller}: for {layer.taps} taps, {name} must have shape {wanted} or be longer, "
            f"got {state.shape}"
        )


def check_indices(caller: str, name: str, view: Any, shape: tuple[int, ...] | None) -> None:
    """A shape of None asks for offsets: one axis, which is not empty."""
    if view is None:
        return
    if not isinstance(view, View) or view.dtype not in (i32, i64):
        got = view.dtype if isinstance(view, View) else "a number"
        raise TypeError(f"{caller}: {name} must be an array of int32 or int64, got {got}")
    if view.shape != shape if shape else view.ndim != 1 or not view.size:
        wanted = shape or "(sequences + 1,)"
        raise ValueError(f"{caller}: {name} must have shape {wanted}, got {view.shape}")


def _packed(caller: str, layer: Layer, ids: View | None, offsets: View | None) -> Layer:
    rows, _, tokens = layer.x.shape
    check_indices(caller, "seq_idx", ids, (rows, tokens))
    check_indices(caller, "cu_seqlens", offsets, None)
    if ids and offsets:
        raise ValueError(f"{caller}: give seq_idx or cu_seqlens, not both")
    if offsets and rows != 1:
        raise ValueError(f"{caller}: with cu_seqlens, x must be one packed row, got {rows} rows")
    layer = replace(layer, ids=ids, offsets=offsets)
    check_state(caller, "the initial state", layer, layer.sequences)
    return layer


def _like_final(layer: Layer) -> View:
    like = layer.state or layer.x
    length = layer.state.shape[2] if layer.state else layer.taps - 1
    order = (0, 2, 1) if like.is_dense(1) and not like.is_dense(2) else None
    return View.dense("final_state", like.dtype, (layer.sequences, like.shape[1], length), order)


@operator(name="depthwise_conv_causal", autocast="autocast")
def forward(
    x: View,
    weight: View,
    bias: View | None = None,
    state: View | None = None,
    seq_idx: View | None = None,
    cu_seqlens: View | None = None,
    *,
    autocast: Any = None,
    activation: object = None,
    final: bool = False,
    flat: bool = False,
) -> Layer:
    """Gives y, and the final state or None."""
    caller = "causal_conv1d_fn" if flat else "depthwise_conv_causal"
    layer = checked_layer(
        caller, x, weight, bias, state, dtype=autocast, activation=activation, flat=flat
    )
    layer = _packed(caller, layer, seq_idx, cu_seqlens)
    last = _like_final(layer) if final else None
    return replace(layer, outputs=(layer.outputs, last), final=last)


@operator(name="depthwise_conv_causal_backward")
def backward(
    dy: View,
    dstate: View | None,
    x: View,
    weight: View,
    bias: View | None = None,
    state: View | None = None,
    seq_idx: View | None = None,
    cu_seqlens: View | None = None,
    dx: View | None = None,
    *,
    dtype: Any = None,
    activation: object = None,
    flat: bool = False,
    caller: str = "depthwise_conv_causal_backward",
) -> Layer:
    """Gives the gradients of x, the weight, the bias and the state. `dx` is written, if given."""
    layer = checked_layer(
        caller, x, weight, bias, state, dtype=dtype, activation=activation, flat=flat
    )
    layer = _packed(caller, layer, seq_idx, cu_seqlens)
    check_dtypes(caller, {"dy": dy}, {}, (), False)
    expected = layer.outputs, _like_final(layer), x
    for name, given, like in zip(("dy", "dstate", "dx"), (dy, dstate, dx), expected, strict=True):
        if given and (given.dtype, given.shape) != (like.dtype, like.shape):
            raise (TypeError if given.shape == like.shape else ValueError)(
                f"{caller}: {name} must be {like.dtype} of shape {like.shape}, like its "
                f"{'array' if like is x else 'result'}, got {given.dtype} of shape {given.shape}"
            )
    if dx and repeats_elements(dx):
        raise ValueError(f"{caller}: dx must not repeat elements, as a broadcast array does")
    new_dx, dw, db, dinitial = (
        view and View.dense(f"gradient {at}", view.dtype, view.shape, view.order)
        for at, view in enumerate((x, weight, bias, state))
    )
    assert new_dx and dw
    dx, channels = dx or new_dx, x.shape[1]
    return replace(
        layer,
        outputs=(dx, dw, db, dinitial),
        y=with_tokens(dy),
        final=dstate,
        dx=with_tokens(dx),
        dw=_by_channel(dw, channels),
        db=db and _by_channel(db, channels),
        dstate=dinitial,
        given=(dy, dstate, x, weight, bias, state),
    )


def backward_options(context: Backward) -> dict[str, Any]:
    given = context.options
    return {
        "dtype": given.get("autocast"),
        "activation": given.get("activation"),
        "flat": given.get("flat", False),
    }


_ARGUMENTS = "x", "weight", "bias", "state", "seq_idx", "cu_seqlens"
forward.gradient(saves=_ARGUMENTS)(OneCall(backward, backward_options))
backward.gradient(zeros_for_unused=False)(
    lambda context, *seeds: second_order(context, seeds, forward, backward)
)


@functools.partial(Operator, name="depthwise_conv_last_inputs", listed=False)
def last_inputs(x: View, cu_seqlens: View, *, length: Any) -> Call:
    """For x of (tokens, channels): each sequence's last inputs, after zeros if it has too few."""
    caller = "causal_conv1d_varlen_states"
    options.dtype(caller, "the dtype of x", x.dtype, FLOATS)
    if x.ndim != 2:
        raise ValueError(f"{caller}: x must have shape (tokens, channels), got {x.shape}")
    check_indices(caller, "cu_seqlens", cu_seqlens, None)
    shape = cu_seqlens.shape[0] - 1, x.shape[1], options.integer(caller, "state_len", length, 0)
    return Call(View.dense("states", x.dtype, shape, (0, 2, 1)), x=x, offsets=cu_seqlens)


@last_inputs.planner("simd", "simt")
def gathered(call: Any, target: Target) -> Plan:
    (count, channels, _), x = call.outputs.shape, call.x
    states = edges.States(
        None, call.outputs.permute(0, 2, 1), None, None, call.offsets, None, None, count
    )
    lanes = general.span_lanes(channels, compute_dtype(x.dtype), target)
    kernel = edges.last_inputs(x.split(0, 1, x.shape[0]), states, lanes=lanes)
    return Plan([Launch.over(general.span_count(count, channels, lanes), kernel, target)])
