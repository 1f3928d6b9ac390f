"""What depthwise convolution means: the operators, and the gradient of each.

Weights and biases are rounded to the dtype of y (or dy) as they are loaded. Products are summed in
float32, or float64 for float64, passed through the activation, and rounded once at the store.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from polykern.core import options
from polykern.core.dtypes import FLOATS, DType, compute_dtype
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.depthwise.activations import Activation, read_activation
from polykern.ops.depthwise.checks import Geometry, Layer, check_dtypes, check_layer, result_dtype
from polykern.ops.depthwise.geometry import Convolution, Role, arrange
from polykern.ops.depthwise.second_order import Arrays, second_order
from polykern.runtime.chains import chain
from polykern.runtime.operators import Backward, OneCall, Operator, operator
from polykern.runtime.plans import Plan


@operator(name="depthwise_conv", autocast="autocast")
def forward(
    x: View,
    weight: View,
    bias: View | None = None,
    *,
    autocast: Any = None,
    geometry: Geometry,
    contiguous: bool = False,
) -> Convolution:
    """y has x's memory order, unless `contiguous`. The planners serve `activated` too."""
    caller = "depthwise_conv"
    check_dtypes(
        caller, {"x": x}, {"weight": weight, "bias": bias}, ("bias",), autocast is not None
    )
    layer = check_layer(caller, x.shape, weight.shape, bias, geometry)
    order = None if contiguous else x.order
    y = View.dense("y", result_dtype(caller, x, autocast), layer.out_shape, order)
    return arrange("forward", y, x, y, weight, bias, layer.axes, layer.channels_last)


@functools.partial(Operator, name="depthwise_conv_activated", autocast="autocast", listed=False)
def activated(
    x: View,
    weight: View,
    bias: View | None = None,
    *,
    autocast: Any = None,
    geometry: Geometry,
    activation: object,
) -> Convolution:
    """`forward` with an activation. It stands apart because only its gradient needs the bias."""
    conv: Convolution = forward.declare(x, weight, bias, autocast=autocast, geometry=geometry)
    function = read_activation(forward.name, activation, conv.real)
    return replace(conv, stages=(None, function.on(conv.merged_features) if function else None))


@activated.planner()
def forward_kernels(conv: Convolution, target: Target) -> Plan:
    return chain([forward.choose(conv, target)])


@operator(name="depthwise_conv_grad_input")
def grad_input(
    dy: View, weight: View, x: View | None = None, *, input_shape: Any = None, geometry: Geometry
) -> Convolution:
    """dx has the shape and memory order of `x`, or else `input_shape` and the order of dy."""
    caller = "depthwise_conv_grad_input"
    check_dtypes(caller, {"dy": dy, "x": x}, {"weight": weight}, ("x",), False)
    shape = x.shape if x else options.shape(caller, "input_shape", input_shape)
    layer = check_layer(caller, shape, weight.shape, None, geometry)
    layer.check_dy(caller, dy)
    dx = View.dense("dx", dy.dtype, shape, (x or dy).order)
    return arrange("grad_input", dx, dx, dy, weight, None, layer.axes, layer.channels_last)


@operator(name="depthwise_conv_grad_weight")
def grad_weight(
    x: View,
    dy: View,
    weight: View | None = None,
    *,
    weight_shape: Any = None,
    dtype: Any = None,
    geometry: Geometry,
) -> Convolution:
    """dw is like `weight`, or else has `weight_shape`, and `dtype` or that of x."""
    caller, optional = "depthwise_conv_grad_weight", ("weight",)
    check_dtypes(caller, {"x": x, "dy": dy}, {"weight": weight}, optional, False)
    shape = weight.shape if weight else options.shape(caller, "weight_shape", weight_shape)
    layer = check_layer(caller, x.shape, shape, None, geometry)
    layer.check_dy(caller, dy)
    chosen = (weight or x).dtype if dtype is None else options.dtype(caller, "dtype", dtype, FLOATS)
    dw = View.dense("dw", chosen, shape, weight.order if weight else None)
    return arrange("grad_weight", dw, x, dy, dw, None, layer.axes, layer.channels_last)


PASSES = {"forward": forward, "grad_input": grad_input, "grad_weight": grad_weight}


@dataclass(frozen=True)
class Gradients:
    """A checked call of `backward`, as the passes that it stands for. One not needed is None."""

    outputs: tuple[View | None, ...]
    arrays: Arrays
    for_input: Convolution | None
    for_weight: Convolution | None
    activation: Activation | None = None
    recomputation: Convolution | None = None
    """With an activation: the forward pass that writes dz, which the other two read for dy."""


def new_gradients(
    caller: str,
    arrays: Arrays,
    geometry: Geometry,
    needed: tuple[bool, bool] | None,
    bias_dtype: DType | None,
) -> tuple[Layer, tuple[View | None, View | None, View | None]]:
    """Check a call of a `backward` operator, and give its (dx, dw, db)."""
    dy, x, weight, bias = arrays
    parameters = {"weight": weight, "bias": bias}
    check_dtypes(caller, {"x": x, "dy": dy}, parameters, ("bias",), needed is not None)
    layer = check_layer(caller, x.shape, weight.shape, bias, geometry)
    layer.check_dy(caller, dy)
    for_input, for_weight = needed or (True, True)
    return layer, (
        View.dense("dx", x.dtype, x.shape, x.order) if for_input else None,
        View.dense("dw", weight.dtype, weight.shape, weight.order) if for_weight else None,
        layer.new_bias(bias.dtype if bias else bias_dtype) if for_weight else None,
    )


