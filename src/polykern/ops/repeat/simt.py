"""Repeating on a GPU. A block takes a piece of the output, one window of positions at a time.

Each slice marks the position of its first copy with its number, and a running maximum carries the
marks on to the other copies. That costs the same whatever the counts are.
"""

from __future__ import annotations

import math

from polykern import lang as kl
from polykern.core.integers import clamp, floor_power_of_two, round_up
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.repeat.counts import THREADS, TILE, Counts, pieces
from polykern.ops.repeat.layout import Layout, Share, Task, load, slab, this_task
from polykern.ops.repeat.op import forward, to_index, with_counts
from polykern.runtime.operators import Call
from polykern.runtime.plans import Launch, Plan

_MARKS_PER_THREAD = 16
_LOADS_IN_FLIGHT = 4
_BLOCKS_PER_PROCESSOR = 16
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 8 << 10, 64 << 10


def block_elements(layout: Layout, positions: int, target: Target) -> int:
    """Enough for a block to repay its scan of a tile, while there are blocks for all."""
    itemsize = layout.written.dtype.itemsize
    whole = layout.outers * positions * layout.columns * itemsize
    even = whole // (_BLOCKS_PER_PROCESSOR * target.processors)
    return clamp(even, _LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES) // itemsize


@kl.kernel
def repeat_windows(
    x: kl.In | None, y: kl.Out, counts: Counts, share: Share, *, depth: int, lanes: int, run: int
) -> None:
    """A thread scans `run` marks, and stores `lanes` columns, or else `lanes` positions."""
    task, window = this_task(share, y, depth), THREADS * run
    along_positions = y.ndim == depth + 1 and run > 1
    marks = kl.local(kl.u16, window, aligned=8)
    tile, low, high = counts.piece(task.stretch, share.span)
    with kl.when(low < high):
        bounds = counts.thread_bounds(tile)
        for origin in kl.loop(low & -lanes if along_positions else low, high, window):
            _find_sources(marks, bounds, origin, run)
            if along_positions:
                for outer in task.each_outer():
                    sources = None if x is None else slab(x, outer, depth)
                    row = slab(y, outer, depth).at(origin)
                    _copy_scalars(sources, row, marks, tile, low - origin, high - origin, lanes)
            else:
                size = kl.minimum(high - origin, window)
                _copy_items(x, y, marks, tile, origin, size, task, depth, lanes)
            kl.barrier()


def _find_sources(marks: kl.Out, bounds: list[kl.Value], origin: kl.Value, run: int) -> None:
    """Fill `marks` with the slice, counted within the tile, that each position copies."""
    mine, slices = kl.thread_id() * run, len(bounds) - 1
    marks.store(mine, kl.zeros(kl.u16, run))
    kl.barrier()
    places = [kl.minimum(kl.maximum(bound - origin, 0), THREADS * run) for bound in bounds]
    for step in range(slices):
        number = (kl.thread_id() * slices + step).to(kl.u16)
        marks.store(places[step], number, mask=places[step] < places[step + 1])
    kl.barrier()
    found = marks.load(mine, lanes=run).to(kl.i32)
    latest = prefix.prefix_sums([found[step] for step in range(run)], 0, kl.maximum)[0]
    marks.store(mine, kl.vector(latest[1:]).to(kl.u16))
    kl.barrier()


def _copy_scalars(
    sources: kl.In | None,
    row: kl.Out,
    marks: kl.In,
    tile: kl.Value,
    low: kl.Value,
    high: kl.Value,
    lanes: int,
) -> None:
    """Every mark names a slice that exists, so only the stores need guarding."""
    places = [first + kl.thread_id() * lanes for first in range(0, marks.shape[0], THREADS * lanes)]
    vectors = []
    for place in places:
        numbers = marks.load(place, lanes=lanes).to(tile.dtype)
        if sources is None:
            vectors.append((numbers + tile * TILE).to(row.dtype))
        elif sources.ndim == 1:
            vectors.append(sources.at(tile * TILE).load(numbers))
        else:
            vectors.append(load(sources, numbers + tile * TILE))
    for place, values in zip(places, vectors, strict=True):
        with kl.when((place >= low) & (place + lanes <= high)):
            row.store(place, values)
        with kl.otherwise(), kl.when(place < high):
            for lane in range(lanes):
                inside = (place + lane >= low) & (place + lane < high)
                row.store(place + lane, values[lane], mask=inside)


def _copy_items(
    x: kl.In | None,
    y: kl.Out,
    marks: kl.In,
    tile: kl.Value,
    origin: kl.Value,
    size: kl.Value,
    task: Task,
    depth: int,
    lanes: int,
) -> None:
    """Spread the window's outer indices, positions and vectors of columns over the threads."""
    has_columns = y.ndim > depth + 1
    vectors = task.columns // lanes
    items = size * vectors * task.outers
    for first in kl.loop(kl.thread_id(), items, THREADS * _LOADS_IN_FLIGHT):
        stores = []
        for step in range(0, THREADS * _LOADS_IN_FLIGHT, THREADS):
            place, vector = kl.divmod(kl.minimum(first + step, items - 1), vectors)
            outer, place = kl.divmod(place, size) if depth else (0, place)
            outer += task.first_outer
            column = [task.first_column + vector * lanes] if has_columns else []
            source = tile * TILE + marks.load(place).to(tile.dtype)
            if x is None:
                value = source.to(y.dtype)
            else:
                value = load(slab(x, outer, depth), source, *column, lanes=lanes)
            stores.append((slab(y, outer, depth), [origin + place, *column, value], first + step))
        for rows, arguments, item in stores:
            rows.store(*arguments, mask=item < items)


def _plan(call: Call, x: View | None, target: Target) -> Plan:
    layout, counts = call.layout, call.counts
    y, widest = layout.written, target.lanes(layout.written.dtype)
    elements, window = block_elements(layout, counts.size, target), THREADS * _MARKS_PER_THREAD
    run = lanes = width = 1
    if layout.has_columns:
        lanes = math.gcd(widest, layout.columns)
        width = min(layout.columns, floor_power_of_two(elements) // 8)
    span = clamp(elements // width, 1, counts.size)
    if not layout.has_columns and span >= window // 4:
        run, lanes, span = _MARKS_PER_THREAD, widest, round_up(span, window)
    elif layout.has_columns and span > THREADS:
        run = 4
    outers = clamp(elements // (width * span), 1, layout.outers)
    share = Share(outers, span, width, layout.outers, pieces(counts, span), layout.columns)
    x = x.aligned(lanes) if x and layout.has_columns else x
    kernel = repeat_windows(
        x, y.aligned(lanes), counts, share, depth=layout.depth, lanes=lanes, run=run
    )
    return with_counts(call, target, Launch(kernel, share.tasks, THREADS))


@forward.planner("simt")
def by_windows(call: Call, target: Target) -> Plan:
    return _plan(call, call.layout.read, target)


@to_index.planner("simt")
def index_by_windows(call: Call, target: Target) -> Plan:
    return _plan(call, None, target)
