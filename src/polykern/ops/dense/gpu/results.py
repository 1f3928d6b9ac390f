"""What the product kernels share: which pixels each warp takes, and what becomes of its totals.

A warp's columns come in strips of 32, of which thread 4 g + t has the eight from 8 t.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP
from polykern.ops.dense.gpu.feeds import Place
from polykern.ops.dense.gpu.operands import LANES, Known, Staged
from polykern.ops.stages.blocks import channel_totals
from polykern.ops.stages.finishing import store_partial
from polykern.ops.stages.fusion import load_parameter
from polykern.ops.stages.stage import Total
from polykern.ops.stages.totals import Accumulator, Partial, Running, merge

STEP = 4 * LANES
"""The channels that a warp takes at once, of x or of y."""


class Grid(NamedTuple):
    """Warps take runs of tiles in turn. A run lies in one image, and may have sums of its own."""

    pixels: Any
    run: Any
    runs_per_image: Any
    runs: Any
    row_blocks: Any
    column_blocks: Any


class Walk:
    """One warp's tiles. At any time the blocks are near each other in memory, which is faster."""

    def __init__(
        self, grid: Grid, rows: int, by_image: bool, across: int = 1, together: int = 1
    ) -> None:
        """So many warps stand side by side, and so many take the same number of turns."""
        self._grid, self.rows, self.by_image = grid, rows, by_image
        self.across, self.down = across, kl.thread_count() // WARP // across
        self.share, self.column_block = kl.divmod(kl.task_id(), grid.column_blocks)
        place = kl.unravel(kl.thread_id(), self.down, across, 8, 4)
        self.warp_row, self.warp_column, self.g, self.t = place
        self.run = grid.run if by_image else 1
        group, member = kl.divmod(self.warp_row, together)
        self._start = (group * grid.row_blocks + self.share) * together + member
        self._stride = grid.row_blocks * self.down
        last = kl.divmod(grid.runs + (together - 1), together)[0] * together
        self.count = kl.divmod(last + (self._stride - 1) - self._start, self._stride)[0] * self.run

    def locate(self, count: kl.Index) -> Place:
        """In the tile that this warp takes after so many."""
        turn, within = kl.divmod(count, self.run)
        image, number = 0 * turn, self._start + turn * self._stride
        end = kl.where(number < self._grid.runs, self._grid.pixels, 0)
        if self._grid.runs_per_image is not None:
            number = kl.minimum(number, self._grid.runs - 1)
            image, number = kl.divmod(number, self._grid.runs_per_image)
        return Place(image, (number * self.run + within) * self.rows + self.g, end)

    def inside(self, here: Place) -> list[kl.Value]:
        """Whether each of the thread's rows exists."""
        return [row < here.end - here.pixel for row in range(0, self.rows, 8)]


class Results:
    """Puts a warp's totals through their stage, and stores and sums them. Needs a barrier first."""

    def __init__(
        self,
        after: Staged,
        stored: Sequence[kl.Out],
        partials: Sequence[kl.Out],
        totals: Sequence[Total],
        walk: Walk,
        strips: int,
        features: kl.Index,
    ) -> None:
        self._after, self._stored, self._partials, self._totals = after, stored, partials, totals
        self._walk, self._features, width = walk, features, walk.across * STEP
        self._left, self.offsets = left_column(walk, strips), range(0, strips * width, width)
        self._own = own_column(walk)
        self._constants = after.tabulate(self._left, strips * width, features)
        self._sums = _Sums(totals, strips)

    def span(self, strip: int) -> kl.Span:
        return kl.Span(self._left + self._own + self.offsets[strip], LANES)

    def evaluate(
        self, here: Place, strip: int, ys: Sequence[kl.Value], operands: Sequence[Known]
    ) -> list[list[kl.Value]]:
        """The results of the stage, for each row."""
        span, constants = self.span(strip), self._constants(self._own + self.offsets[strip])
        known = self._after.prepared(constants, here.image, span, span.start < self._features)
        pairs = zip(operands, ys, strict=True)
        return [self._after.program.body.evaluate(known | loaded | {0: y}) for loaded, y in pairs]

    def store(self, here: Place, strip: int, results: Sequence[Sequence[kl.Value]]) -> None:
        column, accumulator = self.span(strip).start, self._sums.accumulator()
        for row, (inside, found) in enumerate(zip(self._walk.inside(here), results, strict=True)):
            exists = inside & (column < self._features)
            for output, result in zip(self._stored, found, strict=False):
                first, rounded = output.at(here.image, here.pixel, column), result.to(output.dtype)
                first.store(0, 8 * row, kl.Span(0, LANES), rounded, mask=exists)
            if summands := found[len(self._stored) :][: len(self._totals)]:
                with kl.when(exists):
                    accumulator.add(summands, may_be_first=row == 0)
        self._sums.end_tile(strip, accumulator)

    def end_tile(self, here: Place, count: kl.Value) -> None:
        walk, features = self._walk, self._features
        if walk.by_image:
            with kl.when(kl.divmod(count + 1, walk.run)[1] == 0):
                chunk = kl.divmod(here.pixel, walk.run * walk.rows)[0]
                for strip in range(len(self.offsets)):
                    partial, column = self._sums.take(strip), self.span(strip).start + walk.g
                    with kl.when((column < features) & (here.end > 0)):
                        place = here.image * features + column
                        store_partial(self._partials, chunk, place, partial)

    def end(self) -> None:
        walk, totals = self._walk, self._totals
        for strip, offset in enumerate(self.offsets if totals and not walk.by_image else ()):
            sharing = walk.warp_row, walk.down, self._own + walk.g, walk.across * STEP
            for at, merged in channel_totals(totals, self._sums.take(strip), *sharing):
                with kl.when((column := self._left + offset + at) < self._features):
                    store_partial(self._partials, walk.share, column, merged)


