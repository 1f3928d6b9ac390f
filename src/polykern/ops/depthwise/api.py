"""The public functions of depthwise convolution."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from polykern.ops.depthwise import transposed
from polykern.ops.depthwise.decoding import op as decoding
from polykern.ops.depthwise.op import activated, backward, forward, grad_input, grad_weight
from polykern.ops.depthwise.sequences import indices
from polykern.ops.depthwise.sequences import op as causal
from polykern.runtime.frontend import dispatch, plain_scalar

Array = TypeVar("Array")
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]
Gradients: TypeAlias = tuple[Array, Array, Array | None]
Activation: TypeAlias = str | Callable[[Any], Any] | None


def depthwise_conv(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    data_format: str = "channels_first",
    activation: Activation = None,
) -> Array:
    """Convolve each channel with its own M filters, which are not flipped, along 1, 2 or 3 axes.

    Output channel c * M + m reads input channel c. The result has x's dtype (under autocast, the
    autocast dtype) and x's memory order.

    Args:
        x: (N, C, *size), or (N, *size, C) for "channels_last". Any strides.
        weight: (C * M, 1, *kernel), or (*kernel, C, M) for "channels_last". It has x's dtype, or
            is float32 beside a 16-bit x, and is then rounded to x's dtype as it is loaded.
        bias: (C * M,), with the same choice of dtypes, or None.
        stride: One integer, or one for each axis.
        padding: Zeros around the image: one integer, one for each axis, a (before, after) pair
            for each axis, "valid", "same" (TensorFlow's, at any stride) or "causal".
        dilation: One integer, or one for each axis.
        data_format: "channels_first" or "channels_last". It names the axes; the strides pick the
            kernel.
        activation: None, "relu", "relu6", "silu", "gelu", "hardswish", or a `pk.elementwise`
            function of one argument. It is applied in the kernel, before the result is rounded.
    """
    options: dict[str, Any] = {"geometry": (stride, padding, dilation, data_format)}
    if activation is not None:
        options["activation"] = activation
    y: Array = dispatch(forward if activation is None else activated, (x, weight, bias), options)
    return y


def depthwise_conv_grad_input(
    dy: Array,
    weight: Any,
    input_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    data_format: str = "channels_first",
) -> Array:
    """The gradient of `depthwise_conv` for an x of `input_shape`, in dy's dtype and order."""
    geometry = stride, padding, dilation, data_format
    dx: Array = grad_input(dy, weight, input_shape=input_shape, geometry=geometry)
    return dx


def depthwise_conv_grad_weight(
    x: Array,
    dy: Any,
    weight_shape: Sequence[int],
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    data_format: str = "channels_first",
    dtype: Any = None,
) -> Array:
    """The gradient of `depthwise_conv` for a weight of `weight_shape`, in `dtype` or else x's."""
    geometry = stride, padding, dilation, data_format
    dw: Array = grad_weight(x, dy, weight_shape=weight_shape, dtype=dtype, geometry=geometry)
    return dw


def depthwise_conv_backward(
    dy: Array,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    data_format: str = "channels_first",
    activation: Activation = None,
) -> Gradients[Array]:
    """All the gradients of `depthwise_conv`: (dx, dw, db), where db is None if bias is.

    Each has the dtype and memory order of its own array.
    """
    options = {"geometry": (stride, padding, dilation, data_format), "activation": activation}
    gradients: Gradients[Array] = dispatch(backward, (dy, x, weight, bias), options)
    return gradients


def depthwise_conv_transpose(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    data_format: str = "channels_first",
) -> Array:
    """Spread each pixel of each channel through its own M filters, as in learned upsampling.

    Output channel c * M + m reads input channel c. Dtypes and memory order are as for
    `depthwise_conv`.

    Args:
        x: (N, C, *size), or (N, *size, C) for "channels_last". Any strides.
        weight: (C, M, *kernel), as in PyTorch with groups=C, or (*kernel, C, M) for
            "channels_last".
        bias: (C * M,), or None.
        stride: How far apart neighbouring pixels of x land.
        padding: What is cut from the result's edges, in the forms of `depthwise_conv`. "same" and
            "causal" leave size * stride pixels; "causal" cuts only the end, so that no output
            depends on a later input.
        output_padding: Further pixels at the end of each axis, fewer than its stride or dilation.
        dilation: One integer, or one for each axis.
        data_format: "channels_first" or "channels_last".
    """
    geometry = stride, padding, dilation, data_format, output_padding
    y: Array = dispatch(transposed.forward, (x, weight, bias), {"geometry": geometry})
    return y


def depthwise_conv_transpose_backward(
    dy: Array,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    data_format: str = "channels_first",
) -> Gradients[Array]:
    """The gradients of `depthwise_conv_transpose`: (dx, dw, db), where db is None if bias is."""
    geometry = stride, padding, dilation, data_format, output_padding
    gradients: Gradients[Array] = transposed.backward(dy, x, weight, bias, geometry=geometry)
    return gradients


def depthwise_conv_causal(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    seq_idx: Any = None,
    cu_seqlens: Any = None,
    initial_state: Any = None,
    return_final_state: bool = False,
    activation: Activation = None,
    check: bool = True,
) -> Any:
    """A causal 1-D convolution of packed sequences, or of one chunk of a longer sequence.

    Gives y, or with `return_final_state` (y, the final state). With none of its options it is
    `depthwise_conv(..., padding="causal")`.

    Args:
        x: (N, C, T). Any strides.
        weight: (C * M, 1, k).
        bias: (C * M,), or None.
        seq_idx: (N, T) integers, the sequence of each token. A token sees only its own sequence.
            A negative id is padding: its y is zero, and it has no part in any gradient.
        cu_seqlens: Instead of `seq_idx`, for N = 1: the S + 1 offsets of S sequences, from 0 to T.
        initial_state: (N, C, k - 1), the inputs before each row's first sequence, oldest first.
            With `cu_seqlens` it is (S, C, k - 1), one for each sequence. It may be longer.
        return_final_state: Also give the state after each row's last sequence, or with
            `cu_seqlens` after each sequence.
        activation: As for `depthwise_conv`.
        check: Whether to raise ValueError for bad ids or offsets. On a GPU that waits for the
            device, once for each array. Unchecked ones never cause a stray access.
    """
    if check:
        _check_packing("depthwise_conv_causal", x, seq_idx, cu_seqlens)
    options = {"activation": activation, "final": bool(return_final_state)}
    results = dispatch(
        causal.forward, (x, weight, bias, initial_state, seq_idx, cu_seqlens), options
    )
    return results if return_final_state else results[0]


def depthwise_conv_causal_backward(
    dy: Array,
    dstate: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    seq_idx: Any = None,
    cu_seqlens: Any = None,
    initial_state: Any = None,
    activation: Activation = None,
    check: bool = True,
) -> tuple[Array, Array, Array | None, Array | None]:
    """The gradients of `depthwise_conv_causal` for x, weight, bias and the initial state.

    `dy` and `dstate` are those of its two results. `dstate` may be None, for zeros.
    """
    if check:
        _check_packing("depthwise_conv_causal_backward", x, seq_idx, cu_seqlens)
    arguments = dy, dstate, x, weight, bias, initial_state, seq_idx, cu_seqlens
    dx, dw, db, dstate = dispatch(causal.backward, arguments, {"activation": activation})
    return dx, dw, db, dstate


def _check_packing(caller: str, x: Any, seq_idx: Any, cu_seqlens: Any) -> None:
    indices.require(caller, "seq_idx", seq_idx, indices.sequence_ids)
    indices.require(caller, "cu_seqlens", cu_seqlens, indices.offsets, x, 2)


def depthwise_conv_step(
    x: Array,
    state: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: Activation = None,
    inplace: bool = False,
    state_indices: Any = None,
    positions: Any = None,
    check: bool = True,
) -> tuple[Array, Array]:
    """One decoding step of a causal 1-D convolution: (y, the next state).

    Starting from a state of zeros, successive steps give the columns of
    `depthwise_conv(..., padding="causal")`.

    Args:
        x: (N, C), the newest input, or (N, C, T) for several. Any strides.
        state: (N, C, k - 1) or longer, the inputs before it, oldest first. Any strides. It has
            x's dtype, or is float32 beside a 16-bit x.
        weight: (C * M, 1, k). y is (N, C * M), or (N, C * M, T).
        bias: (C * M,), or None.
        activation: As for `depthwise_conv`.
        inplace: Write the next state into `state`, and return that.
        state_indices: (N,) integers. `state` is then a pool of any number of states, and each row
            uses the one that it names. A negative index is padding: its y is zero.
        positions: (N,) integers. Each state is then a ring, in which x is written from its
            position on, modulo the state's length. The caller advances them.
        check: Whether to raise ValueError for bad indices or positions, as for
            `depthwise_conv_causal`.
    """
    caller = "depthwise_conv_step"
    arguments: tuple[Any, ...] = x, state, weight, bias
    if state_indices is not None or positions is not None:
        arguments += state_indices, positions
        if check:
            indices.require(caller, "state_indices", state_indices, indices.slots, state)
            indices.require(caller, "positions", positions, indices.positions)
    if type(inplace) is not bool and not isinstance(inplace := plain_scalar(inplace), bool):
        raise TypeError(f"{caller}: inplace must be True or False, got {inplace!r}")
    if inplace:
        y, state = decoding.in_place(arguments, {"activation": activation, "inplace": True})
    else:
        y, state = dispatch(decoding.step, arguments, {"activation": activation})
    return y, state


def depthwise_conv_step_backward(
    dy: Array,
    dstate: Any,
    x: Any,
    state: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: Activation = None,
) -> tuple[Array, Array, Array, Array | None]:
    """The gradients of `depthwise_conv_step` for x, state, weight and bias, each like its array.

    `dy` and `dstate` are those of its two results. `dstate` may be None, for zeros.
    """
    caller = "depthwise_conv_step_backward"
    if state is None:
        raise TypeError(f"{caller}: state must be an array, got None")
    options = {"activation": activation, "caller": caller}
    dx, dstate, dw, db = decoding.gradients(dy, dstate, (x, state, weight, bias), options)
    return dx, dstate, dw, db
