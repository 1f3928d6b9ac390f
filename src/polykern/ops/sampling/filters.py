"""top_k, top_p and min_p: cuts in the order of the weights, with ties going to the lower index."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from polykern import lang as kl
from polykern.core.dtypes import f64
from polykern.core.targets import Target
from polykern.core.views import View
from polykern.ops import prefix
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling import nucleus, shortlist
from polykern.ops.sampling.draws import Results, total_section
from polykern.ops.sampling.rankings import ByWeight, open_cut, unit_of
from polykern.ops.sampling.rows import Row, Rows
from polykern.ops.sampling.tiles import (
    SQUAD,
    Level,
    launch_tiles,
    tile_values,
    weigh_kept,
    weigh_values,
)
from polykern.runtime.plans import Launch


def _value_of(row: Row, best: shortlist.Shortlist, rank: kl.Index) -> kl.Value:
    return row.weights.load(best[rank].last.to(row.number.dtype)).to(row.rows.real)


def _last_kept(row: Row, best: shortlist.Shortlist, unit: kl.Value) -> kl.Value:
    """Its rank among the best items, of which each thread weighs one."""
    rank = kl.thread_id()
    size = best.size.to(rank.dtype)
    kept = kl.var(size)
    if row.top_p is not None:
        value, peak = (_value_of(row, best, at) for at in (kl.minimum(rank, size - 1), 0))
        with kl.when(row.options_valid() & (row.top_p.to(f64) < 1) & (peak < math.inf)):
            mass = kl.where(rank < size, row.whole_masses(value, peak, unit), 0)
            before, total = prefix.task_scan(mass)
            needed = (rank < size) & (before < selection.mass_to_keep(total, row.top_p.to(f64)))
            kept.set(kl.block_reduce(needed.to(size.dtype)))
    return kept.get() - 1


@kl.kernel
def filter_shortlist(
    rows: Rows, levels: Sequence[Level], unit: kl.Value, cuts: kl.Out, results: Results | None
) -> None:
    number, thread, (peaks, sums, _) = kl.task_id(), kl.thread_id(), levels[0]
    best, uncut = shortlist.Shortlist(ByWeight(rows, peaks), number), Row(rows, number)
    cut, listed = best.choose_tiles(), best.size.to(thread.dtype)
    with kl.when(listed == 0):
        cut.store(cuts, number)
        uncut.store_least(cuts, kl.zeros(rows.real))
    with kl.otherwise():
        tiles = kl.local(thread.dtype, shortlist.MOST)
        with kl.when(thread < listed):
            tiles.store(thread, best[thread].last.to(thread.dtype))
        # Only the best tiles can keep anything. A NaN stays, to mark the row as bad.
        for tile in kl.loop(thread, sums.shape[1], shortlist.THREADS):
            sums.store(number, tile, sums.load(number, tile) * 0)
        best.choose_items(cut)
        best[_last_kept(uncut, best, unit)].store(cuts, number)
        if rows.min_p is not None:
            uncut.store_least(cuts, _value_of(uncut, best, 0))
        kl.barrier()
        row = Row(rows, number, cuts)
        for first in kl.loop(0, listed, shortlist.THREADS // SQUAD):
            rank = first + thread // SQUAD
            tile = tiles.load(kl.minimum(rank, listed - 1))
            leads = (rank < listed) & (thread % SQUAD == 0)
            total = weigh_values(row, tile_values(row, tile))[1]
            sums.store(number, tile, sums.load(number, tile, mask=leads) + total, mask=leads)
    if results is not None:
        kl.barrier()
        total_section(Row(rows, number, cuts), levels, 0, kl.zeros(number.dtype), results)


def filter_few(rows: Rows, levels: Sequence[Level], cuts: View, results: Results | None) -> Launch:
    """`apply_filters` in one launch, for a small top_k. Given `results`, it draws as well."""
    kernel = filter_shortlist(rows, levels[:2], unit_of(rows), cuts, results)
    return Launch(kernel, rows.count, shortlist.THREADS)


@kl.kernel
def cut_few(ranking: ByWeight, cuts: kl.Out) -> None:
    """top_k for those rows of a mixed batch that keep few items."""
    number = kl.task_id()
    row, best = ranking.row(number), shortlist.Shortlist(ranking, number)
    with kl.when(row.good & (row.count <= shortlist.MOST)):
        best.choose_items(best.choose_tiles())
        with kl.when(best.size > 0):
            best[best.size.to(number.dtype) - 1].store(cuts, number)


@kl.kernel
def open_cuts(rows: Rows, tiles: Level, whole: Level, cuts: kl.Out) -> None:
    open_cut(Row(rows, kl.task_id()), tiles, whole, cuts)


def _apply_top_k(
    rows: Rows, tiles: Level, cuts: View, take: Callable[..., View], target: Target
) -> list[Launch]:
    ranking, last = ByWeight(rows, tiles.peaks), []
    if isinstance(rows.top_k, View) and shortlist.serves(rows.count, ranking.tiles, target):
        last = [Launch(cut_few(ranking, cuts), rows.count, shortlist.THREADS)]
        ranking = ranking._replace(fewest=shortlist.MOST)
    of_tiles = selection.select(ranking, cuts, "tiles", take, target)
    return [*of_tiles, *selection.select(ranking, cuts, "count", take, target), *last]


def apply_filters(
    rows: Rows,
    levels: Sequence[Level],
    cuts: View,
    take: Callable[..., View],
    target: Target,
    by_bins: bool,
) -> list[Launch]:
    """Find the cuts, and then weigh the tiles without what they drop."""
    tiles, whole = levels[0]._replace(ends=None), levels[-1]
    launches = [] if rows.top_k is None else _apply_top_k(rows, tiles, cuts, take, target)
    if rows.top_p is not None and by_bins and nucleus.serves(rows, target):
        return [*launches, *nucleus.find_nucleus(rows, tiles, whole, cuts, take, target)]
    threads = selection.row_threads(tiles.peaks.shape[1] * SQUAD, target)
    launches.append(Launch(open_cuts(rows, tiles, whole, cuts), rows.count, threads))
    if rows.top_p is not None:
        ranking = ByWeight(rows, tiles.peaks, whole, unit_of(rows))
        launches += selection.select(ranking, cuts, "mass", take, target)
    return [*launches, launch_tiles(weigh_kept(rows, tiles, cuts), tiles, target)]
