"""What depthwise convolution means: the checks, the shapes and the gradient of each pass.

Weights and biases are rounded to the dtype of y (or dy) as they are loaded. Products are summed in
float32, or float64 for float64, and rounded once at the store.
"""

from __future__ import annotations

from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, DType, f32, f64
from polykern.core.views import View
from polykern.ops.depthwise.geometry import Axis, Convolution, arrange, spatial_axes
from polykern.runtime.operators import Backward, operator

RANKS = (2,)

Geometry = tuple[object, object, object, object]
"""Stride, padding, dilation and data format, as given. One option is looked up faster."""


@operator(name="depthwise_conv", autocast="autocast")
def forward(
    x: View, weight: View, bias: View | None = None, *, autocast: Any = None, geometry: Geometry
) -> Convolution:
    caller = "depthwise_conv"
    _check_dtypes(
        caller, {"x": x}, {"weight": weight, "bias": bias}, ("bias",), autocast is not None
    )
    axes, shape, last = _shapes(caller, x.shape, weight.shape, bias, *geometry)
    dtype = x.dtype
    if autocast is not None and dtype is not f64:
        dtype = options.dtype(caller, "the autocast dtype", autocast, FLOATS)
    y = View.dense("y", dtype, shape, x.order)
    return arrange(y, x, y, weight, bias, axes, last)


@operator(name="depthwise_conv_grad_input")
def grad_input(
    dy: View,
    weight: View,
    x: View | None = None,
    *,
    input_shape: Any = None,
    like: tuple[DType, tuple[int, ...]] | None = None,
    caller: str = "depthwise_conv_grad_input",
    geometry: Geometry,
) -> Convolution:
    """dx has the dtype and memory order of `x`, or of `like` (from autograd), or else of dy."""
    _check_dtypes(caller, {"dy": dy, "x": x}, {"weight": weight}, ("x",), like is not None)
    shape = x.shape if x else options.shape(caller, "input_shape", input_shape)
    axes, out_shape, last = _shapes(caller, shape, weight.shape, None, *geometry)
    _check_dy(caller, dy, out_shape)
    dtype, order = like or (dy.dtype, (x or dy).order)
    dx = View.dense("dx", dtype, shape, order)
    return arrange(dx, dx, dy, weight, None, axes, last)


@operator(name="depthwise_conv_grad_weight")
def grad_weight(
    x: View,
    dy: View,
    weight: View | None = None,
    bias: View | None = None,
    *,
    weight_shape: Any = None,
    dtype: Any = None,
    like: tuple[DType, DType | None] | None = None,
    caller: str = "depthwise_conv_grad_weight",
    geometry: Geometry,
) -> Convolution:
    """Gives (dw, db), with the dtypes of `weight` and `bias`, or of `like` (from autograd)."""
    parameters = {"weight": weight, "bias": bias}
    optional = ("bias",) if weight_shape is None else ("weight", "bias")
    _check_dtypes(caller, {"x": x, "dy": dy}, parameters, optional, like is not None)
    shape = weight.shape if weight else options.shape(caller, "weight_shape", weight_shape)
    axes, out_shape, last = _shapes(caller, x.shape, shape, bias, *geometry)
    _check_dy(caller, dy, out_shape)
    chosen = (weight or x).dtype if dtype is None else options.dtype(caller, "dtype", dtype, FLOATS)
    weight_dtype, bias_dtype = like or (chosen, bias.dtype if bias else None)
    dw = View.dense("dw", weight_dtype, shape, weight.order if weight else None)
    db = View.dense("db", bias_dtype, [out_shape[-1 if last else 1]]) if bias_dtype else None
    return arrange((dw, db), x, dy, dw, db, axes, last)


def _check_dtypes(
    caller: str,
    data: dict[str, View | None],
    parameters: dict[str, View | None],
    optional: tuple[str, ...],
    mixed: bool,
) -> None:
    """With `mixed`, as under autocast, any floats narrower than float64 go together."""
    first = next(iter(data))
    for name, view in (data | parameters).items():
        if view is None and name in optional:
            continue
        if not isinstance(view, View):
            raise TypeError(
                f"{caller}: {name} must be an array, got {'a number' if view else None}"
            )
        options.dtype(caller, f"the dtype of {name}", view.dtype, FLOATS)
        leading = data[first].dtype  # type: ignore[union-attr]
        may_widen = name in parameters and leading.is_half
        if view.dtype is leading or (may_widen and view.dtype is f32):
            continue
        if not mixed or f64 in (view.dtype, leading):
            raise TypeError(
                f"{caller}: {name} must be {leading} like {first}"
                f"{', or float32' if may_widen else ''}, got {view.dtype}"
            )


