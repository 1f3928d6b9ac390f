"""Convolutions and linear layers: whose kernels run each. Their results have adjacent channels."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from polykern.core.dtypes import f32
from polykern.ops.dense.gpu.small import is_small
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.examples import example_of, traced_value
from polykern.torch.compiling.pieces import Pads
from polykern.torch.compiling.rules import libraries, own_layers, products
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.values import Value, channels_last
from polykern.torch.compiling.variables import Variable


def _convolution(
    site: Site,
    input: Variable,
    weight: Variable,
    bias: Variable | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Variable:
    rank = _rank(site, input, weight)
    stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
    spans = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        pads = tuple((span // 2, span - span // 2) for span in spans)
    else:
        pads = tuple((pad, pad) for pad in per_axis(0 if padding == "valid" else padding, rank))
    bare, with_zeros = _unpadded(input, pads)
    geometry = stride, with_zeros, dilation
    if groups == input.shape[1] > 1:
        if weight.value.size == groups and set(stride) == {1} and not any(map(any, pads)):
            return _scaled_by_channel(site, input, weight, bias)
        return own_layers.depthwise(site, bare, weight, bias, geometry)
    # Our kernels could pad unevenly, but whether they suit a layer depends on its sizes.
    require(all(before == after for before, after in pads), "its padding is uneven")
    if groups == 1 and own_layers.suits_dense(site, bare, weight, geometry):
        return _own_dense(site, bare, weight, bias, geometry)
    if groups > 1 and own_layers.suits_grouped(site, bare, weight, bias):
        return own_layers.grouped(site, bare, weight, bias, geometry)
    if groups == 1 and products.takes_patches(site, bare, weight, geometry):
        return _channels_first(_linear(site, *products.as_patches(bare, weight), bias))
    if all(before == after for before, after in with_zeros):
        input, pads = bare, with_zeros

    padding = tuple(before for before, _ in pads)
    is_pointwise = not any((*spans, *padding)) and set(stride) == {1} and groups == 1
    # For float32 on a GPU, convolutions and matrix products follow different TF32 flags.
    if is_pointwise and not (site.device.type == "cuda" and site.dtype is f32):
        rows = variables.with_axes(input, channels_last(input.ndim))
        y = _matrix_product(site, rows, variables.with_axes(weight, (0, 1)), bias)
        return _channels_first(y)
    sizes = zip(input.shape[2:], spans, stride, padding, strict=True)
    out = [(size + 2 * pad - span - 1) // step + 1 for size, span, step, pad in sizes]
    layout = values.dense(site.dtype, (input.shape[0], weight.shape[0], *out))
    form = stride, padding, dilation, False, (0,) * rank, groups
    return _with_bias(site, libraries.convolution(input, weight, layout, form), bias)


def _scaled_by_channel(site: Site, x: Variable, weight: Variable, bias: Any) -> Variable:
    """A depthwise layer of one tap, as re-parameterised blocks have, needs no pass of its own."""
    factor = variables.with_axes(weight, [0 if axis == 1 else None for axis in range(x.ndim)])
    x = variables.arranged(x, channels_last(x.ndim))
    return _with_bias(site, variables.compute(operator.mul, x, factor, dtype=site.dtype), bias)


def _unpadded(x: Variable, pads: Pads) -> tuple[Variable, Pads]:
    """x from before any padding of its pixels with zeros, and the layer's padding with that."""
    if not isinstance(x, variables.Padded) or x.fill != 0 or any(map(any, x.pads[:2])):
        return x, pads
    pairs = zip(x.pads[2:], pads, strict=True)
    return x.inner, tuple((one[0] + other[0], one[1] + other[1]) for one, other in pairs)


