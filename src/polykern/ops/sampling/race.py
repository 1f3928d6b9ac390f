"""Drawing without replacement, as a race: items arrive after exponential times, at rates equal to
their masses, and the order of arrival is the order of the draws.

A tile's first arrival is itself exponential, at the tile's total mass, and the first k items lie
in the first k tiles. So the tiles race first, and only the items of those k get times. These are
drawn freely and then shifted to start at the tile's time, which is exact because an exponential
has no memory. Times are held as logarithms, so that no weight is too small to take part.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i64, u16, u32, u64
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling import exact, gaps, heaps, shortlist
from polykern.ops.sampling.draws import Results, each_item, launch_items
from polykern.ops.sampling.ordering import put_in_order
from polykern.ops.sampling.rows import NO_DRAW, TILE, Cut, Row, Rows, greater, lesser, load_runs
from polykern.ops.sampling.tiles import Level
from polykern.runtime.plans import Launch

_FIRST_TILE_COUNTER = 1 << 62
_LATEST = 1e300


class ByArrival(NamedTuple):
    """A ranking. Keys have 48 bits, in two arrays, to leave scratch memory for the rest."""

    tile_keys: Any
    high: Any
    low: Any
    samples: Any

    @property
    def key_bits(self) -> int:
        return 48

    @property
    def length(self) -> Any:
        return self.high.shape[1]

    @property
    def tiles(self) -> Any:
        return self.tile_keys.shape[1]

    def key(self, number: kl.Value, index: kl.Value) -> kl.Value:
        high: kl.Value = self.high.load(number, index)
        low: kl.Value = self.low.load(number, index)
        return high.to(i64) << 16 | low.to(i64)

    def row(self, number: kl.Value) -> _RacingRow:
        return _RacingRow(self, number)


class _RacingRow:
    def __init__(self, race: ByArrival, number: kl.Value) -> None:
        arrays: list[kl.Array] = [array[number] for array in race[:3]]
        self._tile_keys, self._high, self._low = arrays
        self.good, self.count = kl.constant(True, kl.boolean), race.samples.to(i64)

    def tile_keys(self, start: kl.Value, lanes: int) -> kl.Value:
        return load_runs(self._tile_keys, [start], lanes, 0, u64)

    def items(self, start: kl.Value, lanes: int) -> tuple[kl.Value, None]:
        def keys(length: kl.Value | None) -> kl.Value:
            span = kl.Span(start, lanes, length)
            return self._high.load(span).to(u64) << 16 | self._low.load(span).to(u64)

        found, left = kl.var(kl.zeros(u64, lanes)), self._high.shape[0] - start
        with kl.when(left >= lanes):
            found.set(keys(None))
        with kl.otherwise():
            found.set(keys(left))
        return found.get(), None


def _key(log_time: kl.Value) -> kl.Value:
    """Higher for an earlier time, and 0 for never."""
    return kl.where(log_time < math.inf, exact.ordered_bits(-log_time) >> 16, 0)


def _time(key: kl.Value) -> kl.Value:
    """The logarithm that a key stands for."""
    bits = key << 16
    return -kl.where(bits >> 63 != 0, bits ^ 1 << 63, ~bits).bitcast(f64)


def _last_time(cut: Cut) -> kl.Value:
    """A time by which all the tiles that a cut keeps have arrived."""
    time = _time(cut.key)
    return kl.where(time == time, time, math.inf)


class Scale(NamedTuple):
    """What the rates of each row's items are relative to."""

    whole: Level
    shelves: Any
    """Those of `gaps.find_shelves`, or None where weights cannot lie that far apart."""


