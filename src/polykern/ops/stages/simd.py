"""Stages on a CPU. Short runs are accumulated in registers, and merged in float64.

Where the inner loop goes down the rows, it takes one vector of channels through a band of them,
and prefetches the next band. Where it goes along the columns, a tile belongs to one channel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, greater, lesser, round_up, typical
from polykern.core.targets import CACHE_LINE, Target
from polykern.ops.elementwise.access import at_outer
from polykern.ops.elementwise.tiles import Tiles, each_tile
from polykern.ops.scratch import Scratch
from polykern.ops.stages.loops import COLUMNS, ROWS, Body, Loops, pinned
from polykern.ops.stages.sinks import Sink, sink_for
from polykern.ops.stages.stage import Reduction
from polykern.ops.stages.totals import (
    Accumulator,
    Running,
    merge,
    merge_lanes,
    slot_dtypes,
    widened,
)
from polykern.runtime.plans import Launch

# Chosen with `polykern bench norms`.
_LEAST_TASK, _MOST_TASK = 1 << 15, 1 << 18  # elements
_MOST_COLUMNS = 1024
_LEAST_COLUMNS = 128
_LEAST_REDUCED_ROWS = 256
_BAND_ELEMENTS, _LEAST_BAND, _MOST_BAND = 4096, 16, 64
_RUN = 64  # vectors


def launches(loops: Loops, target: Target, scratch: Scratch) -> list[Launch]:
    reduction, is_reducing = loops.work.reduction, any(loops.reduced)
    # An image's own sums come out the same in a batch of any size.
    is_apart = reduction is not None and 0 not in loops.work.axes
    elements = clamp(math.prod(loops.work.shape[is_apart:]) // 32, _LEAST_TASK, _MOST_TASK)
    lanes = _lanes(loops, target)
    if loops.reduced[COLUMNS] or (not reduction and _suits_along(loops, lanes)):
        nearest = len(loops.shape) - 2 if len(loops.shape) > 1 else None
        loops = loops.with_rows(loops.best_rows(True) if is_reducing else nearest)
        kernel, inner = stage_along, COLUMNS
        band = greater(_RUN // ceil_div(loops.shape[COLUMNS], lanes), 1)
        columns = _even(loops.shape[COLUMNS], elements, 64)
        rows = _even(loops.shape[ROWS], ceil_div(elements, columns), 1)
    else:
        loops = loops.with_rows(loops.best_rows(True if reduction else None))
        if loops.shape[COLUMNS] < 4 * lanes:
            loops = loops.folded(lanes)
        rows, columns = _tile_down(loops, elements, target)
        band = clamp(_BAND_ELEMENTS // columns, _LEAST_BAND * (1 + is_reducing), _MOST_BAND)
        kernel, inner = stage_down, ROWS

    counts = (*loops.outer, ceil_div(loops.shape[ROWS], rows), ceil_div(loops.shape[-1], columns))
    per_task = greater(1, elements // (rows * lesser(columns, loops.shape[COLUMNS])))
    tiles = Tiles(rows, columns, counts, math.prod(counts), per_task)
    sink, rest = sink_for(loops, counts[ROWS], counts[COLUMNS], target, scratch)
    bound = kernel(
        pinned(loops.inputs),
        pinned(loops.stored),
        sink,
        loops.shape[ROWS:],
        tiles,
        band,
        body=loops.body(inner),
        reduction=reduction,
        lanes=lanes,
    )
    return [Launch(bound, ceil_div(tiles.total, per_task)), *rest]


def _suits_along(loops: Loops, lanes: int) -> bool:
    """Whether inputs hold for a run of columns, unless that is short and they hold for longer."""
    if len(loops.shape) == 1 or not loops.has_planes:
        return len(loops.shape) == 1
    changes = any(view.strides[ROWS] and not view.strides[COLUMNS] for view in loops.views)
    return changes or typical(loops.shape[COLUMNS]) >= lanes


def _lanes(loops: Loops, target: Target) -> int:
    """A cache line of the type that is computed in, or two registers if that is less."""
    if any(view.strides[COLUMNS] not in (0, 1) for view in loops.views):
        return 4  # each lane is an access of its own
    itemsize = max([4, *(view.dtype.itemsize for view in loops.views if view.strides[COLUMNS])])
    return min(CACHE_LINE, 2 * target.vector_bytes) // itemsize


def _even(size: int, most: int, multiple: int) -> int:
    """The length of equal parts of about `most` or less."""
    return round_up(ceil_div(size, ceil_div(size, most)), multiple)


def _most_columns(reduction: Reduction | None, target: Target) -> int:
    slots = len(slot_dtypes(reduction.totals)) if reduction else 1
    return clamp(target.local_bytes // (8 * slots) // 16 * 16, 16, _MOST_COLUMNS)


def _tile_down(loops: Loops, elements: int, target: Target) -> tuple[int, int]:
    """A tile has all the rows where it can, so that its task finishes the reduction."""
    rows, columns = loops.shape[ROWS:]
    most = _most_columns(loops.work.reduction, target)
    if loops.work.reduction and typical(rows * lesser(columns, _LEAST_COLUMNS)) <= 4 * typical(
        elements
    ):
        wanted = round_up(greater(elements // rows, _LEAST_COLUMNS), 16)
        return rows, _even(columns, lesser(most, wanted), 16)
    width = _even(columns, most, 16)
    least = _LEAST_REDUCED_ROWS if loops.work.reduction else _LEAST_BAND
    return _even(rows, greater(elements // lesser(width, columns), least), 1), width


def _masked_spans(start: kl.Value, stop: kl.Value, lanes: int) -> Iterator[kl.Span]:
    """These trace the loop's body only once."""
    for column in kl.loop(start, stop, lanes):
        yield kl.Span(column, lanes, stop - column)


