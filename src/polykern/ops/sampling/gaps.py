"""Closing the huge gaps between logits, such as those above a mask of -1e9 or of the least float.

A race adds noise to each logarithm of a mass, and far from the peak rounding would swamp it. No
noise bridges a gap of 256 bits, so a wider gap can shrink to that without changing any chance.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i64
from polykern.ops import prefix
from polykern.ops.sampling.rows import Row, Rows, greater, lesser
from polykern.ops.sampling.tiles import Level

GAPS = 2
"""How many are closed. More would take the shortest rows past eight bytes of scratch a weight.
Where draws would cross a further one, the last level is NaN, and `heaps` races the row again."""

_FAR = 2.0**20
"""This many bits below the peak, a key still has 16 bits of noise."""
_UNBRIDGED = 256.0
_LANES = 4


class Shelf(NamedTuple):
    """The greatest value below a gap, and the logarithm of the mass that it races with."""

    top: kl.Value
    level: kl.Value


def log_rates(row: Row, values: kl.Value, peak: kl.Value, shelves: kl.In | None) -> kl.Value:
    """`row.log_masses` of float64 values, with the gaps closed."""
    if shelves is None:
        return row.log_masses(values, peak)
    level = kl.zeros(f64)
    for gap in range(GAPS):
        shelf = Shelf(*(shelves.load(row.number, gap, field) for field in range(2)))
        below = values <= shelf.top
        peak, level = kl.where(below, shelf.top, peak), kl.where(below, shelf.level, level)
    return row.log_masses(values, peak) + level


def is_too_deep(shelves: kl.In, number: kl.Value) -> kl.Value:
    return kl.isnan(shelves.load(number, GAPS - 1, 1))


def _next_shelf(row: Row, shelf: Shelf) -> tuple[Shelf, kl.Value]:
    """And how many items lie above it."""
    above = kl.var(kl.zeros(i64, _LANES))
    top, lowest = kl.var(kl.constant(row.empty, f64, _LANES)), kl.var(kl.zeros(f64, _LANES))
    for start in kl.loop(prefix.thread() * _LANES, row.rows.length, kl.thread_count() * _LANES):
        values = row.values([start], _LANES).to(f64)
        depths = row.log_masses(values, shelf.top)
        top.set(greater(top.get(), kl.where(depths < -_FAR, values, row.empty)))
        lowest.set(lesser(lowest.get(), kl.where(depths >= -_FAR, depths, 0.0)))
        above.add(((values > row.empty) & ~(depths < -_FAR)).to(i64))
    below = kl.block_reduce(kl.reduce(top.get(), greater), greater)
    edge = kl.block_reduce(kl.reduce(lowest.get(), lesser), lesser)
    level = shelf.level + greater(row.log_masses(below, shelf.top), edge - _UNBRIDGED)
    return Shelf(below, level), kl.block_reduce(kl.sum(above.get()))


@kl.kernel
def find_shelves(
    rows: Rows, tiles: Level, whole: Level, cuts: kl.In | None, samples: kl.Value, shelves: kl.Out
) -> None:
    """A row is not read if enough tiles are near its peak, since no draw can then go further."""
    number = kl.task_id()
    row, peak, near = Row(rows, number, cuts), whole.peaks.load(number, 0).to(f64), kl.var(0)
    for tile in kl.loop(prefix.thread(), tiles.peaks.shape[1], kl.thread_count()):
        depth = row.log_masses(tiles.peaks.load(number, tile).to(f64), peak)
        near.add(((tiles.sums.load(number, tile) > 0) & (depth > -_FAR / 2)).to(samples.dtype))
    needed = (kl.block_reduce(near.get()) < samples) & (whole.sums.load(number, 0) > 0)
    top, level = kl.var(kl.where(needed, peak, -math.inf)), kl.var(kl.zeros(f64))
    for gap in kl.loop(GAPS + 1):
        reached = kl.var(kl.zeros(i64))
        with kl.when(top.get() > row.empty):
            shelf, above = _next_shelf(row, Shelf(top.get(), level.get()))
            top.set(shelf.top)
            level.set(shelf.level)
            reached.set(above)
        leads, fields = prefix.thread() == 0, kl.vector([top.get(), level.get()])
        shelves.store(number, gap, 0, fields, mask=leads & (gap < GAPS))
        is_crossed = (gap == GAPS) & (top.get() > row.empty) & (reached.get() < samples.to(i64))
        shelves.store(number, GAPS - 1, 1, math.nan, mask=leads & is_crossed)