def _log_time(row: Row, uniform: kl.Value, values: kl.Value, scale: Scale) -> kl.Value:
    wait = -exact.log2(uniform)
    if row.rows.logits or row.temperature is not None or values.dtype is f64:
        peak = scale.whole.peaks.load(row.number, 0).to(f64)
        log_rate = greater(gaps.log_rates(row, values.to(f64), peak, scale.shelves), -_LATEST)
        time = exact.log2(wait) - log_rate
    else:  # float64 has room for this quotient, which saves two logarithms
        time = exact.log2(wait / kl.where(values > 0, values, 1.0).to(f64))
    return kl.where(values > row.empty, time, math.inf)


@kl.kernel
def race_tiles(rows: Rows, tiles: Level, scale: Scale, tile_keys: kl.Out) -> None:
    for item in each_item(math.prod(tile_keys.shape)):
        number, tile = kl.divmod(item, tile_keys.shape[1])
        peak, total = tiles.peaks.load(number, tile), tiles.sums.load(number, tile)
        row = Row(rows, number)
        uniform = row.uniforms(tile.to(i64) + _FIRST_TILE_COUNTER)[0]
        time = _log_time(row, uniform, peak, scale)
        runs = (total > 0) & (scale.whole.sums.load(number, 0) > 0)
        tile_keys.store(number, tile, kl.where(runs, _key(time - exact.log2(total.to(f64))), 0))


