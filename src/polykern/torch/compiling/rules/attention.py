"""Attention that is written out: batched matrix products, and softmax."""

from __future__ import annotations

import functools
import operator
from dataclasses import replace
from typing import Any

import torch

from polykern import lang
from polykern.core.dtypes import compute_dtype
from polykern.frontends.torch import private
from polykern.ops.stages.recording import row_max, row_mean
from polykern.ops.stages.rowwise import longest_row
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.rules import libraries
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.values import Value
from polykern.torch.compiling.variables import Variable

kl: Any = lang  # its functions take elements while they are being recorded

_REASON = "only a GPU's stages hold whole rows, and only short ones"


@rule(Role.DENSE, "matmul", "bmm", operator.matmul)
def _batched_product(site: Site, input: Variable, other: Variable) -> Variable:
    require(site.dtype.is_float, "its result is not a float")
    require(input.ndim == other.ndim > 2, "it does not multiply two batches of matrices")
    batch = [max(pair) for pair in zip(input.shape[:-2], other.shape[:-2], strict=True)]
    left, right = (variables.expanded(it, [*batch, *it.shape[-2:]]) for it in (input, other))
    return libraries.batched_product(left, right, site.dtype)


def _powers(x: Any) -> Any:
    return kl.exp(x - row_max(x, ()))


def _shares(x: Any, count: Any) -> Any:
    return _powers(x) * (1 / (row_mean(_powers(x), ()) * count))


def _shares_slope(x: Any, count: Any, g: Any) -> Any:
    expected = row_mean(g * _powers(x), ()) / row_mean(_powers(x), ())
    return _shares(x, count) * (g - expected)


@rule(Role.FUSIBLE, "softmax")
def _softmax(
    site: Site, input: Variable, dim: int, _stacklevel: Any = 3, dtype: Any = None
) -> Variable:
    require(input.dtype.is_float and input.ndim, "it does not normalise floats along an axis")
    axis = dim % input.ndim
    others = [each for each in input.value.layout.order if each != axis]
    if not 1 < input.shape[axis] <= longest_row(compute_dtype(site.dtype), site.target, sums=True):
        rows = variables.arranged(variables.with_axes(input, [*others, axis]), None, site.dtype)
        back = [[*others, axis].index(each) for each in range(input.ndim)]
        return variables.with_axes(_in_pytorch(rows), back)
    x = variables.arranged(input, (*others, axis))
    terms, like = (x.value, values.number(x.shape[axis])), x.value.layout
    y = values.along_rows(_shares, axis, *terms, like=replace(like, dtype=site.dtype_as_read))
    return Variable(
        y, [x], lambda g: [values.along_rows(_shares_slope, axis, *terms, g, like=like)]
    )


def _in_pytorch(rows: Variable) -> Variable:
    layout = values.dense(rows.dtype, rows.shape)
    forward = functools.partial(torch.softmax, dim=-1)
    (y,) = values.call_torch(forward, [rows.value], [layout], _REASON)

    def backward(dy: torch.Tensor, y: torch.Tensor) -> Any:
        return private.softmax_backward(dy, y, -1, y.dtype)

    def pullback(g: Value) -> list[Value]:
        dy = values.arranged(g, None, y.dtype)
        return values.call_torch(backward, [dy, y], [layout], _REASON)

    return Variable(y, [rows], pullback)
