"""Formulas on a CPU. A task is a run of tiles, and a tile is some rows by some columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, clamp, keeps_changing, round_up, typical
from polykern.core.targets import CACHE_LINE, Target
from polykern.core.views import View
from polykern.lang.formulas.graph import Formula
from polykern.ops.elementwise import gathered
from polykern.ops.elementwise.access import at_outer, read, read_all, store_all
from polykern.ops.elementwise.tiles import Tile, Tiles, each_tile
from polykern.ops.elementwise.traversal import Summed, Traversal
from polykern.runtime.plans import Launch

_LEAST_TASK_WORK, _MOST_TASK_WORK = 1 << 18, 1 << 21  # in bytes moved, or their equal in maths
_BYTES_PER_INSTRUCTION = 0.25
_SUMMED_TILE = 128, 1024
_TURNED_SIDE = 64
_LONG_ROW = 2048
_JOINED_ROWS, _WIDEST_JOINED = 32, 127
_LONG_FORMULA = 40  # instructions, past which more vectors at once only spill and slow the compiler
_LONG_CHAIN = 100
"""As a power is, whose instructions wait for one another unless vectors take turns."""


class Lanes(NamedTuple):
    bulk: int
    rest: int
    """For what is left of a row: one register, or one element."""


def launch(loops: Traversal, target: Target) -> Launch:
    lanes, columns = _lanes(loops, target), loops.shape[-1]
    if "masks" not in target.features and (columns == loops.size or columns >= _LONG_ROW):
        lanes = lanes._replace(rest=1)  # a partial vector would double the time to compile
    turned = loops.transposed
    staged_bytes = (
        sum(x.dtype.itemsize for at, x in enumerate(loops.operands) if x and at in turned)
        * _TURNED_SIDE**2
    )
    if turned and staged_bytes <= target.local_bytes:
        tiles, tasks = _tiles(loops, _TURNED_SIDE, _TURNED_SIDE)
        operands = tuple(
            x.pin(strides=[-2]) if isinstance(x, View) and at in turned else x
            for at, x in enumerate(loops.pinned())
        )
        kernel = elementwise_turned(
            operands, loops.shape[-2:], tiles, formula=loops.formula, lanes=lanes, turned=turned
        )
        return Launch(kernel, tasks)
    elements = _task_elements(loops)
    width = round_up(ceil_div(columns, ceil_div(columns, elements)), 64)
    tiles, tasks = _tiles(loops, ceil_div(elements, columns), width)
    if _has_short_rows(loops, lanes):
        operands = tuple(_pinned_for_short_rows(x) for x in loops.operands)
        kernel = elementwise_short_rows(
            operands,
            loops.shape[-2:],
            tiles,
            formula=loops.formula,
            lanes=lanes.rest,
            width=columns,
        )
    elif (repeated := _repeated_rows(loops, target)) and width >= columns:
        kernel = elementwise_joined_rows(
            loops.pinned(),
            loops.shape[-2:],
            tiles,
            formula=loops.formula,
            lanes=lanes,
            repeated=repeated,
        )
    elif _has_tiny_planes(loops) and (by_blocks := gathered.launch(loops, target)):
        return by_blocks
    else:
        if _has_many_narrow_rows(loops) and columns < lanes.bulk:
            lanes = lanes._replace(bulk=lanes.rest)  # or every vector would have a mask
        kernel = elementwise_rows(
            loops.pinned(), loops.shape[-2:], tiles, formula=loops.formula, lanes=lanes
        )
    return Launch(kernel, tasks)


def tiles_of_sums(loops: Traversal, target: Target) -> tuple[int, ...]:
    return _tiles(loops, *_summed_tile(loops, target))[0].counts[-2:]


def launch_sums(loops: Traversal, outputs: Sequence[View], target: Target) -> Launch:
    rows, columns = _summed_tile(loops, target)
    tiles, tasks = _tiles(loops, rows, columns)
    kernel = elementwise_sums(
        loops.pinned()[: -len(outputs)],
        tuple(outputs),
        loops.shape[-2:],
        tiles,
        formula=loops.formula,
        lanes=_lanes(loops, target),
        summed=loops.summed,
        most_columns=columns,
    )
    return Launch(kernel, tasks)


def _summed_tile(loops: Traversal, target: Target) -> tuple[int, int]:
    rows, columns = _SUMMED_TILE
    return rows, clamp(target.local_bytes // (16 * len(loops.outputs)) // 64 * 64, 64, columns)


def _lanes(loops: Traversal, target: Target) -> Lanes:
    """Four registers of the widest type hold one whole register of bytes beside float32."""
    dtypes = [*loops.streamed_dtypes, *loops.formula.dtypes_along(loops.moving)]
    register = min(map(target.lanes, dtypes))
    if any(view.strides[-1] not in (0, 1) for view in loops.views) and not loops.transposed:
        return Lanes(min(register, 8), 1)  # each lane is an access of its own
    cost, dearest = loops.formula.cost, loops.formula.dearest_step
    besides_a_chain = cost - dearest if dearest >= _LONG_CHAIN else cost
    registers = 4 if besides_a_chain < _LONG_FORMULA else 2 if cost < 200 else 1
    return Lanes(min(registers * register, 64), register)


def _task_elements(loops: Traversal) -> int:
    moved = sum(dtype.itemsize for dtype in loops.streamed_dtypes)
    work = moved + int(loops.formula.cost * _BYTES_PER_INSTRUCTION)
    return max(64, clamp(loops.size * work // 64, _LEAST_TASK_WORK, _MOST_TASK_WORK) // work)


def _tiles(loops: Traversal, rows: int, columns: int) -> tuple[Tiles, int]:
    """The tiling, and its number of tasks."""
    *outer, height, width = loops.shape
    counts = (*outer, ceil_div(height, rows), ceil_div(width, columns))
    per_task = max(1, _task_elements(loops) // (min(rows, height) * min(columns, width)))
    total = math.prod(counts)
    return Tiles(rows, columns, counts, total, per_task), ceil_div(total, per_task)


def _has_short_rows(loops: Traversal, lanes: Lanes) -> bool:
    """Whether rows are a few elements each, as pixels are, and follow one another in memory."""
    rows, columns = loops.shape[-2:]
    allowed = ((columns, 1), (0, 1), (1, 0), (0, 0))
    is_short = columns < min(lanes.rest, 8) and rows >= lanes.rest and columns * lanes.rest <= 128
    return is_short and all(view.strides[-2:] in allowed for view in loops.views)


def _has_many_narrow_rows(loops: Traversal) -> bool:
    rows, columns = loops.shape[-2:]
    is_narrow = not keeps_changing(columns) and columns <= _WIDEST_JOINED
    return is_narrow and typical(rows) >= 4 * _JOINED_ROWS


def _repeated_rows(loops: Traversal, target: Target) -> tuple[int, ...]:
    """The inputs that have one narrow row for all, as a bias has, if no other has gaps."""
    views = {at: x for at, x in enumerate(loops.operands) if isinstance(x, View)}
    repeated = tuple(at for at, view in views.items() if view.strides[-2:] == (0, 1))
    if not (repeated and _has_many_narrow_rows(loops)):
        return ()
    if any(x.strides[-2:] not in ((loops.shape[-1], 1), (0, 1), (0, 0)) for x in views.values()):
        return ()
    staged_bytes = sum(views[at].dtype.itemsize for at in repeated) * _JOINED_ROWS * _WIDEST_JOINED
    return repeated if staged_bytes <= target.local_bytes else ()


def _has_tiny_planes(loops: Traversal) -> bool:
    """Whether moving to the next row or plane would cost more than its elements do."""
    is_strided = any(view.strides[-1] not in (0, 1) for view in loops.views)
    return loops.shape[-1] < (32 if is_strided else 6) and loops.size > 4096


def _pinned_for_short_rows(operand: Any) -> Any:
    return operand.pin(strides=[-2, -1]) if isinstance(operand, View) else operand


def _spans(start: kl.Index, stop: kl.Value, lanes: Lanes) -> Iterator[kl.Span]:
    # With a remainder in place of the mask, LLVM works this out again for every vector.
    rest = start + (stop - start & -lanes.bulk)
    for column in kl.loop(start, rest, lanes.bulk):
        yield kl.Span(column, lanes.bulk)
    for column in kl.loop(rest, stop, lanes.rest):
        yield kl.Span(column, lanes.rest, stop - column if lanes.rest > 1 else None)


@kl.kernel
def elementwise_rows(
    operands: Sequence[Any],
    shape: Sequence[kl.Value],
    tiles: Tiles,
    *,
    formula: Formula,
    lanes: Lanes,
) -> None:
    for tile in each_tile(shape, tiles):
        plane = at_outer(operands, tile.outer)
        for row in kl.loop(tile.top, tile.bottom):
            for span in _spans(tile.left, tile.right, lanes):
                store_all(formula.evaluate(read_all(formula, plane, row, span)), plane, row, span)


@kl.kernel
def elementwise_short_rows(
    operands: Sequence[Any],
    shape: Sequence[kl.Value],
    tiles: Tiles,
    *,
    formula: Formula,
    lanes: int,
    width: int,
) -> None:
    """A vector holds `lanes` whole rows."""

    def read_rows(operand: Any, row: kl.Value) -> kl.Value:
        if isinstance(operand, kl.Value) or operand.strides == (0, 0):
            return read(operand, row, kl.Span(0, 1))
        array: kl.Array = operand
        if array.strides == (0, 1):
            return array.load(0, 0, lanes=width).pick([*range(width)] * lanes)
        if array.strides == (1, 0):
            column = array.permute(1, 0).load(0, row, lanes=lanes)
            return column.pick([lane // width for lane in range(lanes * width)])
        return array.load(row, 0, lanes=lanes * width)

    for tile in each_tile(shape, tiles):
        plane = at_outer(operands, tile.outer)
        rest = tile.bottom - (tile.bottom - tile.top) % lanes
        for row in kl.loop(tile.top, rest, lanes):
            results = formula.evaluate({at: read_rows(plane[at], row) for at in formula.inputs})
            store_all(results, plane, row, kl.Span(0, lanes * width))
        for row in kl.loop(rest, tile.bottom):
            for column in kl.loop(width):
                span = kl.Span(column, 1)
                store_all(formula.evaluate(read_all(formula, plane, row, span)), plane, row, span)


@kl.kernel
def elementwise_joined_rows(
    operands: Sequence[Any],
    shape: Sequence[kl.Value],
    tiles: Tiles,
    *,
    formula: Formula,
    lanes: Lanes,
    repeated: tuple[int, ...],
) -> None:
    """Several rows go as one, beside copies of the `repeated` inputs that are as long."""
    copies = {at: kl.local(operands[at].dtype, 1, _JOINED_ROWS * _WIDEST_JOINED) for at in repeated}
    for tile in each_tile(shape, tiles):
        plane, columns = at_outer(operands, tile.outer), shape[1]
        for at, copy in copies.items():
            for span in kl.spans(columns, lanes.rest):
                values = plane[at].load(0, span)
                for row in kl.loop(_JOINED_ROWS):
                    copy.at(0, row * columns).store(0, span, values)
        for row in kl.loop(tile.top, tile.bottom, _JOINED_ROWS):
            joined = [
                copies[at] if at in copies else x.at(row) if isinstance(x, kl.Array) else x
                for at, x in enumerate(plane)
            ]
            for span in _spans(0, kl.minimum(tile.bottom - row, _JOINED_ROWS) * columns, lanes):
                store_all(formula.evaluate(read_all(formula, joined, 0, span)), joined, 0, span)


@kl.kernel
def elementwise_turned(
    operands: Sequence[Any],
    shape: Sequence[kl.Value],
    tiles: Tiles,
    *,
    formula: Formula,
    lanes: Lanes,
    turned: tuple[int, ...],
) -> None:
    """Transposed inputs are first copied, a tile at a time, to lie as the outputs do."""
    copies = {at: kl.local(operands[at].dtype, _TURNED_SIDE, _TURNED_SIDE) for at in turned}
    for tile in each_tile(shape, tiles):
        plane, in_memory = at_outer(operands, tile.outer), at_outer(operands, tile.outer)
        height, width = tile.bottom - tile.top, tile.right - tile.left
        for at, copy in copies.items():
            _transpose(plane[at].at(tile.top, tile.left), copy, height, width)
            plane[at] = copy.at(-tile.top, -tile.left)
        for row in kl.loop(tile.top, tile.bottom):
            for at, array in enumerate(in_memory):
                if isinstance(array, kl.Array):
                    _prefetch_line(array.at(tile.top, tile.right), row - tile.top, at in turned)
            for span in _spans(tile.left, tile.right, lanes):
                store_all(formula.evaluate(read_all(formula, plane, row, span)), plane, row, span)


def _prefetch_line(next_tile: kl.Array, line: kl.Value, turned: bool) -> None:
    """A tile's lines are too short for the hardware to follow."""
    for along in range(0, _TURNED_SIDE, CACHE_LINE // next_tile.dtype.itemsize):
        next_tile.prefetch(*((along, line) if turned else (line, along)))


def _transpose(source: kl.Array, copy: kl.Array, height: kl.Value, width: kl.Value) -> None:
    """In squares of 16-byte vectors, which every CPU can interleave in one instruction."""
    side = min(8, 16 // source.dtype.itemsize)
    columns = source.permute(1, 0)
    whole_height, whole_width = height - height % side, width - width % side
    for column in kl.loop(0, whole_width, side):
        for row in kl.loop(0, whole_height, side):
            lines = [columns.load(column + i, row, lanes=side) for i in range(side)]
            for _ in range(side.bit_length() - 1):
                pairs = [kl.interleave(lines[i :: side // 2]) for i in range(side // 2)]
                lines = [half for pair in pairs for half in (pair[:side], pair[side:])]
            for i, line in enumerate(lines):
                copy.store(row + i, column, line)
    with kl.when((whole_height < height) | (whole_width < width)):
        for column in kl.loop(width):
            for row in kl.loop(kl.where(column < whole_width, whole_height, 0), height):
                copy.store(row, column, source.load(row, column))


@kl.kernel
def elementwise_sums(
    inputs: Sequence[Any],
    outputs: Sequence[kl.Out],
    shape: Sequence[kl.Value],
    tiles: Tiles,
    *,
    formula: Formula,
    lanes: Lanes,
    summed: tuple[Summed, ...],
    most_columns: int,
) -> None:
    """Along a summed axis, an output has one element for each tile."""
    dtypes = [formula.steps[result].dtype for result in formula.results]
    for tile in each_tile(shape, tiles):
        plane = at_outer(inputs, tile.outer)
        sinks = [
            _SINKS[axes](output, dtype, tile, lanes.rest, most_columns)
            for output, dtype, axes in zip(
                at_outer(outputs, tile.outer), dtypes, summed, strict=True
            )
        ]
        for row in kl.loop(tile.top, tile.bottom):
            for span in _spans(tile.left, tile.right, lanes):
                results = formula.evaluate(read_all(formula, plane, row, span))
                for sink, result in zip(sinks, results, strict=True):
                    sink.take(row, span, kl.splat(result, span.lanes))
            for sink in sinks:
                sink.end_row(row)
        for sink in sinks:
            sink.end_tile()


class _Elements:
    """Takes one output's results for a tile, and stores each. Subclasses sum them instead."""

    def __init__(
        self, output: kl.Out, dtype: kl.DType, tile: Tile, lanes: int, columns: int
    ) -> None:
        self.output, self.dtype, self.tile, self.lanes, self.columns = (
            output,
            dtype,
            tile,
            lanes,
            columns,
        )
        self.begin_tile()

    def begin_tile(self) -> None: ...

    def take(self, row: kl.Value, span: kl.Span, result: kl.Value) -> None:
        self.output.store(row, span, result.to(self.output.dtype))

    def end_row(self, row: kl.Value) -> None: ...

    def end_tile(self) -> None: ...


class _ColumnSums(_Elements):
    def begin_tile(self) -> None:
        self.sums = kl.local(self.dtype, 1, self.columns).at(0, -self.tile.left)
        for column in kl.loop(self.tile.left, self.tile.right, self.lanes):
            self.sums.store(0, column, kl.zeros(self.dtype, self.lanes))

    def take(self, row: kl.Value, span: kl.Span, result: kl.Value) -> None:
        self.sums.store(0, span.start, self.sums.load(0, span.start, lanes=span.lanes) + result)

    def end_tile(self) -> None:
        for span in kl.spans(self.tile.right, self.lanes, self.tile.left):
            super().take(self.tile.place[0], span, self.sums.load(0, span))


class _RowSums(_Elements):
    def begin_tile(self) -> None:
        self.row_sum = kl.var(kl.zeros(self.dtype, self.lanes))

    def take(self, row: kl.Value, span: kl.Span, result: kl.Value) -> None:
        result = kl.where(span.mask, result, 0)
        while result.lanes > self.lanes:
            result = result[: result.lanes // 2] + result[result.lanes // 2 :]
        self.row_sum.add(result)

    def end_row(self, row: kl.Value) -> None:
        self.store(row, self.row_sum.get())
        self.row_sum.set(0)

    def store(self, row: kl.Value, sums: kl.Value) -> None:
        self.output.store(row, self.tile.place[1], kl.sum(sums).to(self.output.dtype))


class _TileSum(_RowSums):
    def begin_tile(self) -> None:
        super().begin_tile()
        self.total = kl.var(kl.zeros(self.dtype, self.lanes))

    def end_row(self, row: kl.Value) -> None:
        self.total.add(self.row_sum.get())
        self.row_sum.set(0)

    def end_tile(self) -> None:
        self.store(self.tile.place[0], self.total.get())


_SINKS = {
    Summed(False, False): _Elements,
    Summed(True, False): _ColumnSums,
    Summed(False, True): _RowSums,
    Summed(True, True): _TileSum,
}
