"""Repeating on a CPU: a task takes a stretch of the output, and walks the slices that fill it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, floor_power_of_two, greater, lesser
from polykern.core.targets import CACHE_LINE, Target
from polykern.lang.copies import move
from polykern.ops.repeat.counts import Counts
from polykern.ops.repeat.layout import Layout, Share, load, slab, this_task
from polykern.ops.repeat.op import forward, to_index, with_counts
from polykern.runtime.operators import Call
from polykern.runtime.plans import Decline, Launch, Plan

_MOST_SHUFFLED = 8
"""Equal counts up to this one move scalars by shuffling vectors."""

_TASK_BYTES = 256 << 10
_WIDEST_BYTES = 64 << 10
"""A row is cut here, so that its further copies are read from the second-level cache."""
_HELD_ROW_VECTORS = 4
_FEWEST_MOVED_BYTES = 4096
_BATCH = 16
_LONGEST_INDEXED, _FEWEST_INDEXED_OUTERS = 4096, 16
_LONGEST_INDEXED_BY_MEAN = (1.25, math.inf), (2, 512), (5, 128), (math.inf, 16)
"""Up to each mean count, the longest result for which gathering beats storing whole vectors."""
_PREFETCH_BYTES, _FILL_PREFETCH_BYTES = 4096, 1024


def cpu_share(layout: Layout, positions: int, multiple: int = 1) -> Share:
    itemsize = layout.written.dtype.itemsize
    width = lesser(layout.columns, _WIDEST_BYTES // itemsize)
    span = clamp(_TASK_BYTES // (width * itemsize), 1, positions)
    outers = clamp(_TASK_BYTES // (width * itemsize * span), 1, layout.outers)
    span = ceil_div(span, multiple) * multiple
    return Share(outers, span, width, layout.outers, ceil_div(positions, span), layout.columns)


def _runs(
    counts: Counts, first: tuple[kl.Value, kl.Value], low: kl.Value, high: kl.Value
) -> Iterator[tuple[kl.Value, kl.Value, kl.Value]]:
    """Each slice from the `first`, and the range of its copies that lies in [low, high)."""
    source, start = kl.var(first[0]), kl.var(first[1])
    for _ in kl.loop_while(lambda: start.get() < high):
        end = start.get() + counts.count(source.get())
        yield source.get(), kl.maximum(start.get(), low), end
        source.add(1)
        start.set(end)


@kl.kernel
def repeat_scalars(
    x: kl.In | None, y: kl.Out, counts: Counts, share: Share, *, depth: int, lanes: int
) -> None:
    """A slice stores whole vectors, and the next overwrites the excess: short counts never branch.

    With no x, a slice's value is its number.
    """
    task = this_task(share, y, depth)
    low = task.stretch * share.span
    high = kl.minimum(low + share.span, counts.size)
    first = counts.seek(low)
    for outer in task.each_outer():
        row, sources = slab(y, outer, depth), None if x is None else slab(x, outer, depth)
        values = functools.partial(_value, sources, y.dtype)
        source, start = kl.var(first[0]), kl.var(first[1])
        for _ in kl.loop_while(lambda start=start: start.get() < high):  # type: ignore[misc]
            short, batch = counts.batch(source.get(), _BATCH, lanes)
            with kl.when(short & (start.get() >= low) & (start.get() <= high - _BATCH * lanes)):
                for step, count in enumerate(batch):
                    row.store(start.get(), kl.splat(values(source.get() + step), lanes))
                    start.add(count)
                source.add(_BATCH)
            with kl.otherwise():
                for _ in kl.loop(_BATCH):
                    with kl.when(start.get() < high):
                        end = start.get() + counts.count(source.get())
                        copies = kl.splat(values(source.get()), lanes)
                        _fill(row, copies, kl.maximum(start.get(), low), end, high)
                        source.add(1)
                        start.set(end)


def _value(sources: kl.In | None, dtype: kl.DType, source: kl.Value) -> kl.Value:
    return source.to(dtype) if sources is None else load(sources, source)


def _fill(row: kl.Out, copies: kl.Value, start: kl.Value, end: kl.Value, high: kl.Value) -> None:
    line, ahead = (size // row.dtype.itemsize for size in (CACHE_LINE, _FILL_PREFETCH_BYTES))
    step = min(copies.lanes, line)
    with kl.when(end <= high - copies.lanes):
        row.store(start, copies)
        for offset in range(ahead, ahead + copies.lanes, line):
            row.prefetch(start + offset)
        for position in kl.loop(start + copies.lanes & -step, end, step):
            row.prefetch(position + ahead)
            row.store(position, copies[:step])
    with kl.otherwise():
        for span in kl.spans(kl.minimum(end, high), copies.lanes, start):
            row.store(span, copies)


@kl.kernel
def repeat_by_shuffles(
    x: kl.In, y: kl.Out, counts: Counts, share: Share, *, depth: int, each: int
) -> None:
    task = this_task(share, y, depth)
    lanes = min(kl.target().lanes(x.dtype), 16)
    low = task.stretch * share.span // each
    high = kl.minimum(low + share.span // each, counts.length)
    for outer in task.each_outer():
        sources, row = slab(x, outer, depth), slab(y, outer, depth)
        for span in kl.spans(high, lanes, low):
            values = sources.load(span)
            for first in range(0, lanes * each, lanes):
                left = None if span.length is None else span.length * each - first
                copies = values.pick([(first + lane) // each for lane in range(lanes)])
                row.store(kl.Span(span.start * each + first, lanes, left), copies)


@kl.kernel
def repeat_by_index(x: kl.In, y: kl.Out, counts: Counts, share: Share, *, depth: int) -> None:
    """An axis many times over: a task finds the slices of its stretch once, and then gathers."""
    task, index = this_task(share, y, depth), kl.local(kl.u32, _LONGEST_INDEXED)
    low = task.stretch * share.span
    high = kl.minimum(low + share.span, counts.size)
    for source, start, end in _runs(counts, counts.seek(low), low, high):
        for position in kl.loop(start, kl.minimum(end, high)):
            index.store(position - low, source.to(kl.u32))
    for outer in task.each_outer():
        sources, row = slab(x, outer, depth), slab(y, outer, depth)
        for position in kl.loop(low, high):
            row.store(position, load(sources, index.load(position - low).to(counts.size.dtype)))


@kl.kernel
def repeat_rows(
    x: kl.In, y: kl.Out, counts: Counts, share: Share, *, depth: int, held: tuple[int, ...]
) -> None:
    """A short row stays in vectors of the lengths `held`, one from each of its ends."""
    task = this_task(share, y, depth)
    low = task.stretch * share.span
    high = kl.minimum(low + share.span, counts.size)
    first = counts.seek(low)
    for outer in task.each_outer():
        sources, rows = slab(x, outer, depth), slab(y, outer, depth)
        for source, start, end in _runs(counts, first, low, high):
            if held:
                ends = zip((0, y.shape[-1] - held[-1]), held, strict=False)
                parts = [(at, load(sources, source, at, lanes=lanes)) for at, lanes in ends]
                for position in kl.loop(start, kl.minimum(end, high)):
                    for at, part in parts:
                        rows.store(position, at, part)
            else:
                row = sources[tuple(kl.unravel(source, *sources.shape[:-1]))]
                for position in kl.loop(start, kl.minimum(end, high)):
                    at = task.first_column
                    _copy(row.at(at), rows[position].at(at), task.columns)


def _copy(source: kl.In, destination: kl.Out, size: kl.Value) -> None:
    are_dense = all(
        isinstance(it.strides[-1], int) and it.strides[-1] == 1 for it in (source, destination)
    )
    if are_dense and "moves" in kl.target().features:
        with kl.when(size >= _FEWEST_MOVED_BYTES // source.dtype.itemsize):
            move(destination, source, size)
        with kl.otherwise():
            _copy_vectors(source, destination, size)
    else:
        _copy_vectors(source, destination, size)


def _copy_vectors(source: kl.In, destination: kl.Out, size: kl.Value) -> None:
    step, line, ahead = (n // source.dtype.itemsize for n in (128, 64, _PREFETCH_BYTES))
    with kl.when(size >= step):
        for at in kl.loop(0, size - step, step):
            for offset in range(ahead, ahead + step, line):
                destination.prefetch(at + offset)
            destination.store(at, source.load(at, lanes=step))
        # The last vectors overlap those before them, which is cheaper than a mask.
        destination.prefetch(size - line + ahead)
        destination.store(size - step, source.load(size - step, lanes=step))
    with kl.otherwise():
        for span in kl.spans(size, kl.target().lanes(source.dtype)):
            destination.store(span, source.load(span))


def plan_shuffles(call: Call, kernel: Callable[..., Any]) -> Plan | Decline:
    """For either pass, whose kernels take the same arguments."""
    layout, each = call.layout, call.counts.each
    if each is None or not 0 < each <= _MOST_SHUFFLED:
        return Decline(f"needs one count for all, of at most {_MOST_SHUFFLED}")
    if layout.has_columns or layout.read.ndim > layout.depth + 1:
        return Decline("needs the repeated axis to be the innermost")
    each = int(each)
    share = cpu_share(layout, call.counts.size, each)
    bound = kernel(layout.read, layout.written, call.counts, share, depth=layout.depth, each=each)
    return Plan([Launch(bound, share.tasks)])


@forward.planner("simd")
def shuffled(call: Call, target: Target) -> Plan | Decline:
    return plan_shuffles(call, repeat_by_shuffles)


@forward.planner("simd")
def indexed(call: Call, target: Target) -> Plan | Decline:
    (x, y, depth), counts = call.layout, call.counts
    if call.layout.has_columns or call.layout.outers < _FEWEST_INDEXED_OUTERS:
        return Decline("needs the repeated axis to be the innermost, under many others")
    mean = counts.size / counts.length
    longest = next(size for copies, size in _LONGEST_INDEXED_BY_MEAN if mean <= copies)
    if counts.size > longest or counts.length >= 1 << 32:
        return Decline("needs few copies of each slice, or a short axis")
    share = cpu_share(call.layout, lesser(counts.size, _LONGEST_INDEXED))
    outers = greater(share.outers, 4 * _FEWEST_INDEXED_OUTERS)  # to repay the finding
    share = share._replace(outers=outers, stretches=ceil_div(counts.size, share.span))
    kernel = repeat_by_index(x, y, counts, share, depth=depth)
    return with_counts(call, target, Launch(kernel, share.tasks))


@forward.planner("simd")
def by_output_position(call: Call, target: Target) -> Plan:
    (x, y, depth), counts = call.layout, call.counts
    share = cpu_share(call.layout, counts.size)
    if not call.layout.has_columns:
        kernel = repeat_scalars(x, y, counts, share, depth=depth, lanes=_lanes(call, target))
    else:
        held: tuple[int, ...] = ()
        if (width := y.shape[-1]) <= _HELD_ROW_VECTORS * min(target.lanes(y.dtype), 8):
            lanes = floor_power_of_two(width)  # so that a few kernels serve all the widths
            held = (lanes,) if lanes == width else (lanes, lanes)
        kernel = repeat_rows(x, y, counts, share, depth=depth, held=held)
    return with_counts(call, target, Launch(kernel, share.tasks))


@to_index.planner("simd")
def index_by_output_position(call: Call, target: Target) -> Plan:
    share = cpu_share(call.layout, call.counts.size)
    kernel = repeat_scalars(
        None, call.outputs, call.counts, share, depth=0, lanes=_lanes(call, target)
    )
    return with_counts(call, target, Launch(kernel, share.tasks))


def _lanes(call: Call, target: Target) -> int:
    """Enough for about twice the mean count, as far as a few registers go."""
    mean = ceil_div(call.counts.size, call.counts.length)
    most = min(4 * target.lanes(call.layout.written.dtype), 32)
    return clamp(floor_power_of_two(4 * mean - 1), 8, most)
