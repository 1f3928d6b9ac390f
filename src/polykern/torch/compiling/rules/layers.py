"""Convolutions and linear layers. Their inputs and results have adjacent channels."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Node

from polykern.core.dtypes import DType, f32
from polykern.ops.depthwise import fused as depthwise
from polykern.ops.depthwise import transposed as depthwise_transposed
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.examples import example_of, traced_value
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.values import Socket, Value, channels_last, dense
from polykern.torch.compiling.variables import Variable

_DENSE = "dense products run on PyTorch's libraries"


def _per_axis(given: Any, rank: int) -> tuple[int, ...]:
    listed = [given] if isinstance(given, int) else list(given)
    return tuple(listed * rank if len(listed) == 1 else listed)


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
    rank = _check_convolution(site, input, weight)
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    spans = [step * (taps - 1) for step, taps in zip(dilation, weight.shape[2:], strict=True)]
    if padding == "same":
        pads = tuple((span // 2, span - span // 2) for span in spans)
    else:
        pads = tuple((pad, pad) for pad in _per_axis(0 if padding == "valid" else padding, rank))
    x = variables.arranged(input, channels_last(input.ndim), site.dtype)
    if groups == x.shape[1] > 1:
        return _depthwise(x, weight, bias, (stride, pads, dilation, "channels_first"))

    require(all(before == after for before, after in pads), "its padding is uneven")
    padding = tuple(before for before, _ in pads)
    is_pointwise = not any((*spans, *padding)) and set(stride) == {1} and groups == 1
    is_pointwise &= POLICY.get("mm", True)
    # For float32 on a GPU, convolutions and matrix products follow different TF32 flags.
    if is_pointwise and not (site.device.type == "cuda" and site.dtype is f32):
        rows = variables.with_axes(x, channels_last(x.ndim))
        y = _linear(site, rows, variables.with_axes(weight, (0, 1)), bias)
        return variables.with_axes(y, (0, x.ndim - 1, *range(1, x.ndim - 1)))
    sizes = zip(x.shape[2:], spans, stride, padding, strict=True)
    out = [(size + 2 * pad - span - 1) // step + 1 for size, span, step, pad in sizes]
    geometry = stride, padding, dilation, False, (0,) * rank, groups
    return _with_bias(site, _dense(x, weight, (x.shape[0], weight.shape[0], *out), geometry), bias)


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
    rank = _check_convolution(site, input, weight)
    stride, padding, extra, dilation = (
        _per_axis(each, rank) for each in (stride, padding, output_padding, dilation)
    )
    x = variables.arranged(input, channels_last(input.ndim), site.dtype)
    if groups == x.shape[1] > 1:
        form = stride, padding, dilation, "channels_first", extra
        return _transposed_depthwise(x, weight, bias, form)
    sizes = zip(x.shape[2:], weight.shape[2:], stride, padding, extra, dilation, strict=True)
    out = [(n - 1) * s - 2 * p + d * (taps - 1) + e + 1 for n, taps, s, p, e, d in sizes]
    shape = x.shape[0], weight.shape[1] * groups, *out
    geometry = stride, padding, dilation, True, extra, groups
    return _with_bias(site, _dense(x, weight, shape, geometry), bias)


_CONVOLUTIONS: dict[Any, Callable[..., Variable]] = {
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolution),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        _transposed_convolution,
    ),
}
for _target, _lower in _CONVOLUTIONS.items():
    rule(Role.DENSE, _target)(_lower)


def _check_convolution(site: Site, x: Variable, weight: Variable) -> int:
    """Gives its rank."""
    require(site.dtype.is_float, "its result is not a float")
    require(x.ndim == weight.ndim, "its input has no batch axis")
    return x.ndim - 2


class Sockets(NamedTuple):
    """Where it pays for a family's kernels to run stages."""

    on_x: Socket | None
    on_y: Socket | None
    on_dy: Socket | None
    on_dx: Socket | None


POLICY = {"before": True, "after": True, "after_dx": True}


def _depthwise(x: Variable, weight: Variable, bias: Variable | None, geometry: Any) -> Variable:
    # Other layers' kernels would run a stage on x as a pass of its own, and again for dw.
    is_common = x.ndim == 4 and max(weight.shape[2:]) <= 5 and weight.shape[0] == x.shape[1]
    on_x = Socket("before") if is_common and set(geometry[2]) == {1} and POLICY["before"] else None
    after = Socket("after")
    sockets = Sockets(
        on_x, after if POLICY["after"] else None, None, after if POLICY["after_dx"] else None
    )
    return _staged(depthwise, x, weight, bias, geometry, sockets)


def _staged(
    family: Any, x: Variable, weight: Variable, bias: Variable | None, geometry: Any, on: Sockets
) -> Variable:
    """The kernels round the parameters to x's dtype as they load them."""
    order = channels_last(x.ndim)
    image, filters = values.restrided(x.value, order), weight.value
    sockets = {0: on.on_x} if on.on_x else {}, on.on_y
    arguments = image, filters, bias and bias.value
    (y,) = values.call_kernel(
        family.forward, *arguments, sockets=sockets, geometry=geometry, dtype=x.dtype
    )

    def pullback(g: Value) -> list[Any]:
        needed = x.requires_grad, weight.requires_grad or variables.needs_gradient(bias)
        before = {0: on.on_dy, 1: on.on_x and on.on_x._replace(option="before_x")}
        dw, db, dx = values.call_kernel(
            family.backward,
            values.restrided(g, order, x.dtype),
            image,
            filters,
            sockets=({at: socket for at, socket in before.items() if socket}, on.on_dx),
            geometry=geometry,
            needed=needed,
            bias_dtype=bias and bias.dtype,
        )
        return [dx, dw, db]

    return Variable(y, [x, weight, bias], pullback)


