"""top_p on long rows, in two readings that the whole device shares.

    tally    adds each item's mass to a bin, by its depth below the row's peak
    choose   finds the bin in which the total reaches top_p; its items are in doubt
    sift     weighs each tile without what lies deeper, and lists the items in doubt
    settle   narrows those by a finer histogram, orders what is left, and so finds the cut

A tile with an item in doubt stays pending. Masses are integers, so the cut is the very one that
`cuts.select` finds, and that takes over a row with too many items in doubt.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from polykern import lang as kl
from polykern.core.dtypes import i32, i64, u32, u64
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import bins, exact, tiles
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling.bins import THREADS, Depths, Nucleus
from polykern.ops.sampling.rankings import ByWeight, unit_of
from polykern.ops.sampling.rows import TILE, Row, Rows
from polykern.ops.sampling.tiles import PENDING, SQUAD, Level
from polykern.runtime.plans import Launch

_BINS = 2048
_MOST_IN_DOUBT = 4096
_MOST_FINALISTS = 512
_BLOCKS_PER_SM, _FEWEST_PARTS = 2, 3
"""Each block has bins to clear and add up, but only some rows of a batch may have a top_p."""
_LOCAL_BYTES = 48 << 10
_TILES_PER_CPU_TASK = 512
_SHORTEST = 16_384
"""The scratch of a shorter row would be larger than its weights."""
_LONG = 1 << 16
"""From here on a row has room for the most items in doubt, and on a CPU for twice the bins."""
_LONGEST = 1 << 20
"""A longer row often has too many items in one bin."""


def _list_doubts(doubts: kl.Out, in_doubt: kl.Value, start: kl.Value) -> None:
    """`in_doubt` is for this thread's part of each chunk of a tile, or of one chunk on a CPU."""
    run = tiles.CHUNK // tiles.squad_size()
    bits = kl.where(in_doubt, 1 << kl.iota(u32, in_doubt.lanes), 0)
    waiting = kl.var(kl.reduce(bits, operator.or_))
    for _ in kl.loop_while(lambda: waiting.get() != 0):
        chunk, lane = kl.divmod(exact.take_lowest_bit(waiting).to(start.dtype), run)
        place = doubts.atomic("add", 0, 1).to(start.dtype)
        index = (start + chunk * tiles.CHUNK + lane).to(i32)
        doubts.store(place + 1, index, mask=place < doubts.shape[0] - 1)


def _sift_tile(
    nucleus: Nucleus,
    row: Row,
    band: Sequence[kl.Value],
    tile: kl.Value,
    peak: kl.Value,
    counts: Any,
) -> kl.Value:
    """Its sum, or PENDING. The sum is `weigh_values`': what keeps anything keeps the peak."""
    (sure, doubtful), doubts = band, nucleus.doubts[row.number]

    def in_doubt(values: kl.Value) -> kl.Value:
        return (values >= doubtful) & ~(values >= sure)

    values = tiles.tile_values(row, tile)
    # As unsigned words, negative distances are the greatest. Rounding can only add a doubt.
    distances = (values - doubtful).bitcast(exact.FORMATS[peak.dtype].word)
    nearest = kl.reduce(tiles.over_chunks(distances, kl.minimum), kl.minimum)
    has_doubts = (doubtful < sure) & (nearest <= (sure - doubtful).bitcast(nearest.dtype))
    with kl.when(has_doubts & counts):
        if kl.thread_count() > 1:
            _list_doubts(doubts, in_doubt(values), tiles.chunk_starts(tile)[0])
        else:
            for start in kl.loop(tile * TILE, (tile + 1) * TILE, tiles.CHUNK):
                _list_doubts(doubts, in_doubt(row.values([start], tiles.CHUNK)), start)
    total = tiles.total_mass(row, kl.where(values >= sure, values, row.empty), peak)
    return kl.where(tiles.over_squad(has_doubts, operator.or_), PENDING, total)


