"""The kernels of last resort: one output at a time, for any device, rank, strides and filter."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, greater
from polykern.core.targets import Target
from polykern.lang.records import IntT
from polykern.ops.depthwise.geometry import Axis, Convolution
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.stencils import has_adjacent_channels
from polykern.ops.stages.fusion import KernelStage, Writer, load_parameter, rounded
from polykern.runtime.plans import Launch, Plan

_TERMS_OF_A_PIECE = 64
_MOST_NARROW_TERMS = 4096
_ITEMS_WANTED = 1 << 18


def _coordinates(item: kl.Value, array: kl.Array, order: Sequence[int]) -> list[kl.Value]:
    """Consecutive items are neighbours in memory."""
    found = kl.unravel(item, *(array.shape[axis] for axis in order))
    return [found[order.index(axis)] for axis in range(array.ndim)]


class Lattice(NamedTuple, Generic[IntT]):
    """With a dilation, the spacing of the solutions of source * stride + tap * dilation = place."""

    common: IntT
    """The greatest common divisor of the stride and the dilation."""
    tap_step: IntT
    source_step: IntT
    inverse: IntT
    """Of `source_step`, modulo `tap_step`."""


class Walk(NamedTuple):
    axis: Any
    """Its size is the source's."""
    lattice: Lattice[Any] | None

    @staticmethod
    def of(axis: Axis, transposed: bool) -> Walk:
        common = math.gcd(axis.stride, axis.dilation)
        steps = int(axis.stride) // common, int(axis.dilation) // common
        lattice = Lattice(common, *steps, pow(steps[1], -1, steps[0]))
        sized = axis._replace(size=axis.out) if transposed else axis
        return Walk(sized, lattice if axis.dilation > 1 else None)


class _Run(NamedTuple):
    """`length` terms, each a step further in two arrays."""

    length: kl.Value
    starts: tuple[Any, Any]
    steps: tuple[Any, Any]

    def terms(self) -> Iterator[tuple[kl.Value, kl.Value]]:
        for turn in kl.loop(self.length):
            yield self.starts[0] + turn * self.steps[0], self.starts[1] + turn * self.steps[1]


def _wide(numbers: Any) -> Any:
    """Large options overflow 32 bits, until a run is clipped to its arrays."""
    return numbers._make(number.to(kl.i64) for number in numbers)


def _steps_to_reach(distance: kl.Value, step: kl.Index) -> kl.Value:
    return kl.divmod(kl.maximum(distance, 0) + (step - 1), step)[0]


def _clipped(count: Any, start: kl.Value, step: kl.Index, size: Any, index: kl.DType) -> _Run:
    """Those i below `count` for which start + i * step lies in [0, size), and those places."""
    first = _steps_to_reach(-start, step)
    inside = kl.maximum(kl.minimum(_steps_to_reach(size - start, step), count) - first, 0)
    starts = first.to(index), (start + first * step).to(index)
    return _Run(inside.to(index), starts, (1, step if isinstance(step, int) else step.to(index)))


def _forward_run(walk: Walk, place: kl.Value) -> _Run:
    axis = _wide(walk.axis)
    start = place.to(kl.i64) * axis.stride - axis.before
    return _clipped(axis.taps, start, axis.dilation if walk.lattice else 1, axis.size, place.dtype)


def _backward_run(walk: Walk, place: kl.Value) -> _Run:
    axis, index = _wide(walk.axis), place.dtype
    reach, tap_step, source_step, lands = place.to(kl.i64) + axis.before, axis.stride, 1, True
    if walk.lattice is None:
        source, tap = kl.divmod(reach, tap_step)
    else:
        common, tap_step, source_step, inverse = _wide(walk.lattice)
        reach, rest = kl.divmod(reach, common)
        tap = kl.divmod(kl.divmod(reach, tap_step)[1] * inverse, tap_step)[1]
        source = kl.divmod(kl.maximum(reach - tap * source_step, 0), tap_step)[0]
        lands = (rest == 0) & (reach >= tap * source_step)
    count, last = kl.where(lands, _steps_to_reach(axis.taps - tap, tap_step), 0), axis.size - 1
    # The sources fall, so they are clipped as distances from the last.
    run = _clipped(count, last - source, source_step, axis.size, index)
    starts = tap.to(index) + run.starts[0] * tap_step.to(index), last.to(index) - run.starts[1]
    return _Run(run.length, starts, (tap_step.to(index), -run.steps[1]))


def _terms(runs: Sequence[_Run]) -> Iterator[tuple[list[kl.Value], list[kl.Value]]]:
    """Each tap that meets a pixel of the source, and that pixel."""
    if not runs:
        yield [], []
        return
    for tap, source in runs[0].terms():
        for taps, sources in _terms(runs[1:]):
            yield [tap, *taps], [source, *sources]


