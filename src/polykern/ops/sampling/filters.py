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
from polykern.ops.sampling.draws import total_levels
from polykern.ops.sampling.rows import Cut, Row, Rows, load_runs
from polykern.ops.sampling.tiles import Level, weigh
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


@kl.kernel
def cut_shortlist(ranking: ByWeight, cuts: kl.Out) -> None:
    """Both filters at once, for a small top_k. Each thread weighs one of the best items."""
    number, rank = kl.task_id(), kl.thread_id()
    row, best = Row(ranking.rows, number), shortlist.Shortlist(ranking, number)
    best.choose_items(best.choose_tiles())
    size = best.size.to(rank.dtype)
    with kl.when(size == 0):
        Cut.of_all().store(cuts, number)
    with kl.otherwise():
        kept = kl.var(size)
        if row.top_p is not None:
            places = (best[at].last.to(rank.dtype) for at in (kl.minimum(rank, size - 1), 0))
            value, peak = (row.weights.load(place).to(row.rows.real) for place in places)
            with kl.when(row.options_valid() & (row.top_p.to(f64) < 1) & (peak < math.inf)):
                mass = kl.where(rank < size, _masses(row, value, peak, ranking.unit), 0)
                before, total = prefix.task_scan(mass)
                needed = (rank < size) & (before < selection.mass_to_keep(total, row.top_p.to(f64)))
                kept.set(kl.block_reduce(needed.to(size.dtype)))
        best[kept.get() - 1].store(cuts, number)


def apply_filters(
    rows: Rows,
    levels: Sequence[Level],
    cuts: View,
    few_kept: bool,
    take: Callable[..., View],
    target: Target,
) -> list[Launch]:
    """Find the cuts, and then weigh the tiles again without what they drop."""
    launches, tiles, unit = [], levels[0], 2.0 ** (62 - rows.length.bit_length())
    again = weigh(rows, tiles, cuts, target)
    if few_kept and shortlist.serves(tiles.peaks.shape[1], target):
        kernel = cut_shortlist(ByWeight(rows, tiles.peaks, None, unit), cuts)
        return [Launch(kernel, rows.count, shortlist.THREADS), again]
    if rows.top_k is not None:
        ranking = ByWeight(rows, tiles.peaks, None, None)
        for goal in "tiles", "count":
            launches += selection.select(ranking, cuts, goal, take, target)
    if rows.top_p is not None:
        ranking = ByWeight(rows, tiles.peaks, levels[-1], unit)
        launches += total_levels(rows, levels, None, None, target)
        goal = "mass" if rows.top_k is None else "further mass"
        launches += selection.select(ranking, cuts, goal, take, target)
    return [*launches, again]
