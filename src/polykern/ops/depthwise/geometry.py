"""Where a filter lands on an image, and the one arrangement of axes that every kernel sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from polykern.core import options
from polykern.core.dtypes import DType, compute_dtype
from polykern.core.integers import (
    are_round,
    ceil_div,
    divides,
    greater,
    lesser,
    size_class,
    typical,
)
from polykern.core.views import View
from polykern.ops.stages.finishing import Finish
from polykern.ops.stages.fusion import NO_STAGE, KernelStage
from polykern.ops.stages.passes import Application

PADDINGS = ("valid", "same", "causal")
_MOST_CLASS_BITS = 4
_CLASS_BITS = (1 << 23, _MOST_CLASS_BITS), (1 << 21, 3), (0, 1)
"""By the elements of x. With few, a GPU takes less time than the host, however the work is cut."""

Role = Literal["forward", "grad_input", "grad_weight"]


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
    def keeps_size(self) -> bool:
        """Whether the result has a pixel for each whole stride of the image, and no more."""
        return divides(self.stride, self.size) and self.size == self.out * self.stride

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
    axes: list[Axis] = []
    for bare, pad in _unpadded(caller, sizes, kernel, stride, padding, dilation):
        before, after = _padding(caller, pad, bare)
        usual = _padding(caller, pad, bare._replace(size=bare.stride))[0]
        axis = bare._replace(before=before, after=after, usual_before=usual)
        if axis.out < 0:
            raise ValueError(
                f"{caller}: the filter must fit the padded input, but on spatial axis {len(axes)} "
                f"it spans {axis.span} and the padded input {axis.size + before + after}"
            )
        axes.append(axis)
    return tuple(axes)


def transposed_axes(
    caller: str,
    sizes: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: object,
    padding: object,
    dilation: object,
    output_padding: object,
) -> tuple[Axis, ...]:
    """The axes of the convolution that goes from a transposed convolution's result to `sizes`."""
    extras = _integers(caller, "output_padding", output_padding, len(sizes), 0)
    axes: list[Axis] = []
    for bare, pad in _unpadded(caller, sizes, kernel, stride, padding, dilation):
        extra, step = extras[len(axes)], bare.stride
        if extra >= max(step, bare.dilation):
            raise ValueError(
                f"{caller}: output_padding must be less than the stride or the dilation, got "
                f"{extra} for stride {step} and dilation {bare.dilation}"
            )
        before, after = _padding(caller, pad, bare._replace(size=step))
        if isinstance(pad, str) and pad.lower() != "valid":  # the result has size * stride pixels
            before *= pad.lower() == "same"
            after = bare.span - step - before
        size = (bare.size - 1) * step + bare.span - before - after + extra
        if size < 0:
            raise ValueError(
                f"{caller}: the padding must not exceed the result, but on spatial axis "
                f"{len(axes)} it removes {before + after} of {size + before + after}"
            )
        # Any of `step` amounts gives the same `out`. Tuned kernels need one that is not negative.
        after = min(max(after - extra, 0), after - extra + step - 1)
        axes.append(bare._replace(size=size, before=before, after=after, usual_before=before))
    return tuple(axes)


def _integers(caller: str, name: str, given: object, rank: int, least: int) -> list[int]:
    values = options.per_axis(caller, name, given, rank)
    return [options.integer(caller, name, value, least) for value in values]