@kl.kernel
def race_items(
    rows: Rows, scale: Scale, filters: kl.In | None, race: ByArrival, cuts: kl.In, parts: kl.Value
) -> None:
    number, part = kl.divmod(kl.task_id(), parts)
    row, cut = Row(rows, number, filters), Cut.load(cuts, number)
    lanes, on_gpu = selection.item_lanes(), kl.thread_count() > 1
    stored = None if on_gpu else kl.local(f64, TILE)
    for tile in selection.live_tiles(race.row(number), cut, race.length, part, parts):
        least = kl.var(kl.constant(math.inf, f64, lanes))
        for start in selection.runs_of(tile, race.length):
            uniforms = row.uniforms((start >> 1).to(i64) + kl.iota(i64, lanes // 2))
            times = _log_time(row, kl.interleave(uniforms), row.values([start], lanes), scale)
            least.set(lesser(least.get(), times))
            if stored is not None:
                stored.store(start % TILE, times)
        soonest = kl.reduce(least.get(), lesser)
        soonest = kl.warp_reduce(soonest, lesser) if on_gpu else soonest
        tile_key = race.tile_keys.load(number, tile)
        for start in selection.runs_of(tile, race.length):
            times = times if stored is None else stored.load(start % TILE, lanes=lanes)
            # A warp has few items that matter, so its threads take them one at a time.
            pieces = [times[lane] for lane in range(lanes)] if on_gpu else [times]
            keys = kl.concat([_shifted_keys(each, soonest, tile_key, cut) for each in pieces])
            for span in kl.spans(kl.minimum(start + lanes, race.length), lanes, start):
                race.high.store(number, span, (keys >> 16).to(u32))
                race.low.store(number, span, keys.to(u16))


def _shifted_keys(times: kl.Value, soonest: kl.Value, tile_key: kl.Value, cut: Cut) -> kl.Value:
    """The tile's first item has exactly the tile's key, and no item has a better one."""
    keys = kl.var(kl.where(times == soonest, tile_key, 0))
    # Well after both the tile's first item and the last tile, an item cannot win.
    hopeless = greater(soonest, _last_time(cut)) + 2
    matters = (times != soonest) & (times <= hopeless) & (times < math.inf)
    with kl.when(exact.any_lane(matters)):
        start = _time(tile_key)
        top = greater(times, start)
        delay = exact.exp2(times - top) - exact.exp2(soonest - top)
        shifted = top + exact.log2(exact.exp2(start - top) + greater(delay, 0.0))
        keys.set(kl.where(matters, kl.minimum(_key(shifted), tile_key), keys.get()))
    return keys.get()


@kl.kernel
def gather_winners(race: ByArrival, cuts: kl.Out, indices: kl.Out, parts: kl.Value) -> None:
    """List them in any order, and count them in the last field of the cut."""
    number, part = kl.divmod(kl.task_id(), parts)
    row, cut, lanes = race.row(number), Cut.load(cuts, number), selection.item_lanes()
    for start in selection.live_items(row, cut, race.length, part, parts):
        wins = cut.keeps(row.items(start, lanes)[0], start)
        with kl.when(exact.any_lane(wins)):
            slot = kl.var(cuts.atomic("add", number, 2, kl.sum(wins.to(i64))))
            for lane in range(lanes):
                fits = wins[lane] & (slot.get() < race.samples.to(i64))
                indices.store(number, slot.get(), (start + lane).to(i64), mask=fits)
                slot.add(wins[lane].to(i64))


@kl.kernel
def shortlist_tiles(race: ByArrival, cuts: kl.Out, results: Results) -> None:
    """A row with enough tiles is known to be good, so a check need not wait for the rest."""
    number = kl.task_id()
    best, leads = shortlist.Shortlist(race, number), kl.thread_id() == 0
    best.choose_tiles().store(cuts, number)
    enough = best.size.to(race.samples.dtype) == race.samples
    cuts.store(number, 2, enough.to(i64), mask=leads)
    results.report(number, enough, leads & enough)


@kl.kernel
def shortlist_winners(race: ByArrival, cuts: kl.In, results: Results) -> None:
    number, rank = kl.task_id(), kl.thread_id()
    best = shortlist.Shortlist(race, number)
    best.choose_items(Cut.load(cuts, number))
    good, index = best.size.to(rank.dtype) == race.samples, kl.var(kl.constant(NO_DRAW, i64))
    with kl.when(good & (rank < race.samples)):
        index.set(best[rank].last)
    results.indices.store(number, rank, index.get(), mask=rank < race.samples)
    results.report(number, good, (rank == 0) & (cuts.load(number, 2) == 0))


def draw_by_race(
    rows: Rows,
    levels: Sequence[Level],
    filters: View | None,
    results: Results,
    take: Callable[..., View],
    target: Target,
) -> list[Launch]:
    tiles, whole = levels[0]._replace(ends=None), levels[-1]
    (count, samples), per_row = results.indices.shape, tiles.peaks.shape[1]
    race = ByArrival(
        take(u64, count, per_row),
        take(u32, count, rows.length).aligned(4),
        take(u16, count, rows.length).aligned(4),
        samples,
    )
    cuts, parts = take(i64, count, 3), selection.parts_of_row(count, rows.length, target)
    threads, launches, scale = selection.row_threads(rows.length, target), [], Scale(whole, None)
    repairs = []
    if rows.logits or rows.temperature is not None:
        scale = Scale(whole, take(f64, count, gaps.GAPS, 2))
        kernel = gaps.find_shelves(rows, tiles, whole, filters, samples, scale.shelves)
        launches.append(Launch(kernel, count, threads))
        kernel = heaps.race_in_heap(rows, tiles, filters, scale.shelves, results.indices)
        repairs.append(launch_items(count, kernel, target))
    kernel = race_tiles(rows, tiles, scale, race.tile_keys)
    launches.append(launch_items(tiles.peaks.size, kernel, target))
    items = Launch(race_items(rows, scale, filters, race, cuts, parts), count * parts, threads)
    if samples <= shortlist.MOST and shortlist.serves(count, per_row, target):
        first, last = (
            Launch(step(race, cuts, results), count, shortlist.THREADS)
            for step in (shortlist_tiles, shortlist_winners)
        )
        return [*launches, first, items, last, *repairs]
    return [
        *launches,
        *selection.select(race, cuts, "tiles", take, target),
        items,
        *selection.select(race, cuts, "count", take, target),
        Launch(gather_winners(race, cuts, results.indices, parts), count * parts, threads),
        *put_in_order(race, cuts, results, target),
        *repairs,
    ]
