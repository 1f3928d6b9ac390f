"""Transposed convolution: the input gradient's kernels, run for their own sake with a bias.

y has the place of the image, and x that of the features. Each channel of x is first repeated for
its M filters, which leaves a layer of C * M channels with one filter each.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from polykern.core.dtypes import DType, compute_dtype
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.depthwise import op
from polykern.ops.depthwise.checks import Geometry, Layer, check_dtypes, check_layer, result_dtype
from polykern.ops.depthwise.geometry import Role, arrange, channels_first, filters_first
from polykern.ops.depthwise.second_order import Arrays, second_order, sum_formula
from polykern.ops.elementwise.op import Application, evaluate
from polykern.runtime.chains import chain
from polykern.runtime.operators import Backward, operator
from polykern.runtime.plans import Choice, Plan

_MOST_SEPARATE_TERMS = 8


@dataclass(frozen=True)
class Transposition:
    """A checked call of either operator, in the caller's axes. Going forward, y stands for dy."""

    outputs: Any
    arrays: Arrays
    layer: Layer


@operator(name="depthwise_conv_transpose", autocast="autocast")
def forward(
    x: View, weight: View, bias: View | None = None, *, autocast: Any = None, geometry: Geometry
) -> Transposition:
    caller = "depthwise_conv_transpose"
    check_dtypes(
        caller, {"x": x}, {"weight": weight, "bias": bias}, ("bias",), autocast is not None
    )
    layer = check_layer(caller, x.shape, weight.shape, bias, geometry)
    y = View.dense("y", result_dtype(caller, x, autocast), layer.out_shape, x.order)
    return Transposition(y, Arrays(y, x, weight, bias), layer)


@operator(name="depthwise_conv_transpose_backward")
def backward(
    dy: View,
    x: View,
    weight: View,
    bias: View | None = None,
    *,
    geometry: Geometry,
    needed: tuple[bool, bool] | None = None,
    bias_dtype: DType | None = None,
) -> Transposition:
    """Gives (dx, dw, db), with the options of `op.backward`."""
    caller, arrays = "depthwise_conv_transpose_backward", Arrays(dy, x, weight, bias)
    layer, outputs = op.new_gradients(caller, arrays, geometry, needed, bias_dtype)
    return Transposition(outputs, arrays, layer)


op.give_linear_gradient(forward, backward, lambda call: call.arrays.bias)


@backward.gradient(saves=("dy", "x", "weight"), zeros_for_unused=False)
def _backward_gradient(context: Backward, *seeds: Any) -> tuple[Any, ...]:
    return second_order(context, seeds, forward, backward)


@forward.planner()
def input_gradient_kernels(call: Transposition, target: Target) -> Plan:
    steps = _Steps(forward.name, call, target)
    x, weight = steps.repeated_x(), steps.stacked_weight()
    steps.run("grad_input", steps.y, x, weight, call.arrays.bias)
    return steps.plan()


@backward.planner()
def forward_and_weight_kernels(call: Transposition, target: Target) -> Plan:
    steps, last = _Steps(backward.name, call, target), call.layer.channels_last
    dx, dw, db = call.outputs
    if db is not None:
        strides = [int(axis == 1) for axis in range(steps.y.ndim)]
        steps.copy(steps.y, db.restride([db.size**step for step in strides], strides))
    if dw is not None:
        dw = filters_first(dw, last)
        dense = dw if _stacked(dw) else steps.scratch("dense_dw", dw.dtype, dw.shape)
        steps.run("grad_weight", dense, steps.repeated_x(), dense)
        if dense is not dw:
            steps.copy(dense, dw)
    if dx is not None:
        dx = channels_first(dx, last)
        # The terms of each channel's sum stay in the arithmetic's dtype, so that it rounds once.
        terms = dx if steps.multiplier == 1 else steps.widened("terms", compute_dtype(dx.dtype))
        steps.run("forward", terms, terms, steps.stacked_weight())
        if terms is not dx:
            steps.add_filters(terms, dx)
    return steps.plan()


