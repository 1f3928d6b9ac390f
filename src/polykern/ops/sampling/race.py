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
from polykern.core.integers import ceil_div
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling import exact
from polykern.ops.sampling.draws import Results, each_item, launch_items
from polykern.ops.sampling.ordering import put_in_order
from polykern.ops.sampling.rows import TILE, Cut, Row, Rows, greater, load_runs
from polykern.ops.sampling.tiles import Level
from polykern.runtime.plans import Launch

_FIRST_TILE_COUNTER = 1 << 62
_LATEST = 1e300
_MOST_TILES_PER_TASK = 16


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
        key: kl.Value = self.high.load(number, index).to(i64) << 16
        return key | self.low.load(number, index).to(i64)

    def row(self, number: kl.Value) -> _RacingRow:
        return _RacingRow(self, number)


class _RacingRow:
    def __init__(self, race: ByArrival, number: kl.Value) -> None:
        self._tile_keys, self._high, self._low = (array[number] for array in race[:3])
        self.good, self.count = kl.constant(True, kl.boolean), race.samples.to(i64)

    def tile_keys(self, start: kl.Value, lanes: int) -> kl.Value:
        return load_runs(self._tile_keys, [start], lanes, 0, u64)

    def items(self, start: kl.Value, lanes: int) -> tuple[kl.Value, None]:
        high, low = (load_runs(part, [start], lanes, 0, u64) for part in (self._high, self._low))
        return high << 16 | low, None


def _key(log_time: kl.Value) -> kl.Value:
    """Higher for an earlier time, and 0 for never."""
    return kl.where(log_time < math.inf, exact.ordered_bits(-log_time) >> 16, 0)


def _log_time(row: Row, counter: kl.Value, values: kl.Value, peak: kl.Value) -> kl.Value:
    log_wait = exact.log2(-exact.log2(row.uniforms(counter)[0]))
    log_rate = greater(row.log_masses(values.to(f64), peak.to(f64)), -_LATEST)
    return kl.where(values > row.empty, log_wait - log_rate, math.inf)


def _tile_time(row: Row, tiles: Level, whole: Level, tile: kl.Value) -> kl.Value:
    number = row.number
    peak, total = tiles.peaks.load(number, tile), tiles.sums.load(number, tile)
    time = _log_time(row, tile.to(i64) + _FIRST_TILE_COUNTER, peak, whole.peaks.load(number, 0))
    runs = (total > 0) & (whole.sums.load(number, 0) > 0)
    return kl.where(runs, time - exact.log2(total.to(f64)), math.inf)


@kl.kernel
def race_tiles(rows: Rows, tiles: Level, whole: Level, tile_keys: kl.Out) -> None:
    for item in each_item(math.prod(tile_keys.shape)):
        number, tile = kl.divmod(item, tile_keys.shape[1])
        tile_keys.store(number, tile, _key(_tile_time(Row(rows, number), tiles, whole, tile)))


@kl.kernel
def race_items(
    rows: Rows,
    tiles: Level,
    whole: Level,
    filters: kl.In | None,
    race: ByArrival,
    cuts: kl.In,
    share: kl.Value,
) -> None:
    number, group = kl.divmod(kl.task_id(), kl.divmod(race.tiles + share - 1, share)[0])
    row, cut = Row(rows, number, filters), Cut.load(cuts, number)
    lanes = 1 if kl.thread_count() > 1 else 8
    free_times = kl.local(f64, TILE)
    for tile in kl.loop(group * share, kl.minimum((group + 1) * share, race.tiles)):
        tile_key, first = race.tile_keys.load(number, tile), tile * TILE
        size, peak = kl.minimum(race.length - first, TILE), whole.peaks.load(number, 0)
        places = prefix.thread() * lanes, size, kl.thread_count() * lanes
        with kl.when(cut.keeps(tile_key, first)):
            least = kl.var(kl.constant(math.inf, f64, lanes))
            for place in kl.loop(*places):
                counters = (first + place).to(i64) + kl.iota(i64, lanes)
                times = _log_time(row, counters, row.values([first + place], lanes), peak)
                free_times.store(place, times)
                least.set(kl.minimum(least.get(), times))
            soonest = kl.block_reduce(kl.reduce(least.get(), kl.minimum), kl.minimum)
            start = _tile_time(row, tiles, whole, tile)
            for place in kl.loop(*places):
                times = free_times.load(place, lanes=lanes)
                top = greater(times, start)
                delay = exact.exp2(times - top) - exact.exp2(kl.minimum(soonest - top, 0.0))
                shifted = top + exact.log2(exact.exp2(start - top) + greater(delay, 0.0))
                # The tile's first item has exactly the tile's key, and no item has a better one.
                keys = kl.minimum(kl.maximum(_key(shifted), 1), tile_key)
                keys = kl.where(times == soonest, tile_key, kl.where(times < math.inf, keys, 0))
                span = kl.Span(first + place, lanes, size - place)
                race.high.store(number, span, (keys >> 16).to(u32))
                race.low.store(number, span, keys.to(u16))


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
    cuts, on_gpu = take(i64, count, 3), target.model == "simt"
    share = min(ceil_div(per_row, samples), _MOST_TILES_PER_TASK) if on_gpu else 64
    items = race_items(rows, tiles, whole, filters, race, cuts, share)
    parts = selection.parts_of_row(count, rows.length, target)
    gather = gather_winners(race, cuts, results.indices, parts)
    return [
        launch_items(tiles.peaks.size, race_tiles(rows, tiles, whole, race.tile_keys), target),
        *selection.select(race, cuts, "tiles", take, target),
        Launch(items, count * ceil_div(per_row, share), TILE if on_gpu else 1),
        *selection.select(race, cuts, "count", take, target),
        Launch(gather, count * parts, selection.row_threads(rows.length, target)),
        *put_in_order(race, cuts, results, target),
    ]
