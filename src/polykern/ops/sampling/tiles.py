"""The one pass over all the weights: each tile's peak, and its total mass relative to that.

A tile is four chunks of 32 lanes. They are added chunk by chunk, and then the lanes by halves,
whether the lanes are a CPU's vectors or are spread over eight threads of a GPU. So the sums have
the same bits everywhere. A tile with a bad weight or option has NaN for its sum.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.core.targets import WARP, Target
from polykern.core.views import View
from polykern.ops.prefix import Combine
from polykern.ops.sampling import exact
from polykern.ops.sampling.rows import TILE, Row, Rows, greater
from polykern.runtime.plans import Launch

BAD, EMPTY = 1, 2
"""Verdicts on a tile, besides zero for one that can be drawn from."""

_CHUNK = 32
SQUAD = 8
_THREADS = 256
_TILES_PER_CPU_TASK = 512


class Level(NamedTuple):
    """For each row, an entry for each tile, or for each section of the level below."""

    peaks: Any
    sums: Any
    ends: Any
    """Running totals of the masses within each section, in fixed point. None for the last level,
    whose one entry is the whole row."""


def _squad_size() -> int:
    return SQUAD if kl.target().model == "simt" else 1


def _each_tile(rows: kl.Value, tiles: kl.Value) -> Iterator[tuple[kl.Value, kl.Value, Any]]:
    """A row, a tile, and whether they count. Spare threads go along, to keep their warps whole."""
    if _squad_size() > 1:
        number = kl.task_id() * (_THREADS // SQUAD) + kl.thread_id() // SQUAD
        yield *kl.divmod(kl.minimum(number, rows * tiles - 1), tiles), number < rows * tiles
        return
    first = kl.task_id() * _TILES_PER_CPU_TASK
    last = kl.minimum(first + _TILES_PER_CPU_TASK, rows * tiles)
    for row in kl.loop(kl.divmod(first, tiles)[0], kl.divmod(last - 1, tiles)[0] + 1):
        origin = row * tiles
        for tile in kl.loop(kl.maximum(first - origin, 0), kl.minimum(last - origin, tiles)):
            yield row, tile, True


def _over_squad(value: kl.Value, combine: Combine) -> kl.Value:
    for distance in (4, 2, 1) if _squad_size() > 1 else ():
        value = combine(value, kl.exchange(value, kl.thread_id() % WARP ^ distance))
    return value


def _over_chunks(values: kl.Value, combine: Combine) -> kl.Value:
    lanes = _CHUNK // _squad_size()
    return functools.reduce(
        combine, [values[at : at + lanes] for at in range(0, values.lanes, lanes)]
    )


def weigh_tile(row: Row, tile: kl.Value) -> tuple[kl.Value, kl.Value]:
    """Its peak and its sum. On a GPU a squad shares the tile, and the whole warp takes part."""
    lanes = _CHUNK // _squad_size()
    first = tile * TILE + (kl.thread_id() % SQUAD * lanes if _squad_size() > 1 else 0)
    values = row.values([first + chunk for chunk in range(0, TILE, _CHUNK)], lanes)
    if row.rows.logits:
        peak = _over_squad(kl.reduce(_over_chunks(values, greater), greater), greater)
        valid = row.options_valid()  # NaN and infinity spoil the sum by themselves
    else:
        # As integers, negative numbers lie above infinity and NaN. The sum turns -0.0 into 0.0.
        bits = (values + 0.0).bitcast(exact.FORMATS[values.dtype].word)
        highest = _over_squad(kl.reduce(_over_chunks(bits, kl.maximum), kl.maximum), kl.maximum)
        peak = highest.bitcast(values.dtype)
        valid = row.options_valid() & (peak >= 0) & (peak < math.inf)
    sums = _over_squad(_over_chunks(row.masses(values, peak), operator.add), operator.add)
    return peak, kl.where(valid, kl.sum(sums), math.nan)


@kl.kernel
def weigh_tiles(rows: Rows, tiles: Level, verdicts: kl.Out | None) -> None:
    for number, tile, counts in _each_tile(*tiles.peaks.shape):
        leads = (_squad_size() == 1 or kl.thread_id() % SQUAD == 0) & counts
        peak, total = weigh_tile(Row(rows, number), tile)
        tiles.peaks.store(number, tile, peak, mask=leads)
        tiles.sums.store(number, tile, total, mask=leads)
        if verdicts is not None:
            verdict = kl.where(total == 0, kl.constant(EMPTY, kl.u8), kl.isnan(total).to(kl.u8))
            verdicts.store(number, tile, verdict, mask=leads)


@kl.kernel
def weigh_kept(rows: Rows, tiles: Level, cuts: kl.In) -> None:
    """Redo the sums without what the cuts drop. A tile whose peak is dropped is not even read."""
    for number, tile, counts in _each_tile(*tiles.peaks.shape):
        leads = (_squad_size() == 1 or kl.thread_id() % SQUAD == 0) & counts
        row = Row(rows, number, cuts)
        assert row.cut is not None
        peak, old = (array.load(number, tile, mask=leads) for array in tiles[:2])
        kept = row.cut.keeps(row.keys(peak), tile * TILE) & leads
        new = kl.var(kl.zeros(rows.real))
        with kl.when(kl.warp_reduce(kept, operator.or_) if _squad_size() > 1 else kept):
            new.set(weigh_tile(row, tile)[1])
        tiles.sums.store(number, tile, kl.where(old == old, new.get(), old), mask=leads)


def weigh(
    rows: Rows, tiles: Level, cuts: View | None, target: Target, verdicts: View | None = None
) -> Launch:
    tiles = tiles._replace(ends=None)
    kernel = weigh_tiles(rows, tiles, verdicts) if cuts is None else weigh_kept(rows, tiles, cuts)
    if target.model == "simt":
        return Launch(kernel, ceil_div(tiles.peaks.size * SQUAD, _THREADS), _THREADS)
    return Launch(kernel, ceil_div(tiles.peaks.size, _TILES_PER_CPU_TASK))