@operator(name="depthwise_conv_backward")
def backward(
    dy: View,
    x: View,
    weight: View,
    bias: View | None = None,
    *,
    geometry: Geometry,
    activation: object = None,
    needed: tuple[bool, bool] | None = None,
    bias_dtype: DType | None = None,
) -> Gradients:
    """Gives (dx, dw, db), each like its own array.

    Autograd says whether dx and whether (dw, db) are `needed`, may mix dtypes as autocast does,
    and gives only the bias's dtype where the values do not matter.
    """
    caller, arrays = "depthwise_conv_backward", Arrays(dy, x, weight, bias)
    layer, (dx, dw, db) = new_gradients(caller, arrays, geometry, needed, bias_dtype)
    function = read_activation(caller, activation, compute_dtype(dy.dtype))

    def a_pass(
        role: Role, outputs: Any, image: View, features: View, w: View, b: Any
    ) -> Convolution:
        conv = arrange(role, outputs, image, features, w, b, layer.axes, layer.channels_last)
        return replace(conv, rounding=dy.dtype)

    dz, recomputation = dy, None
    if function is not None:  # dz stays in the arithmetic's dtype, so that results round once
        dz = View.dense("dz", compute_dtype(dy.dtype), dy.shape, x.order)
        conv, given = (a_pass("forward", dz, x, each, weight, bias) for each in (dz, dy))
        stage = function.gradient.on(conv.merged_features, given.merged_features)
        recomputation = replace(conv, stages=(None, stage))
    for_input = a_pass("grad_input", dx, dx, dz, weight, None) if dx else None
    for_weight = a_pass("grad_weight", (dw, db), x, dz, dw, db) if dw else None
    return Gradients((dx, dw, db), arrays, for_input, for_weight, function, recomputation)


@backward.planner()
def separate_passes(call: Gradients, target: Target) -> Plan:
    if call.recomputation is not None:
        rest = replace(call, activation=None, recomputation=None)
        choices = [forward.choose(call.recomputation, target), backward.choose(rest, target)]
        return chain(choices, [cast(View, call.recomputation.outputs)])
    passes = (grad_weight, call.for_weight), (grad_input, call.for_input)
    return chain([op.choose(conv, target) for op, conv in passes if conv is not None])


def needed_gradients(context: Backward) -> tuple[bool, bool]:
    """The option `needed`, in the gradient rule of an operator of (x, weight, bias)."""
    return context.needed[0], any(context.needed[1:])


def give_linear_gradient(
    layer: Operator, gradients: Operator, bias_of: Callable[[Any], Any]
) -> None:
    """A layer with no activation saves only x and the weight. `bias_of` reads its declared call."""

    def chosen(context: Backward) -> dict[str, Any]:
        bias, geometry = bias_of(context.call), context.options["geometry"]
        needed = needed_gradients(context)
        return {"geometry": geometry, "needed": needed, "bias_dtype": bias and bias.dtype}

    layer.gradient(saves=("x", "weight"))(OneCall(gradients, chosen))


give_linear_gradient(forward, backward, lambda conv: conv.bias)


@activated.gradient()
def _activated_gradient(context: Backward, dy: Any) -> Any:
    chosen = {name: context.options[name] for name in ("geometry", "activation")}
    return backward(dy, *context.arguments, needed=needed_gradients(context), **chosen)


@backward.gradient(zeros_for_unused=False)
def _backward_gradient(context: Backward, *seeds: Any) -> tuple[Any, ...]:
    return second_order(context, seeds, forward, backward, context.call.activation)


# Each single pass is bilinear, so its gradients are the other two passes.


def _features(context: Backward, x: Any, weight: Any) -> Any:
    dtype = context.call.features.dtype
    return forward(x, weight, autocast=dtype, geometry=context.options["geometry"])


@grad_input.gradient(saves=("dy", "weight"))
def _grad_input_gradient(context: Backward, ddx: Any) -> tuple[Any, ...]:
    dy, weight = context.arguments[:2]
    for_dy, for_weight, geometry = *context.needed[:2], context.options["geometry"]
    ddy = _features(context, ddx, weight) if for_dy else None
    if not for_weight:
        return (ddy,)
    return ddy, backward(dy, ddx, weight, geometry=geometry, needed=(False, True))[1]


@grad_weight.gradient(saves=("x", "dy"))
def _grad_weight_gradient(context: Backward, ddw: Any) -> tuple[Any, ...]:
    x, dy = context.arguments[:2]
    if ddw.dtype != x.dtype and 8 in (ddw.dtype.itemsize, x.dtype.itemsize):
        raise NotImplementedError(
            f"depthwise_conv_grad_weight has no gradient when x is {x.dtype} and dw {ddw.dtype}"
        )
    for_x, for_dy, geometry = *context.needed[:2], context.options["geometry"]
    return (
        backward(dy, x, ddw, geometry=geometry, needed=(True, False))[0] if for_x else None,
        _features(context, x, ddw) if for_dy else None,
    )
