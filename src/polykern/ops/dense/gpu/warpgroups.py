"""The product of `products.py` on Hopper's wgmma, for layers with many channels or columns.

Again a block keeps its columns of the weight in shared memory, and x goes from each thread's queue
through its stage into registers. wgmma reads the weight where it lies, once for four warps. The
warpgroups share no barrier, so one multiplies while another runs the stage on its totals.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.targets import WARP, WARPGROUP
from polykern.core.views import View
from polykern.lang.matrices import transposed
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.dense.gpu.feeds import Feed, Pattern, Place, following, onward
from polykern.ops.dense.gpu.operands import LANES, Known, Staged
from polykern.ops.dense.gpu.results import STEP, Biases, Grid, Results, Walk, left_column, rows_of
from polykern.ops.stages.stage import Total

ROWS = 16
"""For each warp."""
TOGETHER = WARPGROUP // WARP
_OWN_ROWS = 0, 8
_LOADED_BYTES = 192  # of the weight, by a thread at once
_SECTOR = 32


class Tile(NamedTuple):
    """What a kernel is compiled for."""

    dtype: kl.DType
    steps: int
    """Of STEP channels of x, in one turn."""
    turns: int
    strips: int
    """Of STEP columns."""
    sums_by_image: bool
    ahead: int = 1
    """The turns of x that are on their way."""
    early: int = 1
    """The strips of the last stage's arrays that are on their way."""

    @property
    def columns(self) -> int:
        return self.strips * STEP

    @property
    def depth(self) -> int:
        return self.turns * self.steps * STEP


class Weight(NamedTuple):
    """One of the two, whichever has the weight's adjacent elements along its last axis."""

    by_feature: Any
    by_channel: Any

    @classmethod
    def of(cls, matrix: View) -> Weight:
        """From (features, channels)."""
        if matrix.is_dense(0):
            return cls(None, matrix.permute(1, 0).aligned(LANES))
        return cls(matrix.aligned(LANES), None)


@kl.kernel
def dense_warpgroups_simt(
    x: Staged,
    weight: Weight,
    bias: kl.In | None,
    after: Staged,
    stored: Sequence[kl.Out],
    partials: Sequence[kl.Out],
    grid: Grid,
    *,
    depth: int,
    features: int,
    tile: Tile,
    totals: tuple[Total, ...],
) -> None:
    keep_resident(1)
    fetch_whole_lines()
    walk = Walk(grid, ROWS, tile.sums_by_image, together=TOGETHER)
    left, factor = left_column(walk, tile.strips), Factor(x, depth, tile, walk)
    shared = shared_weight(weight, left, tile.depth, tile.columns, tile.dtype)
    biases = Biases(bias, left, tile.columns, tile.dtype)
    results = Results(after, stored, partials, totals, walk, tile.strips, features)
    kl.barrier()

    for count in kl.loop(walk.count):
        here = walk.locate(count)
        ending = Ending(results, after, walk, here, tile, features)
        sums = kl.var(biases.totals(0, tile.strips, walk))
        later = factor.later(count)
        for turn in kl.loop(tile.turns) if tile.turns > 1 else [0]:
            right = shared.at(turn * tile.steps * 4, 0, 0)
            sums.set(kl.warpgroup_mma(factor.take(here, later, turn), right, sums.get()))
        ending.store(sums.get())
        results.end_tile(here, count)
    kl.wait_for_copies()
    results.end()