def _unpadded(
    caller: str,
    sizes: tuple[int, ...],
    kernel: tuple[int, ...],
    stride: object,
    padding: object,
    dilation: object,
) -> list[tuple[Axis, object]]:
    """Each axis with no padding, and the padding that was given for it."""
    strides = _integers(caller, "stride", stride, len(sizes), 1)
    dilations = _integers(caller, "dilation", dilation, len(sizes), 1)
    if len(sizes) == 1 and isinstance(padding, tuple) and len(padding) == 2:
        raise ValueError(
            f"{caller}: padding needs one value for the one axis, got {padding!r}; "
            f"write [{padding!r}] for a (before, after) pair"
        )
    paddings = options.per_axis(caller, "padding", padding, len(sizes))
    each = zip(sizes, kernel, strides, dilations, paddings, strict=True)
    return [(Axis(size, taps, step, gap, 0, 0, 0), pad) for size, taps, step, gap, pad in each]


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

    role: Role
    outputs: View | tuple[View | None, ...]
    image: View
    """x or dx, as (batch, channels, *size)."""
    features: View
    """y or dy, as (batch, channels, multiplier, *out)."""
    weight: View
    """weight or dw, as (channels, multiplier, *taps)."""
    bias: View | None
    """bias or db, as (channels, multiplier). The input gradient may add one, at multiplier 1."""
    axes: tuple[Axis, ...]
    rounding: DType
    """What weights and biases are rounded to as they are loaded: mostly the features' dtype."""
    stages: tuple[Application | None, Application | None] = None, None
    """As called: on what is loaded (dy for the input gradient, or else x), and on the totals.
    A family never sees these. `chaining` hands it the parts that it takes, as the next fields."""
    before: KernelStage[View] = NO_STAGE
    after: KernelStage[View] = NO_STAGE
    operand: View | None = None
    """What `after` reads for each element, with the destination's shape and any strides."""
    finish: Finish | None = None
    """Where the results of its sums go."""

    @property
    def transposed(self) -> bool:
        return self.role == "grad_input"

    @property
    def for_weights(self) -> bool:
        return self.role == "grad_weight"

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
        (batch, channels, multiplier, *out), (first, _, *rest) = (
            self.features.shape,
            self.features.strides,
        )
        return self.features.restride((batch, channels * multiplier, *out), (first, *rest))

    def with_source(self, array: View) -> Convolution:
        return self._with_features(array) if self.transposed else replace(self, image=array)

    def with_dest(self, array: View) -> Convolution:
        return replace(self, image=array) if self.transposed else self._with_features(array)

    def _with_features(self, merged: View) -> Convolution:
        return replace(self, features=merged.split(1, self.channels, self.multiplier))

    @property
    def typical(self) -> Convolution:
        """The same call if its sizes are round, and else the largest of their class.

        A search for the best cut is made on this, so that the whole class shares its outcome. The
        views have the right shapes, but not strides that go with them.
        """
        given = [typical(axis.size) for axis in self.axes]
        bits = next(bits for least, bits in _CLASS_BITS if typical(self.image.size) >= least)
        longest = functools.reduce(greater, given)
        if bits < _MOST_CLASS_BITS and are_round(*given):
            bits = _MOST_CLASS_BITS
        elif bits == 1 and longest <= 4 * functools.reduce(lesser, given):
            given = [longest] * len(given)
        batch, sizes = (
            size_class(self.batch, _MOST_CLASS_BITS),
            [size_class(n, bits) for n in given],
        )
        axes = tuple(
            Axis(size, *map(int, axis[1:])) for axis, size in zip(self.axes, sizes, strict=True)
        )
        image = replace(self.image, shape=(batch, int(self.channels), *sizes))
        shape = *image.shape[:2], self.multiplier, *(axis.out for axis in axes)
        return replace(self, image=image, features=replace(self.features, shape=shape), axes=axes)

    def with_unit_axis(self, position: int) -> Convolution:
        """The same call with a further spatial axis of one pixel, for kernels of a higher rank."""

        def lifted(array: View) -> View:
            at = array.ndim - len(self.axes) + position
            shape, strides = list(array.shape), list(array.strides)
            shape.insert(at, 1)
            strides.insert(at, 0)
            return array.restride(shape, strides)

        unit = Axis(1, 1, 1, 1, 0, 0, 0)
        return self.with_axes((*self.axes[:position], unit, *self.axes[position:]), lifted)

    def with_axes(self, axes: tuple[Axis, ...], reshape: Callable[[View], View]) -> Convolution:
        """The same call on other spatial axes, to which `reshape` brings each array."""
        return replace(
            self,
            image=reshape(self.image),
            features=reshape(self.features),
            weight=reshape(self.weight),
            operand=self.operand and reshape(self.operand),
            axes=axes,
        )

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
        return compute_dtype(self.rounding)

    @property
    def is_empty(self) -> bool:
        return self.image.size == 0 or self.features.size == 0


def channels_first(array: View, channels_last: bool) -> View:
    """x or y, as (batch, channels, *size)."""
    return array.permute(0, array.ndim - 1, *range(1, array.ndim - 1)) if channels_last else array


def filters_first(weight: View, channels_last: bool) -> View:
    """A weight with its taps last."""
    rank = weight.ndim - 2
    return weight.permute(rank, rank + 1, *range(rank)) if channels_last else weight


def arrange(
    role: Role,
    outputs: View | tuple[View | None, ...],
    image: View,
    features: View,
    weight: View,
    bias: View | None,
    axes: tuple[Axis, ...],
    channels_last: bool,
) -> Convolution:
    image, features = (channels_first(array, channels_last) for array in (image, features))
    weight = filters_first(weight, channels_last)
    if not channels_last:
        channels = image.shape[1]
        split = weight.split(0, channels, weight.shape[0] // channels if channels else 1)
        weight = split.permute(0, 1, *range(3, split.ndim))
    channels, multiplier = weight.shape[:2]
    features = features.split(1, channels, multiplier)
    bias = bias and bias.split(0, channels, multiplier)
    return Convolution(role, outputs, image, features, weight, bias, axes, features.dtype)
