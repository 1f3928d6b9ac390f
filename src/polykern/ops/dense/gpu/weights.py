"""dw = dy.T @ x, summed over very many pixels.

`mma` wants two pixels of one channel in a register, and again takes pixels and channels in any
order. So a thread loads adjacent channels of four pixels, puts them through their stage with
constants that never change, and pairs them up:

    thread 4 g + t has pixels t, t + 4, t + 8 and t + 12 of every 16, and the g-th vector of 8

Of x and dy, the one with more channels is `wide`, and each of its vectors is read by one warp.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP
from polykern.lang.scheduling import Lookahead, fetch_whole_lines, keep_resident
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
    prefetch: int


class Grid(NamedTuple):
    pixels: Any
    turns_per_image: Any
    turns: Any
    chunks: Any
    thin_blocks: Any
    wide_blocks: Any


class _Reader:
    """One thread's vectors of one of the two arrays."""

    def __init__(self, staged: Staged, side: Side, first: kl.Value, end: kl.Value) -> None:
        self.staged, self.lanes, g = staged, side.lanes, kl.thread_id() % WARP // 4
        starts = [first + (8 * vector + g) * side.lanes for vector in range(side.vectors)]
        self.spans = [(kl.Span(start, side.lanes), start < end) for start in starts]
        self.constants = [staged.constants(*each) for each in self.spans]

    def load(self, image: kl.Value, pixels: list[tuple[kl.Value, kl.Value]]) -> list[list[Known]]:
        return [
            [self.staged.load(image, pixel, span, exists & inside) for pixel, inside in pixels]
            for span, exists in self.spans
        ]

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
    if tile.prefetch & 2:
        fetch_whole_lines()
    down, (_, thin_end, wide_end) = kl.thread_count() // WARP // tile.across, partials.shape
    chunk, thin_block, wide_block = kl.unravel(kl.task_id(), *grid[3:])
    warp_row, warp_column, g, t = kl.unravel(kl.thread_id(), down, tile.across, 8, 4)
    wide_first = (wide_block * tile.across + warp_column) * tile.wide.channels
    thin_first = thin_block * tile.thin.channels
    readers = (
        _Reader(wide, tile.wide, wide_first, wide_end),
        _Reader(thin, tile.thin, thin_first, thin_end),
    )
    zeros, lanes = kl.zeros(kl.f32, 4), tile.wide.lanes
    sums = [[kl.var(zeros) for _ in range(lanes // 2)] for _ in range(tile.thin.channels // 8)]

    stride, height = grid.chunks * down, PIXELS * tile.unroll
    start, end = chunk * down + warp_row, kl.where(wide_first < wide_end, grid.turns, 0)

    def locate(turn: kl.Value) -> tuple[kl.Value, list[list[tuple[kl.Value, kl.Value]]]]:
        """The image, and for each `mma` this thread's pixels with their masks."""
        image, own = kl.divmod(turn, grid.turns_per_image)
        limit = kl.where(turn < end, grid.pixels, 0)
        tops = [own * height + t + top for top in range(0, height, PIXELS)]
        return image, [[(top + row, top + row < limit) for row in (0, 4, 8, 12)] for top in tops]

    def load(turn: kl.Value) -> list[Any]:
        image, steps = locate(turn)
        return [[reader.load(image, pixels) for reader in readers] for pixels in steps]

    coming = Lookahead(load(start))
    for turn in kl.loop(start, end, stride):
        image, steps = locate(turn)
        known = [reader.prepared(image) for reader in readers]
        loaded, masks = coming.swap(load(turn + stride)), [[m for _, m in step] for step in steps]
        if tile.prefetch & 1:
            later, own = kl.divmod(
                kl.minimum(turn + 3 * stride, grid.turns - 1), grid.turns_per_image
            )
            row = kl.minimum(own * height + (4 * g + t) % height, grid.pixels - 1)
            wide.prefetch(later, row, wide_first)
            thin.prefetch(later, row, kl.minimum(thin_first + warp_column * 32, thin_end - 1))
        for both, inside in zip(loaded, masks, strict=True):
            rows, columns = (
                reader.pairs(own, raw, inside, tile.dtype)
                for reader, own, raw in zip(readers, known, both, strict=True)
            )
            for column, of_column in zip(columns, sums, strict=True):
                for upper, lower, total in zip(rows[::2], rows[1::2], of_column, strict=True):
                    left = kl.interleave([upper, lower]).bitcast(tile.dtype)
                    total.set(kl.mma(left, column.bitcast(tile.dtype), total.get()))

    # A warp's sums for thin channel (vector, 2 t + e, lane), as vectors of adjacent wide channels.
    found = [
        (number, e, kl.concat([total.get().pick([e, e + 2]) for total in of_column]))
        for number, of_column in enumerate(sums)
        for e in (0, 1)
    ]
    shared = kl.local(kl.f32, tile.across, len(found), WARP, lanes, aligned=lanes)[warp_column]
    for turn in kl.loop(down - 1):  # each warp adds to what the one before it left
        with kl.when(warp_row == turn):
            for at, (*_, value) in enumerate(found):
                so_far = shared.load(at, 4 * g + t, 0, lanes=lanes, mask=turn > 0)
                shared.store(at, 4 * g + t, 0, so_far + value)
        kl.barrier()
    column = wide_first + g * lanes
    with kl.when((warp_row == down - 1) & (column < wide_end)):
        for at, (number, e, value) in enumerate(found):
            vector, lane = divmod(number, tile.thin.lanes)
            row = thin_first + (8 * vector + 2 * t + e) * tile.thin.lanes + lane
            value += shared.load(at, 4 * g + t, 0, lanes=lanes) if down > 1 else 0
            partials.store(chunk, row, column, value, mask=row < thin_end)
