"""Norms. They are written in lazy values, so their passes fuse with whatever surrounds them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from polykern import lang
from polykern.core.dtypes import compute_dtype
from polykern.ops.normalization import op as norms
from polykern.ops.normalization.forms import Terms
from polykern.ops.normalization.formulas import Row
from polykern.ops.stages.rowwise import longest_row
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.gates import channel_sums
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.values import Value
from polykern.torch.compiling.variables import Variable

kl: Any = lang  # its functions take elements while they are being recorded


def _statistics_of(node: Node) -> list[Any]:
    names = "input", "running_mean", "running_var", "weight", "bias", "training"
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    statistics = [given.get("running_mean"), given.get("running_var")]
    return [each for each in statistics if each is not None and given.get("training")]


def _inverse_deviation(variance: Any, eps: Any) -> Any:
    return kl.rsqrt(variance + eps)


def _normalised(x: Any, mean: Any, scale: Any, bias: Any) -> Any:
    """The mean is not folded into the bias, where a large one would cancel."""
    return kl.fma(x - mean, scale, bias)


def _moved(running: Any, batch: Any, kept: Any, taken: Any) -> Any:
    return kl.fma(running, kept, batch * taken)


def _times_deviation(g: Any, x: Any, mean: Any) -> Any:
    return g * (x - mean)


def _slope(moment: Any, scale: Any, inverse: Any, share: Any) -> Any:
    return moment * inverse * inverse * scale * share


def _offset(total: Any, scale: Any, share: Any) -> Any:
    return total * scale * share


def _input_gradient(g: Any, x: Any, mean: Any, scale: Any, slope: Any, offset: Any) -> Any:
    return kl.fma(g, scale, kl.fma(x - mean, slope, offset))


@rule(Role.KERNEL, F.batch_norm, writes=_statistics_of)
def _batch_norm(
    site: Site,
    input: Variable,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Variable:
    require(input.dtype.is_float, "its input is not a float")
    along = [0 if axis == 1 else None for axis in range(input.ndim)]
    running_mean, running_var, weight, bias = (
        each and variables.with_axes(each, along)
        for each in (running_mean, running_var, weight, bias)
    )
    real = compute_dtype(input.dtype)
    if not training:
        scale = variables.compute(_inverse_deviation, running_var, eps, dtype=real)
        if weight:
            scale = variables.compute(operator.mul, scale, weight, dtype=real)
        terms = input, running_mean, scale, bias or 0.0
        return variables.compute(_normalised, *terms, dtype=site.dtype)

    x, axes = input.value, [axis for axis in range(input.ndim) if axis != 1]
    count = x.size // x.shape[1]
    mean, variance = (values.reduced(kind, x, axes) for kind in ("mean", "variance"))
    inverse = values.compute(_inverse_deviation, variance, eps)
    factor = values.compute(operator.mul, inverse, weight.value) if weight else inverse
    updates = (running_mean, mean, 1), (running_var, variance, count / (count - 1))
    for running, batch, correction in updates:
        if running is not None:
            old = running.value
            new = values.compute(_moved, old, batch, 1 - momentum, momentum * correction)
            site.effects.append(values.Write(old.layout, (new, old)))
    y = values.compute(_normalised, x, mean, factor, bias.value if bias else 0.0, dtype=site.dtype)

    def pullback(g: Value) -> list[Value]:
        terms = (lambda g: g), (lambda g: values.compute(_times_deviation, g, x, mean))
        total, moment = channel_sums(g, terms)
        slope = values.compute(_slope, moment, factor, inverse, -1 / count)
        offset = values.compute(_offset, total, factor, -1 / count)
        dweight = values.compute(operator.mul, moment, inverse)
        dx = values.compute(_input_gradient, g, x, mean, factor, slope, offset, like=x.layout)
        return [dx, dweight, total]

    return Variable(y, [input, weight, bias], pullback)


def _normalise(
    site: Site, family: norms.Family, x: Variable, weight: Any, bias: Any, eps: float, form: Any
) -> Variable:
    require(x.dtype.is_float, "its input is not a float")
    parents = x, weight, bias
    if len(form) == 1 and 1 < x.shape[-1] <= longest_row(
        compute_dtype(x.dtype), site.target, sums=True
    ):
        return _in_a_stage(site, parents, eps, centred=family is norms.LAYER)
    terms = *(each.value if each else None for each in parents), None, values.number(float(eps))
    (y,) = values.call_kernel(family.forward, *terms, form=form, dtype=site.dtype_as_read)

    def pullback(g: Value) -> list[Any]:
        needed = *map(variables.needs_gradient, parents), False
        dy = values.arranged(g, y.layout.order)
        found = values.call_kernel(family.backward, dy, *terms, form=form, needed=needed)
        return found[:3]

    return Variable(y, parents, pullback)


@functools.cache
def _row_functions(row: Row, has_weight: bool, has_bias: bool) -> tuple[Callable[..., Any], ...]:
    """y, dx and the terms of the weight's gradient, from x, the weight, the bias, eps and g."""

    def terms(x: Any, weight: Any, bias: Any, eps: Any) -> Terms:
        return Terms(x, weight if has_weight else None, bias if has_bias else None, None, eps)

    return (
        lambda *given: row.before_activation(terms(*given)),
        lambda *given: row.input_gradient(terms(*given[:4]), given[4]),
        lambda *given: given[4] * row.normalised(terms(*given[:4]))[0],
    )


