"""CPU kernels whose vectors run along the filter, for lengths and strides too large to unroll.

Each pixel of y meets one run of taps and one run of x. The three passes differ only in which of the
three they add to. A few pixels, or a few filters of one channel, go together to share their loads.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, Generic, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp
from polykern.core.targets import Target
from polykern.lang.records import IntT
from polykern.ops.depthwise.cpu.loops import (
    TapsInside,
    has_uneven_taps,
    simplified,
    sweep,
    task_count,
)
from polykern.ops.depthwise.cpu.packing import pack
from polykern.ops.depthwise.geometry import Convolution
from polykern.ops.depthwise.limits import MOST_REACH, beyond_tuning
from polykern.ops.depthwise.partials import most_chunks, partial_sums, plan_with_total
from polykern.ops.depthwise.stencils import Stencil
from polykern.ops.stages.fusion import KernelStage, Writer
from polykern.runtime.plans import Decline, Launch, Plan

_BLOCK = 1024
"""The pixels of dx, or taps of dw, that are summed together, and the terms in one running sum."""
_FEWEST_TAPS = 4
_TOGETHER = 4


class Layer(NamedTuple, Generic[IntT]):
    """What is left to run time."""

    paddings: tuple[IntT, ...]
    """Before each outer axis."""
    taps: IntT
    stride: IntT
    before: IntT


def _filter_rows(
    outer: Sequence[Stencil], place: Sequence[kl.Index], paddings: Any, sizes: Any
) -> Iterator[tuple[kl.Index, tuple[kl.Value, ...]]]:
    """The number of each row of the filter that lies inside the source, and the row under it."""
    if not outer:
        yield 0, ()
        return
    last = len(outer) - 1
    for number, rows in _filter_rows(outer[:last], place, paddings, sizes):
        for tap, row in TapsInside(outer[last], place[last], paddings[last], sizes[last]):
            yield number * outer[last].taps + tap, (*rows, row)


def _overlap(
    left: kl.Value, taps: kl.Index, width: kl.Index, lanes: int
) -> Iterator[tuple[kl.Span, kl.Span]]:
    """The taps of a row that starts at `left` which lie in [0, width), and their pixels."""
    first = kl.maximum(-left, 0)
    for span in kl.spans(kl.maximum(kl.minimum(taps, width - left) - first, 0), lanes):
        tap = first + span.start
        yield span._replace(start=tap), span._replace(start=left + tap)


def _columns(
    first: kl.Index, stop: kl.Value, layer: Layer, width: kl.Value, together: int
) -> Iterator[tuple[kl.Value, int]]:
    """Groups of y's columns, and their sizes. Those whose filter overhangs x go one by one."""
    low = kl.clamp(kl.divmod(layer.before + layer.stride - 1, layer.stride)[0], first, stop)
    room = kl.maximum(width + layer.before - layer.taps + layer.stride, 0)
    high = kl.clamp(kl.divmod(room, layer.stride)[0], low, stop)
    grouped = kl.divmod(high - low, together)[0] * together
    for column in kl.loop(low, low + grouped, together):
        yield column, together
    for column in kl.loop(first, stop - grouped):
        yield kl.where(column < low, column, column + grouped), 1


def _add(sums: kl.Array, span: kl.Span, factors: list[kl.Value], runs: list[kl.Value]) -> None:
    total = sums.load(span)
    for factor, run in zip(factors, runs, strict=True):
        total = kl.fma(kl.splat(factor.to(sums.dtype), span.lanes), run.to(sums.dtype), total)
    sums.store(span, total)


def _fill(sums: kl.Out, count: kl.Index, value: kl.Value, lanes: int) -> None:
    for at in kl.loop(0, count, lanes):
        sums.store(at, kl.splat(value, lanes))


def _blocks(shape: Sequence[Any], per_task: kl.Value) -> Iterator[tuple[Any, kl.Value, kl.Value]]:
    """This task's pieces of rows: the index of each, its first column and its length."""
    grid, first = (*shape[:-1], ceil_div(shape[-1], _BLOCK)), kl.task_id() * per_task
    for item in kl.loop(first, kl.minimum(first + per_task, math.prod(grid))):
        *index, block = kl.unravel(item, *grid)
        yield tuple(index), block * _BLOCK, kl.minimum(shape[-1] - block * _BLOCK, _BLOCK)


