"""Depthwise convolution with stages, for the torch.compile back end. It has no public name.

The stages are as in `stages.attaching`. The operators have no gradient rule.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from polykern.core.dtypes import DType
from polykern.core.options import is_last
from polykern.core.targets import Target
from polykern.core.views import Scalar, View
from polykern.ops.depthwise import op
from polykern.ops.depthwise.checks import Geometry
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.stages.attaching import attached, loaded
from polykern.ops.stages.op import apply
from polykern.ops.stages.passes import Application
from polykern.ops.stages.stage import Stage
from polykern.runtime.chains import chain
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Plan


def _require_channels_first(caller: str, geometry: Geometry) -> None:
    if is_last(caller, geometry[3]):
        raise ValueError(f"{caller}: the axes must be channels_first, in any memory order")


def _declare_forward(
    x: View,
    weight: View,
    bias: View | None,
    *operands: View | Scalar | None,
    geometry: Geometry,
    dtype: DType | None = None,
    before: Stage | None = None,
    after: Stage | None = None,
) -> Convolution:
    """Gives a tuple: the results of `after`, or else y alone. `dtype` acts as autocast's does."""
    _require_channels_first(forward.name, geometry)
    first, seen = loaded(before, x, operands)
    conv: Convolution = op.forward.declare(seen, weight, bias, autocast=dtype, geometry=geometry)
    last = attached(after, conv.merged_features, operands) if after else None
    outputs: Any = last.outputs if last else (conv.outputs,)
    return replace(conv, outputs=outputs, image=x, stages=(first, last))


@dataclass(frozen=True)
class _Backward:
    outputs: tuple[View | None, ...]
    for_dy: Application | None
    gradients: op.Gradients


def _declare_backward(
    dy: View,
    x: View,
    weight: View,
    *operands: View | Scalar | None,
    geometry: Geometry,
    needed: tuple[bool, bool] = (True, True),
    bias_dtype: DType | None = None,
    before_x: Stage | None = None,
    before_dy: Stage | None = None,
    after: Stage | None = None,
) -> _Backward:
    """Gives (dw, db, dx) as `op.backward` would, or in place of dx the results of `after`.

    dx is the gradient of what the convolution saw, which is the result of `before_x`.
    """
    _require_channels_first(backward.name, geometry)
    (for_dy, dy), (for_x, seen) = loaded(before_dy, dy, operands), loaded(before_x, x, operands)
    chosen: dict[str, Any] = {"geometry": geometry, "needed": needed, "bias_dtype": bias_dtype}
    call: op.Gradients = op.backward.declare(dy, seen, weight, **chosen)
    (dx, dw, db), for_input, for_weight = call.outputs, call.for_input, call.for_weight
    last = attached(after, dx, operands) if after and dx else None
    if for_input and last:
        for_input = replace(for_input, outputs=last.outputs, stages=(None, last))
    for_weight = for_weight and replace(for_weight, image=x, stages=(for_x, None))
    outputs = dw, db, *(last.outputs if last else [dx])
    call = replace(call, outputs=outputs, for_input=for_input, for_weight=for_weight)
    return _Backward(outputs, for_dy, call)


forward = Operator(_declare_forward, name="depthwise_conv_fused", listed=False)
backward = Operator(_declare_backward, name="depthwise_conv_fused_backward", listed=False)
forward.planner()(op.forward_kernels)


@backward.planner()
def backward_kernels(call: _Backward, target: Target) -> Plan:
    """Both passes read dy, so its stage runs once, ahead of them."""
    first = [apply.choose(call.for_dy, target)] if call.for_dy else []
    scratch = call.for_dy.outputs if call.for_dy else ()
    return chain([*first, op.backward.choose(call.gradients, target)], scratch)
