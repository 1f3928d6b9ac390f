"""top_k and top_p: cuts in the order of the weights, with ties going to the lower index."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i64
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling import shortlist
from polykern.ops.sampling.draws import Results, total_levels, total_section
from polykern.ops.sampling.rows import Row, Rows, load_runs
from polykern.ops.sampling.tiles import SQUAD, Level, weigh, weigh_tile
from polykern.runtime.plans import Launch


class ByWeight(NamedTuple):
    """A ranking. `whole` is the last level, if masses matter, and `unit` the mass of its peak."""

    rows: Rows
    peaks: Any
    whole: Level | None
    unit: Any

    @property
    def key_bits(self) -> int:
        return self.rows.key_bits

    @property
    def length(self) -> Any:
        return self.rows.length

    @property
    def tiles(self) -> Any:
        return self.peaks.shape[1]

    def row(self, number: kl.Value) -> _RankedRow:
        return _RankedRow(self, number)


class _RankedRow:
    def __init__(self, ranking: ByWeight, number: kl.Value) -> None:
        self._row = row = Row(ranking.rows, number)
        self._peaks, self._unit = ranking.peaks[number], ranking.unit
        if ranking.whole is None:
            self.good, self.count = row.options_valid(), row.most_kept()
        else:
            self.good, self.fraction = ranking.whole.sums.load(number, 0) > 0, row.top_p.to(f64)
            self._peak = ranking.whole.peaks.load(number, 0)

    def tile_keys(self, start: kl.Value, lanes: int) -> kl.Value:
        row = self._row
        return row.keys(load_runs(self._peaks, [start], lanes, row.empty, row.rows.real))

    def items(self, start: kl.Value, lanes: int) -> tuple[kl.Value, Callable[[], kl.Value]]:
        values = self._row.values([start], lanes)
        return self._row.keys(values), lambda: _masses(self._row, values, self._peak, self._unit)


def _masses(row: Row, values: kl.Value, peak: kl.Value, unit: kl.Value) -> kl.Value:
    scaled = row.masses(values, peak) * unit.to(values.dtype)
    return kl.maximum(scaled.to(i64, saturate=False), 1)


def _last_kept(row: Row, best: shortlist.Shortlist, unit: kl.Value) -> kl.Value:
    """Its rank among the best items, of which each thread weighs one."""
    rank = kl.thread_id()
    size = best.size.to(rank.dtype)
    kept = kl.var(size)
    if row.top_p is not None:
        places = (best[at].last.to(rank.dtype) for at in (kl.minimum(rank, size - 1), 0))
        value, peak = (row.weights.load(place).to(row.rows.real) for place in places)
        with kl.when(row.options_valid() & (row.top_p.to(f64) < 1) & (peak < math.inf)):
            mass = kl.where(rank < size, _masses(row, value, peak, unit), 0)
            before, total = prefix.task_scan(mass)
            needed = (rank < size) & (before < selection.mass_to_keep(total, row.top_p.to(f64)))
            kept.set(kl.block_reduce(needed.to(size.dtype)))
    return kept.get() - 1


@kl.kernel
def filter_shortlist(
    rows: Rows, levels: Sequence[Level], unit: kl.Value, cuts: kl.Out, results: Results | None
) -> None:
    number, thread, (peaks, sums, _) = kl.task_id(), kl.thread_id(), levels[0]
    best = shortlist.Shortlist(ByWeight(rows, peaks, None, None), number)
    cut, listed = best.choose_tiles(), best.size.to(thread.dtype)
    with kl.when(listed == 0):
        cut.store(cuts, number)
    with kl.otherwise():
        tiles = kl.local(thread.dtype, shortlist.MOST)
        with kl.when(thread < listed):
            tiles.store(thread, best[thread].last.to(thread.dtype))
        # Only the best tiles can keep anything. A NaN stays, to mark the row as bad.
        for tile in kl.loop(thread, sums.shape[1], shortlist.THREADS):
            sums.store(number, tile, sums.load(number, tile) * 0)
        best.choose_items(cut)
        best[_last_kept(Row(rows, number), best, unit)].store(cuts, number)
        kl.barrier()
        row = Row(rows, number, cuts)
        for first in kl.loop(0, listed, shortlist.THREADS // SQUAD):
            rank = first + thread // SQUAD
            tile = tiles.load(kl.minimum(rank, listed - 1))
            leads = (rank < listed) & (thread % SQUAD == 0)
            total = sums.load(number, tile, mask=leads) + weigh_tile(row, tile)[1]
            sums.store(number, tile, total, mask=leads)
    if results is not None:
        kl.barrier()
        total_section(Row(rows, number, cuts), levels, 0, kl.zeros(number.dtype), results)


def _unit(rows: Rows) -> float:
    return float(2 ** (62 - rows.length.bit_length()))


def filter_few(rows: Rows, levels: Sequence[Level], cuts: View, results: Results | None) -> Launch:
    """`apply_filters` in one launch, for a small top_k. Given `results`, it draws as well."""
    kernel = filter_shortlist(rows, levels[:2], _unit(rows), cuts, results)
    return Launch(kernel, rows.count, shortlist.THREADS)


def apply_filters(
    rows: Rows, levels: Sequence[Level], cuts: View, take: Callable[..., View], target: Target
) -> list[Launch]:
    """Find the cuts, and then weigh the tiles again without what they drop."""
    launches, tiles = [], levels[0]
    if rows.top_k is not None:
        ranking = ByWeight(rows, tiles.peaks, None, None)
        for goal in "tiles", "count":
            launches += selection.select(ranking, cuts, goal, take, target)
    if rows.top_p is not None:
        ranking = ByWeight(rows, tiles.peaks, levels[-1], _unit(rows))
        launches += total_levels(rows, levels, None, None, target)
        goal = "mass" if rows.top_k is None else "further mass"
        launches += selection.select(ranking, cuts, goal, take, target)
    return [*launches, weigh(rows, tiles, cuts, target)]
