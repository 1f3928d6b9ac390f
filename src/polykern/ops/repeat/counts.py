"""The counts as kernels see them, and the launches that add them up.

The counts are read once, in tiles. That leaves the output position at which each tile begins, and
a copy of each count in one byte; a kernel finds the rest of the prefix sum as it goes.

Nothing depends on the counts being right. A negative count is endless, the last count stretches
to the end of the output, and whatever lies beyond that is dropped.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import i64, u8
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.runtime.plans import Launch

TILE = 2048
THREADS = 256
ENDLESS = 1 << 50
"""Totals stop here, far past any memory, so that a tile of such counts still fits 64 bits."""

_LARGE = 255
"""The byte that stands for a count that must be looked up."""
_TILES_PER_CPU_TASK = 32
_TILES_FOR_ONE_BLOCK = 4
_SCAN_THREADS = 1024


class Counts(NamedTuple):
    """Views and numbers in a planner, and their traced counterparts in a kernel."""

    length: Any
    size: Any
    """The length of the repeated axis."""
    each: Any = None
    """The one count, if all are equal. The arrays are then None."""
    repeats: Any = None
    small: Any = None
    bases: Any = None

    @property
    def tiles(self) -> Any:
        return (self.length + TILE - 1) // TILE

    def base(self, tile: kl.Value) -> Any:
        """The position at which a tile's copies begin."""
        if self.each is not None:
            return kl.minimum(tile * TILE, self.length) * self.each
        position = kl.minimum(self.bases.load(tile), self.size.to(i64)).to(self.size.dtype)
        return kl.where(tile == self.tiles, self.size, position)

    def merged_base(self, tile: kl.Value) -> Any:
        """Like `base`, on a scale where each slice takes one more place than it has copies."""
        return self.base(tile) + kl.minimum(tile * TILE, self.length)

    def count(self, source: kl.Value) -> Any:
        if self.each is not None:
            return self.each
        count = kl.var(self.small.load(source).to(self.size.dtype))
        with kl.when(count.get() == _LARGE):
            count.set(self._large(source, True))
        return count.get()

    def _large(self, source: kl.Value, wanted: kl.Condition) -> kl.Value:
        count = kl.minimum(_unsigned(self.repeats.load(source, mask=wanted)), self.size.to(i64))
        return kl.where(source == self.length - 1, self.size, count.to(self.size.dtype))

    def seek(self, place: kl.Value, *, merged: bool = False) -> tuple[kl.Value, kl.Value]:
        """The first slice that ends after a position, or a merged one, and where it starts."""
        if self.each is not None:
            found = kl.divmod(place, self.each + merged)[0]
            return found, found * self.each
        base = self.merged_base if merged else self.base
        tile = prefix.first_above(lambda tile: base(tile + 1), 0, self.tiles - 1, place)
        source, start = kl.var(tile * TILE), kl.var(self.base(tile))
        end = kl.var(start.get() + self.count(source.get()))
        for _ in kl.loop_while(
            lambda: kl.minimum(end.get(), self.size) + (source.get() + 1) * int(merged) <= place
        ):
            source.add(1)
            start.set(kl.minimum(end.get(), self.size))
            end.set(start.get() + self.count(source.get()))
        return source.get(), start.get()

    def piece(
        self, number: kl.Value, span: kl.Value, *, merged: bool = False
    ) -> tuple[kl.Value, kl.Value, kl.Value]:
        """A block's share of the work: a tile, and under two spans of positions within it.

        The first piece of every tile needs no search. Where a tile has more positions, one more
        piece starts at each multiple of `span`. The other pieces are empty.
        """
        base = self.merged_base if merged else self.base
        tile, low, high = kl.var(number), kl.var(0), kl.var(0)
        with kl.when(number < self.tiles):
            low.set(base(number))
            high.set(kl.divmod(low.get() + 2 * span - 1, span)[0] * span)
        with kl.otherwise():
            low.set((number - self.tiles + 1) * span)
            tile.set(prefix.first_above(lambda tile: base(tile + 1), 0, self.tiles - 1, low.get()))
            high.set(kl.where(low.get() - span >= base(tile.get()), low.get() + span, 0))
        return tile.get(), low.get(), kl.minimum(high.get(), base(tile.get() + 1))

    def thread_bounds(self, tile: kl.Value) -> list[kl.Value]:
        """Where each of a GPU thread's slices of a tile starts, and where the last one ends."""
        run = TILE // THREADS
        first = tile * TILE + kl.thread_id() * run
        if self.each is not None:
            return [kl.minimum(first + step, self.length) * self.each for step in range(run + 1)]
        small = self.small.load(first, lanes=run).to(self.size.dtype)
        counts = kl.var(small)
        with kl.when(kl.reduce(small, kl.maximum) == _LARGE):
            large = [self._large(first + step, small[step] == _LARGE) for step in range(run)]
            counts.set(kl.where(small == _LARGE, kl.vector(large), small))
        items = [counts.get()[step] for step in range(run)]
        return prefix.prefix_sums(items, self.base(tile), prefix.capped_sum(self.size))[0]


