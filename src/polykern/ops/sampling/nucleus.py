"""top_p on long rows, in two readings that the whole device shares.

    tally    adds each item's mass to a bin, by its depth below the row's peak
    choose   finds the bin in which the total reaches top_p; its items are in doubt
    sift     weighs each tile without what lies deeper, and lists the items in doubt
    settle   orders those few, and so finds the cut

A tile with an item in doubt stays pending. Masses are integers, so the cut is the very one that
`cuts.select` finds, and that takes over a row with too many items in doubt.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i32, i64, u32, u64
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling import exact, tiles
from polykern.ops.sampling.rankings import ByWeight, open_cut, unit_of
from polykern.ops.sampling.rows import TILE, Row, Rows, greater, lesser
from polykern.ops.sampling.tiles import PENDING, SQUAD, Level
from polykern.runtime.plans import Launch

_BINS = 2048
_DEEPEST = _BINS - 1
"""This bin has all the items that are too light for top_p to reach."""
_MOST_IN_DOUBT = 1024
_THREADS = 256
_BLOCKS_PER_SM, _FEWEST_PARTS = 2, 3
"""Each block has bins to clear and add up, but only some rows of a batch may have a top_p."""
_LOCAL_BYTES = 48 << 10
_TILES_PER_CPU_TASK = 512
_SHORTEST = 16_384
"""The scratch of a shorter row would be larger than its weights."""
_LONGEST = 1 << 20
"""A longer row often has too many items in one bin."""
_GOAL, _OWED = 0, 1


class Nucleus(NamedTuple):
    ranking: ByWeight
    scales: Any
    """For each row, what turns a distance from its peak into bins."""
    histograms: Any
    """(rows, copies, bins). A CPU's tasks have a copy each, and a GPU's add to one."""
    bands: Any
    """(rows, 2): the bin in doubt, and the mass that is owed from it."""
    doubts: Any
    """(rows, 1 + most): how many items are in doubt, and their indices."""


class _Depths:
    """A row's values as places on the scale of bins. A greater value is never deeper."""

    def __init__(self, nucleus: Nucleus, number: kl.Value, cuts: kl.In) -> None:
        rows, whole = nucleus.ranking.rows, nucleus.ranking.whole
        assert whole is not None
        self.row = Row(rows, number, cuts)
        self.least, self.row.least = self.row.least, None  # min_p comes after top_p
        if not rows.has_floor:
            self.row.cut = None
        self.peak, self._scale = whole.peaks.load(number, 0), nucleus.scales.load(number)

    def __call__(self, values: kl.Value) -> kl.Value:
        if self.row.rows.logits:
            place = self.row.log_masses(values, self.peak) * -self._scale
        else:  # the bits of a float are nearly its logarithm
            word = i32 if values.dtype.bits == 32 else i64
            distance = self.peak.bitcast(word) - kl.abs(values).bitcast(word)
            place = distance.to(values.dtype) * self._scale
        return lesser(place, float(_DEEPEST))


def _has_nucleus(row: Row, good: kl.Value) -> kl.Value:
    return good & (row.top_p.to(f64) < 1) & ~row.is_greedy()


@kl.kernel
def set_scales(nucleus: Nucleus, level: Level, cuts: kl.Out) -> None:
    """Items lighter than (1 - top_p) of the mean hold too little to matter, even all together."""
    number, rows, whole = kl.task_id(), nucleus.ranking.rows, nucleus.ranking.whole
    assert whole is not None
    row, lanes = Row(rows, number), 4 if kl.thread_count() > 1 else 16
    peak, _ = open_cut(row, level, whole, cuts)
    masses = kl.var(kl.zeros(rows.real, lanes))
    for start in kl.loop(prefix.thread() * lanes, level.peaks.shape[1], kl.thread_count() * lanes):
        span = kl.Span(start, lanes, level.peaks.shape[1] - start)
        masses.add(row.masses(level.peaks.load(number, span, fill=row.empty), peak))
    # The tiles' peaks hold no more than the total, unless top_k drops some.
    known = kl.block_reduce(kl.sum(masses.get())).to(f64)
    items = rows.length.to(f64)
    if rows.top_k is not None:
        known = kl.where(row.most_kept() < rows.length.to(i64), 1.0, known)
        items = lesser(row.most_kept().to(f64), items)
    bits = exact.log2(items / (greater(known, 1.0) * greater(1 - row.top_p.to(f64), 1e-9))) + 0.25
    if not rows.logits:
        stretch = 1.0 if row.temperature is None else row.temperature.to(f64)
        bits *= stretch * 2.0 ** exact.FORMATS[rows.real].fraction_bits
    scale = lesser(greater(_DEEPEST / bits, 1e-30), 1e6)
    with kl.when(prefix.thread() == 0):
        nucleus.scales.store(number, scale.to(rows.real))
        nucleus.doubts.store(number, 0, 0)
    if kl.thread_count() > 1:
        for place in kl.loop(kl.thread_id(), _BINS, kl.thread_count()):
            nucleus.histograms.store(number, 0, place, 0)


