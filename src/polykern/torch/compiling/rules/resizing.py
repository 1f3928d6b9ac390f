"""Interpolation of images, on the kernels of `resize`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from polykern.core.integers import keeps_changing
from polykern.ops.images.op import resize, resize_grad
from polykern.torch.compiling import values, variables
from polykern.torch.compiling.examples import example_of, traced_layout
from polykern.torch.compiling.rules.layers import per_axis
from polykern.torch.compiling.rules.table import Role, Site, require, rule
from polykern.torch.compiling.values import Order, Value, channels_last
from polykern.torch.compiling.variables import Variable

_LARGEST_FACTOR = 32
"""From 41 on, PyTorch's float32 ratio can round down, and then picks the pixel before."""
_REASON = "its own rounding decides which pixel is nearest"


@rule(Role.KERNEL, F.interpolate)
def _interpolate(
    site: Site,
    input: Variable,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Variable:
    require(input.ndim == 4 and input.dtype.is_float, "its input is not images of floats")
    require(mode in ("bilinear", "nearest") and not antialias, "no rule knows this mode")
    if size is None:
        factors = [scale_factor] * 2 if isinstance(scale_factor, int | float) else scale_factor
        is_whole = all(each in range(1, _LARGEST_FACTOR + 1) for each in factors)
        require(site.has_fixed_options and is_whole, "its factor is not a constant whole number")
        size = [side * int(factor) for side, factor in zip(input.shape[2:], factors, strict=True)]
    size = per_axis(size, 2)
    convention = "pillow" if mode == "nearest" else "corners" if align_corners else "opencv"
    options: Any = {"method": mode, "convention": convention, "data_format": "channels_first"}
    # If the large result only leaves, it is the small input that takes PyTorch's memory order.
    leaves = all(role is None for _, role in site.readers())
    order = traced_layout(example_of(site.node)).order if leaves else channels_last(4)
    if input.shape[2:] == (1, 1):  # as after global pooling
        return variables.expanded(input, (*input.shape[:2], *size), order)
    image = values.restrided(input.value, order, site.dtype)
    if mode == "nearest" and not all(map(_repeats_pixels, image.shape[2:], size)):
        return _nearest_in_pytorch(input, image, size, order)
    (y,) = values.call_kernel(resize, image, size=size, **options)

    def pullback(g: Value) -> list[Value]:
        dy = values.restrided(g, order, y.dtype)
        return values.call_kernel(resize_grad, dy, input_shape=image.shape, **options)

    return Variable(y, [input], pullback)


def _repeats_pixels(old: int, new: int) -> bool:
    rest = new % old
    return not (keeps_changing(rest) or rest) and new // old <= _LARGEST_FACTOR


def _nearest_in_pytorch(x: Variable, image: Value, size: tuple[int, ...], order: Order) -> Variable:
    def forward(image: torch.Tensor, *size: int) -> Any:
        return F.interpolate(image, size)

    def backward(dy: torch.Tensor, *shape: int) -> Any:
        return torch.ops.aten.upsample_nearest2d_backward.default(dy, dy.shape[2:], shape)

    layout = values.dense(image.dtype, (*image.shape[:2], *size), order)
    (y,) = values.call_torch(forward, [image, *map(values.number, size)], [layout], _REASON)

    def pullback(g: Value) -> list[Value]:
        due = values.dense(image.dtype, image.shape, order)
        arguments = [values.restrided(g, order, y.dtype), *map(values.number, image.shape)]
        return values.call_torch(backward, arguments, [due], _REASON)

    return Variable(y, [x], pullback)