@kl.kernel
def sift(nucleus: Nucleus, level: Level, cuts: kl.In) -> None:
    rows = nucleus.ranking.rows
    for number, tile, counts in tiles.each_tile(*level.peaks.shape):
        row, band = Row(rows, number, cuts), [nucleus.bands.load(number, side) for side in (0, 1)]
        if row.least is not None:  # where min_p is the stricter, nothing is in doubt
            band = [kl.where(row.least >= band[0], row.least, edge) for edge in band]
        row.cut, row.least = row.cut if rows.has_floor else None, None
        peak = level.peaks.load(number, tile)
        old = level.sums.load(number, tile, mask=tiles.leads_squad() & counts)
        is_reached = (old < 0) & row.keeps(peak, tile * TILE) & (peak >= band[1])
        new = kl.var(kl.zeros(peak.dtype))
        with kl.when(tiles.any_in_warp(is_reached)):
            new.set(_sift_tile(nucleus, row, band, tile, peak, counts))
        level.sums.store(number, tile, new.get(), mask=old < 0)


def _item(row: Row, index: kl.Value) -> kl.Value:
    return row.weights.load(index.to(row.number.dtype)).to(row.rows.real)


def _finalists(nucleus: Nucleus, depths: Depths, listed: kl.Value) -> tuple[kl.In, kl.Value, Any]:
    """A finer histogram narrows the items in doubt to a few: their indices, count and mass owed."""
    row, parts = depths.row, selection.BINS
    doubts, histogram = nucleus.doubts[row.number], selection.Histogram(weighted=True, copies=1)

    def each() -> Iterator[tuple[kl.Value, kl.Value]]:
        for at in kl.loop(prefix.thread(), listed, kl.thread_count()):
            index = doubts.load(at + 1)
            yield index, _item(row, index)

    first, differs = _item(row, doubts.load(1)), kl.var(False)
    histogram.clear()
    for _, value in each():
        differs.set(differs.get() | (value != first))
    is_tied = kl.block_reduce(differs.get().to(i32), operator.or_) == 0

    def part_of(index: kl.Value, value: kl.Value) -> kl.Value:
        """Equal items, as 16-bit logits often are, go by their indices."""
        by_depth = (depths(value) * parts).to(i32, saturate=False) % parts
        by_index = kl.divmod(index * parts, row.rows.length.to(i32))[0]
        return kl.where(is_tied, by_index, by_depth).to(listed.dtype)

    for index, value in each():
        mass = row.whole_masses(value, depths.peak, nucleus.ranking.unit)
        histogram.add(part_of(index, value), mass)
    ends, found = kl.local(i64, parts), kl.local(i32, 1 + _MOST_FINALISTS)
    found.store(0, 0, mask=prefix.thread() == 0)
    prefix.synchronise()
    prefix.scan_into(ends, parts, lambda part: histogram.read(part)[1])
    prefix.synchronise()
    owed = nucleus.owed.load(row.number)
    chosen = prefix.first_above(ends.load, 0, parts - 1, owed - 1)
    for index, value in each():
        with kl.when(part_of(index, value) == chosen):
            if kl.thread_count() > 1:
                place = found.atomic("add", 0, 1).to(listed.dtype)
            else:
                place = found.load(0).to(listed.dtype)
                found.store(0, found.load(0) + 1)
            found.store(place + 1, index, mask=place < _MOST_FINALISTS)
    prefix.synchronise()
    owed -= ends.load(chosen - 1, mask=chosen > 0)
    return found.at(1), found.load(0).to(listed.dtype), owed


