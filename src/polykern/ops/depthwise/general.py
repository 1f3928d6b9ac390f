"""The kernels of last resort: one output at a time, for any device, rank, strides and filter."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import Target
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.stages.fusion import KernelStage, Writer, load_parameter, rounded
from polykern.runtime.plans import Launch, Plan

_TERMS_PER_BLOCK = 256
_MOST_NARROW_TERMS = 4096
_ITEMS_WANTED = 1 << 18


def _coordinates(item: kl.Value, array: kl.Array, order: Sequence[int]) -> list[kl.Value]:
    """Consecutive items are neighbours in memory."""
    found = kl.unravel(item, *(array.shape[axis] for axis in order))
    return [found[order.index(axis)] for axis in range(array.ndim)]


def _landing_taps(axis: Any, place: kl.Value) -> Iterator[kl.Value]:
    """Those that may reach a pixel of x: without dilation, only one in each stride."""
    step = kl.where(axis.dilation == 1, axis.stride, 1).to(kl.i64)
    first = kl.divmod(place + axis.before.to(kl.i64), step)[1]
    for index in kl.loop(kl.divmod(axis.taps.to(kl.i64) - first + step - 1, step)[0]):
        yield (first + index * step).to(axis.taps.dtype)


def _taps(
    axes: Sequence[Axis], places: Sequence[kl.Value], backward: bool
) -> Iterator[tuple[list[Any], list[Any]]]:
    """Loop over the taps that join `places` to a pixel inside the other array, and that pixel."""
    if not axes:
        yield [], []
        return
    axis: Any = axes[0]
    place, stride = places[0].to(kl.i64), axis.stride.to(kl.i64)
    for tap in _landing_taps(axis, place) if backward else kl.loop(axis.taps):
        offset = tap.to(kl.i64) * axis.dilation.to(kl.i64) - axis.before.to(kl.i64)
        if backward:
            other, rest = kl.divmod(kl.maximum(place - offset, 0), stride)
            inside = (place >= offset) & (rest == 0) & (other < axis.size.to(kl.i64))
        else:
            other = place * stride + offset
            inside = kl.within(other, axis.size.to(kl.i64))
        with kl.when(inside):
            for taps, others in _taps(axes[1:], places[1:], backward):
                yield [tap, *taps], [other, *others]


@kl.kernel
def general_forward(
    x: kl.In,
    weight: kl.In,
    bias: kl.In | None,
    operand: kl.In | None,
    y: kl.Out,
    axes: Sequence[Axis],
    after: KernelStage,
    *,
    order: Any,
    rounding: kl.DType,
    real: kl.DType,
) -> None:
    for item in kl.each(math.prod(y.shape)):
        image, channel, copy, *pixel = _coordinates(item, y, order)
        total = kl.var(load_parameter(bias, rounding, channel, copy).to(real))
        for tap, source in _taps(axes, pixel, backward=False):
            factor = rounded(weight.load(channel, copy, *tap), rounding).to(real)
            total.set(kl.fma(x.load(image, channel, *source).to(real), factor, total.get()))
        z = total.get().to(kl.compute_dtype(rounding))
        feature = channel * y.shape[2] + copy
        other = operand.load(image, feature, *pixel) if operand else None
        y.store(image, channel, copy, *pixel, Writer(after, feature)(z, other).to(y.dtype))


@kl.kernel
def general_grad_input(
    dy: kl.In,
    weight: kl.In,
    bias: kl.In | None,
    operand: kl.In | None,
    dx: kl.Out,
    axes: Sequence[Axis],
    after: KernelStage,
    *,
    order: Any,
    rounding: kl.DType,
    real: kl.DType,
) -> None:
    for item in kl.each(math.prod(dx.shape)):
        image, channel, *pixel = _coordinates(item, dx, order)
        total = kl.var(load_parameter(bias, rounding, channel, 0).to(real))
        for tap, source in _taps(axes, pixel, backward=True):
            for copy in kl.loop(weight.shape[1]):
                factor = rounded(weight.load(channel, copy, *tap), rounding).to(real)
                total.set(
                    kl.fma(dy.load(image, channel, copy, *source).to(real), factor, total.get())
                )
        z = total.get().to(kl.compute_dtype(rounding))
        other = operand.load(image, channel, *pixel) if operand else None
        dx.store(image, channel, *pixel, Writer(after, channel)(z, other).to(dx.dtype))


@kl.kernel
def general_grad_weight(
    x: kl.In, dy: kl.In, partials: kl.Out, axes: Sequence[Any], rows_per_chunk: kl.Value
) -> None:
    """An item sums one tap of one channel over a chunk of dy's rows."""
    chunks, taps_and_bias, features = partials.shape
    batch, _, multiplier, *out = dy.shape
    real = partials.dtype
    for item in kl.each(chunks * features * taps_and_bias):
        chunk, feature, tap = kl.unravel(item, chunks, features, taps_and_bias)
        channel, copy = kl.divmod(feature, multiplier)
        is_bias = tap == taps_and_bias - 1
        places = kl.unravel(tap, *(axis.taps for axis in axes))
        total = kl.var(kl.zeros(kl.f64))
        first = chunk * rows_per_chunk
        for row in kl.loop(first, kl.minimum(first + rows_per_chunk, batch * math.prod(out[:-1]))):
            image, *outer = kl.unravel(row, batch, *out[:-1])
            for block in kl.loop(0, out[-1], _TERMS_PER_BLOCK):
                subtotal = kl.var(kl.zeros(real))
                for column in kl.loop(block, kl.minimum(block + _TERMS_PER_BLOCK, out[-1])):
                    source, inside = _source(axes, [*outer, column], places)
                    with kl.when(inside | is_bias):
                        pixel = x.load(image, channel, *source, mask=~is_bias).to(real)
                        gradient = dy.load(image, channel, copy, *outer, column).to(real)
                        subtotal.set(
                            kl.fma(kl.where(is_bias, 1.0, pixel), gradient, subtotal.get())
                        )
                total.add(subtotal.get().to(kl.f64))
        partials.store(chunk, tap, feature, total.get().to(real))