def _in_a_stage(site: Site, parents: Sequence[Any], eps: float, centred: bool) -> Variable:
    """A norm of the last axis, which shares its pass with the residual sums on either side."""
    x = parents[0]
    weight, bias = (each and variables.with_rank(each, x.ndim) for each in parents[1:])
    row, last = Row((), centred, centred and not x.dtype.is_half), x.ndim - 1
    result, input_gradient, moment = _row_functions(row, bool(weight), bool(bias))
    parameters = (each.value if each else values.number(0.0) for each in (weight, bias))
    terms, like = (x.value, *parameters, values.number(float(eps))), x.value.layout

    def pullback(g: Value) -> list[Value]:
        dx = values.along_rows(input_gradient, last, *terms, g, like=like)
        moments = values.along_rows(
            moment, last, *terms, g, like=replace(like, dtype=compute_dtype(x.dtype))
        )
        return [dx, *(values.reduced("sum", each, range(last)) for each in (moments, g))]

    y = values.along_rows(result, last, *terms, like=replace(like, dtype=site.dtype_as_read))
    return Variable(y, [x, weight, bias], pullback)


def _as_rows(x: Variable, shape: Sequence[int]) -> tuple[Variable, tuple[int, ...]]:
    """x with its last axes innermost in memory, and those axes."""
    axes = tuple(range(x.ndim - len(shape), x.ndim))
    outer = [axis for axis in x.value.layout.order if axis not in axes]
    return variables.arranged(x, (*outer, *axes)), axes


@rule(Role.KERNEL, F.layer_norm, torch.layer_norm)
def _layer_norm(
    site: Site,
    input: Variable,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Variable:
    x, axes = _as_rows(input, normalized_shape)
    return _normalise(site, norms.LAYER, x, weight, bias, eps, axes)


@rule(Role.KERNEL, F.rms_norm, torch.rms_norm)
def _rms_norm(
    site: Site,
    input: Variable,
    normalized_shape: Sequence[int],
    weight: Any = None,
    eps: float | None = None,
) -> Variable:
    if eps is None:  # that of the arithmetic, as in PyTorch
        eps = torch.finfo(getattr(torch, compute_dtype(input.dtype).name)).eps
    x, axes = _as_rows(input, normalized_shape)
    return _normalise(site, norms.RMS, x, weight, None, eps, axes)


@rule(Role.KERNEL, F.group_norm, torch.group_norm)
def _group_norm(
    site: Site,
    input: Variable,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Variable:
    require(input.dtype.is_float, "its input is not a float")
    along = [0 if axis == 1 else None for axis in range(input.ndim)]
    weight, bias = (each and variables.with_axes(each, along) for each in (weight, bias))
    x, pixels = input.value, range(2, input.ndim)
    groups, share = _Groups(x, num_groups), num_groups * x.shape[0] / x.size
    mean, inverse = groups.statistics(eps)
    centre, spread = groups.spread(mean), groups.spread(inverse)
    factor = values.compute(operator.mul, spread, weight.value) if weight else spread
    y = values.compute(
        _normalised, x, centre, factor, bias.value if bias else 0.0, dtype=site.dtype
    )

    def pullback(g: Value) -> list[Value]:
        terms = g, values.compute(_times_deviation, g, x, centre)
        total, moment = (values.reduced("sum", each, pixels) for each in terms)
        pulled = [groups.total(values.compute(operator.mul, it, factor)) for it in (total, moment)]
        offset = values.compute(operator.mul, pulled[0], -share)
        slope = values.compute(_slope, pulled[1], 1.0, inverse, -share)
        constants = centre, factor, groups.spread(slope), groups.spread(offset)
        dx = values.compute(_input_gradient, g, x, *constants, like=x.layout)
        each_image = values.compute(operator.mul, moment, spread), total
        return [dx, *(values.reduced("sum", each, [0]) for each in each_image)]

    return Variable(y, [input, weight, bias], pullback)


@rule(Role.KERNEL, F.instance_norm)
def _instance_norm(
    site: Site,
    input: Variable,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Variable:
    require(running_mean is None and running_var is None, "it has running statistics")
    return _group_norm(site, input, input.shape[1], weight, bias, eps)


class _Groups:
    """Passes between values for each image and channel, and for each image and group.

    So the passes over x know only channels, and can be a convolution's stages.
    """

    def __init__(self, x: Value, count: int) -> None:
        self._x, self._pixels = x, range(2, len(x.shape))
        self._shape = x.shape[0], count, x.shape[1] // count

    def statistics(self, eps: float) -> tuple[Value, Value]:
        kinds = "mean", "variance"
        means, variances = (self._split(values.reduced(it, self._x, self._pixels)) for it in kinds)
        mean, between = (values.reduced(kind, means, [2]) for kind in kinds)
        variance = values.compute(operator.add, between, values.reduced("mean", variances, [2]))
        return mean, values.compute(_inverse_deviation, variance, eps)

    def total(self, channels: Value) -> Value:
        return values.reduced("sum", self._split(channels), [2])

    def spread(self, groups: Value) -> Value:
        each = values.copied(groups, values.dense(groups.dtype, self._shape))
        return values.reshaped(each, (*self._x.shape[:2], *[1] * len(self._pixels)))

    def _split(self, channels: Value) -> Value:
        return values.reshaped(values.arranged(channels, None), self._shape)