def _rank(
    nucleus: Nucleus, depths: Depths, finalists: kl.In, listed: kl.Value, owed: Any, cuts: kl.Out
) -> None:
    """Each item adds up the masses ahead of it, unless an earlier result has decided it."""
    row, peak, lanes = depths.row, depths.peak, 4 if kl.thread_count() > 1 else 8
    word, number, unit = exact.FORMATS[peak.dtype].word, row.number, nucleus.ranking.unit
    keys, indices, masses = (kl.local(t, _MOST_FINALISTS, aligned=lanes) for t in (word, i32, i64))
    for at in kl.loop(prefix.thread(), (listed + lanes - 1) // lanes * lanes, kl.thread_count()):
        index = finalists.load(at, mask=at < listed)
        value = _item(row, index)
        keys.store(at, row.keys(value))
        indices.store(at, index)
        masses.store(at, kl.where(at < listed, row.whole_masses(value, peak, unit), 0))
    prefix.synchronise()

    def entry(at: kl.Value, lanes: int = 1) -> tuple[kl.Value, kl.Value]:
        return keys.load(at, lanes=lanes), indices.load(at, lanes=lanes)

    def precedes(left: Sequence[kl.Value], right: Sequence[kl.Value]) -> kl.Value:
        return (left[0] > right[0]) | ((left[0] == right[0]) & (left[1] < right[1]))

    kept, dropped = kl.var(-1), kl.var(-1)
    for at in kl.loop(prefix.thread(), listed, kl.thread_count()):
        mine = entry(at)
        is_open = (kept.get() < 0) | precedes(entry(kl.maximum(kept.get(), 0)), mine)
        is_open &= (dropped.get() < 0) | precedes(mine, entry(kl.maximum(dropped.get(), 0)))
        with kl.when(is_open):
            ahead = kl.var(kl.zeros(i64, lanes))
            for start in kl.loop(0, listed, lanes):
                others = masses.load(start, lanes=lanes)
                ahead.add(kl.where(precedes(entry(start, lanes), mine), others, 0))
            left = owed - kl.sum(ahead.get())
            kept.set(kl.where(left > 0, at, kept.get()))
            dropped.set(kl.where(left > 0, dropped.get(), at))
            with kl.when((left > 0) & (left <= masses.load(at))):
                cuts.store(number, 0, mine[0].to(u64).bitcast(i64))
                cuts.store(number, 1, mine[1].to(i64))


@kl.kernel
def settle(nucleus: Nucleus, cuts: kl.Out, steps: kl.Value) -> None:
    number = kl.task_id()
    depths, listed = Depths(nucleus, number, cuts), nucleus.doubts.load(number, 0).to(number.dtype)
    is_crowded = kl.var(listed > nucleus.most_in_doubt)
    with kl.when((listed > 0) & ~is_crowded.get()):
        finalists, count, owed = _finalists(nucleus, depths, listed)
        is_crowded.set(count > _MOST_FINALISTS)
        with kl.when(~is_crowded.get()):
            _rank(nucleus, depths, finalists, count, owed, cuts)
    with kl.when(is_crowded.get()):
        selection.cut_row(nucleus.ranking, number, cuts, steps, "mass")


def serves(rows: Rows, target: Target) -> bool:
    has_room = target.model != "simt" or (
        target.threads >= THREADS and target.local_bytes >= _LOCAL_BYTES
    )
    return has_room and bool(_SHORTEST <= rows.length <= _LONGEST)


def find_nucleus(
    rows: Rows, level: Level, whole: Level, cuts: View, take: Callable[..., View], target: Target
) -> list[Launch]:
    """Set the cuts, and the tiles' sums without what they drop."""
    (count, per_row), on_gpu = level.peaks.shape, target.model == "simt"
    parts, threads = ceil_div(per_row, _TILES_PER_CPU_TASK), THREADS if on_gpu else 1
    if on_gpu:
        turns = ceil_div(per_row * SQUAD, THREADS)
        most = max(_BLOCKS_PER_SM * target.processors // count, _FEWEST_PARTS)
        parts = ceil_div(turns, ceil_div(turns, most))
    is_long = bool(rows.length >= _LONG)
    bin_count = 2 * _BINS if is_long and not on_gpu else _BINS
    nucleus = Nucleus(
        ByWeight(rows, level.peaks, whole, unit_of(rows)),
        take(rows.real, count),
        take(i64, count, 1 if on_gpu else parts, bin_count).pin(sizes=[2]),
        take(rows.real, count, 2),
        take(i64, count),
        take(i32, count, 1 + (_MOST_IN_DOUBT if is_long else _MOST_IN_DOUBT // 4)),
    )
    steps = selection.steps_for(nucleus.ranking, rows.length)
    return [
        Launch(bins.set_scales(nucleus, level, cuts), count, threads),
        Launch(bins.tally(nucleus, cuts, parts), count * parts, threads),
        Launch(bins.choose_bin(nucleus, cuts), count, threads),
        tiles.launch_tiles(sift(nucleus, level, cuts), level, target),
        Launch(settle(nucleus, cuts, steps), count, threads),
        tiles.weigh_few(rows, level, cuts, target),
    ]
