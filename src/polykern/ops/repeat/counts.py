"""The counts as kernels see them, and the launches that add them up.

The counts are read once, in tiles. That leaves the output position at which each tile begins, its
longest count, and a copy of each count in one byte. A kernel finds the rest of the prefix sum as it
goes.

Nothing depends on the counts being right. A negative count is endless, the last count stretches
to the end of the output, and whatever lies beyond that is dropped.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import i64, u8
from polykern.core.integers import ceil_div, floor_power_of_two
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.runtime.plans import Launch

TILE = 2048
THREADS = 256
SHORT = 16
"""Up to this count, a GPU thread does best to go through a slice's copies one by one."""
ENDLESS = 1 << 50
"""Totals stop here, far past any memory, so that a tile of such counts still fits 64 bits."""

_LARGE = 255
"""The byte that stands for a count that must be looked up."""
_SKIPPED = 64
"""How many small counts a CPU passes at once, on its way to a position within a tile."""
_TILES_PER_CPU_TASK = 32
_TILES_FOR_ONE_BLOCK = 4
_SCAN_THREADS = 1024
_MOST_SCAN_BLOCKS = 32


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
    peaks: Any = None
    """The greatest byte of each tile."""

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

    def batch(self, source: kl.Value, size: int, most: int) -> tuple[kl.Value, list[kl.Value]]:
        """Whether the next `size` slices exist with counts up to `most`, and if so the counts."""
        exist = source + size <= self.length
        if self.each is not None:
            return exist & (self.each <= most), [self.each] * size
        first = kl.where(exist, source, 0)
        short = kl.reduce(self.small.load(first, lanes=size) <= most, operator.and_)
        return exist & short, [self.small.load(first + step).to(i64) for step in range(size)]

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
        skipping = kl.var(True)
        for _ in kl.loop_while(skipping.get):
            small = self.small.load(source.get(), lanes=_SKIPPED)
            after = start.get() + kl.sum(small.to(kl.u16)).to(i64)
            behind = after + (source.get() + _SKIPPED) * int(merged) <= place
            skipping.set(behind & (kl.reduce(small, kl.maximum) < _LARGE))
            source.add(kl.where(skipping.get(), _SKIPPED, 0))
            start.set(kl.where(skipping.get(), kl.minimum(after, self.size), start.get()))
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
        piece starts at each multiple of `span`, a power of two. The other pieces are empty.
        """
        base = self.merged_base if merged else self.base
        tile, low, high = kl.var(number), kl.var(0), kl.var(0)
        with kl.when(number < self.tiles):
            low.set(base(number))
            high.set(low.get() + 2 * span - 1 & -span)
        with kl.otherwise():
            low.set((number - self.tiles + 1) * span)
            tile.set(prefix.first_above(lambda tile: base(tile + 1), 0, self.tiles - 1, low.get()))
            high.set(kl.where(low.get() - span >= base(tile.get()), low.get() + span, 0))
        return tile.get(), low.get(), kl.minimum(high.get(), base(tile.get() + 1))

    def is_short(self, tile: kl.Value) -> Any:
        """Whether no count of a tile is above SHORT. Never so for a last tile, which may be cut."""
        if self.each is not None:
            return (self.each <= SHORT) & (tile < self.tiles - 1)
        return self.peaks.load(tile) <= SHORT

    def short_bounds(self, tile: kl.Value) -> list[kl.Value]:
        """`thread_bounds` for a tile that `is_short`, except that they may pass `size`."""
        if self.each is not None:
            return self.thread_bounds(tile)
        run = TILE // THREADS
        counts = self.small.load(tile * TILE + kl.thread_id() * run, lanes=run).to(self.size.dtype)
        return prefix.prefix_sums([counts[step] for step in range(run)], self.base(tile))[0]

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


def longest_count(bounds: list[kl.Value]) -> kl.Value:
    """The greatest count of a tile, from each thread's `thread_bounds`."""
    counts = kl.vector(bounds[1:]) - kl.vector(bounds[:-1])
    return kl.block_reduce(kl.reduce(counts, kl.maximum), kl.maximum)


def slice_at(bounds: list[kl.Value], position: kl.Value) -> tuple[kl.Value, kl.Value, kl.Value]:
    """The slice of a tile that has a position, with its start and its end, for every thread."""
    found = kl.local(position.dtype, 3)
    for step, (start, end) in enumerate(itertools.pairwise(bounds)):
        with kl.when((start <= position) & (position < end)):
            found.store(0, kl.vector([kl.thread_id() * (len(bounds) - 1) + step, start, end]))
    kl.barrier()
    return found.load(0), found.load(1), found.load(2)


def pieces(counts: Counts, span: int, *, merged: bool = False) -> Any:
    """How many pieces `Counts.piece` must be asked for."""
    return counts.tiles + (counts.size + counts.length * merged - 1) // span


