"""What a dense convolution and its gradients mean. Stages are as in `stages.attaching`.

Axes are (batch, channels, *size), in any memory order and with any number of spatial axes: a linear
layer has none. New arrays have adjacent channels, and dw has the weight's order.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from polykern.core.dtypes import FLOATS, DType, compute_dtype
from polykern.core.targets import Target
from polykern.core.views import Scalar, View
from polykern.lang.formulas.graph import Formula, Step
from polykern.ops.stages.attaching import attached, loaded
from polykern.ops.stages.finishing import Finish
from polykern.ops.stages.fusion import NO_STAGE, KernelStage
from polykern.ops.stages.op import apply
from polykern.ops.stages.passes import Application
from polykern.ops.stages.stage import Result, Stage
from polykern.runtime.chains import chain
from polykern.runtime.operators import Operator
from polykern.runtime.plans import Plan

Sizes = tuple[int, ...]
Geometry = tuple[Sizes, tuple[tuple[int, int], ...], Sizes]
"""For each spatial axis: the stride, the padding before and after, and the dilation."""


@dataclass(frozen=True)
class Dense:
    """A checked call of any pass. The fields from `stages` on are as in a depthwise one."""

    role: Literal["forward", "grad_input", "grad_weight"]
    outputs: tuple[View, ...]
    image: View
    """x or dx."""
    features: View
    """y or dy."""
    weight: View
    """weight or dw, as (features, channels, *taps)."""
    bias: View | None
    """Only the forward pass has one."""
    geometry: Geometry
    rounding: DType
    """What every array is rounded to as it is loaded."""
    stages: tuple[Application | None, Application | None] = None, None
    before: KernelStage = NO_STAGE
    after: KernelStage[Any] = NO_STAGE
    operand: View | None = None
    finish: Finish | None = None

    @property
    def real(self) -> DType:
        return compute_dtype(self.rounding)

    @property
    def is_pointwise(self) -> bool:
        return is_pointwise(self.weight, self.geometry)

    def with_source(self, array: View) -> Dense:
        field = "features" if self.role == "grad_input" else "image"
        return replace(self, **{field: array})  # type: ignore[arg-type]

    def with_result(self, array: View) -> Dense:
        """A declared forward pass with one result, which is to be stored there instead."""
        before, after = self.stages
        if after is None:
            return replace(self, outputs=(array,), features=array)
        return replace(self, outputs=(array,), stages=(before, replace(after, outputs=(array,))))

    def with_dest(self, array: View) -> Dense:
        field = "image" if self.role == "grad_input" else "features"
        return replace(self, **{field: array})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Gradients:
    """A checked backward pass. `for_dy` is the stage that makes the dy which the others read."""

    outputs: tuple[View | None, ...]
    for_dy: Application | None
    for_input: Dense | None
    for_weight: Dense | None
    for_bias: Application | None


def is_pointwise(weight: View, geometry: Geometry) -> bool:
    strides, pads = geometry[:2]
    return all(n == 1 for n in (*weight.shape[2:], *strides)) and not any(map(any, pads))


def _channels_last(name: str, dtype: DType, shape: Sizes) -> View:
    return View.dense(name, dtype, shape, (0, *range(2, len(shape)), 1))


def _features_shape(x: View, weight: View, geometry: Geometry, rounding: DType) -> Sizes:
    if rounding not in FLOATS:
        raise TypeError(f"dense_conv: takes floats, got {rounding}")
    if weight.ndim != x.ndim or weight.shape[1] != x.shape[1] or not weight.size:
        raise ValueError(f"dense_conv: a weight of {weight.shape} does not fit x of {x.shape}")
    axes = zip(x.shape[2:], weight.shape[2:], *geometry[:3], strict=True)
    out = [(n + sum(pad) - gap * (taps - 1) - 1) // step + 1 for n, taps, step, pad, gap in axes]
    if any(size < 1 for size in out):
        raise ValueError(f"dense_conv: the filter of {weight.shape} is larger than x of {x.shape}")
    return x.shape[0], weight.shape[0], *out


def _declare_forward(
    x: View,
    weight: View,
    bias: View | None,
    *operands: View | Scalar | None,
    geometry: Geometry,
    dtype: DType | None = None,
    before: Stage | None = None,
    after: Stage | None = None,
) -> Dense:
    """Gives a tuple: the results of `after`, or else y alone. `dtype` acts as autocast's does."""
    first, seen = loaded(before, x, operands)
    rounding = dtype or seen.dtype
    y = _channels_last("y", rounding, _features_shape(x, weight, geometry, rounding))
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"dense_conv: a bias of {bias.shape} does not fit {weight.shape}")
    last = attached(after, y, operands) if after else None
    outputs = last.outputs if last else (y,)
    return Dense("forward", outputs, x, y, weight, bias, geometry[:3], rounding, (first, last))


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
) -> Gradients:
    """Gives (dw, db, dx), or in place of dx the results of `after`.

    dx is the gradient of what the convolution saw, which is the result of `before_x`.
    """
    (for_dy, dy), (for_x, seen) = loaded(before_dy, dy, operands), loaded(before_x, x, operands)
    if dy.shape != (shape := _features_shape(x, weight, geometry, dy.dtype)):
        raise ValueError(f"dense_conv: dy must have the shape {shape}, got {dy.shape}")
    for_input = for_weight = for_bias = dw = db = None
    layer = None, geometry[:3], dy.dtype
    if needed[0]:
        dx = _channels_last("dx", seen.dtype, x.shape)
        last = attached(after, dx, operands) if after else None
        outputs = last.outputs if last else (dx,)
        for_input = Dense("grad_input", outputs, dx, dy, weight, *layer, (None, last))
    if needed[1]:
        dw = View.dense("dw", weight.dtype, weight.shape, weight.order)
        for_weight = Dense("grad_weight", (dw,), x, dy, dw, *layer, (for_x, None))
        if bias_dtype is not None:
            db = View.dense("db", bias_dtype, weight.shape[:1])
            for_bias = _sums(dy, db)
    last_outputs = for_input.outputs if for_input else (None,)
    return Gradients((dw, db, *last_outputs), for_dy, for_input, for_weight, for_bias)


def _sums(dy: View, db: View) -> Application:
    real, pixels = compute_dtype(dy.dtype), (0, *range(2, dy.ndim))
    formula = Formula((Step("input", real, (), 0), Step("sum", real, (0,), pixels)), (1,))
    along = [axis == 1 for axis in range(dy.ndim)]
    kept = db.restride([db.size if it else 1 for it in along], [int(it) for it in along])
    return Application((kept,), Stage(formula, (Result(db.dtype),)), (dy,), dy.shape)


def _part_of_backward(*_: Any) -> Any:
    raise TypeError("this pass is planned only as a part of dense_conv_backward")


forward = Operator(_declare_forward, name="dense_conv", listed=False)
backward = Operator(_declare_backward, name="dense_conv_backward", listed=False)
grad_input = Operator(_part_of_backward, name="dense_conv_grad_input", listed=False)
grad_weight = Operator(_part_of_backward, name="dense_conv_grad_weight", listed=False)


@backward.planner()
def separate_passes(call: Gradients, target: Target) -> Plan:
    parts = (
        (apply, call.for_dy),
        (grad_input, call.for_input),
        (grad_weight, call.for_weight),
        (apply, call.for_bias),
    )
    choices = [op.choose(part, target) for op, part in parts if part]
    return chain(choices, call.for_dy.outputs if call.for_dy else ())
