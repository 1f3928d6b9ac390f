"""The kernels of to_tensor and normalize, which take runs of pixels in vectors on any device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, common_factor, round_up
from polykern.core.targets import Target
from polykern.ops.images.bfloat16 import in_bfloat16
from polykern.ops.images.pointwise import RESCALERS, Rescaling
from polykern.ops.images.runs import (
    chunks_of_task,
    flattened,
    is_interleaved,
    joined,
    share_of,
    widened,
)
from polykern.ops.images.scaling import Divisor, read_statistics
from polykern.runtime.plans import Decline, Launch, Plan

_CPU_CHUNK = 1024
"""About how many elements of a run share one pass over a table of statistics."""
_BYTES_PER_THREAD = 32
_MOST_UNPACKED_CHANNELS = 4


class Schedule(NamedTuple):
    multiplies: bool
    bounded: bool
    lanes: int = 1
    repeats: int = 1
    """Vectors that a GPU thread loads before it stores any."""

    def apply(self, value: kl.Value, mean: kl.Value, std: Divisor, dtype: kl.DType) -> kl.Value:
        value = value.to(mean.dtype)
        if self.multiplies:
            return (value * std.value).to(dtype)
        return std.divide(value - mean, self.bounded).to(dtype)


class Piece(NamedTuple):
    span: kl.Span
    exists: kl.Condition
    phase: kl.Value
    """The span's start, modulo the chunk."""


def _pieces(
    shape: Sequence[Any], chunk: kl.Value, share: kl.Value, schedule: Schedule
) -> Iterator[tuple[list[kl.Value], list[Piece]]]:
    """Cover the runs along the last axis. Yields the other indices, and vectors to do together.

    A CPU task takes `share` chunks. On a GPU, `share` threads take a run.
    """
    *outer, length = shape
    lanes = schedule.lanes
    if kl.target().model == "simt":
        for item in kl.each(math.prod(outer) * share):
            *indices, slot = kl.unravel(item, *outer, share)
            starts = [(slot + share * turn) * lanes for turn in range(schedule.repeats)]
            yield (
                indices,
                [Piece(kl.Span(at, lanes), at < length, kl.divmod(at, chunk)[1]) for at in starts],
            )
        return
    for indices, start, stop in chunks_of_task(shape, chunk, share):
        for span in kl.spans(stop, lanes, start):
            yield indices, [Piece(span, True, span.start - start)]


@kl.kernel
def rescale_planes(
    x: kl.In, y: kl.Out, table: kl.In, chunk: kl.Value, share: kl.Value, *, schedule: Schedule
) -> None:
    """x and y are (N, C, rows, run)."""
    for (image, channel, row), pieces in _pieces(y.shape, chunk, share, schedule):
        mean, std = read_statistics(table, [channel])
        values = [x.load(image, channel, row, span, mask=exists) for span, exists, _ in pieces]
        for (span, exists, _), value in zip(pieces, values, strict=True):
            y.store(
                image, channel, row, span, schedule.apply(value, mean, std, y.dtype), mask=exists
            )


@kl.kernel
def rescale_into_planes(
    x: kl.In, y: kl.Out, table: kl.In, chunk: kl.Value, share: kl.Value, *, schedule: Schedule
) -> None:
    """x is (N, rows, run * C), and y is (N, rows, C, run)."""
    images, rows, channels, length = y.shape
    for (image, row), pieces in _pieces((images, rows, length), chunk, share, schedule):
        pixels = [
            x.load(image, row, widened(span, channels), mask=exists) for span, exists, _ in pieces
        ]
        for channel in range(channels):
            mean, std = read_statistics(table, [channel])
            for (span, exists, _), values in zip(pieces, pixels, strict=True):
                value = schedule.apply(values[channel::channels], mean, std, y.dtype)
                y.store(image, row, channel, span, value, mask=exists)


