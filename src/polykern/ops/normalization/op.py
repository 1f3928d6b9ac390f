"""What the norms mean: y = activation(norm(x) * weight + bias + residual), rounded once.

Statistics and sums are in float32, or float64 for a float64 x. Each norm's option `form` is what
the function of its name in `forms` takes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from polykern.core import options
from polykern.core.dtypes import FLOATS, compute_dtype
from polykern.core.views import Scalar, View
from polykern.ops.normalization import forms
from polykern.ops.normalization.forms import Form, Gradients, Norm, Running, Terms
from polykern.ops.normalization.rows_simd import rows_in_cache
from polykern.ops.normalization.second_order import second_order
from polykern.ops.normalization.staged import stages, whole_rows
from polykern.ops.stages.activations import activation_formula
from polykern.runtime.batching import Batched
from polykern.runtime.operators import Backward, OneCall, Operator

_FORMS: dict[str, Callable[[str, View, Any], Form]] = {
    "batch_norm": forms.batch_form,
    "layer_norm": forms.layer_form,
    "rms_norm": forms.rms_form,
    "group_norm": forms.group_form,
}
_PER_ROW = "layer_norm", "rms_norm"


def _require(caller: str, name: str, view: Any, shape: Sequence[int] | None) -> None:
    if view is None:
        return
    if not isinstance(view, View):
        raise TypeError(f"{caller}: {name} must be an array, got a number")
    options.dtype(caller, f"the dtype of {name}", view.dtype, FLOATS)
    if shape is not None and view.shape != tuple(shape):
        raise ValueError(f"{caller}: {name} must have the shape {tuple(shape)}, got {view.shape}")


def _checked(caller: str, given: Terms, form: Any, activation: object) -> Norm:
    """With no outputs yet."""
    if given.x is None:
        raise TypeError(f"{caller}: x must be an array, got None")
    _require(caller, "x", given.x, None)
    found = _FORMS[caller.removesuffix("_backward")](caller, given.x, form)
    if found.frozen and None in (given.mean, given.variance):
        raise ValueError(f"{caller}: without training=True it needs running_mean and running_var")
    for name, view, shape in (
        ("weight", given.weight, found.parameter_shape),
        ("bias", given.bias, found.parameter_shape),
        ("residual", given.residual, given.x.shape),
        ("dy", given.dy, given.x.shape),
        ("running_mean", given.mean, found.statistics_shape),
        ("running_var", given.variance, found.statistics_shape),
    ):
        _require(caller, name, view, shape)
    terms = Terms(
        found.element(given.x),
        found.parameter(given.weight),
        found.parameter(given.bias),
        found.element(given.residual),
        given.eps,
        found.statistic(given.mean),
        found.statistic(given.variance),
        found.element(given.dy),
    )
    formula = activation_formula(caller, activation, compute_dtype(given.x.dtype))
    return Norm((), found, terms, formula)


def _forward(caller: str) -> Callable[..., Norm]:
    def declare(
        x: View,
        weight: View | None,
        bias: View | None,
        residual: View | None,
        eps: Scalar,
        running_mean: View | None = None,
        running_var: View | None = None,
        num_batches_tracked: View | None = None,
        momentum: Scalar | None = None,
        *,
        form: Any,
        activation: object = None,
        dtype: Any = None,
        inplace: bool = True,
    ) -> Norm:
        """Gives y, in `dtype` or else that of x.

        Group norm gives (y, mean, variance), and so does batch norm in training, followed by its
        three running values.
        """
        given = Terms(x, weight, bias, residual, eps, running_mean, running_var)
        call = _checked(caller, given, form, activation)
        chosen = x.dtype if dtype is None else options.dtype(caller, "dtype", dtype, FLOATS)
        y, found = View.dense("y", chosen, x.shape, x.order), call.form
        call = replace(call, outputs=y, y=found.element(y))
        if caller in _PER_ROW or found.frozen:
            return call
        shape = found.statistics_shape
        mean, variance = (View.dense(name, call.real, shape) for name in ("mean", "variance"))
        terms = call.terms._replace(mean=found.statistic(mean), variance=found.statistic(variance))
        call = replace(call, outputs=(y, mean, variance), terms=terms)
        if found.is_grouped:
            return call
        running = Running(running_mean, running_var, num_batches_tracked)
        return _with_running(caller, call, running, momentum, inplace)

    return declare


def _with_running(
    caller: str, call: Norm, given: Running, momentum: Scalar | None, inplace: bool
) -> Norm:
    form = call.form
    if (given.mean is None) != (given.variance is None):
        raise ValueError(f"{caller}: give both running_mean and running_var, or neither")
    for name, view in (("running_mean", given.mean), ("running_var", given.variance)):
        if inplace and view is not None and view.size > 1 and not view.strides[0]:
            raise ValueError(f"{caller}: {name} is written, so it cannot be broadcast")
    batches = given.batches
    is_counter = isinstance(batches, View) and batches.dtype.is_integer and batches.size == 1
    if batches is not None and not is_counter:
        raise TypeError(f"{caller}: num_batches_tracked must be an array of one integer")
    if momentum is None and given.mean is not None and batches is None:
        raise ValueError(f"{caller}: momentum=None averages over num_batches_tracked; pass that")

    def spread(arrays: Sequence[Any]) -> Running:
        one = arrays[2] and arrays[2].restride(form.only(()), [0] * len(form.shape))
        return Running(form.statistic(arrays[0]), form.statistic(arrays[1]), one)

    running = spread(given)
    new = [x and View.dense(f"new {x.buffer}", x.dtype, x.shape) for x in given]
    outputs = (*call.outputs, *(given if inplace else new))
    updated = running if inplace else spread(new)
    return replace(call, outputs=outputs, momentum=momentum, running=running, updated=updated)


def _backward(caller: str) -> Callable[..., Norm]:
    def declare(
        dy: View,
        x: View,
        weight: View | None,
        bias: View | None,
        residual: View | None,
        eps: Scalar,
        mean: View | None = None,
        variance: View | None = None,
        *,
        form: Any,
        activation: object = None,
        needed: tuple[bool, ...] = (True,) * 4,
    ) -> Norm:
        """Gives those that are `needed` of (dx, dweight, dbias, dresidual), each like its array.

        Statistics that are not given are found again from x.
        """
        if dy is None:
            raise TypeError(f"{caller}: dy must be an array, got None")
        given = Terms(x, weight, bias, residual, eps, mean, variance, dy)
        call = _checked(caller, given, form, activation)
        dx, dweight, dbias, dresidual = outputs = tuple(
            View.dense(f"d{name}", view.dtype, view.shape, view.order) if view and need else None
            for name, view, need in zip(Gradients._fields, given, needed, strict=False)
        )
        element, parameter = call.form.element, call.form.parameter
        gradients = Gradients(element(dx), parameter(dweight), parameter(dbias), element(dresidual))
        return replace(call, outputs=outputs, gradients=gradients)

    return declare


def _operator(declare: Callable[..., Norm], name: str, kind: str, listed: bool = True) -> Operator:
    declare.__name__ = declare.__qualname__ = name
    op = Operator(declare, listed=listed)
    if kind in _PER_ROW:
        op.planner("simd")(rows_in_cache)
        op.planner("simt")(whole_rows)
    op.planner("simd", "simt")(stages)
    globals()[name] = op  # where pickle looks for it
    return op


def _backward_options(context: Backward) -> dict[str, Any]:
    chosen = {name: context.options.get(name) for name in ("form", "activation")}
    return chosen | {"needed": context.needed[:4]}


def _passing_dy(rule: OneCall) -> Callable[..., Any]:
    def gradients(context: Backward, dy: Any) -> tuple[Any, ...]:
        return *rule(context, dy)[:3], dy

    return gradients


def _fold_examples(batched: Batched) -> Any:
    """Along the first axis, if each of its slices has statistics of its own."""
    form: Form = batched.call.form
    return batched.fold({0: 0, 3: 0}, 0) if form.frozen or 0 in form.kept else None


class Family:
    """A norm's operators. The residual of `added` comes with no activation, so it is not saved."""

    def __init__(self, name: str, kind: str, backward: Operator, **protocol: Any) -> None:
        saves = ["x", "weight", "bias", "residual", "eps", *protocol.pop("saves", ())]
        self.backward = backward
        self.forward = _operator(_forward(kind), name, kind, listed=name == kind)
        self.forward.gradient(saves, **protocol)(OneCall(backward, _backward_options))
        self.added = _operator(_forward(kind), f"{name}_added", kind, listed=False)
        rule = self.forward.gradient_rule
        assert isinstance(rule, OneCall)
        saves.remove("residual")
        self.added.gradient(saves, **protocol)(_passing_dy(rule))
        for op in (self.forward, self.added):
            op.batching(_fold_examples)


@functools.cache
def _backward_of(kind: str) -> Operator:
    op = _operator(_backward(f"{kind}_backward"), f"{kind}_backward", kind)
    op.gradient(zeros_for_unused=False)(second_order)
    return op


def _family(name: str, kind: str | None = None, **protocol: Any) -> Family:
    return Family(name, kind or name, _backward_of(kind or name), **protocol)


LAYER = _family("layer_norm")
RMS = _family("rms_norm")
GROUP = _family("group_norm", outputs=(1, 2), no_gradient=(1, 2))
BATCH = _family("batch_norm", outputs=(1, 2), no_gradient=(1, 2, 3, 4, 5))
FROZEN_BATCH = _family("batch_norm_frozen", "batch_norm", saves=("running_mean", "running_var"))