def _weighed(
    nucleus: Nucleus, depths: _Depths, tile: kl.Value, spare: kl.Value
) -> tuple[kl.Value, kl.Value]:
    """The bins of a tile's items, and their `whole_masses` before those are truncated.

    The deepest go to `spare` bins past the last, so that their additions do not queue for one.
    """
    row, values = depths.row, tiles.tile_values(depths.row, tile)
    scaled = row.masses(values, depths.peak) * nucleus.ranking.unit.to(values.dtype)
    places = depths(values).to(i32, saturate=False)
    masses = kl.where(values > row.empty, greater(scaled, 1.0), 0.0)
    return kl.where(places < _DEEPEST, places, spare + _BINS), masses


def _tally_on_gpu(nucleus: Nucleus, depths: _Depths, part: kl.Value, parts: kl.Value) -> None:
    """Shared memory adds only 32 bits natively, so a bin is two words."""
    row, peaks, thread = depths.row, nucleus.ranking.peaks, kl.thread_id()
    words, squads = kl.local(u32, 2, _BINS + WARP), _THREADS // SQUAD
    for place in kl.loop(thread, _BINS + WARP, _THREADS):
        words.store(0, place, 0)
        words.store(1, place, 0)
    kl.barrier()
    for tile in kl.loop(part * squads + thread // SQUAD, peaks.shape[1], parts * squads):
        is_kept = row.cut is None or row.keeps(peaks.load(row.number, tile), tile * TILE)
        with kl.when(is_kept):
            places, masses = _weighed(nucleus, depths, tile, thread.to(i32) % WARP)
            places, masses = places.to(thread.dtype), masses.to(i64, saturate=False)
            lows, lanes = masses.to(u32), range(masses.lanes)
            # All the low words go first, so that no addition waits for the one before.
            olds = kl.vector([words.atomic("add", 0, places[at], lows[at]) for at in lanes])
            highs = (masses >> 32).to(u32) + (olds + lows < lows).to(u32)
            for at in lanes:
                words.atomic("add", 1, places[at], highs[at])
    kl.barrier()
    for place in kl.loop(thread, _BINS + WARP, _THREADS):
        mass = words.load(0, place).to(i64) | words.load(1, place).to(i64) << 32
        with kl.when(mass != 0):
            nucleus.histograms.atomic("add", row.number, 0, kl.minimum(place, _DEEPEST), mass)


def _tally_on_cpu(nucleus: Nucleus, depths: _Depths, part: kl.Value, parts: kl.Value) -> None:
    """Vectors compute a tile's masses and bins, and then a scalar loop adds them."""
    row, peaks, lanes = depths.row, nucleus.ranking.peaks, 16
    bins = kl.local(i64, _BINS + lanes)
    held = i64 if "masks" in kl.target().features else row.rows.real  # AVX2 converts one by one
    places, masses = (kl.local(dtype, TILE, aligned=lanes) for dtype in (i32, held))
    for start in kl.loop(0, _BINS + lanes, lanes):
        bins.store(start, kl.zeros(i64, lanes))
    share = kl.divmod(peaks.shape[1] + parts - 1, parts)[0]
    for tile in kl.loop(part * share, kl.minimum((part + 1) * share, peaks.shape[1])):
        with kl.when(row.keeps(peaks.load(row.number, tile), tile * TILE)):
            near, scaled = _weighed(nucleus, depths, tile, kl.iota(i32, TILE) % lanes)
            masses.store(0, scaled.to(held, saturate=False))
            places.store(0, near)
            for start in kl.loop(0, TILE, lanes):
                for at in range(lanes):
                    place = places.load(start + at).to(u32).to(i64)
                    mass = masses.load(start + at).to(i64, saturate=False)
                    bins.store(place, bins.load(place) + mass)
    bins.store(_DEEPEST, kl.sum(bins.load(_BINS, lanes=lanes)))
    for start in kl.loop(0, _BINS, lanes):
        nucleus.histograms.store(row.number, part, start, bins.load(start, lanes=lanes))


@kl.kernel
def tally(nucleus: Nucleus, cuts: kl.In, parts: kl.Value) -> None:
    number, part = kl.divmod(kl.task_id(), parts)
    depths, good = _Depths(nucleus, number, cuts), nucleus.ranking.row(number).good
    with kl.when(_has_nucleus(depths.row, good)):
        (_tally_on_gpu if kl.thread_count() > 1 else _tally_on_cpu)(nucleus, depths, part, parts)


@kl.kernel
def choose_bin(nucleus: Nucleus) -> None:
    """A row that keeps everything gets a bin past the last."""
    number = kl.task_id()
    row, histograms = Row(nucleus.ranking.rows, number), nucleus.histograms[number]
    band, ends = kl.var(kl.constant([_BINS, 0], i64, 2)), kl.local(i64, _BINS)

    def mass(place: kl.Value) -> kl.Value:
        if kl.thread_count() > 1:
            return histograms.load(0, place)  # type: ignore[no-any-return]
        total = kl.var(kl.zeros(i64))
        for copy in kl.loop(histograms.shape[0]):
            total.add(histograms.load(copy, place))
        return total.get()

    with kl.when(_has_nucleus(row, nucleus.ranking.row(number).good)):
        goal = selection.mass_to_keep(prefix.scan_into(ends, _BINS, mass), row.top_p.to(f64))
        prefix.synchronise()
        place = prefix.first_above(ends.load, 0, _DEEPEST, goal - 1)
        band.set(kl.vector([place.to(i64), goal - ends.load(place - 1, mask=place > 0)]))
    nucleus.bands.store(number, 0, band.get(), mask=prefix.thread() == 0)


def _list_doubts(doubts: kl.Out, in_doubt: kl.Value, start: kl.Value) -> None:
    """`in_doubt` is for this thread's part of each chunk of a tile, or of one chunk on a CPU."""
    run = tiles.CHUNK // tiles.squad_size()
    bits = kl.where(in_doubt, 1 << kl.iota(u32, in_doubt.lanes), 0)
    waiting = kl.var(kl.reduce(bits, operator.or_))
    for _ in kl.loop_while(lambda: waiting.get() != 0):
        chunk, lane = kl.divmod(exact.take_lowest_bit(waiting).to(start.dtype), run)
        place = doubts.atomic("add", 0, 1).to(start.dtype)
        index = (start + chunk * tiles.CHUNK + lane).to(i32)
        doubts.store(place + 1, index, mask=place < _MOST_IN_DOUBT)


def _sift_tile(depths: _Depths, edge: kl.Value, tile: kl.Value, doubts: kl.Out, counts: Any) -> Any:
    """Its sum, or PENDING."""
    row, values = depths.row, tiles.tile_values(depths.row, tile)
    places = depths(values)
    kept = kl.where(places < edge, values, row.empty)
    if depths.least is not None:
        kept = kl.where(kept >= depths.least, kept, row.empty)
    dropped = tiles.over_chunks(kl.where(places < edge, math.inf, places), lesser)
    has_doubts = kl.reduce(dropped, lesser) < edge + 1

    def in_doubt(values: kl.Value) -> kl.Value:
        return (depths(values) >= edge) & (depths(values) < edge + 1) & (values > row.empty)

    with kl.when(has_doubts & counts):
        if kl.thread_count() > 1:
            _list_doubts(doubts, in_doubt(values), tiles.chunk_starts(tile)[0])
        else:
            for start in kl.loop(tile * TILE, (tile + 1) * TILE, tiles.CHUNK):
                _list_doubts(doubts, in_doubt(row.values([start], tiles.CHUNK)), start)
    total = tiles.weigh_values(row, kept)[1]
    return kl.where(tiles.over_squad(has_doubts, operator.or_), PENDING, total)


@kl.kernel
def sift(nucleus: Nucleus, level: Level, cuts: kl.In) -> None:
    for number, tile, counts in tiles.each_tile(*level.peaks.shape):
        depths, leads = _Depths(nucleus, number, cuts), tiles.leads_squad() & counts
        row, edge = depths.row, nucleus.bands.load(number, _GOAL).to(depths.row.rows.real)
        peak, old = (array.load(number, tile, mask=leads) for array in level[:2])
        is_reached = (old < 0) & row.keeps(peak, tile * TILE) & (depths(peak) < edge + 1)
        new = kl.var(kl.zeros(peak.dtype))
        with kl.when(tiles.any_in_warp(is_reached)):
            new.set(_sift_tile(depths, edge, tile, nucleus.doubts[number], counts))
        level.sums.store(number, tile, new.get(), mask=old < 0)


def _settle_listed(nucleus: Nucleus, number: kl.Value, listed: kl.Value, cuts: kl.Out) -> None:
    """Each item adds up the masses ahead of it, unless an earlier result has decided it."""
    ranking, lanes = nucleus.ranking, 4 if kl.thread_count() > 1 else 8
    assert ranking.whole is not None
    row, peak = Row(ranking.rows, number), ranking.whole.peaks.load(number, 0)
    word, owed = exact.FORMATS[peak.dtype].word, nucleus.bands.load(number, _OWED)
    keys, indices, masses = (kl.local(t, _MOST_IN_DOUBT, aligned=lanes) for t in (word, i32, i64))
    for at in kl.loop(prefix.thread(), (listed + lanes - 1) // lanes * lanes, kl.thread_count()):
        index = nucleus.doubts.load(number, at + 1, mask=at < listed)
        value = row.weights.load(index.to(at.dtype)).to(peak.dtype)
        keys.store(at, row.keys(value))
        indices.store(at, index)
        masses.store(at, kl.where(at < listed, row.whole_masses(value, peak, ranking.unit), 0))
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
    listed = nucleus.doubts.load(number, 0).to(number.dtype)
    with kl.when(listed <= _MOST_IN_DOUBT):
        _settle_listed(nucleus, number, listed, cuts)
    with kl.otherwise():
        selection.cut_row(nucleus.ranking, number, cuts, steps, "mass")


def serves(rows: Rows, target: Target) -> bool:
    has_room = target.model != "simt" or (
        target.threads >= _THREADS and target.local_bytes >= _LOCAL_BYTES
    )
    return has_room and bool(_SHORTEST <= rows.length <= _LONGEST)


def find_nucleus(
    rows: Rows, level: Level, whole: Level, cuts: View, take: Callable[..., View], target: Target
) -> list[Launch]:
    """Set the cuts, and the tiles' sums without what they drop."""
    (count, per_row), on_gpu = level.peaks.shape, target.model == "simt"
    parts, threads = ceil_div(per_row, _TILES_PER_CPU_TASK), _THREADS if on_gpu else 1
    if on_gpu:
        turns = ceil_div(per_row * SQUAD, _THREADS)
        most = max(_BLOCKS_PER_SM * target.processors // count, _FEWEST_PARTS)
        parts = ceil_div(turns, ceil_div(turns, most))
    nucleus = Nucleus(
        ByWeight(rows, level.peaks, whole, unit_of(rows)),
        take(rows.real, count),
        take(i64, count, 1 if on_gpu else parts, _BINS),
        take(i64, count, 2),
        take(i32, count, 1 + _MOST_IN_DOUBT),
    )
    steps = selection.steps_for(nucleus.ranking, rows.length)
    return [
        Launch(set_scales(nucleus, level, cuts), count, threads),
        Launch(tally(nucleus, cuts, parts), count * parts, threads),
        Launch(choose_bin(nucleus), count, threads),
        tiles.launch_tiles(sift(nucleus, level, cuts), level, target),
        Launch(settle(nucleus, cuts, steps), count, threads),
        tiles.weigh_few(rows, level, cuts, target),
    ]
