"""Where a filter lands on an image, and the one arrangement of axes that every kernel sees."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from polykern.core import options
from polykern.core.dtypes import DType, compute_dtype
from polykern.core.integers import ceil_div
from polykern.core.views import View

PADDINGS = ("valid", "same", "causal")


class Axis(NamedTuple):
    """One spatial axis: output o reads input o * stride + tap * dilation - before."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    usual_before: int
    """`before` for sizes that the stride divides. Unlike "same" padding, a layer fixes it."""

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def out(self) -> int:
        """Rounded toward zero, so a filter that overhangs by under two strides gives no output."""
        reach = self.size + self.before + self.after - self.span + self.stride
        return reach // self.stride if reach >= 0 else -(-reach // self.stride)


def spatial_axes(
    caller: str,
    sizes: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: object,
    padding: object,
    dilation: object,
) -> tuple[Axis, ...]:
    rank = len(sizes)
    strides, dilations = (
        [options.integer(caller, name, n, 1) for n in options.per_axis(caller, name, given, rank)]
        for name, given in (("stride", stride), ("dilation", dilation))
    )
    paddings = options.per_axis(caller, "padding", padding, rank)
    axes: list[Axis] = []
    for size, taps, step, spacing, pad in zip(
        sizes, kernel, strides, dilations, paddings, strict=True
    ):
        bare = Axis(size, taps, step, spacing, 0, 0, 0)
        before, after = _padding(caller, pad, bare)
        usual = _padding(caller, pad, bare._replace(size=step))[0]
        axis = bare._replace(before=before, after=after, usual_before=usual)
        if axis.out < 0:
            raise ValueError(
                f"{caller}: the filter must fit the padded input, but on spatial axis {len(axes)} "
                f"it spans {axis.span} and the padded input {size + before + after}"
            )
        axes.append(axis)
    return tuple(axes)


def _padding(caller: str, padding: object, axis: Axis) -> tuple[int, int]:
    if isinstance(padding, str):
        mode = options.choice(caller, "padding", padding, PADDINGS)
        if mode == "same":
            total = max(
                (ceil_div(axis.size, axis.stride) - 1) * axis.stride + axis.span - axis.size, 0
            )
            return total // 2, total - total // 2
        return (axis.span - 1 if mode == "causal" else 0), 0
    pair = padding if isinstance(padding, tuple) else (padding, padding)
    if len(pair) != 2:
        raise ValueError(f"{caller}: an axis's padding must be (before, after), got {padding!r}")
    before, after = (options.integer(caller, "padding", side, 0) for side in pair)
    return before, after


@dataclass(frozen=True)
class Convolution:
    """A checked call of any pass. Each view is an input or an output, as the pass has it."""

    outputs: View | tuple[View | None, ...]
    image: View
    """x or dx, as (batch, channels, *size)."""
    features: View
    """y or dy, as (batch, channels, multiplier, *out)."""
    weight: View
    """weight or dw, as (channels, multiplier, *taps)."""
    bias: View | None
    """bias or db, as (channels, multiplier)."""
    axes: tuple[Axis, ...]
    like_image: tuple[tuple[int, ...], tuple[DType, tuple[int, ...]]]
    """The shape, dtype and memory order of x, in the caller's axes, for autograd."""
    like_parameters: tuple[tuple[int, ...], tuple[DType, DType | None]]
    """Likewise the shape of the weight, its dtype and the bias's."""

    @property
    def batch(self) -> int:
        return self.image.shape[0]

    @property
    def channels(self) -> int:
        return self.image.shape[1]

    @property
    def multiplier(self) -> int:
        return self.weight.shape[1]

    @property
    def merged_features(self) -> View:
        """y or dy, as (batch, channels * multiplier, *out)."""
        (batch, _, _, *out), (first, _, *rest) = self.features.shape, self.features.strides
        shape = batch, self.channels * self.multiplier, *out
        return self.features.restride(shape, (first, *rest))

    def source_and_dest(self, transposed: bool) -> tuple[View, View]:
        """What the forward pass reads and writes, or if `transposed` the input gradient."""
        pair = self.image, self.merged_features
        return pair[::-1] if transposed else pair

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def real(self) -> DType:
        """The dtype of the arithmetic."""
        return compute_dtype(self.features.dtype)

    @property
    def is_empty(self) -> bool:
        return self.image.size == 0 or self.features.size == 0


def arrange(
    outputs: View | tuple[View | None, ...],
    image: View,
    features: View,
    weight: View,
    bias: View | None,
    axes: tuple[Axis, ...],
    channels_last: bool,
) -> Convolution:
    like_image = image.shape, (image.dtype, image.order)
    like_parameters = weight.shape, (weight.dtype, bias.dtype if bias else None)
    rank = len(axes)
    if channels_last:
        image, features = (v.permute(0, rank + 1, *range(1, rank + 1)) for v in (image, features))
        weight = weight.permute(rank, rank + 1, *range(rank))
    else:
        channels = image.shape[1]
        split = weight.split(0, channels, weight.shape[0] // channels if channels else 1)
        weight = split.permute(0, 1, *range(3, rank + 3))
    channels, multiplier = weight.shape[:2]
    features = features.split(1, channels, multiplier)
    bias = bias and bias.split(0, channels, multiplier)
    return Convolution(outputs, image, features, weight, bias, axes, like_image, like_parameters)
