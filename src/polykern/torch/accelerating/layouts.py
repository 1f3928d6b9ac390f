"""Giving a convolution's result the strides that PyTorch gives it, since callers' views need them.

polykern's kernels keep any order of axes. PyTorch gives one of two, which depends on the back end
that it would choose for the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from polykern.core.views import View
from polykern.frontends.torch import FRONTEND, private, tracing
from polykern.lang.formulas.graph import Formula
from polykern.ops.stages.op import apply
from polykern.ops.stages.plans import plan_stage
from polykern.ops.stages.stage import Result, Stage
from polykern.runtime.operators import Backward, Operator

Order = tuple[int, ...]
"""A tensor's axes, from the outermost in memory."""

_USUAL_ORDERS: dict[int, list[Order]] = {3: [(0, 1, 2)], 4: [(0, 2, 3, 1), (0, 1, 2, 3)]}
_HUGE = 1 << 31
"""From so many elements, PyTorch may choose another back end."""


class Settings(NamedTuple):
    """A convolution's arguments besides its tensors."""

    rank: int
    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    output_padding: Any = None
    """None unless it is transposed."""


def result_order(x: Any, weight: Any, settings: Settings, dtype: torch.dtype) -> Order:
    """The order of PyTorch's result, in `dtype`, for a batched x."""
    rank = settings.rank
    first, last = tuple(range(rank + 2)), (0, *range(2, rank + 2), 1)
    if rank == 1:  # PyTorch makes x contiguous, and then convolves an image of one row
        if weight.stride(1) > weight.stride(2) and 1 not in x.shape[1:]:
            return first
        x = (x if x.is_contiguous() else x.new_empty(x.shape)).detach().unsqueeze(2)
        weight = weight.detach().unsqueeze(2)
    if not (_counts_as_channels_last(x) or _counts_as_channels_last(weight)):
        return first
    if x.is_cuda and not torch.cuda.is_available():  # fake, so there is no cuDNN to ask
        return first if dtype is torch.float64 else last
    x, weight = (t if t.dtype is dtype else torch.empty_like(t, dtype=dtype) for t in (x, weight))

    def per_axis(value: Any, neutral: int) -> list[int]:
        value = 0 if value is None or isinstance(value, str) else value
        return [neutral] * (rank == 1) + [*(value if type(value) is tuple else (value,) * rank)]

    _, stride, padding, dilation, groups, output_padding = settings
    if padding == "same":
        steps = per_axis(dilation, 1)[-rank:]
        padding = tuple([d * k // 2 for d, k in zip(steps, weight.shape[-rank:], strict=True)])
    geometry = per_axis(stride, 1), per_axis(padding, 0), per_axis(dilation, 1)
    spread = output_padding is not None, per_axis(output_padding, 0)
    try:
        backend = private.select_conv_backend(x, weight, None, *geometry, *spread, groups)
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    if backend.name.startswith("Slow") and groups > 1 and x.shape[0] > 1:
        # It copies each channel out, and a copy of single pixels shows no order.
        is_one_pixel = all([size == 1 for size in x.shape[2:]])
        if is_one_pixel and weight.shape[1] == 1 and not _counts_as_channels_last(weight):
            return first
    chosen = private.conv_backend_format(x, weight, backend)
    return first if chosen == torch.contiguous_format else last


def plain_order(shape: Sequence[int], strides: tuple[int, ...]) -> Order | None:
    """A batch's order, if it is a usual one, with no gaps and no axis but the first of size one.

    Among such batches with the same images and channels, `result_order` is the same at any size.
    """
    for order in _USUAL_ORDERS.get(len(shape), ()):
        if strides == _dense_strides(shape, order):
            return order if 1 not in shape[1:] and 0 < strides[0] * shape[0] < _HUGE else None
    return None


def _counts_as_channels_last(tensor: torch.Tensor) -> bool:
    """PyTorch's test for a convolution. Unlike `is_contiguous`, it heeds axes of size one."""
    shape, strides = tensor.shape, tensor.stride()
    reach = strides[1] * shape[1]
    for axis in range(len(shape) - 1, 1, -1):
        if not 0 < reach <= strides[axis]:
            return False
        reach = strides[axis] * shape[axis]
    return reach <= strides[0] and reach != strides[1]


def shares_innermost_axis(x: torch.Tensor, order: Order) -> bool:
    """Whether kernels can read x and write in this order without transposing."""
    shape, strides = x.shape, x.stride()
    steps = [strides[axis] for axis in order if shape[axis] > 1 and strides[axis] > 0]
    return all([steps[-1] <= step for step in steps])


def laid_out(y: torch.Tensor, order: Order) -> torch.Tensor:
    """y with no gaps and its axes in this order. It is copied only if its elements must move."""
    shape, strides = y.shape, y.stride()
    wanted = _dense_strides(shape, order)
    if strides == wanted:
        return y
    if all([n == 1 or a == b for n, a, b in zip(shape, strides, wanted, strict=True)]):
        return y.as_strided(shape, wanted)
    return copied(y, order)


def copied(x: torch.Tensor, order: Order) -> torch.Tensor:
    if tracing.is_saving() or type(x) is private.FunctionalTensor:
        # A compiler can fuse PyTorch's own copy into its neighbours.
        inverse = [order.index(axis) for axis in range(len(order))]
        return x.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse)
    copies: tuple[torch.Tensor] = FRONTEND.call(copy, (x,), {"order": order})
    return copies[0]


def _dense_strides(shape: Sequence[int], order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(order), 1
    for axis in reversed(order):
        strides[axis] = step
        step = step * shape[axis]
    return tuple(strides)


def _declare_copy(x: View, *, order: Order) -> Any:
    stage = Stage(Formula.identity(x.dtype), (Result(x.dtype, order),))
    return apply.declare(x, stage=stage, shape=x.shape)


copy = Operator(_declare_copy, name="transposing_copy", listed=False)
copy.planner("simd", "simt")(plan_stage)


@copy.gradient(saves=())
def _copy_gradient(context: Backward, dy: Any) -> Any:
    return dy
