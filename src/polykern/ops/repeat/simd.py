"""Repeating on a CPU: a task takes a stretch of the output, and walks the slices that fill it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, floor_power_of_two, greater, lesser
from polykern.core.targets import CACHE_LINE, Target
from polykern.core.views import View
from polykern.ops.copying import copy_run, is_run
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
_LONGEST_HELD_BYTES, _LONGEST_HELD_STRIDED = 256, 16
_BLIND_COPIES, _LONGEST_BLIND_BYTES = 3, 64
"""So many copies of a row that is this short cost less than a mispredicted branch."""
_BATCH = 16
_LONGEST_INDEXED, _FEWEST_INDEXED_OUTERS = 4096, 16
_MOST_GATHERED_COPIES, _MOST_COPIES_IN_PIECES = 1.25, 32
"""Mean counts. Up to the first, storing single elements beats storing whole vectors."""
_PIECE_BYTES = 32
_FILL_PREFETCH_BYTES = 1024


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
def repeat_by_pieces(x: kl.In, y: kl.Out, counts: Counts, share: Share, *, depth: int) -> None:
    """A short axis many times over: a task lists once the vectors that cover it, in order.

    y is flat, since what a vector stores past the end of a row is overwritten by the next rows.
    """
    size, lanes, zero = counts.size, max(_PIECE_BYTES // y.dtype.itemsize, 8), kl.zeros(kl.i64)
    table, pieces = kl.local(kl.u32, _LONGEST_INDEXED, 2), kl.var(zero)
    for source, start, end in _runs(counts, counts.seek(zero), zero, size):
        for position in kl.loop(start, kl.minimum(end, size), lanes):
            table.store(pieces.get(), 0, kl.vector([source, position]).to(kl.u32))
            pieces.add(1)
    first = kl.task_id() * share.outers
    last = kl.minimum(first + share.outers, share.all_outers)
    near_the_end = kl.maximum(last - (lanes + size - 2) // size, first)
    for outers, is_cut in (((first, near_the_end), False), ((near_the_end, last), True)):
        for outer in kl.loop(*outers):
            sources, row = slab(x, outer, depth), y.at(outer * size)
            for piece in kl.loop(pieces.get()):
                source, position = (table.load(piece, part).to(kl.i64) for part in (0, 1))
                span = kl.Span(position, lanes, size - position if is_cut else None)
                row.store(span, kl.splat(load(sources, source), lanes))


@kl.kernel
def repeat_rows(x: kl.In, y: kl.Out, counts: Counts, share: Share, *, depth: int) -> None:
    """It serves every width. A short row is held in two vectors, one from each of its ends."""
    task, width = this_task(share, y, depth), y.shape[-1]
    low = task.stretch * share.span
    high = kl.minimum(low + share.span, counts.size)
    first = counts.seek(low)

    def each_slice() -> Iterator[tuple[kl.Array, kl.Array, kl.Value, kl.Value]]:
        for outer in task.each_outer():
            sources, rows = slab(x, outer, depth), slab(y, outer, depth)
            for source, start, end in _runs(counts, first, low, high):
                row = sources[tuple(kl.unravel(source, *sources.shape[:-1]))]
                yield row, rows, start, kl.minimum(end, high)

    longest = _LONGEST_HELD_BYTES // x.dtype.itemsize if is_run(x) else _LONGEST_HELD_STRIDED
    with contextlib.ExitStack() as branches:
        for lanes in (1 << bit for bit in range(1, longest.bit_length() - 1)):
            with kl.when(width <= 2 * lanes):
                for row, rows, start, end in each_slice():
                    parts = [(at, row.load(at, lanes=lanes)) for at in (0, width - lanes)]
                    is_short = 2 * lanes * x.dtype.itemsize <= _LONGEST_BLIND_BYTES
                    for position in _copies(start, end, high, _BLIND_COPIES * is_short):
                        for at, part in parts:
                            rows.store(position, at, part)
            branches.enter_context(kl.otherwise())
        for row, rows, start, end in each_slice():
            for position in kl.loop(start, end):
                at = task.first_column
                copy_run(row.at(at), rows[position].at(at), task.columns)


def _copies(start: kl.Value, end: kl.Value, high: kl.Value, blind: int) -> Iterator[kl.Value]:
    """The positions from `start` to `end`, but at least `blind`: later slices overwrite those."""
    has_room = start + blind <= high
    with kl.when(has_room):
        yield from (start + copy for copy in range(blind))
    yield from kl.loop(kl.where(has_room, start + blind, start), end)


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
    gathers = counts.size <= _MOST_GATHERED_COPIES * counts.length
    longest = lesser(_LONGEST_INDEXED, _MOST_COPIES_IN_PIECES * counts.length)
    is_flat = y.strides == View.dense("", y.dtype, y.shape).strides
    if not (gathers or (is_flat and counts.size <= longest)) or counts.length >= 1 << 32:
        return Decline("needs about one copy of each slice, or a few along a short axis")
    share = cpu_share(call.layout, lesser(counts.size, _LONGEST_INDEXED))
    outers = greater(share.outers, 4 * _FEWEST_INDEXED_OUTERS)  # to repay the finding
    share = share._replace(outers=outers, stretches=ceil_div(counts.size, share.span))
    if gathers:
        kernel = repeat_by_index(x, y, counts, share, depth=depth)
    else:
        kernel = repeat_by_pieces(x, y.restride([y.size], [1]), counts, share, depth=depth)
    return with_counts(call, target, Launch(kernel, share.tasks))


@forward.planner("simd")
def by_output_position(call: Call, target: Target) -> Plan:
    layout, counts = call.layout, call.counts
    if layout.has_columns and layout.read.is_dense(-1):
        layout = Layout(_in_bytes(layout.read), _in_bytes(layout.written), layout.depth)
    (x, y, depth), share = layout, cpu_share(layout, counts.size)
    if layout.has_columns:
        kernel = repeat_rows(x, y, counts, share, depth=depth)
    else:
        kernel = repeat_scalars(x, y, counts, share, depth=depth, lanes=_lanes(call, target))
    return with_counts(call, target, Launch(kernel, share.tasks))


def _in_bytes(rows: View) -> View:
    """So that the size of the word that divides a row makes no other kernel."""
    parts, length = rows.reinterpret(kl.u8), rows.shape[-1] * rows.dtype.itemsize
    return parts.restride((*rows.shape[:-1], length), (*parts.strides[:-2], 1))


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
