"""A row in the order of its weights, for the selections of `cuts` and `shortlist`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i64
from polykern.ops import prefix
from polykern.ops.sampling.rows import TILE, Cut, Row, Rows, greater, load_runs
from polykern.ops.sampling.tiles import Level


class ByWeight(NamedTuple):
    """A ranking. `whole` is the last level, if masses matter, and `unit` the mass of its peak."""

    rows: Rows
    peaks: Any
    whole: Level | None = None
    unit: Any = None
    fewest: Any = None
    """If given, rows that keep no more items than this are left to others."""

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
            self.good, self.count = row.options_valid() & ~row.is_greedy(), row.most_kept()
            if ranking.fewest is not None:
                self.good &= self.count > ranking.fewest.to(i64)
        else:
            self.good = (ranking.whole.sums.load(number, 0) > 0) & ~row.is_greedy()
            self.fraction, self._peak = row.top_p.to(f64), ranking.whole.peaks.load(number, 0)

    def tile_keys(self, start: kl.Value, lanes: int) -> kl.Value:
        row = self._row
        return row.keys(load_runs(self._peaks, [start], lanes, row.empty, row.rows.real))

    def items(self, start: kl.Value, lanes: int) -> tuple[kl.Value, Callable[[], kl.Value]]:
        row, values = self._row, self._row.values([start], lanes)
        return row.keys(values), lambda: row.whole_masses(values, self._peak, self._unit)


def unit_of(rows: Rows) -> float:
    """The mass of a row's peak, so that its total fits 62 bits.

    As an integer, so large an argument would give a GPU's kernel 64-bit indices.
    """
    bits: int = rows.length.bit_length()
    return float(1 << 62 - bits)


def _first_equal(array: kl.In, start: kl.Value, end: kl.Value, value: kl.Value) -> kl.Value:
    first = kl.var(end - 1)
    for at in kl.loop(start + prefix.thread(), end, kl.thread_count()):
        is_equal = array.load(at).to(value.dtype) == value
        first.set(kl.minimum(first.get(), kl.where(is_equal, at, end - 1)))
    return kl.block_reduce(first.get(), kl.minimum)


def open_cut(row: Row, tiles: Level, whole: Level, cuts: kl.Out) -> tuple[kl.Value, kl.Value]:
    """Find a row's peak and whether it is good, and so what min_p and a temperature of 0 keep.

    It takes a whole task, and follows top_k. `whole` gets the peak, and a sum of 1 for a good row.
    """
    number, real, lanes = row.number, row.rows.real, 4 if kl.thread_count() > 1 else 16
    highest, is_bad = kl.var(kl.constant(row.empty, real, lanes)), kl.var(False)
    for start in kl.loop(prefix.thread() * lanes, tiles.peaks.shape[1], kl.thread_count() * lanes):
        span = kl.Span(start, lanes, tiles.peaks.shape[1] - start)
        highest.set(greater(highest.get(), tiles.peaks.load(number, span, fill=row.empty)))
        is_bad.set(is_bad.get() | kl.reduce(kl.isnan(tiles.sums.load(number, span)), operator.or_))
    own = kl.where(is_bad.get(), math.inf, kl.reduce(highest.get(), greater))
    peak = kl.block_reduce(own, greater)
    good = (peak > row.empty) & (peak < math.inf)
    with kl.when(prefix.thread() == 0):
        whole.peaks.store(number, 0, peak)
        whole.sums.store(number, 0, good.to(real))
    row.store_least(cuts, peak)
    if row.top_k is None:
        Cut.of_all().store(cuts, number)
    if row.rows.has_floor:
        with kl.when(good & row.is_greedy()):
            tile = _first_equal(tiles.peaks[number], number * 0, tiles.peaks.shape[1], peak)
            end = kl.minimum((tile + 1) * TILE, row.rows.length)
            first = _first_equal(row.weights, tile * TILE, end, peak)
            Cut(row.keys(peak).to(kl.u64), first.to(i64)).store(cuts, number)
    return peak, good
