"""What the CPU kernels whose vectors run across channels share: tiles, tasks and filter rows.

Their arrays are (batch, [depth,] rows, columns, channels). A tile is some columns of one row.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from polykern import lang as kl
from polykern.lang.records import IntT
from polykern.ops.depthwise.cpu.loops import TapsInside
from polykern.ops.depthwise.cpu.packing import first_channel, narrow_dealt, undeal, widen_dealt
from polykern.ops.depthwise.stencils import Placement, Stencil, collapse
from polykern.ops.stages.fusion import Writer


class ChannelTile(NamedTuple):
    outer: tuple[Stencil, ...]
    """One step in depth, if there is that axis, and one row."""
    columns: Stencil
    """One step."""
    sizes: tuple[int, ...]
    """The steps in a tile, largest first. The smaller tiles finish a row."""
    width: int
    """Channels of x in a vector."""
    multiplier: int
    margins: tuple[int, int]
    """The source columns in the padding, before and after a row. Each kernel says how exactly."""

    parts: int
    """The registers that a vector fills."""
    dealt: bool = False
    """Whether one holds the even channels and one the odd, which suits bfloat16."""

    def widen(self, vector: kl.Value, real: kl.DType) -> kl.Value:
        return widen_dealt(vector) if self.dealt else vector.to(real)

    def narrow(self, vector: kl.Value, dtype: kl.DType) -> kl.Value:
        return narrow_dealt(vector) if self.dealt else vector.to(dtype)

    @property
    def lanes(self) -> int:
        return self.width * self.multiplier

    @property
    def part_lanes(self) -> int:
        return self.lanes // self.parts

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in (*self.outer, self.columns))

    @property
    def is_flat(self) -> bool:
        """Whether each row of results has its own row of the source."""
        return self.outer[-1].taps == self.outer[-1].stride == 1

    @property
    def fan_in(self) -> int:
        """The source's channels for each channel of x."""
        return self.multiplier if self.columns.transposed else 1

    @property
    def fan_out(self) -> int:
        return self.multiplier // self.fan_in


class Work(NamedTuple, Generic[IntT]):
    """A task takes some rows, counted through the batch, a strip of columns and some vectors."""

    rows_per_task: IntT
    steps_per_strip: IntT
    strips: IntT
    blocks: IntT
    vectors: IntT
    paddings: tuple[IntT, ...]
    """Before each outer axis."""
    columns: Placement[IntT]


class Row:
    """A row of the destination, and the rows of the filter that lie inside the source there."""

    def __init__(
        self, flat: kl.Value, source: kl.In, dest: kl.In, work: Work, tile: ChannelTile
    ) -> None:
        self.index = tuple(kl.unravel(flat, None, *dest.shape[1:-2]))
        each = zip(tile.outer, self.index[1:], work.paddings, source.shape[1:-2], strict=True)
        self.inside = [TapsInside(*axis) for axis in each]
        self.tile = tile

    def sheets(self) -> Iterator[tuple[kl.Index, tuple[kl.Value, ...]]]:
        """Each tap in depth, and the index of the source's rows under it."""
        if len(self.inside) == 1:
            yield 0, self.index[:1]
            return
        for tap, depth in self.inside[0]:
            yield tap, (self.index[0], depth)

    def filter_rows(self) -> Iterator[tuple[kl.Value, kl.Index, tuple[kl.Value, ...]]]:
        """The first tap of each, its tap in depth, and the index of the source's row under it."""
        rows, columns = self.tile.outer[-1], self.tile.columns
        for depth_tap, sheet in self.sheets():
            for row_tap, row in self.inside[-1]:
                yield (depth_tap * rows.taps + row_tap) * columns.taps, depth_tap, (*sheet, row)


class Results:
    """Where the totals of one row and vector go. Its arrays are (columns, channels)."""

    def __init__(self, dest: kl.Out, operand: kl.In | None, row: Row, channel: kl.Value) -> None:
        self.operand = operand[row.index].at(0, channel) if operand else None
        self.dest, self._tile = dest[row.index].at(0, channel), row.tile

    def store(
        self,
        totals: Sequence[kl.Value],
        writer: Writer,
        left: kl.Value,
        lane: kl.Index,
        doubtful: int,
    ) -> None:
        """Write a tile. So many columns at each of its ends may lie outside the row."""
        dest, operand = self.dest.at(left, lane), self.operand and self.operand.at(left, lane)
        for column, total in enumerate(totals):
            certain = doubtful <= column < len(totals) - doubtful
            inside = certain or kl.within(left + column, dest.shape[0])
            total = collapse(total, self._tile.fan_in)
            result = writer(
                total, operand.load(column, 0, lanes=total.lanes, mask=inside) if operand else None
            )
            dest.store(column, 0, self._tile.narrow(result, dest.dtype), mask=inside)


class Share:
    """This task's ranges of rows and vectors, and its strip's steps and first columns."""

    def __init__(self, dest: kl.In, work: Work, tile: ChannelTile) -> None:
        self._tile = tile
        self.chunk, block = kl.divmod(kl.task_id(), work.blocks)
        band, strip = kl.divmod(self.chunk, work.strips)
        self.rows = _part(band, work.rows_per_task, math.prod(dest.shape[:-2]))
        first, stop = _part(strip, work.steps_per_strip, work.columns.steps)
        self.steps = stop - first
        self.left = first * tile.columns.source_step + work.columns.source_start
        self.first_inside = kl.maximum(self.left, 0)
        self.dest_left = first * tile.columns.dest_step + work.columns.dest_start
        self.vectors: Sequence[kl.Value] = [
            kl.divmod(edge * work.vectors, work.blocks)[0] for edge in (block, block + 1)
        ]

    def store_sums(self, sums: kl.In, vector: kl.Value, partials: kl.Out) -> None:
        tile = self._tile
        feature = first_channel(vector, tile.lanes, partials.shape[2])
        for tap in kl.loop(tile.taps + 1):
            total = sums.load(tap, 0, lanes=tile.lanes)
            partials.store(self.chunk, tap, feature, undeal(total) if tile.dealt else total)


def _part(number: kl.Value, size: kl.Value, total: kl.Index) -> tuple[kl.Value, kl.Value]:
    return number * size, kl.minimum((number + 1) * size, total)
