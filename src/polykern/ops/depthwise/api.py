"""The public functions of depthwise convolution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from polykern.ops.depthwise.op import forward, grad_input, grad_weight
from polykern.runtime.frontend import dispatch

Array = TypeVar("Array")
PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]


def depthwise_conv(
    x: Array,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    data_format: str = "channels_first",
    activation: None = None,
) -> Array:
    """Convolve each channel of a batch of images with its own M filters, which are not flipped.

    Output channel c * M + m reads input channel c. The result has x's dtype (under autocast, the
    autocast dtype) and x's memory order.

    Args:
        x: (N, C, H, W), or (N, H, W, C) for "channels_last". Any strides.
        weight: (C * M, 1, KH, KW), or (KH, KW, C, M) for "channels_last". It has x's dtype, or is
            float32 beside a 16-bit x, and is then rounded to x's dtype as it is loaded.
        bias: (C * M,), with the same choice of dtypes, or None.
        stride: One integer, or one for each axis.
        padding: Zeros around the image: one integer, one for each axis, a (before, after) pair
            for each axis, "valid", "same" (TensorFlow's, at any stride) or "causal".
        dilation: One integer, or one for each axis.
        data_format: "channels_first" or "channels_last". It names the axes; the strides pick the
            kernel.
        activation: Must be None.
    """
    if activation is not None:
        _refuse_activation("depthwise_conv", activation)
    geometry = stride, padding, dilation, data_format
    y: Array = dispatch(forward, (x, weight, bias), {"geometry": geometry})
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
    dw: Array = grad_weight(x, dy, weight_shape=weight_shape, dtype=dtype, geometry=geometry)[0]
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
    activation: None = None,
) -> tuple[Array, Array, Array | None]:
    """All the gradients of `depthwise_conv`: (dx, dw, db), where db is None if bias is.

    Each has the dtype and memory order of its own array.
    """
    caller = "depthwise_conv_backward"
    if activation is not None:
        _refuse_activation(caller, activation)
    geometry = stride, padding, dilation, data_format
    # This call sees all four arrays, so every check comes before any launch.
    dw, db = grad_weight(x, dy, weight, bias, caller=caller, geometry=geometry)
    return grad_input(dy, weight, x, caller=caller, geometry=geometry), dw, db


def _refuse_activation(caller: str, activation: object) -> None:
    raise ValueError(
        f"{caller}: activation must be None, got {activation!r}; apply it to the result"
    )
