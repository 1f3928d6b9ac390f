"""dw = dy.T @ x, summed over very many pixels.

`mma` wants two pixels of one channel in a register, and again takes pixels and channels in any
order. So a thread loads adjacent channels of four pixels, puts them through their stage with
constants that never change, and pairs them up:

    thread 4 g + t has pixels t, t + 4, t + 8 and t + 12 of every 16, and the g-th vector of 8

Of x and dy, the one with more channels is `wide`, and each of its vectors is read by one warp.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.dense.gpu.feeds import Feed, Pattern, Place, following
from polykern.ops.dense.gpu.operands import Known, Staged

PIXELS = 16


class Side(NamedTuple):
    """A warp's share of one array's channels: so many vectors for each of eight threads."""

    vectors: int
    lanes: int

    @property
    def channels(self) -> int:
        return 8 * self.vectors * self.lanes


class Tile(NamedTuple):
    """What a kernel is compiled for."""

    dtype: kl.DType
    wide: Side
    thin: Side
    across: int
    """How many of a block's warps stand side by side, along the wide channels."""
    unroll: int
    ahead: int = 1
    """The turns that are on their way."""


class Grid(NamedTuple):
    pixels: Any
    turns_per_image: Any
    turns: Any
    chunks: Any
    thin_blocks: Any
    wide_blocks: Any


class _Reader:
    """One thread's vectors of one of the two arrays."""

    def __init__(
        self, staged: Staged, side: Side, first: kl.Value, end: kl.Value, tile: Tile
    ) -> None:
        self.staged, self.lanes = staged, side.lanes
        self.channel = first + kl.thread_id() % WARP // 4 * side.lanes
        offsets = range(0, side.channels, 8 * side.lanes)
        pattern = Pattern(offsets, range(0, PIXELS * tile.unroll, 4), side.lanes)
        self.feed = Feed(staged, pattern, end, tile.ahead, shared=side is tile.thin)
        starts = [self.channel + offset for offset in offsets]
        self.spans = [(kl.Span(start, side.lanes), start < end) for start in starts]
        self.constants = [staged.constants(*each) for each in self.spans]

    def prepared(self, image: kl.Value) -> list[Known]:
        pairs = zip(self.constants, self.spans, strict=True)
        return [self.staged.prepared(constants, image, *span) for constants, span in pairs]

    def pairs(
        self, known: list[Known], loaded: list[list[Known]], inside: list[kl.Value], dtype: kl.DType
    ) -> list[kl.Value]:
        """For each of the thread's channels, its four pixels as two words."""
        channels = []
        for own, rows in zip(known, loaded, strict=True):
            words = [
                self.staged.words(own, row, dtype, self.lanes, mask)
                for row, mask in zip(rows, inside, strict=True)
            ]
            for word in range(self.lanes // 2):
                halves = [
                    kl.concat(
                        [words[row][word].bitcast(kl.u16), words[row + 1][word].bitcast(kl.u16)]
                    )
                    for row in (0, 2)
                ]
                channels += [
                    kl.vector([each.pick([at, at + 2]).bitcast(kl.u32) for each in halves])
                    for at in (0, 1)
                ]
        return channels


@kl.kernel
def dense_weights_simt(
    wide: Staged, thin: Staged, partials: kl.Out, grid: Grid, *, tile: Tile
) -> None:
    """`partials` is (chunks, thin channels, wide channels)."""
    keep_resident(1)
    fetch_whole_lines()
    down, (_, thin_end, wide_end) = kl.thread_count() // WARP // tile.across, partials.shape
    chunk, thin_block, wide_block = kl.unravel(kl.task_id(), *grid[3:])
    warp_row, warp_column, g, t = kl.unravel(kl.thread_id(), down, tile.across, 8, 4)
    wide_first = (wide_block * tile.across + warp_column) * tile.wide.channels
    thin_first = thin_block * tile.thin.channels
    readers = (
        _Reader(wide, tile.wide, wide_first, wide_end, tile),
        _Reader(thin, tile.thin, thin_first, thin_end, tile),
    )
    zeros, lanes = kl.zeros(kl.f32, 4), tile.wide.lanes
    sums = [[kl.var(zeros) for _ in range(lanes // 2)] for _ in range(tile.thin.channels // 8)]

    stride, height = grid.chunks * down, PIXELS * tile.unroll
    start, end = chunk * down + warp_row, kl.where(wide_first < wide_end, grid.turns, 0)

    def locate(turn: kl.Value) -> Place:
        image, own = (0 * turn, turn)
        if grid.turns_per_image is not None:
            image, own = kl.divmod(turn, grid.turns_per_image)
        return Place(image, own * height + t, kl.where(turn < end, grid.pixels, 0))

    def fetch(slot: kl.Index, turn: kl.Value) -> None:
        for reader in readers:
            reader.feed.fetch(slot, locate(turn), reader.channel)
        kl.commit_copies()

    for slot in kl.loop(tile.ahead):
        fetch(slot, start + slot * stride)
    cursor = kl.var(0)
    for turn in kl.loop(start, end, stride):
        here, present = locate(turn), following(cursor, tile.ahead)
        known = [reader.prepared(here.image) for reader in readers]
        kl.wait_for_copies(tile.ahead - 1)
        loaded = [reader.feed.take(present) for reader in readers]
        fetch(present, turn + tile.ahead * stride)
        for top in range(0, 4 * tile.unroll, 4):
            inside = [4 * row < here.end - here.pixel for row in range(top, top + 4)]
            rows, columns = (
                reader.pairs(own, [each[top : top + 4] for each in raw], inside, tile.dtype)
                for reader, own, raw in zip(readers, known, loaded, strict=True)
            )
            for column, of_column in zip(columns, sums, strict=True):
                for upper, lower, total in zip(rows[::2], rows[1::2], of_column, strict=True):
                    left = kl.interleave([upper, lower]).bitcast(tile.dtype)
                    total.set(kl.mma(left, column.bitcast(tile.dtype), total.get()))

    kl.wait_for_copies()

    # A warp's sums for thin channel (vector, 2 t + e, lane), as vectors of adjacent wide channels.
    found = [kl.concat([x.get().pick([e, e + 2]) for x in each]) for each in sums for e in (0, 1)]
    for number, value in summed_down(found, warp_row, warp_column, tile.across):
        vector, lane = divmod(number // 2, tile.thin.lanes)
        row = thin_first + (8 * vector + 2 * t + number % 2) * tile.thin.lanes + lane
        column = wide_first + g * lanes
        partials.store(chunk, row, column, value, mask=(row < thin_end) & (column < wide_end))


def summed_down(
    values: Sequence[kl.Value], warp_row: kl.Value, warp_column: kl.Value, across: int
) -> Iterator[tuple[int, kl.Value]]:
    """Add up each thread's values over the warps above one another. The last of those gets them."""
    down, lanes = kl.thread_count() // WARP // across, values[0].lanes
    if down == 1:
        yield from enumerate(values)
        return
    table = kl.local(kl.f32, across, len(values), WARP, lanes, aligned=lanes)
    own = table.at(warp_column, 0, kl.thread_id() % WARP, 0)
    for turn in kl.loop(down - 1):  # each warp adds to what the one before it left
        with kl.when(warp_row == turn):
            for at, value in enumerate(values):
                own.store(0, at, 0, 0, own.load(0, at, 0, 0, lanes=lanes, mask=turn > 0) + value)
        kl.barrier()
    with kl.when(warp_row == down - 1):
        for at, value in enumerate(values):
            yield at, own.load(0, at, 0, 0, lanes=lanes) + value
