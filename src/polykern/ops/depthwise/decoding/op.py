"""One decoding step of a causal 1-D convolution: the operator, and its gradient.

The state followed by x is a window of k inputs. y is the window's one output, and the new state is
the window without its oldest input.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

from polykern.core.dtypes import compute_dtype
from polykern.core.views import View
from polykern.ops.arguments import array_frontend, beside
from polykern.ops.depthwise import op
from polykern.ops.depthwise.activations import Activation, read_activation
from polykern.ops.depthwise.checks import check_dtypes, check_layer, has_filter_rows, result_dtype
from polykern.ops.depthwise.decoding.histories import overlay, overwrite, stretch_like
from polykern.ops.elementwise.overlap import Overlap, find_overlap, repeats_elements
from polykern.runtime import dynamo, frontend
from polykern.runtime.operators import Backward, operator

_OVER_THE_WINDOW = 1, 0, 1, "channels_first"


@dataclass(frozen=True)
class Step:
    """A checked call, in the caller's axes."""

    outputs: tuple[View, View]
    """y and the new state, which in place is `state` itself."""
    x: View
    state: View
    weight: View
    bias: View | None
    activation: Activation | None

    @property
    def taps(self) -> int:
        return self.weight.shape[2]

    @property
    def multiplier(self) -> int:
        return self.weight.shape[0] // self.x.shape[1]


@operator(name="depthwise_conv_step", autocast="autocast")
def step(
    x: View,
    state: View,
    weight: View,
    bias: View | None = None,
    *,
    autocast: Any = None,
    activation: object = None,
    inplace: bool = False,
    caller: str = "depthwise_conv_step",
) -> Step:
    others = {"state": state, "weight": weight, "bias": bias}
    check_dtypes(caller, {"x": x}, others, ("bias",), autocast is not None)
    if x.ndim != 2:
        raise ValueError(f"{caller}: x must have shape (N, C), got {x.shape}")
    batch, channels = x.shape
    if weight.ndim != 3 or not has_filter_rows(weight.shape, channels):
        raise ValueError(
            f"{caller}: weight must have shape ({channels} * M, 1, k), got {weight.shape}"
        )
    taps = weight.shape[2]
    layer = check_layer(caller, (batch, channels, taps), weight.shape, bias, _OVER_THE_WINDOW)
    if state.shape != (batch, channels, taps - 1):
        raise ValueError(
            f"{caller}: for {taps} taps, state must have shape {(batch, channels, taps - 1)}, "
            f"got {state.shape}"
        )
    if inplace and repeats_elements(state):
        raise ValueError(
            f"{caller}: with inplace=True, state must not repeat elements, as a broadcast array "
            f"does, got shape {state.shape} with strides {state.strides}"
        )
    y = View.dense("y", result_dtype(caller, x, autocast), layer.out_shape[:2], x.order)
    new = state if inplace else View.dense("new_state", state.dtype, state.shape, state.order)
    function = read_activation(caller, activation, compute_dtype(y.dtype))
    return Step((y, new), x, state, weight, bias, function)


def in_place(arguments: tuple[Any, ...], activation: object, inplace: object) -> Any:
    """A call whose `inplace` is not plainly False."""
    if inplace is not True and not isinstance(inplace := frontend.plain_scalar(inplace), bool):
        raise TypeError(f"{step.name}: inplace must be True or False, got {inplace!r}")
    (x, state), torch = arguments[:2], sys.modules.get("torch")
    if inplace and torch is not None and isinstance(state, torch.Tensor):
        traced = dynamo.is_reading() or frontend.find(step.name, [state]).is_abstract(*arguments)
        if traced or (torch.is_grad_enabled() and any([_is_tracked(a) for a in arguments])):
            # The gradient reads the old state, so the step is given a copy of it.
            y, new_state = step(x, state.clone(), *arguments[2:], activation=activation)
            return y, state.copy_(new_state) if traced else overwrite(state, new_state)[0]
    if inplace and _overlap(state, x, *arguments[2:]):
        others = zip(("x", "weight", "bias"), (x, *arguments[2:]), strict=True)
        name = next(name for name, other in others if _overlap(state, other))
        raise ValueError(f"{step.name}: with inplace=True, {name} must not share memory with state")
    return frontend.dispatch(step, arguments, {"activation": activation, "inplace": inplace})


def _is_tracked(argument: Any) -> bool:
    return getattr(argument, "requires_grad", False)


def _overlap(state: Any, *others: Any) -> bool:
    if not (hasattr(state, "stride") or hasattr(state, "strides")):
        return False  # it is no array, or one that cannot be written
    arrays = *others, state
    front = frontend.find(step.name, arrays)
    return find_overlap(step.name, front, arrays, len(others)) != Overlap()


def checked_gradients(dy: Any, dstate: Any, arguments: tuple[Any, ...], activation: object) -> Any:
    """`gradients` takes several launches, so a user's arguments are all checked beforehand."""
    if dynamo.is_reading():
        return dynamo.call_unread(
            checked_gradients, "__call__", (dy, dstate, arguments, activation), {}
        )
    caller = "depthwise_conv_step_backward"
    front = array_frontend(caller, "dy", dy)
    names, views = ("dy", "dstate", "x", "state", "weight", "bias"), {}
    for name, array in zip(names, (dy, dstate, *arguments), strict=True):
        if array is not None:
            beside(caller, name, array, front, dy)
            try:
                views[name] = front.view(name, array)
            except TypeError as error:
                raise TypeError(f"{caller}: {name} {error}") from None
    call = step.declare(*map(views.get, names[2:]), activation=activation, caller=caller)
    for name, result in zip(names, call.outputs, strict=False):
        given = views.get(name, result)
        if (given.dtype, given.shape) != (result.dtype, result.shape):
            raise (TypeError if given.shape == result.shape else ValueError)(
                f"{caller}: {name} must be {result.dtype} of shape {result.shape}, like its "
                f"result, got {given.dtype} of shape {given.shape}"
            )
    return gradients(call, dy, dstate, arguments, activation)


def gradients(
    call: Step, dy: Any, dstate: Any, arguments: tuple[Any, ...], activation: object
) -> tuple[Any, ...]:
    """(dx, dstate, dw, db), as those of a convolution over the window. `dstate` may be None."""
    x, state, *parameters = arguments
    y, newest = call.outputs[0], call.taps - 1
    # The window's gradient has its dtype, and is added to dstate before it is rounded.
    wide = 0, compute_dtype(y.dtype), (*call.x.shape, call.taps), None
    (window,) = overlay(state, x, starts=(0, newest), results=(wide,))
    (dy,) = overlay(dy, starts=(0,), results=((0, y.dtype, (*y.shape, 1), None),))
    dwindow, dw, db = op.backward(
        dy,
        window,
        *parameters,
        geometry=_OVER_THE_WINDOW,
        activation=activation,
        needed=(True, True),
    )
    terms = (dwindow,) if dstate is None else (dwindow, dstate)
    results = stretch_like(call.x, newest), stretch_like(call.state)
    return *overlay(*terms, starts=(0, 1)[: len(terms)], results=results), dw, db


@step.gradient()
def _step_gradient(context: Backward, dy: Any, dstate: Any) -> tuple[Any, ...]:
    if context.options.get("inplace"):
        raise ValueError(f"{step.name}: inplace=True overwrote the state that the gradient needs")
    return gradients(context.call, dy, dstate, context.arguments, context.options.get("activation"))
