"""The four norms as one: which axes share statistics, and which the parameters run along."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polykern.core import options
from polykern.core.dtypes import DType, compute_dtype
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.stages.passes import Operand, Shape, kept_shape

Axes = tuple[int, ...]


@dataclass(frozen=True)
class Form:
    """The axes are those of x, except that group norm splits its channels in two."""

    shape: Shape
    reduced: Axes
    along: Axes
    """Those of the weight and the bias."""
    parameter_shape: Shape
    """As the caller has it."""
    centred: bool = True
    frozen: bool = False
    """Whether the statistics are given, and not those of x."""
    is_grouped: bool = False

    @property
    def count(self) -> int:
        return math.prod(self.shape[axis] for axis in self.reduced)

    @property
    def kept(self) -> Axes:
        return self.besides(self.reduced)

    @property
    def statistics_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.kept)

    def besides(self, axes: Sequence[int]) -> Axes:
        return tuple(axis for axis in range(len(self.shape)) if axis not in axes)

    def only(self, axes: Sequence[int]) -> Shape:
        """The shape of an array that moves along these axes."""
        return kept_shape(self.shape, self.besides(axes))

    def element(self, view: View | None) -> Any:
        """An array of x's shape, with these axes."""
        if view is None or not self.is_grouped:
            return view
        return view.split(self.along[0], *(self.shape[axis] for axis in self.along))

    def parameter(self, view: View | None) -> Any:
        if view is not None and self.is_grouped:
            view = view.split(0, *(self.shape[axis] for axis in self.along))
        return self._spread(view, self.along)

    def statistic(self, view: View | None) -> Any:
        return self._spread(view, self.kept)

    def _spread(self, view: View | None, axes: Axes) -> View | None:
        if view is None:
            return None
        strides = dict(zip(axes, view.strides, strict=True))
        return view.restride(self.only(axes), [strides.get(a, 0) for a in range(len(self.shape))])


class Terms(NamedTuple):
    """What a norm reads: views with the axes of its form, or elements of those."""

    x: Any
    weight: Any
    bias: Any
    residual: Any
    eps: Any
    mean: Any = None
    variance: Any = None
    dy: Any = None
    inverse: Any = None
    """1 / sqrt(variance + eps), which stands for those two where it is known."""


class Running(NamedTuple):
    """Batch norm's running statistics, and its count of batches."""

    mean: Any
    variance: Any
    batches: Any


class Gradients(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    residual: Any


@dataclass(frozen=True)
class Norm:
    """A checked call, forward or backward."""

    outputs: Any
    form: Form
    terms: Terms
    activation: Formula | None
    y: View | None = None
    gradients: Gradients | None = None
    momentum: Operand = None
    running: Running | None = None
    updated: Running | None = None
    """Where the running statistics go, which may be where they came from."""

    @property
    def real(self) -> DType:
        return compute_dtype(self.terms.x.dtype)

    @property
    def approximate(self) -> bool:
        """Whether every result may come from the cheap functions, as those in 16 bits may."""
        return bool((self.y or self.terms.dy).dtype.is_half and self.terms.x.dtype.itemsize < 8)


def layer_form(caller: str, x: View, axis: Any, centred: bool = True) -> Form:
    listed = axis if isinstance(axis, tuple) else (axis,)
    if not x.ndim or not listed:
        raise ValueError(f"{caller}: needs an axis to normalise, got x {x.shape} and axis {axis}")
    axes = [options.integer(caller, "axis", each, -x.ndim, x.ndim - 1) % x.ndim for each in listed]
    if axes != sorted(set(axes)):
        raise ValueError(f"{caller}: the axes must be distinct and in order, got {axis}")
    return Form(x.shape, tuple(axes), tuple(axes), tuple(x.shape[at] for at in axes), centred)


def rms_form(caller: str, x: View, axis: Any) -> Form:
    return layer_form(caller, x, axis, centred=False)


def batch_form(caller: str, x: View, given: tuple[Any, Any]) -> Form:
    training, data_format = given
    channel = _channel_axis(caller, x, data_format)
    reduced = tuple(axis for axis in range(x.ndim) if axis != channel)
    form = Form(x.shape, reduced, (channel,), (x.shape[channel],), frozen=not training)
    if training and form.count == 1:
        raise ValueError(f"{caller}: training needs more than one value a channel, got x {x.shape}")
    return form


def group_form(caller: str, x: View, given: tuple[Any, Any]) -> Form:
    groups = options.integer(caller, "groups", given[0], 1)
    channel = _channel_axis(caller, x, given[1])
    channels = x.shape[channel]
    if channels % groups:
        raise ValueError(f"{caller}: groups must divide the {channels} channels, got {groups}")
    shape = (*x.shape[:channel], groups, channels // groups, *x.shape[channel + 1 :])
    reduced = tuple(axis for axis in range(1, len(shape)) if axis != channel)
    return Form(shape, reduced, (channel, channel + 1), (channels,), is_grouped=True)


def _channel_axis(caller: str, x: View, data_format: Any) -> int:
    is_last = options.is_last(caller, data_format)
    if x.ndim < 2:
        raise ValueError(f"{caller}: x needs a batch axis and a channel axis, got {x.shape}")
    return x.ndim - 1 if is_last else 1