def _shapes(
    caller: str,
    x: tuple[int, ...],
    weight: tuple[int, ...],
    bias: View | None,
    stride: object,
    padding: object,
    dilation: object,
    data_format: object,
) -> tuple[tuple[Axis, ...], tuple[int, ...], bool]:
    """The spatial axes, the shape of y, and whether channels come last."""
    last = options.is_last(caller, data_format)
    if len(x) - 2 not in RANKS:
        wanted = "(N, H, W, C)" if last else "(N, C, H, W)"
        raise ValueError(f"{caller}: x must have shape {wanted}, got {x}")
    channels, sizes = (x[-1], x[1:-1]) if last else (x[1], x[2:])
    if last:
        fits = len(weight) == len(x) and weight[-2] == channels and weight[-1] > 0
        wanted = f"(KH, KW, {channels}, M)"
    else:
        fits = len(weight) == len(x) and weight[1] == 1
        fits = fits and (weight[0] > 0 and weight[0] % channels == 0 if channels else not weight[0])
        wanted = f"({channels} * M, 1, KH, KW)"
    if not fits:
        raise ValueError(
            f"{caller}: for x of shape {x} and data_format {options.DATA_FORMATS[last]!r}, "
            f"weight must have shape {wanted}, got {weight}"
        )
    kernel, features = (weight[:-2], channels * weight[-1]) if last else (weight[2:], weight[0])
    if 0 in kernel:
        raise ValueError(f"{caller}: the filter needs a tap on every axis, got size {kernel}")
    if bias is not None and bias.shape != (features,):
        raise ValueError(f"{caller}: bias must have shape ({features},), got {bias.shape}")
    axes = spatial_axes(caller, sizes, kernel, stride, padding, dilation)
    out = [axis.out for axis in axes]
    return axes, (x[0], *out, features) if last else (x[0], features, *out), last


def _check_dy(caller: str, dy: View, shape: tuple[int, ...]) -> None:
    if dy.shape != shape:
        raise ValueError(f"{caller}: dy must have the output's shape {shape}, got {dy.shape}")


# Each pass is bilinear, so its gradients are the other two passes.


def _features(backward: Backward, x: Any, weight: Any, bias: Any = None) -> Any:
    dtype = backward.call.features.dtype
    return forward(x, weight, bias, autocast=dtype, geometry=backward.options["geometry"])


def _image(backward: Backward, dy: Any, weight: Any) -> Any:
    shape, like = backward.call.like_image
    return grad_input(
        dy, weight, input_shape=shape, like=like, geometry=backward.options["geometry"]
    )


def _parameters(backward: Backward, x: Any, dy: Any) -> Any:
    shape, like = backward.call.like_parameters
    return grad_weight(x, dy, weight_shape=shape, like=like, geometry=backward.options["geometry"])


@forward.gradient(saves=("x", "weight"))
def _forward_gradient(backward: Backward, dy: Any) -> tuple[Any, ...]:
    x, weight = backward.arguments[:2]
    dx = _image(backward, dy, weight) if backward.needed[0] else None
    return dx, *(_parameters(backward, x, dy) if any(backward.needed[1:]) else ())


@grad_input.gradient(saves=("dy", "weight"))
def _grad_input_gradient(backward: Backward, ddx: Any) -> tuple[Any, ...]:
    dy, weight = backward.arguments[:2]
    return (
        _features(backward, ddx, weight) if backward.needed[0] else None,
        _parameters(backward, ddx, dy)[0] if backward.needed[1] else None,
    )


@grad_weight.gradient(saves=("x", "dy"))
def _grad_weight_gradient(backward: Backward, ddw: Any, ddb: Any) -> tuple[Any, ...]:
    x, dy = backward.arguments[:2]
    if ddw.dtype != x.dtype and 8 in (ddw.dtype.itemsize, x.dtype.itemsize):
        raise NotImplementedError(
            f"depthwise_conv_grad_weight has no gradient when x is {x.dtype} and dw {ddw.dtype}"
        )
    return (
        _image(backward, dy, ddw) if backward.needed[0] else None,
        _features(backward, x, ddw, ddb) if backward.needed[1] else None,
    )
