"""Formulas on a GPU. A thread loads all that it will need before it computes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.integers import (
    ceil_div,
    clamp,
    common_factor,
    floor_power_of_two,
    lesser,
    round_up,
    typical,
)
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise.access import at_outer, read, read_all, store_all
from polykern.ops.elementwise.traversal import Summed, Traversal
from polykern.runtime.plans import Launch

# Chosen with `polykern bench elementwise` on an H100.
_THREADS = 256
_ELEMENTS_PER_THREAD = 8
_MOST_VECTORS = 4
_SUMMED_ROWS = 32
_TURNED_SIDE = 64


def launch(loops: Traversal, target: Target) -> Launch:
    return (
        _launch_turned(loops, target)
        or _launch_flat(loops, target)
        or _launch_rows(loops, loops.outputs, target)
    )


def launch_sums(loops: Traversal, outputs: Sequence[View], target: Target) -> Launch:
    return _launch_rows(loops, outputs, target)


def tiles_of_sums(loops: Traversal, target: Target) -> tuple[int, int]:
    rows, columns = loops.shape[-2:]
    lanes = common_factor(_lanes(loops, target), columns)
    return ceil_div(rows, _SUMMED_ROWS), ceil_div(columns // lanes, _group(loops, lanes))


def _lanes(loops: Traversal, target: Target) -> int:
    """The narrowest type fills a load, if that takes no more than a few of the widest."""
    widths = [target.lanes(dtype) for dtype in loops.streamed_dtypes]
    lanes = min(max(widths), min(widths) * (1 if loops.has_sums else _MOST_VECTORS))
    lanes = min(lanes, max(2, floor_power_of_two(_most_elements(loops))))
    # Narrow loads share a cache line with their neighbours, but narrow stores each go to L2.
    stored = [out for out in loops.outputs if out.strides[-1]]
    cramped = [out.alignment() for out in stored if out.alignment() < target.lanes(out.dtype)]
    return common_factor(lanes, *cramped)


def _most_elements(loops: Traversal) -> int:
    """Long formulas need few loads in flight, and every copy of one is compiled again."""
    return clamp(1000 // (loops.formula.cost + 1), 1, 64)


def _unroll(loops: Traversal, lanes: int) -> int:
    elements = min(_ELEMENTS_PER_THREAD * (1 + loops.has_sums), _most_elements(loops))
    return clamp(floor_power_of_two(elements) // lanes, 1, _MOST_VECTORS)


def _group(loops: Traversal, lanes: int) -> int:
    """How many neighbouring threads add up their sums along a row."""
    if not any(summed.columns for summed in loops.summed):
        return 1
    return min(WARP, floor_power_of_two(2 * (loops.shape[-1] // lanes) - 1))


def _launch_flat(loops: Traversal, target: Target) -> Launch | None:
    """For one long row, and for rows that follow one another but would cut vectors short."""
    is_one_row = loops.size == loops.shape[-1]
    flat, gathered = (loops, ()) if is_one_row else loops.flattened()
    if gathered and (
        loops.shape[-1] % 4 == 0 or gathered[-1] >= len(loops.operands) - len(loops.outputs)
    ):
        return None
    lanes = min(_lanes(flat, target), 4) if gathered else _lanes(flat, target)
    unroll, operands = _unroll(flat, lanes), list(flat.pinned(lanes))
    for at in gathered:
        view: Any = loops.operands[at]
        operands[at] = view.pin(strides=[axis for axis, s in enumerate(view.strides) if s == 0])
    kernel = elementwise_flat(
        tuple(operands),
        loops.size,
        loops.shape if gathered else None,
        formula=loops.formula,
        gathered=gathered,
        lanes=lanes,
        unroll=unroll,
    )
    return Launch(kernel, ceil_div(loops.size, _THREADS * lanes * unroll), _THREADS)


def _launch_rows(loops: Traversal, outputs: Sequence[View], target: Target) -> Launch:
    *outer, rows, columns = loops.shape
    lanes = common_factor(_lanes(loops, target), columns)
    unroll = min(_unroll(loops, lanes), floor_power_of_two(lesser(typical(rows), _MOST_VECTORS)))
    bands, group = ceil_div(rows, _SUMMED_ROWS if loops.has_sums else unroll), _group(loops, lanes)
    grid = (*outer, bands, round_up(columns // lanes, group))
    kernel = elementwise_rows(
        (*loops.pinned(lanes)[: -len(outputs)], *(output.aligned(lanes) for output in outputs)),
        (rows, columns),
        grid,
        ceil_div(rows, bands * unroll) if loops.has_sums else None,
        formula=loops.formula,
        lanes=lanes,
        unroll=unroll,
        summed=loops.summed,
        group=group,
    )
    return Launch(kernel, ceil_div(math.prod(grid), _THREADS), _THREADS)


def _launch_turned(loops: Traversal, target: Target) -> Launch | None:
    *outer, rows, columns = loops.shape
    turned = loops.transposed
    if not turned:
        return None
    operands: list[Any] = list(loops.operands)
    shared = sum(operands[at].dtype.itemsize for at in turned)
    lanes, down = common_factor(min(_lanes(loops, target), 4), columns), common_factor(4, rows)
    sides = [
        n for n in (_TURNED_SIDE, _TURNED_SIDE // 2) if shared * n * (n + 4) <= target.local_bytes
    ]
    if not sides:
        return None
    # With narrow accesses or a long formula, a large tile would take too many registers.
    side = sides[0 if min(lanes, down) == 4 and _most_elements(loops) >= 16 else -1]
    pinned = list(loops.pinned(lanes))
    for at in turned:
        pinned[at] = operands[at].permute(*range(len(outer)), -1, -2).aligned(down)
    grid = (*outer, ceil_div(rows, side), ceil_div(columns, side))
    kernel = elementwise_turned(
        tuple(pinned),
        (rows, columns),
        grid,
        formula=loops.formula,
        turned=turned,
        side=side,
        lanes=lanes,
        down=down,
    )
    return Launch(kernel, math.prod(grid), _THREADS)


@kl.kernel
def elementwise_flat(
    operands: Sequence[Any],
    size: kl.Value,
    shape: Sequence[kl.Value],
    *,
    formula: Formula,
    gathered: tuple[int, ...],
    lanes: int,
    unroll: int,
) -> None:
    """The operands are one row, except those in `gathered`, which keep `shape`.

    The last block, if it is not full, goes an element at a time.
    """

    def load(span: kl.Span) -> dict[int, kl.Value]:
        coordinates = _coordinates(span, shape) if gathered else []
        return {
            at: operands[at].load(*coordinates) if at in gathered else read(operands[at], 0, span)
            for at in formula.inputs
        }

    threads, thread = kl.thread_count(), kl.thread_id()
    first = kl.task_id() * (threads * lanes * unroll)
    with kl.when(first + threads * lanes * unroll <= size):
        spans = [
            kl.Span(first + (step * threads + thread) * lanes, lanes) for step in range(unroll)
        ]
        for span, inputs in [(span, load(span)) for span in spans]:
            store_all(formula.evaluate(inputs), operands, 0, span)
    with kl.otherwise():
        for column in kl.loop(first + thread, size, threads):
            store_all(formula.evaluate(load(kl.Span(column, 1))), operands, 0, kl.Span(column, 1))


def _coordinates(span: kl.Span, shape: Sequence[kl.Value]) -> list[kl.Value]:
    """A vector for each axis. After the first lane they are counted up, to save dividing."""
    places = [kl.unravel(span.start, *shape)]
    for _ in range(span.lanes - 1):
        place, carry = list(places[-1]), kl.constant(True, kl.boolean)
        for axis in reversed(range(len(shape))):
            moved = place[axis] + carry.to(place[axis].dtype)
            carry = moved == shape[axis]
            place[axis] = kl.where(carry, 0, moved) if axis else moved
        places.append(place)
    return [kl.vector(axis) for axis in zip(*places, strict=True)]


@kl.kernel
def elementwise_rows(
    operands: Sequence[Any],
    shape: Sequence[kl.Value],
    grid: Sequence[kl.Value],
    rounds: kl.Value | None,
    *,
    formula: Formula,
    lanes: int,
    unroll: int,
    summed: tuple[Summed, ...],
    group: int,
) -> None:
    """A thread has one vector in each of several rows. They are `bands` apart, so that threads
    next to each other stay so in memory however short the rows are.

    Along a summed axis, an output has one element for each band, or for each group of threads.
    """
    (rows, columns), bands = shape, grid[-2]
    item = kl.task_id() * kl.thread_count() + kl.thread_id()
    *outer, band, slot = coordinates = kl.unravel(item, *grid)
    plane, span = at_outer(operands, outer), kl.Span(slot * lanes, lanes)
    inside = (coordinates[0] < grid[0]) & (span.start < columns)
    outputs = plane[-len(summed) :]
    totals = [kl.var(kl.zeros(formula.steps[result].dtype, lanes)) for result in formula.results]

    def store(number: int, row: kl.Value, value: kl.Value, mask: kl.Value) -> None:
        output = outputs[number]
        if not summed[number].columns:
            output.store(row, span, value.to(output.dtype), mask=mask)
            return
        value = _group_sum(kl.sum(value), group)
        output.store(row, slot // group, value.to(output.dtype), mask=mask & (slot % group == 0))

    for turn in [0] if rounds is None else kl.loop(rounds):
        own_rows = [band + (turn * unroll + step) * bands for step in range(unroll)]
        masks = [inside & (row < rows) for row in own_rows]
        loaded = [
            read_all(formula, plane, row, span, mask)
            for row, mask in zip(own_rows, masks, strict=True)
        ]
        for row, mask, inputs in zip(own_rows, masks, loaded, strict=True):
            for number, result in enumerate(formula.evaluate(inputs)):
                if any(summed[number]):
                    result = kl.where(mask, kl.splat(result, lanes), 0)
                if summed[number].rows:
                    totals[number].add(result)
                else:
                    store(number, row, result, mask)
    for number, total in enumerate(totals):
        if summed[number].rows:
            store(number, band, total.get(), inside)


def _group_sum(value: kl.Value, group: int) -> kl.Value:
    lane = kl.thread_id() % WARP
    while group := group // 2:
        value += kl.exchange(value, lane ^ group)
    return value


@kl.kernel
def elementwise_turned(
    operands: Sequence[Any],
    shape: Sequence[kl.Value],
    grid: Sequence[kl.Value],
    *,
    formula: Formula,
    turned: tuple[int, ...],
    side: int,
    lanes: int,
    down: int,
) -> None:
    """A block has a square tile. Inputs in `turned` come as (columns, rows), are read `down`
    elements at a time, and cross over in shared memory."""
    rows, columns = shape
    *outer, tile_row, tile_column = kl.unravel(kl.task_id(), *grid)
    plane, top, left = at_outer(operands, outer), tile_row * side, tile_column * side

    def vectors(width: int) -> list[tuple[kl.Value, kl.Value]]:
        """The line, and the place along it, of each of this thread's vectors in the tile."""
        line, slot = kl.divmod(kl.thread_id(), side // width)
        return [(line + i, slot * width) for i in range(0, side, kl.thread_count() * width // side)]

    def inside(row: kl.Value, column: kl.Value) -> kl.Value:
        return (top + row < rows) & (left + column < columns)

    crossing = [
        (
            at,
            row,
            column,
            read(plane[at], left + column, kl.Span(top + row, down), inside(row, column)),
        )
        for at in turned
        for column, row in vectors(down)
    ]
    straight = [
        {
            at: read(plane[at], top + row, kl.Span(left + column, lanes), inside(row, column))
            for at in formula.inputs
            if at not in turned
        }
        for row, column in vectors(lanes)
    ]
    # One word of padding puts the elements of a column in different banks.
    tiles = {
        at: kl.local(plane[at].dtype, side, side + ceil_div(4, plane[at].dtype.itemsize))
        for at in turned
    }
    for at, row, column, value in crossing:
        for lane in range(down):
            tiles[at].store(row + lane, column, value[lane])
    kl.barrier()
    for (row, column), inputs in zip(vectors(lanes), straight, strict=True):
        inputs |= {at: tile.load(row, column, lanes=lanes) for at, tile in tiles.items()}
        span = kl.Span(left + column, lanes)
        store_all(formula.evaluate(inputs), plane, top + row, span, inside(row, column))