def left_column(walk: Walk, strips: int) -> kl.Value:
    """The block's first."""
    return walk.column_block * (strips * walk.across * STEP)


def own_column(walk: Walk) -> kl.Value:
    """The thread's first, counted from the block's."""
    return walk.warp_column * STEP + walk.t * LANES


def rows_of(sums: kl.Value, strip: int) -> list[kl.Value]:
    """For both of a thread's rows, its eight columns of a strip."""
    return [
        sums.pick([16 * strip + 4 * (lane // 2) + 2 * row + lane % 2 for lane in range(LANES)])
        for row in range(2)
    ]


class Biases:
    """What the totals start from, laid out as a thread holds them. Needs a barrier first."""

    def __init__(self, bias: kl.In | None, left: kl.Index, columns: int, dtype: kl.DType) -> None:
        self._table = bias and kl.local(kl.f32, columns // STEP, 4, 4, 4, aligned=4)
        if bias and self._table:
            for at in kl.loop(kl.thread_id(), columns, kl.thread_count()):
                value = load_parameter(bias, dtype, left + at, mask=left + at < bias.shape[0])
                strip, t, block, lane = kl.unravel(at, None, 4, 4, 2)
                for row in range(2):
                    self._table.store(strip, block, t, 2 * row + lane, value)

    def totals(self, first: kl.Index, strips: int, walk: Walk) -> kl.Value:
        if self._table is None:
            return kl.zeros(kl.f32, 16 * strips)
        own = self._table.at(first, 0, walk.t, 0)
        return kl.concat([own.load(*divmod(at, 4), 0, 0, lanes=4) for at in range(4 * strips)])


class _Sums:
    """The totals of a warp's columns. With one strip a thread has room for all its eight."""

    def __init__(self, totals: Sequence[Total], strips: int) -> None:
        self._totals = totals
        self._kept = Accumulator(totals, LANES) if strips == 1 else None
        self._running = [Running(totals) for _ in range(strips)]

    def accumulator(self) -> Accumulator:
        return self._kept or Accumulator(self._totals, LANES)

    def end_tile(self, strip: int, accumulator: Accumulator) -> None:
        if self._kept:
            accumulator.recentre()
        else:
            self._running[strip].merge(_over_rows(self._totals, accumulator.get()))

    def take(self, strip: int) -> Partial:
        """Thread 4 g + t gets column 8 t + g, and the totals start again."""
        source = self._kept or self._running[strip]
        partial = source.get()
        source.clear()
        return _over_rows(self._totals, partial) if self._kept else partial


def _over_rows(totals: Sequence[Total], partial: Partial) -> Partial:
    """Merge the eight threads that share columns, so that thread 4 g + t has column 8 t + g."""
    lane = kl.thread_id() % WARP
    for half in (4, 2, 1):
        is_upper = lane & 4 * half != 0
        halves = [(x[:half], x[half:]) if x.lanes > 1 else (x, x) for x in partial]
        sent = [kl.exchange(kl.where(is_upper, *each), lane ^ 4 * half) for each in halves]
        partial = merge(totals, [kl.where(is_upper, *each[::-1]) for each in halves], sent)
    return partial