@kl.kernel
def general_forward(
    x: kl.In,
    weight: kl.In,
    bias: kl.In | None,
    operand: kl.In | None,
    y: kl.Out,
    walks: Sequence[Walk],
    after: KernelStage,
    *,
    order: Any,
    rounding: kl.DType,
    real: kl.DType,
) -> None:
    for item in kl.each(math.prod(y.shape)):
        image, channel, copy, *pixel = _coordinates(item, y, order)
        total = kl.var(load_parameter(bias, rounding, channel, copy).to(real))
        for tap, source in _terms([*map(_forward_run, walks, pixel)]):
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
    walks: Sequence[Walk],
    after: KernelStage,
    *,
    order: Any,
    rounding: kl.DType,
    real: kl.DType,
) -> None:
    for item in kl.each(math.prod(dx.shape)):
        image, channel, *pixel = _coordinates(item, dx, order)
        total = kl.var(load_parameter(bias, rounding, channel, 0).to(real))
        runs = [*map(_backward_run, walks, pixel)]
        for copy in kl.loop(weight.shape[1]):
            for tap, source in _terms(runs):
                factor = rounded(weight.load(channel, copy, *tap), rounding).to(real)
                total.set(
                    kl.fma(dy.load(image, channel, copy, *source).to(real), factor, total.get())
                )
        z = total.get().to(kl.compute_dtype(rounding))
        other = operand.load(image, channel, *pixel) if operand else None
        dx.store(image, channel, *pixel, Writer(after, channel)(z, other).to(dx.dtype))


@kl.kernel
def general_grad_weight(
    x: kl.In,
    dy: kl.In,
    partials: kl.Out,
    axes: Sequence[Any],
    per_chunk: kl.Value,
    *,
    order: Any,
) -> None:
    """An item sums one tap of one channel over a chunk of the pieces of dy's rows."""
    (batch, _, multiplier, *out), real = dy.shape, partials.dtype
    pieces = batch, *out[:-1], ceil_div(out[-1], _TERMS_OF_A_PIECE)
    for item in kl.each(math.prod(partials.shape)):
        chunk, tap, feature = _coordinates(item, partials, order)
        channel, copy = kl.divmod(feature, multiplier)
        is_bias, places = tap == partials.shape[1] - 1, kl.unravel(tap, *(a.taps for a in axes))
        *rows, columns = (
            _run_of_tap(*each, is_bias) for each in zip(axes, places, out, strict=True)
        )
        total, first = kl.var(kl.zeros(kl.f64)), chunk * per_chunk
        for piece in kl.loop(first, kl.minimum(first + per_chunk, math.prod(pieces))):
            image, *outer, number = kl.unravel(piece, *pieces)
            skipped = kl.maximum(number * _TERMS_OF_A_PIECE - columns.starts[0], 0)
            count = kl.minimum((number + 1) * _TERMS_OF_A_PIECE - columns.starts[0], columns.length)
            source = []
            for run, row in zip(rows, outer, strict=True):
                count = kl.where(kl.within(row - run.starts[0], run.length), count, 0)
                source.append(run.starts[1] + (row - run.starts[0]) * run.steps[1])
            subtotal = kl.var(kl.zeros(real))
            for turn in kl.loop(skipped, kl.where(columns.length > 0, count, 0)):
                under = columns.starts[1] + turn * columns.steps[1]
                pixel = x.load(image, channel, *source, under, mask=~is_bias).to(real)
                gradient = dy.load(image, channel, copy, *outer, columns.starts[0] + turn).to(real)
                subtotal.set(kl.fma(kl.where(is_bias, 1.0, pixel), gradient, subtotal.get()))
            total.add(subtotal.get().to(kl.f64))
        partials.store(chunk, tap, feature, total.get().to(real))


def _run_of_tap(axis: Any, tap: kl.Value, out: kl.Value, is_bias: kl.Value) -> _Run:
    """The pixels of dy for which a tap lies inside x, and the pixels under it."""
    axis, outputs = _wide(axis), out.to(kl.i64)
    start = kl.where(is_bias, 0, tap.to(kl.i64) * axis.dilation - axis.before)
    size = kl.where(is_bias, outputs * axis.stride, axis.size)
    return _clipped(outputs, start, axis.stride, size, tap.dtype)


def _plan_grad_weight(conv: Convolution, target: Target) -> Plan:
    *outer, width = (axis.out for axis in conv.axes)
    pieces = greater(conv.batch * math.prod(outer) * ceil_div(width, _TERMS_OF_A_PIECE), 1)
    chunks = clamp(_ITEMS_WANTED // partial_sums(conv, 1).size, 1, most_chunks(conv))
    per_chunk = ceil_div(pieces, chunks)
    partials = partial_sums(conv, ceil_div(pieces, per_chunk))
    order = (0, 1, 2) if has_adjacent_channels(conv.image) else (0, 2, 1)
    arguments = conv.image, conv.features, partials, conv.axes, per_chunk
    launch = Launch.over(partials.size, general_grad_weight(*arguments, order=order), target)
    return plan_with_total(conv, target, partials, launch)


def general(conv: Convolution, target: Target) -> Plan:
    if conv.for_weights:
        return _plan_grad_weight(conv, target)
    chosen, source, dest = general_forward, conv.image, conv.features
    if conv.transposed:
        chosen, source, dest = general_grad_input, dest, source
    walks = tuple(Walk.of(axis, conv.transposed) for axis in conv.axes)
    terms = conv.taps * (conv.multiplier if conv.transposed else 1)
    real = kl.f64 if terms > _MOST_NARROW_TERMS else conv.real  # a long float32 sum would drift
    arguments = source, conv.weight, conv.bias, conv.operand, dest, walks, conv.after
    kernel = chosen(*arguments, order=dest.order, rounding=conv.rounding, real=real)
    return Plan([Launch.over(dest.size, kernel, target)])