def _transposed_convolution(
    site: Site,
    input: Variable,
    weight: Variable,
    bias: Variable | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Variable:
    rank = _rank(site, input, weight)
    stride, padding, extra, dilation = (
        per_axis(each, rank) for each in (stride, padding, output_padding, dilation)
    )
    if groups == input.shape[1] > 1:
        geometry = stride, padding, dilation, "channels_first", extra
        return own_layers.transposed_depthwise(site, input, weight, bias, geometry)
    sizes = zip(input.shape[2:], weight.shape[2:], stride, padding, extra, dilation, strict=True)
    out = [(n - 1) * s - 2 * p + d * (taps - 1) + e + 1 for n, taps, s, p, e, d in sizes]
    layout = values.dense(site.dtype, (input.shape[0], weight.shape[1] * groups, *out))
    form = stride, padding, dilation, True, extra, groups
    return _with_bias(site, libraries.convolution(input, weight, layout, form), bias)


_CONVOLUTIONS: dict[Any, Callable[..., Variable]] = {
    **{getattr(torch, f"conv{rank}d"): _convolution for rank in "123"},
    **{getattr(torch, f"conv_transpose{rank}d"): _transposed_convolution for rank in "123"},
}
for _target, _lower in _CONVOLUTIONS.items():
    rule(Role.DENSE, _target)(_lower)


def is_depthwise(node: Node) -> bool:
    """Whether a node is a convolution with a group for each of several channels."""
    if node.target not in _CONVOLUTIONS:
        return False
    bound = inspect.signature(_CONVOLUTIONS[node.target]).bind(None, *node.args, **node.kwargs)
    groups, x = bound.arguments.get("groups", 1), example_of(bound.arguments["input"])
    groups = example_of(groups) if isinstance(groups, Node) else groups
    return bool(traced_value(groups) == traced_value(x.shape[1]) > 1)


@rule(Role.DENSE, F.linear)
def _linear(site: Site, input: Variable, weight: Variable, bias: Any = None) -> Variable:
    require(site.dtype.is_float, "its result is not a float")
    require(weight.ndim == 2 and (bias is None or bias.ndim == 1), "no rule knows this form")
    if (rank := input.ndim - 2) >= 0:
        x, filters = _channels_first(input), variables.with_axes(weight, (0, 1, *[None] * rank))
        geometry = (1,) * rank, ((0, 0),) * rank, (1,) * rank
        if own_layers.suits_dense(site, x, filters, geometry):
            y = _own_dense(site, x, filters, bias, geometry)
            return variables.with_axes(y, channels_last(y.ndim))
    return _matrix_product(site, input, weight, bias)


def _own_dense(
    site: Site, x: Variable, weight: Variable, bias: Variable | None, geometry: Any
) -> Variable:
    if is_small(x.value.layout.typical, weight.value.layout, geometry, site.target):
        return own_layers.dense(site, x, weight, bias, geometry)  # whose one kernel sums dy too
    y = own_layers.dense(site, x, weight, bias and Variable(bias.value), geometry)
    return _holding_bias(y, bias, 1)


def _matrix_product(site: Site, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    library = functools.partial(_library_product, site, weight=weight, bias=bias)
    return products.shared_out(site, x, weight, bias, library)


def _library_product(site: Site, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    features, depth = weight.shape
    rows = variables.reshaped(
        variables.arranged(x, None, site.dtype), (x.value.size // depth, depth)
    )
    # A stage that follows adds the bias for nothing, and needs no rounded copy of it.
    is_added_later = all(role is Role.FUSIBLE for _, role in site.readers())
    y = libraries.product(site, rows, weight, None if is_added_later else bias)
    y = variables.reshaped(y, (*x.shape[:-1], features))
    if bias is not None and is_added_later:
        return variables.compute(operator.add, y, bias, dtype=site.dtype)
    return _holding_bias(y, bias, y.ndim - 1)


def _holding_bias(y: Variable, bias: Variable | None, axis: int) -> Variable:
    """y has had the bias added. Summed here, the bias's gradient joins the stage that makes y's."""

    def pullback(g: Value) -> list[Value]:
        others = (each for each in range(y.ndim) if each != axis)
        return [g, values.with_axes(values.reduced("sum", g, others), [axis])]

    return y if bias is None else Variable(y.value, [y, bias], pullback)


def _with_bias(site: Site, y: Variable, bias: Variable | None) -> Variable:
    if bias is None:
        return y
    along = variables.with_axes(bias, [0 if axis == 1 else None for axis in range(y.ndim)])
    return variables.compute(operator.add, y, along, dtype=site.dtype)


def _channels_first(x: Variable) -> Variable:
    return variables.with_axes(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))


def per_axis(given: Any, rank: int) -> tuple[int, ...]:
    listed = [given] if isinstance(given, int) else list(given)
    return tuple(listed * rank if len(listed) == 1 else listed)


def _rank(site: Site, x: Variable, weight: Variable) -> int:
    require(site.dtype.is_float, "its result is not a float")
    require(x.ndim == weight.ndim, "its input has no batch axis")
    return x.ndim - 2
