"""Repeating on a GPU. A block takes a piece of the output, one window of positions at a time.

Each slice marks the position of its first copy with its number, and a running maximum carries the
marks on to the other copies. That costs the same whatever the counts are. Scalars have two quicker
ways, for a tile that has only short slices and for a piece that lies within a single slice.
"""

from __future__ import annotations

from polykern import lang as kl
from polykern.core.integers import clamp, common_factor, greater, lesser
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.repeat import staging
from polykern.ops.repeat.counts import THREADS, TILE, Counts, pieces, slice_at
from polykern.ops.repeat.layout import Layout, Share, Task, load, slab, this_task
from polykern.ops.repeat.op import forward, to_index, with_counts
from polykern.runtime.operators import Call
from polykern.runtime.plans import Launch, Plan

_MARKS_PER_THREAD = 16
_LOADS_IN_FLIGHT = 4
_BLOCKS_PER_PROCESSOR = 4
_LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES = 8 << 10, 128 << 10


def block_elements(layout: Layout, positions: int, target: Target) -> int:
    """Enough for a block to repay its scan of a tile, while there are blocks for all."""
    itemsize = layout.written.dtype.itemsize
    whole = layout.outers * positions * layout.columns * itemsize
    even = whole // (_BLOCKS_PER_PROCESSOR * target.processors)
    return clamp(even, _LEAST_BLOCK_BYTES, _MOST_BLOCK_BYTES) // itemsize


def power_of_two_span(wanted: int, positions: int) -> int:
    return _power_below(clamp(wanted, 1, 2 * positions - 1))


def _power_below(size: int) -> int:
    """`floor_power_of_two`, for a number that no kernel is compiled for: one tape serves all."""
    return 1 << size.bit_length() - 1


@kl.kernel
def repeat_items(
    x: kl.In | None, y: kl.Out, counts: Counts, share: Share, *, depth: int, lanes: int, run: int
) -> None:
    """A thread scans `run` marks, and moves `lanes` columns at a time."""
    task, window = this_task(share, y, depth), THREADS * run
    marks = kl.local(kl.u16, window, aligned=8)
    tile, low, high = counts.piece(task.stretch, share.span)
    with kl.when(low < high):
        bounds = counts.thread_bounds(tile)
        for origin in kl.loop(low, high, window):
            _find_sources(marks, bounds, origin, run)
            size = kl.minimum(high - origin, window)
            _copy_items(x, y, marks, tile, origin, size, task, depth, lanes)
            kl.barrier()


@kl.kernel
def repeat_scalars(x: kl.In | None, y: kl.Out, counts: Counts, share: Share, *, depth: int) -> None:
    """With no x, a slice's value is its number."""
    task, lanes = this_task(share, y, depth), kl.target().lanes(y.dtype)
    marks = kl.local(kl.u16, THREADS * _MARKS_PER_THREAD, aligned=8)

    def values(outer: kl.Index, tile: kl.Value, numbers: kl.Value) -> kl.Value:
        if x is None:
            return (numbers + tile * TILE).to(y.dtype)
        if x.ndim > depth + 1:
            return load(slab(x, outer, depth), numbers + tile * TILE)
        return slab(x, outer, depth).at(tile * TILE).load(numbers)

    def own_values(outer: kl.Index, tile: kl.Value) -> kl.Value:
        run = TILE // THREADS
        if x is not None and x.ndim == depth + 1:
            return slab(x, outer, depth).load(tile * TILE + kl.thread_id() * run, lanes=run)
        return values(outer, tile, kl.iota(tile.dtype, run) + kl.thread_id() * run)

    staging.ration_registers(y)
    if x is not None and x.ndim == 1:  # the compiler puts the load itself after the scan
        with kl.when(task.stretch < counts.tiles - 1):
            first = task.stretch * TILE + kl.thread_id() * (TILE // THREADS)
            x.prefetch(first)
            if counts.each is None:
                counts.small.prefetch(first)
    for tile, low, high, short in staging.short_tile_or_piece(counts, task.stretch, share.span):
        if short:
            for outer in task.each_outer():
                own = own_values(outer, tile)
                staging.spread(own, slab(y, outer, depth), counts.short_bounds(tile), low, high)
            continue
        bounds, mine = counts.thread_bounds(tile), kl.thread_id() * lanes
        number, _, end = slice_at(bounds, low)
        with kl.when(end >= high):
            for outer in task.each_outer():
                copies = kl.splat(values(outer, tile, number), lanes)
                for place in kl.loop((low & -lanes) + mine, high, THREADS * lanes):
                    staging.store_within(slab(y, outer, depth), place, copies, low, high)
        with kl.otherwise():
            for origin in kl.loop(low & -lanes, high, marks.shape[0]):
                _find_sources(marks, bounds, origin, _MARKS_PER_THREAD)
                for outer in task.each_outer():
                    row = slab(y, outer, depth)
                    for first in range(0, marks.shape[0], THREADS * lanes):
                        # Every mark names a slice that exists, so only the stores need a guard.
                        numbers = marks.load(first + mine, lanes=lanes).to(tile.dtype)
                        copies = values(outer, tile, numbers)
                        staging.store_within(row, origin + first + mine, copies, low, high)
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
    y, depth, window = layout.written, layout.depth, THREADS * _MARKS_PER_THREAD
    elements = block_elements(layout, counts.size, target)
    width = lesser(layout.columns, _power_below(elements) // 8)
    span = power_of_two_span(elements // width, counts.size)
    long_scalars = not layout.has_columns and span >= window // 4
    span = greater(span, window) if long_scalars else span
    outers = clamp(elements // (width * lesser(span, counts.size)), 1, layout.outers)
    share = Share(outers, span, width, layout.outers, pieces(counts, span), layout.columns)
    lanes = target.lanes(y.dtype)
    if long_scalars:
        # Narrow loads share their cache lines, so rows that are partly aligned get no kernel.
        wide = x.aligned(8) if x and x.alignment() >= min(lanes, 8) else x
        kernel = repeat_scalars(wide, y.aligned(lanes), counts, share, depth=depth)
    else:
        lanes, run = common_factor(lanes, layout.columns), 4 if span > THREADS else 1
        x, y = x and x.aligned(lanes), y.aligned(lanes)
        kernel = repeat_items(x, y, counts, share, depth=depth, lanes=lanes, run=run)
    return with_counts(call, target, Launch(kernel, share.tasks, THREADS))


@forward.planner("simt")
def by_windows(call: Call, target: Target) -> Plan:
    return _plan(call, call.layout.read, target)


@to_index.planner("simt")
def index_by_windows(call: Call, target: Target) -> Plan:
    return _plan(call, None, target)