@kl.kernel
def tap_vectors_forward(
    x: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    y: kl.Out,
    layer: Layer,
    per_task: kl.Value,
    after: KernelStage,
    *,
    outer: tuple[Stencil, ...],
    filters: int,
) -> None:
    """`packed` is (channels, multiplier, taps + 1). A group has this many `filters`."""
    (channels, multiplier, bias_at), real = packed.shape, packed.dtype
    lanes, together = kl.target().lanes(real), min(kl.target().registers // (2 * filters), 8)
    shape = y.shape[0], channels, ceil_div(multiplier, filters), *y.shape[2:]
    for (image, channel, group, *place), start, count in _blocks(shape, per_task):
        copies = [kl.minimum(group * filters + at, multiplier - 1) for at in range(filters)]
        writers = [Writer(after, channel * multiplier + copy) for copy in copies]
        for column, size in _columns(start, start + count, layer, x.shape[-1], together):
            totals = [[kl.var(kl.zeros(real, lanes)) for _ in range(size)] for _ in copies]
            left = column * layer.stride - layer.before
            for number, row in _filter_rows(outer, place, layer.paddings, x.shape[2:]):
                lines = [x[(image, channel, *row)].at(at * layer.stride) for at in range(size)]
                for taps, pixels in _overlap(left, layer.taps, x.shape[-1], lanes):
                    runs = [line.load(pixels).to(real) for line in lines]
                    for copy, own in zip(copies, totals, strict=True):
                        weights = packed[channel, copy].at(number * layer.taps).load(taps)
                        for run, total in zip(runs, own, strict=True):
                            total.set(kl.fma(run, weights, total.get()))
            for copy, writer, own in zip(copies, writers, totals, strict=True):
                index, span = (image, channel * multiplier + copy, *place), kl.Span(column, size)
                z = _sums([total.get() for total in own]) + packed.load(channel, copy, bias_at - 1)
                result = writer(z, operand.load(*index, span) if operand else None)
                y.store(*index, span, result.to(y.dtype))


def _sums(vectors: list[kl.Value]) -> kl.Value:
    """The sum of each one's lanes. Done together, the additions keep their vectors full."""
    joined = kl.concat(vectors)
    while joined.lanes > len(vectors):
        joined = joined[0::2] + joined[1::2]
    return joined


@kl.kernel
def tap_vectors_grad_input(
    dy: kl.In,
    packed: kl.In,
    operand: kl.In | None,
    dx: kl.Out,
    layer: Layer,
    per_task: kl.Value,
    after: KernelStage,
    *,
    outer: tuple[Stencil, ...],
) -> None:
    real, lanes, multiplier = packed.dtype, kl.target().lanes(packed.dtype), packed.shape[1]
    sums = kl.local(real, _BLOCK)
    for index, start, count in _blocks(dx.shape, per_task):
        (image, channel, *place), origin = index, start + layer.before
        _fill(sums, count, packed.load(channel, 0, packed.shape[2] - 1), lanes)
        first = kl.divmod(kl.maximum(origin - layer.taps + layer.stride, 0), layer.stride)[0]
        stop = kl.minimum(kl.divmod(origin + count - 1, layer.stride)[0] + 1, dy.shape[-1])
        for copy, size in sweep(multiplier, (_TOGETHER, 1), exact=True):
            for number, row in _filter_rows(outer, place, layer.paddings, dy.shape[2:]):
                lines = [dy[(image, channel * multiplier + copy + at, *row)] for at in range(size)]
                own = [packed[channel, copy + at].at(number * layer.taps) for at in range(size)]
                for column in kl.loop(first, stop):
                    factors = [line.load(column) for line in lines]
                    left = column * layer.stride - origin
                    for taps, pixels in _overlap(left, layer.taps, count, lanes):
                        _add(sums, pixels, factors, [weights.load(taps) for weights in own])
        writer = Writer(after, channel)
        for span in kl.spans(count, lanes):
            out = dx[index].at(start)
            result = writer(
                sums.load(span), operand[index].at(start).load(span) if operand else None
            )
            out.store(span, result.to(dx.dtype))


@kl.kernel
def tap_vectors_grad_weight(
    x: kl.In,
    dy: kl.In,
    partials: kl.Out,
    layer: Layer,
    per_task: kl.Value,
    *,
    outer: tuple[Stencil, ...],
) -> None:
    """A task sums a block of one row of one filter, over a chunk of dy's rows."""
    real, lanes = partials.dtype, kl.target().lanes(partials.dtype)
    (batch, features, *heights, width), sizes = dy.shape, [axis.taps for axis in outer]
    chunk, feature, number, block = kl.unravel(
        kl.task_id(), None, features, math.prod(sizes), -(-layer.taps // _BLOCK)
    )
    channel = kl.divmod(feature, kl.divmod(features, x.shape[1])[0])[0]
    start, first = block * _BLOCK, chunk * per_task
    count = kl.minimum(layer.taps - start, _BLOCK)
    sums, totals = kl.local(real, _BLOCK), kl.local(kl.f64, _BLOCK)
    for_bias = kl.var(kl.zeros(kl.f64))
    _fill(totals, count, kl.zeros(kl.f64), lanes)
    for item in kl.loop(first, kl.minimum(first + per_task, batch * math.prod(heights))):
        image, *place = kl.unravel(item, batch, *heights)
        gradients = dy[(image, feature, *place)]
        with kl.when((number == 0) & (block == 0)):
            for column in kl.loop(width):
                for_bias.add(gradients.load(column).to(kl.f64))
        for found, row in _filter_rows(outer, place, layer.paddings, x.shape[2:]):
            for begin in kl.loop(0, kl.where(found == number, width, 0), _BLOCK):
                _fill(sums, count, kl.zeros(real), lanes)
                end, line = kl.minimum(begin + _BLOCK, width), x[(image, channel, *row)]
                for column, size in _columns(begin, end, layer, x.shape[-1], _TOGETHER):
                    factors = [gradients.load(column + at) for at in range(size)]
                    left = column * layer.stride - layer.before + start
                    for taps, pixels in _overlap(left, count, x.shape[-1], lanes):
                        runs = [line.at(at * layer.stride).load(pixels) for at in range(size)]
                        _add(sums, taps, factors, runs)
                for at in kl.loop(0, count, lanes):
                    more = sums.load(at, lanes=lanes).to(kl.f64)
                    totals.store(at, totals.load(at, lanes=lanes) + more)
    for tap in kl.loop(count):
        partials.store(chunk, number * layer.taps + start + tap, feature, totals.load(tap).to(real))
    with kl.when((number == 0) & (block == 0)):
        partials.store(chunk, partials.shape[1] - 1, feature, for_bias.get().to(real))


def tap_vectors(conv: Convolution, target: Target) -> Plan | Decline:
    if (declined := beyond_tuning(conv, most_stride=MOST_REACH)) is not None:
        return declined
    conv = simplified(conv)
    *outer, across = conv.axes
    if across.taps < _FEWEST_TAPS or across.dilation > 1:
        return Decline(f"takes rows of {_FEWEST_TAPS} adjacent taps or more")
    if any(has_uneven_taps(axis, conv.transposed) for axis in outer):
        return Decline("takes a vertical stride or dilation, but not both")
    layer = Layer(tuple(axis.before for axis in outer), across.taps, across.stride, across.before)
    stencils = tuple(Stencil.of(axis, 1, conv.transposed) for axis in outer)
    if conv.for_weights:
        return _plan_grad_weight(conv, layer, stencils, target)
    source, dest = conv.source_and_dest(conv.transposed)
    filters = 1 if conv.transposed else min(conv.multiplier, _TOGETHER)
    groups = conv.channels * (1 if conv.transposed else ceil_div(conv.multiplier, filters))
    blocks = conv.batch * groups * math.prod(dest.shape[2:-1]) * ceil_div(dest.shape[-1], _BLOCK)
    per_task = ceil_div(blocks, task_count(conv))
    packed, packing = pack(conv, 1, taps_adjacent=True)
    weights = packed.permute(0, 2, 1).pin(strides=[2])
    arguments = source, weights, conv.operand, dest, layer, per_task, conv.after
    if conv.transposed:
        kernel = tap_vectors_grad_input(*arguments, outer=stencils)
    else:
        kernel = tap_vectors_forward(*arguments, outer=stencils, filters=filters)
    return Plan([packing, Launch(kernel, ceil_div(blocks, per_task))], [packed])


def _plan_grad_weight(
    conv: Convolution, layer: Layer[int], outer: tuple[Stencil, ...], target: Target
) -> Plan:
    x, dy = conv.source_and_dest(False)
    rows = conv.batch * math.prod(dy.shape[2:-1])
    pieces = dy.shape[1] * conv.taps // layer.taps * ceil_div(layer.taps, _BLOCK)
    per_task = ceil_div(rows, clamp(task_count(conv) // pieces, 1, most_chunks(conv)))
    partials = partial_sums(conv, ceil_div(rows, per_task))
    kernel = tap_vectors_grad_weight(x, dy, partials, layer, per_task, outer=outer)
    return plan_with_total(conv, target, partials, Launch(kernel, partials.shape[0] * pieces))
