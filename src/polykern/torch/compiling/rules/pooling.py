"""Max and average pooling over windows. Their results have adjacent channels."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F

from polykern.ops.pooling import api as pooling
from polykern.ops.pooling.windows import MOST_TAPS, Axis, Pool
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.rules.layers import per_axis
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.values import Socket, Value, channels_last
from polykern.torch.compiling.variables import Variable

_MOST_READS_WITH_A_STAGE = 4  # of each pixel, which then passes through the stage as often


def _axes(site: Site, x: Variable, rank: int, taps: Any, stride: Any, padding: Any) -> Any:
    require(x.dtype.is_float, "its input is not a float")
    require(x.ndim == rank + 2, "its input has no batch axis")
    require(site.has_fixed_options, "its window is not a constant")
    sizes = (per_axis(each, rank) for each in (taps, stride or taps, padding))
    axes = tuple(Axis(*each) for each in zip(*sizes, strict=True))
    require(math.prod(axis.taps for axis in axes) <= MOST_TAPS, "its window is too large")
    return axes


def _pooled(site: Site, x: Variable, pool: Pool) -> Variable:
    order, sizes = channels_last(x.ndim), x.shape[2:]
    reads = pool.taps / math.prod(axis.stride for axis in pool.axes)
    before = {0: Socket("before")} if reads <= _MOST_READS_WITH_A_STAGE else {}
    y, winners = values.call_kernel(
        pooling.forward,
        values.arranged(x.value, order, site.dtype),
        sockets=(before, None),
        pool=pool,
        keeps_winners=pool.is_max and x.requires_grad,
    )

    def pullback(g: Value) -> list[Any]:
        dy = values.arranged(g, order, y.dtype)
        return values.call_kernel(pooling.backward, dy, winners, pool=pool, sizes=sizes)

    return Variable(y, [x], pullback)


def _max_pool(
    rank: int,
    site: Site,
    input: Variable,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Variable:
    axes = _axes(site, input, rank, kernel_size, stride, padding)
    require(not return_indices and set(per_axis(dilation, rank)) == {1}, "no rule knows this form")
    return _pooled(site, input, Pool(axes, True, ceil_mode))


def _average_pool(
    rank: int,
    site: Site,
    input: Variable,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Variable:
    axes = _axes(site, input, rank, kernel_size, stride, padding)
    require(divisor_override is None, "no rule knows this form")
    pairs = zip(axes, input.shape[2:], strict=True)
    if all(not axis.padding and axis.taps == size for axis, size in pairs):
        return variables.total(input, range(2, input.ndim), site.dtype, mean=True)
    return _pooled(site, input, Pool(axes, False, ceil_mode, count_include_pad))


for _rank in (1, 2, 3):
    _maximum = (getattr(space, f"max_pool{_rank}d") for space in (F, torch))
    rule(Role.FUSIBLE, *_maximum)(functools.partial(_max_pool, _rank))
    rule(Role.FUSIBLE, getattr(F, f"avg_pool{_rank}d"))(functools.partial(_average_pool, _rank))