def _transposed_depthwise(
    x: Variable, weight: Variable, bias: Variable | None, geometry: Any
) -> Variable:
    family, order = depthwise_transposed, channels_last(x.ndim)
    image, filters = values.restrided(x.value, order), weight.value
    options = {"geometry": geometry, "autocast": x.dtype}
    (y,) = values.call_kernel(family.forward, image, filters, bias and bias.value, **options)

    def pullback(g: Value) -> list[Any]:
        needed = x.requires_grad, weight.requires_grad or variables.needs_gradient(bias)
        dy = values.restrided(g, order, x.dtype)
        options = {"geometry": geometry, "needed": needed, "bias_dtype": bias and bias.dtype}
        return values.call_kernel(family.backward, dy, image, filters, **options)

    return Variable(y, [x, weight, bias], pullback)


def _dense(x: Variable, weight: Variable, shape: Sequence[int], geometry: Any) -> Variable:
    if x.ndim == 3:  # PyTorch has channels-last only from two axes
        stride, padding, dilation, transposed, extra, groups = geometry
        geometry = (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups
        x, weight = (variables.with_axes(each, (0, 1, None, 2)) for each in (x, weight))
        y = _dense(x, weight, (*shape[:2], 1, shape[2]), geometry)
        return variables.with_axes(y, (0, 1, 3))

    order = channels_last(x.ndim)
    image, filters = (values.restrided(each.value, order, x.dtype) for each in (x, weight))
    (y,) = values.call_torch(
        lambda image, filters: torch.convolution(image, filters, None, *geometry),
        [image, filters],
        [dense(x.dtype, shape, order)],
        _DENSE,
    )

    def pullback(g: Value) -> list[Any]:
        needed = x.requires_grad, weight.requires_grad, False
        backward = torch.ops.aten.convolution_backward.default
        wanted = zip((image, filters), needed, strict=False)
        return values.call_torch(
            lambda dy, image, filters: backward(dy, image, filters, None, *geometry, needed)[:2],
            [values.restrided(g, order, x.dtype), image, filters],
            [dense(x.dtype, each.shape, order) if need else None for each, need in wanted],
            _DENSE,
        )

    return Variable(y, [x, weight], pullback)


def _with_bias(site: Site, y: Variable, bias: Variable | None) -> Variable:
    if bias is None:
        return y
    along = variables.with_axes(bias, [0 if axis == 1 else None for axis in range(y.ndim)])
    return variables.compute(operator.add, y, along, dtype=site.dtype)


@rule(Role.DENSE, F.linear)
def _linear(
    site: Site, input: Variable, weight: Variable, bias: Variable | None = None
) -> Variable:
    require(site.dtype.is_float, "its result is not a float")
    require(weight.ndim == 2 and (bias is None or bias.ndim == 1), "no rule knows this form")
    features, depth = weight.shape
    rows = variables.arranged(input, None, site.dtype)
    rows = variables.reshaped(rows, (input.value.size // depth, depth))
    # A stage that follows adds the bias for nothing, and needs no rounded copy of it.
    is_added_later = all(role is Role.FUSIBLE for _, role in site.readers())
    y = _product(site, rows, weight, None if is_added_later else bias)
    y = variables.reshaped(y, (*input.shape[:-1], features))
    if bias is None:
        return y
    if is_added_later:
        return variables.compute(operator.add, y, bias, dtype=site.dtype)
    # Summed here, in y's own axes, its gradient joins the stage that stores that of y.
    return Variable(y.value, [y, bias], lambda g: [g, _column_sums(g)])


def _column_sums(g: Value) -> Value:
    last = len(g.shape) - 1
    return values.with_axes(values.reduced("sum", g, range(last)), [last])


def _product(site: Site, rows: Variable, weight: Variable, bias: Variable | None) -> Variable:
    """rows @ weight.T + bias, with no gradient for the bias."""
    dtype = rows.dtype
    left, right = (values.restrided(each.value, None, dtype) for each in (rows, weight))
    operands = [left, _transposed(right)]
    if bias is not None:
        operands.insert(0, values.arranged(bias.value, None, dtype))
    layout = dense(dtype, (left.shape[0], right.shape[0]))
    (y,) = values.call_torch(torch.addmm if bias else torch.mm, operands, [layout], _DENSE)

    def pullback(g: Value) -> list[Value]:
        dy = values.restrided(g, None, dtype)
        # cuBLAS can store the gradient of a float32 weight at once, with no rounding and no cast.
        widens = site.device.type == "cuda" and dtype.is_half and weight.dtype is f32
        return [_matmul(dy, right, dtype), _matmul(_transposed(dy), left, f32 if widens else dtype)]

    return Variable(y, [rows, weight], pullback)


def _transposed(matrix: Value) -> Value:
    return values.with_axes(matrix, (1, 0))


def _matmul(left: Value, right: Value, dtype: DType) -> Value:
    widening = functools.partial(torch.mm, out_dtype=torch.float32)
    layout = dense(dtype, (left.shape[0], right.shape[1]))
    function = torch.mm if dtype is left.dtype else widening
    product: Value = values.call_torch(function, [left, right], [layout], _DENSE)[0]
    return product


def is_depthwise(node: Node) -> bool:
    """Whether a node is a convolution with a group for each of several channels."""
    if node.target not in _CONVOLUTIONS:
        return False
    given = inspect.signature(_CONVOLUTIONS[node.target]).bind(None, *node.args, **node.kwargs)
    groups = given.arguments.get("groups", 1)
    groups = example_of(groups) if isinstance(groups, Node) else groups
    return bool(
        traced_value(groups) == traced_value(example_of(given.arguments["input"]).shape[1]) > 1
    )