def _source(
    axes: Sequence[Any], pixel: Sequence[kl.Value], tap: Sequence[kl.Value]
) -> tuple[list[kl.Value], Any]:
    """The pixel of x under a tap, and whether it exists. Large options overflow 32 bits."""
    source, inside = [], True
    for axis, place, offset in zip(axes, pixel, tap, strict=True):
        at, stride, step, dilation, before, size = (
            n.to(kl.i64)
            for n in (place, axis.stride, offset, axis.dilation, axis.before, axis.size)
        )
        source.append(at * stride + step * dilation - before)
        inside = kl.within(source[-1], size) & inside  # type: ignore[assignment]
    return source, inside


def _plan_grad_weight(conv: Convolution, target: Target) -> Plan:
    rows = conv.batch * math.prod(axis.out for axis in conv.axes[:-1])
    sums = partial_sums(conv, 1).size
    chunks = clamp(_ITEMS_WANTED // sums, 1, min(rows, most_chunks(conv)))
    rows_per_chunk = ceil_div(max(rows, 1), chunks)
    partials = partial_sums(conv, ceil_div(max(rows, 1), rows_per_chunk))
    kernel = general_grad_weight(conv.image, conv.features, partials, conv.axes, rows_per_chunk)
    return plan_with_total(conv, target, partials, Launch.over(partials.size, kernel, target))


def general(conv: Convolution, target: Target) -> Plan:
    if conv.for_weights:
        return _plan_grad_weight(conv, target)
    chosen, source, dest, axes = general_forward, conv.image, conv.features, conv.axes
    if conv.transposed:
        chosen, source, dest = general_grad_input, dest, source
        axes = tuple(axis._replace(size=axis.out) for axis in axes)
    terms = conv.taps * (conv.multiplier if conv.transposed else 1)
    real = kl.f64 if terms > _MOST_NARROW_TERMS else conv.real  # a long float32 sum would drift
    arguments = source, conv.weight, conv.bias, conv.operand, dest, axes, conv.after
    kernel = chosen(*arguments, order=dest.order, rounding=conv.rounding, real=real)
    return Plan([Launch.over(dest.size, kernel, target)])