class Factor:
    """x, as the left factor of each turn. Needs a barrier first."""

    def __init__(self, x: Staged, depth: int, tile: Tile, walk: Walk) -> None:
        self._x, self._depth, self._tile, self._walk = x, depth, tile, walk
        self._offsets, self._slot = range(0, tile.steps * STEP, STEP), kl.var(0)
        self._feed = Feed(x, Pattern(self._offsets, _OWN_ROWS, LANES), depth, tile.ahead)
        for slot in kl.loop(tile.ahead):
            count, turn = kl.divmod(slot, tile.turns)
            self._fetch(slot, walk.locate(count), turn)
        self._constants = x.tabulate(0, tile.depth, depth)

    def _channel(self, turn: kl.Index) -> kl.Value:
        return turn * (self._tile.steps * STEP) + self._walk.t * LANES

    def _fetch(self, slot: kl.Index, place: Place, turn: kl.Index) -> None:
        self._feed.fetch(slot, place, self._channel(turn), self._depth == self._tile.depth)
        kl.commit_copies()

    def later(self, count: kl.Value) -> Place:
        return self._walk.locate(count + max(1, self._tile.ahead // self._tile.turns))

    def take(self, here: Place, later: Place, turn: kl.Index) -> kl.Value:
        x, tile, words = self._x, self._tile, []
        kl.wait_for_copies(tile.ahead - 1)
        loaded = self._feed.take(slot := following(self._slot, tile.ahead))
        self._fetch(slot, *onward(here, later, turn, tile.turns, tile.ahead))
        for offset, rows in zip(self._offsets, loaded, strict=True):
            span = kl.Span(self._channel(turn) + offset, LANES)
            exists = self._depth == tile.depth or span.start < self._depth
            known = x.prepared(self._constants(span.start), here.image, span, exists)
            words += [kl.interleave([x.words(known, it, tile.dtype, LANES, exists) for it in rows])]
        return kl.concat(words).bitcast(tile.dtype)


class Ending:
    """One tile's last stage. Shared memory has no room for its arrays, so they wait in L2."""

    def __init__(
        self, results: Results, after: Staged, walk: Walk, here: Place, tile: Tile, features: int
    ) -> None:
        self._results, self._here, self._tile, self._features = results, here, tile, features
        self._streams, self._inside = after.streams, walk.inside(here)
        self._loaded = [self._load(strip) for strip in range(tile.early)]
        for array in self._streams.values():
            first = array.at(here.image, here.pixel, left_column(walk, tile.strips))
            sector = _SECTOR // array.dtype.itemsize
            for column in range(tile.early * STEP, tile.columns, 4 * sector):
                for row in _OWN_ROWS:
                    first.at(0, 0, walk.t * sector).prefetch(0, row, column)

    def _load(self, strip: int) -> list[Known]:
        here, column = self._here, self._results.span(strip).start
        firsts = {at: x.at(here.image, here.pixel, column) for at, x in self._streams.items()}
        masks = [inside & (column < self._features) for inside in self._inside]
        return [
            {at: x.load(0, row, 0, lanes=LANES, mask=mask) for at, x in firsts.items()}
            for row, mask in zip(_OWN_ROWS, masks, strict=True)
        ]

    def store(self, sums: kl.Value) -> None:
        results, here, loaded = self._results, self._here, self._loaded
        for strip in range(self._tile.strips):
            if len(loaded) < self._tile.strips:
                loaded.append(self._load(len(loaded)))
            found = results.evaluate(here, strip, rows_of(sums, strip), loaded[strip])
            results.store(here, strip, found)


def shared_weight(
    weight: Weight, left: kl.Index, depth: int, columns: int, dtype: kl.DType
) -> kl.Array:
    """A block's columns of the weight, rounded, as `kl.warpgroup_mma` reads them.

    Of every 32 columns, and of every 32 channels, place 8 j + 2 t + e holds number 8 t + 2 j + e.
    A warp moves one such square at a time.
    """
    shared = kl.local(dtype, depth // LANES, columns, LANES, aligned=LANES)
    matrix = weight.by_feature or weight.by_channel
    warp, g, t = kl.unravel(kl.thread_id(), None, 8, 4)
    warps, squares = kl.thread_count() // WARP, depth * columns // STEP**2
    unroll = min(-(-squares // warps), max(1, _LOADED_BYTES // (STEP * matrix.dtype.itemsize)))
    for first in kl.loop(warp, squares, warps * unroll):
        loaded = []
        for square in (first + warps * each for each in range(unroll)):
            if weight.by_feature:
                strip, step = kl.divmod(square, depth // STEP)
                top, start = left + strip * STEP, step * STEP
            else:
                step, strip = kl.divmod(square, columns // STEP)
                top, start = step * STEP, left + strip * STEP
            row, start = top + g // 2 * LANES + g % 2, start + t * LANES
            exists = (square < squares) & (start < matrix.shape[1])
            origin, rows = matrix.at(row, start), matrix.shape[0] - row
            parts = [
                origin.load(at, 0, lanes=LANES, mask=exists & (at < rows)) for at in (0, 2, 4, 6)
            ]
            loaded.append((square, shared.at(4 * step, strip * STEP + g, 2 * t), parts))
        for square, dest, parts in loaded:
            for part, vector in enumerate(parts):
                words = vector.to(dtype).bitcast(kl.u32)
                for at in range(4):
                    word = words[at] if weight.by_feature else transposed(words[at])
                    down, across = (at, part) if weight.by_feature else (part, at)
                    dest.store(down, 8 * across, 0, word.bitcast(dtype), mask=square < squares)
    return shared