def summary_view(length: int) -> View:
    """The one buffer that holds the bytes, and the tiles' peaks, totals and bases."""
    tiles = ceil_div(length, TILE)
    return View.dense("new_summary", i64, [tiles * (TILE // 8 + 3) + 1])


def summarised(repeats: View, summary: View, size: int) -> Counts:
    tiles = ceil_div(repeats.size, TILE)
    small = summary.reinterpret(u8).restride([tiles * TILE], [1]).aligned(8)
    bases = summary.slice(0, summary.size - tiles - 1, summary.size)
    peaks = bases.restride([tiles], [1], -2 * tiles)
    return Counts(repeats.size, size, None, repeats, small, bases, peaks)


def summarise(counts: Counts, total: View | None, target: Target) -> list[Launch]:
    """The launches that fill the summary, and `total` if it is wanted."""
    on_gpu = target.model == "simt"
    repeats = counts.repeats.aligned(8)
    alone = counts.tiles <= (_TILES_FOR_ONE_BLOCK if on_gpu else _TILES_PER_CPU_TASK)
    share = counts.tiles if alone else 1 if on_gpu else _TILES_PER_CPU_TASK
    totals = counts.bases.restride([counts.tiles], [1], -counts.tiles)
    ends = (counts.bases, total) if alone else None
    kernel = total_tiles(repeats, counts.small, counts.peaks, totals, share, ends)
    first = Launch(kernel, ceil_div(counts.tiles, share), THREADS if on_gpu else 1)
    if alone:
        return [first]
    threads = min(_SCAN_THREADS, floor_power_of_two(target.threads)) if on_gpu else 1
    blocks = min(ceil_div(counts.tiles, threads), _MOST_SCAN_BLOCKS) if on_gpu else 1
    stretch = ceil_div(counts.tiles, blocks)
    scan = scan_tiles(totals, counts.bases, total, stretch)
    return [first, Launch(scan, ceil_div(counts.tiles, stretch), threads)]


def _unsigned(count: kl.Value) -> kl.Value:
    wide = count.to(i64)
    return kl.where(wide.bitcast(kl.u64) >> ENDLESS.bit_length() - 1 == 0, wide, ENDLESS)


@kl.kernel
def total_tiles(
    repeats: kl.In,
    small: kl.Out,
    peaks: kl.Out,
    totals: kl.Out,
    share: kl.Value,
    ends: tuple[kl.Out, kl.Out | None] | None,
) -> None:
    """A task that has all the tiles is given the bases and the total as `ends`, and scans too."""
    length, threads = repeats.shape[0], kl.thread_count()
    lanes = min(kl.target().lanes(repeats.dtype), 8) if threads > 1 else 16

    def add_up(tile: kl.Value, is_last: bool) -> None:
        origin, sums = tile * TILE + prefix.thread() * lanes, kl.var(kl.zeros(i64, lanes))
        greatest = kl.var(kl.zeros(u8, lanes))
        for step in range(0, TILE, threads * lanes) if threads > 1 else kl.loop(0, TILE, lanes):
            at = origin + step
            counts = _unsigned(repeats.load(kl.Span(at, lanes, length - at if is_last else None)))
            sums.add(counts)
            fits = counts < _LARGE
            if is_last:
                fits &= kl.iota(at.dtype, lanes) != length - 1 - at
            copies = kl.where(fits, counts, _LARGE).to(u8)
            small.store(at, copies)
            greatest.set(kl.maximum(greatest.get(), copies))
        mine.set(kl.sum(sums.get()))
        peak.set(kl.reduce(greatest.get(), kl.maximum).to(kl.i32))

    first, mine, peak = kl.task_id() * share, kl.var(kl.zeros(i64)), kl.var(kl.zeros(kl.i32))
    for tile in kl.loop(first, kl.minimum(first + share, totals.shape[0])):
        with kl.when((tile + 1) * TILE < length):
            add_up(tile, False)
        with kl.otherwise():
            add_up(tile, True)
        whole = kl.minimum(kl.block_reduce(mine.get()), ENDLESS)
        totals.store(tile, whole, mask=prefix.thread() == 0)
        peaks.store(
            tile, kl.block_reduce(peak.get(), kl.maximum).to(i64), mask=prefix.thread() == 0
        )
    if ends is not None:
        prefix.synchronise()
        _scan(totals, *ends, 0, totals.shape[0], 0)


@kl.kernel
def scan_tiles(totals: kl.In, bases: kl.Out, total: kl.Out | None, stretch: kl.Value) -> None:
    """Each task adds up for itself what lies before its stretch, so none waits for another."""
    first, add = kl.task_id() * stretch, prefix.capped_sum(ENDLESS)
    before = kl.var(kl.zeros(i64))
    for tile in kl.loop(prefix.thread(), first, kl.thread_count()):
        before.set(add(before.get(), totals.load(tile)))
    size = kl.minimum(stretch, totals.shape[0] - first)
    _scan(totals, bases, total, first, size, prefix.task_scan(before.get(), add)[1])


def _scan(
    totals: kl.In,
    bases: kl.Out,
    total: kl.Out | None,
    first: kl.Index,
    size: kl.Value,
    before: kl.Index,
) -> None:
    add = prefix.capped_sum(ENDLESS)
    whole = prefix.scan_into(bases.at(first + 1), size, totals.at(first).load, add, before)
    with kl.when((first + size == totals.shape[0]) & (prefix.thread() == 0)):
        bases.store(0, 0)
        if total is not None:
            total.store(0, whole)