@kl.kernel
def stage_down(
    inputs: Sequence[Any],
    stored: Sequence[kl.Out],
    sink: Sink | None,
    shape: Sequence[kl.Value],
    tiles: Tiles,
    band: kl.Value,
    *,
    body: Body,
    reduction: Reduction | None,
    lanes: int,
) -> None:
    totals = reduction.totals if reduction else ()
    wide, target = widened(totals), kl.target()
    tables = [kl.local(dtype, _most_columns(reduction, target)) for dtype in slot_dtypes(wide)]
    for tile in each_tile(shape, tiles):
        reads, writes = at_outer(inputs, tile.outer), at_outer(stored, tile.outer)
        streams = [*(reads[at] for at in body.inside.inputs if at >= 0), *writes]
        merged = [table.at(-tile.left) for table in tables]
        for column in kl.loop(tile.left, tile.right, lanes):
            for table in merged:
                table.store(column, kl.zeros(table.dtype, lanes))
        for top in kl.loop(tile.top, tile.bottom, band):
            if "masks" in target.features:
                spans = _masked_spans(tile.left, tile.right, lanes)
            else:
                spans = kl.spans(tile.right, lanes, tile.left)
            for span in spans:
                known, sums = body.hoist(reads, top, span), Accumulator(totals, lanes)
                for row in kl.loop(top, kl.minimum(top + band, tile.bottom)):
                    for array in streams:
                        array.prefetch(row + band, span.start)
                    sums.add(body.run(known | body.load(reads, row, span), writes, row, span))
                so_far = [table.load(span.start, lanes=lanes) for table in merged]
                for table, slot in zip(merged, merge(wide, so_far, sums.get()), strict=True):
                    table.store(span.start, slot)
        if reduction is not None and sink is not None:
            for span in _masked_spans(tile.left, tile.right, target.lanes(kl.f64)):
                partial = [table.load(span.start, lanes=span.lanes) for table in merged]
                sink.take(reduction, [*tile.outer, tile.place[ROWS]], span, partial)


@kl.kernel
def stage_along(
    inputs: Sequence[Any],
    stored: Sequence[kl.Out],
    sink: Sink | None,
    shape: Sequence[kl.Value],
    tiles: Tiles,
    band: kl.Value,
    *,
    body: Body,
    reduction: Reduction | None,
    lanes: int,
) -> None:
    """A `band` of short rows makes one run."""
    totals = reduction.totals if reduction else ()
    for tile in each_tile(shape, tiles):
        reads, writes = at_outer(inputs, tile.outer), at_outer(stored, tile.outer)
        running = Running(widened(totals), lanes)
        for top in kl.loop(tile.top, tile.bottom, band):
            for left in kl.loop(tile.left, tile.right, _RUN * lanes):
                sums = Accumulator(totals, lanes, ragged=True)
                for row in kl.loop(top, kl.minimum(top + band, tile.bottom)):
                    known = body.hoist(reads, row, kl.Span(0, 1))
                    for span in kl.spans(kl.minimum(left + _RUN * lanes, tile.right), lanes, left):
                        values = body.run(known | body.load(reads, row, span), writes, row, span)
                        sums.add(values, span.mask)
                running.merge(sums.get())
        if reduction is not None and sink is not None:
            partial = merge_lanes(widened(totals), running.get())
            sink.take(
                reduction, [*tile.outer, tile.place[ROWS]], kl.Span(tile.place[COLUMNS], 1), partial
            )
