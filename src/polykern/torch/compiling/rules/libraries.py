"""Dense layers that PyTorch's libraries run inside a span: cuBLAS, cuDNN and oneDNN."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from polykern.core.dtypes import DType, f32
from polykern.core.views import View
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.rules.table import Site
from polykern.torch.compiling.values import Value, channels_last, dense
from polykern.torch.compiling.variables import Variable

_REASON = "PyTorch's libraries suit this dense layer better"


def convolution(x: Variable, weight: Variable, result: View, form: Any) -> Variable:
    """`form` is the arguments of `torch.convolution` that follow the bias."""
    dtype, shape = result.dtype, result.shape
    if x.ndim == 3:  # PyTorch has channels-last only from two axes
        stride, padding, dilation, transposed, extra, groups = form
        form = (1, *stride), (0, *padding), (1, *dilation), transposed, (0, *extra), groups
        x, weight = (variables.with_axes(each, (0, 1, None, 2)) for each in (x, weight))
        y = convolution(x, weight, dense(dtype, (*shape[:2], 1, shape[2])), form)
        return variables.with_axes(y, (0, 1, 3))

    order = channels_last(x.ndim)
    image, filters = (values.restrided(each.value, order, dtype) for each in (x, weight))
    (y,) = values.call_torch(
        lambda image, filters: torch.convolution(image, filters, None, *form),
        [image, filters],
        [dense(dtype, shape, order)],
        _REASON,
    )

    def pullback(g: Value) -> list[Any]:
        needed = x.requires_grad, weight.requires_grad, False
        backward = torch.ops.aten.convolution_backward.default
        wanted = zip((image, filters), needed, strict=False)
        return values.call_torch(
            lambda dy, image, filters: backward(dy, image, filters, None, *form, needed)[:2],
            [values.restrided(g, order, dtype), image, filters],
            [dense(dtype, each.shape, order) if need else None for each, need in wanted],
            _REASON,
        )

    return Variable(y, [x, weight], pullback)


def product(site: Site, rows: Variable, weight: Variable, bias: Variable | None) -> Variable:
    """rows @ weight.T + bias, with no gradient for the bias."""
    dtype = site.dtype
    left, right = (values.restrided(each.value, None, dtype) for each in (rows, weight))
    operands = [left, _transposed(right)]
    if bias is not None:
        operands.insert(0, values.arranged(bias.value, None, dtype))
    layout = dense(dtype, (left.shape[0], right.shape[0]))
    (y,) = values.call_torch(torch.addmm if bias else torch.mm, operands, [layout], _REASON)

    def pullback(g: Value) -> list[Value]:
        dy = values.restrided(g, None, dtype)
        # cuBLAS can store the gradient of a float32 weight at once, with no rounding and no cast.
        widens = site.device.type == "cuda" and dtype.is_half and weight.dtype is f32
        return [_matmul(dy, right, dtype), _matmul(_transposed(dy), left, f32 if widens else dtype)]

    return Variable(y, [rows, weight], pullback)


def batched_product(left: Variable, right: Variable, dtype: DType) -> Variable:
    """The two have the same leading axes."""
    batch = left.shape[:-2]
    first, second = (_stacked(each.value, dtype) for each in (left, right))

    def multiplied(one: Value, other: Value) -> Value:
        layout = dense(dtype, (*one.shape[:2], other.shape[2]))
        (stack,) = values.call_torch(torch.bmm, [one, other], [layout], _REASON)
        return values.reshaped(stack, (*batch, *stack.shape[1:]))

    def ordered_as(due: Value, one: Value, other: Value) -> Value:
        if due.layout.strides[2] == 1:
            return multiplied(one, other)
        return _transposed(multiplied(_transposed(other), _transposed(one)))

    def pullback(g: Value) -> list[Value]:
        dy = _stacked(g, dtype)
        return [
            ordered_as(first, dy, _transposed(second)),
            ordered_as(second, _transposed(first), dy),
        ]

    return Variable(multiplied(first, second), [left, right], pullback)


def _stacked(matrices: Value, dtype: DType) -> Value:
    """With one leading axis. The libraries take each matrix by rows or by columns."""
    *batch, _, _ = range(len(matrices.shape))
    order = (*batch, *(axis for axis in matrices.layout.order if axis not in batch))
    shape = math.prod(matrices.shape[:-2]), *matrices.shape[-2:]
    return values.reshaped(values.arranged(matrices, order, dtype), shape)


def _transposed(matrices: Value) -> Value:
    *batch, rows, columns = range(len(matrices.shape))
    return values.with_axes(matrices, (*batch, columns, rows))


def _matmul(left: Value, right: Value, dtype: DType) -> Value:
    widening = functools.partial(torch.mm, out_dtype=torch.float32)
    layout = dense(dtype, (left.shape[0], right.shape[1]))
    function = torch.mm if dtype is left.dtype else widening
    made: Value = values.call_torch(function, [left, right], [layout], _REASON)[0]
    return made
