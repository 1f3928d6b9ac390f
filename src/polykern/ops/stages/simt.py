"""Stages on a GPU. A block is a grid of threads, `width` vectors wide.

Where the loop goes down the rows, a thread keeps one vector of channels, with their constants and
their totals, in registers. Where it goes along the columns, a row's threads share a channel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import (
    best_of,
    ceil_div,
    clamp,
    common_factor,
    greater,
    lesser,
    size_class,
    typical,
)
from polykern.core.targets import Target
from polykern.lang.scheduling import Lookahead, keep_resident
from polykern.ops.elementwise.access import at_outer
from polykern.ops.scratch import Scratch
from polykern.ops.stages.blocks import block_threads, channel_totals, shared_bytes
from polykern.ops.stages.loops import COLUMNS, ROWS, Body, Loops, pinned
from polykern.ops.stages.sinks import Sink, sink_for
from polykern.ops.stages.stage import Reduction
from polykern.ops.stages.totals import Accumulator
from polykern.runtime.plans import Launch

# Chosen with `polykern bench norms` on an H200.
_THREADS = 256
_BYTES_IN_FLIGHT = 64  # for each thread
_DEEPER_FOR_ONE_ARRAY = 2
_MOST_UNROLL = 8
_MOST_LANES = 8
_STORING_TURNS = 6
_TURNS_WORTH_A_LAUNCH = 4
_SPARE_REGISTERS = 36
_MOST_RESIDENT = 4


class Schedule(NamedTuple):
    """What a kernel is compiled for."""

    inner: int
    """The axis of the loop: ROWS or COLUMNS."""
    lanes: int
    unroll: int
    resident: int
    """How many blocks are to fit an SM."""
    merges_columns: bool


class Sweep(NamedTuple):
    """A block's share of the loop: it starts `pitch` after the last block's, and goes `reach`."""

    pitch: Any
    reach: Any
    step: Any


def launches(loops: Loops, target: Target, scratch: Scratch) -> list[Launch]:
    reduction = loops.work.reduction
    threads = block_threads(reduction.totals if reduction else (), _THREADS, target)
    inner, loops = _arranged(loops, target)
    if inner == ROWS and reduction:
        loops = loops.backwards()  # the end of what the last kernel wrote is still in L2
    body = loops.body(inner)
    schedule = _schedule(loops, body, inner, threads, target)
    rows, vectors = loops.shape[ROWS], loops.shape[COLUMNS] // schedule.lanes
    planes, room = math.prod(loops.outer), target.processors * schedule.resident

    if inner == COLUMNS:
        classes = size_class(planes * rows), size_class(vectors)
        width = _width_along(*classes, schedule, threads, room)
        tiles, length, turn = ceil_div(rows, threads // width), vectors, width * schedule.unroll
    else:
        width = _width_down(loops, schedule, threads, room)
        tiles, length, turn = ceil_div(vectors, width), rows, threads // width * schedule.unroll
    turns = ceil_div(length, turn)
    if reduction:
        chunks = _chunks(turns, planes * tiles, room)  # they sweep through memory together
        sweep = Sweep(turn, length, chunks * turn)
    else:
        waves = ceil_div(planes * tiles * turns, room * _STORING_TURNS)
        each = ceil_div(turns, greater(waves * room // (planes * tiles), 1))
        chunks, reach = ceil_div(turns, each), each * turn
        sweep = Sweep(reach, reach, turn)

    grid = (tiles, chunks) if inner == COLUMNS else (chunks, tiles)
    sink, rest = sink_for(loops, *grid, target, scratch)
    kernel = stage_simt(
        pinned(loops.inputs, schedule.lanes),
        pinned(loops.stored, schedule.lanes),
        sink,
        (rows, vectors),
        (*loops.outer, *grid),
        width,
        sweep,
        body=body,
        reduction=reduction,
        schedule=schedule,
    )
    return [Launch(kernel, planes * tiles * chunks, threads), *rest]


def _arranged(loops: Loops, target: Target) -> tuple[int, Loops]:
    """The axis of the inner loop, and the loops with their rows chosen."""
    is_reducing = loops.work.reduction is not None
    axis = loops.best_rows(True if is_reducing else None)
    suits_along = loops.reduced[COLUMNS] if is_reducing else loops.has_planes or axis is None
    if suits_along and (
        axis is None or typical(loops.shape[COLUMNS]) >= 64 * typical(loops.shape[axis])
    ):
        return COLUMNS, loops.with_rows(loops.best_rows(False))
    down = loops.with_rows(axis)
    return ROWS, down.folded(_widest(down, target))


def _widest(loops: Loops, target: Target) -> int:
    return min([_MOST_LANES, *(target.lanes(view.dtype) for view in loops.streamed)])


def _schedule(loops: Loops, body: Body, inner: int, threads: int, target: Target) -> Schedule:
    streamed = [view.alignment() for view in loops.streamed if view.is_dense(COLUMNS)]
    lanes = common_factor(_widest(loops, target), loops.shape[COLUMNS], *streamed)
    totals = loops.work.reduction.totals if loops.work.reduction else ()
    merges_columns, spare = loops.reduced[COLUMNS], target.local_bytes
    while lanes > 1 and not merges_columns and shared_bytes(totals, threads, lanes) > spare:
        lanes //= 2
    loaded = [loops.inputs[at] for at in body.inside.inputs if at >= 0]
    sizes = [view.dtype.itemsize * (lanes if view.strides[COLUMNS] else 1) for view in loaded]
    # Where the stores are as many as the loads, they keep memory busy too.
    in_flight = _BYTES_IN_FLIGHT // (2 if len(loaded) <= len(loops.stored) else 1)
    in_flight *= _DEEPER_FOR_ONE_ARRAY if len(loaded) == 1 and inner == ROWS else 1
    unroll = clamp(in_flight // max(sum(sizes), 1), 1, _MOST_UNROLL)
    unroll = clamp(2000 // (body.inside.cost * lanes + 1), 1, unroll)

    moving = [at for at in body.before.inputs if getattr(loops.inputs[at], "strides", [0])[-1]]
    apart = 1 if merges_columns else lanes
    wide = body.before.along(moving)
    held = [(body.before.steps[at].dtype, lanes if at in wide else 1) for at in body.before.results]
    held += [(total.dtype, apart * (3 if total.moments else 1)) for total in totals]
    registers = _SPARE_REGISTERS + sum(ceil_div(dtype.itemsize, 4) * n for dtype, n in held)
    registers += 2 * unroll * sum(ceil_div(size, 4) for size in sizes)
    resident = clamp(target.resident_blocks(threads, min(registers, 255)), 1, _MOST_RESIDENT)
    return Schedule(inner, lanes, unroll, resident, merges_columns)


def _width_along(rows: int, vectors: int, schedule: Schedule, threads: int, room: int) -> int:
    """Few threads to a row leave little to merge, but they must fill the GPU."""
    width = 1
    while width < min(threads, vectors) and (
        width < 8 or width * schedule.unroll * 4 < vectors or rows * width < room * threads
    ):
        width *= 2
    return width


def _width_down(loops: Loops, schedule: Schedule, threads: int, room: int) -> int:
    """A reduction takes one launch if a block can have all the rows of its channels."""
    vectors = loops.shape[COLUMNS] // schedule.lanes
    rows, planes = size_class(loops.shape[ROWS]), size_class(math.prod(loops.outer))
    if loops.reduced[COLUMNS]:
        return _fitting(vectors, threads, threads)
    if loops.work.reduction is None:
        return _fitting(vectors, 64, threads)

    def cost(width: int) -> float:
        """In turns of the loop at full load. A turn is twice as quick on an idle GPU."""
        tiles = planes * ceil_div(vectors, width)
        turns = ceil_div(rows, threads // width * schedule.unroll)
        chunks = _chunks(turns, tiles, room)
        waves = ceil_div(tiles * chunks, room)
        turn = (
            (1 + tiles * chunks / (waves * room))
            / 2
            * (1 + (width < min(8, vectors)) / (2 * width))
        )
        return waves * (ceil_div(turns, chunks) * turn + 1) + (chunks > 1) * (2 + width / 32)

    return min(
        (_fitting(vectors, most, threads) for most in (256, 128, 64, 32, 16, 8, 4)), key=cost
    )


def _chunks(turns: int, tiles: int, room: int) -> int:
    """Into how many a reduction cuts its loop: as many as make one wave of blocks."""
    chunks = 1 if typical(turns) <= _TURNS_WORTH_A_LAUNCH else clamp(room // tiles, 1, turns)
    return ceil_div(turns, ceil_div(turns, chunks))


def _fitting(vectors: int, most: int, threads: int) -> int:
    """The width of at most `most` that leaves the fewest threads idle. Cuts keep sectors whole."""
    most = min(most, threads)
    if vectors > 16 * most:
        return most
    fewest = ceil_div(vectors, most)
    widths = [vectors] * (fewest == 1)
    widths += [lesser(most, ceil_div(vectors, 2 * (fewest + more)) * 2) for more in range(4)]
    widths = [width for width in widths if width >= lesser(vectors, min(most // 2, 16))] or [most]

    def busy(width: int) -> int:
        share = vectors * 16 // ceil_div(vectors, width) * (threads // width)
        return share // threads

    return best_of(widths, busy, most)


@kl.kernel
def stage_simt(
    inputs: Sequence[Any],
    stored: Sequence[kl.Out],
    sink: Sink | None,
    shape: Sequence[kl.Value],
    grid: Sequence[kl.Value],
    width: kl.Value,
    sweep: Sweep,
    *,
    body: Body,
    reduction: Reduction | None,
    schedule: Schedule,
) -> None:
    keep_resident(schedule.resident)
    (rows, vectors), lanes, goes_down = shape, schedule.lanes, schedule.inner == ROWS
    # A reduction starts at the end of memory and the next pass at its start, so both begin in L2.
    if reduction and not goes_down:
        *outer, row_tile, column_tile = kl.unravel(math.prod(grid) - 1 - kl.task_id(), *grid)
    elif goes_down and not reduction:  # all the images together, as a reduction takes them
        row_tile, *outer, column_tile = kl.unravel(kl.task_id(), grid[-2], *grid[:-2], grid[-1])
    else:
        *outer, row_tile, column_tile = kl.unravel(kl.task_id(), *grid)
    inputs, stored = at_outer(inputs, outer), at_outer(stored, outer)
    height = kl.divmod(kl.thread_count(), width)[0]
    down, across = kl.divmod(kl.thread_id(), width)
    if goes_down:
        own, first, apart = column_tile * width + across, row_tile * sweep.pitch, height
        start, is_busy = first + down, own < vectors
    else:
        own, first, apart = row_tile * height + down, column_tile * sweep.pitch, width
        start, is_busy = first + across, own < rows
    stop = kl.minimum(first + sweep.reach, rows if goes_down else vectors)

    def place(position: kl.Index) -> tuple[kl.Index, kl.Span]:
        row, vector = (position, own) if goes_down else (own, position)
        return row, kl.Span(vector * lanes, lanes)

    def load(position: kl.Value) -> list[dict[int, kl.Value]]:
        positions = [position + apart * step for step in range(schedule.unroll)]
        return [body.load(inputs, *place(at), at < stop) for at in positions]

    totals = reduction.totals if reduction else ()
    sums = Accumulator(totals, lanes, merged=schedule.merges_columns)
    with kl.when(is_busy & (down < height) & (start < stop)):
        coming = Lookahead(load(start))
        known = body.hoist(inputs, *place(0))
        for position in kl.loop(start, stop, sweep.step):
            batch = coming.swap(load(position + sweep.step))
            for step, loaded in enumerate(batch):
                with kl.when(step == 0 or position + apart * step < stop):
                    values = body.run(known | loaded, stored, *place(position + apart * step))
                    sums.add(values, may_be_first=step == 0)
            sums.recentre()
    if reduction is None or sink is None:
        return

    partial = sums.get()
    if not goes_down:
        for row, total in channel_totals(totals, partial, across, width, down, height):
            with kl.when(row_tile * height + row < rows):
                where = (*outer, row_tile * height + row)
                sink.take(reduction, where, kl.Span(column_tile, 1), total)
    elif schedule.merges_columns:
        for _, total in channel_totals(totals, partial, kl.thread_id(), kl.thread_count(), 0, 1):
            sink.take(reduction, (*outer, row_tile), kl.Span(column_tile, 1), total)
    else:
        channels = width * lanes
        for at, total in channel_totals(totals, partial, down, height, across * lanes, channels):
            column = column_tile * channels + at
            with kl.when(column < vectors * lanes):
                sink.take(reduction, (*outer, row_tile), kl.Span(column, 1), total)