def pieces(counts: Counts, span: int, *, merged: bool = False) -> int:
    """How many pieces `Counts.piece` must be asked for."""
    return int(counts.tiles + (counts.size + counts.length * merged - 1) // span)


def summary_view(length: int) -> View:
    """The one buffer that holds the bytes and then the bases."""
    tiles = ceil_div(length, TILE)
    return View.dense("new_summary", i64, [tiles * (TILE // 8 + 1) + 1])


def summarised(repeats: View, summary: View, size: int) -> Counts:
    tiles = ceil_div(repeats.size, TILE)
    small = summary.reinterpret(u8).restride([tiles * TILE], [1]).aligned(8)
    bases = summary.slice(0, tiles * TILE // 8, summary.size)
    return Counts(repeats.size, size, None, repeats, small, bases)


def summarise(counts: Counts, total: View | None, target: Target) -> list[Launch]:
    """The launches that fill the summary, and `total` if it is wanted."""
    on_gpu = target.model == "simt"
    repeats = counts.repeats.aligned(8)
    alone = counts.tiles <= (_TILES_FOR_ONE_BLOCK if on_gpu else _TILES_PER_CPU_TASK)
    share = counts.tiles if alone else 1 if on_gpu else _TILES_PER_CPU_TASK
    kernel = total_tiles(repeats, counts.small, counts.bases, total, share, alone=alone)
    first = Launch(kernel, ceil_div(counts.tiles, share), THREADS if on_gpu else 1)
    if alone:
        return [first]
    return [first, Launch(scan_tiles(counts.bases, total), 1, _SCAN_THREADS if on_gpu else 1)]


def _unsigned(count: kl.Value) -> kl.Value:
    wide = count.to(i64)
    return kl.where(wide.bitcast(kl.u64) >> ENDLESS.bit_length() - 1 == 0, wide, ENDLESS)


@kl.kernel
def total_tiles(
    repeats: kl.In,
    small: kl.Out,
    bases: kl.Out,
    total: kl.Out | None,
    share: kl.Value,
    *,
    alone: bool,
) -> None:
    """Leave each tile's total where its end belongs. A task that is `alone` scans them too."""
    length, threads = repeats.shape[0], kl.thread_count()
    lanes = min(kl.target().lanes(repeats.dtype), 8) if threads > 1 else 16
    first = kl.task_id() * share
    for tile in kl.loop(first, kl.minimum(first + share, bases.shape[0] - 1)):
        sums, origin = kl.var(kl.zeros(i64, lanes)), tile * TILE + prefix.thread() * lanes
        with kl.when((tile + 1) * TILE < length):
            for step in range(0, TILE, threads * lanes) if threads > 1 else kl.loop(0, TILE, lanes):
                counts = _unsigned(repeats.load(origin + step, lanes=lanes))
                sums.add(counts)
                small.store(origin + step, kl.where(counts < _LARGE, counts, _LARGE).to(u8))
        with kl.otherwise():
            for at in kl.loop(origin, (tile + 1) * TILE, threads * lanes):
                counts = _unsigned(repeats.load(kl.Span(at, lanes, length - at)))
                sums.add(counts)
                is_last = kl.iota(at.dtype, lanes) == length - 1 - at
                small.store(at, kl.where((counts < _LARGE) & ~is_last, counts, _LARGE).to(u8))
        whole = kl.minimum(kl.block_reduce(kl.sum(sums.get())), ENDLESS)
        bases.store(tile + 1, whole, mask=prefix.thread() == 0)
    if alone:
        prefix.synchronise()
        _scan(bases, total)


@kl.kernel
def scan_tiles(bases: kl.Out, total: kl.Out | None) -> None:
    _scan(bases, total)


def _scan(bases: kl.Out, total: kl.Out | None) -> None:
    ends = bases.at(1)
    whole = prefix.scan_into(ends, bases.shape[0] - 1, ends.load, prefix.capped_sum(ENDLESS))
    with kl.when(prefix.thread() == 0):
        bases.store(0, 0)
        if total is not None:
            total.store(0, whole)