@kl.kernel
def rescale_interleaved(
    x: kl.In, y: kl.Out, table: kl.In, chunk: kl.Value, share: kl.Value, *, schedule: Schedule
) -> None:
    """x and y are (N, rows, run * C), and the table repeats the channels for a whole chunk."""
    for (image, row), pieces in _pieces(y.shape, chunk, share, schedule):
        values = [x.load(image, row, span, mask=exists) for span, exists, _ in pieces]
        for (span, exists, phase), value in zip(pieces, values, strict=True):
            mean, *std = (table.load(part, phase, lanes=span.lanes) for part in range(3))
            y.store(
                image, row, span, schedule.apply(value, mean, Divisor(*std), y.dtype), mask=exists
            )


@kl.kernel
def rescale_elements(
    x: kl.In, y: kl.Out, table: kl.In, *, channel_axis: int, schedule: Schedule
) -> None:
    for item in kl.each(math.prod(y.shape)):
        indices = kl.unravel(item, *y.shape)
        mean, std = read_statistics(table, [indices[channel_axis]])
        y.store(*indices, schedule.apply(x.load(*indices), mean, std, y.dtype))


def _schedule(call: Rescaling) -> Schedule:
    statistics = call.statistics
    return Schedule(statistics.multiplies, call.source.dtype is kl.u8 and statistics.ordinary)


def in_runs(call: Rescaling, target: Target) -> Plan | Decline:
    x, y = joined((call.source, call.result), 2)
    channels, statistics = y.shape[3], call.statistics
    period = together = 1
    if is_interleaved(x) and is_interleaved(y):
        kernel, x, y, period = rescale_interleaved, flattened(x), flattened(y), channels
    elif not y.is_dense(2):
        return Decline("the result's rows are not runs of memory")
    elif is_interleaved(x) and channels <= _MOST_UNPACKED_CHANNELS:
        kernel, together = rescale_into_planes, channels
        x, y = flattened(x), y.permute(0, 1, 3, 2).pin(sizes=[2])
    else:
        kernel, x, y = rescale_planes, x.permute(0, 3, 1, 2), y.permute(0, 3, 1, 2)

    length, widest = y.shape[-1], max(x.dtype, y.dtype, key=lambda dtype: dtype.itemsize)
    runs, repeats = y.size // (length * together), 1
    if target.model == "simt":
        lanes = common_factor(target.lanes(widest), length, x.alignment(), y.alignment())
        repeats = clamp(
            _BYTES_PER_THREAD // (lanes * together * x.dtype.itemsize), 1, 8 // together
        )
        chunk, share = math.lcm(period, lanes), ceil_div(length, lanes * repeats)
    else:
        lanes = max(target.lanes(statistics.dtype), 16)
        chunk = round_up(_CPU_CHUNK * (1 if period > 1 else 16), math.lcm(period, lanes))
        share, tasks = share_of(runs, length, chunk, together)
    if period > 1:
        statistics = statistics._replace(columns=chunk)
    schedule = _schedule(call)._replace(lanes=lanes, repeats=repeats)
    views = (view.aligned(lanes) for view in (x, y, statistics.view))
    bound = kernel(*views, chunk, share, schedule=schedule)
    if target.model == "simt":
        launch = Launch.over(runs * share, bound, target)
    else:
        launch = Launch(bound, tasks)
    return statistics.given_to(Plan([launch]), call.passing)


def by_elements(call: Rescaling, target: Target) -> Plan:
    order, table = call.result.order, call.statistics.view
    x, y = call.source.permute(*order), call.result.permute(*order)
    kernel = rescale_elements(x, y, table, channel_axis=order.index(3), schedule=_schedule(call))
    return call.statistics.given_to(Plan([Launch.over(y.size, kernel, target)]), call.passing)


for _operator in RESCALERS:
    _operator.planner("simd")(in_bfloat16)
    _operator.planner("simd", "simt")(in_runs)
    _operator.planner()(by_elements)