def _stacked(weight: View) -> View | None:
    """(C, M, *taps) as (C * M, 1, *taps), if its strides allow."""
    (channels, multiplier, *taps), (outer, inner, *rest) = weight.shape, weight.strides
    if multiplier > 1 and channels > 1 and outer != inner * multiplier:
        return None
    step = inner if multiplier > 1 else outer
    return weight.restride((channels * multiplier, 1, *taps), (step, step, *rest))


class _Steps:
    """Collects the passes of one call, and the scratch between them. Channels come first."""

    def __init__(self, name: str, call: Transposition, target: Target) -> None:
        last = call.layer.channels_last
        self.y, self._x = (channels_first(array, last) for array in call.arrays[:2])
        self._weight = filters_first(call.arrays.weight, last)
        self.multiplier = self._weight.shape[1]
        self._name, self._axes, self._target = name, call.layer.axes, target
        self._choices: list[Choice] = []
        self._scratch: list[View] = []

    def plan(self) -> Plan:
        parts = [part for choice in self._choices for part in choice.parts]
        return chain([replace(part, operator=self._name) for part in parts], self._scratch)

    def run(
        self, role: Role, output: View, x: View, weight: View, bias: View | None = None
    ) -> None:
        """A pass of the convolution that goes from y to the repeated x."""
        conv = arrange(role, output, self.y, x, _stacked(weight) or weight, bias, self._axes, False)
        self._choices.append(
            op.PASSES[role].choose(replace(conv, rounding=self.y.dtype), self._target)
        )

    def copy(self, source: View, dest: View) -> None:
        """It repeats along axes where `source` has size 1, and sums where `dest` has."""
        shape = tuple(m if n == 1 else n for n, m in zip(source.shape, dest.shape, strict=True))
        self._apply(Application(dest, Formula.identity(source.dtype), (source,), shape, dest.order))

    def add_filters(self, terms: View, dest: View) -> None:
        """A few terms add faster as separate inputs than as a reduction along a short axis."""
        terms, dest = self.by_filter(terms), self.by_filter(dest)
        if self.multiplier > _MOST_SEPARATE_TERMS:
            return self.copy(terms, dest)
        inputs = tuple(terms.slice(2, copy, copy + 1) for copy in range(self.multiplier))
        formula = sum_formula(self.multiplier, dest.dtype)
        return self._apply(Application(dest, formula, inputs, dest.shape, dest.order))

    def _apply(self, call: Application) -> None:
        self._choices.append(replace(evaluate.choose(call, self._target), planner="copy_or_sum"))

    def scratch(self, name: str, dtype: DType, shape: Any, order: Any = None) -> View:
        self._scratch.append(View.dense(name, dtype, shape, order))
        return self._scratch[-1]

    def widened(self, name: str, dtype: DType) -> View:
        """Scratch like x, with M channels for each of its own."""
        batch, _, *size = self._x.shape
        return self.scratch(name, dtype, (batch, self.y.shape[1], *size), self._x.order)

    def by_filter(self, array: View) -> View:
        """With the channels split in (C, M), or in (C, 1) for an array like x."""
        channels = self._x.shape[1]
        return array.split(1, channels, array.shape[1] // max(channels, 1))

    def repeated_x(self) -> View:
        if self.multiplier == 1:
            return self._x
        repeated = self.widened("repeated_x", self._x.dtype)
        self.copy(self.by_filter(self._x), self.by_filter(repeated))
        return repeated

    def stacked_weight(self) -> View:
        """The weight, or a copy of it that `_stacked` takes."""
        if _stacked(self._weight):
            return self._weight
        dense = self.scratch("dense_weight", self._weight.dtype, self._weight.shape)
        self.copy(self._weight, dense)
        return dense
