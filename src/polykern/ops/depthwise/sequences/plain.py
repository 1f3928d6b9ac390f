"""`depthwise_conv(..., padding="causal")` and its gradients, on the kernels for sequences."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, cast

from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.depthwise.activations import Activation
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.op import Gradients
from polykern.ops.depthwise.sequences.layer import Arithmetic, Layer
from polykern.ops.depthwise.sequences.plans import SHORT_TAPS, causal_tiles
from polykern.runtime.plans import Decline, Plan

_NOT_CAUSAL = Decline(f"is for causal 1-D layers of up to {SHORT_TAPS} taps with an activation")


def causal_activated(conv: Convolution, target: Target) -> Plan | Decline:
    after = conv.stages[1]
    if after is None or not _is_short_and_causal(conv):
        return _NOT_CAUSAL
    return causal_tiles(_layer(conv, Activation(after.stage.formula)), target)


def causal_gradients(call: Gradients, target: Target) -> Plan | Decline:
    conv, for_input, for_weight = call.recomputation, call.for_input, call.for_weight
    if not (conv and for_input and for_weight and _is_short_and_causal(conv)):
        return _NOT_CAUSAL
    dy = cast(View, cast(Any, conv.stages[1]).operands[1])
    gradients: dict[str, Any] = {
        "dx": for_input.image,
        "dw": for_weight.weight,
        "db": for_weight.bias,
    }
    return causal_tiles(replace(_layer(conv, call.activation), y=dy, **gradients), target)


def _is_short_and_causal(conv: Convolution) -> bool:
    axis, *others = conv.axes
    is_causal = (axis.stride, axis.dilation, axis.before, axis.after) == (1, 1, axis.taps - 1, 0)
    return is_causal and not others and axis.taps <= SHORT_TAPS


def _layer(conv: Convolution, activation: Activation | None) -> Layer:
    arithmetic = Arithmetic(activation, conv.rounding, conv.rounding)
    return Layer(conv.outputs, arithmetic, conv.image, conv.merged_features, conv.weight, conv.bias)
